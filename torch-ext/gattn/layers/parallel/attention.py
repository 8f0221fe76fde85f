"""Softmax attention of a rank's queries over every rank's keys, for layers with keys and values for each KV head."""

import sys
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...ops.dsa import sparse_attention
from ...ops.dsa.common.arguments import Expanded
from ...ops.dsa.expanded.api import MAX_WIDTH, expanded_op
from ..dsa.selection import select_keys, tokens_of_pools
from ..dsa.slabs import in_slabs
from .sharding import BatchShard


def attend_across_ranks(
    shard: BatchShard, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None, indices: Tensor | None
) -> Tensor:
    """q [1, S, H, D], k [1, S, KV heads, D] and v are the shard's. `indices` name keys of the whole batch."""
    if max(k.shape[3], v.shape[3]) > MAX_WIDTH:
        raise ValueError(f"context parallelism takes heads of at most {MAX_WIDTH}, got {k.shape[3]} and {v.shape[3]}")
    kv, (starts, ends) = torch.cat([k, v], 3), shard.visible
    q = q.unflatten(2, (k.shape[2], -1))
    if indices is not None:
        return _attend_to_selected(q, shard.gather(kv), indices, scale)
    if window is None or window > shard.total:
        return _attend_in_ranges(q, shard.gather(kv)[:, : shard.run_ends[-1]], starts, ends, scale)
    starts = starts.maximum(shard.tokens - (window - 1))
    places = shard.places_with_halo(starts[0], window - 1)[None]
    return _attend_in_ranges(q, shard.with_halo(kv, window - 1), places, places + ends - starts, scale)


def _attend_in_ranges(q: Tensor, kv: Tensor, starts: Tensor, ends: Tensor, scale: float) -> Tensor:
    """q is [1, S, KV heads, G, D]. The G heads that share a key count as G queries, so that no key is copied."""
    group = q.shape[3]
    starts, ends = (x.repeat_interleave(group, 1) for x in (starts, ends))
    out, _ = expanded_op(Expanded(q.transpose(2, 3).flatten(1, 2), kv, None, None, None, starts, ends, float(scale)))
    return out.unflatten(1, (-1, group)).transpose(2, 3).flatten(2, 3)


def _attend_to_selected(q: Tensor, kv: Tensor, indices: Tensor, scale: float) -> Tensor:
    """`sparse_attention` has one row for a key and its value. So each KV head passes [k | v], and queries [q | 0]."""
    width = q.shape[4]

    def run(q: Tensor, **slab: Any) -> tuple[Tensor]:
        out, _ = sparse_attention(pad(q, (0, kv.shape[3] - width)), **slab, scale=scale, return_lse=True)
        return (out[..., width:],)

    heads = zip(q.unbind(2), kv.unbind(2), strict=True)
    return torch.cat([in_slabs(run, {"q": q, "indices": indices}, {"kv": kv.contiguous()})[0] for q, kv in heads], 2)


@torch.no_grad()
def select_blocks(
    indexer: Any, shard: BatchShard, hidden_states: Tensor, position_embeddings: tuple[Tensor, Tensor], mask: Tensor
) -> Tensor:
    """Qwen4's indexer. A block's key is the mean of its tokens' keys, rotated as its first token is."""
    stock: Any = sys.modules[type(indexer.q_layernorm).__module__]
    width, size, (cos, sin) = indexer.index_head_dim, indexer.compress_ratio, position_embeddings
    q, k = indexer.index_qk_proj(hidden_states).unflatten(2, (-1, width)).split([indexer.index_n_heads, 1], 2)
    q = stock.apply_rotary_pos_emb(indexer.q_layernorm(q), cos=cos, sin=sin, unsqueeze_dim=2)
    blocks, _ = stock.prepare_compression_groups(shard.gather(torch.cat([k[:, :, 0], cos, sin], 2)), mask, size)
    cos, sin = blocks[:, :, 0, width:].chunk(2, 2)
    k = indexer.k_layernorm(blocks[..., :width].float().mean(2).to(k.dtype))
    k = stock.apply_rotary_pos_emb(k[:, :, None], cos=cos, sin=sin, unsqueeze_dim=2)[:, :, 0]
    weights = q.new_ones(q.shape[:3], dtype=torch.float32)
    scoring = select_keys(q, k, weights, mask, indexer.token_budget // size, size, shard)
    return tokens_of_pools(scoring, mask, size, tail_size=size - 1, spare=0)
