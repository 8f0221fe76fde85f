"""Bad arguments to the DSA ops are refused before any launch, by name."""

import numpy
import pytest
import torch

from helpers.cases import assert_same_bits
from helpers.dsa_cases import FORMS, FP8, each
from helpers.promises import check_refusal
from helpers.support import DEVICE, gattn, pretend_to_be

pytestmark = pytest.mark.kernels_ci


def zeros(*shape, dtype=torch.bfloat16, device=DEVICE):
    """Expanded, so that any size is free."""
    return torch.zeros((), dtype=dtype, device=device).expand(shape)


def ints(*shape, device=DEVICE):
    return zeros(*shape, dtype=torch.int32, device=device)


# Each is laid over a call with Q = 3, H = 16, N = 160 and topk = 48. D is 32 in the indexer and 48 in the attention.
RANGE_FAULTS = [
    ({"starts": 0}, TypeError, "starts must be a tensor, got int"),
    ({"starts": zeros(3)}, TypeError, "starts must have dtype torch.int32 or torch.int64, got torch.bfloat16"),
    ({"starts": ints(3, 1)}, ValueError, r"starts must have shape \[Q\], got \[3, 1\]"),
    ({"ends": ints(4)}, ValueError, r"ends must have shape .*\[3\], got \[4\]"),
    ({"ends": ints(3, device="meta")}, ValueError, "ends must be on .* got meta"),
    ({"causal": True}, TypeError, "causal"),
]
TOPK_FAULTS = [
    ({"topk": -1}, ValueError, "topk must be from 0 to .* got -1"),
    ({"topk": 2**31}, ValueError, "topk must be from 0 to .* got 2147483648"),
    ({"topk": 4.0}, TypeError, "topk must be an int, got float"),
    ({"topk": True}, TypeError, "topk must be an int, got bool"),
]
LOGITS_FAULTS = [
    ({"logits": None}, TypeError, "logits must be a tensor, got NoneType"),
    ({"logits": zeros(3, 160, dtype=torch.float64)}, TypeError, "logits must have dtype .* got torch.float64"),
    ({"logits": zeros(1, 3, 160)}, ValueError, r"logits must have shape \[Q, N\], got \[1, 3, 160\]"),
    ({"logits": zeros(3, 2**30 + 1)}, ValueError, "N must be from 0 to 1073741824, got 1073741825"),
]


def indexer_faults(q="q", k="k"):
    return [
        ({q: None}, TypeError, f"^{q} must be a tensor, got NoneType"),
        ({q: ints(3, 16, 32)}, TypeError, f"^{q} must have dtype .* got torch.int32"),
        ({q: zeros(1, 3, 16, 32)}, ValueError, rf"^{q} must have shape \[Q, H, D\], got \[1, 3, 16, 32\]"),
        ({q: zeros(3, 0, 32)}, ValueError, f"^{q}.* H must be from 1 to .* got 0"),
        ({q: zeros(3, 16, 0)}, ValueError, f"^{q}.* D must be from 1 to 256, got 0"),
        ({q: zeros(3, 16, 257), k: zeros(160, 257)}, ValueError, f"^{q}.* D must be from 1 to 256, got 257"),
        ({k: zeros(160, 32, dtype=torch.float8_e5m2)}, TypeError, f"^{k} must have dtype .* got torch.float8_e5m2"),
        ({k: zeros(160, 16)}, ValueError, rf"^{k} must have shape .*\[160, 32\], got \[160, 16\]"),
        ({k: zeros(10, 16, 32)}, ValueError, rf"^{k} must have shape \[N, D\], got \[10, 16, 32\]"),
        ({k: zeros(2**30 + 1, 32)}, ValueError, f"^{k}.* must be from 0 to 1073741824, got 1073741825"),
        ({k: zeros(160, 32, device="meta")}, ValueError, f"^{k} must be on .* got meta"),
        ({"weights": zeros(3, 16, 1)}, ValueError, r"weights must have shape .*\[3, 16\], got \[3, 16, 1\]"),
        ({"weights": zeros(3, 16, dtype=FP8)}, TypeError, "weights must have dtype"),
    ]


