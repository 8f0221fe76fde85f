"""Bad arguments are refused before any launch, by name, and nothing is changed."""

import pytest
import torch

from helpers.cases import boundaries, comba_case, conv_case, converted, gdn_case, kda_case, merge_case
from helpers.promises import check_refusal
from helpers.support import DEVICE, gattn, pretend_to_be

pytestmark = pytest.mark.kernels_ci


def zeros(*shape, dtype=torch.bfloat16, device=DEVICE):
    return torch.zeros(shape, dtype=dtype, device=device)


def indices(*shape):
    return zeros(*shape, dtype=torch.int32)


def sized(K=16, V=16):
    return kda_case(2, 3, K=K, V=V)


def sized_gdn(K=16, V=16, **options):
    return gdn_case(2, 3, K=K, V=V, **options)


GATE = {"use_gate_in_kernel": True, "A_log": zeros(2)}
# Those of KDA and of the gated delta rule.
SHARED_FAULTS = [
    ({"q": None}, TypeError, "q must be a tensor, got NoneType"),
    ({"q": zeros(2, 3, 2, 16, dtype=torch.float64)}, TypeError, "q must have dtype .*bfloat16.*got torch.float64"),
    ({"k": zeros(2, 3, 2, 16, dtype=torch.float16)}, TypeError, "q, k and v must have one dtype.*float16"),
    ({"g": indices(2, 3, 2, 16)}, TypeError, "g must have dtype"),
    ({"v": zeros(2, 3, 2, 16, device="meta")}, ValueError, "v must be on .* got meta"),
    ({"q": zeros(2, 3, 32)}, ValueError, r"q must have shape \[B, T, H, K\], got \[2, 3, 32\]"),
    ({"k": zeros(2, 4, 2, 16)}, ValueError, r"k must have shape .*\[2, 3, 2, 16\], got \[2, 4, 2, 16\]"),
    ({"v": zeros(1, 3, 2, 16)}, ValueError, "v must have shape"),
    ({"v": zeros(2, 3, 3, 16)}, ValueError, "multiple of q's 2, got 3"),
    ({"beta": zeros(2, 3, 2, 1)}, ValueError, "beta must have shape"),
    ({"scale": "1"}, TypeError, "scale must be a number, got str"),
    ({"initial_state": zeros(3, 2, 16, 16)}, ValueError, "initial_state must have shape"),
    ({"cu_seqlens": boundaries([1, 2])}, ValueError, "batch size of 1, got 2"),
    ({"cu_seqlens": [0, 3]}, TypeError, "cu_seqlens must be a tensor, got list"),
    ({"cu_seqlens": zeros(2)}, TypeError, "cu_seqlens must have dtype torch.int32 or torch.int64"),
    ({"cu_seqlens": indices(0)}, ValueError, r"cu_seqlens must have shape \[N \+ 1\]"),
    (GATE | {"A_log": zeros(3)}, ValueError, "A_log must have HV = 2 elements"),
    ({"allow_neg_eigval": True}, ValueError, "needs use_beta_sigmoid_in_kernel"),
    ({"state_v_first": True, "transpose_state_layout": True}, ValueError, "got both"),
    ({"head_first": True}, TypeError, "head_first"),
]
KDA_FAULTS = [
    *SHARED_FAULTS,
    ({"g": zeros(2, 3, 2)}, ValueError, "g must have shape"),
    (sized(K=15), ValueError, "K must be from 16 to 256, got 15"),
    (sized(V=257), ValueError, "V must be from 16 to 256, got 257"),
    (sized(V=32) | {"state_v_first": True}, ValueError, r"initial_state must have shape \[N, HV, V, K\]"),
    (GATE | {"dt_bias": zeros(2)}, ValueError, "dt_bias must have HV · K = 32 elements"),
    (GATE | {"lower_bound": 1}, ValueError, "lower_bound must be finite and at most 0, got 1"),
    (GATE | {"lower_bound": -torch.inf}, ValueError, "lower_bound must be finite"),
    ({"chunk_size": 48}, ValueError, "chunk_size must be 32 or 64, got 48"),
]
GDN_FAULTS = [
    *SHARED_FAULTS,
    ({"g": zeros(2, 3, 2, 16)}, ValueError, r"g must have shape \[B, T, HV\] = \[2, 3, 2\], got \[2, 3, 2, 16\]"),
    (sized_gdn(K=15), ValueError, "K must be from 16 to 256, got 15"),
    (sized_gdn(V=257), ValueError, "V must be from 16 to 256, got 257"),
    (sized_gdn(V=32) | {"state_v_first": True}, ValueError, r"initial_state must have shape \[N, HV, V, K\]"),
    (sized_gdn(group=2) | GATE, ValueError, "A_log must have HV = 4 elements"),
    (GATE | {"dt_bias": zeros(32)}, ValueError, "dt_bias must have HV = 2 elements"),
    (GATE | {"lower_bound": -5.0}, TypeError, "lower_bound"),
    ({"chunk_size": 48}, ValueError, "chunk_size must be 16 or 32 or 64, got 48"),
]
CHUNK_GDN_FAULTS = [
    ({"g": None}, TypeError, "g must be a tensor, got NoneType"),
    ({"beta": None}, TypeError, "beta must be a tensor, got NoneType"),
    ({"gk": None}, TypeError, "gk"),
    ({"return_intermediate_states": True}, TypeError, "return_intermediate_states"),
]
RECURRENT_GDN_FAULTS = [
    ({"gk": zeros(2, 3, 2, 16)}, ValueError, "gk must be None.*fused_recurrent_kda"),
    ({"gv": zeros(2, 3, 2, 16)}, ValueError, "gv must be None"),
    (GATE | {"g": None}, ValueError, "needs the raw gate g, got None"),
    ({"v": None, "beta": None}, TypeError, "v must be a tensor, got NoneType"),
    ({"v": zeros(2, 3), "g": None}, ValueError, r"v must have shape \[B, T, HV, V\], got \[2, 3\]"),
    ({"beta": zeros(2, 3, 2, 16)}, ValueError, r"beta must have shape \[B, T, HV\] ="),
]
CONTEXT_FAULT = ({"cp_context": object()}, TypeError, "cp_context must come from gattn.build_cp_context, got object")
POOLED = {"ssm_state_indices": indices(2)}
POOL_FAULTS = [
    (POOLED | {"initial_state": None}, ValueError, "need an initial_state"),
    (POOLED | {"inplace_final_state": False}, ValueError, "inplace_final_state must be True or None"),
    (POOLED | {"initial_state": zeros(1, 2, 16, 16).expand(4, -1, -1, -1)}, ValueError, "expanded view"),
    (POOLED | {"num_accepted_tokens": indices(3)}, ValueError, "num_accepted_tokens must have shape"),
    ({"ssm_state_indices": indices(3)}, ValueError, "ssm_state_indices must have shape"),
    ({"ssm_state_indices": indices(2, 2)}, ValueError, "a column for each of 3 tokens, got 2"),
    ({"ssm_state_indices": zeros(2)}, TypeError, "ssm_state_indices must have dtype"),
    ({"num_accepted_tokens": indices(2)}, ValueError, "needs ssm_state_indices"),
]
POSITIONS = {"state_positions": indices(3)}
SERVING_FAULTS = [
    (POOLED | {"initial_state": None}, ValueError, "need an initial_state"),
    (POOLED | {"initial_state": zeros(1, 2, 16, 16).expand(4, -1, -1, -1)}, ValueError, "expanded view"),
    (POOLED | {"initial_state": zeros(4, 1, 16, 16)}, ValueError, r"initial_state must have shape .* \[4, 2, 16, 16\]"),
    (POOLED | {"cp_context": object()}, ValueError, "ssm_state_indices or .* cp_context must be None"),
    ({"ssm_state_indices": indices(3)}, ValueError, r"ssm_state_indices must have shape \[N\] = \[2\], got \[3\]"),
    ({"ssm_state_indices": indices(2, 3)}, ValueError, r"ssm_state_indices must have shape .* got \[2, 3\]"),
    ({"ssm_state_indices": zeros(2)}, TypeError, "ssm_state_indices must have dtype"),
    ({"ssm_state_indices": [0, 1]}, TypeError, "ssm_state_indices must be a tensor, got list"),
    ({"ssm_state_indices": indices(2).to("meta")}, ValueError, "ssm_state_indices must be on"),
    (POSITIONS | {"initial_state": zeros(4, 2, 16, 16)}, ValueError, r"initial_state must have shape .* \[2, 2, 16"),
    (POSITIONS | {"cp_context": object()}, ValueError, "state_positions, cp_context must be None"),
    ({"state_positions": indices(2, 1)}, ValueError, r"state_positions must have shape \[M\], got \[2, 1\]"),
    ({"state_positions": zeros(2)}, TypeError, "state_positions must have dtype"),
    ({"state_positions": [0]}, TypeError, "state_positions must be a tensor, got list"),
    ({"state_positions": indices(2).to("meta")}, ValueError, "state_positions must be on"),
]
KDA_SERVING_FAULTS = [
    (POOLED | {"return_intermediate_states": True}, ValueError, "ssm_state_indices .* return_intermediate_states must"),
    (POSITIONS | {"return_intermediate_states": True}, ValueError, "state_positions, return_intermediate_states must"),
]
COMBA_FAULTS = [
    ({"p": [1]}, TypeError, "p must be a tensor, got list"),
    ({"p": zeros(2, 3, 2, 16, dtype=torch.float16)}, TypeError, "k, p and v must have one dtype.*float16"),
    ({"p": zeros(2, 3, 1, 16)}, ValueError, r"p must have shape \[B, T, H, K\] = \[2, 3, 2, 16\]"),
    ({"p": zeros(2, 3, 2, 16, device="meta")}, ValueError, "p must be on .* got meta"),
    ({"g": zeros(2, 3, 2, 16)}, ValueError, r"g must have shape \[B, T, HV\] ="),
    ({"g": None, "beta": None}, TypeError, "g must be a tensor"),
    ({"k": None, "p": None}, TypeError, "k must be a tensor"),
    ({"v": zeros(2, 3, 2, 257)}, ValueError, "V must be from 16 to 256"),
    ({"cu_seqlens": boundaries([1, 2])}, ValueError, "batch size of 1, got 2"),
    ({"use_gate_in_kernel": True}, TypeError, "use_gate_in_kernel"),
]
SUMMARY_FAULTS = [
    ({"k": zeros(2, 3, 32)}, ValueError, r"k must have shape \[B, T, H, K\]"),
    ({"v": zeros(2, 3, 3, 16)}, ValueError, "multiple of k's 2, got 3"),
    ({"initial_state": None}, TypeError, "initial_state"),
]
MERGE_FAULTS = [
    ({"transitions": None}, TypeError, "transitions must be a tensor"),
    ({"offsets": indices(3, 2, 1, 16, 24)}, TypeError, "offsets must have dtype"),
    ({"offsets": zeros(2, 1, 16, 24)}, ValueError, r"offsets must have shape \[P, N, HV, K, V\]"),
    ({"transitions": zeros(3, 2, 1, 16, 24)}, ValueError, r"transitions must have shape .* = \[3, 2, 1, 16, 16\]"),
    ({"initial_state": zeros(2, 1, 24, 16)}, ValueError, "initial_state must have shape"),
    ({"initial_state": zeros(2, 1, 16, 24, device="meta")}, ValueError, "initial_state must be on"),
    (merge_case(1, 1, K=257), ValueError, "K must be from 1 to 256, got 257"),
]
FILTER_FAULTS = [
    ({"x": indices(2, 20, 48)}, TypeError, "x must have dtype"),
    ({"x": zeros(48)}, ValueError, "x must have shape"),
    ({"weight": None}, TypeError, "weight must be a tensor"),
    ({"weight": zeros(48, 1, 4)}, ValueError, r"weight must have shape \[D, W\]"),
    ({"weight": zeros(47, 4), "bias": None}, ValueError, r"weight must have shape \[D, W\] = \[48, 4\]"),
    ({"weight": zeros(48, 17)}, ValueError, "W must be from 1 to 16, got 17"),
    ({"bias": zeros(47)}, ValueError, "bias must have shape"),
    ({"residual": zeros(2, 20, 1)}, ValueError, "residual must have shape"),
    ({"activation": "relu"}, ValueError, "activation must be .* got 'relu'"),
    ({"seq_idx": None}, TypeError, "seq_idx"),
]
CONV_FAULTS = [
    ({"initial_state": zeros(2, 48, 3)}, ValueError, "initial_state must have shape"),
    ({"cu_seqlens": boundaries([20])}, ValueError, "batch size of 1, got 2"),
    ({"backend": "fast"}, ValueError, "backend must be"),
    CONTEXT_FAULT,
]
UPDATE_FAULTS = [
    ({"cache": None}, TypeError, "cache must be a tensor"),
    ({"cache": zeros(3, 48, 4)}, ValueError, "cache must have shape"),
    ({"cache": zeros(2, 48, 2)}, ValueError, "L must be from 3 to 64, got 2"),
    ({"cache": zeros(1, 48, 4).expand(2, -1, -1)}, ValueError, "expanded view"),
]


