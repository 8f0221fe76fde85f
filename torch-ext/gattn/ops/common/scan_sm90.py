"""The chunk scan and the reverse scan of `scan.py` for Hopper: warp-specialized Gluon kernels, for bf16 and K = 128.

A program takes one sequence or segment, one head and 64 value channels. Its two warpgroups share a circular buffer of
three stages in shared memory. A stage holds one chunk, and has a full and an empty mbarrier.

- The producer loads chunks with cp.async, and stores their results to global memory.
- The consumer holds Sᵀ [64, 128] in wgmma accumulators, and rounds one wgmma's result while the next one runs. It hands
  results to the producer by writing them over tiles of the stage that it has finished reading:

      forward    o over v, v_new over ut_transform, and the chunk's first state over w
      reverse    d_v_new over scores, and the gradient of the chunk's last state over decayed_keys

Step s uses stage s % STAGES, in phase s // STAGES % 2 of its barriers. Once the sequences and heads fill the GPU, both
kernels are bound by memory bandwidth.
"""

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from ..utils.sequences import head_major_row
from ..utils.sharing_sm90 import PLAIN, ROWS, SHARED, arrive_together, async_load, new_barriers
from ..utils.tiles import Buffer, Strided, StridedState, state_pointers, token_pointers
from .fragments_sm90 import ACC, LEFT, WIDE_ACC, WIDE_LEFT, WIDE_ROWS, indices, relabel
from .segments import Segment, Segments, locate_segment
from .solve import SUB_CHUNK
from .states import ScanStates, load_start
from .workspace import TILE, ChunkTerms

KP = gl.constexpr(128)
STAGES = gl.constexpr(3)  # they fill the shared memory
PRODUCER_REGISTERS = gl.constexpr(232)


class Pipeline(NamedTuple):
    """The circular buffer. Each field's first dimension is the stage."""

    terms: ChunkTerms
    tokens: Buffer  # v, or the output's gradient
    full: Buffer  # each of the producer's 128 threads arrives once its copies into the stage have landed
    empty: Buffer  # one consumer thread arrives once the consumer has read the inputs and written the results


class WorkTile(NamedTuple):
    """What one program scans."""

    segment: Segment
    head: gl.tensor
    first_row: gl.tensor  # in the workspace
    first_value: gl.tensor


