"""Gluon helpers for Hopper's warp-specialized kernels: cp.async, common layouts, and mbarriers."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, fence_async_shared, mbarrier

from .releases import ASYNC_LOAD, REINTERPRET

async_load = getattr(async_copy, ASYNC_LOAD)  # (tile, pointers, mask): cp.async from global to shared memory
reinterpret = getattr(gl.shared_memory_descriptor, REINTERPRET)  # (tile, dtype, shape, layout): the same bytes

ROWS = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))  # whole rows of 64, for global memory
VECTOR = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))  # a number for each thread
SHARED = gl.constexpr(gl.NVMMASharedLayout(128, 16))  # a wgmma operand in shared memory, with 128-byte swizzle
PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))  # a vector in shared memory, not swizzled


@gluon.jit
def new_barriers(STAGES: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    """An mbarrier for each pipeline stage. ARRIVALS arrivals complete a phase."""
    barriers = gl.allocate_shared_memory(gl.int64, (STAGES, 1), mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(barriers.index(stage), ARRIVALS)
    return barriers


@gluon.jit
def arrive_together(barrier: gl.shared_memory_descriptor) -> None:
    """One thread arrives on the mbarrier for all warps of the calling producer or consumer."""
    # Syncs only those warps. It orders each one's earlier shared-memory reads and writes before the arrival, and so
    # before the accesses of whoever waits on the mbarrier.
    tl.debug_barrier()
    mbarrier.arrive(barrier)


@gluon.jit
def unhoisted(x: gl.tensor) -> gl.tensor:
    """int32 x, but LLVM computes nothing from it ahead of a loop, where it would have to stay in registers or spill.

    Reloading a spill takes about 700 cycles while cp.asyncs are in flight, since it waits behind them.
    """
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], gl.int32, False, 1)


@gluon.jit
def wait_for_own_copies() -> None:
    """For a warpgroup that copies a wgmma's operand to shared memory itself."""
    async_copy.commit_group()
    async_copy.wait_group(0)  # this thread's copies have landed
    fence_async_shared()  # makes them visible to wgmma's async proxy
    tl.debug_barrier()  # every thread's copies come before any warp's wgmma reads them
