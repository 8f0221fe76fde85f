"""What the warps of Hopper's attention kernel share: a ring of keys in shared memory, and the jobs that they walk.

A program stays on its multiprocessor and takes job after job, so the ring runs on from one query into the next.
A *turn* counts the steps of two laps around the ring, since a barrier knows a lap only by its parity. It wraps by a
comparison: from a remainder, LLVM would make a counter for each address.
"""

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ..utils.tiles import Buffer
from .cache import Choice
from .keys import Walk, walk_over

TILE = gl.constexpr(64)  # the keys of a step, and the columns of a key's rest
WIDE = gl.constexpr(64)  # the heads of the largest job
SHARED = gl.constexpr(gl.NVMMASharedLayout(128, 16))
PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


class Jobs(NamedTuple):
    """One for each query, split of its keys and block of heads."""

    slots: Buffer  # [Q], each query's up to its last real pick, or None for all
    splits: gl.tensor
    head_blocks: gl.tensor
    total: gl.tensor


class Job(NamedTuple):
    query: gl.tensor
    split: gl.tensor
    head_block: gl.tensor
    row: gl.tensor  # of the results
    walk: Walk
    begin: gl.tensor
    stop: gl.tensor


class Half(NamedTuple):
    """Half of the values' columns, and its barriers. Here and in `Ring`, each field has an entry for each stage."""

    keys: Buffer
    filled: Buffer
    emptied: Buffer


class Ring(NamedTuple):
    left: Half
    right: Half  # its barriers also stand for `rest` and `rows`
    rest: Buffer  # the keys' columns past the values. Once the logits are made, their weights take its place.
    rows: Buffer
    decays: Buffer  # for each head, the factor of the earlier keys' sum
    inverses: Buffer  # and after a job's last step, 1 / its denominator
    weighted: Buffer  # the barrier of the weights and those two


@gluon.jit
def new_barriers(STAGES: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, (STAGES, 1), mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(barriers.index(stage), ARRIVALS)
    return barriers


@gluon.jit
def new_half(dtype: gl.constexpr, STAGES: gl.constexpr, HALF: gl.constexpr, FILLERS: gl.constexpr) -> Half:
    keys = gl.allocate_shared_memory(dtype, (STAGES, TILE, HALF), SHARED)
    return Half(keys, new_barriers(STAGES, FILLERS), new_barriers(STAGES, 1))


@gluon.jit
def new_ring(dtype: gl.constexpr, HEADS: gl.constexpr, HALF: gl.constexpr, QUANTIZED: gl.constexpr) -> Ring:
    """Each of the 128 gathering threads arrives when its copies are done, and one for all that they store."""
    STAGES: gl.constexpr = 2 if HEADS == WIDE else 3  # all that the shared memory holds
    return Ring(
        new_half(dtype, STAGES, HALF, 1 if QUANTIZED else 128),
        new_half(dtype, STAGES, HALF, 129),
        gl.allocate_shared_memory(dtype, (STAGES, TILE, TILE), SHARED),
        gl.allocate_shared_memory(gl.int32, (STAGES, TILE), PLAIN),
        gl.allocate_shared_memory(gl.float32, (STAGES, HEADS), PLAIN),
        gl.allocate_shared_memory(gl.float32, (STAGES, HEADS), PLAIN),
        new_barriers(STAGES, 1),
    )


@gluon.jit
def next_turn(ring: Ring, turn: gl.tensor) -> gl.tensor:
    return gl.where(turn == 2 * ring.weighted.shape[0] - 1, 0, turn + 1)


@gluon.jit
def stage_of(barriers: gl.shared_memory_descriptor, turn: gl.tensor) -> gl.tensor:
    return gl.where(turn < barriers.shape[0], turn, turn - barriers.shape[0])


@gluon.jit
def wait(barriers: gl.shared_memory_descriptor, turn: gl.tensor) -> None:
    mbarrier.wait(barriers.index(stage_of(barriers, turn)), (turn >= barriers.shape[0]).to(gl.int32))


@gluon.jit
def wait_for_room(half: Half, turn: gl.tensor) -> None:
    """Until the lap before has left this stage. A new barrier counts as having done an odd lap."""
    mbarrier.wait(half.emptied.index(stage_of(half.emptied, turn)), (turn < half.emptied.shape[0]).to(gl.int32))


@gluon.jit
def arrive(barriers: gl.shared_memory_descriptor, turn: gl.tensor) -> None:
    tl.debug_barrier()  # one thread arrives for all
    mbarrier.arrive(barriers.index(stage_of(barriers, turn)))


@gluon.jit
def open_job(jobs: Jobs, choice: Choice, number: gl.tensor) -> Job:
    """It has at least one step. A step past the end of the walk has no keys."""
    row = number // jobs.head_blocks
    query, split = row // jobs.splits, row % jobs.splits
    walk = walk_over(choice, query, choice.indices.size if jobs.slots is None else gl.load(jobs.slots + query), TILE)
    share = gl.cdiv(walk.steps, jobs.splits)
    stop = gl.maximum(gl.minimum((split + 1) * share, walk.steps), split * share + 1)
    return Job(query, split, number % jobs.head_blocks, row, walk, split * share, stop)


@gluon.jit
def columns_at(ring: Ring, stage: gl.tensor, FIRST: gl.constexpr) -> gl.shared_memory_descriptor:
    """The keys' 64 columns from FIRST on."""
    HALF: gl.constexpr = ring.left.keys.shape[2]
    if FIRST == 2 * HALF:
        tile = ring.rest.index(stage)
    else:
        tile = (ring.left if FIRST < HALF else ring.right).keys.index(stage).slice(FIRST % HALF, TILE, 1)
    return tile