@gluon.jit
def new_tiles(COLUMNS: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(gl.bfloat16, (STAGES, TILE, COLUMNS), SHARED)


@gluon.jit
def new_pipeline() -> Pipeline:
    decay = gl.allocate_shared_memory(gl.float32, (STAGES, KP), PLAIN)
    terms = ChunkTerms(new_tiles(KP), new_tiles(KP), new_tiles(KP), new_tiles(TILE), new_tiles(TILE), decay)
    return Pipeline(terms, new_tiles(TILE), new_barriers(STAGES, 128), new_barriers(STAGES, 1))


@gluon.jit
def locate(work: WorkTile, chunk: gl.tensor, CHUNK: gl.constexpr, HV: gl.constexpr) -> tuple[gl.tensor, ...]:
    """A chunk's first row in the workspace, first token, number of tokens, and index in [chunks, HV] tensors."""
    # The bound never applies. Without it Triton 3.9's LLVM gives each address a loop counter, and they spill.
    skipped = gl.minimum(chunk * CHUNK, work.segment.count)
    tile = (work.segment.first_chunk + chunk).to(gl.int64) * HV + work.head
    return work.first_row + skipped, work.segment.start + skipped, gl.minimum(work.segment.count - skipped, CHUNK), tile


@gluon.jit
def copy_rows(tile: gl.shared_memory_descriptor, pointer: gl.tensor, row: gl.tensor, count: gl.tensor) -> None:
    i, j = indices(TILE, KP, WIDE_ROWS)
    async_load(tile, pointer + row * KP + (i * KP + j), i < count)


@gluon.jit
def copy_triangle(
    tile: gl.shared_memory_descriptor, pointer: gl.tensor, row: gl.tensor, count: gl.tensor, LOWER: gl.constexpr
) -> None:
    """The 16 × 16 blocks outside the triangle are zero-filled, and not read."""
    i, j = indices(TILE, TILE, ROWS)
    needed = j < (i // SUB_CHUNK + 1) * SUB_CHUNK if LOWER else j >= i // SUB_CHUNK * SUB_CHUNK
    async_load(tile, pointer + row * TILE + (i * TILE + j), (i < count) & needed)


@gluon.jit
def fill_stage(
    pipeline: Pipeline,
    stage: gl.tensor,
    work: WorkTile,
    chunk: gl.tensor,
    terms: ChunkTerms,
    x: Strided,
    REVERSE: gl.constexpr,
    CHUNK: gl.constexpr,
    HV: gl.constexpr,
    V: gl.constexpr,
) -> None:
    row, first, count, tile = locate(work, chunk, CHUNK, HV)
    i, j = indices(TILE, TILE, ROWS)
    values, keys = work.first_value + j, gl.arange(0, KP, gl.BlockedLayout([1], [32], [4], [0]))
    pointers = token_pointers(x, work.segment.batch, first + i, work.head) + values
    async_load(pipeline.tokens.index(stage), pointers, (i < count) & (values < V))
    async_load(pipeline.terms.decay.index(stage), terms.decay + tile * KP + keys)
    copy_rows(pipeline.terms.queries.index(stage), terms.queries, row, count)
    copy_rows(pipeline.terms.w.index(stage), terms.w, row, count)
    copy_rows(pipeline.terms.decayed_keys.index(stage), terms.decayed_keys, row, count)
    copy_triangle(pipeline.terms.scores.index(stage), terms.scores, row, count, True)
    if not REVERSE:
        copy_triangle(pipeline.terms.ut_transform.index(stage), terms.ut_transform, row, count, False)
    # This thread arrives when its copies above have landed, which orders them before the consumer's reads.
    async_copy.mbarrier_arrive(pipeline.full.index(stage), increment_count=False)


@gluon.jit
def producer(
    pipeline: Pipeline,
    work: WorkTile,
    terms: ChunkTerms,
    x: Strided,
    o: Strided,
    v_new: gl.tensor,
    states: gl.tensor,
    REVERSE: gl.constexpr,
    CHUNK: gl.constexpr,
    HV: gl.constexpr,
    V: gl.constexpr,
    VP: gl.constexpr,
) -> None:
    """For each chunk: read the results out of its stage, refill the stage, and store them. Any result may be None."""
    chunks = gl.cdiv(work.segment.count, CHUNK)
    for step in range(gl.minimum(chunks, STAGES)):
        fill_stage(pipeline, step, work, chunks - 1 - step if REVERSE else step, terms, x, REVERSE, CHUNK, HV, V)
    i, j = indices(TILE, TILE, ROWS)
    for step in range(chunks):
        stage, chunk = step % STAGES, chunks - 1 - step if REVERSE else step
        # Orders the consumer's writes of results before the loads below, and its reads of the stage before the refill.
        mbarrier.wait(pipeline.empty.index(stage), step // STAGES % 2)
        if o is not None:
            out = pipeline.tokens.index(stage).load(ROWS)
        if v_new is not None:
            v_new_tile = (pipeline.terms.scores if REVERSE else pipeline.terms.ut_transform).index(stage).load(ROWS)
            state = (pipeline.terms.decayed_keys if REVERSE else pipeline.terms.w).index(stage).load(WIDE_ROWS)
        tl.debug_barrier()  # every producer warp has read the results before any overwrites them with the refill
        if step + STAGES < chunks:
            fill_stage(
                pipeline, stage, work, chunk - STAGES if REVERSE else chunk + STAGES, terms, x, REVERSE, CHUNK, HV, V
            )
        row, first, count, tile = locate(work, chunk, CHUNK, HV)
        if o is not None:
            values = work.first_value + j
            gl.store(
                token_pointers(o, work.segment.batch, first + i, work.head) + values, out, (i < count) & (values < V)
            )
        if v_new is not None:
            gl.store(v_new + (row * VP + work.first_value) + (i * VP + j), v_new_tile, i < count)
            state_values, keys = indices(TILE, KP, WIDE_ROWS)
            gl.store(states + (tile * VP + work.first_value) * KP + (state_values * KP + keys), state)


@gluon.jit
def wait_for_stage(pipeline: Pipeline, step: gl.tensor) -> tuple[ChunkTerms, gl.shared_memory_descriptor]:
    stage, terms = step % STAGES, pipeline.terms
    # Orders the producer's copies into the stage before the consumer's wgmmas and loads that read it.
    mbarrier.wait(pipeline.full.index(stage), step // STAGES % 2)
    tiles = ChunkTerms(
        terms.queries.index(stage),
        terms.w.index(stage),
        terms.decayed_keys.index(stage),
        terms.scores.index(stage),
        terms.ut_transform.index(stage),
        terms.decay.index(stage),
    )
    return tiles, pipeline.tokens.index(stage)


@gluon.jit
def transposed(tile: gl.shared_memory_descriptor) -> gl.shared_memory_descriptor:
    return tile.permute((1, 0))


@gluon.jit
def start_wgmma(left: gl.tensor, right: gl.shared_memory_descriptor) -> gl.tensor:
    return warpgroup_mma(left, right, gl.zeros((TILE, TILE), gl.float32, ACC), use_acc=False, is_async=True)


@gluon.jit
def state_place(work: WorkTile, V: gl.constexpr) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """The keys, the values and the mask of the program's tile of Sᵀ."""
    values, keys = indices(TILE, KP, WIDE_ACC)
    values += work.first_value
    return keys, values, (values < V) & (keys < KP)


@gluon.jit
def forward_consumer(
    pipeline: Pipeline,
    work: WorkTile,
    initial_state: StridedState,
    final_state: StridedState,
    merged: StridedState,
    RECORDED: gl.constexpr,
    CHUNK: gl.constexpr,
    V: gl.constexpr,
) -> None:
    keys, values, in_state = state_place(work, V)
    state = load_start(initial_state, merged, work.segment, work.head, keys, values, in_state)
    for step in range(gl.cdiv(work.segment.count, CHUNK)):
        terms, value = wait_for_stage(pipeline, step)
        v_new_tile = start_wgmma(transposed(value), terms.ut_transform)
        entering = relabel(state.to(gl.bfloat16), LEFT)
        v_new_tile = warpgroup_mma(entering, transposed(terms.w), v_new_tile, is_async=True)
        out = start_wgmma(entering, transposed(terms.queries))
        state *= terms.decay.load(gl.SliceLayout(0, WIDE_ACC))[None, :]
        # v_new's two wgmmas finish before it is rounded. The output's first may still run.
        v_new_tile = warpgroup_mma_wait(1, deps=[v_new_tile]).to(gl.bfloat16)
        narrow_v_new, wide_v_new = relabel(v_new_tile, LEFT), relabel(v_new_tile, WIDE_LEFT)
        out = warpgroup_mma(narrow_v_new, transposed(terms.scores), out, is_async=True)
        next_state = warpgroup_mma(wide_v_new, terms.decayed_keys, state, is_async=True)
        tl.debug_barrier()  # every warp's wgmmas have read v, ut_transform and w before any warp overwrites them
        if RECORDED:
            terms.w.store(entering)
            transposed(terms.ut_transform).store(v_new_tile)
        # The output's wgmmas finish before it is stored, and before their operand registers are reused.
        out, _, _ = warpgroup_mma_wait(1, deps=[out, entering, narrow_v_new])
        transposed(value).store(out.to(gl.bfloat16))
        # The state's wgmma finishes before the next step reads the state, and before decayed_keys is released.
        state, _ = warpgroup_mma_wait(0, deps=[next_state, wide_v_new])
        # Orders every consumer warp's reads and writes of the stage before the producer drains and refills it.
        arrive_together(pipeline.empty.index(step % STAGES))
    if final_state is not None:
        pointers = state_pointers(final_state, work.segment.n, work.head, keys, values)
        gl.store(pointers, state, in_state & (work.segment.after == 0))


@gluon.jit
def backward_consumer(
    pipeline: Pipeline,
    work: WorkTile,
    d_final_state: StridedState,
    d_initial_state: StridedState,
    merged: StridedState,
    V: gl.constexpr,
) -> None:
    keys, values, in_state = state_place(work, V)
    d_state = load_start(d_final_state, merged, work.segment, work.head, keys, values, in_state)
    for step in range(gl.cdiv(work.segment.count, TILE)):
        terms, d_out = wait_for_stage(pipeline, step)
        d_v_new_tile = start_wgmma(transposed(d_out), terms.scores)
        leaving = relabel(d_state.to(gl.bfloat16), LEFT)
        d_v_new_tile = warpgroup_mma(leaving, transposed(terms.decayed_keys), d_v_new_tile, is_async=True)
        d_state *= terms.decay.load(gl.SliceLayout(0, WIDE_ACC))[None, :]
        earlier = warpgroup_mma(transposed(d_out), terms.queries, d_state, is_async=True)
        # d_v_new's two wgmmas finish before it is rounded. The state gradient's first may still run.
        d_v_new_tile, leaving = warpgroup_mma_wait(1, deps=[d_v_new_tile, leaving])
        d_v_new_tile = relabel(d_v_new_tile.to(gl.bfloat16), WIDE_LEFT)
        earlier = warpgroup_mma(d_v_new_tile, terms.w, earlier, is_async=True)
        tl.debug_barrier()  # every warp's wgmmas have read scores and decayed_keys before any warp overwrites them
        terms.decayed_keys.store(leaving)
        transposed(terms.scores).store(d_v_new_tile)
        # The last two wgmmas finish before the next step reads dS, and before do, queries and w are released.
        d_state, _ = warpgroup_mma_wait(0, deps=[earlier, d_v_new_tile])
        # Orders every consumer warp's reads and writes of the stage before the producer drains and refills it.
        arrive_together(pipeline.empty.index(step % STAGES))
    if d_initial_state is not None:
        pointers = state_pointers(d_initial_state, work.segment.n, work.head, keys, values)
        gl.store(pointers, d_state, in_state & (work.segment.before == 0))


@gluon.jit
def locate_work(
    segments: Segments,
    cu_seqlens: gl.tensor,
    sequences: gl.tensor,
    length: gl.tensor,
    CHUNK: gl.constexpr,
    HV: gl.constexpr,
    VP: gl.constexpr,
) -> WorkTile:
    program, value_tile = gl.program_id(0) // (VP // TILE), gl.program_id(0) % (VP // TILE)
    segment, head = locate_segment(program // HV, segments, cu_seqlens, sequences, length, CHUNK), program % HV
    row = head_major_row(head, segment.batch, segment.start, cu_seqlens, sequences, length)
    return WorkTile(segment, head, row, value_tile * TILE)


@gluon.jit(do_not_specialize=["sequences", "length"])
def scan_sm90_kernel(
    terms: ChunkTerms,
    v: Strided,
    o: Strided,
    states: ScanStates,
    v_new: gl.tensor,
    chunk_states: gl.tensor,
    segments: Segments,
    cu_seqlens: gl.tensor,
    sequences: gl.tensor,
    length: gl.tensor,
    CHUNK: gl.constexpr,
    HV: gl.constexpr,
    V: gl.constexpr,
    VP: gl.constexpr,
) -> None:
    work = locate_work(segments, cu_seqlens, sequences, length, CHUNK, HV, VP)
    if (work.segment.before < 0) | (work.segment.after < 0):
        return
    pipeline = new_pipeline()
    gl.warp_specialize(
        [
            (
                forward_consumer,
                (pipeline, work, states.initial, states.final, states.merged, v_new is not None, CHUNK, V),
            ),
            (producer, (pipeline, work, terms, v, o, v_new, chunk_states, False, CHUNK, HV, V, VP)),
        ],
        [4],
        [PRODUCER_REGISTERS],
    )


@gluon.jit(do_not_specialize=["sequences", "length"])
def scan_backward_sm90_kernel(
    terms: ChunkTerms,
    do: Strided,
    d_final_state: StridedState,
    d_initial_state: StridedState,
    d_v_new: gl.tensor,
    d_states: gl.tensor,
    segments: Segments,
    merged: StridedState,
    cu_seqlens: gl.tensor,
    sequences: gl.tensor,
    length: gl.tensor,
    HV: gl.constexpr,
    V: gl.constexpr,
    VP: gl.constexpr,
) -> None:
    work = locate_work(segments, cu_seqlens, sequences, length, TILE, HV, VP)
    if (work.segment.before < 0) | (work.segment.after < 0):
        return
    pipeline = new_pipeline()
    gl.warp_specialize(
        [
            (backward_consumer, (pipeline, work, d_final_state, d_initial_state, merged, V)),
            (producer, (pipeline, work, terms, do, None, d_v_new, d_states, True, TILE, HV, V, VP)),
        ],
        [4],
        [PRODUCER_REGISTERS],
    )
