"""How the warps of Hopper's kernels share tiles: the layouts in which they pass, and the barriers that order them."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from .releases import ASYNC_LOAD, REINTERPRET

async_load = getattr(async_copy, ASYNC_LOAD)  # (tile, pointers, mask): cp.async from global to shared memory
reinterpret = getattr(gl.shared_memory_descriptor, REINTERPRET)  # (tile, dtype, shape, layout): the same bytes

ROWS = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))  # whole rows of 64, for global memory
SHARED = gl.constexpr(gl.NVMMASharedLayout(128, 16))  # a product's operand in shared memory
PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))  # a vector there


@gluon.jit
def new_barriers(STAGES: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, (STAGES, 1), mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(barriers.index(stage), ARRIVALS)
    return barriers


@gluon.jit
def arrive_together(barrier: gl.shared_memory_descriptor) -> None:
    """One thread arrives for all the warps of its role."""
    tl.debug_barrier()
    mbarrier.arrive(barrier)
