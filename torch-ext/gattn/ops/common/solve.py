"""The UT transform's triangular solve: (I − U)⁻¹ for a strictly upper triangular U [64, 64], by block substitution.

With U = −Mᵀ the result is Tᵀ (see `workspace.py`). These are device functions, for one chunk and head.

Halving a chunk again and again separates each pair of tokens at exactly one *level*: the highest bit in which their
indices differ. Let U_level be U's entries for the pairs of one level. If X inverts the diagonal blocks of 2^level
tokens, then X + X U_level X inverts those of twice that size. Unlike a Neumann series this stays accurate when keys
repeat.
"""

import triton
import triton.language as tl

from ..utils.tiles import ones_where, to_operand
from .workspace import TILE

# Levels 0 to 3 are *near*: they stay inside a sub-chunk of 16 tokens, and run on tiles of that size.
NEAR_LEVELS = tl.constexpr(4)
SUB_CHUNK = tl.constexpr(16)
SUB_CHUNKS = tl.constexpr(TILE.value // SUB_CHUNK.value)


@triton.jit
def separated_at(early: tl.tensor, late: tl.tensor, level: tl.tensor) -> tl.tensor:
    """Whether two tokens lie in the first and the second half of one block of 2 · 2^level tokens."""
    return ((early >> level) & 1 == 0) & ((early >> level) | 1 == late >> level)


@triton.jit
def merge_blocks(
    ut_transform: tl.tensor, upper: tl.tensor, i: tl.tensor, j: tl.tensor, FIRST: tl.constexpr, STOP: tl.constexpr
) -> tl.tensor:
    """Grow the inverted blocks from 2^FIRST to 2^STOP tokens. Of upper[i, j], only the entries of U are read."""
    for level in tl.static_range(FIRST, STOP):
        coupling = to_operand(tl.where(separated_at(i, j, level), upper, 0.0), ut_transform.dtype)
        if level == 0:
            ut_transform += coupling
        else:
            coupled = to_operand(tl.dot(ut_transform, coupling), ut_transform.dtype)
            ut_transform += to_operand(tl.dot(coupled, ut_transform), ut_transform.dtype)
    return ut_transform


@triton.jit
def repeat_blocks(blocks: tl.tensor) -> tl.tensor:
    """[4, 16, 16] to [64, 64], each block repeated along its rows, so that it also lies on the diagonal."""
    return tl.broadcast_to(blocks.reshape(TILE, 1, SUB_CHUNK), (TILE, SUB_CHUNKS, SUB_CHUNK)).reshape(TILE, TILE)


@triton.jit
def level_span(token: tl.tensor, gate: tl.tensor, level: tl.tensor) -> tl.tensor:
    """Whether a gate lies between a token and the middle of its block of 2 · 2^level tokens."""
    after_middle = (token >> level) & 1 == 1
    return (token >> level == gate >> level) & ((gate <= token) == after_middle)


@triton.jit
def diagonal_blocks(x: tl.tensor) -> tl.tensor:
    """[64, 64] to [4, 16, 16]."""
    i, j = tl.arange(0, TILE)[:, None], tl.arange(0, TILE)[None, :]
    own = tl.where(i >> NEAR_LEVELS == j >> NEAR_LEVELS, x, 0.0)
    return tl.sum(own.reshape(TILE, SUB_CHUNKS, SUB_CHUNK), 1).reshape(SUB_CHUNKS, SUB_CHUNK, SUB_CHUNK)


@triton.jit
def solve(near_upper: tl.tensor, upper: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """(I − U)⁻¹, from U's diagonal blocks [4, 16, 16] and the rest of it [64, 64]."""
    near_i, near_j = tl.arange(0, SUB_CHUNK)[None, :, None], tl.arange(0, SUB_CHUNK)[None, None, :]
    identity = tl.broadcast_to(ones_where(near_i == near_j, dtype), near_upper.shape)
    blocks = merge_blocks(identity, near_upper, near_i, near_j, 0, NEAR_LEVELS)
    i, j = tl.arange(0, TILE)[:, None], tl.arange(0, TILE)[None, :]
    ut_transform = tl.where(i >> NEAR_LEVELS == j >> NEAR_LEVELS, repeat_blocks(blocks), 0.0).to(dtype)
    return merge_blocks(ut_transform, upper, i, j, NEAR_LEVELS, 6)
