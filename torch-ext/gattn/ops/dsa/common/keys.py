"""What the attention's kernels share: keys as tuples of column blocks, and the loop over a query's keys.

A Triton tile's sides are powers of two, so a key of 576 columns is held as 512 *main* columns and a *rest* of 64.
`k_rope` is such a rest. The main columns are loaded in blocks, usually of 128: in a narrower block a thread loads fewer
rows, and so computes fewer addresses. For one gathered block of 512 columns, the addresses would be almost half of a
step's instructions. Queries, outputs and their gradients are divided at the same columns.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...utils.tiles import power_of_two, side, to_operand
from .arguments import MAX_MAIN_WIDTH
from .cache import (
    Cache,
    KeySelection,
    below,
    cache_of,
    decode_size,
    find_topk_length,
    load_list,
    load_range,
    load_rows,
    rows_at,
)
from .fp8_cache import load_scales, views_of
from .heads import Heads, load_heads, store_heads

NO_SCALES = Cache(None, *map(tl.constexpr, (0, 0, 0, False, 0)))


class Keys(NamedTuple):
    """The keys, as main columns and a rest. In Gluon, pass it on as it came: see `KeySelection`."""

    main: Cache
    rest: Cache  # of width 0 if there is none
    scales: Cache  # of an fp8 cache, one for each block of the main columns. Otherwise its data is None
    COLUMN_BLOCK: tl.constexpr  # the width of each block of the main columns
    REST: tl.constexpr  # the width of the rest's one block

    def with_column_block(self, columns: int) -> "Keys":
        return self._replace(COLUMN_BLOCK=tl.constexpr(min(columns, self.COLUMN_BLOCK.value)))


def keys_of(kv: Tensor, k_rope: Tensor | None, block_table: Tensor | None = None) -> Keys:
    if kv.dtype == torch.uint8:
        views = views_of(kv)
        main, scales, rest = (cache_of(view, block_table) for view in views)
        return Keys(main, rest, scales, tl.constexpr(views.group), rest.WIDTH)
    width = kv.shape[-1]
    half = power_of_two(width) // 2
    if k_rope is None and half >= 64 and (width - half <= half // 2 or width > MAX_MAIN_WIDTH):
        kv, k_rope = kv[..., :half], kv[..., half:]
    main = cache_of(kv, block_table)
    if k_rope is None:
        return Keys(main, main._replace(WIDTH=tl.constexpr(0)), NO_SCALES, tl.constexpr(side(width)), tl.constexpr(0))
    rest = cache_of(k_rope, block_table)
    return Keys(main, rest, NO_SCALES, tl.constexpr(side(kv.shape[-1])), tl.constexpr(side(k_rope.shape[-1])))


class LoopBounds(NamedTuple):
    """The loop over a query's keys, a tile of them at each step: first its top-k indices, then its dense range."""

    topk_steps: tl.tensor
    steps: tl.tensor  # in all
    start: tl.tensor  # the range
    end: tl.tensor


@triton.jit
def loop_bounds(selection: KeySelection, query: tl.tensor, KEYS: tl.constexpr, TRIM: tl.constexpr = True) -> LoopBounds:
    """For tiles of KEYS keys. With TRIM, the loop skips the padding at the end of the top-k list."""
    topk_length = (
        find_topk_length(selection, query) if TRIM and selection.indices.data is not None else selection.indices.size
    )
    return loop_bounds_for(selection, query, topk_length, KEYS)


@triton.jit
def loop_bounds_for(
    selection: KeySelection, query: tl.tensor, topk_length: tl.tensor, KEYS: tl.constexpr
) -> LoopBounds:
    """The bounds of a loop over the first `topk_length` indices and the range."""
    topk_steps, start, end = 0, 0, 0
    if selection.indices.data is not None:
        topk_steps = tl.cdiv(topk_length, KEYS)
    if selection.starts is not None:
        start, end = load_range(selection, query)
    return LoopBounds(topk_steps, topk_steps + tl.cdiv(end - start, KEYS), start, end)


