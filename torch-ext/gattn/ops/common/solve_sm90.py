"""The UT transform's triangular solve (`solve.py`) for Hopper, in Gluon and fp16, for one chunk and head.

Levels 0 to 3 use mma.sync, with a sub-chunk for each warp. Levels 4 and 5 use wgmma on the whole [64, 64] tile.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma

from .fragments_sm90 import (
    ACC,
    LEFT,
    as_right,
    block_indices,
    in_shared,
    indices,
    kept_where,
    matmul,
    relabel,
    repeat_blocks,
    warp_matmul,
)
from .solve import NEAR_LEVELS, separated_at
from .workspace import TILE


@gluon.jit
def upper_in_shared(x: gl.tensor) -> gl.shared_memory_descriptor:
    """`solve`'s argument `upper`: the blocks of U above its diagonal blocks, in shared memory."""
    i, j = indices(TILE, TILE, ACC)
    return in_shared(kept_where(j >> NEAR_LEVELS > i >> NEAR_LEVELS, x.to(gl.float16)))


@gluon.jit
def solve(near_upper: gl.tensor, upper: gl.shared_memory_descriptor) -> gl.tensor:
    """(I − U)⁻¹. X is block diagonal, so X U_level is X U with a mask, and one copy of U is enough for all levels."""
    i, j = block_indices()
    blocks = gl.where(separated_at(i, j, 0), near_upper, gl.where(i == j, 1.0, 0.0))
    near_upper = as_right(gl.where(j > i, near_upper, 0.0).to(gl.float16))
    for level in gl.static_range(1, NEAR_LEVELS):
        known = blocks.to(gl.float16)
        coupled = kept_where(separated_at(i, j, level), warp_matmul(known, near_upper).to(gl.float16))
        blocks = warp_matmul(coupled, as_right(known), blocks)

    i, j = indices(TILE, TILE, ACC)
    ut_transform = gl.where(i >> NEAR_LEVELS == j >> NEAR_LEVELS, repeat_blocks(blocks), 0.0)
    for level in gl.static_range(NEAR_LEVELS, 6):
        known = ut_transform.to(gl.float16)
        shared_known = in_shared(known)
        fence_async_shared()  # orders the stores of `shared_known` and `upper` before the wgmmas that read them
        coupled = kept_where(separated_at(i, j, level), matmul(known, upper).to(gl.float16))
        ut_transform = warpgroup_mma(relabel(coupled, LEFT), shared_known, ut_transform)
    return ut_transform
