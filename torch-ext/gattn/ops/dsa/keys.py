"""What the attention's kernels share: a key as two tiles, and the walk over a query's keys.

A tile's sides are powers of two, so 576 columns are a main part of 512 and a rest of 64. `k_rope` is such a rest.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..utils.tiles import power_of_two, to_operand
from .arguments import MAX_MAIN_WIDTH
from .cache import Cache, Choice, below, cache_of, count_slots, load_list, load_range, load_rows, rows_at
from .heads import Heads, load_heads, product, side, store_heads


class Parts(NamedTuple):
    main: tl.tensor
    rest: tl.tensor  # never read where there is none


class Keys(NamedTuple):
    main: Cache
    rest: Cache  # of width 0 if there is none
    MAIN: tl.constexpr  # the tiles' columns
    REST: tl.constexpr

    @property
    def row_bytes(self) -> int:
        return (self.MAIN.value + self.REST.value) * max(self.main.data.itemsize, self.rest.data.itemsize)


def keys_of(kv: Tensor, k_rope: Tensor | None) -> Keys:
    width = kv.shape[-1]
    half = power_of_two(width) // 2
    if k_rope is None and half >= 64 and (width - half <= half // 2 or width > MAX_MAIN_WIDTH):
        kv, k_rope = kv[..., :half], kv[..., half:]
    main = cache_of(kv)
    rest = main._replace(WIDTH=tl.constexpr(0)) if k_rope is None else cache_of(k_rope)
    return Keys(
        main, rest, tl.constexpr(side(kv.shape[-1])), tl.constexpr(0 if k_rope is None else side(k_rope.shape[-1]))
    )


class Walk(NamedTuple):
    """A query's keys in steps: first those of its picks, then those of its range."""

    pick_steps: tl.tensor
    steps: tl.tensor
    start: tl.tensor
    end: tl.tensor


@triton.jit
def plan_walk(choice: Choice, query: tl.tensor, KEYS: tl.constexpr, TRIM: tl.constexpr = True) -> Walk:
    pick_steps, start, end = 0, 0, 0
    if choice.indices.data is not None:
        pick_steps = tl.cdiv(count_slots(choice, query) if TRIM else choice.indices.size, KEYS)
    if choice.starts is not None:
        start, end = load_range(choice, query)
    return Walk(pick_steps, pick_steps + tl.cdiv(end - start, KEYS), start, end)


@triton.jit
def fetch_picks(choice: Choice, query: tl.tensor, step: tl.tensor, KEYS: tl.constexpr) -> tl.tensor:
    """A step's indices, unchecked. The loops fetch them a step ahead, so that the keys' loads don't wait for them."""
    slots = step * KEYS + tl.arange(0, KEYS)
    if choice.indices.data is not None:
        slots = load_list(choice.indices, query, slots, slots < choice.indices.size)
    return slots


@triton.jit
def step_rows(choice: Choice, query: tl.tensor, walk: Walk, step: tl.tensor, picks: tl.tensor) -> tl.tensor:
    positions = below(picks, choice.length)
    if choice.starts is not None:
        dense = walk.start + (step - walk.pick_steps) * picks.shape[0] + tl.arange(0, picks.shape[0])
        positions = tl.where(step < walk.pick_steps, positions, below(dense, walk.end))
    return rows_at(choice, query, positions)


@triton.jit
def transposed(k: Parts) -> Parts:
    return Parts(k.main.T, k.rest.T)


@triton.jit
def load_keys(keys: Keys, rows: tl.tensor, dtype: tl.constexpr) -> Parts:
    main = to_operand(load_rows(keys.main, rows, keys.MAIN), dtype)
    rest = main
    if keys.REST:
        rest = to_operand(load_rows(keys.rest, rows, keys.REST), dtype)
    return Parts(main, rest)


@triton.jit
def load_parts(x: Heads, keys: Keys, query: tl.tensor, heads: tl.tensor) -> Parts:
    """x[query, heads], cut where the keys are. It has the keys' width or the values'."""
    main = load_heads(x, query, heads, 0, keys.MAIN, min(keys.main.WIDTH, x.WIDTH))
    rest = main
    if x.WIDTH > keys.main.WIDTH:
        rest = load_heads(x, query, heads, keys.main.WIDTH, keys.REST, x.WIDTH)
    return Parts(main, rest)


@triton.jit
def load_operands(x: Heads, keys: Keys, query: tl.tensor, heads: tl.tensor, dtype: tl.constexpr) -> Parts:
    main, rest = load_parts(x, keys, query, heads)
    return Parts(to_operand(main, dtype), to_operand(rest, dtype))


@triton.jit
def store_parts(x: Heads, keys: Keys, query: tl.tensor, heads: tl.tensor, parts: Parts, factor: tl.tensor) -> None:
    store_heads(x, query, heads, 0, parts.main * factor, min(keys.main.WIDTH, x.WIDTH))
    if x.WIDTH > keys.main.WIDTH:
        store_heads(x, query, heads, keys.main.WIDTH, parts.rest * factor, x.WIDTH)


@triton.jit
def zero_parts(keys: Keys, HEADS: tl.constexpr) -> Parts:
    return Parts(tl.zeros((HEADS, keys.MAIN), tl.float32), tl.zeros((HEADS, max(keys.REST, 1)), tl.float32))


@triton.jit
def inner_products(x: Parts, k: Parts, scale: tl.tensor, WITH_REST: tl.constexpr, TRANSPOSED: tl.constexpr) -> tl.tensor:
    """x @ kᵀ: [heads, keys]."""
    total = product(x.main, k.main, None, TRANSPOSED) * scale
    if WITH_REST:
        total += product(x.rest, k.rest, None, TRANSPOSED) * scale
    return total


@triton.jit
def add_weighted_keys(
    total: Parts, weights: tl.tensor, k: Parts, WITH_REST: tl.constexpr, TRANSPOSED: tl.constexpr
) -> Parts:
    """total + weights @ k: [heads, columns]."""
    main, rest = total
    main = product(weights, k.main, main, TRANSPOSED)
    if WITH_REST:
        rest = product(weights, k.rest, rest, TRANSPOSED)
    return Parts(main, rest)
