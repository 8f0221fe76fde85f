"""Sparse attention over a batch, with the indexer's loss where that was asked for."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ...ops.dsa import indexer_kl_loss, sparse_attention
from .indexers import IndexerOutput, Scored
from .losses import KEYWORD
from .slabs import Named, in_slabs

SCORED = ("index_q", "index_k", "weights", "topk_indices", "members")


def indices_of(selected: IndexerOutput) -> Tensor:
    return selected.indices if isinstance(selected, Scored) else selected


def attend(
    attention: Any,
    queries: Named,
    keys: Named,
    selected: IndexerOutput | None,
    kwargs: dict[str, Any],
    make_query: Callable[..., Tensor] = lambda q: q,
    make_output: Callable[[Tensor], Tensor] = lambda out: out,
) -> Tensor:
    """`sparse_attention` on queries [B, S, ...] and keys [B, N, D], each in a dict by the op's names for its arguments.

    `make_query` turns a slab's `q`, and any `q_rope`, into the op's q, and `make_output` transforms the op's result. So
    the op's q and result, which are the widest tensors, exist for only one slab at a time.
    """
    options = {"scale": attention.scaling, "sink": getattr(attention, "sinks", None), "return_lse": True}

    def run(q: Tensor, kv: Tensor, q_rope: Tensor | None = None, **slab: Any) -> tuple[Tensor, ...]:
        q = make_query(q) if q_rope is None else make_query(q, q_rope)
        scored = {name: slab.pop(name) for name in SCORED if name in slab}
        out, lse = sparse_attention(q, kv, **slab, value_dim=kv.shape[-1], **options)
        if not scored:
            return (make_output(out),)
        attended = {"q": q, "kv": kv, "k_rope": slab.get("k_rope"), "lse": lse, "scale": attention.scaling}
        return make_output(out), _loss(**scored, **attended, block_table=slab.get("block_table"))

    if not isinstance(selected, Scored):
        return in_slabs(run, queries, keys)[0]
    scoring = selected.scoring
    scored = {
        "index_q": scoring.q,
        "weights": scoring.weights,
        "topk_indices": scoring.topk_indices,
        "members": selected.members,
    }
    out, losses = in_slabs(run, {**queries, **scored}, {**keys, "index_k": scoring.k})
    kwargs[KEYWORD].answer(attention.layer_idx, losses.sum(), (scoring.counts > 0).sum())
    return out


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
