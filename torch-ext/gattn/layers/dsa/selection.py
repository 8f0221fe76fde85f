"""An indexer's top-k indices, from its queries, its keys and transformers' mask of counts.

That mask [B, 1 + N] holds the number of real tokens up to each position, and its last 1 + S entries are about this
call. For packed documents it is 1-D, and the count jumps at the start of each. The indexer's keys are stored without
padding, by *rank*: a token's number among the real ones. One key may stand for a group of tokens.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ...ops.dsa import indexer_topk
from ...ops.utils.op import Op
from ..parallel.sharding import BatchShard
from .slabs import in_slabs


class Scoring(NamedTuple):
    """What an indexer scored and chose: all that its loss needs."""

    q: Tensor  # [B, S, H, D]
    k: Tensor  # [B, N, D]
    weights: Tensor  # [B, S, H]
    counts: Tensor  # [B, S]: each query's count, or 0 for padding
    starts: Tensor  # [B, S]: each query's range of the rows of k
    ends: Tensor
    topk_indices: Tensor | None  # [B, S, topk]: rows of k. None in a dense warm-up, which takes the whole range


def query_counts(mask: Tensor, length: int) -> tuple[Tensor, Tensor]:
    """For each query [B, S]: the count before its document, and its own, which is 0 for padding."""
    mask = torch.atleast_2d(mask)
    before, counts = mask[:, -length - 1 : -1], mask[:, -length:]
    steps = counts - before
    starts = (counts - 1) * (steps > 1)
    return starts.cummax(1).values if length > 1 else starts, counts * (steps > 0)


def key_ranges(mask: Tensor, length: int, group: int = 1) -> tuple[Tensor, Tensor, Tensor]:
    """Each query's range of keys: its own document's complete groups of tokens, up to itself. Then its count."""
    starts, counts = query_counts(mask, length)
    return (starts, counts, counts) if group == 1 else (starts // group, counts // group, counts)


def all_visible(mask: Tensor, length: int, topk: int, group: int = 1) -> Tensor:
    """The top-k indices [B, S, topk] where no query sees more than `topk` keys."""
    keys = torch.arange(topk, dtype=torch.int32, device=mask.device)
    if length == 1 and mask.ndim == 2:  # a decode step, in the fewest launches. Padding may see its row's keys
        counts = mask[:, -1:, None]
        return keys.where(keys < (counts if group == 1 else counts // group), -1)
    starts, ends, _ = key_ranges(mask, length, group)
    keys = keys + starts[..., None].int()
    return keys.where(keys < ends[..., None], -1)


def select_keys(
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    mask: Tensor,
    topk: int | None,
    group: int = 1,
    shard: BatchShard | None = None,
) -> Scoring:
    """With a `shard`, the queries are this rank's, and the keys and the mask are the whole batch's."""
    if shard is None:
        starts, ends, counts = key_ranges(mask, q.shape[1], group)
    else:
        starts, ends, counts = map(shard.own, key_ranges(mask, shard.total, group))
    return select_in_ranges(q, k, weights, starts, ends, counts, topk)


def select_in_ranges(
    q: Tensor, k: Tensor, weights: Tensor, starts: Tensor, ends: Tensor, counts: Tensor, topk: int | None
) -> Scoring:
    k = k.to(q.dtype)
    if topk is None:
        return Scoring(q, k, weights, counts, starts, ends, None)
    queries = {"q": q.detach(), "weights": weights.detach(), "starts": starts, "ends": ends}
    (topk_indices,) = in_slabs(lambda **slab: (indexer_topk(**slab, topk=topk),), queries, {"k": k.detach()})
    return Scoring(q, k, weights, counts, starts, ends, topk_indices)


def tokens_of_pools(scoring: Scoring, mask: Tensor, size: int, tail_size: int, spare: int) -> Tensor:
    """The positions of the tokens of each query's unfinished pool, then of its selected pools, then `spare` −1s."""
    assert scoring.topk_indices is not None
    offsets, counts = torch.arange(size, dtype=torch.int32, device=scoring.q.device), scoring.counts[..., None].int()
    tail = counts // size * size + offsets[:tail_size]
    pooled = (scoring.topk_indices[..., None] * size + offsets).flatten(2).clamp_min_(-1)
    padding = pooled.new_full((*pooled.shape[:2], spare), -1)
    return token_positions(torch.cat([tail.where(tail < counts, -1), pooled, padding], 2), mask)


def by_rank(keys: dict[str, Tensor], mask: Tensor) -> dict[str, Tensor]:
    """The attention's keys [B, N, D] in the order of their ranks, so that what a query sees is one range."""
    kv = keys["kv"]
    ranks = torch.arange(mask.shape[-1] - 1, dtype=torch.int32, device=kv.device).expand(len(kv), 1, -1)
    # The clamp changes only ranks that have no token, and no range holds those.
    positions = token_positions(ranks, mask).clamp(0, kv.shape[1] - 1).mT.long()
    return {name: x.gather(1, positions.expand(-1, -1, x.shape[2])) for name, x in keys.items()}


def find_positions(ranks: Tensor, mask: Tensor) -> Tensor:
    """The positions in the attention's cache of the tokens with these ranks [B, S, K]. −1 stays −1."""
    mask = torch.atleast_2d(mask).to(ranks.device, torch.int32).contiguous()
    found = torch.searchsorted(mask, ranks.flatten(1).contiguous(), right=True, out_int32=True)
    return found.add_(mask[:, :1] - 1).view(ranks.shape)  # a mask with room to spare starts below zero


# It is an op to hide it from Inductor, which in torch 2.11 fails on this search.
token_positions = Op(
    "token_positions",
    kernels=find_positions,
    reference=None,
    fake=lambda ranks, mask: ranks.new_empty(ranks.shape),
    eager=True,
)
