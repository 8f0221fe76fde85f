"""The search for a row's k-th largest value. A step only counts the values at or above a guess.

A float's *order* is an int32 that sorts as the float does: see `order_of`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ...utils.tiles import Buffer

LOWEST_FLOAT = tl.constexpr(-3.4028234663852886e38)
INTERPOLATIONS = tl.constexpr(8)  # the steps after which every other one halves the orders


class Row(NamedTuple):
    """A query's logits, from `start` to `end`. Columns up to `width` may be read, which lets loads be vectorised."""

    data: Buffer
    stride: tl.tensor
    width: tl.tensor
    begin: tl.tensor  # of its first tile: `start`, rounded down to a multiple of 16
    start: tl.tensor
    end: tl.tensor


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
def load_columns(row: Row, columns: tl.tensor) -> tl.tensor:
    """With −inf outside the range. The load's own mask changes only at multiples of 16."""
    mask = columns < tl.minimum(row.width, (row.end + 15) // 16 * 16)
    tile = tl.load(row.data + columns.to(tl.int64) * row.stride, mask).to(tl.float32)
    return tl.where((columns >= row.start) & (columns < row.end), tile, -float("inf"))


@triton.jit
def load_tile(row: Row, first: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    columns = tl.multiple_of(first, 16) + tl.arange(0, TILE)
    if (first >= row.start) & (first + TILE <= row.end):
        tile = tl.load(row.data + columns.to(tl.int64) * row.stride).to(tl.float32)
    else:
        tile = load_columns(row, columns)
    return tile


@triton.jit
def extremes(tile: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Orders that every value but −inf and NaN reaches, and that none reaches."""
    is_valid = tile >= LOWEST_FLOAT
    largest = tl.max(tl.where(is_valid, tile, LOWEST_FLOAT))
    return order_of(tl.minimum(tl.min(tl.where(is_valid, tile, float("inf"))), largest)), order_of(largest) + 1


@triton.jit
def count_from(guess: tl.tensor, tile: tl.tensor, row: Row, rest: tl.tensor | None) -> tl.tensor:
    """How many values are at least `guess`: in the tile, and in the row from column `rest` on."""
    counts = tl.where(tile >= guess, 1, 0)
    if rest is not None:
        for first in range(rest, row.end, tile.shape[0]):
            counts += tl.where(load_tile(row, first, tile.shape[0]) >= guess, 1, 0)
    return tl.sum(counts)


@triton.jit
def interpolated(low: tl.tensor, high: tl.tensor, reached: tl.tensor, above: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """The order that `wanted` values would reach if the count fell exponentially, as it nearly does in a tail."""
    top = tl.log2(reached.to(tl.float32))
    share = (top - tl.log2(tl.cast(wanted, tl.float32))) / (top - tl.log2(tl.cast(above, tl.float32) + 0.5))
    return order_of((1 - share) * value_of(low) + share * value_of(high))


@triton.jit
def find_threshold(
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
    steps = 0
    while (reached > topk + slack) & (low + 1 < high):
        guess = interpolated(low, high, reached, above, topk + slack // 2)
        # Halving the orders takes at most 32 steps on any logits.
        may_interpolate = ((steps < INTERPOLATIONS) | (steps % 2 == 1)) & (low < guess) & (guess < high)
        guess = tl.where(may_interpolate, guess, (low & high) + ((low ^ high) >> 1))
        if rest is not None:  # this first guess settles massive ties at the bound
            guess = tl.where(steps == 0, low + 1, guess)
        count = count_from(value_of(guess), tile, row, rest)
        enough, is_stuck = count >= topk, (count == reached) | (count == above)
        low, reached = tl.where(enough, guess, low), tl.where(enough, count, reached)
        high, above = tl.where(enough, high, guess), tl.where(enough, above, count)
        if rest is None and is_stuck:  # as with ties. Close in on the values that are left
            is_left = (tile >= value_of(low)) & (tile <= value_of(high - 1))
            low, high = extremes(tl.where(is_left, tile, -float("inf")))
        steps += 1
    return value_of(low), tl.where(reached > topk + slack, topk - above, topk)
