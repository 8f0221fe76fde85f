"""The forward merge in tf32 (see `merge.py`) for Hopper: a warp-specialised Gluon kernel.

The producer copies each step's summary with cp.async. The consumer has a warp for each 16 rows of the state, and passes
them through shared memory to the next step's wgmma. A step takes half as long again if the same warps also copy.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from ..common.fragments_sm90 import indices, transposed
from ..common.segments import Segments
from ..common.states import StateIndices
from ..utils.sharing_sm90 import PLAIN, VECTOR, arrive_together, async_load, new_barriers
from ..utils.tiles import Buffer, StridedState, state_pointers, to_operand
from .chain import Chain, load_first_state, locate_chain, store_last_state, with_exact_diagonal

OPERAND = gl.constexpr(gl.NVMMASharedLayout(128, 32))  # of a wgmma in tf32
PRODUCER_REGISTERS = gl.constexpr(160)


class Pipeline(NamedTuple):
    """A ring of steps in shared memory. Step s uses stage s % STAGES, in phase s // STAGES % 2 of its barriers."""

    transitions: Buffer
    diagonals: Buffer
    offsets: Buffer
    full: Buffer  # each of the producer's 128 threads arrives once its copies have landed
    empty: Buffer  # the consumer arrives once it has read the stage


@gluon.constexpr_function
def state_layout(keys: int, values: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [keys // 16, 1], [16, values, 8])


@gluon.jit
def new_pipeline(STAGES: gl.constexpr, KP: gl.constexpr, BV: gl.constexpr) -> Pipeline:
    return Pipeline(
        gl.allocate_shared_memory(gl.float32, (STAGES, KP, KP), OPERAND),
        gl.allocate_shared_memory(gl.float32, (STAGES, KP), PLAIN),
        gl.allocate_shared_memory(gl.float32, (STAGES, KP, BV), gl.SwizzledSharedLayout(8, 32 // BV, BV // 8, [1, 0])),
        new_barriers(STAGES, 128),
        new_barriers(STAGES, 1),
    )


@gluon.jit
def stage_and_phase(pipeline: Pipeline, step: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    step = gl.to_tensor(step)
    return step % pipeline.full.shape[0], step // pipeline.full.shape[0] % 2


@gluon.jit
def producer(
    pipeline: Pipeline,
    transitions: gl.tensor,
    offsets: StridedState,
    chain: Chain,
    steps: gl.tensor,
    first_value: gl.tensor,
    HV: gl.constexpr,
    K: gl.constexpr,
    V: gl.constexpr,
) -> None:
    KP: gl.constexpr = pipeline.offsets.shape[1]
    BV: gl.constexpr = pipeline.offsets.shape[2]
    i, j = indices(KP, KP, gl.BlockedLayout([1, 4], [4, 8], [4, 1], [1, 0]))
    keys, values = indices(KP, BV, gl.BlockedLayout([1, 4], [128 // BV, BV // 4], [4, 1], [1, 0]))
    values, diagonal = values + first_value, gl.arange(0, KP, VECTOR)
    for step in range(steps):
        stage, phase = stage_and_phase(pipeline, step)
        tile = (chain.row + chain.row_step * step) * HV + chain.head
        mbarrier.wait(pipeline.empty.index(stage), phase ^ 1)  # orders the consumer's reads before these copies
        transition = transitions + tile * (K * K)
        async_load(pipeline.transitions.index(stage), transition + (i * K + j), (i < K) & (j < K))
        async_load(pipeline.diagonals.index(stage), transition + diagonal * (K + 1), diagonal < K)
        if offsets is not None:
            pointers = offsets.data + tile * (K * V) + (keys * V + values)
            async_load(pipeline.offsets.index(stage), pointers, (keys < K) & (values < V))
        async_copy.mbarrier_arrive(pipeline.full.index(stage), increment_count=False)


@gluon.jit
def consumer(
    pipeline: Pipeline,
    state: gl.tensor,
    passed: StridedState,
    chain: Chain,
    steps: gl.tensor,
    place: gl.tuple,
    HAS_OFFSETS: gl.constexpr,
) -> tuple[gl.tensor]:
    LAYOUT: gl.constexpr = state_layout(state.shape[0], state.shape[1])
    keys, values, in_state = place
    operand = transposed(gl.allocate_shared_memory(gl.float32, (state.shape[1], state.shape[0]), OPERAND))
    for step in range(steps):
        stage, phase = stage_and_phase(pipeline, step)
        rounded = to_operand(state, gl.float32)
        operand.store(rounded)
        mbarrier.wait(pipeline.full.index(stage), phase)  # orders the producer's copies before the reads here
        fence_async_shared()  # orders them and that store before the wgmma. Triton adds the thread barrier
        product = warpgroup_mma(pipeline.transitions.index(stage), operand, state, use_acc=False, is_async=True)
        diagonal = pipeline.diagonals.index(stage).load(gl.SliceLayout(1, LAYOUT))[:, None]
        offset = pipeline.offsets.index(stage).load(LAYOUT) if HAS_OFFSETS else 0.0
        gl.store(state_pointers(passed, chain.row + chain.row_step * step, chain.head, keys, values), state, in_state)
        product = warpgroup_mma_wait(0, deps=[product])
        arrive_together(pipeline.empty.index(stage))  # its thread barrier also frees `operand`
        state = with_exact_diagonal(product, diagonal, state, rounded) + offset
    return (state,)


@gluon.jit(do_not_specialize=["first_chosen", "sequences", "length"])
def merge_sm90_kernel(
    transitions: gl.tensor,  # contiguous, as are the offsets
    offsets: StridedState,
    first: StridedState,
    passed: StridedState,
    last: StridedState,
    pool_indices: StateIndices,
    first_chosen: gl.tensor,
    segments: Segments,
    cu_seqlens: gl.tensor,
    sequences: gl.tensor,
    length: gl.tensor,
    HV: gl.constexpr,
    K: gl.constexpr,
    V: gl.constexpr,
    KP: gl.constexpr,
    BV: gl.constexpr,
    STAGES: gl.constexpr,
) -> None:
    VALUE_TILES: gl.constexpr = (V + BV - 1) // BV
    program, first_value = gl.program_id(0) // VALUE_TILES, gl.program_id(0) % VALUE_TILES * BV
    chain, summarised = locate_chain(program, first_chosen, segments, cu_seqlens, sequences, length, HV, False)
    if summarised:
        steps, pipeline = chain.steps - 1 if last is None else chain.steps, new_pipeline(STAGES, KP, BV)
        keys, values = indices(KP, BV, state_layout(KP, BV))
        values += first_value
        in_state = (keys < K) & (values < V)
        state = load_first_state(chain, first, offsets, pool_indices, segments, keys, values, in_state)
        (state,) = gl.warp_specialize(
            [
                (consumer, (pipeline, state, passed, chain, steps, (keys, values, in_state), offsets is not None)),
                (producer, (pipeline, transitions, offsets, chain, steps, first_value, HV, K, V)),
            ],
            [4],
            [PRODUCER_REGISTERS],
        )
        store_last_state(chain, state, passed, last, keys, values, in_state)
