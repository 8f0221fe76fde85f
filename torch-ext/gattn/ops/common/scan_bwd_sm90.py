"""The reverse scan of `scan.py` for Hopper: a warp-specialized Gluon kernel, for bf16 and K = 128.

A program takes one sequence or segment, one head and 64 value channels. Its two warpgroups share a circular buffer of
three stages in shared memory. A stage holds one chunk, and has a full and an empty mbarrier.

- The producer loads chunks with cp.async, from the last to the first, and stores their results to global memory.
- The consumer holds dSᵀ [64, 128] in wgmma accumulators, and rounds one wgmma's result while the next one runs. It
  hands results to the producer by writing them over tiles of the stage that it has finished reading: d_v_new over the
  scores, and the gradient of the chunk's last state over the decayed keys.

Step s uses stage s % STAGES, in phase s // STAGES % 2 of its barriers. Once the sequences and heads fill the GPU, the
kernel is bound by memory bandwidth.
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
from ..utils.sharing_sm90 import PLAIN, ROWS, SHARED, VECTOR, arrive_together, async_load, new_barriers
from ..utils.tiles import Buffer, Strided, StridedState, state_pointers, token_pointers
from .fragments_sm90 import LEFT, WIDE_ACC, WIDE_LEFT, WIDE_ROWS, indices, relabel, start_matmul, transposed
from .segments import Segments, WorkTile, locate_segment
from .solve import SUB_CHUNK
from .states import load_start
from .workspace import TILE, ChunkTerms

KP = gl.constexpr(128)
STAGES = gl.constexpr(3)  # they fill the shared memory
PRODUCER_REGISTERS = gl.constexpr(232)


class Tiles(NamedTuple):
    """One chunk: the `ChunkTerms` that the reverse scan reads, and the output's gradient."""

    queries: Buffer
    w: Buffer
    decayed_keys: Buffer
    scores: Buffer
    decay: Buffer
    d_out: Buffer


class Pipeline(NamedTuple):
    """The circular buffer. Each field's first dimension is the stage."""

    tiles: Tiles
    full: Buffer  # each of the producer's 128 threads arrives once its copies into the stage have landed
    empty: Buffer  # one consumer thread arrives once the consumer has read the inputs and written the results