SCALE_FAULTS = [
    ({"k_scale": 1.0}, TypeError, "k_scale must be a tensor, got float"),
    ({"k_scale": zeros(160, 1)}, ValueError, r"k_scale must have shape .*\[160\], got \[160, 1\]"),
    ({"k_scale": zeros(160, device="meta")}, ValueError, "k_scale must be on .* got meta"),
]
# The paged calls have 13 blocks of 16 keys.
TABLE_FAULTS = [
    ({"block_table": zeros(3, 10)}, TypeError, "block_table must have dtype"),
    ({"block_table": ints(10)}, ValueError, r"block_table must have shape \[Q / S, pages\], got \[10\]"),
    ({"block_table": ints(2, 10)}, ValueError, r"block_table must have shape .* Q = 3, got \[2, 10\]"),
    ({"block_table": ints(0, 10)}, ValueError, r"block_table must have shape .* Q = 3, got \[0, 10\]"),
    ({"block_table": ints(3, 10, device="meta")}, ValueError, "block_table must be on .* got meta"),
    ({"block_table": ints(3, 2**26 + 1)}, ValueError, "block_table.* must be from 0 to 1073741824, got 1073741840"),
    ({"block_table": None}, ValueError, r"must have shape \[N, .\], got \[13, 16, "),
]
PAGED_INDEXER_FAULTS = [
    ({"k": zeros(160, 32)}, ValueError, r"k must have shape \[blocks, page, D\].* got \[160, 32\]"),
    ({"k": zeros(13, 0, 32)}, ValueError, "page size must be from 1 to .* got 0"),
    ({"k_scale": zeros(208)}, ValueError, r"k_scale must have shape .*\[13, 16\], got \[208\]"),
]
QUANTIZE_FAULTS = [
    ({"x": [1.0]}, TypeError, "x must be a tensor, got list"),
    ({"x": zeros(3, 32, dtype=FP8)}, TypeError, "x must have dtype .* got torch.float8_e4m3fn"),
    ({"x": zeros()}, ValueError, r"x must have shape \[..., D\], got \[\]"),
    ({"x": zeros(3, 0)}, ValueError, "D must be from 1 to .* got 0"),
    ({"block_size": 128}, TypeError, "block_size"),
]
ATTENTION_FAULTS = [
    ({"q": zeros(3, 16, 48, dtype=FP8)}, TypeError, "^q must have dtype .* got torch.float8_e4m3fn"),
    ({"q": zeros(3, 768)}, ValueError, r"^q must have shape \[Q, H, D\], got \[3, 768\]"),
    ({"q": zeros(3, 0, 48)}, ValueError, "^q.* H must be from 1 to .* got 0"),
    ({"q": zeros(3, 16, 641), "kv": zeros(160, 641)}, ValueError, "^q.* D must be from 1 to 640, got 641"),
    ({"kv": None}, TypeError, "kv must be a tensor, got NoneType"),
    ({"kv": zeros(160, 48, dtype=torch.int8)}, TypeError, "kv must have dtype .* got torch.int8"),
    ({"kv": zeros(160, 1, 48)}, ValueError, r"kv must have shape \[N, D\], got \[160, 1, 48\]"),
    ({"kv": zeros(160, 32)}, ValueError, r"kv must have shape .*\[160, 48\], got \[160, 32\]"),
    ({"kv": zeros(2**30 + 1, 48)}, ValueError, "kv.* must be from 0 to 1073741824, got 1073741825"),
    ({"kv": zeros(160, 48, device="meta")}, ValueError, "kv must be on .* got meta"),
    ({"k_rope": zeros(160, 16)}, ValueError, r"kv must have shape .*\[160, 32\], got \[160, 48\]"),
    ({"k_rope": zeros(99, 16), "kv": zeros(160, 32)}, ValueError, r"k_rope must have .*\[160, 16\], got \[99, 16\]"),
    ({"k_rope": zeros(160, 0)}, ValueError, "k_rope.* R must be from 1 to 128, got 0"),
    ({"k_rope": zeros(160, 129)}, ValueError, "k_rope.* R must be from 1 to 128, got 129"),
    ({"k_rope": zeros(160, 48), "kv": zeros(160, 0)}, ValueError, "kv's width.* from 1 to 512, got 0"),
    ({"q": zeros(3, 16, 577), "kv": zeros(160, 513), "k_rope": zeros(160, 64)}, ValueError, "to 512, got 513"),
    ({"k_rope": ints(160, 16)}, TypeError, "k_rope must have dtype"),
    ({"indices": None}, (TypeError, ValueError), "indices must be a tensor.* got None"),
    ({"indices": zeros(3, 48)}, TypeError, "indices must have dtype .* got torch.bfloat16"),
    ({"indices": ints(3, 1, 48)}, ValueError, r"indices must have shape \[Q, topk\], got \[3, 1, 48\]"),
    ({"indices": ints(2, 48)}, ValueError, r"indices must have shape .*\[3, 48\], got \[2, 48\]"),
    ({"indices": ints(3, 48, device="meta")}, ValueError, "indices must be on .* got meta"),
    ({"scale": "1"}, TypeError, "scale must be a number, got str"),
    ({"scale": torch.nan}, ValueError, "scale must be finite in fp32, got nan"),
    ({"scale": 1e39}, ValueError, r"scale must be finite in fp32, got 1e\+39"),
    ({"sm_scale": 1.0}, TypeError, "sm_scale"),
]
OUTPUT_FAULTS = [
    ({"value_dim": 0}, ValueError, "value_dim must be from 1 to 48, got 0"),
    ({"value_dim": 49}, ValueError, "value_dim must be from 1 to 48, got 49"),
    ({"value_dim": 32.0}, TypeError, "value_dim must be an int, got float"),
    ({"sink": 0.0}, TypeError, "sink must be a tensor, got float"),
    ({"sink": zeros(3, 16)}, ValueError, r"sink must have shape .*\[16\], got \[3, 16\]"),
    ({"sink": zeros(16, device="meta")}, ValueError, "sink must be on .* got meta"),
    ({"starts": ints(3)}, ValueError, "starts and ends must be given together, got only starts"),
    ({"ends": ints(3)}, ValueError, "starts and ends must be given together, got only ends"),
]
PAGED_ATTENTION_FAULTS = [
    ({"kv": zeros(160, 32)}, ValueError, r"kv must have shape \[blocks, page, D\].* got \[160, 32\]"),
    ({"k_rope": zeros(26, 8, 16)}, ValueError, r"k_rope must have shape .*\[13, 16, 16\], got \[26, 8, 16\]"),
]
LOSS_FAULTS = [
    ({"index_q": zeros(3, 16, 32, dtype=FP8)}, TypeError, "index_q must have dtype .* got torch.float8_e4m3fn"),
    ({"index_k": zeros(160, 32, dtype=FP8)}, TypeError, "index_k must have dtype .* got torch.float8_e4m3fn"),
    ({"q": zeros(4, 16, 48)}, ValueError, r"^q must have shape .*\[3, 16, 48\], got \[4, 16, 48\]"),
    ({"q": zeros(3, 16, 48, device="meta")}, ValueError, "^q must be on .* got meta"),
    ({"lse": zeros(16, 3)}, ValueError, r"lse must have shape .*\[3, 16\], got \[16, 3\]"),
    ({"lse": ints(3, 16)}, TypeError, "lse must have dtype"),
    ({"kv_indices": ints(3, 48)}, ValueError, r"kv_indices must have shape \[Q, topk, group\], got \[3, 48\]"),
    ({"kv_indices": ints(3, 24, 2)}, ValueError, r"kv_indices must have shape .*\[3, 48, 2\], got \[3, 24, 2\]"),
    ({"kv_indices": zeros(3, 48, 2)}, TypeError, "kv_indices must have dtype"),
]
RANGED_LOSS_FAULTS = [
    ({"indices": ints(3, 48)}, ValueError, "indices must be None with starts and ends"),
    ({"kv_indices": ints(3, 48, 2)}, ValueError, "kv_indices must be None with starts and ends"),
    ({"starts": None}, ValueError, "starts and ends must be given together, got only ends"),
    ({"starts": None, "ends": None}, ValueError, "indices must be a tensor unless starts and ends are given"),
]
FAULTS = {
    "logits": indexer_faults() + SCALE_FAULTS + RANGE_FAULTS,
    "paged logits": TABLE_FAULTS + PAGED_INDEXER_FAULTS,
    "quantize": QUANTIZE_FAULTS,
    "topk": LOGITS_FAULTS + TOPK_FAULTS + RANGE_FAULTS,
    "indexer_topk": indexer_faults() + SCALE_FAULTS + RANGE_FAULTS + TOPK_FAULTS,
    "paged indexer_topk": TABLE_FAULTS + PAGED_INDEXER_FAULTS,
    "attention": ATTENTION_FAULTS + OUTPUT_FAULTS,
    "paged attention": TABLE_FAULTS + PAGED_ATTENTION_FAULTS + RANGE_FAULTS,
    "loss": indexer_faults("index_q", "index_k") + ATTENTION_FAULTS + LOSS_FAULTS,
    "ranged loss": RANGE_FAULTS + RANGED_LOSS_FAULTS,
}


