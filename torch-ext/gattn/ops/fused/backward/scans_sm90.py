"""The backward's two scans. They are the fused forward (`fused/kernel_sm90.py`) with other consumers.

The *recompute* makes each chunk's v_new and first state again. It needs no queries, and the loader stores v_new as o.

The *reverse scan* carries dSᵀ from the last chunk to the first. The loader brings do in place of v, and stores dv as o.
With the gradient dS of the state that leaves a chunk, the transpose of each equation of `Tiles` is:

    d_v_new = scoresᵀ do + write ⊙ keys dS;    dv = Tᵀ d_v_new
    dS ← decay ⊙ dS + queriesᵀ (query ⊙ do) + read_keysᵀ (read ⊙ dv)
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from ...common.fragments_sm90 import (
    ACC,
    LEFT,
    accumulator_layout,
    as_columns,
    in_halves,
    narrow,
    relabel,
    start_matmul,
    transposed,
    widen,
)
from ...common.segments import Segments
from ...common.states import ScanStates, load_state
from ...common.workspace import TILE, CompactTerms
from ...utils.sharing_sm90 import arrive_together
from ...utils.tiles import Strided, state_pointers
from ..arguments import TokenInputs
from ..consumer_sm90 import as_update, record_state, start_v_new, state_place, store_summary
from ..kernel_sm90 import is_padding, locate_work, run_warpgroups
from ..pipeline_sm90 import Pipeline, WorkTile, buffer_of, count_chunks, factors_of, locate, tiles_of, wait_for


@gluon.jit
def load_first(
    states: ScanStates,
    is_given: gl.tensor,
    is_merged: gl.tensor,
    work: WorkTile,
    first_value: gl.tensor,
    VARIANT: gl.constexpr,
) -> gl.tensor:
    """What a scan starts from: the caller's tile for its sequence, the merge's for its segment, or zeros."""
    keys, values, in_state = state_place(first_value, VARIANT)
    tile = load_state(states.initial, work.segment.n, work.head, keys, values, in_state & is_given)
    return tile + load_state(states.merged, work.segment.row, work.head, keys, values, in_state & is_merged)


@gluon.jit
def recompute_consumer(
    pipeline: Pipeline,
    work: WorkTile,
    states: ScanStates,
    is_merged: gl.tensor,
    chunk_states: gl.tensor,
    HALF: gl.constexpr,
    VARIANT: gl.constexpr,
) -> None:
    first_value = work.first_value + HALF * TILE
    state = load_first(states, ~is_merged, is_merged, work, first_value, VARIANT)
    for chunk in range(count_chunks(work, VARIANT)):
        tiles, factors = tiles_of(pipeline, chunk), factors_of(pipeline, chunk)
        value_tile = transposed(in_halves(tiles.v).index(HALF))
        entering = narrow(state)
        record_state(chunk_states, entering, locate(work, chunk, VARIANT), first_value, VARIANT)
        wait_for(pipeline.full, chunk)  # orders the loader's and the producer's writes before the reads here

        entering = relabel(entering, LEFT)
        prediction = start_matmul(entering, transposed(tiles.read_keys))
        read = as_columns(factors.read)
        prediction, _ = warpgroup_mma_wait(0, deps=[prediction, entering])
        v_new, residual = start_v_new(tiles, narrow(widen(value_tile.load(ACC)) + prediction * read))
        state *= factors.decay.load(gl.SliceLayout(0, accumulator_layout(VARIANT.KP)))[None, :]
        write = as_columns(factors.write)
        v_new, _ = warpgroup_mma_wait(0, deps=[v_new, residual])

        written = as_update(v_new * write, VARIANT.KP)
        next_state = warpgroup_mma(written, tiles.keys, state, is_async=True)
        value_tile.store(narrow(v_new))
        state, _ = warpgroup_mma_wait(0, deps=[next_state, written])
        arrive_together(buffer_of(pipeline.empty, chunk))


@gluon.jit(do_not_specialize=["sequences", "length"])
def fused_recompute_kernel(
    inputs: TokenInputs,  # without queries
    terms: CompactTerms,
    v_new: Strided,
    chunk_states: gl.tensor,
    states: ScanStates,
    segments: Segments,
    cu_seqlens: gl.tensor,
    sequences: gl.tensor,
    length: gl.tensor,
    VARIANT: gl.constexpr,
) -> None:
    """All segments at once, from the states that the forward's merge gave them."""
    if is_padding(segments, cu_seqlens, sequences, length, VARIANT):
        return
    work, exists = locate_work(segments, cu_seqlens, sequences, length, True, VARIANT)
    is_merged = work.segment.summarised
    if segments is not None:
        is_merged &= work.segment.before >= segments.leads
    if exists:
        run_warpgroups(inputs, terms, work, recompute_consumer, (states, is_merged, chunk_states), VARIANT, v_new)


