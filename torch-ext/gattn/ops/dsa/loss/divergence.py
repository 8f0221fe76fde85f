"""The indexer's loss, KL(target ‖ softmax of the indexer's logits) over each query's top-k keys or range.

- `selected_logits_kernel` recomputes the indexer's logits [Q, topk] on gathered keys. A program takes a query.
- `divergence_kernel` computes the loss [Q], and G = softmax − target, which is the logits' gradient and is kept for the
  backward. A program takes a query.
- `divergence_backward_kernel` computes the gradients, dk with atomics. A program takes a query and a block of heads.

With M[j, h] = 1 where q[h] · k[j] > 0, the relu's mask, the backward is per query:

    U = (G ⊙ M)ᵀ K;    dq = weights ⊙ U;    d_weights = Σ q ⊙ U;    dk = G ⊙ ((M ⊙ weights) Q)
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...utils.card import current_card
from ...utils.launch import launch
from ...utils.tiles import side, to_operand
from ..common.arguments import Indexer
from ..common.cache import (
    Cache,
    KeySelection,
    cache_of,
    find_topk_length,
    load_indices,
    load_range,
    load_rows,
    selection_of,
)
from ..common.heads import Heads, heads_of, load_heads, load_scalars, store_heads
from ..common.softmax import NO_LOGIT
from ..common.sums import Sums, accumulate, add_rows
from ..common.tiling import matmul
from ..indexer.logits import head_scores, relu

TOPK_TILE = tl.constexpr(1024)
# |G| <= 1, and most entries are far smaller. This scale moves them to the top of fp16's range for the matmul.
GRADIENT_SCALE = tl.constexpr(2.0**15)


class Config(NamedTuple):
    heads: int
    keys: int
    stages: int


def choose_config(q: Tensor, k: Tensor) -> Config:
    if torch.float32 in (q.dtype, k.dtype):
        return Config(16, 16, 1)
    heads = side(q.shape[1])
    large, small = Config(min(heads, 64), 64, 3), Config(min(heads, 32), 32, 2)
    return small if q.shape[2] > 128 else current_card().first_fitting((81, large), (0, small))


def divergence(q: Tensor, k: Tensor, weights: Tensor, indices: Tensor, mass: Tensor) -> tuple[Tensor, Tensor]:
    """The loss [Q] and G [Q, topk], for a target in proportion to mass [Q, topk]."""
    config, selection = choose_config(q, k), selection_of(k, indices)
    loss, logits = mass.new_empty(q.shape[0]), torch.zeros_like(mass)
    launch(selected_logits_kernel, q.shape[0])(
        heads_of(q),
        cache_of(k),
        heads_of(weights),
        selection,
        logits,
        config.heads,
        config.keys,
        side(q.shape[2]),
        num_stages=config.stages,
    )
    launch(divergence_kernel, q.shape[0])(selection, mass, mass.stride(0), logits, indices.shape[1], loss)
    return loss, logits  # which now hold G


def dense_divergence(x: Indexer, mass: Tensor, logits: Tensor) -> Tensor:
    """The loss [Q] over the ranges, from a mass and a logit for each key. G replaces the whole rows of `logits`."""
    loss, selection = mass.new_empty(len(x.q)), selection_of(x.k, None, x.starts, x.ends)
    launch(divergence_kernel, len(loss))(selection, mass, mass.stride(0), logits, logits.shape[1], loss)
    return loss


def divergence_backward(
    d_loss: Tensor, d_logits: Tensor, q: Tensor, k: Tensor, weights: Tensor, indices: Tensor
) -> list[Tensor]:
    """dq, dk in fp32, and d_weights."""
    config = choose_config(q, k)
    dq, d_weights, dk = q.new_empty(q.shape), weights.new_empty(weights.shape), d_logits.new_zeros(k.shape)
    inputs = heads_of(q), cache_of(k), heads_of(weights), selection_of(k, indices), d_logits.contiguous()

    def add_gradients(sums: Sums) -> None:
        launch(divergence_backward_kernel, q.shape[0] * triton.cdiv(q.shape[1], config.heads))(
            *inputs,
            d_loss,
            d_loss.stride(0),
            heads_of(dq),
            d_weights,
            sums,
            config.heads,
            config.keys,
            side(q.shape[2]),
            num_stages=config.stages,
        )

    accumulate(dk, add_gradients)
    return [dq, dk, d_weights]


@triton.jit
def selected_logits_kernel(
    q: Heads,
    k: Cache,
    weights: Heads,
    selection: KeySelection,
    logits: tl.tensor,
    HEADS: tl.constexpr,
    KEYS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    query = tl.program_id(0).to(tl.int64)
    topk_length = find_topk_length(selection, query)
    for first_head in range(0, q.H, HEADS):
        heads = first_head + tl.arange(0, HEADS)
        q_tile, head_weights = load_heads(q, query, heads, 0, WIDTH, q.WIDTH).T, load_scalars(weights, query, heads)
        for first in range(0, topk_length, KEYS):
            topk_positions = first + tl.arange(0, KEYS)
            rows = load_indices(selection, query, topk_positions)
            tile = tl.sum(relu(head_scores(load_rows(k, rows, 0, WIDTH), q_tile)) * head_weights[None, :], 1)
            # Only this program adds here, a block of heads at a time, so the order is fixed.
            tl.atomic_add(logits + query * selection.indices.size + topk_positions, tile, mask=rows >= 0, sem="relaxed")
        tl.debug_barrier()  # this block of heads' atomic adds come before the next block's


@triton.jit
def load_mass_and_logits(
    selection: KeySelection, query: tl.tensor, topk_positions: tl.tensor, mass: tl.tensor, logits: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    if selection.starts is None:
        found = load_indices(selection, query, topk_positions) >= 0
    else:  # there is a place for every key
        start, end = load_range(selection, query)
        found = (topk_positions >= start) & (topk_positions < end)
    return tl.load(mass + topk_positions, mask=found, other=0.0), tl.load(
        logits + topk_positions, mask=found, other=-float("inf")
    )


@triton.jit
def divergence_kernel(
    selection: KeySelection,
    mass: tl.tensor,
    mass_stride: tl.tensor,
    logits: tl.tensor,
    topk: tl.tensor,
    loss: tl.tensor,
) -> None:
    """Two passes over a query's logits: an online softmax, then the loss and G, which overwrites the logits."""
    query = tl.program_id(0).to(tl.int64)
    mass += query * mass_stride
    logits += query * topk
    largest, predicted, total = tl.full((), NO_LOGIT, tl.float32), 0.0, 0.0
    for first in range(0, topk, TOPK_TILE):
        masses, tile = load_mass_and_logits(selection, query, first + tl.arange(0, TOPK_TILE), mass, logits)
        previous, largest = largest, tl.maximum(largest, tl.max(tile))
        predicted = predicted * tl.exp(previous - largest) + tl.sum(tl.exp(tile - largest))
        total += tl.sum(masses)

    terms = tl.zeros((TOPK_TILE,), tl.float32)
    for first in range(0, topk, TOPK_TILE):
        topk_positions = first + tl.arange(0, TOPK_TILE)
        masses, tile = load_mass_and_logits(selection, query, topk_positions, mass, logits)
        target, log_predicted = masses / total, tile - largest - tl.log(predicted)
        terms += tl.where((masses == 0) | (target == 0), 0.0, target * (tl.log(target) - log_predicted))
        tl.store(
            logits + topk_positions,
            tl.where(total == 0, 0.0, tl.exp(log_predicted) - target),
            mask=topk_positions < topk,
        )
    tl.store(loss + query, tl.sum(terms))


