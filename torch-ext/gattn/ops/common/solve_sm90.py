"""The UT transform's triangular solve (`solve.py`) for Hopper, in Gluon: T = (I − N)⁻¹ for N = −M [64, 64].

Each warp inverts one diagonal block of 16 × 16 in its registers, level by level. Then, with all four inverses D, it
finds its 16 rows of T from right to left:

    T[:, j] = (Σ_{m > j} T[:, m] N[m, j]) D[j]

No entry on or above N's diagonal is used. All matmuls are mma.sync: in fp16 where T stays small, and else in bf16,
which has more range. Either way, each block of T is rounded to bf16 before the next one is made from it, so
that the next one makes up for its error. With a repeated key, the errors of a T that is only rounded at the end add up.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mma_v2

from ..utils.sharing_sm90 import unhoisted
from .fragments_sm90 import (
    ACC,
    as_right,
    block_indices,
    indices,
    kept_where,
    narrow,
    own_blocks,
    relabel,
    transposed,
    warp_matmul,
    widen,
    with_type,
)
from .solve import NEAR_LEVELS, SUB_CHUNK, SUB_CHUNKS, separated_at
from .workspace import TILE

# [64, 16] tiles: an mma.sync's accumulator and left operand. Every warp has the whole right one, [16, 16].
NARROW_ACC = gl.constexpr(gl.NVMMADistributedLayout([2, 0], [4, 1], [16, 8]))
NARROW_LEFT = gl.constexpr(gl.DotOperandLayout(0, NARROW_ACC.value, 2))
NARROW_RIGHT = gl.constexpr(gl.DotOperandLayout(1, NARROW_ACC.value, 2))
NARROW_SHARED = gl.constexpr(gl.SwizzledSharedLayout(8, 4, 2, [1, 0]))


@gluon.constexpr_function
def solve_type(reads_by_unit_keys: bool) -> gl.dtype:
    """T stays small if the state is read through the keys, they are unit vectors, and beta is at most 2."""
    return gl.float16 if reads_by_unit_keys else gl.bfloat16


@gluon.jit
def invert_blocks(system: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    """D [64, 16], from N's diagonal blocks. X is block diagonal, so X N_level is X N with a mask."""
    i, j = block_indices()
    # The same indices. The masks are built anew in each chunk, and those of whole 8 × 8 blocks stay constants.
    i, j = (unhoisted(i & 7) & 7) | (i & 8), (unhoisted(j & 6) & 6) | (j & 9)
    blocks = gl.where(separated_at(j, i, 0), system, gl.where(i == j, 1.0, 0.0))
    system = as_right(narrow(gl.where(j < i, system, 0.0), DTYPE))
    for level in gl.static_range(1, NEAR_LEVELS):
        known = narrow(blocks, DTYPE)
        coupled = kept_where(separated_at(j, i, level), narrow(warp_matmul(known, system), DTYPE))
        blocks = warp_matmul(coupled, as_right(known), blocks)
    return relabel(blocks.reshape(TILE, SUB_CHUNK), NARROW_ACC)


@gluon.jit
def add_matmul(total: gl.tensor, left: gl.tensor, block: gl.shared_memory_descriptor) -> gl.tensor:
    return mma_v2(relabel(left, NARROW_LEFT), block.load(NARROW_RIGHT), total)


@gluon.jit
def block_of(tile: gl.shared_memory_descriptor, ROW: gl.constexpr, COLUMN: gl.constexpr) -> gl.shared_memory_descriptor:
    return tile.slice(ROW * SUB_CHUNK, SUB_CHUNK).slice(COLUMN * SUB_CHUNK, SUB_CHUNK, dim=1)


@gluon.jit
def as_operand(rounded: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    """A bf16 block of T."""
    return rounded if gl.bfloat16 == DTYPE else narrow(widen(rounded), DTYPE)


@gluon.jit
def solve_blocks(near: gl.tensor, level4: gl.tuple, system: gl.shared_memory_descriptor) -> None:
    """Write Tᵀ in bf16 over the tile `system`, whose lower left quarter is N's. Triton adds the thread barriers.

    `near` has N's diagonal blocks, and `level4` its blocks [1, 0] and [3, 2] in shared memory.
    """
    DTYPE: gl.constexpr = system.dtype
    own = invert_blocks(near, DTYPE)
    inverses = gl.allocate_shared_memory(DTYPE, own.shape, NARROW_SHARED, as_operand(narrow(own), DTYPE))

    warp = indices(TILE, SUB_CHUNK, NARROW_ACC)[0] // SUB_CHUNK
    columns: gl.tuple = (narrow(gl.where(warp == SUB_CHUNKS - 1, own, 0.0)),)
    for j in gl.static_range(SUB_CHUNKS - 2, -1, -1):
        coupled = gl.zeros_like(own)
        for m in gl.static_range(SUB_CHUNKS - 1, j, -1):
            block = level4[j // 2] if m // 2 == j // 2 else block_of(system, m, j)
            coupled = add_matmul(coupled, as_operand(columns[m - j - 1], DTYPE), block)
        inverse = inverses.slice(j * SUB_CHUNK, SUB_CHUNK)
        columns = (narrow(add_matmul(gl.where(warp == j, own, 0.0), narrow(coupled, DTYPE), inverse)),) + columns
    joined = gl.join(gl.join(columns[0], columns[1]), gl.join(columns[2], columns[3]))
    tile = transposed(with_type(system, gl.bfloat16))
    tile.store(relabel(joined.permute(0, 3, 2, 1).reshape(TILE, TILE), ACC))


@gluon.jit
def solve(system: gl.tensor, tile: gl.shared_memory_descriptor, DTYPE: gl.constexpr) -> None:
    """`solve_blocks` for N in an accumulator."""
    tile = with_type(tile, DTYPE)
    tile.store(narrow(system, DTYPE))
    solve_blocks(own_blocks(system), (block_of(tile, 1, 0), block_of(tile, 3, 2)), tile)
