"""Which keys each query sees, as the dense kernels read it: a range of keys and, for top-k indices, a bit mask.

A *word* holds the mask of 32 neighbouring keys for one query or, transposed, of 32 queries for one key.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ...utils.launch import launch
from ...utils.tiles import Buffer
from ..common.arguments import Expanded
from ..common.cache import below
from .blocks import Tokens

WORD = tl.constexpr(32)
LARGEST_TILE = tl.constexpr(128)  # of queries or keys. The tensors here are padded to it, so their loads need no mask


class Visible(NamedTuple):
    """S and N are padded. The queries in the padding see no key."""

    starts: Buffer  # [B, S]: a query sees no key outside its range
    ends: Buffer
    words: Buffer  # [B, N / 32, S], or None if a query sees its whole range
    transposed_words: Buffer  # [B, S / 32, N], for the backward
    queries: int  # S
    keys: int  # N


def padded(size: int) -> int:
    return -(-size // LARGEST_TILE.value) * LARGEST_TILE.value


def find_visible(x: Expanded, with_transpose: bool) -> Visible:
    (rows, length), keys = x.q.shape[:2], x.kv.shape[1]
    S, N = padded(length), padded(keys)
    starts, ends = x.q.new_zeros(2, rows, S, dtype=torch.int32)
    if x.indices is None:
        assert x.starts is not None and x.ends is not None
        starts[:, :length], ends[:, :length] = x.starts.clamp(0, keys), x.ends.clamp(0, keys)
        return Visible(starts, ends, None, None, S, N)
    words = starts.new_zeros(rows, N // WORD.value, S)
    visible = Visible(starts, ends, words, words.new_zeros(rows, S // WORD.value, N) if with_transpose else None, S, N)
    launch(mark_visible_kernel, rows * length)(
        visible, x.indices, *x.indices.stride(), x.indices.shape[2], length, keys
    )
    return visible


@triton.jit(do_not_specialize=["row_stride", "length", "keys"])
def mark_visible_kernel(
    visible: Visible,
    indices: tl.tensor,
    row_stride: tl.tensor,
    query_stride: tl.tensor,
    item_stride: tl.tensor,
    topk: tl.tensor,
    length: tl.tensor,
    keys: tl.tensor,
) -> None:
    """A program takes one query."""
    row, query = (tl.program_id(0) // length).to(tl.int64), tl.program_id(0) % length
    indices += row * row_stride + query.to(tl.int64) * query_stride
    size = row * (visible.keys // WORD) * visible.queries
    starts, ends = tl.zeros((512,), tl.int32) + keys, tl.zeros((512,), tl.int32)
    for first in range(0, topk, 512):
        positions = first + tl.arange(0, 512)
        key = below(tl.load(indices + positions.to(tl.int64) * item_stride, positions < topk, -1), keys)
        starts, ends = tl.where(key >= 0, tl.minimum(starts, key), starts), tl.maximum(ends, key + 1)
        places = size + (key // WORD).to(tl.int64) * visible.queries + query
        tl.atomic_or(visible.words + places, 1 << (key & (WORD - 1)), key >= 0, sem="relaxed")
        if visible.transposed_words is not None:
            places = size + (query // WORD).to(tl.int64) * visible.keys + key
            tl.atomic_or(visible.transposed_words + places, 1 << (query % WORD), key >= 0, sem="relaxed")
    tl.store(visible.starts + row * visible.queries + query, tl.min(starts))
    tl.store(visible.ends + row * visible.queries + query, tl.max(ends))


@triton.jit
def load_ranges(visible: Visible, row: tl.tensor, queries: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    first = row.to(tl.int64) * visible.queries
    return tl.load(visible.starts + first + queries), tl.load(visible.ends + first + queries)


@triton.jit
def key_bounds(starts: tl.tensor, ends: tl.tensor, STEP: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The tiles of keys that any of some queries sees: the first one's first key, and the end of the keys."""
    end = tl.max(tl.where(starts < ends, ends, 0), 0)
    return tl.min(tl.where(starts < ends, starts, end), 0) // STEP * STEP, end


