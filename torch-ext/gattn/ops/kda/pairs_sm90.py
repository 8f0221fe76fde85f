"""A triangle of KDA's pairs in registers, in the blocks in which `levels_sm90.py` makes it."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..common.fragments_sm90 import ACC, WARP_ACC, block_indices, indices, narrow, relabel
from ..common.solve import SUB_CHUNK, SUB_CHUNKS
from .level_tokens_sm90 import HALF, half_layout, level_layout, number_of, stacked, token_at

# Each warp's 8 × 8 block, as [4 warps, 32 lanes, 2 registers]. A gather over the lanes is a shuffle for each register.
BY_LANE = gl.constexpr(gl.BlockedLayout([1, 1, 2], [1, 32, 1], [4, 1, 1], [2, 1, 0]))
# A vector of 64, as the columns of each warp's 16 × 16 block.
BLOCK_COLUMNS = gl.constexpr(gl.DistributedLinearLayout([[1], [8]], [[2], [4], [0], [0], [0]], [[16], [32]], [], [64]))


class Pairs(NamedTuple):
    """The lower triangle of the decayed K Kᵀ or Q Kᵀ: a row for each later token, and a column for each earlier one."""

    near: gl.tensor  # [4, 16, 16]: the diagonal blocks, which are zero above the diagonal
    level4: gl.tensor  # [32, 16]: the blocks [1, 0] and [3, 2], one above the other
    level5: gl.tensor  # [32, 32]: the lower left quarter


@gluon.jit
def eight_tokens(levels: gl.tuple, BLOCK: gl.constexpr) -> gl.tensor:
    """[32, 8]: the pairs among each sub-chunk's first (BLOCK 0) or second eight tokens, from levels 0 to 2."""
    ONE_REGISTER: gl.constexpr = gl.SliceLayout(2, BY_LANE)
    lane = indices(SUB_CHUNKS, 32, ONE_REGISTER)[1][:, :, None] + gl.zeros((SUB_CHUNKS, 1, 1), gl.int32, BY_LANE)
    i, j = lane // 4, lane % 4 * 2
    for level in gl.static_range(3):
        pairs = relabel(levels[level].reshape(SUB_CHUNKS, 32, 2), BY_LANE)
        source = (number_of(i, level) + 4 * BLOCK) * 4 + (number_of(j, level) + 4 * BLOCK) // 2
        if level == 0:  # its pairs lie on the diagonal, so a lane has at most one
            first, second = gl.split(pairs)
            first, second = relabel(first, ONE_REGISTER)[:, :, None], relabel(second, ONE_REGISTER)[:, :, None]
            block = gl.gather(gl.where(i % 2 == 0, first, second), source, 1)
        else:
            moved = gl.gather(pairs, source + gl.zeros((1, 1, 2), gl.int32, BY_LANE), 1)
            block = gl.where((i ^ j) >> level == 0, block, moved)
    return relabel(block.reshape(HALF, 8), half_layout(8))


@gluon.jit
def diagonal_blocks(levels: gl.tuple) -> gl.tensor:
    """`Pairs.near` with a zero diagonal. Each near level is [32, 8]: the late tokens by their warp's early ones."""
    first, second = eight_tokens(levels, 0), eight_tokens(levels, 1)
    blocks = gl.join(stacked(first, levels[3]), stacked(second, second))
    i, j = block_indices()
    return gl.where(j < i, relabel(blocks.permute(0, 1, 3, 2).reshape(SUB_CHUNKS, SUB_CHUNK, SUB_CHUNK), WARP_ACC), 0.0)


@gluon.jit
def scaled_far(
    pairs: gl.tensor, rows: gl.shared_memory_descriptor, columns: gl.shared_memory_descriptor, LEVEL: gl.constexpr
) -> gl.tensor:
    LAYOUT: gl.constexpr = half_layout(1 << LEVEL)
    factors = rows.load(gl.SliceLayout(1, level_layout(LEVEL, 8))).reshape(HALF >> LEVEL, 2, 1 << LEVEL)
    late = relabel(gl.split(factors.permute(0, 2, 1))[1].reshape(HALF), gl.SliceLayout(1, LAYOUT))
    early = columns.slice(0, 1 << LEVEL).load(gl.SliceLayout(0, LAYOUT))[None, :]
    if LEVEL == 4:
        second = columns.slice(HALF, SUB_CHUNK).load(gl.SliceLayout(0, LAYOUT))[None, :]
        early = gl.where(indices(HALF, SUB_CHUNK, LAYOUT)[0] < SUB_CHUNK, early, second)
    return pairs * late[:, None] * early


@gluon.jit
def scaled(pairs: Pairs, rows: gl.shared_memory_descriptor, columns: gl.shared_memory_descriptor) -> Pairs:
    """With a factor for each pair's later token, and one for its earlier token."""
    late = relabel(rows.load(gl.SliceLayout(1, ACC)).reshape(SUB_CHUNKS, SUB_CHUNK), gl.SliceLayout(2, WARP_ACC))
    early = relabel(columns.load(BLOCK_COLUMNS).reshape(SUB_CHUNKS, SUB_CHUNK), gl.SliceLayout(1, WARP_ACC))
    near = pairs.near * late[:, :, None] * early[:, None, :]
    return Pairs(near, scaled_far(pairs.level4, rows, columns, 4), scaled_far(pairs.level5, rows, columns, 5))


@gluon.jit
def store_lower(first: gl.tensor, STRIDE: gl.constexpr, rows: gl.tensor, pairs: Pairs) -> None:
    """In bf16. Each row is stored up to the end of its diagonal block of 8 columns."""
    i, j = block_indices()
    start = gl.arange(0, SUB_CHUNKS, gl.SliceLayout(1, gl.SliceLayout(2, WARP_ACC)))[:, None][:, :, None] * SUB_CHUNK
    is_stored = (start + i < rows) & (j // 8 <= i // 8)
    gl.store(first + (start * (STRIDE + 1) + i * STRIDE + j), narrow(pairs.near), is_stored)
    for level in gl.static_range(4, 6):
        number, column = indices(HALF, 1 << level, half_layout(1 << level))
        late, early = token_at(number, 1, level), (number >> level << (level + 1)) + column
        gl.store(first + (late * STRIDE + early), narrow(pairs.level4 if level == 4 else pairs.level5), late < rows)