def update_case():
    case = conv_case()
    return {name: case[name] for name in ("x", "weight", "bias", "residual")} | {"cache": case["initial_state"]}


def sized_comba():
    return comba_case(2, 3, K=16, V=16)


def for_summary(make):
    return lambda: {name: x for name, x in make().items() if name not in ("q", "initial_state", "output_final_state")}


CALLS = [
    ("chunk_comba", sized_comba, [*COMBA_FAULTS, ({"initial_state": zeros(2, 2, 16)}, ValueError, "initial_state")]),
    ("fused_recurrent_comba", sized_comba, COMBA_FAULTS + POOL_FAULTS),
    ("kda_summary", for_summary(sized), SUMMARY_FAULTS),
    ("comba_summary", for_summary(sized_comba), COMBA_FAULTS + SUMMARY_FAULTS),
    ("merge_summaries", merge_case, MERGE_FAULTS),
    ("chunk_gated_delta_rule", sized_gdn, [*GDN_FAULTS, *CHUNK_GDN_FAULTS, CONTEXT_FAULT]),
    ("fused_recurrent_gated_delta_rule", sized_gdn, GDN_FAULTS + RECURRENT_GDN_FAULTS + POOL_FAULTS),
    ("gated_delta_rule_summary", for_summary(sized_gdn), SUMMARY_FAULTS + CHUNK_GDN_FAULTS),
    ("chunk_kda", sized, [*KDA_FAULTS, CONTEXT_FAULT]),
    ("fused_recurrent_kda", sized, KDA_FAULTS + POOL_FAULTS),
    ("chunk_kda", sized, SERVING_FAULTS + KDA_SERVING_FAULTS),
    ("chunk_gated_delta_rule", sized_gdn, SERVING_FAULTS),
    ("chunk_comba", sized_comba, SERVING_FAULTS),
    ("causal_conv1d", conv_case, FILTER_FAULTS + CONV_FAULTS),
    ("causal_conv1d_update", update_case, FILTER_FAULTS + UPDATE_FAULTS),
]


