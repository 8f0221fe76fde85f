"""The UT transform's triangular solve (`solve.py`) for Hopper, in Gluon: T = (I − N)⁻¹ for N = −M [64, 64].

Each warp inverts one diagonal block of 16 × 16 in its registers, level by level. Then, with all four inverses D, it
finds its 16 rows of T from right to left:

    T[:, j] = (Σ_{m > j} T[:, m] N[m, j]) D[j]

All matmuls are mma.sync in bf16, which has the range for keys of any length. fp16 would be no more accurate once T is
rounded to bf16: with a repeated key, the inverse of a rounded N does better than a rounded inverse, whose errors add
up. No entry on or above N's diagonal is used.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mma_v2, warpgroup_mma

from ..utils.sharing_sm90 import unhoisted
from .fragments_sm90 import (
    ACC,
    LEFT,
    as_right,
    block_indices,
    high_and_low,
    in_shared,
    indices,
    kept_where,
    matmul,
    narrow,
    pick_blocks,
    relabel,
    transposed,
    warp_matmul,
)
from .solve import NEAR_LEVELS, SUB_CHUNK, SUB_CHUNKS, separated_at
from .workspace import TILE

# [64, 16] tiles: an mma.sync's accumulator and left operand. Every warp has the whole right one, [16, 16].
NARROW_ACC = gl.constexpr(gl.NVMMADistributedLayout([2, 0], [4, 1], [16, 8]))
NARROW_LEFT = gl.constexpr(gl.DotOperandLayout(0, NARROW_ACC.value, 2))
NARROW_RIGHT = gl.constexpr(gl.DotOperandLayout(1, NARROW_ACC.value, 2))
NARROW_SHARED = gl.constexpr(gl.SwizzledSharedLayout(8, 4, 2, [1, 0]))


@gluon.jit
def invert_blocks(system: gl.tensor) -> gl.tensor:
    """D [64, 16], from N's diagonal blocks. X is block diagonal, so X N_level is X N with a mask."""
    i, j = block_indices()
    i, j = unhoisted(i % 8) + i // 8 * 8, unhoisted(j & 6) + (j & 9)
    blocks = gl.where(separated_at(j, i, 0), system, gl.where(i == j, 1.0, 0.0))
    system = as_right(narrow(gl.where(j < i, system, 0.0)))
    for level in gl.static_range(1, NEAR_LEVELS):
        known = narrow(blocks)
        coupled = kept_where(separated_at(j, i, level), narrow(warp_matmul(known, system)))
        blocks = warp_matmul(coupled, as_right(known), blocks)
    return relabel(blocks.reshape(TILE, SUB_CHUNK), NARROW_ACC)


@gluon.jit
def add_matmul(total: gl.tensor, left: gl.tensor, block: gl.shared_memory_descriptor) -> gl.tensor:
    return mma_v2(relabel(left, NARROW_LEFT), block.load(NARROW_RIGHT), total)


@gluon.jit
def solve(system: gl.tensor, tile: gl.shared_memory_descriptor) -> None:
    """Write Tᵀ to a bf16 tile, which holds N until then. Triton adds the thread barriers."""
    tile.store(narrow(system))
    own = invert_blocks(pick_blocks(system, 0))
    inverses = gl.allocate_shared_memory(gl.bfloat16, own.shape, NARROW_SHARED, narrow(own))

    warp = indices(TILE, SUB_CHUNK, NARROW_ACC)[0] // SUB_CHUNK
    columns: gl.tuple = (narrow(gl.where(warp == SUB_CHUNKS - 1, own, 0.0)),)
    for j in gl.static_range(SUB_CHUNKS - 2, -1, -1):
        coupled = gl.zeros_like(own)
        for m in gl.static_range(SUB_CHUNKS - 1, j, -1):
            block = tile.slice(m * SUB_CHUNK, SUB_CHUNK).slice(j * SUB_CHUNK, SUB_CHUNK, dim=1)
            coupled = add_matmul(coupled, columns[m - j - 1], block)
        column = add_matmul(gl.where(warp == j, own, 0.0), narrow(coupled), inverses.slice(j * SUB_CHUNK, SUB_CHUNK))
        columns = (narrow(column),) + columns
    joined = gl.join(gl.join(columns[0], columns[1]), gl.join(columns[2], columns[3]))
    transposed(tile).store(relabel(joined.permute(0, 3, 2, 1).reshape(TILE, TILE), ACC))


@gluon.jit
def solve_remainder(system: gl.tensor, rounded: gl.shared_memory_descriptor) -> gl.tensor:
    """T − rounded, by one step of Newton's method: rounded (I − (I − N) rounded). `rounded` was just stored."""
    i, j = indices(TILE, TILE, ACC)
    high, low = high_and_low(gl.where(j < i, system, 0.0))
    fence_async_shared()  # orders the store of `rounded` before the wgmmas that read it
    residual = warpgroup_mma(relabel(low, LEFT), rounded, matmul(high, rounded))
    residual = in_shared((residual - gl.where(j < i, rounded.load(ACC), 0.0)).to(gl.bfloat16))
    fence_async_shared()  # and that of `residual`
    return warpgroup_mma(rounded, residual, system, use_acc=False)
