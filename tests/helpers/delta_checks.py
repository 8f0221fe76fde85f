"""Checks against the oracle, for the ops that `cases.check` does not fit: pools, caches and summaries."""

import torch

from helpers import oracle
from helpers.cases import (
    BOUNDS,
    TOKEN_INPUTS,
    assert_close,
    conv_case,
    poisoned_memory,
    sampler,
)
from helpers.support import DEVICE, gattn


def every_other(x):
    """x as a column of a larger table, whose other column holds a valid state index."""
    return torch.stack([x, torch.full_like(x, 7)], -1)[..., 0]


def check_pool_call(
    rule, lengths, state_indices, accepted, values_first=False, dtype=torch.float32, device=DEVICE, **sizes
):
    case = rule.case(lengths=lengths, state_v_first=values_first, **{"K": 32, "V": 48} | sizes)
    case = {name: x.to(device) if torch.is_tensor(x) else x for name, x in case.items()}
    # The pool is a strided view of a larger buffer, so that a stray write would show.
    memory = sampler(5)(10, 2, *case["initial_state"].shape[1:]).to(device, dtype)
    expected_memory, expected_o = memory.double(), torch.zeros_like(case["v"], dtype=torch.float64)
    pool, expected_pool, written = memory[1:9, 0], expected_memory[1:9, 0], torch.zeros(10, 2, dtype=torch.bool)
    for n, (_, start, end) in enumerate(oracle.spans(case["q"], case["cu_seqlens"])):
        row = state_indices[n] if isinstance(state_indices[n], list) else [state_indices[n]] * max(end - start, 1)
        source = row[0] if accepted is None else row[min(max(accepted[n], 1), len(row)) - 1]
        for count, index in zip(range(1, end - start + 1), row, strict=False):
            if source in range(8) and index in range(8):
                prefix = {name: case[name][:, start : start + count] for name in TOKEN_INPUTS & case.keys()}
                o, state = rule.oracle(**case | prefix | {"initial_state": pool[source][None], "cu_seqlens": None})
                expected_o[0, start + count - 1], expected_pool[index], written[1 + index, 0] = o[0, -1], state[0], True

    with poisoned_memory():
        o, returned = rule.recurrent(
            **case | {"initial_state": pool},
            ssm_state_indices=every_other(torch.tensor(state_indices, dtype=torch.int32, device=device)),
            num_accepted_tokens=None if accepted is None else every_other(torch.tensor(accepted, device=device)),
        )
    assert returned is pool
    assert_close(o, expected_o, 6e-3)
    assert not o[expected_o == 0].any()
    assert_close(memory[written], expected_memory[written], 1e-5 if dtype == torch.float32 else 6e-3)
    assert torch.equal(memory[~written].double(), expected_memory[~written])


def check_update(x_shape, count, kept=4, dtype=torch.bfloat16, device=None, D=48, place=dict, **options):
    """Update against the whole convolution of the cached tokens followed by the new ones."""
    randn = sampler(1)
    case = conv_case(D=D, dtype=dtype, **options)
    arguments = {name: case[name] for name in ("weight", "bias", "activation")} | {
        "residual": randn(*x_shape).to(dtype)
    }
    x, memory = randn(*x_shape).to(dtype), randn(count, kept, 2, D).to(dtype)
    if device is not None:
        x, memory = x.to(device), memory.to(device)
        arguments = {name: t.to(device) if torch.is_tensor(t) else t for name, t in arguments.items()}
    cache, neighbour = memory[:, :, 0].mT, memory[:, :, 1].clone()
    tokens = torch.cat([cache.mT, x.view(count, -1, D)], 1)
    expected = (
        oracle.conv(tokens, **arguments | {"residual": None})[0][:, kept:].reshape(x_shape) + arguments["residual"]
    )
    with poisoned_memory():
        y, returned = gattn.causal_conv1d_update(cache=cache, **place({"x": x} | arguments))
    assert returned is cache
    assert y.dtype == dtype
    assert_close(y, expected, BOUNDS[dtype][0])
    assert torch.equal(cache.mT, tokens[:, tokens.shape[1] - kept :])
    assert torch.equal(memory[:, :, 1], neighbour)


def expected_final(rule, case, **changes):
    return rule.oracle(**case | changes | {"state_v_first": False})[1]


def expected_transition(rule, case):
    """The final state from the identity, with no values."""
    key_size = case["k"].shape[3]
    identity = torch.eye(key_size, device=case["k"].device).expand(*case["initial_state"].shape[:2], -1, -1)
    return expected_final(rule, case, initial_state=identity, v=case["v"].new_zeros(*case["v"].shape[:3], key_size))


def check_summary(rule, case):
    """The offset is the final state from zero."""
    with poisoned_memory():
        transition, offset = rule.summary(**case)
    assert transition.dtype == offset.dtype == torch.float32
    bound = BOUNDS[case["k"].dtype][0]
    assert_close(offset, expected_final(rule, case, initial_state=None), bound, "offset")
    assert_close(transition, expected_transition(rule, case), bound, "transition")


def check_merge(case, reverse):
    with poisoned_memory():
        found = gattn.merge_summaries(**case, reverse=reverse)
    transitions, offsets, start = (None if x is None else x.double() for x in case.values())
    states = [offsets.new_zeros(offsets.shape[1:]) if start is None else start]
    for transition, offset in zip(
        *((transitions.mT.flip(0), offsets.flip(0)) if reverse else (transitions, offsets)), strict=True
    ):
        states.append(transition @ states[-1] + offset)
    assert found.dtype == torch.float32
    assert_close(found, torch.stack(states[::-1] if reverse else states), 1e-6)  # tf32 would give 3e-4