@pytest.mark.parametrize(
    ("op", "make", "fault", "error", "message"),
    [pytest.param(op, make, *fault, id=f"{op}: {fault[2]}") for op, make, faults in CALLS for fault in faults],
)
def test_bad_arguments(op, make, fault, error, message, monkeypatch):
    check_refusal(getattr(gattn, op), make() | fault, error, message, monkeypatch)


@pytest.mark.gpu
def test_a_gpu_before_ampere(monkeypatch):
    pretend_to_be(75, monkeypatch)
    with pytest.raises(ValueError, match="compute capability 8.0 or more, got 7.5"):
        gattn.chunk_kda(**sized())


@pytest.mark.gpu
def test_boundaries_on_the_cpu():
    with pytest.raises(ValueError, match="cu_seqlens must be on cuda:0 with the other inputs, got cpu"):
        gattn.chunk_kda(**kda_case(lengths=[3]) | {"cu_seqlens": torch.tensor([0, 3])})


@pytest.mark.parametrize(
    ("op", "make", "options"),
    [
        ("fused_recurrent_kda", sized, {}),
        ("fused_recurrent_kda", sized, {"inplace_final_state": True}),
        ("fused_recurrent_gated_delta_rule", sized_gdn, {}),
        ("fused_recurrent_gated_delta_rule", sized_gdn, {"inplace_final_state": True}),
        ("chunk_kda", sized, {"return_intermediate_states": True}),
        ("causal_conv1d_update", update_case, {}),
    ],
)
def test_inference_ops_refuse_a_gradient(op, make, options):
    case = converted(make(), lambda x: x.clone().requires_grad_().clone())
    out = getattr(gattn, op)(**case, **options)[0]
    with pytest.raises(RuntimeError, match="no autograd formula|inference"):
        out.sum().backward()
