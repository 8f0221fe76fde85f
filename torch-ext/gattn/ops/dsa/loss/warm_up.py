"""The dense warm-up's loss, summed over the queries, for a layer whose attention takes the expanded form.

One slab of queries at a time has dense logits and a dense target. Neither can be kept in linear memory, and to make
them again would take half as long as the rest. So the forward also computes the gradients, which the backward scales.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...utils.autograd import reference_gradients, save, saved
from ...utils.op import Gradients, Op
from .. import naive
from ..common.arguments import Expanded, Indexer
from ..common.slabs import even_slabs
from ..expanded.target import dense_mass
from ..indexer.logits import score
from .dense_gradients import add_dense_gradients, unscaled_type
from .divergence import dense_divergence

SLAB_BYTES = 2**29
PADDING = 256  # of a row of logits, to whole tiles of keys for `dense_gradients.py`


class WarmUp(NamedTuple):
    """Query i is at most at position N − S + i, and sees no later key."""

    index_q: Tensor  # [B, S, heads, width]
    index_k: Tensor  # [B, keys, width], in index_q's type
    weights: Tensor
    starts: Tensor  # [B, S]: ranges of index_k
    ends: Tensor
    q: Tensor  # these three as in `Expanded`
    kv: Tensor
    k_rope: Tensor | None
    shifts: Tensor  # [B, H, S]: the attention's lse, up to a constant for each query
    scale: float
    group: int  # key j of index_k stands for this many rows of kv, from j · group on
    with_gradients: bool


class Slab(NamedTuple):
    place: tuple[int, slice]  # its row and its queries
    indexer: Indexer
    attention: Expanded
    shifts: Tensor


def slabs_of(x: WarmUp, pair_bytes: int) -> Iterator[Slab]:
    (rows, length), keys = x.q.shape[:2], x.kv.shape[1]
    for row in range(rows):
        for queries in even_slabs(length, keys * pair_bytes, SLAB_BYTES):
            count = min(x.index_k.shape[1], min(keys - length + queries.stop, keys) // x.group)
            place, seen = (row, queries), (row, None, slice(count * x.group))
            starts, ends = x.starts[place], x.ends[place]
            indexer = Indexer(x.index_q[place], x.index_k[row, :count], x.weights[place], starts, ends, None, None)
            operands = x.q[place][None], x.kv[seen], None if x.k_rope is None else x.k_rope[seen]
            attention = Expanded(*operands, None, None, starts[None] * x.group, ends[None] * x.group, x.scale)
            if count:
                yield Slab(place, indexer, attention, x.shifts[row, :, queries])


def new_results(x: WarmUp) -> list[Tensor]:
    """The loss, and its gradients if they are wanted."""
    types = {"index_q": unscaled_type(x.index_q), "index_k": torch.float32, "weights": x.weights.dtype}
    gradients = (x.q.new_empty(getattr(x, name).shape, dtype=dtype) for name, dtype in types.items())
    return [x.q.new_empty((), dtype=torch.float32), *(gradients if x.with_gradients else ())]


def run_kernels(x: WarmUp) -> list[Tensor]:
    total, *gradients = (result.zero_() for result in new_results(x))
    for place, indexer, attention, shifts in slabs_of(x, 8):
        count, keys = len(indexer.q), len(indexer.k)
        mass = dense_mass(attention, shifts)
        if x.group > 1:
            mass = mass[:, : keys * x.group].unflatten(1, (keys, x.group)).sum(2)
        logits = mass.new_empty(count, -(-keys // PADDING) * PADDING)
        score(indexer, logits, grouped=True, fill=False)
        total += dense_divergence(indexer, mass, logits).sum()
        if gradients:
            dq, dk, d_weights = gradients
            dq[place], d_weights[place] = add_dense_gradients(indexer, logits, dk[place[0], :keys])
        del mass, logits
    return [total, *gradients]


def slab_reference(slab: Slab, group: int, q: Tensor, k: Tensor, weights: Tensor) -> list[Tensor]:
    indexer, attention = slab.indexer, slab.attention
    logits = naive.indexer_logits(q, k, weights, indexer.starts, indexer.ends)
    scores = naive.expanded_logits(attention.q, attention.kv, attention.k_rope, attention.scale)[0]
    mass = (scores - slab.shifts[..., None]).exp().sum(0).unflatten(1, (-1, group)).sum(2)
    return [naive.divergence_from(mass.where(logits > -naive.INF, 0), logits)[0].sum()]


def run_reference(x: WarmUp) -> list[Tensor]:
    total, *gradients = (result.zero_() for result in new_results(x))
    for slab in slabs_of(x, 16 * (x.q.shape[2] + x.index_q.shape[2])):
        leaves = {"q": slab.indexer.q.float(), "k": slab.indexer.k.float(), "weights": slab.indexer.weights}
        total += slab_reference(slab, x.group, **leaves)[0]
        if gradients:
            dq, dk, d_weights = gradients
            found = reference_gradients(partial(slab_reference, slab, x.group), leaves, [torch.ones_like(total)])
            dq[slab.place], d_weights[slab.place] = found[0], found[2]
            dk[slab.place[0], : len(found[1])] += found[1]
    return [total, *gradients]


def prepare_backward(ctx: Any, results: list[Tensor], x: WarmUp) -> None:
    save(ctx, results[1:])
    ctx.mark_non_differentiable(*results[1:])
    ctx.set_materialize_grads(False)


@torch.autograd.function.once_differentiable
def scaled_gradients(ctx: Any, d_total: Tensor) -> tuple[Tensor, ...]:
    return tuple(gradient * d_total for gradient in saved(ctx)[0])


def backward(ctx: Any, d_results: list[Tensor | None]) -> Gradients:
    if d_results[0] is None:
        return {}
    return dict(zip(("index_q", "index_k", "weights"), scaled_gradients(ctx, d_results[0]), strict=True))


warm_up_op = Op("indexer_warm_up_loss", kernels=run_kernels, reference=run_reference, fake=new_results, eager=True)
warm_up_op.define_backward(prepare_backward, backward)
