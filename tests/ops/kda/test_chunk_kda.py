"""`chunk_kda` and its gradients against the oracle, over types, sizes and options."""

import random

import pytest
import torch

from helpers import oracle
from helpers.cases import DTYPES, assert_close, assert_same_bits, check, converted, kda_case, poisoned_memory, results
from helpers.delta_calls import HEAD_SIZES, KDA_OPTIONS
from helpers.support import DEVICE, gattn


def check_chunk(case, backward=True):
    return check(gattn.chunk_kda, oracle.kda, case, backward)


@pytest.mark.kernels_ci
def test_small_call():
    check_chunk(kda_case())


@pytest.mark.parametrize("normalize", [True, pytest.param(False, marks=pytest.mark.thorough)])
@pytest.mark.parametrize("dtype", DTYPES)
def test_types(dtype, normalize):
    case = kda_case(2, 140, 1, K=128, V=128, dtype=dtype, use_qk_l2norm_in_kernel=normalize)
    trained = check_chunk(case)
    assert trained["state"].dtype == torch.float32
    with poisoned_memory():
        inferred = results(gattn.chunk_kda, case, backward=False)
    assert_same_bits(inferred, {name: trained[name] for name in inferred})


@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.gpu), torch.float32])
@pytest.mark.parametrize(("K", "V"), HEAD_SIZES)
def test_head_sizes(K, V, dtype):
    # On a GPU, enough chunks to wrap around the scan's pipeline stages.
    case = kda_case(length=300 if DEVICE == "cuda" else 70, heads=1, K=K, V=V, dtype=dtype)
    check_chunk(case)
    if DEVICE == "cuda":
        check_chunk(case, backward=False)


@pytest.mark.parametrize("options", KDA_OPTIONS.values(), ids=KDA_OPTIONS)
def test_options(options):
    size = 128 if DEVICE == "cuda" else 64
    check_chunk(kda_case(**{"length": 200 if DEVICE == "cuda" else 40, "K": size, "V": size // 2, **options}))


@pytest.mark.parametrize(("dtype", "K"), [(torch.bfloat16, 16), (torch.bfloat16, 64), (torch.float16, 32)])
def test_small_heads_with_negative_eigenvalues(dtype, K):
    """Keys overlap and nothing damps a rounding error: the hardest of the random inputs."""
    check_chunk(kda_case(length=256, heads=1, K=K, V=K, dtype=dtype, **KDA_OPTIONS["negative eigenvalues"]))


def test_gate_beta_and_state_in_other_types():
    case = kda_case()
    case |= {"g": case["g"].bfloat16(), "beta": case["beta"].float(), "initial_state": case["initial_state"].half()}
    check_chunk(case)


@pytest.mark.parametrize("size", [1e-12, 1e12])
def test_values_beyond_fp16(size):
    case = kda_case()
    check_chunk(case | {"v": case["v"] * size, "initial_state": case["initial_state"] * size})


@pytest.mark.parametrize("length", [1e-3, 1e3])
def test_keys_far_from_unit_length(length):
    case = kda_case(use_qk_l2norm_in_kernel=False)
    scaled = {"q": case["q"] * length, "k": case["k"] * length, "beta": case["beta"] / length**2}
    check_chunk(case | scaled | {"v": case["v"] * length})
    check_chunk(kda_case() | {"q": case["q"] * length**2, "k": case["k"] * length**2})


def test_zero_keys_and_betas():
    case = kda_case()
    case["beta"][:, ::3] = 0
    case["beta"][:, 1::3] *= 0.05
    case["q"][:, 5], case["k"][:, 7] = 0, 0
    assert not check_chunk(case)["dv"][:, ::3].any()


@pytest.mark.parametrize("output", [0, 1], ids=["o", "state"])
def test_gradient_of_one_result_alone(output):
    def alone(function):
        def call(**case):
            both = function(**case)
            return tuple(y if index == output else y.detach() for index, y in enumerate(both))

        return call

    check(alone(gattn.chunk_kda), alone(oracle.kda), kda_case())


def test_hints_and_old_names_change_nothing():
    case = kda_case(length=70, heads=1, state_v_first=True)
    hints = {"safe_gate": True, "disable_recompute": True, "use_graph": True, "max_num_seqs": 9, "chunk_size": 32}
    renamed = case | hints | {"state_v_first": False, "transpose_state_layout": True, "lower_bound": -5}
    assert_same_bits(results(gattn.chunk_kda, renamed), results(gattn.chunk_kda, case))


@pytest.mark.parametrize("chunk_size", [32, 64])
@pytest.mark.parametrize("layout", [{"batch": 2, "length": 70}, {"lengths": [70, 0, 64, 5], "state_v_first": True}])
def test_intermediate_states(chunk_size, layout):
    case = kda_case(heads=1, K=72, V=48, **layout)
    with poisoned_memory():
        o, final_state, states = gattn.chunk_kda(**case, return_intermediate_states=True, chunk_size=chunk_size)
    expected = []
    for n, (row, start, end) in enumerate(oracle.spans(case["q"], case.get("cu_seqlens"))):
        for stop in range(start, end, chunk_size):
            prefix = {name: case[name][row : row + 1, start:stop] for name in ("q", "k", "v", "g", "beta")}
            prefix |= {"initial_state": case["initial_state"][n : n + 1], "cu_seqlens": None}
            expected.append(oracle.kda(**case | prefix)[1])
    assert states.dtype == o.dtype
    assert_close(states, torch.cat(expected).unflatten(0, (len(o), -1)), 6e-3)
    for actual, wanted in zip((o, final_state), oracle.kda(**case), strict=True):
        assert_close(actual, wanted, 6e-3)


@pytest.mark.parametrize("seed", range(3))
def test_a_sequence_stopped_anywhere_continues_from_its_state(seed):
    case, boundary = kda_case(length=150, heads=1, seed=seed), random.Random(seed).randrange(1, 150)
    tokens = {name: case[name] for name in ("q", "k", "v", "g", "beta")}
    first, state = gattn.chunk_kda(**case | converted(tokens, lambda x: x[:, :boundary]))
    second, state = gattn.chunk_kda(**case | converted(tokens, lambda x: x[:, boundary:]) | {"initial_state": state})
    for actual, expected in zip((torch.cat([first, second], 1), state), oracle.kda(**case), strict=True):
        assert_close(actual, expected, 6e-3)


def test_packing_gives_each_document_the_bits_it_has_alone():
    case = kda_case(lengths=[5, 70, 30], heads=1)
    o, states = gattn.chunk_kda(**case)
    alone = {name: case[name][:, 5:75] for name in ("q", "k", "v", "g", "beta")}
    expected = gattn.chunk_kda(**case | alone | {"initial_state": case["initial_state"][1:2], "cu_seqlens": None})
    assert torch.equal(o[:, 5:75], expected[0])
    assert torch.equal(states[1:2], expected[1])


@pytest.mark.gpu
@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize("lengths", [None, [300, 47, 677]])
@pytest.mark.parametrize("states", [{}, KDA_OPTIONS["no states"]], ids=["states", "no states"])
def test_a_model_sized_layer_is_right_and_repeats(normalize, lengths, states):
    case = kda_case(1, 1024, 32, K=128, V=128, lengths=lengths, use_qk_l2norm_in_kernel=normalize, **states)
    first = check_chunk(case)
    for _ in range(10):
        assert_same_bits(results(gattn.chunk_kda, case), first)
        assert torch.equal(gattn.chunk_kda(**case)[0], first["out"])
