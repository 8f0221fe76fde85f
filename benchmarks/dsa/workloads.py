"""The fixed cases and their inputs. Add cases, but never drop, shrink or reshape one."""

from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding

from .plain import attention_scores

INDEX_WIDTH, PAGE = 128, 64
LOGITS, TOPK, INDEXER_TOPK = "indexer_logits", "topk_indices", "indexer_topk"
ATTENTION, LOSS = "sparse_attention", "indexer_kl_loss"
LEAVES = {ATTENTION: ("q", "kv", "sink"), LOSS: ("index_q", "index_k", "weights")}

Inputs = dict[str, Any]  # an op's arguments, by name


class Case(NamedTuple):
    name: str
    op: str
    peer: str | None = None
    timed: Literal["forward", "backward", "training", "decode"] = "forward"  # training is forward and backward
    queries: int = 4096
    keys: int = 32768
    topk: int = 2048
    causal: bool = True  # the queries are the last tokens; otherwise each sees every key
    paged: bool = False  # each query has a cache of its own
    index_heads: int = 64
    fp8: bool = False  # the indexer's inputs, or the attention's cache in FlashMLA's layout
    heads: int = 128
    width: int = 576
    value_dim: int = 512
    window: int = 0  # the last keys that a query sees, as a dense range, and with it a sink
    given_lse: bool = False
    deterministic: bool = False

    @property
    def has_gradients(self) -> bool:
        return self.timed in ("backward", "training")

    @property
    def flops(self) -> int | None:
        """The FLOPs of the matmuls, over the keys in range."""
        if self.op in (LOGITS, INDEXER_TOPK):
            pairs = self.queries * self.keys - self.causal * self.queries * (self.queries - 1) // 2
            return 2 * pairs * self.index_heads * INDEX_WIDTH
        if self.op == ATTENTION:
            columns = 3 * self.width + 2 * self.value_dim if self.timed == "backward" else self.width + self.value_dim
            return 2 * self.queries * self.heads * (self.topk + self.window) * columns
        return None


V4: dict[str, Any] = {"heads": 64, "width": 512, "topk": 512, "window": 128}
CASES = (
    Case("Indexer fp8 H64", LOGITS, "DeepGEMM", fp8=True),
    Case("Indexer fp8 H32", LOGITS, "DeepGEMM", fp8=True, index_heads=32),
    Case("Indexer fp8 H16", LOGITS, fp8=True, index_heads=16),  # DeepGEMM takes 32 or 64 heads
    Case("Indexer bf16 H64", LOGITS),
    Case("Top-k of fp32", TOPK, "torch.topk"),
    Case("indexer_topk fp8", INDEXER_TOPK, "DeepGEMM + torch.topk", fp8=True),
    Case("indexer_topk fp8 N800000", INDEXER_TOPK, fp8=True, keys=800_000),
    *(Case(f"Attention H{heads}", ATTENTION, "FlashMLA", heads=heads) for heads in (128, 64, 16)),
    Case("Attention H128 N4096", ATTENTION, "FlashMLA", keys=4096, causal=False),
    Case("Attention V4", ATTENTION, "FlashMLA", **V4),
    *(Case(f"Backward H{heads}", ATTENTION, "cuDNN", "backward", heads=heads) for heads in (128, 64, 16)),
    *(Case(f"Backward H{heads} N8192", ATTENTION, "cuDNN", "backward", keys=8192, heads=heads) for heads in (128, 64)),
    Case("Backward H128, deterministic", ATTENTION, timed="backward", deterministic=True),
    Case("Backward V4", ATTENTION, "cuDNN", "backward", **V4),
    Case("Loss forward", LOSS, "cuDNN", given_lse=True),
    Case("Loss forward, no lse", LOSS, "torch.compile"),
    Case("Loss forward + backward", LOSS, "cuDNN", "training", given_lse=True),
    *(
        Case(f"Decode {batch}, {label}", op, "torch.compile", "decode", queries, 131_072, paged=paged, fp8=fp8)
        for batch, queries, paged in (("Q1", 1, False), ("Q64", 64, False), ("Q64 paged", 64, True))
        for label, op, fp8 in (
            ("indexer_topk bf16", INDEXER_TOPK, False),
            ("indexer_topk fp8", INDEXER_TOPK, True),
            ("attention", ATTENTION, False),
        )
    ),
    *(
        Case(f"Decode Q{queries}, attention fp8", ATTENTION, "FlashMLA", "decode", queries, 131_072, fp8=True)
        for queries in (1, 64)
    ),
    *(Case(f"Decode Q{queries}, top-k", TOPK, "torch.topk", "decode", queries, 131_072) for queries in (1, 64)),
)


