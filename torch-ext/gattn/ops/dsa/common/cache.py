"""How the kernels address a query's keys, in a flat or a paged KV cache.

- A *top-k position* is a column of `indices` [Q, topk].
- A *position* is a key's logical number, which is what `indices`, `starts` and `ends` hold.
- A *row* is a key's physical number in the cache. It equals the position unless there is a block table.

A missing key has position or row −1.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ...utils.tiles import Buffer, dense
from .arguments import count_positions


class Cache(NamedTuple):
    """Keys [N, WIDTH] or [blocks, page, WIDTH], as a kernel takes them.

    UNEVEN means that there are gaps between the blocks. Only then are `block_stride` and `page` needed to find a row.
    """

    data: Buffer
    block_stride: int
    page: int | tl.constexpr  # from `encode_page`
    row_stride: tl.constexpr
    UNEVEN: tl.constexpr
    WIDTH: tl.constexpr


class Lists(NamedTuple):
    """A list of integers for each query, [Q, size], of any strides. `data` is None where the call has no such lists."""

    data: Buffer
    query_stride: int
    item_stride: int
    size: int


class KeySelection(NamedTuple):
    """The keys that each query attends to: its top-k indices, then the dense range from its start to its end.

    In Gluon, pass this record on as it came. Assigning a tuple to a variable turns its constexpr fields into tensors.
    """

    indices: Lists
    starts: Buffer
    ends: Buffer
    length: int  # N, from `encode_size`
    block_table: Lists
    blocks: int
    page: int | tl.constexpr  # from `encode_page`
    PAGED: tl.constexpr


def encode_size(size: int) -> int:
    """A size that grows at each decode step, as an odd number above 1. `decode_size` undoes it.

    Triton compiles a variant for an integer that is 1 or a multiple of 16, and `do_not_specialize` skips records.
    """
    return 2 * size + 3


@triton.jit
def decode_size(encoded: tl.tensor) -> tl.tensor:
    return tl.cast((encoded >> 1) - 1, tl.int32)


def encode_page(size: int, block_table: Tensor | None) -> int | tl.constexpr:
    """A constexpr for the usual page sizes, which makes the division by them cheap.

    Not so with one page a query. That is how a cache [B, T, D] is passed, and its T goes through every size.
    """
    is_fixed = block_table is not None and block_table.shape[1] > 1 and size in (16, 32, 64, 128, 256)
    return tl.constexpr(encode_size(size)) if is_fixed else encode_size(size)


def cache_of(keys: Tensor, block_table: Tensor | None = None) -> Cache:
    """The keys are copied only if their last dimension is not contiguous."""
    keys = keys if keys.stride(-1) == 1 or keys.shape[-1] == 1 else keys.contiguous()
    uneven = keys.ndim == 3 and keys.stride(0) != keys.shape[1] * keys.stride(1)
    block_stride, page = (keys.stride(0), keys.shape[1]) if uneven else (0, 0)
    constants = map(tl.constexpr, (keys.stride(-2), uneven, keys.shape[-1]))
    return Cache(keys, block_stride, encode_page(page, block_table), *constants)


def lists_of(x: Tensor | None) -> Lists:
    return Lists(None, 0, 0, 0) if x is None else Lists(x, x.stride(0), x.stride(1), x.shape[1])


def selection_of(
    keys: Tensor,
    indices: Tensor | None = None,
    starts: Tensor | None = None,
    ends: Tensor | None = None,
    block_table: Tensor | None = None,
) -> KeySelection:
    blocks, page = (0, 0) if block_table is None else keys.shape[:2]
    length = encode_size(count_positions(keys, block_table))
    table, paged = lists_of(block_table)._replace(size=0), tl.constexpr(block_table is not None)
    page_size = encode_page(page, block_table)
    return KeySelection(lists_of(indices), dense(starts), dense(ends), length, table, blocks, page_size, paged)


@triton.jit
def load_list(x: Lists, query: tl.tensor, items: tl.tensor, mask: tl.tensor) -> tl.tensor:
    pointers = x.data + query.to(tl.int64) * x.query_stride + items.to(tl.int64) * x.item_stride
    return tl.load(pointers, mask=mask, other=-1)


@triton.jit
def below(values: tl.tensor, limit: tl.tensor) -> tl.tensor:
    """The values as int32, with −1 for those outside [0, limit)."""
    unsigned: tl.constexpr = tl.uint32 if values.dtype == tl.int32 else tl.uint64
    return tl.where(values.to(unsigned) < tl.cast(limit, unsigned), values, -1).to(tl.int32)


@triton.jit
def load_bound(bounds: tl.tensor, queries: tl.tensor, length: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(tl.load(bounds + queries), 0), length).to(tl.int32)


@triton.jit
def load_range(selection: KeySelection, queries: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The queries' dense ranges, clamped so that 0 <= start <= end <= N."""
    length = decode_size(selection.length)
    start = load_bound(selection.starts, queries, length)
    return start, tl.maximum(load_bound(selection.ends, queries, length), start)


@triton.jit
def load_indices(selection: KeySelection, query: tl.tensor, topk_positions: tl.tensor) -> tl.tensor:
    """indices[query, topk_positions], with −1 for padding and for any index outside [0, N)."""
    indices = load_list(selection.indices, query, topk_positions, topk_positions < selection.indices.size)
    return below(indices, decode_size(selection.length))


@triton.jit
def find_topk_length(selection: KeySelection, query: tl.tensor) -> tl.tensor:
    """The length of a query's top-k list without its trailing padding.

    The loops stop there. Early in a document, most of a list is padding.
    """
    ends = tl.zeros((2048,), tl.int32)
    for first in range(0, selection.indices.size, 2048):
        topk_positions = first + tl.arange(0, 2048)
        ends = tl.where(load_indices(selection, query, topk_positions) >= 0, topk_positions + 1, ends)
    return tl.max(ends)


@triton.jit
def rows_at(selection: KeySelection, query: tl.tensor, positions: tl.tensor) -> tl.tensor:
    """Translate positions to rows through the block table, if there is one."""
    if selection.PAGED:
        page = decode_size(selection.page)
        blocks = below(load_list(selection.block_table, query, positions // page, positions >= 0), selection.blocks)
        positions = tl.where(blocks >= 0, blocks * page + positions % page, -1)
    return positions


@triton.jit
def row_pointers(cache: Cache, rows: tl.tensor) -> tl.tensor:
    if cache.UNEVEN:
        page = decode_size(cache.page)
        offsets = (rows // page).to(tl.int64) * cache.block_stride + (rows % page).to(tl.int64) * cache.row_stride
    else:
        offsets = rows.to(tl.int64) * cache.row_stride
    return cache.data + offsets


@triton.jit
def load_rows(
    cache: Cache, rows: tl.tensor, FIRST: tl.constexpr, COLUMNS: tl.constexpr, ALL_FOUND: tl.constexpr = False
) -> tl.tensor:
    """[rows, COLUMNS], with zeros for the missing rows and past the cache's width."""
    columns = FIRST + tl.arange(0, COLUMNS)[None, :]
    mask = ((rows >= 0) | ALL_FOUND)[:, None] & (columns < cache.WIDTH)
    return tl.load(row_pointers(cache, rows)[:, None] + columns, mask=mask, other=0.0)
