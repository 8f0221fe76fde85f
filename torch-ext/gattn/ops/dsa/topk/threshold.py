"""The search for a row's k-th largest value. A step only counts the values at or above a guess.

A float's *order* is an int32 that sorts as the float does: see `order_of`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ...utils.card import INTERPRETED
from ...utils.tiles import Buffer

LOWEST_FLOAT = tl.constexpr(-3.4028234663852886e38)
PAST_INFINITY = tl.constexpr(0x7F800001)  # as an order
INTERPOLATIONS = tl.constexpr(10)  # at most. Ordinary logits take about six
INLINE_PTX = tl.constexpr(not INTERPRETED)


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
def load_columns(row: Row, first: tl.tensor, offsets: tl.tensor) -> tl.tensor:
    """With −inf outside the range. The load's own mask changes only at multiples of 16."""
    mask = offsets < tl.minimum(row.width, (row.end + 15) // 16 * 16) - first
    tile = tl.load(row.data + tl.cast(first, tl.int64) * row.stride + offsets.to(tl.int64) * row.stride, mask)
    return tl.where((offsets >= row.start - first) & (offsets < row.end - first), tile.to(tl.float32), -float("inf"))


@triton.jit
def load_tile(row: Row, first: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    first, offsets = first // 16 * 16, tl.arange(0, TILE)  # the same number, but Triton knows its alignment
    if (first >= row.start) & (first + TILE <= row.end):
        pointers = row.data + tl.cast(first, tl.int64) * row.stride + offsets.to(tl.int64) * row.stride
        tile = tl.load(pointers).to(tl.float32)
    else:
        tile = load_columns(row, first, offsets)
    return tile


@triton.jit
def extremes(tile: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Orders that every value but −inf and NaN reaches, and that none reaches."""
    is_valid = tile >= LOWEST_FLOAT
    largest = tl.max(tl.where(is_valid, tile, LOWEST_FLOAT))
    return order_of(tl.minimum(tl.min(tl.where(is_valid, tile, float("inf"))), largest)), order_of(largest) + 1


@triton.jit
def count_from(order: tl.tensor, tile: tl.tensor) -> tl.tensor:
    """A comparison gives a float in one instruction, and an integer in two."""
    return tl.sum(tl.where(tile >= value_of(order), 1.0, 0.0)).to(tl.int32)


@triton.jit
def excess(count: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """log2(count / wanted), which in a distribution's tail is nearly linear in the threshold."""
    ratio = tl.maximum(tl.cast(count, tl.float32), 0.5) / wanted
    if INLINE_PTX:  # every warp repeats this at each step, and `tl.log2` takes dozens of instructions
        result = tl.inline_asm_elementwise("lg2.approx.ftz.f32 $0, $1;", "=r,r", [ratio], tl.float32, True, 1)
    else:
        result = tl.log2(ratio)
    return result


class Bracket(NamedTuple):
    """Two orders, and how many values reach each."""

    low: tl.tensor
    high: tl.tensor
    reached: tl.tensor
    above: tl.tensor


@triton.jit
def is_open(x: Bracket, most: tl.tensor) -> tl.tensor:
    return (x.reached > most) & (x.low + 1 < x.high)


@triton.jit
def middle(x: Bracket) -> tl.tensor:
    return (x.low & x.high) + ((x.low ^ x.high) >> 1)


@triton.jit
def narrowed(x: Bracket, guess: tl.tensor, count: tl.tensor, topk: tl.tensor) -> Bracket:
    enough = count >= topk
    low, high = tl.where(enough, guess, x.low), tl.where(enough, x.high, guess)
    return Bracket(low, high, tl.where(enough, count, x.reached), tl.where(enough, x.above, count))


@triton.jit
def threshold_of(x: Bracket, topk: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The threshold of a closed bracket, and how many of the values that equal it may be taken."""
    return value_of(x.low), tl.where(x.reached > topk, topk - x.above, topk)


@triton.jit
def search_tile(tile: tl.tensor, topk: tl.tensor, slack: tl.tensor) -> Bracket:
    """Raise `low` until at most topk + slack values reach it, or it is the k-th largest value itself.

    The guesses are by false position, with Anderson and Björck's damping of an end that stays. What they leave, as
    with ties, goes to a bisection of the orders, which takes at most 32 steps on any logits.
    """
    low, high = extremes(tile)
    x, wanted = Bracket(low, high, count_from(low, tile), low * 0), tl.cast(topk + slack // 2, tl.float32)
    at_low, at_high, steps, last_raised = excess(x.reached, wanted), excess(x.above, wanted), 0, -1
    while is_open(x, topk + slack) & (steps < INTERPOLATIONS):
        share = at_low / (at_low - at_high)
        guess = order_of((1 - share) * value_of(x.low) + share * value_of(x.high))
        guess = tl.where((x.low < guess) & (guess < x.high), guess, middle(x))
        count = count_from(guess, tile)
        raises, at_guess = count >= topk, excess(count, wanted)
        damping = 1 - at_guess / tl.where(raises, at_low, at_high)
        damping = tl.where(raises.to(tl.int32) != last_raised, 1.0, tl.where(damping > 0, damping, 0.5))
        at_low, at_high = tl.where(raises, at_guess, at_low * damping), tl.where(raises, at_high * damping, at_guess)
        x, steps, last_raised = narrowed(x, guess, count, topk), steps + 1, raises.to(tl.int32)
    while is_open(x, topk + slack):
        is_left = (tile >= value_of(x.low)) & (tile <= value_of(x.high - 1))
        low, high = extremes(tl.where(is_left, tile, -float("inf")))
        x = Bracket(low, high, x.reached, x.above)
        x = narrowed(x, middle(x), count_from(middle(x), tile), topk)
    return x


@triton.jit
def count_in_row(order: tl.tensor, row: Row, TILE: tl.constexpr) -> tl.tensor:
    total = 0
    for first in range(row.begin, row.end, TILE):
        total += count_from(order, load_tile(row, first, TILE))
    return total


@triton.jit
def search_row(row: Row, bound: tl.tensor, topk: tl.tensor, TILE: tl.constexpr) -> Bracket:
    """A bisection in which each step reads the whole row. Over `topk` values reach the bound."""
    low = order_of(bound)
    x = Bracket(low, low * 0 + PAST_INFINITY, topk + 1, low * 0)
    guess = low + 1  # this first guess settles massive ties at the bound
    while is_open(x, topk):
        x = narrowed(x, guess, count_in_row(guess, row, TILE), topk)
        guess = middle(x)
    return x