@gluon.jit
def new_tiles(COLUMNS: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(gl.bfloat16, (STAGES, TILE, COLUMNS), SHARED)


@gluon.jit
def new_pipeline() -> Pipeline:
    decay = gl.allocate_shared_memory(gl.float32, (STAGES, KP), PLAIN)
    tiles = Tiles(new_tiles(KP), new_tiles(KP), new_tiles(KP), new_tiles(TILE), decay, new_tiles(TILE))
    return Pipeline(tiles, new_barriers(STAGES, 128), new_barriers(STAGES, 1))


@gluon.jit
def locate(work: WorkTile, chunk: gl.tensor, HV: gl.constexpr) -> tuple[gl.tensor, ...]:
    """A chunk's first row in the workspace, first token, number of tokens, and index in [chunks, HV] tensors."""
    # The bound never applies. Without it Triton 3.9's LLVM gives each address a loop counter, and they spill.
    skipped = gl.minimum(chunk * TILE, work.segment.count)
    tile = (work.segment.first_chunk + chunk).to(gl.int64) * HV + work.head
    return work.first_row + skipped, work.segment.start + skipped, gl.minimum(work.segment.count - skipped, TILE), tile


@gluon.jit
def copy_rows(tile: gl.shared_memory_descriptor, pointer: gl.tensor, row: gl.tensor, count: gl.tensor) -> None:
    i, j = indices(TILE, KP, WIDE_ROWS)
    async_load(tile, pointer + row * KP + (i * KP + j), i < count)


@gluon.jit
def copy_scores(tile: gl.shared_memory_descriptor, pointer: gl.tensor, row: gl.tensor, count: gl.tensor) -> None:
    """The 16 × 16 blocks above the diagonal are zero-filled, and not read."""
    i, j = indices(TILE, TILE, ROWS)
    async_load(tile, pointer + row * TILE + (i * TILE + j), (i < count) & (j < (i // SUB_CHUNK + 1) * SUB_CHUNK))


@gluon.jit
def tiles_of(pipeline: Pipeline, stage: gl.tensor) -> Tiles:
    queries, w, decayed_keys, scores, decay, d_out = pipeline.tiles
    return Tiles(
        queries.index(stage),
        w.index(stage),
        decayed_keys.index(stage),
        scores.index(stage),
        decay.index(stage),
        d_out.index(stage),
    )


@gluon.jit
def fill_stage(
    pipeline: Pipeline,
    stage: gl.tensor,
    work: WorkTile,
    chunk: gl.tensor,
    terms: ChunkTerms,
    do: Strided,
    HV: gl.constexpr,
    V: gl.constexpr,
) -> None:
    row, first, count, tile = locate(work, chunk, HV)
    tiles = tiles_of(pipeline, stage)
    i, j = indices(TILE, TILE, ROWS)
    values, keys = work.first_value + j, gl.arange(0, KP, VECTOR)
    pointers = token_pointers(do, work.segment.batch, first + i, work.head) + values
    async_load(tiles.d_out, pointers, (i < count) & (values < V))
    async_load(tiles.decay, terms.decay + tile * KP + keys)
    copy_rows(tiles.queries, terms.queries, row, count)
    copy_rows(tiles.w, terms.w, row, count)
    copy_rows(tiles.decayed_keys, terms.decayed_keys, row, count)
    copy_scores(tiles.scores, terms.scores, row, count)
    # This thread arrives when its copies above have landed, which orders them before the consumer's reads.
    async_copy.mbarrier_arrive(pipeline.full.index(stage), increment_count=False)


@gluon.jit
def producer(
    pipeline: Pipeline,
    work: WorkTile,
    terms: ChunkTerms,
    do: Strided,
    d_v_new: gl.tensor,
    d_states: gl.tensor,
    HV: gl.constexpr,
    V: gl.constexpr,
    VP: gl.constexpr,
) -> None:
    """For each chunk: read the results out of its stage, refill the stage, and store them."""
    chunks = gl.cdiv(work.segment.count, TILE)
    for step in range(gl.minimum(chunks, STAGES)):
        fill_stage(pipeline, step, work, chunks - 1 - step, terms, do, HV, V)
    i, j = indices(TILE, TILE, ROWS)
    for step in range(chunks):
        stage, chunk = step % STAGES, chunks - 1 - step
        # Orders the consumer's writes of results before the loads below, and its reads of the stage before the refill.
        mbarrier.wait(pipeline.empty.index(stage), step // STAGES % 2)
        d_v_new_tile = pipeline.tiles.scores.index(stage).load(ROWS)
        d_state = pipeline.tiles.decayed_keys.index(stage).load(WIDE_ROWS)
        tl.debug_barrier()  # every producer warp has read the results before any overwrites them with the refill
        if step + STAGES < chunks:
            fill_stage(pipeline, stage, work, chunk - STAGES, terms, do, HV, V)
        row, _, count, tile = locate(work, chunk, HV)
        gl.store(d_v_new + (row * VP + work.first_value) + (i * VP + j), d_v_new_tile, i < count)
        values, keys = indices(TILE, KP, WIDE_ROWS)
        gl.store(d_states + (tile * VP + work.first_value) * KP + (values * KP + keys), d_state)


@gluon.jit
def state_place(work: WorkTile, V: gl.constexpr) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """The keys, the values and the mask of the program's tile of Sᵀ."""
    values, keys = indices(TILE, KP, WIDE_ACC)
    values += work.first_value
    return keys, values, (values < V) & (keys < KP)


@gluon.jit
def consumer(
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
        # Orders the producer's copies into the stage before the wgmmas and loads that read it.
        mbarrier.wait(pipeline.full.index(step % STAGES), step // STAGES % 2)
        terms = tiles_of(pipeline, step % STAGES)
        d_v_new_tile = start_matmul(transposed(terms.d_out), terms.scores)
        leaving = relabel(d_state.to(gl.bfloat16), LEFT)
        d_v_new_tile = warpgroup_mma(leaving, transposed(terms.decayed_keys), d_v_new_tile, is_async=True)
        d_state *= terms.decay.load(gl.SliceLayout(0, WIDE_ACC))[None, :]
        earlier = warpgroup_mma(transposed(terms.d_out), terms.queries, d_state, is_async=True)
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
    HV: gl.constexpr,
    VP: gl.constexpr,
) -> WorkTile:
    program, value_tile = gl.program_id(0) // (VP // TILE), gl.program_id(0) % (VP // TILE)
    segment, head = locate_segment(program // HV, segments, cu_seqlens, sequences, length, TILE), program % HV
    row = head_major_row(head, segment.batch, segment.start, cu_seqlens, sequences, length)
    return WorkTile(segment, head, row, value_tile * TILE)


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
    work = locate_work(segments, cu_seqlens, sequences, length, HV, VP)
    if (work.segment.before < 0) | (work.segment.after < 0):
        return
    pipeline = new_pipeline()
    gl.warp_specialize(
        [
            (consumer, (pipeline, work, d_final_state, d_initial_state, merged, V)),
            (producer, (pipeline, work, terms, do, d_v_new, d_states, HV, V, VP)),
        ],
        [4],
        [PRODUCER_REGISTERS],
    )
