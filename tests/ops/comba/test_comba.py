"""Comba's two forms against the oracle. ops/delta has the tests that it shares with the other delta rules."""

import math

import kernels
import pytest
import torch

from helpers import oracle
from helpers.cases import DTYPES, assert_close, check, comba_case, sampler
from helpers.delta_calls import COMBA_OPTIONS, HEAD_SIZES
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
