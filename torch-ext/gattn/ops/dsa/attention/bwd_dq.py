"""The dQ kernel of sparse attention's backward. `bwd.py` has the equations.

A program takes a query and a block of heads, and loops over tiles of the query's gathered keys. It recomputes P from q
[Q, H, D] and lse [Q, H], and writes dq [Q, H, D] and delta [Q, H]. For the dKV kernel it also stores P and dS.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ...utils.card import current_card
from ...utils.launch import launch
from ...utils.tiles import LOG2_E, to_operand
from ..common.cache import KeySelection
from ..common.heads import Heads, heads_of, load_scalars
from ..common.keys import (
    Keys,
    load_keys,
    load_tiles,
    loop_bounds,
    prefetch_indices,
    scaled,
    step_rows,
    store_tiles,
    transposed,
    zero_tiles,
)
from ..common.tiling import (
    Tiling,
    add_pv_matmul,
    always,
    copies_straight,
    has_fp32,
    head_operands,
    qk_matmul,
    supports_pipeline_hints,
)


class Slab(NamedTuple):
    """What the backward's kernels read about one slab of queries."""

    q: Heads
    d_out: Heads
    lse: Heads
    delta: Heads  # Σ dO ⊙ O
    scale: float
    H: tl.constexpr  # Triton 3.6 forgets the constants in nested records unless the outer one ends in a constant


def slab_of(q: Tensor, d_out: Tensor, lse: Tensor, delta: Tensor, scale: float) -> Slab:
    return Slab(heads_of(q), heads_of(d_out), heads_of(lse), heads_of(delta), scale, tl.constexpr(q.shape[1]))


def choose_tiling(q: Tensor, keys: Keys) -> Tiling:
    if has_fp32(q, keys):
        return Tiling(16, 16, warps=8, stages=1)
    if not copies_straight(q, keys):
        return Tiling(16, 16, warps=4)
    if q.shape[1] <= 16 or not supports_pipeline_hints():
        return current_card().first_fitting((111, Tiling(16, 64, warps=4)), (0, Tiling(16, 16, warps=4)))
    return Tiling(32, 64, warps=8, pipeline_hints=True, transposed=True)


def query_gradient(
    slab: Slab, selection: KeySelection, keys: Keys, out: Tensor, dq: Tensor, stored: Tensor | None
) -> None:
    """Write dq and the slab's delta. If `stored` is given, also write dS and P to it: [Q, topk, 2, padded H]."""
    tiling = choose_tiling(slab.q.data, keys)
    launch(query_gradient_kernel, dq.shape[0] * triton.cdiv(dq.shape[1], tiling.heads))(
        slab,
        selection,
        keys.with_column_block(tiling.column_block),
        heads_of(out),
        heads_of(dq),
        stored,
        0 if stored is None else stored.shape[3],
        **tiling.options(),
    )


@triton.jit
def score_gradients(
    logits: tl.tensor,
    d_p: tl.tensor,
    scale: tl.tensor,
    lse: tl.tensor,
    delta: tl.tensor,
    rows: tl.tensor,
    dtype: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """P and dS, [heads, keys], rounded to be matmul operands.

    dS is left without the softmax scale, with which it would underflow sooner in fp16.
    """
    p = tl.where((rows >= 0)[None, :], tl.exp2(logits * (scale * LOG2_E) - (lse * LOG2_E)[:, None]), 0.0)
    return to_operand(p, dtype), to_operand(p * (d_p - delta[:, None]), dtype)


@triton.jit
def query_gradient_kernel(
    slab: Slab,
    selection: KeySelection,
    keys: Keys,
    out: Heads,
    dq: Heads,
    stored: tl.tensor,
    STORED_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEYS: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    PIPELINE_HINTS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    dtype: tl.constexpr = dq.data.dtype.element_ty
    query = tl.program_id(0) // tl.cdiv(dq.H, HEADS)
    heads = tl.program_id(0) % tl.cdiv(dq.H, HEADS) * HEADS + tl.arange(0, HEADS)
    bounds = loop_bounds(selection, query, KEYS)
    offsets = tl.arange(0, KEYS)
    d_out, o = load_tiles(slab.d_out, keys, query, heads, dtype), load_tiles(out, keys, query, heads, dtype)
    delta = tl.zeros((HEADS,), tl.float32)
    for tile in tl.static_range(len(o)):
        delta += tl.sum(d_out[tile].to(tl.float32) * o[tile].to(tl.float32), 1)
    tl.store(slab.delta.data + query.to(tl.int64) * dq.H + heads, delta, mask=heads < dq.H)
    q, lse = load_tiles(slab.q, keys, query, heads, dtype), load_scalars(slab.lse, query, heads)
    q, d_out, topk = head_operands(q, TRANSPOSED), head_operands(d_out, TRANSPOSED), selection.indices.size
    if stored is not None:
        stored += query.to(tl.int64) * topk * (2 * STORED_HEADS) + heads[:, None]

    total = zero_tiles(dq, keys, HEADS)
    indices = prefetch_indices(selection, query, 0, offsets)
    for step in tl.range(bounds.steps, num_stages=STAGES):
        rows = step_rows(selection, query, bounds, step, indices, offsets)
        indices = prefetch_indices(selection, query, step + 1, offsets)
        k = load_keys(keys, rows, dtype)
        k_columns = transposed(k)
        if always(step < bounds.steps, PIPELINE_HINTS):
            logits = qk_matmul(q, k_columns, step != bounds.steps, PIPELINE_HINTS, TRANSPOSED)
            d_p = qk_matmul(d_out, k_columns, step != bounds.steps, PIPELINE_HINTS, TRANSPOSED)
            p, d_scores = score_gradients(logits, d_p, slab.scale, lse, delta, rows, dtype)
            if stored is not None:
                topk_positions = step * KEYS + tl.arange(0, KEYS)[None, :]
                mask = (heads < STORED_HEADS)[:, None] & (topk_positions < topk)
                tl.store(stored + topk_positions.to(tl.int64) * (2 * STORED_HEADS), d_scores, mask=mask)
                tl.store(stored + topk_positions.to(tl.int64) * (2 * STORED_HEADS) + STORED_HEADS, p, mask=mask)
            total = add_pv_matmul(total, d_scores, k, TRANSPOSED)
    store_tiles(dq, keys, query, heads, scaled(total, slab.scale))