@pytest.mark.parametrize(
    ("form", "fault", "error", "message"),
    [
        pytest.param(FORMS[name], *fault, id=f"{name}: {fault[2]}")
        for name, faults in FAULTS.items()
        for fault in faults
    ],
)
def test_bad_arguments(form, fault, error, message, monkeypatch):
    check_refusal(form, form.case(3) | fault, error, message, monkeypatch)


@pytest.mark.parametrize(("form", "name"), [("topk", "topk"), ("indexer_topk", "topk"), ("attention", "value_dim")])
def test_numpy_integers_are_counts(form, name):
    case = FORMS[form].case(1)
    assert_same_bits(FORMS[form](**case | {name: numpy.int64(16)}), FORMS[form](**case | {name: 16}))


@each("paged logits", "paged indexer_topk", "quantize")
def test_fp8_is_refused_by_an_interpreter_that_is_not_patched(form, monkeypatch):
    monkeypatch.setattr(gattn.ops.utils.launch, "INTERPRETED", True)
    monkeypatch.setattr(gattn.ops.utils.launch, "interpreter_is_patched", lambda: False)
    case = form.case(dtype=torch.float32) if form.op == "quantize_fp8" else form.case()
    check_refusal(form, case, TypeError, "^(q in fp8|quantize_fp8) can't run in Triton's interpreter", monkeypatch)


@pytest.mark.gpu
@each("paged logits", "paged indexer_topk", "quantize")
def test_fp8_on_a_gpu_before_ada(form, monkeypatch):
    pretend_to_be(86, monkeypatch)
    check_refusal(form, form.case(), ValueError, "fp8 needs .* compute capability 8.9 or more, got 8.6", monkeypatch)