@gluon.jit
def reverse_consumer(
    pipeline: Pipeline,
    work: WorkTile,
    states: ScanStates,
    offsets: gl.tensor,
    d_states: gl.tensor,
    is_given: gl.tensor,
    summarising: gl.tensor,
    HALF: gl.constexpr,
    VARIANT: gl.constexpr,
) -> None:
    first_value = work.first_value + HALF * TILE
    d_state = load_first(states, is_given, ~(is_given | summarising), work, first_value, VARIANT)
    for step in range(count_chunks(work, VARIANT)):
        tiles, factors = tiles_of(pipeline, step), factors_of(pipeline, step)
        value_tile = transposed(in_halves(tiles.v).index(HALF))
        leaving = narrow(d_state)
        if is_given | ~summarising:
            record_state(d_states, leaving, locate(work, step, VARIANT), first_value, VARIANT)
        wait_for(pipeline.full, step)  # orders the loader's and the producer's writes before the reads here

        leaving = relabel(leaving, LEFT)
        d_written = start_matmul(leaving, transposed(tiles.keys))
        write = as_columns(factors.write)
        d_written, _ = warpgroup_mma_wait(0, deps=[d_written, leaving])
        d_out = relabel(value_tile.load(ACC), LEFT)
        d_v_new = warpgroup_mma(d_out, tiles.scores, d_written * write, is_async=True)
        d_state *= factors.decay.load(gl.SliceLayout(0, accumulator_layout(VARIANT.KP)))[None, :]
        d_v_new, d_out = warpgroup_mma_wait(0, deps=[d_v_new, d_out])

        d_v_new = relabel(narrow(d_v_new), LEFT)
        d_query = as_update(widen(relabel(d_out, ACC)) * as_columns(factors.query), VARIANT.KP)
        dv = start_matmul(d_v_new, transposed(tiles.ut_transform))
        earlier = warpgroup_mma(d_query, tiles.queries, d_state, is_async=True)
        dv, _ = warpgroup_mma_wait(1, deps=[dv, d_v_new])
        value_tile.store(narrow(dv))
        d_read = as_update(dv * as_columns(factors.read), VARIANT.KP)
        earlier = warpgroup_mma(d_read, tiles.read_keys, earlier, is_async=True)
        d_state, _, _ = warpgroup_mma_wait(0, deps=[earlier, d_query, d_read])
        arrive_together(buffer_of(pipeline.empty, step))
    if offsets is not None and summarising:
        store_summary(offsets, d_state, work, first_value, VARIANT.V, VARIANT)
    elif states.final is not None and work.segment.before == 0:
        keys, values, in_state = state_place(first_value, VARIANT)
        gl.store(state_pointers(states.final, work.segment.n, work.head, keys, values), d_state, in_state)


@gluon.jit(do_not_specialize=["is_first_pass", "sequences", "length"])
def fused_reverse_kernel(
    inputs: TokenInputs,  # with do as v
    terms: CompactTerms,
    dv: Strided,
    d_states: gl.tensor,
    gate_vectors: gl.tensor,  # None with `terms`
    states: ScanStates,  # of gradients, and in reverse: `initial` is the final states', and `final` the initial ones'
    offsets: gl.tensor,  # None without segments
    is_first_pass: gl.tensor,
    segments: Segments,
    cu_seqlens: gl.tensor,
    sequences: gl.tensor,
    length: gl.tensor,
    VARIANT: gl.constexpr,
) -> None:
    """With segments it runs twice, around the merge. One compiled kernel serves both passes.

    The first makes the reverse offsets (see `common/summary.py`), and stores nothing else but for a leading segment.
    The second scans every sequence or segment that does not lead.
    """
    if states.final is None and is_padding(segments, cu_seqlens, sequences, length, VARIANT):
        return
    work, exists = locate_work(segments, cu_seqlens, sequences, length, True, VARIANT)
    is_given, summarising, first_stored = ~work.segment.summarised, work.head < 0, 0
    if segments is not None:
        leads, summarising = work.segment.summarised & (work.segment.after < segments.leads), is_first_pass != 0
        exists &= gl.where(summarising, work.segment.summarised & (work.segment.before >= segments.leads), ~leads)
        is_given |= leads
        first_stored = gl.where(summarising & ~leads, count_chunks(work, VARIANT), 0)
    if exists:
        run_warpgroups(
            inputs,
            terms,
            work,
            reverse_consumer,
            (states, offsets, d_states, is_given, summarising),
            VARIANT,
            dv,
            first_stored,
            gate_vectors,
        )
