"""Sparse attention over a batch, with the indexer's loss where that was asked for."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn.functional import pad

from ...ops.dsa import indexer_kl_loss, sparse_attention
from ...ops.dsa.common.arguments import RangeLoss
from ...ops.dsa.loss.ranges import range_loss_op
from ..parallel.sharding import SHARD
from .indexers import IndexerOutput, Scored
from .losses import KEYWORD
from .slabs import Named, in_slabs

SCORED = ("index_q", "index_k", "weights", "topk_indices", "members", "index_starts", "index_ends")


def indices_of(selected: IndexerOutput) -> Tensor:
    return selected.indices if isinstance(selected, Scored) else selected


class Attended(NamedTuple):
    out: Tensor
    loss: Any  # the indexer's, summed over the queries, or None unless it was asked for


def attend(
    attention: Any,
    queries: Named,
    keys: Named,
    selected: IndexerOutput | None,
    make_query: Callable[[Tensor], Tensor] = lambda q: q,
    make_output: Callable[[Tensor], Tensor] = lambda out: out,
) -> Attended:
    """`sparse_attention` on queries [B, S, ...] and keys [B, N, D], each in a dict by the op's names for its arguments.

    `make_query` turns a slab's `q` into the op's, and `make_output` transforms the op's result. So the op's q and
    result, which are the widest tensors, exist for only one slab at a time.
    """
    options = {"scale": attention.scaling, "sink": getattr(attention, "sinks", None), "return_lse": True}

    def run(q: Tensor, kv: Tensor, **slab: Any) -> tuple[Tensor, ...]:
        q, scored = make_query(q), {name: slab.pop(name) for name in SCORED if name in slab}
        out, lse = sparse_attention(q, kv, slab.pop("indices", None), **slab, value_dim=kv.shape[-1], **options)
        if not isinstance(selected, Scored):
            return (make_output(out),)
        attended = {"q": q, "kv": kv, "k_rope": slab.get("k_rope"), "lse": lse, "scale": attention.scaling}
        loss: Callable[..., Tensor] = (
            partial(_range_loss, selected.first, selected.group) if selected.members is None else _loss
        )
        return make_output(out), loss(**scored, **attended, block_table=slab.get("block_table"))

    if not isinstance(selected, Scored):
        return Attended(in_slabs(run, queries, keys)[0], None)
    out, losses = in_slabs(run, {**queries, **_scored(selected)}, {**keys, "index_k": selected.scoring.k})
    return Attended(out, losses.sum())


def losses_alone(
    attention: Any, queries: Named, keys: Named, selected: Scored, make_query: Callable[[Tensor], Tensor]
) -> Tensor:
    """`attend`'s loss over top-k indices, for `queries` that come with their attention's `lse`."""

    def run(q: Tensor, k_rope: Tensor | None = None, block_table: Tensor | None = None, **slab: Any) -> tuple[Tensor]:
        return (_loss(q=make_query(q), k_rope=k_rope, block_table=block_table, scale=attention.scaling, **slab),)

    return in_slabs(run, {**queries, **_scored(selected)}, {**keys, "index_k": selected.scoring.k})[0].sum()


def reported(attention: Any, attended: Attended, selected: IndexerOutput | None, kwargs: dict[str, Any]) -> Tensor:
    """The output, once any loss is handed to `indexer_losses`."""
    if isinstance(selected, Scored):
        tokens = kwargs[SHARD].loss_divisor if SHARD in kwargs else (selected.scoring.counts > 0).sum()
        kwargs[KEYWORD].answer(attention.layer_idx, attended.loss, tokens)
    return attended.out


def _scored(selected: Scored) -> Named:
    scoring = selected.scoring
    scored: dict[str, Tensor | None] = {"index_q": scoring.q, "weights": scoring.weights}
    if selected.members is None:
        return scored | {"index_starts": scoring.starts, "index_ends": scoring.ends}
    return scored | {"topk_indices": scoring.topk_indices, "members": selected.members}


def checked_indexer_output(selected: IndexerOutput, kwargs: dict[str, Any]) -> IndexerOutput:
    """If the losses were requested, the indexer must have returned what they need."""
    if KEYWORD in kwargs and not isinstance(selected, Scored):
        raise RuntimeError("gattn.indexer_losses needs gattn's indexer, but this layer's has another forward")
    return selected


def _loss(
    index_k: Tensor,
    topk_indices: Tensor,
    members: Tensor,
    kv: Tensor,
    k_rope: Tensor | None,
    block_table: Tensor | None,
    **others: Any,
) -> Tensor:
    if block_table is not None:  # the loss takes no paged cache, so the batch's rows are laid end to end
        topk_indices = topk_indices.where(topk_indices < 0, topk_indices + block_table * index_k.shape[1])
        members = members.where(members < 0, members + block_table[..., None] * kv.shape[1])
        index_k, kv, k_rope = index_k.flatten(0, 1), kv.flatten(0, 1), None if k_rope is None else k_rope.flatten(0, 1)
    return indexer_kl_loss(index_k=index_k, indices=topk_indices, kv=kv, k_rope=k_rope, kv_indices=members, **others)


def _range_loss(
    first: int,
    group: int,
    index_q: Tensor,
    index_k: Tensor,
    weights: Tensor,
    index_starts: Tensor,
    index_ends: Tensor,
    q: Tensor,
    kv: Tensor,
    k_rope: Tensor | None,
    lse: Tensor,
    scale: float,
    block_table: Tensor | None,
) -> Tensor:
    """`indexer_kl_loss` over ranges, with the `first` and `group` of `Scored`."""
    length = index_k.shape[-2]

    def members(x: Tensor) -> Tensor:
        """Exactly `group` rows for each of the indexer's keys, with the batch's rows laid end to end."""
        return pad(x.detach(), (0, 0, -first, first + length * group - x.shape[-2])).flatten(0, -2)

    offsets = 0 if block_table is None else block_table[:, 0] * length
    indexer = index_q, index_k.flatten(0, -2), weights, index_starts + offsets, index_ends + offsets
    keys = members(kv), None if k_rope is None else members(k_rope)
    return range_loss_op(RangeLoss(*indexer, q.detach(), *keys, lse, float(scale), group, length))
