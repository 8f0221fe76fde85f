"""The two products of Hopper's attention kernel, and their layouts.

A job of 64 heads takes wgmma, with its queries in shared memory. A narrower job is bound by the gather. It takes
mma.sync with its queries in registers, which leaves room for a third stage of keys.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    mma_v2,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from .gather_sm90 import ROWS, copy_rows
from .heads import Heads, head_pointers
from .ring_sm90 import SHARED, TILE, WIDE, Job, Ring, columns_at, stage_of, wait


@gluon.constexpr_function
def logits_layout(heads: int) -> gl.NVMMADistributedLayout:
    """Each warp has 16 heads."""
    if heads == WIDE.value:
        return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, TILE.value, 16])
    return gl.NVMMADistributedLayout([2, 0], [heads // 16, 64 // heads], [16, 8])


@gluon.constexpr_function
def sums_layout(heads: int) -> gl.NVMMADistributedLayout:
    if heads == WIDE.value:  # ptxas refuses an instruction of 256 columns to a program of sixteen warps
        return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 16])
    return gl.NVMMADistributedLayout([2, 0], [1, 4], [16, 8])


@gluon.constexpr_function
def results_layout(heads: int, columns: int) -> gl.DistributedLinearLayout | gl.NVMMADistributedLayout:
    """A wide job's sums after one shuffle, which gives each store whole sectors of global memory."""
    if heads != WIDE.value:
        return sums_layout(heads)
    registers = [[0, 1], [0, 2], [8, 0], *([0, 1 << bit] for bit in range(4, columns.bit_length() - 1))]
    lanes = [[0, 8], [0, 4], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(registers, lanes, [[16, 0], [32, 0]], [], [heads, columns])


@gluon.jit
def load_queries(q: Heads, job: Job, HEADS: gl.constexpr, HALF: gl.constexpr) -> gl.tuple:
    """A wide job's are cut as the ring cuts keys, and the others' into tiles."""
    heads = job.head_block * HEADS + gl.arange(0, HEADS, gl.SliceLayout(1, ROWS))
    pointers, parts = head_pointers(q, job.query, heads), ()
    if HEADS == WIDE:
        for first in gl.static_range(0, q.WIDTH, HALF):
            part = gl.allocate_shared_memory(q.data.dtype.element_ty, (HEADS, min(HALF, q.WIDTH - first)), SHARED)
            copy_rows(part, pointers + first, heads < q.H)
            parts += (part,)
        async_copy.commit_group()
        async_copy.wait_group(0)
        fence_async_shared()
        tl.debug_barrier()
    else:
        pointers, tiles = pointers[:, None] + gl.arange(0, TILE, gl.SliceLayout(0, ROWS))[None, :], ()
        for first in gl.static_range(0, q.WIDTH, TILE):
            tiles += (gl.load(pointers + first, (heads < q.H)[:, None], 0.0),)
        for index in gl.static_range(len(tiles)):
            parts += (gl.convert_layout(tiles[index], gl.DotOperandLayout(0, logits_layout(HEADS), 2)),)
    return parts


@gluon.jit
def inner_products(queries: gl.tuple, ring: Ring, turn: gl.tensor) -> gl.tensor:
    """[heads, keys]. It starts on the left half of the keys while the right may still be on its way."""
    HEADS: gl.constexpr = queries[0].shape[0]
    LAYOUT: gl.constexpr = logits_layout(HEADS)
    stage, total = stage_of(ring.weighted, turn), gl.zeros((HEADS, TILE), gl.float32, LAYOUT)
    wait(ring.left.filled, turn)
    if HEADS == WIDE:
        total = warpgroup_mma(
            queries[0], ring.left.keys.index(stage).permute((1, 0)), total, use_acc=False, is_async=True
        )
        wait(ring.right.filled, turn)
        total = warpgroup_mma(queries[1], ring.right.keys.index(stage).permute((1, 0)), total, is_async=True)
        if len(queries) == 3:
            total = warpgroup_mma(queries[2], ring.rest.index(stage).permute((1, 0)), total, is_async=True)
        total = warpgroup_mma_wait(0, deps=[total])
    else:
        other = total  # two chains of sums, so that a product need not wait for the last
        for index in gl.static_range(len(queries)):
            if index * TILE == ring.left.keys.shape[2]:
                wait(ring.right.filled, turn)
            keys = columns_at(ring, stage, index * TILE).permute((1, 0)).load(gl.DotOperandLayout(1, LAYOUT, 2))
            total, other = other, mma_v2(queries[index], keys, total)
        total += other
    return total


@gluon.jit
def add_values(
    total: gl.tensor, weights: gl.shared_memory_descriptor, values: gl.shared_memory_descriptor
) -> gl.tensor:
    """total + weights @ values."""
    if total.shape[0] == WIDE:
        total = warpgroup_mma(weights, values, total)
    else:
        for first in gl.static_range(0, TILE, 16):
            left = weights.slice(first, 16, 1).load(gl.DotOperandLayout(0, total.type.layout, 2))
            total = mma_v2(left, values.slice(first, 16).load(gl.DotOperandLayout(1, total.type.layout, 2)), total)
    return total