@triton.jit
def query_bounds(visible: Visible, keys: Tokens, offsets: tl.tensor, STEP: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Likewise, for the queries whose ranges meet a tile of keys. It reads as many at a time as there are offsets."""
    firsts, lasts = offsets * 0 + visible.queries, offsets * 0
    for first in range(0, visible.queries, offsets.shape[0]):
        queries = tl.minimum(first + offsets, visible.queries - 1)
        starts, ends = load_ranges(visible, keys.row, queries)
        meets = tl.maximum(starts, keys.first) < tl.minimum(ends, keys.first + keys.offsets.shape[0])
        firsts, lasts = tl.where(meets, tl.minimum(firsts, queries), firsts), tl.where(meets, queries + 1, lasts)
    return tl.min(firsts, 0) // STEP * STEP, tl.max(lasts, 0)


@triton.jit
def word_pointers(
    words: tl.tensor, row: tl.tensor, own: tl.tensor, own_size: tl.tensor, first: tl.tensor, size: tl.tensor
) -> tl.tensor:
    """For each of a program's `own` queries or keys, the word of the other kind that starts at the `first`."""
    return words + (row.to(tl.int64) * size + first) // WORD * own_size + own


@triton.jit
def load_words(words: tl.tensor, own: Tokens, own_size: tl.tensor, others: Tokens, size: tl.tensor) -> tl.tuple:
    loaded = ()
    for first in tl.static_range(0, others.offsets.shape[0], WORD):
        pointers = word_pointers(words, own.row, own.first + own.offsets, own_size, others.first + first, size)
        loaded += (tl.load(pointers),)
    return loaded


@triton.jit
def unpack(words: tl.tuple, offsets: tl.tensor) -> tl.tensor:
    """The bits [rows, 32 · words], each in its place in its word.

    In an accumulator, the thread decides bits 1 and 2 of a column, and the register decides the rest. So the selects
    cost nothing, and after one shift of a word, each column's bit is a constant.
    """
    columns, word = offsets[None, :], words[0][:, None]
    for number in tl.static_range(1, len(words)):
        word = tl.where(columns // WORD == number, words[number][:, None], word)
    return (word >> (columns & 6)) & (1 << (columns & 25))


@triton.jit
def in_ranges(keys: tl.tensor, starts: tl.tensor, ends: tl.tensor) -> tl.tensor:
    return (keys >= starts) & (keys < ends)


@triton.jit
def keys_in_ranges(first_key: tl.tensor, offsets: tl.tensor, starts: tl.tensor, ends: tl.tensor) -> tl.tensor:
    """[queries, keys]. As in `unpack`, each register is compared as a constant."""
    first = first_key + (offsets & 6)[None, :]
    return in_ranges((offsets & ~6)[None, :], starts[:, None] - first, ends[:, None] - first)


@triton.jit
def sees(visible: Visible, queries: Tokens, starts: tl.tensor, ends: tl.tensor, keys: Tokens) -> tl.tensor:
    """[queries, keys]."""
    if visible.words is None:
        mask = keys_in_ranges(keys.first, keys.offsets, starts, ends)
    else:
        mask = unpack(load_words(visible.words, queries, visible.queries, keys, visible.keys), keys.offsets) != 0
    return mask


@triton.jit
def is_seen(visible: Visible, keys: Tokens, queries: Tokens) -> tl.tensor:
    """[keys, queries]."""
    if visible.words is None:
        starts, ends = load_ranges(visible, keys.row, queries.first + queries.offsets)
        mask = in_ranges((keys.first + keys.offsets)[:, None], starts[None, :], ends[None, :])
    else:
        words = load_words(visible.transposed_words, keys, visible.keys, queries, visible.queries)
        mask = unpack(words, queries.offsets) != 0
    return mask
