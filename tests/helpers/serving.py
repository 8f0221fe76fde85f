"""The chunked ops with `ssm_state_indices` and `state_positions`, against the oracle."""

import torch

from helpers import oracle
from helpers.cases import BOUNDS, TOKEN_INPUTS, assert_close, poisoned_memory, sampler
from helpers.delta_checks import every_other
from helpers.support import DEVICE

POOL_SIZE = 8


def index_tensor(values, dtype=torch.int64):
    return None if values is None else every_other(torch.tensor(values, dtype=dtype, device=DEVICE))


def served(rule):
    """The chunked op on a copy of the states as its pool, in reverse, with its results by name."""

    def call(initial_state, **case):
        state_indices = torch.arange(len(initial_state), device=initial_state.device).flip(0)
        found = rule.chunk(**{"ssm_state_indices": state_indices} | case, initial_state=initial_state.clone())
        return dict(zip(("out", "state", "saved"), found, strict=False))

    return call


def expected_state(rule, case, start_states, padding, position):
    """The state before a token of the flattened batch: the final state of its sequence's tokens so far."""
    length, zero = case["q"].shape[1], start_states.new_zeros(start_states.shape[1:])
    for n, (row, start, end) in enumerate(oracle.spans(case["q"], case.get("cu_seqlens"))):
        token = position - row * length
        if token in range(start, end, 64):
            prefix = {name: case[name][row, None, start:token] for name in TOKEN_INPUTS if case.get(name) is not None}
            alone = {"initial_state": start_states[n, None], "output_final_state": True, "cu_seqlens": None}
            return zero if n in padding else rule.oracle(**case | prefix | alone)[1][0]
    return zero if position < 0 else zero * torch.nan


def check_served(rule, case, state_indices=None, positions=None, pool_type=torch.float32, index_type=torch.int64):
    """With `state_indices`, a pool of POOL_SIZE takes the place of the case's states. Returns the op's results."""
    (_, _, heads, value_size), key_size = case["v"].shape, case["q"].shape[3]
    shape = (heads, value_size, key_size) if case.get("state_v_first") else (heads, key_size, value_size)
    spans, bound = oracle.spans(case["q"], case.get("cu_seqlens")), BOUNDS[case["q"].dtype][0]
    start_states, padding = torch.zeros(len(spans), *shape, dtype=torch.float64, device=DEVICE), []
    if state_indices is not None:
        # The pool is a strided view of a larger buffer, so that a stray write would show.
        memory = sampler(5)(POOL_SIZE + 2, 2, *shape).to(pool_type)
        before, case = memory.clone(), case | {"initial_state": memory[1:-1, 0]}
        padding = [n for n, index in enumerate(state_indices) if index not in range(POOL_SIZE)]
        for n in set(range(len(spans))).difference(padding):
            start_states[n] = case["initial_state"][state_indices[n]]
    elif case["initial_state"] is not None:
        start_states.copy_(case["initial_state"])
    expected_o, expected_final = rule.oracle(**case | {"initial_state": start_states, "output_final_state": True})
    for row, start, end in (spans[n] for n in padding):
        expected_o[row, start:end] = 0

    with poisoned_memory():
        o, state, *others = found = rule.chunk(
            **case,
            ssm_state_indices=index_tensor(state_indices, index_type),
            state_positions=index_tensor(positions, index_type),
        )
    assert o.dtype == case["q"].dtype and not o[expected_o == 0].any()
    assert_close(o, expected_o, bound, "o")
    if state_indices is not None:
        assert state is case["initial_state"]
        for n, (_, start, end) in enumerate(spans):
            if n not in padding and start < end:
                index = state_indices[n]
                assert_close(state[index], expected_final[n], max(bound, BOUNDS[pool_type][0]), f"state {n}")
                before[1 + index, 0] = state[index]
        assert torch.equal(memory, before)
    elif case["output_final_state"]:
        assert_close(state, expected_final, bound, "final state")
    else:
        assert state is None

    assert len(others) == (positions is not None)
    for saved in others:
        assert saved.dtype == torch.float32 and saved.shape == (len(positions), *shape) and saved.is_contiguous()
        for position, state in zip(positions, saved, strict=True):
            expected = expected_state(rule, case, start_states, padding, position)
            if expected.isnan().all():
                assert state.isnan().all(), f"position {position} has a state"
            else:
                assert_close(state, expected, bound, f"position {position}")
    return found
