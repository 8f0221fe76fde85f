"""Exact top-k of each row of logits [Q, N]. It writes ascending int32 indices [Q, topk].

The search in `threshold.py` is cheap for one tile in registers, so a long row is first filtered down to one tile:

1. Estimate a bound from a sample of the row, such that somewhat over k values should reach it.
2. In one pass over the row, list the *candidates* that do, in order.
3. If there are from k to a tile of them, they hold the top k. Select among those.

Otherwise steps 1 and 2 run again with the whole row as the sample, which gives a bound that k values surely reach. If
that list overflows too, as with massive ties, the search runs over the whole row. No result depends on the estimate.

With few long rows, `filter_kernel` first takes steps 1 and 2 with a program for each split of a row.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...utils.card import current_card
from ...utils.launch import launch
from ...utils.tiles import Buffer, dense, power_of_two
from ..common.cache import load_bound
from .threshold import (
    INLINE_PTX,
    LOWEST_FLOAT,
    Row,
    load_columns,
    load_tile,
    search_row,
    search_tile,
    threshold_of,
    value_of,
)

SMALLEST_TILE, LARGEST_TILE = 4096, 16384
MOST_SPLITS = tl.constexpr(32)
RUN = tl.constexpr(8)  # neighbouring columns in a sample: a sector of memory
SPARSEST_SAMPLE = tl.constexpr(16)  # it has at least one column in this many


class Config(NamedTuple):
    tile: int
    warps: int
    splits: int
    registers: int | None = None


class Logits(NamedTuple):
    data: Buffer
    row_stride: int
    column_stride: int
    starts: Buffer
    ends: Buffer


def tile_for(topk: int) -> int:
    return min(max(power_of_two(topk * 7 // 4), SMALLEST_TILE), LARGEST_TILE)


def choose_config(rows: int, length: int, topk: int) -> Config:
    tile, multiprocessors = tile_for(topk), current_card().multiprocessors
    if rows > 2 * multiprocessors:
        warps = tile // 1024  # few, since each repeats the search's scalar work
        return Config(tile, warps, 1, registers=168 if warps < 16 else None)  # 16 warps leave a thread only 128
    splits = min(2 * multiprocessors // rows, MOST_SPLITS.value, triton.cdiv(length, tile))
    return Config(tile, min(tile // 512, 16), splits if length > 4 * tile else 1)


def workspace_bytes(length: int, topk: int) -> int:
    """A program's list of candidates. Each is a value's bits and, above them, its column."""
    return 0 if length <= tile_for(topk) else 8 * tile_for(topk)


def select(logits: Tensor, starts: Tensor | None, ends: Tensor | None, indices: Tensor, length: int) -> None:
    """Write indices [Q, topk], from the first `length` columns of logits."""
    rows, topk = indices.shape
    if indices.numel() == 0:
        return
    config = choose_config(rows, length, topk)
    lists = indices.new_empty(rows * config.splits, workspace_bytes(length, topk) // 8, dtype=torch.int64)
    counts = indices.new_empty(rows * config.splits) if config.splits > 1 else None
    source = Logits(logits, logits.stride(0), logits.stride(1), dense(starts), dense(ends))
    shared = source, logits.shape[1], length, topk, config.splits, lists, counts
    if config.splits > 1:
        launch(filter_kernel, rows * config.splits)(*shared, TILE=config.tile, num_warps=config.warps)
    launch(select_kernel, rows)(*shared, indices, TILE=config.tile, num_warps=config.warps, maxnreg=config.registers)


@triton.jit
def row_of(logits: Logits, query: tl.tensor, width: tl.tensor, length: tl.tensor) -> Row:
    start = length * 0 if logits.starts is None else load_bound(logits.starts, query, length)
    end = length if logits.ends is None else tl.maximum(load_bound(logits.ends, query, length), start)
    return Row(logits.data + query * logits.row_stride, logits.column_stride, width, start // 16 * 16, start, end)


@triton.jit
def append(
    candidates: tl.tensor, places: tl.tensor, values: tl.tensor, columns: tl.tensor, bound: tl.tensor
) -> tl.tensor:
    """Store the values that reach the bound at their places, and return the places after them.

    For a `tl.store`, Triton would pass its operands through shared memory, and keep every comparison since the count.
    """
    if INLINE_PTX:
        places = tl.inline_asm_elementwise(
            """{ .reg .pred p; .reg .b64 pointer;
            setp.ge.f32 p, $3, $5;
            mad.wide.s32 pointer, $2, 8, $1;
            @p st.global.v2.b32 [pointer], {$3, $4};
            mov.b32 $0, $2;
            @p add.s32 $0, $2, 1; }""",
            "=&r,l,r,r,r,r",
            [candidates.to(tl.int64), places, values, columns, bound],
            tl.int32,
            False,
            1,
        )
    else:
        pairs = columns.to(tl.int64) << 32 | values.to(tl.uint32, bitcast=True).to(tl.int64)
        tl.store(candidates + places, pairs, values >= bound)
        places += (values >= bound).to(tl.int32)
    return places


@triton.jit
def scatter(pointers: tl.tensor, x: tl.tensor, mask: tl.tensor) -> None:
    """`tl.store` of int32, in the layout that its operands have."""
    if INLINE_PTX:
        code: tl.constexpr = "{ .reg .pred p; setp.ne.s32 p, $3, 0; @p st.global.b32 [$1], $2; }"
        tl.inline_asm_elementwise(code, "=r,l,r,r", [pointers, x, mask.to(tl.int32)], tl.int32, False, 1)
    else:
        tl.store(pointers, x, mask)


@triton.jit
def find_bound(row: Row, topk: tl.tensor, is_sure: tl.tensor, TILE: tl.constexpr, AT_ONCE: tl.constexpr) -> tl.tensor:
    """The sample is evenly spaced runs of the row. Its tiles are folded into one by their elementwise maximum.

    It loads AT_ONCE tiles before it waits for any.
    """
    runs = tl.cdiv(row.end - row.begin, RUN)
    tiles = tl.cdiv(runs, tl.where(is_sure, 1, SPARSEST_SAMPLE) * (TILE // RUN))
    spacing = tl.maximum(runs / (tiles * (TILE // RUN)), 1.0)
    largest = tl.full((TILE,), -float("inf"), tl.float32)
    for number in range(0, tiles, AT_ONCE):
        for nth in tl.static_range(AT_ONCE):
            run = (number + nth) * (TILE // RUN) + tl.arange(0, TILE // RUN)
            run = tl.where(is_sure, run, tl.minimum(run * spacing, runs + 2.0).to(tl.int32))
            tile = load_columns(row, row.begin, run[:, None] * RUN + tl.arange(0, RUN)[None, :]).reshape(TILE)
            largest = tl.where(tile > largest, tile, largest)
    # The sample holds this many of the top k on average. Five standard deviations more leave room for correlations,
    # unless that comes nearer to an overflow than to too few.
    expected = topk / spacing
    rank = tl.minimum(expected + 5 * tl.sqrt(expected) + 4, tl.sqrt(expected * TILE / spacing)).to(tl.int32)
    rank = tl.where(is_sure, topk, tl.maximum(rank, 1))
    found = search_tile(largest, rank, rank // 16)
    return tl.where(found.reached < rank, LOWEST_FLOAT, value_of(found.low))


@triton.jit
def list_candidates(
    row: Row,
    first_tile: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    bound: tl.tensor,
    candidates: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Stream compaction of the tiles from `begin` to `end`. Returns the count, which is over TILE on an overflow."""
    listed, following = 0, first_tile
    for first in range(begin, end, TILE):
        tile = following
        if first + TILE < end:
            following = load_tile(row, first + TILE, TILE)
        fours = tile.reshape(TILE // 4, 4)  # a thread loads four neighbours, so only their counts need a prefix sum
        counts = tl.sum(tl.where(fours >= bound, 1.0, 0.0), 1).to(tl.int32)
        places = listed + tl.cumsum(counts) - counts
        listed += tl.sum(counts)
        if listed <= TILE:
            even, odd = tl.split(fours.reshape(TILE // 4, 2, 2))
            evens, odds, columns = tl.split(even), tl.split(odd), first + 4 * tl.arange(0, TILE // 4)
            for nth in tl.static_range(4):
                places = append(candidates, places, (odds if nth % 2 else evens)[nth // 2], columns + nth, bound)
    return listed


@triton.jit(do_not_specialize=["length", "topk", "splits"])
def filter_kernel(
    logits: Logits,
    width: tl.tensor,
    length: tl.tensor,
    topk: tl.tensor,
    splits: tl.tensor,
    lists: tl.tensor,
    counts: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """All splits of a row find the same bound, each for itself."""
    program = tl.program_id(0).to(tl.int64)
    row, listed = row_of(logits, program // splits, width, length), 0
    share = tl.cdiv(tl.cdiv(row.end - row.begin, TILE), splits) * TILE
    begin = row.begin + tl.program_id(0) % splits * share
    if (row.end - row.begin > TILE) & (begin < row.end):
        first_tile, end = load_tile(row, begin, TILE), tl.minimum(begin + share, row.end)
        bound = find_bound(row, topk, False, TILE, 2)
        listed = list_candidates(row, first_tile, begin, end, bound, lists + program * TILE, TILE)
    tl.store(counts + program, tl.minimum(listed, TILE + 1))


@triton.jit
def join_splits(counts: tl.tensor, splits: tl.tensor, TILE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The row's number of candidates, and where each lies in the splits' lists."""
    numbers, offsets = tl.arange(0, MOST_SPLITS), tl.arange(0, TILE)
    each = tl.load(counts + numbers, numbers < splits, 0)
    firsts, split, first = tl.cumsum(each) - each, offsets * 0, offsets * 0
    for bit in tl.static_range(4, -1, -1):  # a binary search
        its_first = tl.gather(firsts, split + (1 << bit), 0)
        is_reached = its_first <= offsets
        split, first = tl.where(is_reached, split + (1 << bit), split), tl.where(is_reached, its_first, first)
    return tl.sum(each), split * TILE + offsets - first


@triton.jit
def write_winners(
    indices: tl.tensor,
    tile: tl.tensor,
    columns: tl.tensor,
    threshold: tl.tensor,
    written: tl.tensor,
    ties_left: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """Append the columns above the threshold, and the first `ties_left` at it. Returns the two counters' new values."""
    # One prefix sum gives both counts: values above the threshold in the low 16 bits, and ties in the high ones.
    flags = tl.where(tile > threshold, 1, tl.where(tile == threshold, 1 << 16, 0))
    before = tl.cumsum(flags) - flags
    chosen = (tile > threshold) | ((tile == threshold) & (before >> 16 < ties_left))
    scatter(indices + (written + (before & 0xFFFF) + tl.minimum(before >> 16, ties_left)), columns, chosen)
    total = tl.sum(flags)
    ties = tl.minimum(total >> 16, ties_left)
    return written + (total & 0xFFFF) + ties, ties_left - ties


@triton.jit
def select_from_tile(indices: tl.tensor, tile: tl.tensor, columns: tl.tensor, topk: tl.tensor) -> tl.tensor:
    threshold, ties_left = threshold_of(search_tile(tile, topk, 0), topk)
    return write_winners(indices, tile, columns, threshold, 0, ties_left)[0]


@triton.jit
def select_from_row(indices: tl.tensor, row: Row, bound: tl.tensor, topk: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    threshold, ties_left = threshold_of(search_row(row, bound, topk, TILE), topk)
    written = 0
    for first in range(row.begin, row.end, TILE):
        tile, columns = load_tile(row, first, TILE), first + tl.arange(0, TILE)
        written, ties_left = write_winners(indices, tile, columns, threshold, written, ties_left)
    return written


@triton.jit(do_not_specialize=["length", "topk", "splits"])
def select_kernel(
    logits: Logits,
    width: tl.tensor,
    length: tl.tensor,
    topk: tl.tensor,
    splits: tl.tensor,
    lists: tl.tensor,
    counts: tl.tensor,  # of `filter_kernel`'s lists, or None
    indices: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """A program takes a row."""
    query, offsets = tl.program_id(0).to(tl.int64), tl.arange(0, TILE)
    row = row_of(logits, query, width, length)
    indices, lists = indices + query * topk, lists + query * splits * TILE
    if row.end - row.begin <= TILE:
        written = select_from_tile(indices, load_tile(row, row.begin, TILE), row.begin + offsets, topk)
    else:
        listed, places, attempts, bound = TILE + 1, offsets, 0, LOWEST_FLOAT
        if counts is not None:
            listed, places = join_splits(counts + query * splits, splits, TILE)
            attempts = 1
        while ((listed < topk) | (listed > TILE)) & (attempts < 2):
            bound = find_bound(row, topk, attempts == 1, TILE, 1)
            listed = list_candidates(row, load_tile(row, row.begin, TILE), row.begin, row.end, bound, lists, TILE)
            places = offsets
            attempts += 1
            tl.debug_barrier()  # the stores of the list come before other threads load them, or store over them
        if listed <= TILE:
            candidates = tl.load(lists + (offsets if counts is None else places), offsets < listed, -0x800000)
            tile = candidates.to(tl.int32).to(tl.float32, bitcast=True)  # that default is −inf
            written = select_from_tile(indices, tile, (candidates >> 32).to(tl.int32), topk)
        else:
            written = select_from_row(indices, row, bound, topk, TILE)
    for first in range(written, topk, 512):
        tl.store(indices + first + tl.arange(0, 512), -1, mask=first + tl.arange(0, 512) < topk)
