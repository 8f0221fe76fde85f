"""The ops in PyTorch: gathers, matmuls in q's type and fp32 after them. On fp64 inputs they are the exact result.

They do no more than the cases need: every query has `topk` keys to choose from, and every index names a key.
"""

import torch
from torch import Tensor
from torch.nn.functional import embedding, kl_div


def widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def weighted_heads(q: Tensor, keys: Tensor, weights: Tensor) -> Tensor:
    """Σ_h w · relu(q·k), for keys [N, D] or [Q, N, D]. bf16 holds fp8 values exactly."""
    dtype = torch.bfloat16 if q.dtype == torch.float8_e4m3fn else q.dtype
    return (weights[..., None] * (q.to(dtype) @ keys.to(dtype).mT).relu()).sum(1)


def indexer_logits(
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    starts: Tensor,
    ends: Tensor,
    k_scale: Tensor | None = None,
    block_table: Tensor | None = None,
) -> Tensor:
    def unpaged(cache: Tensor) -> Tensor:
        return cache if block_table is None else cache[block_table].flatten(1, 2)

    logits = weighted_heads(q, unpaged(k), weights)
    if k_scale is not None:
        logits = logits * unpaged(k_scale)
    positions = torch.arange(logits.shape[1], device=q.device)
    return logits.where((starts[:, None] <= positions) & (positions < ends[:, None]), -torch.inf)


def topk_indices(logits: Tensor, topk: int) -> Tensor:
    """In no order, which is the faster form: `sorted=True` runs the same selection and then a sort."""
    return logits.topk(topk, sorted=False).indices


def indexer_topk(topk: int, **inputs: Tensor) -> Tensor:
    return topk_indices(indexer_logits(**inputs), topk)


def attention_scores(q: Tensor, keys: Tensor) -> Tensor:
    return widened(q @ keys.mT) * q.shape[2] ** -0.5


def dequantized(rows: Tensor) -> Tensor:
    values, scales, rope = rows.split([512, 16, 128], -1)
    values = values.view(torch.float8_e4m3fn).float() * scales.view(torch.float32).repeat_interleave(128, -1)
    return torch.cat([values, rope.view(torch.bfloat16).float()], -1)


def sparse_attention(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    value_dim: int,
    sink: Tensor | None = None,
    starts: Tensor | None = None,
    ends: Tensor | None = None,
    block_table: Tensor | None = None,
) -> Tensor:
    """All queries' ranges have one length."""
    if starts is not None and ends is not None:
        indices = torch.cat([indices, starts[:, None] + torch.arange(int(ends[0] - starts[0]), device=q.device)], 1)
    if block_table is not None:
        page = kv.shape[1]
        blocks = block_table.long().gather(1, indices.long() // page)  # the cache has over 2^31 elements
        indices, kv = blocks * page + indices % page, kv.flatten(0, 1)
    keys = (dequantized(kv[indices]) if kv.dtype == torch.uint8 else embedding(indices, kv)).to(q.dtype)
    scores = attention_scores(q, keys)
    if sink is not None:
        scores = torch.cat([scores, sink[:, None].expand(len(q), -1, 1)], 2)
    return scores.softmax(2)[..., : keys.shape[1]].to(q.dtype) @ keys[..., :value_dim]


def indexer_kl_loss(
    index_q: Tensor, index_k: Tensor, weights: Tensor, indices: Tensor, q: Tensor, kv: Tensor, lse: Tensor | None = None
) -> Tensor:
    scores = attention_scores(q, embedding(indices, kv).to(q.dtype))
    target = (scores.softmax(2) if lse is None else (scores - lse[..., None]).exp()).sum(1)
    logits = weighted_heads(index_q, embedding(indices, index_k), weights)
    return kl_div(logits.log_softmax(1), target / target.sum(1, keepdim=True), reduction="none").sum(1)