@triton.jit
def prefetch_indices(selection: KeySelection, query: tl.tensor, step: tl.tensor, offsets: tl.tensor) -> tl.tensor:
    """A step's top-k indices, not yet checked against N. `offsets` is 0, 1, ... for the keys of a tile.

    The loops fetch them a step ahead, so that the gather of the keys doesn't wait for them.
    """
    topk_positions = step * offsets.shape[0] + offsets
    if selection.indices.data is not None:
        topk_positions = load_list(selection.indices, query, topk_positions, topk_positions < selection.indices.size)
    return topk_positions


@triton.jit
def step_rows(
    selection: KeySelection,
    query: tl.tensor,
    bounds: LoopBounds,
    step: tl.tensor,
    indices: tl.tensor,
    offsets: tl.tensor,
) -> tl.tensor:
    """The cache rows of a step's keys: from its prefetched `indices`, or from the range once those are used up."""
    positions = below(indices, decode_size(selection.length))
    if selection.starts is not None:
        ranged = bounds.start + (step - bounds.topk_steps) * offsets.shape[0] + offsets
        positions = tl.where(step < bounds.topk_steps, positions, below(ranged, bounds.end))
    return rows_at(selection, query, positions)


@triton.jit
def load_keys(keys: Keys, rows: tl.tensor, dtype: tl.constexpr) -> tl.tuple:
    """Gather the rows as matmul operands [keys, columns], one for each column block. An fp8 cache is dequantised."""
    tiles = ()
    for first in tl.static_range(0, keys.main.WIDTH, keys.COLUMN_BLOCK):
        tile = load_rows(keys.main, rows, first, keys.COLUMN_BLOCK)
        if keys.scales.data is not None:
            tile = tile.to(tl.float32) * load_scales(keys.scales, rows, first // keys.COLUMN_BLOCK)[:, None]
        tiles += (to_operand(tile, dtype),)
    if keys.REST:
        tiles += (to_operand(load_rows(keys.rest, rows, 0, keys.REST), dtype),)
    return tiles


@triton.jit
def load_tiles(x: Heads, keys: Keys, query: tl.tensor, heads: tl.tensor, dtype: tl.constexpr) -> tl.tuple:
    """x[query, heads] as matmul operands of type `dtype`, in the keys' column blocks.

    x is as wide as the keys or as the values. In the second case it may have fewer blocks.
    """
    END: tl.constexpr = min(keys.main.WIDTH, x.WIDTH)
    tiles = ()
    for first in tl.static_range(0, END, keys.COLUMN_BLOCK):
        tiles += (to_operand(load_heads(x, query, heads, first, keys.COLUMN_BLOCK, END), dtype),)
    if x.WIDTH > END:
        tiles += (to_operand(load_heads(x, query, heads, END, keys.REST, x.WIDTH), dtype),)
    return tiles


@triton.jit
def zero_tiles(x: Heads, keys: Keys, HEADS: tl.constexpr) -> tl.tuple:
    END: tl.constexpr = min(keys.main.WIDTH, x.WIDTH)
    tiles = ()
    for _ in tl.static_range(0, END, keys.COLUMN_BLOCK):
        tiles += (tl.zeros((HEADS, keys.COLUMN_BLOCK), tl.float32),)
    if x.WIDTH > END:
        tiles += (tl.zeros((HEADS, keys.REST), tl.float32),)
    return tiles


@triton.jit
def store_tiles(x: Heads, keys: Keys, query: tl.tensor, heads: tl.tensor, tiles: tl.tuple) -> None:
    END: tl.constexpr = min(keys.main.WIDTH, x.WIDTH)
    for first in tl.static_range(0, END, keys.COLUMN_BLOCK):
        store_heads(x, query, heads, first, tiles[first // keys.COLUMN_BLOCK], END)
    if x.WIDTH > END:
        store_heads(x, query, heads, END, tiles[len(tiles) - 1], x.WIDTH)


@triton.jit
def transposed(tiles: tl.tuple) -> tl.tuple:
    return [tile.T for tile in tiles]


@triton.jit
def scaled(tiles: tl.tuple, factor: tl.tensor) -> tl.tuple:
    return [tile * factor for tile in tiles]
