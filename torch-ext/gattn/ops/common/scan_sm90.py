"""The two scans of `scan.py` for Hopper, in Gluon.

Four warps only move chunks between global memory and a ring of stages in shared memory. The other four carry the state,
and round one product's result while the next product runs. They leave their results in tiles that they are done with.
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
from .fragments_sm90 import LEFT, PRODUCT, WIDE_LEFT, WIDE_PRODUCT, WIDE_ROWS, indices, relabel
from .segments import Segment, Segments, locate_segment
from .solve import BLOCK
from .states import load_start
from .workspace import TILE, ChunkTerms

KP = gl.constexpr(128)
STAGES = gl.constexpr(3)  # they fill the shared memory
COPIER_REGISTERS = gl.constexpr(232)


class Ring(NamedTuple):
    terms: ChunkTerms
    tokens: Buffer  # v, or the output's gradient
    filled: Buffer  # a barrier for each stage
    emptied: Buffer


class Walk(NamedTuple):
    """What one program scans."""

    segment: Segment
    head: gl.tensor
    first_row: gl.tensor  # in the workspace
    first_value: gl.tensor


@gluon.jit
def new_tiles(COLUMNS: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(gl.bfloat16, (STAGES, TILE, COLUMNS), SHARED)


@gluon.jit
def new_ring() -> Ring:
    decay = gl.allocate_shared_memory(gl.float32, (STAGES, KP), PLAIN)
    terms = ChunkTerms(new_tiles(KP), new_tiles(KP), new_tiles(KP), new_tiles(TILE), new_tiles(TILE), decay)
    return Ring(terms, new_tiles(TILE), new_barriers(STAGES, 128), new_barriers(STAGES, 1))


@gluon.jit
def locate(walk: Walk, chunk: gl.tensor, CHUNK: gl.constexpr, HV: gl.constexpr) -> tuple[gl.tensor, ...]:
    """A chunk's first row in the workspace, first token, number of tokens, and tile among those kept by slot."""
    # The bound never applies. Without it Triton 3.9's LLVM gives each address a loop counter, and they spill.
    skipped = gl.minimum(chunk * CHUNK, walk.segment.count)
    tile = (walk.segment.first_slot + chunk).to(gl.int64) * HV + walk.head
    return walk.first_row + skipped, walk.segment.start + skipped, gl.minimum(walk.segment.count - skipped, CHUNK), tile


@gluon.jit
def copy_rows(tile: gl.shared_memory_descriptor, pointer: gl.tensor, row: gl.tensor, count: gl.tensor) -> None:
    i, j = indices(TILE, KP, WIDE_ROWS)
    async_load(tile, pointer + row * KP + (i * KP + j), i < count)


