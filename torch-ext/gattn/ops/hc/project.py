"""The projection x @ fnᵀ as a split-K matmul, fused with the RMS norm's sum of squares, and its backward.

x is [T, n · D] and fn is [R, n · D], with R at most 80. A forward program takes a tile of tokens, 32 rows of fn and one
split of the n · D columns. Up to 128 splits spread even a few tokens over the card. `collapse_kernel` adds them in a
fixed order, with no atomics.

The backward gives dx and d_fn in one pass. A program takes a tile of one stream's columns, and one split of the tokens,
which are the K axis of d_fn's matmul.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..utils.card import current_card
from ..utils.hopper import safe_stages
from ..utils.launch import launch
from ..utils.tiles import opaque
from .matmul import add_halves, dot_halves, dot_stacked_halves, halves
from .streams import FEW_TOKENS, Streams, count_splits, fold_rows, load_streams, mixes_width, tuned_for


def project(x: Streams, fn: Tensor) -> Tensor:
    """The partial sums [T, splits, mixes' width]: over each split of the columns, x @ fnᵀ and then Σ x²."""
    (tokens, n, width), rows = x.data.shape, len(fn)
    few = tuned_for(tokens) <= FEW_TOKENS
    if few:
        block_tokens, block_columns, stages, programs_per_sm = 16, 128, 2, 2
    elif x.data.dtype == torch.bfloat16:
        block_tokens, block_columns, stages, programs_per_sm = 128, 64, 4, 2
    else:
        block_tokens, block_columns, stages, programs_per_sm = 64, 64, 3, 3
    row_tiles = -(-(rows + 1) // 32)
    work_tiles = -(-tuned_for(tokens) // block_tokens) * row_tiles
    steps, wave_size = n * -(-width // block_columns), programs_per_sm * current_card().multiprocessors
    splits = count_splits(work_tiles, steps, wave_size=wave_size, overhead=2, least=2, most=128 if few else 32)
    partial_sums = x.data.new_empty((tokens, splits, mixes_width(rows)), dtype=torch.float32)
    launch(project_kernel, -(-tokens // block_tokens) * row_tiles * splits)(
        x,
        fn.contiguous(),
        partial_sums,
        tokens,
        splits,
        N=n,
        D=width,
        R=rows,
        MIXES=mixes_width(rows),
        BT=block_tokens,
        BD=block_columns,
        STAGES=safe_stages(stages),
        num_warps=4,
    )
    return partial_sums


@triton.jit
def load_fn(
    fn: tl.tensor,
    rows: tl.tensor,
    stream: tl.tensor,
    columns: tl.tensor,
    N: tl.constexpr,
    D: tl.constexpr,
    R: tl.constexpr,
) -> tl.tensor:
    """[rows, columns] of fn, seen as [R, N, D]."""
    return tl.load(fn + (rows[:, None] * N + stream) * D + columns, mask=(rows[:, None] < R) & (columns < D), other=0.0)


@triton.jit
def store_partial_sums(
    pointers: tl.tensor,
    rows: tl.tensor,
    acc: tl.tensor,
    squares: tl.tensor,
    mask: tl.tensor,
    R: tl.constexpr,
    MIXES: tl.constexpr,
) -> None:
    sums = tl.where(rows[None, :] == R, tl.sum(squares, 1, keep_dims=True), acc)
    tl.store(pointers + rows[None, :], sums, mask=mask & (rows[None, :] < MIXES))


@triton.jit(do_not_specialize=["T", "splits"])
def project_kernel(
    x: Streams,
    fn: tl.tensor,
    partial_sums: tl.tensor,
    T: tl.tensor,
    splits: tl.tensor,
    N: tl.constexpr,
    D: tl.constexpr,
    R: tl.constexpr,
    MIXES: tl.constexpr,
    BT: tl.constexpr,
    BD: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    BR: tl.constexpr = 32  # their stacked halves fill a wgmma's 64 rows
    column_tiles: tl.constexpr = (D + BD - 1) // BD
    row_tiles: tl.constexpr = (R + BR) // BR
    rows = tl.program_id(0) % row_tiles * BR + tl.arange(0, BR)
    split = tl.program_id(0) // row_tiles % splits
    tokens = (tl.program_id(0) // row_tiles // splits).to(tl.int64) * BT + tl.arange(0, BT)[:, None]
    acc, squares = tl.zeros((BR, BT), tl.float32), tl.zeros((BT, BD // 8), tl.float32)
    # The splits interleave their column tiles, so that together they read long runs of memory.
    for step in tl.range(split, N * column_tiles, splits, num_stages=STAGES):
        stream, columns = step // column_tiles, step % column_tiles * BD + tl.arange(0, BD)[None, :]
        tile = load_streams(x, tokens, stream, columns, tokens < T, D)
        stacked = dot_stacked_halves(load_fn(fn, rows, stream, columns, N, D, R), tl.trans(tile))
        squares += fold_rows(tile.to(tl.float32) * tile.to(tl.float32), BD // 8)
        acc += add_halves(stacked)  # inside the loop, this sum also prevents the race that `opaque` describes
    pointers = partial_sums + (tokens * splits + split) * MIXES
    store_partial_sums(pointers, rows, tl.trans(acc), squares, tokens < T, R, MIXES)


def project_backward(
    x: Streams,
    fn: Tensor,
    d_projection: Tensor,
    factors: Tensor,
    d_collapsed: Streams,
    other_dx: Streams | None,
    dx: Tensor,
) -> Tensor:
    """Write dx and return d_fn. `gates_backward` says how they follow from d_projection and the factors."""
    (tokens, n, width), (_, terms, block_rows) = x.data.shape, d_projection.shape
    block_tokens = 32 // terms
    block_columns, programs_per_sm = (128, 3) if block_rows <= 32 else (64, 2)
    work_tiles = n * -(-width // block_columns)
    # Each split writes a whole partial d_fn, and these are summed afterwards.
    splits = count_splits(
        work_tiles,
        -(-tokens // block_tokens),
        wave_size=programs_per_sm * current_card().multiprocessors,
        overhead=6 * terms,
        most=16,
    )
    d_fn = fn.new_empty((splits, *fn.shape), dtype=torch.float32)
    launch(project_backward_kernel, splits * work_tiles)(
        x,
        fn.contiguous(),
        d_projection,
        factors,
        d_collapsed,
        other_dx,
        dx,
        d_fn,
        tokens,
        splits,
        N=n,
        D=width,
        R=len(fn),
        TERMS=terms,
        BT=block_tokens,
        BD=block_columns,
        BR=block_rows,
        STAGES=safe_stages(3),
        num_warps=4,
    )
    return d_fn.sum(0).to(fn.dtype)


@triton.jit(do_not_specialize=["T", "splits"])
def project_backward_kernel(
    x: Streams,
    fn: tl.tensor,
    d_projection: tl.tensor,
    factors: tl.tensor,
    d_collapsed: Streams,
    other_dx: Streams,
    dx: tl.tensor,
    d_fn: tl.tensor,
    T: tl.tensor,
    splits: tl.tensor,
    N: tl.constexpr,
    D: tl.constexpr,
    R: tl.constexpr,
    TERMS: tl.constexpr,
    BT: tl.constexpr,
    BD: tl.constexpr,
    BR: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """A program holds one column tile of fn and its gradient, and loops over the token tiles of its split."""
    column_tiles: tl.constexpr = (D + BD - 1) // BD
    stream, column_tile = tl.program_id(0) % N, tl.program_id(0) // N % column_tiles
    split = tl.program_id(0) // (N * column_tiles)
    rows, columns = tl.arange(0, BR), column_tile * BD + tl.arange(0, BD)[None, :]
    weights = halves(load_fn(fn, rows, stream, columns, N, D, R).to(tl.bfloat16 if TERMS == 1 else tl.float32))
    d_weights = tl.zeros((BD, BR), tl.float32)
    for token_tile in tl.range(split, tl.cdiv(T, BT), splits, num_stages=STAGES):
        tokens = tl.cast(token_tile, tl.int64) * BT + tl.arange(0, BT)[:, None]
        mask = tokens < T
        values = load_streams(x, tokens, stream, columns, mask, D)
        d_rows = ()
        for term in tl.static_range(TERMS):
            d_rows += (tl.load(d_projection + (tokens * TERMS + term) * BR + rows[None, :], mask=mask, other=0.0),)
        pre = tl.load(factors + tokens * (N + 1) + stream, mask=mask, other=0.0)
        through_norm = tl.load(factors + tokens * (N + 1) + N, mask=mask, other=0.0)
        direct = pre * load_streams(d_collapsed, tokens, 0, columns, mask, D) + through_norm * values
        if other_dx is not None:
            direct += load_streams(other_dx, tokens, stream, columns, mask, D)
        tl.store(
            dx + (tokens * N + stream) * D + columns, dot_halves(d_rows, weights, direct), mask=mask & (columns < D)
        )
        d_weights += opaque(dot_halves(halves(tl.trans(values)), d_rows, tl.zeros((BD, BR), tl.float32)))
    offsets = split.to(tl.int64) * (R * N * D) + (rows[:, None] * N + stream) * D + columns
    tl.store(d_fn + offsets, tl.trans(d_weights), mask=(rows[:, None] < R) & (columns < D))
