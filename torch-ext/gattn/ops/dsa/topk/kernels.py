"""Exact top-k of each row of logits [Q, N], by a threshold search. It writes ascending int32 indices [Q, topk].

A program takes a row. It finds the k-th largest value by bisection on the float's bits, where a step only counts the
values at or above a guess. That is cheap for one tile in registers, so a long row is first filtered down to one tile:

1. Take the elementwise maximum of the row's tiles. Its k-th largest value is a lower bound on the row's, and few values
   reach that bound: about 1.4 k, for k = half a tile and a row in random order.
2. Compact the columns that reach the bound into a list of candidates, and select among those.

If the list overflows, as with massive ties, the bisection runs over the whole row instead.

With few long rows, a program takes one split of a row, and a second launch selects among the splits' winners.

A float's *order* is an int32 that sorts as the float does: see `order_of`.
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

SMALLEST_TILE, LARGEST_TILE = 1024, 16384
LOWEST = tl.constexpr(-0x7F7FFFFF)  # the order of the lowest finite float: see `value_of`


class Config(NamedTuple):
    tile: int
    warps: int
    splits: int
    registers: int | None = None


def tile_for(topk: int) -> int:
    return min(max(power_of_two(topk * 7 // 4), SMALLEST_TILE), LARGEST_TILE)


def choose_config(rows: int, length: int, topk: int) -> Config:
    tile, multiprocessors = tile_for(topk), current_card().multiprocessors
    warps = max(min(tile // 512, 16), 4)
    if rows > 2 * multiprocessors:
        return Config(tile, warps, 1, registers=80 if tile <= 8192 else None)
    # The splits' winners form the second round's row. With √(length / topk) splits, both rounds take equally long.
    splits = min(int((length / topk) ** 0.5), multiprocessors // rows)
    return Config(tile, warps, splits if splits >= 6 and length > tile else 1)


def workspace_size(length: int, tile: int) -> int:
    """The 32-bit words that a program needs: its list of candidates, and a bit for each column."""
    return 0 if length + 15 <= tile else tile + (length // tile + 2) * (tile // 32)


def select(logits: Tensor, starts: Tensor | None, ends: Tensor | None, indices: Tensor, length: int) -> None:
    """Write indices [Q, topk], from the first `length` columns of logits."""
    rows, topk = indices.shape
    if indices.numel() == 0:
        return
    config = choose_config(rows, length, topk)

    def select_round(x: Tensor, length: int, splits: int, out: Tensor, **optional: Tensor | None) -> None:
        room = workspace_size(-(-length // splits), config.tile)
        launch(select_kernel, rows * splits)(
            x,
            *x.stride(),
            x.shape[1],
            length,
            splits,
            topk,
            out,
            out.new_empty(rows * splits, room),
            room,
            **dict.fromkeys(("starts", "ends", "values_out", "names")) | optional,
            TILE=config.tile,
            num_warps=config.warps,
            maxnreg=config.registers,
        )

    if config.splits == 1:
        select_round(logits, length, 1, indices, starts=dense(starts), ends=dense(ends))
        return
    winners = indices.new_empty(rows, config.splits * topk)
    values = torch.empty_like(winners, dtype=torch.float32)
    select_round(logits, length, config.splits, winners, starts=dense(starts), ends=dense(ends), values_out=values)
    select_round(values, values.shape[1], 1, indices, names=winners)


class Row(NamedTuple):
    """A program's logits, from `start` to `end`. Columns up to `width` may be read, which lets loads be vectorised."""

    data: Buffer
    stride: tl.tensor
    width: tl.tensor
    start: tl.tensor
    end: tl.tensor


class Result(NamedTuple):
    indices: Buffer
    logits: Buffer  # the winners' values, for a second round, or None
    names: Buffer  # in a second round, each column's index in the original row. None writes the column itself
    topk: tl.tensor


@triton.jit
def value_of(order: tl.tensor) -> tl.tensor:
    """The inverse of `order_of`. Consecutive orders give consecutive floats."""
    return tl.where(order < 0, -order | -0x80000000, order).to(tl.float32, bitcast=True)


