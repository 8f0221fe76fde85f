"""Seeded inputs for the DSA ops, and their comparison with the oracle.

On a GPU each new width, head count, type or optional input costs compiles, so tests keep to the defaults if they can.
"""

import contextlib
import math
from unittest import mock

import pytest
import torch

from helpers import flashmla_cache, oracle
from helpers.cases import (
    BOUNDS,
    assert_close,
    assert_same_bits,
    converted,
    guarded_results,
    poisoned_memory,
    results,
    sampler,
    with_tensors,
)
from helpers.support import DEVICE, gattn

FP8 = torch.float8_e4m3fn
# Few queries take a program each in the indexer, and use split-KV in the attention. Many do neither.
FEW, MANY = (7 if DEVICE == "cuda" else 3), 133
OUTPUTS = {
    "indexer_logits": ["logits"],
    "quantize_fp8": ["values", "scale"],
    "topk_indices": ["indices"],
    "indexer_topk": ["indices"],
    "sparse_attention": ["out", "lse"],
    "indexer_kl_loss": ["loss"],
}
QUERY_INPUTS = [
    "x",
    "logits",
    "index_q",
    "q",
    "weights",
    "indices",
    "kv_indices",
    "starts",
    "ends",
    "block_table",
    "lse",
]
KEY_INPUTS = ["index_k", "k", "k_scale", "kv", "k_rope"]
# The models' sizes, with the attention on the latent cache.
LATENT = {"D": 576, "value_dim": 512}
ATTENTIONS = {
    "deepseek_v32": {"H": 128, **LATENT},
    "deepseek_v32, k_rope": {"H": 128, "R": 64, **LATENT},
    "glm_moe_dsa": {"H": 64, **LATENT},
    "glm_moe_dsa, k_rope": {"H": 64, "R": 64, **LATENT},
    "hy_v4": {"H": 32, "sink": True, **LATENT},
    "hy_v4, k_rope": {"H": 32, "R": 64, "sink": True, **LATENT},
    "16 heads": {"H": 16, **LATENT},
    "16 heads, k_rope": {"H": 16, "R": 64, **LATENT},
    "glm5_next": {"H": 64, "D": 512, "topk": 2063},
    "deepseek_v4": {"H": 64, "D": 512, "topk": 512, "window": 128, "sink": True},
}
LOSSES = {
    "deepseek_v32": {"index_heads": 64, "H": 128, "D": 576, "R": 64},
    "glm_moe_dsa": {"index_heads": 32, "H": 64, "D": 576},
    "hy_v4": {"index_heads": 16, "H": 32, "D": 576, "R": 64, "lse": True},
    "glm5_next": {"index_heads": 32, "H": 64, "D": 512, "N": 160, "topk": 128, "group": 16},
    "deepseek_v4": {"index_heads": 64, "H": 64, "D": 512, "topk": 512, "group": 1, "lse": True},
}