@gluon.jit
def copy_triangle(
    tile: gl.shared_memory_descriptor, pointer: gl.tensor, row: gl.tensor, count: gl.tensor, LOWER: gl.constexpr
) -> None:
    """The blocks that are all zeros are not read."""
    i, j = indices(TILE, TILE, ROWS)
    needed = j < (i // BLOCK + 1) * BLOCK if LOWER else j >= i // BLOCK * BLOCK
    async_load(tile, pointer + row * TILE + (i * TILE + j), (i < count) & needed)


@gluon.jit
def fill_stage(
    ring: Ring,
    stage: gl.tensor,
    walk: Walk,
    chunk: gl.tensor,
    terms: ChunkTerms,
    x: Strided,
    REVERSE: gl.constexpr,
    CHUNK: gl.constexpr,
    HV: gl.constexpr,
    V: gl.constexpr,
) -> None:
    row, first, count, tile = locate(walk, chunk, CHUNK, HV)
    i, j = indices(TILE, TILE, ROWS)
    values, keys = walk.first_value + j, gl.arange(0, KP, gl.BlockedLayout([1], [32], [4], [0]))
    pointers = token_pointers(x, walk.segment.batch, first + i, walk.head) + values
    async_load(ring.tokens.index(stage), pointers, (i < count) & (values < V))
    async_load(ring.terms.decay.index(stage), terms.decay + tile * KP + keys)
    copy_rows(ring.terms.queries.index(stage), terms.queries, row, count)
    copy_rows(ring.terms.readers.index(stage), terms.readers, row, count)
    copy_rows(ring.terms.writers.index(stage), terms.writers, row, count)
    copy_triangle(ring.terms.scores.index(stage), terms.scores, row, count, True)
    if not REVERSE:
        copy_triangle(ring.terms.inverse.index(stage), terms.inverse, row, count, False)
    async_copy.mbarrier_arrive(ring.filled.index(stage), increment_count=False)


@gluon.jit
def copy_chunks(
    ring: Ring,
    walk: Walk,
    terms: ChunkTerms,
    x: Strided,
    o: Strided,
    errors: gl.tensor,
    states: gl.tensor,
    REVERSE: gl.constexpr,
    CHUNK: gl.constexpr,
    HV: gl.constexpr,
    V: gl.constexpr,
    VP: gl.constexpr,
) -> None:
    """Take the results out of each stage that comes back, refill it, and store them. Any result may be None."""
    chunks = gl.cdiv(walk.segment.count, CHUNK)
    for step in range(gl.minimum(chunks, STAGES)):
        fill_stage(ring, step, walk, chunks - 1 - step if REVERSE else step, terms, x, REVERSE, CHUNK, HV, V)
    i, j = indices(TILE, TILE, ROWS)
    for step in range(chunks):
        stage, chunk = step % STAGES, chunks - 1 - step if REVERSE else step
        mbarrier.wait(ring.emptied.index(stage), step // STAGES % 2)
        if o is not None:
            out = ring.tokens.index(stage).load(ROWS)
        if errors is not None:
            error = (ring.terms.scores if REVERSE else ring.terms.inverse).index(stage).load(ROWS)
            state = (ring.terms.writers if REVERSE else ring.terms.readers).index(stage).load(WIDE_ROWS)
        tl.debug_barrier()
        if step + STAGES < chunks:
            fill_stage(
                ring, stage, walk, chunk - STAGES if REVERSE else chunk + STAGES, terms, x, REVERSE, CHUNK, HV, V
            )
        row, first, count, tile = locate(walk, chunk, CHUNK, HV)
        if o is not None:
            values = walk.first_value + j
            gl.store(
                token_pointers(o, walk.segment.batch, first + i, walk.head) + values, out, (i < count) & (values < V)
            )
        if errors is not None:
            gl.store(errors + (row * VP + walk.first_value) + (i * VP + j), error, i < count)
            state_values, keys = indices(TILE, KP, WIDE_ROWS)
            gl.store(states + (tile * VP + walk.first_value) * KP + (state_values * KP + keys), state)


@gluon.jit
def take_stage(ring: Ring, step: gl.tensor) -> tuple[ChunkTerms, gl.shared_memory_descriptor]:
    stage, terms = step % STAGES, ring.terms
    mbarrier.wait(ring.filled.index(stage), step // STAGES % 2)
    tiles = ChunkTerms(
        terms.queries.index(stage),
        terms.readers.index(stage),
        terms.writers.index(stage),
        terms.scores.index(stage),
        terms.inverse.index(stage),
        terms.decay.index(stage),
    )
    return tiles, ring.tokens.index(stage)


@gluon.jit
def transposed(tile: gl.shared_memory_descriptor) -> gl.shared_memory_descriptor:
    return tile.permute((1, 0))


@gluon.jit
def start_product(left: gl.tensor, right: gl.shared_memory_descriptor) -> gl.tensor:
    return warpgroup_mma(left, right, gl.zeros((TILE, TILE), gl.float32, PRODUCT), use_acc=False, is_async=True)


@gluon.jit
def state_place(walk: Walk, V: gl.constexpr) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """The keys, the values and the mask of the program's share of Sᵀ."""
    values, keys = indices(TILE, KP, WIDE_PRODUCT)
    values += walk.first_value
    return keys, values, (values < V) & (keys < KP)


@gluon.jit
def carry_state(
    ring: Ring,
    walk: Walk,
    initial_state: StridedState,
    final_state: StridedState,
    merged: StridedState,
    RECORDED: gl.constexpr,
    CHUNK: gl.constexpr,
    V: gl.constexpr,
) -> None:
    keys, values, in_state = state_place(walk, V)
    state = load_start(initial_state, merged, walk.segment, walk.head, keys, values, in_state)
    for step in range(gl.cdiv(walk.segment.count, CHUNK)):
        terms, value = take_stage(ring, step)
        error = start_product(transposed(value), terms.inverse)
        entering = relabel(state.to(gl.bfloat16), LEFT)
        error = warpgroup_mma(entering, transposed(terms.readers), error, is_async=True)
        out = start_product(entering, transposed(terms.queries))
        state *= terms.decay.load(gl.SliceLayout(0, WIDE_PRODUCT))[None, :]
        error = warpgroup_mma_wait(1, deps=[error]).to(gl.bfloat16)
        narrow_error, wide_error = relabel(error, LEFT), relabel(error, WIDE_LEFT)
        out = warpgroup_mma(narrow_error, transposed(terms.scores), out, is_async=True)
        next_state = warpgroup_mma(wide_error, terms.writers, state, is_async=True)
        tl.debug_barrier()  # every warp has its errors
        if RECORDED:
            terms.readers.store(entering)
            transposed(terms.inverse).store(error)
        out, _, _ = warpgroup_mma_wait(1, deps=[out, entering, narrow_error])
        transposed(value).store(out.to(gl.bfloat16))
        state, _ = warpgroup_mma_wait(0, deps=[next_state, wide_error])
        arrive_together(ring.emptied.index(step % STAGES))
    if final_state is not None:
        pointers = state_pointers(final_state, walk.segment.n, walk.head, keys, values)
        gl.store(pointers, state, in_state & (walk.segment.after == 0))


@gluon.jit
def carry_gradient(
    ring: Ring,
    walk: Walk,
    d_final_state: StridedState,
    d_initial_state: StridedState,
    merged: StridedState,
    V: gl.constexpr,
) -> None:
    keys, values, in_state = state_place(walk, V)
    d_state = load_start(d_final_state, merged, walk.segment, walk.head, keys, values, in_state)
    for step in range(gl.cdiv(walk.segment.count, TILE)):
        terms, d_out = take_stage(ring, step)
        d_error = start_product(transposed(d_out), terms.scores)
        leaving = relabel(d_state.to(gl.bfloat16), LEFT)
        d_error = warpgroup_mma(leaving, transposed(terms.writers), d_error, is_async=True)
        d_state *= terms.decay.load(gl.SliceLayout(0, WIDE_PRODUCT))[None, :]
        earlier = warpgroup_mma(transposed(d_out), terms.queries, d_state, is_async=True)
        d_error, leaving = warpgroup_mma_wait(1, deps=[d_error, leaving])
        d_error = relabel(d_error.to(gl.bfloat16), WIDE_LEFT)
        earlier = warpgroup_mma(d_error, terms.readers, earlier, is_async=True)
        tl.debug_barrier()  # every warp has its errors' gradient
        terms.writers.store(leaving)
        transposed(terms.scores).store(d_error)
        d_state, _ = warpgroup_mma_wait(0, deps=[earlier, d_error])
        arrive_together(ring.emptied.index(step % STAGES))
    if d_initial_state is not None:
        pointers = state_pointers(d_initial_state, walk.segment.n, walk.head, keys, values)
        gl.store(pointers, d_state, in_state & (walk.segment.before == 0))


@gluon.jit
def locate_walk(
    segments: Segments,
    cu_seqlens: gl.tensor,
    sequences: gl.tensor,
    length: gl.tensor,
    CHUNK: gl.constexpr,
    HV: gl.constexpr,
    VP: gl.constexpr,
) -> Walk:
    program, part = gl.program_id(0) // (VP // TILE), gl.program_id(0) % (VP // TILE)
    segment, head = locate_segment(program // HV, segments, cu_seqlens, sequences, length, CHUNK), program % HV
    return Walk(
        segment, head, head_major_row(head, segment.batch, segment.start, cu_seqlens, sequences, length), part * TILE
    )


@gluon.jit(do_not_specialize=["sequences", "length"])
def scan_sm90_kernel(
    terms: ChunkTerms,
    v: Strided,
    o: Strided,
    initial_state: StridedState,
    final_state: StridedState,
    errors: gl.tensor,
    states: gl.tensor,
    segments: Segments,
    merged: StridedState,
    cu_seqlens: gl.tensor,
    sequences: gl.tensor,
    length: gl.tensor,
    CHUNK: gl.constexpr,
    HV: gl.constexpr,
    V: gl.constexpr,
    VP: gl.constexpr,
) -> None:
    walk = locate_walk(segments, cu_seqlens, sequences, length, CHUNK, HV, VP)
    if (walk.segment.before < 0) | (walk.segment.after < 0):
        return
    ring = new_ring()
    gl.warp_specialize(
        [
            (carry_state, (ring, walk, initial_state, final_state, merged, errors is not None, CHUNK, V)),
            (copy_chunks, (ring, walk, terms, v, o, errors, states, False, CHUNK, HV, V, VP)),
        ],
        [4],
        [COPIER_REGISTERS],
    )


@gluon.jit(do_not_specialize=["sequences", "length"])
def scan_backward_sm90_kernel(
    terms: ChunkTerms,
    do: Strided,
    d_final_state: StridedState,
    d_initial_state: StridedState,
    d_errors: gl.tensor,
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
    walk = locate_walk(segments, cu_seqlens, sequences, length, TILE, HV, VP)
    if (walk.segment.before < 0) | (walk.segment.after < 0):
        return
    ring = new_ring()
    gl.warp_specialize(
        [
            (carry_gradient, (ring, walk, d_final_state, d_initial_state, merged, V)),
            (copy_chunks, (ring, walk, terms, do, None, d_errors, d_states, True, TILE, HV, V, VP)),
        ],
        [4],
        [COPIER_REGISTERS],
    )
