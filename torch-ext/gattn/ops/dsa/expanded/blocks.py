"""The dense kernels' operands: tiles of tokens, each a tuple of column blocks.

A query is [nope | rope], and a row of kv is [nope | value]. All heads share a key's rope.
"""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ...utils.tiles import Strided, to_operand, token_pointers, with_constant_stride

BLOCK = tl.constexpr(128)  # columns, at most


@dataclass(frozen=True)
class Sizes:
    """Not a NamedTuple, whose constants Triton would turn into tensors."""

    H: int
    NOPE: int
    ROPE: int
    V: int


def sizes_of(q: Tensor, kv: Tensor, k_rope: Tensor | None) -> Sizes:
    rope = 0 if k_rope is None else k_rope.shape[2]
    nope = q.shape[3] - rope
    return Sizes(q.shape[2], nope, rope, kv.shape[3] - nope)


def operands_of(q: Tensor, kv: Tensor, k_rope: Tensor | None) -> tuple[Strided, Strided, Strided | None]:
    shared = None if k_rope is None else with_constant_stride(k_rope[:, :, None])._replace(head_stride=0)
    return with_constant_stride(q), with_constant_stride(kv), shared


class Tokens(NamedTuple):
    """A tile of one head's queries or keys."""

    row: tl.tensor  # of the batch
    head: tl.tensor
    first: tl.tensor
    offsets: tl.tensor  # 0, 1, ...
    length: tl.tensor  # of the row. Tokens past it are loaded as zeros


@triton.jit
def own_tokens(length: tl.tensor, offsets: tl.tensor, H: tl.constexpr, LAST_FIRST: tl.constexpr) -> Tokens:
    """A program's tile. A head's tiles run together, so that they share the L2 cache, and its longest come first."""
    COUNT: tl.constexpr = offsets.shape[0]
    tiles = (length + COUNT - 1) // COUNT
    tile, pair = tl.program_id(0) % tiles, tl.program_id(0) // tiles
    return Tokens(pair // H, pair % H, (tiles - 1 - tile if LAST_FIRST else tile) * COUNT, offsets, length)


@triton.jit
def block_columns(LEFT: tl.constexpr) -> tl.tensor:
    """For a block of which LEFT columns, or more than 128, exist."""
    return tl.arange(0, 16 if LEFT <= 16 else 32 if LEFT <= 32 else 64 if LEFT <= 64 else BLOCK)[None, :]


@triton.jit
def block_places(x: Strided, tokens: Tokens, columns: tl.tensor, END: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    offsets = tokens.offsets[:, None].to(tl.int64) * x.token_stride + columns
    mask = (tokens.offsets[:, None] < tokens.length - tokens.first) & (columns < END)
    return token_pointers(x, tokens.row, tokens.first, tokens.head) + offsets, mask


@triton.jit
def load_blocks(x: Strided, tokens: Tokens, FIRST: tl.constexpr, WIDTH: tl.constexpr) -> tl.tuple:
    blocks = ()
    for first in tl.static_range(FIRST, FIRST + WIDTH, BLOCK):
        pointers, mask = block_places(x, tokens, first + block_columns(FIRST + WIDTH - first), FIRST + WIDTH)
        blocks += (to_operand(tl.load(pointers, mask, 0.0), x.data.dtype.element_ty),)
    return blocks


@triton.jit
def store_blocks(
    x: Strided,
    tokens: Tokens,
    FIRST: tl.constexpr,
    WIDTH: tl.constexpr,
    blocks: tl.tuple,
    SKIPPED: tl.constexpr,
    factor: tl.tensor,
) -> None:
    """Store those of the blocks that follow the first SKIPPED, times a factor."""
    for first in tl.static_range(0, WIDTH, BLOCK):
        pointers, mask = block_places(x, tokens, FIRST + first + block_columns(WIDTH - first), FIRST + WIDTH)
        tl.store(pointers, blocks[SKIPPED + first // BLOCK] * factor, mask)


@triton.jit
def load_queries(q: Strided, tokens: Tokens, SIZES: tl.constexpr) -> tl.tuple:
    return load_blocks(q, tokens, 0, SIZES.NOPE) + load_blocks(q, tokens, SIZES.NOPE, SIZES.ROPE)


@triton.jit
def load_keys(kv: Strided, k_rope: Strided, tokens: Tokens, SIZES: tl.constexpr) -> tl.tuple:
    return load_blocks(kv, tokens, 0, SIZES.NOPE) + load_blocks(k_rope, tokens, 0, SIZES.ROPE)


@triton.jit
def zero_blocks(ROWS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tuple:
    blocks = ()
    for first in tl.static_range(0, WIDTH, BLOCK):
        blocks += (tl.zeros((ROWS, block_columns(WIDTH - first).shape[1]), tl.float32),)
    return blocks


@triton.jit
def pair_dots(own: tl.tuple, others: tl.tuple) -> tl.tensor:
    """own @ othersᵀ."""
    total = tl.dot(own[0], others[0].T)
    for block in tl.static_range(1, len(own)):
        total = tl.dot(own[block], others[block].T, total)
    return total


@triton.jit
def add_weighted(totals: tl.tuple, weights: tl.tensor, others: tl.tuple) -> tl.tuple:
    """totals + weights @ others."""
    sums, weights = (), to_operand(weights, others[0].dtype)
    for block in tl.static_range(len(totals)):
        sums += (tl.dot(weights, others[block], totals[block]),)
    return sums


@triton.jit
def statistics_of(x: tl.tensor, tokens: Tokens, stride: tl.tensor, H: tl.constexpr) -> tl.tensor:
    """The tokens' places in x [B, H, stride]: a number for each head and query, padded as in `Visible`."""
    return x + (tokens.row.to(tl.int64) * H + tokens.head) * stride + tokens.first + tokens.offsets
