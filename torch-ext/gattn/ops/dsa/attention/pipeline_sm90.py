"""The producer-consumer pipeline of Hopper's attention kernels: a circular buffer of key tiles in shared memory.

A stage holds 64 keys, as the left and the right half of the values' columns, and the rest of the keys' columns. It
passes through three kinds of mbarrier:

- `full`, one for each half: the producer's writes of the keys come before the QKᵀ warpgroup's reads.
- `scores_full`: that warpgroup's writes of the logits or probabilities come before the two PV warpgroups' reads. They
  never wait on `full` themselves, since this barrier comes after it.
- `empty`, one for each half: a PV warpgroup's reads come before the producer's next writes to the stage.

A warpgroup's pipeline `state` is stage + STAGES · phase, where the phase is the parity that an mbarrier wait takes.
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
    """Half of the values' columns, and its barriers. Here and in `Pipeline`, each field has an entry for each stage."""

    keys: Buffer
    full: Buffer
    empty: Buffer


class Pipeline(NamedTuple):
    left: Half
    right: Half  # its barriers also guard `rest` and `rows`
    rest: Buffer  # the keys' columns past the values. After QKᵀ it is reused for the logits or probabilities
    rows: Buffer  # [keys], the cache rows, with −1 for a missing key
    scores_full: Buffer  # the barrier of those logits or probabilities


@gluon.jit
def new_half(
    dtype: gl.constexpr, STAGES: gl.constexpr, HALF: gl.constexpr, ARRIVALS: gl.constexpr, READERS: gl.constexpr
) -> Half:
    keys = gl.allocate_shared_memory(dtype, (STAGES, TILE, HALF), SHARED)
    return Half(keys, new_barriers(STAGES, ARRIVALS), new_barriers(STAGES, READERS))


@gluon.jit
def new_pipeline(
    keys: Keys, dtype: gl.constexpr, STAGES: gl.constexpr, VALUE_DIM: gl.constexpr, READERS: gl.constexpr = 1
) -> Pipeline:
    """Allocate the stages, and set each barrier's arrival count.

    On a full barrier, each of the producer's 128 threads arrives when its cp.asyncs have landed, and one thread arrives
    for all of the warpgroup's ordinary stores. The right half has both kinds, since it also guards `rows`. The left
    half has only cp.asyncs, or with an fp8 cache only stores. On an empty barrier, each of READERS warpgroups arrives.
    """
    return Pipeline(
        new_half(dtype, STAGES, VALUE_DIM // 2, 128 if keys.scales.data is None else 1, READERS),
        new_half(dtype, STAGES, VALUE_DIM // 2, 129, READERS),
        gl.allocate_shared_memory(dtype, (STAGES, TILE, TILE), SHARED),
        gl.allocate_shared_memory(gl.int32, (STAGES, TILE), PLAIN),
        new_barriers(STAGES, 1),
    )


@gluon.jit
def advance(barriers: gl.shared_memory_descriptor, state: gl.tensor) -> gl.tensor:
    """(state + 1) mod 2 · STAGES. It wraps by a comparison: from a remainder, LLVM makes a counter for each address."""
    return gl.where(state == 2 * barriers.shape[0] - 1, 0, state + 1)


@gluon.jit
def stage_of(barriers: gl.shared_memory_descriptor, state: gl.tensor) -> gl.tensor:
    return gl.where(state < barriers.shape[0], state, state - barriers.shape[0])


@gluon.jit
def wait(barriers: gl.shared_memory_descriptor, state: gl.tensor) -> None:
    """Wait until the stage's barrier has completed the phase of `state`."""
    mbarrier.wait(barriers.index(stage_of(barriers, state)), (state >= barriers.shape[0]).to(gl.int32))


@gluon.jit
def producer_acquire(empty: gl.shared_memory_descriptor, state: gl.tensor) -> None:
    """Wait on the stage's empty barrier: the consumers' reads of the previous phase come before the producer's writes.

    A new mbarrier counts as having completed an odd phase, so the first use of each stage does not wait.
    """
    mbarrier.wait(empty.index(stage_of(empty, state)), (state < empty.shape[0]).to(gl.int32))


@gluon.jit
def arrive(barriers: gl.shared_memory_descriptor, state: gl.tensor) -> None:
    """Sync the warpgroup, then one thread arrives. So all its threads' earlier accesses come before the arrival."""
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
    """Whether any key of the stage is missing."""
    return gl.min(rows.load(IN_EACH_WARP)) < 0


@gluon.jit
def without_missing_keys(logits: gl.tensor, rows: gl.shared_memory_descriptor) -> gl.tensor:
    found = rows.load(gl.SliceLayout(0, logits.type.layout)) >= 0
    return gl.where(found[None, :], logits, -float("inf"))
