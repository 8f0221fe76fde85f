"""The ring of keys in shared memory, through which the warps of Hopper's attention kernels hand on their work.

A *turn* counts the steps of two laps around the ring, since a barrier knows a lap only by its parity. It wraps by a
comparison: from a remainder, LLVM would make a counter for each address.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ...utils.sharing_sm90 import PLAIN, SHARED, arrive_together, new_barriers
from ...utils.tiles import Buffer
from ..common.keys import Keys

TILE = gl.constexpr(64)  # the keys of a step, and the columns of a key's rest
# Each warp holds a whole copy, so it reduces with no barrier.
IN_EACH_WARP = gl.constexpr(gl.SliceLayout(0, gl.BlockedLayout([1, 1], [1, 32], [4, 1], [1, 0])))


class Half(NamedTuple):
    """Half of the values' columns, and its barriers. Here and in `Ring`, each field has an entry for each stage."""

    keys: Buffer
    full: Buffer
    empty: Buffer


class Pipeline(NamedTuple):
    left: Half
    right: Half  # its barriers also stand for `rest` and `rows`
    rest: Buffer  # the keys' columns past the values. Once they are read, logits or weights take their place.
    rows: Buffer
    scores_full: Buffer  # the barrier of what takes the rest's place


@gluon.jit
def new_half(dtype: gl.constexpr, STAGES: gl.constexpr, HALF: gl.constexpr, ARRIVALS: gl.constexpr) -> Half:
    keys = gl.allocate_shared_memory(dtype, (STAGES, TILE, HALF), SHARED)
    return Half(keys, new_barriers(STAGES, ARRIVALS), new_barriers(STAGES, 1))


@gluon.jit
def new_pipeline(keys: Keys, dtype: gl.constexpr, STAGES: gl.constexpr, VALUE_DIM: gl.constexpr) -> Pipeline:
    """Each of the 128 gathering threads arrives when its copies are done, and one for all that they store."""
    return Pipeline(
        new_half(dtype, STAGES, VALUE_DIM // 2, 128 if keys.scales.data is None else 1),
        new_half(dtype, STAGES, VALUE_DIM // 2, 129),
        gl.allocate_shared_memory(dtype, (STAGES, TILE, TILE), SHARED),
        gl.allocate_shared_memory(gl.int32, (STAGES, TILE), PLAIN),
        new_barriers(STAGES, 1),
    )


@gluon.jit
def advance(pipeline: Pipeline, state: gl.tensor) -> gl.tensor:
    return gl.where(state == 2 * pipeline.scores_full.shape[0] - 1, 0, state + 1)


@gluon.jit
def stage_of(barriers: gl.shared_memory_descriptor, state: gl.tensor) -> gl.tensor:
    return gl.where(state < barriers.shape[0], state, state - barriers.shape[0])


@gluon.jit
def wait(barriers: gl.shared_memory_descriptor, state: gl.tensor) -> None:
    mbarrier.wait(barriers.index(stage_of(barriers, state)), (state >= barriers.shape[0]).to(gl.int32))


@gluon.jit
def producer_acquire(half: Half, state: gl.tensor) -> None:
    """Until the lap before has left this stage. A new barrier counts as having done an odd lap."""
    mbarrier.wait(half.empty.index(stage_of(half.empty, state)), (state < half.empty.shape[0]).to(gl.int32))


@gluon.jit
def arrive(barriers: gl.shared_memory_descriptor, state: gl.tensor) -> None:
    arrive_together(barriers.index(stage_of(barriers, state)))


@gluon.jit
def columns_at(pipeline: Pipeline, stage: gl.tensor, FIRST: gl.constexpr) -> gl.shared_memory_descriptor:
    """The keys' 64 columns from FIRST on."""
    HALF: gl.constexpr = pipeline.left.keys.shape[2]
    if FIRST == 2 * HALF:
        tile = pipeline.rest.index(stage)
    else:
        tile = (pipeline.left if FIRST < HALF else pipeline.right).keys.index(stage).slice(FIRST % HALF, TILE, 1)
    return tile


@gluon.jit
def lacks_keys(rows: gl.shared_memory_descriptor) -> gl.tensor:
    return gl.min(rows.load(IN_EACH_WARP)) < 0


@gluon.jit
def without_missing_keys(logits: gl.tensor, rows: gl.shared_memory_descriptor) -> gl.tensor:
    found = rows.load(gl.SliceLayout(0, logits.type.layout)) >= 0
    return gl.where(found[None, :], logits, -float("inf"))
