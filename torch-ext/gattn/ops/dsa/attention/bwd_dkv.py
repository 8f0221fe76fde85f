"""The dKV kernels of sparse attention's backward: dKV = scale · dSᵀ Q + Pᵀ dO, added atomically to fp32 [rows, D].

- `topk_gradient_kernel` is for the top-k keys. A program takes a query, a block of heads and a block of columns, and
  loops over tiles of the query's indices. It reads the P and dS that `bwd_dq.py` stored.
- `range_gradient_kernel` is for the dense ranges. A program takes a query and a block of heads, and recomputes both.

The atomics decide the speed: in DeepSeek V3.2 a query adds 2,048 rows of 576 floats. With P and dS stored, one program
can sum over up to 128 heads before it adds anything.
"""

import itertools

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...utils.card import current_card
from ...utils.launch import launch
from ...utils.tiles import side, to_operand
from ..common.cache import KeySelection, find_topk_length, load_indices, load_range, rows_at
from ..common.heads import load_heads, load_scalars
from ..common.keys import Keys, load_keys, load_tiles, transposed
from ..common.sums import Sums, add_rows
from ..common.tiling import Tiling, copies_straight, has_fp32, qk_matmul
from .bwd_dq import Slab, score_gradients


def choose_topk_tiling(q: Tensor) -> Tiling:
    heads = side(q.shape[1])
    if q.dtype == torch.float32:
        return Tiling(min(heads, 32), 32, warps=4, column_block=64)
    card = current_card()
    return card.first_fitting(
        (137 if card.mma == "mma.sync" else 169, Tiling(min(heads, 128), 64, warps=4, stages=3)),
        (0, Tiling(min(heads, 64), 32, warps=4)),
    )


def choose_range_tiling(q: Tensor, keys: Keys) -> Tiling:
    if has_fp32(q, keys):
        return Tiling(16, 16, warps=8, stages=1)
    # With the other MMA instructions, there is no room for the large tiling's accumulators.
    if current_card().mma != "wgmma" or not copies_straight(q, keys):
        return Tiling(16, 16, warps=4, stages=1)
    return Tiling(min(side(q.shape[1]), 32), 64, warps=4, stages=1)


def add_topk_gradients(slab: Slab, selection: KeySelection, keys: Keys, stored: Tensor, sums: Sums) -> None:
    tiling, (queries, heads, width) = choose_topk_tiling(slab.q.data), slab.q.data.shape
    for first, end in itertools.pairwise(sorted({0, keys.main.WIDTH.value, width})):
        columns = min(side(end - first), tiling.column_block)
        launch(topk_gradient_kernel, queries * triton.cdiv(heads, tiling.heads) * triton.cdiv(end - first, columns))(
            slab,
            selection,
            stored,
            sums,
            stored.shape[3],
            first,
            end,
            tiling.heads,
            tiling.keys,
            columns,
            num_warps=tiling.warps,
            num_stages=tiling.stages,
        )


def add_range_gradients(slab: Slab, selection: KeySelection, keys: Keys, sums: Sums) -> None:
    tiling, (queries, heads, _) = choose_range_tiling(slab.q.data, keys), slab.q.data.shape
    launch(range_gradient_kernel, queries * triton.cdiv(heads, tiling.heads))(
        slab,
        selection,
        keys.with_column_block(tiling.column_block),
        sums,
        tiling.heads,
        tiling.keys,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        maxnreg=255,
    )


@triton.jit
def topk_gradient_kernel(
    slab: Slab,
    selection: KeySelection,
    stored: tl.tensor,
    sums: Sums,
    STORED_HEADS: tl.constexpr,
    FIRST: tl.constexpr,
    END: tl.constexpr,
    HEADS: tl.constexpr,
    KEYS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """One block of dKV's columns, between FIRST and END, for all of a query's top-k keys.

    The column block is the slowest axis of the grid: all queries finish one block before any starts the next. So the
    sums that the atomics add to stay in the L2 cache.
    """
    dtype: tl.constexpr = stored.dtype.element_ty
    work_tiles = tl.num_programs(0) // tl.cdiv(END - FIRST, COLUMNS)
    work_id, block = tl.program_id(0) % work_tiles, tl.program_id(0) // work_tiles
    query, first = work_id // tl.cdiv(slab.H, HEADS), FIRST + block * COLUMNS
    heads = work_id % tl.cdiv(slab.H, HEADS) * HEADS + tl.arange(0, HEADS)
    topk_length = find_topk_length(selection, query)
    q = to_operand(load_heads(slab.q, query, heads, first, COLUMNS, END), dtype)
    if FIRST < slab.d_out.WIDTH:
        d_out = to_operand(load_heads(slab.d_out, query, heads, first, COLUMNS, slab.d_out.WIDTH), dtype)
    stored += query.to(tl.int64) * selection.indices.size * (2 * STORED_HEADS) + heads[None, :]

    for first_position in range(0, topk_length, KEYS):
        topk_positions = first_position + tl.arange(0, KEYS)
        rows = rows_at(selection, query, load_indices(selection, query, topk_positions))
        pointers = stored + topk_positions.to(tl.int64)[:, None] * (2 * STORED_HEADS)
        mask = (topk_positions < topk_length)[:, None] & (heads < STORED_HEADS)[None, :]
        tile = tl.dot(tl.load(pointers, mask=mask, other=0.0), q) * slab.scale
        if FIRST < slab.d_out.WIDTH:
            tile = tl.dot(tl.load(pointers + STORED_HEADS, mask=mask, other=0.0), d_out, tile)
        add_rows(sums, rows, first, tile, END)


@triton.jit
def range_gradient_kernel(
    slab: Slab,
    selection: KeySelection,
    keys: Keys,
    sums: Sums,
    HEADS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    dtype: tl.constexpr = slab.q.data.dtype.element_ty
    query = tl.program_id(0) // tl.cdiv(slab.H, HEADS)
    heads = tl.program_id(0) % tl.cdiv(slab.H, HEADS) * HEADS + tl.arange(0, HEADS)
    q, d_out = load_tiles(slab.q, keys, query, heads, dtype), load_tiles(slab.d_out, keys, query, heads, dtype)
    lse, delta = load_scalars(slab.lse, query, heads), load_scalars(slab.delta, query, heads)
    start, end = load_range(selection, query)

    for first in range(start, end, KEYS):
        positions = first + tl.arange(0, KEYS)
        rows = rows_at(selection, query, tl.where(positions < end, positions, -1))
        # Reload them: in fp32, keeping both in shared memory for their two matmuls would not fit the smaller cards.
        if dtype == tl.float32:
            q, d_out = load_tiles(slab.q, keys, query, heads, dtype), load_tiles(slab.d_out, keys, query, heads, dtype)
        k_columns = transposed(load_keys(keys, rows, dtype))
        logits, d_p = (
            qk_matmul(q, k_columns, True, False, False),
            qk_matmul(d_out, k_columns, True, False, False),
        )
        p, d_scores = score_gradients(logits, d_p, slab.scale, lse, delta, rows, dtype)
        for tile in tl.static_range(len(q)):
            d_keys = tl.dot(d_scores.T, q[tile]) * slab.scale
            if tile < len(d_out):
                d_keys = tl.dot(p.T, d_out[tile], d_keys)
            if tile * keys.COLUMN_BLOCK < keys.main.WIDTH:
                add_rows(sums, rows, tile * keys.COLUMN_BLOCK, d_keys, keys.main.WIDTH)
            else:
                add_rows(sums, rows, keys.main.WIDTH, d_keys, slab.q.WIDTH)
