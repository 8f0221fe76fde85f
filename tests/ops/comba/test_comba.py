"""Comba's two forms against the oracle. It shares test_hard_inputs.py, test_graphs.py and test_errors.py with KDA."""

import math

import kernels
import pytest
import torch

from helpers import oracle
from helpers.cases import (
    DTYPES,
    assert_close,
    assert_same_bits,
    check,
    comba_case,
    converted,
    poisoned_memory,
    results,
    sampler,
)
from helpers.delta_calls import COMBA_OPTIONS, HEAD_SIZES, POOL_CALLS
from helpers.delta_checks import check_pool_call
from helpers.delta_rules import COMBA
from helpers.support import DEVICE, REPO_ID, VERSION, gattn

each_form = pytest.mark.parametrize("op", [gattn.chunk_comba, gattn.fused_recurrent_comba], ids=["chunk", "recurrent"])


def check_comba(case, op=gattn.chunk_comba):
    return check(op, oracle.comba, case, backward=op is gattn.chunk_comba)


@pytest.mark.kernels_ci
@each_form
def test_the_state_is_read_before_it_decays(op):
    """One token, by hand: S = 4, so r = (3 − 4) / 2 and the new S is 4 / 4 + r. Decaying first would give 2."""
    unit = torch.eye(16, device=DEVICE)[0].view(1, 1, 1, 16)
    gate, beta = (torch.full((1, 1, 1), x, device=DEVICE) for x in (math.log(1 / 4), 0.5))
    o, _ = op(q=unit, k=unit, p=unit, v=3 * unit, g=gate, beta=beta, scale=1, initial_state=4 * unit * unit.mT)
    assert_close(o, 0.5 * unit, 1e-3)


def test_the_two_forms_take_p_and_v_in_fla_s_orders():
    case = comba_case(length=5, heads=1, K=16, V=16)
    q, k, v, p, g, beta, state = (case[name] for name in ("q", "k", "v", "p", "g", "beta", "initial_state"))
    expected = oracle.comba(**case, scale=0.5)[0]
    assert_close(gattn.chunk_comba(q, k, v, p, g, beta, 0.5, state, False, True)[0], expected, 6e-3)
    assert_close(gattn.fused_recurrent_comba(q, k, p, v, g, beta, 0.5, state, False, True)[0], expected, 6e-3)


@pytest.mark.parametrize("normalize", [True, pytest.param(False, marks=pytest.mark.thorough)])
@pytest.mark.parametrize("dtype", DTYPES)
def test_types(dtype, normalize):
    case = comba_case(
        2, 140 if DEVICE == "cuda" else 70, 1, K=128, V=128, dtype=dtype, use_qk_l2norm_in_kernel=normalize
    )
    trained = check_comba(case)
    assert trained["state"].dtype == torch.float32
    with poisoned_memory():
        inferred = results(gattn.chunk_comba, case, backward=False)
    assert_same_bits(inferred, {name: trained[name] for name in inferred})