@triton.jit
def order_of(value: tl.tensor) -> tl.tensor:
    """The bits of the float's magnitude as an int32, negated for a negative float."""
    bits = value.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit
def load_tile(row: Row, first: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    columns = tl.multiple_of(first, 16) + tl.arange(0, TILE)
    pointers = row.data + columns.to(tl.int64) * row.stride
    if (first >= row.start) & (first + TILE <= row.end):
        tile = tl.load(pointers).to(tl.float32)
    else:
        tile = tl.load(pointers, mask=columns < tl.minimum(row.width, (row.end + 15) // 16 * 16)).to(tl.float32)
        tile = tl.where((columns >= row.start) & (columns < row.end), tile, -float("inf"))
    return tile


@triton.jit
def count_from(guess: tl.tensor, tile: tl.tensor, row: Row, rest: tl.tensor | None) -> tl.tensor:
    """How many values are at least `guess`: in the tile, and in the row from column `rest` on."""
    counts = tl.where(tile >= guess, 1.0, 0.0)
    if rest is None:
        total = tl.sum(counts).to(tl.int32)
    else:
        for first in range(rest, row.end, tile.shape[0]):
            counts += tl.where(load_tile(row, first, tile.shape[0]) >= guess, 1.0, 0.0)
        total = tl.sum(counts.to(tl.int32))
    return total


@triton.jit
def bisect(
    tile: tl.tensor,
    row: Row,
    rest: tl.tensor | None,
    low: tl.tensor,
    high: tl.tensor,
    topk: tl.tensor,
    slack: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """Raise the threshold `low` until at most topk + slack values reach it, or it is the k-th largest value itself.

    `low` and `high` are orders, and no value reaches `high`. Returns the threshold, and how many of the values that
    equal it may be taken.
    """
    reached, above = count_from(value_of(low), tile, row, rest), 0  # how many reach low and high
    guess, by_value = low + 1, 1  # this first guess settles massive ties at once
    while (reached > topk + slack) & (low + 1 < high):
        count = count_from(value_of(guess), tile, row, rest)
        # The midpoint of the values converges faster on ordinary logits. The midpoint of the orders needs at most 32
        # steps on any logits, so the two alternate while the count makes no progress.
        by_value = tl.where((count != reached) & (count != above), 1, 1 - by_value)
        enough = count >= topk
        low, reached = tl.where(enough, guess, low), tl.where(enough, count, reached)
        high, above = tl.where(enough, high, guess), tl.where(enough, above, count)
        guess = order_of(0.5 * value_of(low) + 0.5 * value_of(high))
        guess = tl.where((by_value == 1) & (low < guess) & (guess < high), guess, (low & high) + ((low ^ high) >> 1))
    return low, tl.where(reached > topk + slack, topk - above, topk)


@triton.jit
def count_bits(x: tl.tensor) -> tl.tensor:
    x = x.to(tl.uint32, bitcast=True)
    x -= (x >> 1) & 0x55555555
    x = (x & 0x33333333) + ((x >> 2) & 0x33333333)
    return ((((x + (x >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24).to(tl.int32)


@triton.jit
def list_columns(
    row: Row, begin: tl.tensor, bound: tl.tensor, columns: tl.tensor, marks: tl.tensor, TILE: tl.constexpr
) -> tl.tensor:
    """Stream compaction: count the values that reach `bound`, and list their columns in order if at most TILE do.

    They are first marked in a bit mask of 32-bit words, so that the prefix sum has few terms and few stores are masked.
    """
    for first in range(begin, row.end, TILE):
        reaches = tl.reshape(load_tile(row, first, TILE) >= bound, (TILE // 32, 32))
        words = tl.sum(tl.where(reaches, 1 << tl.arange(0, 32)[None, :], 0), 1)
        tl.store(marks + (first - begin) // 32 + tl.arange(0, TILE // 32), words)
    tl.debug_barrier()  # the stores of `marks` come before other threads load them

    listed, used = 0, tl.cdiv(row.end - begin, 32)
    for first in range(0, used, TILE // 4):
        word_ids = first + tl.arange(0, TILE // 4)
        words = tl.load(marks + word_ids, mask=word_ids < used, other=0)
        counts = count_bits(words)
        positions = listed + tl.cumsum(counts) - counts
        listed += tl.sum(counts)
        for nth in range(tl.where(listed <= TILE, tl.max(counts), 0)):
            lowest = words & -words
            bit = (lowest.to(tl.float32).to(tl.int32, bitcast=True) >> 23 & 255) - 127
            tl.store(columns + positions + nth, begin + word_ids * 32 + bit, mask=words != 0)
            words ^= lowest
    tl.debug_barrier()  # the stores of `columns` come before the caller loads them
    return listed


@triton.jit
def write_winners(
    result: Result,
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
    positions = written + (before & 0xFFFF) + tl.minimum(before >> 16, ties_left)
    if result.names is not None:
        columns = tl.load(result.names + columns, mask=chosen)
    tl.store(result.indices + positions, columns, mask=chosen)
    if result.logits is not None:
        tl.store(result.logits + positions, tile, mask=chosen)
    total = tl.sum(flags)
    ties = tl.minimum(total >> 16, ties_left)
    return written + (total & 0xFFFF) + ties, ties_left - ties


@triton.jit(do_not_specialize=["length", "splits", "topk"])
def select_kernel(
    logits: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    width: tl.tensor,
    length: tl.tensor,
    splits: tl.tensor,
    topk: tl.tensor,
    indices: tl.tensor,
    lists: tl.tensor,
    room: tl.tensor,
    starts: tl.tensor,
    ends: tl.tensor,
    values_out: tl.tensor,
    names: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    query, split = program // splits, tl.program_id(0) % splits
    start = 0 if starts is None else load_bound(starts, query, length)
    end = length if ends is None else tl.maximum(load_bound(ends, query, length), start)
    columns_per_split = tl.cdiv(end - start, splits)
    start, end = (
        tl.minimum(start + split * columns_per_split, end),
        tl.minimum(start + (split + 1) * columns_per_split, end),
    )
    row = Row(logits + query * row_stride, column_stride, width, start, end)
    result = Result(
        indices + program * topk,
        None if values_out is None else values_out + program * topk,
        None if names is None else names + query * row_stride,
        topk,
    )
    lists += program * room
    offsets, begin = tl.arange(0, TILE), start // 16 * 16

    largest = tl.full((TILE,), -float("inf"), tl.float32)
    for first in range(begin, end, TILE):
        tile = load_tile(row, first, TILE)
        largest = tl.where(tile > largest, tile, largest)
    low, high, listed = tl.full((), LOWEST, tl.int32), order_of(tl.max(largest)) + 1, TILE + 1
    if end - begin > TILE:
        low, _ = bisect(largest, row, None, low, high, topk, topk // 16)
        listed = list_columns(row, begin, value_of(low), lists, lists + TILE, TILE)

    written = 0
    if listed <= TILE:
        columns = tl.load(lists + offsets, mask=offsets < listed, other=0)
        tile = tl.load(row.data + columns.to(tl.int64) * row.stride, mask=offsets < listed, other=-float("inf"))
        low, ties_left = bisect(tile.to(tl.float32), row, None, low, high, topk, 0)
        written, _ = write_winners(result, tile.to(tl.float32), columns, value_of(low), written, ties_left)
    else:
        low, ties_left = bisect(load_tile(row, begin, TILE), row, begin + TILE, low, high, topk, 0)
        for first in range(begin, end, TILE):
            tile = load_tile(row, first, TILE)
            written, ties_left = write_winners(result, tile, first + offsets, value_of(low), written, ties_left)

    for first in range(written, topk, TILE):
        tl.store(result.indices + first + offsets, -1, mask=first + offsets < topk)
        if values_out is not None:
            tl.store(result.logits + first + offsets, -float("inf"), mask=first + offsets < topk)