@triton.jit
def divergence_backward_kernel(
    q: Heads,
    k: Cache,
    weights: Heads,
    selection: KeySelection,
    d_logits: tl.tensor,
    d_loss: tl.tensor,
    d_loss_stride: tl.tensor,
    dq: Heads,
    d_weights: tl.tensor,
    sums: Sums,
    HEADS: tl.constexpr,
    KEYS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    dtype: tl.constexpr = q.data.dtype.element_ty
    query = (tl.program_id(0) // tl.cdiv(q.H, HEADS)).to(tl.int64)
    heads = tl.program_id(0) % tl.cdiv(q.H, HEADS) * HEADS + tl.arange(0, HEADS)
    q_tile, head_weights = load_heads(q, query, heads, 0, WIDTH, q.WIDTH), load_scalars(weights, query, heads)
    factor = tl.load(d_loss + query * d_loss_stride)
    # The weights are a matmul operand too. They are normalised first, since in fp16 small ones would underflow.
    largest = tl.maximum(tl.max(tl.abs(head_weights)), 1e-30)
    unit_weights = head_weights / largest

    q_columns, u = q_tile.T, tl.zeros((HEADS, WIDTH), tl.float32)
    for first in range(0, find_topk_length(selection, query), KEYS):
        topk_positions = first + tl.arange(0, KEYS)
        rows = load_indices(selection, query, topk_positions)
        g = tl.load(
            d_logits + query * selection.indices.size + topk_positions,
            mask=topk_positions < selection.indices.size,
            other=0.0,
        )
        k_tile = load_rows(k, rows, 0, WIDTH).to(dtype)
        active = head_scores(k_tile, q_columns) > 0
        gated = to_operand(tl.where(active, (g * GRADIENT_SCALE)[:, None], 0.0), dtype)
        u = matmul(gated.T, to_operand(k_tile, dtype), u, HEADS < 64)
        dk = tl.dot(to_operand(tl.where(active, unit_weights[None, :], 0.0), dtype), to_operand(q_tile, dtype))
        add_rows(sums, rows, 0, dk * (g * (largest * factor))[:, None], q.WIDTH)

    u *= factor / GRADIENT_SCALE
    # The `where`s are for a padding query, which has no selected keys and may hold NaN.
    store_heads(dq, query, heads, 0, tl.where(u == 0, 0.0, u * head_weights[:, None]), q.WIDTH)
    d_heads = tl.sum(tl.where(u == 0, 0.0, u * q_tile.to(tl.float32)), 1).to(d_weights.dtype.element_ty)
    tl.store(d_weights + query * q.H + heads, d_heads, mask=heads < q.H)
