"""The register layouts of the gradients' consumer, which has a warpgroup for each 64 key channels, and its row sums."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...common.fragments_sm90 import in_shared_vector
from ...common.workspace import TILE
from ...utils.tiles import deinterleave


@gluon.constexpr_function
def tokens_first(columns: int, warps: int) -> gl.NVMMADistributedLayout:
    """An accumulator [64, columns]. The warpgroups split its columns."""
    return gl.NVMMADistributedLayout([3, 0], [4, warps // 4], [16, columns * 4 // warps, 16])


@gluon.constexpr_function
def tokens_last(warps: int) -> gl.NVMMADistributedLayout:
    """An accumulator [KP, 64]. The warps split its channels, so it can be the next wgmma's left operand."""
    return gl.NVMMADistributedLayout([3, 0], [warps, 1], [16, 64, 16])


@gluon.constexpr_function
def whole_rows(warps: int, dtype: gl.dtype = gl.bfloat16) -> gl.BlockedLayout:
    """[64, KP] for global memory, in runs of 16 bytes. Each row stays in one warp."""
    return gl.BlockedLayout([1, 128 // dtype.primitive_bitwidth], [4, 8], [warps, 1], [1, 0])


@gluon.constexpr_function
def in_each_warp(warps: int) -> gl.BlockedLayout:
    """A vector that every warp has whole, so that its sum needs no barrier."""
    return gl.BlockedLayout([2], [32], [warps], [0])


@gluon.jit
def run_dots(x: gl.tensor, y: gl.tensor) -> gl.tensor:
    """x ⊙ y summed over each 8 adjacent columns, which one thread holds, as a chain of FMAs (see `deinterleave`)."""
    xs, ys = deinterleave(x, x.shape[1] // 8), deinterleave(y, x.shape[1] // 8)
    total = xs[0] * ys[0]
    for number in gl.static_range(1, 8):
        total = gl.fma(xs[number], ys[number], total)
    return total


@gluon.jit
def in_runs(x: gl.tensor) -> gl.tensor:
    """An accumulator, with a thread's columns that lie 8 apart made adjacent."""
    return x.reshape(x.shape[0], x.shape[1] // TILE, 8, 8).permute(0, 1, 3, 2).reshape(x.shape)


@gluon.jit
def partial_dots(x: gl.tensor, y: gl.tensor) -> gl.tensor:
    """For accumulators with 64 columns in each warpgroup: a tile with the row sums of x ⊙ y, and 8 columns in each."""
    return run_dots(in_runs(x), in_runs(y))


@gluon.jit
def start_row_sums(x: gl.tensor) -> gl.shared_memory_descriptor:
    """Each warpgroup's sums over its columns of a `tokens_first` tile. Several sums then share one thread barrier."""
    PARTS: gl.constexpr = gl.num_warps() // 4
    sums = gl.sum(x.reshape(TILE, PARTS, x.shape[1] // PARTS), 2)
    return in_shared_vector(sums.permute(1, 0).reshape(PARTS * TILE))


@gluon.jit
def row_sums(parts: gl.shared_memory_descriptor, LAYOUT: gl.constexpr) -> gl.tensor:
    total = parts.slice(0, TILE).load(LAYOUT)
    if parts.shape[0] > TILE:
        total += parts.slice(TILE, TILE).load(LAYOUT)
    return total