def query_ends(case: Case) -> Tensor:
    ends = torch.arange(case.keys - case.queries + 1, case.keys + 1, dtype=torch.int32)
    return ends if case.causal else ends.fill_(case.keys)


def random_keys(case: Case, width: int) -> Tensor:
    rows = (case.queries * case.keys // PAGE, PAGE) if case.paged else (case.keys,)
    return torch.randn(*rows, width, dtype=torch.bfloat16)


def quantized(x: Tensor) -> tuple[Tensor, Tensor]:
    scale = x.abs().amax(-1).float() / 448
    return (x / scale[..., None]).to(torch.float8_e4m3fn), scale


def fp8_cache(keys: Tensor) -> Tensor:
    values, scales = quantized(keys[:, :512].unflatten(1, (4, 128)))
    return torch.cat([part.contiguous().view(torch.uint8) for part in (values.flatten(1), scales, keys[:, 512:])], 1)


def indexer_inputs(case: Case) -> Inputs:
    """The weights keep the logits near 1."""
    q = torch.randn(case.queries, case.index_heads, INDEX_WIDTH, dtype=torch.bfloat16)
    k = random_keys(case, INDEX_WIDTH)
    weights, ends = torch.randn(q.shape[:2]) * q[0].numel() ** -0.5, query_ends(case)
    inputs = {"q": q, "k": k, "weights": weights, "starts": torch.zeros_like(ends), "ends": ends}
    if case.fp8:
        (q, q_scale), (k, k_scale) = quantized(q), quantized(k)
        inputs |= {"q": q, "k": k, "weights": weights * q_scale, "k_scale": k_scale}
    return inputs


def attention_inputs(case: Case) -> Inputs:
    """Each query selects distinct keys from before its window, in random order."""
    ends = query_ends(case)
    starts = ends - case.window
    lots = torch.rand(case.queries, case.keys).masked_fill_(torch.arange(case.keys) >= starts[:, None], -1)
    q = torch.randn(case.queries, case.heads, case.width, dtype=torch.bfloat16)
    inputs = {"q": q, "kv": random_keys(case, case.width), "indices": lots.topk(case.topk).indices.int()}
    if case.fp8:
        inputs["kv"] = fp8_cache(inputs["kv"])
    return inputs | ({"starts": starts, "ends": ends, "sink": torch.randn(case.heads)} if case.window else {})


def loss_inputs(case: Case) -> Inputs:
    indexer, inputs = indexer_inputs(case), attention_inputs(case)
    if case.given_lse:
        slabs = zip(inputs["q"].split(256), inputs["indices"].split(256), strict=True)
        inputs["lse"] = torch.cat([attention_scores(q, embedding(i, inputs["kv"])).logsumexp(2) for q, i in slabs])
    return inputs | {"index_q": indexer["q"], "index_k": indexer["k"], "weights": indexer["weights"]}


def dsa_inputs(case: Case, device: str = "cuda") -> Inputs:
    torch.manual_seed(0)
    with torch.device(device):
        inputs = {
            LOGITS: lambda: indexer_inputs(case),
            TOPK: lambda: {"logits": torch.randn(case.queries, case.keys), "topk": case.topk},
            INDEXER_TOPK: lambda: indexer_inputs(case) | {"topk": case.topk},
            ATTENTION: lambda: attention_inputs(case) | {"value_dim": case.value_dim},
            LOSS: lambda: loss_inputs(case),
        }[case.op]()
        if case.paged:
            inputs["block_table"] = torch.randperm(case.queries * case.keys // PAGE).int().view(case.queries, -1)
    return inputs