@pytest.mark.parametrize("normalize", [True, pytest.param(False, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, *(pytest.param(each, marks=pytest.mark.gpu) for each in DTYPES[1:])])
@pytest.mark.parametrize(("K", "V"), HEAD_SIZES)
def test_head_sizes(K, V, dtype, normalize):
    case = comba_case(1, 300 if DEVICE == "cuda" else 70, 1, K=K, V=V, dtype=dtype, use_qk_l2norm_in_kernel=normalize)
    check_comba(case)
    if DEVICE == "cuda":
        check(gattn.chunk_comba, oracle.comba, case, backward=False)


@pytest.mark.parametrize("dtype", [torch.bfloat16, *(pytest.param(each, marks=pytest.mark.gpu) for each in DTYPES[1:])])
@pytest.mark.parametrize(("K", "V"), HEAD_SIZES)
def test_decoding_head_sizes(K, V, dtype):
    check_comba(comba_case(1, 3, 1, K=K, V=V, dtype=dtype), gattn.fused_recurrent_comba)


@pytest.mark.parametrize("options", COMBA_OPTIONS.values(), ids=COMBA_OPTIONS)
@each_form
def test_options(op, options):
    size, length = (128, 200) if DEVICE == "cuda" else (64, 9)
    options = options | {"lengths": [3, 0, 6]} if DEVICE == "cpu" and "lengths" in options else options
    check_comba(comba_case(**{"length": length, "heads": 1, "K": size, "V": size // 2, **options}), op)


@each_form
def test_p_and_beta_may_be_left_out(op):
    case = comba_case(length=9, heads=1) | {"p": None}
    del case["beta"]
    check_comba(case, op)


def test_p_need_not_resemble_k():
    case = comba_case(heads=1)
    check_comba(case | {"p": sampler(5)(*case["p"].shape).bfloat16()})


@pytest.mark.parametrize("dtype", DTYPES)
def test_strong_gates_among_weak_ones(dtype):
    """In the second chunk the weak gates come after a running sum of −35,000."""
    case = comba_case(length=140, heads=1, dtype=dtype)
    for token, gate in [(3, -6), (20, -20), (21, -1000), (40, -torch.inf), (slice(64, 114), -torch.inf)]:
        case["g"][:, token] = gate
    assert not check_comba(case)["dg"][case["g"] <= -1000].any()
    tail = gattn.chunk_comba(**case)[0][:, 114:128]
    assert_close(tail, oracle.comba(**case)[0][:, 114:128], 2e-3 if dtype == torch.float32 else 6e-3)
    check_comba(
        case | {name: case[name][:, 38:43] for name in ("q", "k", "v", "p", "g", "beta")}, gattn.fused_recurrent_comba
    )


def test_weak_gates_keep_their_history():
    length = 65536 if DEVICE == "cuda" else 256
    case = comba_case(length=length, heads=1, dtype=torch.float32)
    case["g"][:], case["beta"][:] = -1 / length, 0
    assert_close(gattn.chunk_comba(**case)[1], case["initial_state"].double() / torch.e, 2e-3)


def test_gate_beta_and_state_in_other_types():
    case = comba_case(heads=1)
    check_comba(
        case | {"g": case["g"].bfloat16(), "beta": case["beta"].float(), "initial_state": case["initial_state"].half()}
    )


@pytest.mark.parametrize("size", [1e-3, 1e3])
def test_inputs_far_from_unit_size(size):
    case = comba_case(length=70, heads=1, use_qk_l2norm_in_kernel=False)
    keys = {name: case[name] * size for name in "qkp"}
    check_comba(case | keys | {"beta": case["beta"] / size**2, "v": case["v"] * size})
    values = {name: case[name] * size**4 for name in ("v", "initial_state")}
    check_comba(case | keys | values | {"use_qk_l2norm_in_kernel": True})


def test_zero_keys_and_betas():
    case = comba_case(heads=1)
    case["beta"][:, ::3] = 0
    case["beta"][:, 1::3] *= 0.05
    case["q"][:, 5], case["k"][:, 7], case["p"][:, 8] = 0, 0, 0
    assert not check_comba(case)["dv"][:, ::3].any()


def test_the_backward_does_not_hold_on_to_inputs_that_it_never_reads():
    case = converted(comba_case(length=9, heads=1), torch.Tensor.requires_grad_)
    held = set()
    with torch.autograd.graph.saved_tensors_hooks(lambda x: held.add(x.data_ptr()) or x, lambda x: x):
        gattn.chunk_comba(**case)
    assert {name for name, x in case.items() if torch.is_tensor(x) and x.data_ptr() in held} == {"q", "k", "p", "beta"}


@pytest.mark.parametrize("call", POOL_CALLS.values(), ids=POOL_CALLS)
def test_pool(call):
    check_pool_call(COMBA, *call)


@pytest.mark.gpu
@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize("layout", [{}, {"lengths": [300, 47, 677]}, COMBA_OPTIONS["no states"]], ids=str)
def test_a_model_sized_layer_is_right_and_repeats(normalize, layout):
    case = comba_case(1, 1024, 32, K=128, V=128, use_qk_l2norm_in_kernel=normalize, **layout)
    first = check_comba(case)
    for _ in range(10):
        assert_same_bits(results(gattn.chunk_comba, case), first)
        assert torch.equal(gattn.chunk_comba(**case)[0], first["out"])


class ChunkHook(torch.nn.Module):
    def forward(self, q, k, v, p, g, beta, scale, initial_state, final, norm, cu_seqlens, cu_seqlens_cpu, **kwargs):
        raise AssertionError("the layer was not swapped in")


class RecurrentHook(torch.nn.Module):
    def forward(self, q, k, p, v, g, beta, scale, initial_state, final, norm, cu_seqlens, **kwargs):
        raise AssertionError("the layer was not swapped in")


@pytest.mark.parametrize(("hook", "name"), [(ChunkHook, "chunk_comba"), (RecurrentHook, "fused_recurrent_comba")])
def test_the_kernels_library_swaps_the_layers_in(hook, name, own_mapping):
    kernels.replace_kernel_forward_from_hub(hook, name)
    repository = kernels.LayerRepository(REPO_ID, layer_name=name, version=VERSION, trust_remote_code=True)
    kernels.register_kernel_mapping({name: {DEVICE: repository}})
    trains = hook is ChunkHook
    mode = (kernels.Mode.TRAINING if trains else kernels.Mode.INFERENCE) | kernels.Mode.TORCH_COMPILE
    layer = kernels.kernelize(hook(), mode=mode, device=DEVICE, use_fallback=False)
    check(layer, oracle.comba, comba_case(lengths=[4, 5], heads=1, V=32, scale=0.3, state_v_first=True), trains)