def integers(values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def random_indices(randn, Q, N, topk):
    """[Q, topk] distinct keys in no order, with -1 here and there."""
    indices = randn(Q, max(N, topk)).argsort()[:, :topk]
    return indices.where((indices < N) & (randn(Q, topk) < 1.3), -1).int()


def ranges(randn, Q, N):
    """Most of the keys, with both bounds at any alignment."""
    starts, margins = (randn(2, Q).sigmoid() * (N // 4)).int()
    return {"starts": starts.clone(), "ends": N - margins}


def windows(randn, Q, N, size):
    ends = (randn(Q).sigmoid() * N).int()
    return {"starts": ends - size, "ends": ends}


def cache_layout(randn, Q, N, page):
    """The keys' leading shape, and a block_table that gives each query its own order of most of the blocks."""
    if page is None:
        return (N,), {}
    blocks = N // page + 3
    return (blocks, page), {"block_table": randn(Q, blocks).argsort()[:, : N // page].int()}


def draws(seed, *sizes):
    return sampler(seed, DEVICE if math.prod(sizes) > 2**20 else "cpu")


def indexer_case(Q=FEW, N=160, H=16, D=32, dtype=torch.bfloat16, page=None, seed=0, **options):
    randn = draws(seed, Q + N, H, D)
    rows, table = cache_layout(randn, Q, N, page)
    case = {"q": randn(Q, H, D).to(dtype), "k": randn(*rows, D).to(dtype), "weights": randn(Q, H) / math.sqrt(H * D)}
    if dtype == FP8:
        case["k_scale"] = (randn(*rows) / 2).exp()
    return case | ranges(randn, Q, N) | table | options


def quantize_case(Q=FEW, H=16, D=32, dtype=torch.bfloat16, seed=0):
    randn = sampler(seed)
    return {"x": (randn(Q, H, D) * randn(Q, H, 1).exp()).to(dtype)}


def topk_case(Q=FEW, N=160, topk=48, dtype=torch.float32, seed=0, **options):
    randn = draws(seed, Q, N)
    return {"logits": randn(Q, N).to(dtype), "topk": topk} | ranges(randn, Q, N) | options


def attention_inputs(randn, Q, rows, H, D, R, dtype):
    """D is the whole key's width, of which k_rope holds R."""
    case = {"q": randn(Q, H, D).to(dtype), "kv": randn(*rows, D - R).to(dtype)}
    return case | ({"k_rope": randn(*rows, R).to(dtype)} if R else {})


def attention_case(
    Q=FEW, N=160, H=16, D=48, R=0, topk=48, dtype=torch.bfloat16, sink=False, window=0, page=None, seed=0, **options
):
    randn = draws(seed, Q + N, H, D)
    rows, table = cache_layout(randn, Q, N, page)
    case = attention_inputs(randn, Q, rows, H, D, R, dtype) | {"indices": random_indices(randn, Q, N, topk)} | table
    if sink:
        case["sink"] = randn(H) + math.log(1 + topk + window)  # about as heavy as the keys together
    return case | (windows(randn, Q, N, window) if window else {}) | {"return_lse": True} | options


def fp8_attention_case(Q=FEW, N=192, H=16, D=576, page=64, paged=False, **options):
    """With FlashMLA's fp8 cache as kv."""
    case = attention_case(Q, N, H, D, page=page if paged else None, value_dim=512, **options)
    return case | {"kv": flashmla_cache.packed(case["kv"].view(-1, page, D))}


def loss_case(
    Q=FEW,
    N=160,
    index_heads=16,
    index_width=32,
    H=16,
    D=48,
    R=0,
    topk=48,
    dtype=torch.bfloat16,
    group=None,
    lse=False,
    window=None,
    seed=0,
    **options,
):
    """With `group`, each of the indexer's N keys pools that many rows of kv. A `window` replaces the indices."""
    randn = draws(seed, Q + N, H, D)
    case = {
        "index_q": randn(Q, index_heads, index_width).to(dtype),
        "index_k": randn(N, index_width).to(dtype),
        "weights": randn(Q, index_heads) / math.sqrt(index_heads * index_width),
        "indices": random_indices(randn, Q, N, topk),
    } | attention_inputs(randn, Q, (N * (group or 1),), H, D, R, dtype)
    if group:
        case["kv_indices"] = case["indices"][:, :, None] * group + integers(range(group))
    if lse:
        case["lse"] = 2 * randn(Q, H) + math.log(1 + topk) + 4  # the heads give their keys very unequal total weights
    if window:
        case |= {"indices": None} | windows(randn, Q, N, window)
    return case | options


class Form:
    """An op with some of its optional inputs. Calling it gives its outputs by name."""

    def __init__(self, op, make, **defaults):
        self.op, self.make, self.defaults = op, make, defaults
        self.trains = op in ("sparse_attention", "indexer_kl_loss")

    def __call__(self, **case):
        return self.named(getattr(gattn, self.op)(**case))

    def oracle(self, **case):
        return self.named(getattr(oracle, self.op)(**case))

    def named(self, outputs):
        outputs = outputs if isinstance(outputs, tuple) else [outputs]
        return dict(zip(OUTPUTS[self.op], outputs, strict=False))

    def case(self, Q=FEW, **options):
        return self.make(Q, **self.defaults | options)


OPS = {
    "logits": Form("indexer_logits", indexer_case),
    "quantize": Form("quantize_fp8", quantize_case),
    "topk": Form("topk_indices", topk_case),
    "indexer_topk": Form("indexer_topk", indexer_case, topk=48),
    "attention": Form("sparse_attention", attention_case),
    "loss": Form("indexer_kl_loss", loss_case),
}
EVERY_OPTION = {
    "paged logits": Form("indexer_logits", indexer_case, dtype=FP8, page=16),
    "paged indexer_topk": Form("indexer_topk", indexer_case, dtype=FP8, page=16, topk=48),
    "paged attention": Form("sparse_attention", attention_case, R=16, value_dim=32, sink=True, window=20, page=16),
    "pooled loss": Form("indexer_kl_loss", loss_case, R=16, group=2, lse=True),
    "ranged loss": Form("indexer_kl_loss", loss_case, R=16, window=70, lse=True),
}
FORMS = OPS | EVERY_OPTION
LOGITS, QUANTIZE, TOPK, INDEXER_TOPK, ATTENTION, LOSS = OPS.values()
FP8_ATTENTION = Form("sparse_attention", fp8_attention_case)


def on_gpu(*values, **options):
    return pytest.param(*values, marks=pytest.mark.gpu, **options)


def each(*names, gpu=()):
    forms = [pytest.param(FORMS[name], id=name) for name in names] + [on_gpu(FORMS[name], id=name) for name in gpu]
    return pytest.mark.parametrize("form", forms)


each_op, each_form = each(*OPS), each(*FORMS)
each_fullest_op = each("quantize", "topk", *EVERY_OPTION)
few_and_many = pytest.mark.parametrize("Q", [FEW, on_gpu(MANY)], ids=["few", "many"])


def with_index_tensors(case, convert):
    return with_tensors(case, lambda x: x if x.is_floating_point() else convert(x))


def with_nan_in_unused_keys(case):
    """The case with ranges and indices that avoid some keys, and its twin with NaN in those keys.

    They include the first and the last, where a masked index would be sent, and the neighbours of each range.
    """

    def unused(positions):
        return (positions % 16 < 3) | (positions % 16 > 12)

    def poisoned(x):
        rows = x.shape[:2] if "block_table" in case else x.shape[:1]
        positions = torch.arange(rows.numel(), device=DEVICE).view(*rows, *[1] * (x.ndim - len(rows)))
        pooling = len(x) // len(case["index_k"]) if "index_k" in case else 1
        return x.float().where(~unused(positions // pooling), torch.nan).to(x.dtype)

    case = with_tensors(case, lambda x: x.where(~unused(x), -1), ["indices"])  # their groups of kv_indices stay
    if "starts" in case:
        page_starts = case["starts"].clamp_min(0) // 16 * 16
        case |= {"starts": page_starts + 3, "ends": page_starts + 13}
    return case, with_tensors(case, poisoned, KEY_INPUTS)


def float_atomics():
    """`poisoned_memory` works through deterministic mode. This hides that from the ops, which then sum as usual."""
    return mock.patch.object(torch, "are_deterministic_algorithms_enabled", lambda: False)


def assert_accurate(found, expected, dtype):
    """`dtype` is the queries'.

    Logits and lse come from matmuls of exact inputs that accumulate in fp32, so they are held to fp32's bound. Their
    -inf must be in place.
    """
    assert found.keys() == expected.keys()
    for name, x in found.items():
        if name in ("logits", "lse"):
            missing = expected[name].isneginf()
            assert x.dtype == torch.float32 and torch.equal(x.isneginf(), missing), name
            assert_close(x.where(~missing, 0), expected[name].where(~missing, 0), BOUNDS[torch.float32][0], name)
        else:
            assert_close(x, expected[name], max(BOUNDS[t][name.startswith("d")] for t in (dtype, x.dtype)), name)


def check_dsa(form, case, backward=True, deterministic=False):
    """Hold the logits, the attention or the loss to its promised types and accuracy. Returns `results`."""
    backward = backward and form.trains
    with contextlib.nullcontext() if deterministic else float_atomics():
        found = guarded_results(form, case, backward)
    dtype = next(iter(case.values())).dtype
    assert_accurate(found, results(form.oracle, converted(case, torch.Tensor.double), backward), dtype)
    for name, promised in {"out": dtype, "loss": torch.float32}.items():
        assert name not in found or found[name].dtype == promised
    return found


def exact_on_fp8_cache(case):
    keys = flashmla_cache.unpacked(case["kv"])
    exact = converted(case, torch.Tensor.double) | {"kv": keys if "block_table" in case else keys.flatten(0, 1)}
    return results(FP8_ATTENTION.oracle, exact, backward=False)


def check_on_fp8_cache(case):
    found = guarded_results(FP8_ATTENTION, case, backward=False)
    assert_accurate(found, exact_on_fp8_cache(case), case["q"].dtype)
    return found


def check_topk(case):
    with poisoned_memory():
        found = gattn.topk_indices(**case)
    assert found.dtype == torch.int32
    assert torch.equal(found, oracle.topk_indices(**case))
    return found


def check_indexer_topk(case):
    """Against the op's own logits, since no other sum breaks near ties the same way."""
    logits = check_dsa(LOGITS, {name: x for name, x in case.items() if name != "topk"})["logits"]
    found = guarded_results(INDEXER_TOPK, case, backward=False)
    assert found["indices"].dtype == torch.int32
    assert_same_bits(found, {"indices": oracle.topk_indices(logits, case["topk"])})
    return found


def check_quantized(x, values, scale):
    assert (values.dtype, values.shape, scale.dtype, scale.shape) == (FP8, x.shape, torch.float32, x.shape[:-1])
    expected = (x.double().abs().amax(-1) / 448).clamp_min(2**-126)
    assert ((scale - expected).abs() <= 1e-6 * expected).all()
    exact = x.double() / expected[..., None]
    nearest = exact.float().to(FP8).double()
    # Within fp32's error of a tie, either neighbour is right.
    assert ((values.double() - exact).abs() <= (nearest - exact).abs() + 1e-6 * exact.abs()).all()


def check_any(form, case):
    if form.op == "quantize_fp8":
        check_quantized(case["x"], **guarded_results(form, case, backward=False))
    elif form.op == "topk_indices":
        check_topk(case)
    elif form.op == "indexer_topk":
        check_indexer_topk(case)
    else:
        check_dsa(form, case)
