"""`fused_recurrent_kda` against the oracle, and its pool of states."""

import pytest
import torch

import oracle
from cases import DTYPES, TOKEN_INPUTS, assert_close, check, comba_case, kda_case, poisoned_memory, sampler
from support import DEVICE, gattn
from test_chunk_kda import HEAD_SIZES, OPTIONS


def check_recurrent(case):
    return check(gattn.fused_recurrent_kda, oracle.kda, case, backward=False)


@pytest.mark.kernels_ci
@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize("dtype", DTYPES)
def test_types(dtype, normalize):
    check_recurrent(kda_case(2, 1, dtype=dtype, use_qk_l2norm_in_kernel=normalize))


@pytest.mark.parametrize("values_first", [False, True])
@pytest.mark.parametrize(("K", "V"), HEAD_SIZES)
def test_head_sizes(K, V, values_first):
    check_recurrent(kda_case(1, 3, 1, K=K, V=V, state_v_first=values_first))


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_options(options):
    options = options | {"lengths": [3, 0, 1]} if "lengths" in options else options
    check_recurrent(kda_case(**{"length": 4, "K": 32, "V": 16, **options}))


def test_in_place_without_a_pool():
    case = kda_case(2, 2)
    _, expected = oracle.kda(**case)
    _, state = gattn.fused_recurrent_kda(**case, inplace_final_state=True)
    assert state is case["initial_state"]
    assert_close(state, expected, 1e-5)


# lengths, slots, accepted tokens
POOL_CALLS = {
    "one slot each": ([1, 1], [4, 2], None),
    "padding": ([1, 1], [-1, 3], None),
    "past the pool": ([1, 1], [8, 2**31 - 1], None),
    "several tokens, one slot": ([3, 0, 2], [5, 1, 0], None),
    "a slot a token": ([3, 3], [[0, 1, 2], [5, 4, 3]], None),
    "speculative": ([3, 2], [[0, 1, 2], [5, 4, 3]], [2, 3]),
    "none or too many accepted": ([2, 2], [[6, 1], [5, 4]], [0, 99]),
    "padded tokens": ([3, 3], [[0, 1, -1], [-1, 4, 3]], [1, 1]),
    "more tokens than slots": ([3, 1], [[0, 1], [4, 3]], None),
}


def every_other(x):
    """x as a column of a larger table, whose other column names a real slot."""
    return torch.stack([x, torch.full_like(x, 7)], -1)[..., 0]


def check_pool_call(
    lengths, slots, accepted, values_first=False, dtype=torch.float32, device=DEVICE, comba=False, **sizes
):
    op, expected_op, make = gattn.fused_recurrent_kda, oracle.kda, kda_case
    if comba:
        op, expected_op, make = gattn.fused_recurrent_comba, oracle.comba, comba_case
    case = make(lengths=lengths, state_v_first=values_first, **{"K": 32, "V": 48} | sizes)
    case = {name: x.to(device) if torch.is_tensor(x) else x for name, x in case.items()}
    # The pool is a strided part of a larger buffer, so that a stray write would show.
    memory = sampler(5)(10, 2, *case["initial_state"].shape[1:]).to(device, dtype)
    expected_memory, expected_o = memory.double(), torch.zeros_like(case["v"], dtype=torch.float64)
    pool, expected_pool, written = memory[1:9, 0], expected_memory[1:9, 0], torch.zeros(10, 2, dtype=torch.bool)
    for n, (_, start, end) in enumerate(oracle.spans(case["q"], case["cu_seqlens"])):
        row = slots[n] if isinstance(slots[n], list) else [slots[n]] * max(end - start, 1)
        source = row[0] if accepted is None else row[min(max(accepted[n], 1), len(row)) - 1]
        for count, slot in zip(range(1, end - start + 1), row, strict=False):
            if source in range(8) and slot in range(8):
                piece = {name: case[name][:, start : start + count] for name in TOKEN_INPUTS & case.keys()}
                o, state = expected_op(**case | piece | {"initial_state": pool[source][None], "cu_seqlens": None})
                expected_o[0, start + count - 1], expected_pool[slot], written[1 + slot, 0] = o[0, -1], state[0], True

    with poisoned_memory():
        o, returned = op(
            **case | {"initial_state": pool},
            ssm_state_indices=every_other(torch.tensor(slots, dtype=torch.int32, device=device)),
            num_accepted_tokens=None if accepted is None else every_other(torch.tensor(accepted, device=device)),
        )
    assert returned is pool
    assert_close(o, expected_o, 6e-3)
    assert not o[expected_o == 0].any()
    assert_close(memory[written], expected_memory[written], 1e-5 if dtype == torch.float32 else 6e-3)
    assert torch.equal(memory[~written].double(), expected_memory[~written])


@pytest.mark.parametrize("call", POOL_CALLS.values(), ids=POOL_CALLS)
def test_pool(call):
    check_pool_call(*call)


def test_pool_of_bf16_states_with_values_first():
    check_pool_call(*POOL_CALLS["speculative"], values_first=True, dtype=torch.bfloat16)


def test_pool_with_a_dense_batch():
    case = kda_case(2, 1)
    expected_o, expected_state = oracle.kda(**case)
    pool = case["initial_state"].flip(0)
    slots = torch.tensor([1, 0], device=DEVICE)
    o, _ = gattn.fused_recurrent_kda(**case | {"initial_state": pool}, ssm_state_indices=slots)
    assert_close(o, expected_o, 6e-3)
    assert_close(pool.flip(0), expected_state, 1e-5)
