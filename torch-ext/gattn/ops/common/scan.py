"""The chunk scan of the WY form, which carries the state from chunk to chunk, and the reverse scan for its gradient.

A family's token-parallel stage turns each chunk into `ChunkTerms` (see `workspace.py`). What is left is serial:

    v_new = T v + w S;    o = queries S + scores v_new;    S ← decay ⊙ S + decayed_keysᵀ v_new

A program takes one sequence or segment, one head and a tile of BV value channels. It holds Sᵀ [BV, KP] in registers,
and loops over the chunks.

The kernels compute the transpose of each equation. S and v_new are then always the left operand of a matmul, which
the tensor cores take from registers, so nothing on the serial path goes through shared memory.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..utils.card import current_card
from ..utils.launch import launch
from ..utils.sequences import head_major_row
from ..utils.tiles import (
    Strided,
    StridedState,
    load_tokens,
    state_pointers,
    strided,
    to_operand,
    token_pointers,
)
from .inputs import DeltaInputs
from .segments import Segment, Segments, count_segments, locate_segment
from .states import ScanStates, load_scan_start, load_start, save_state, store_final_state
from .workspace import TILE, ChunkTerms, Workspace, load_rows, new_rows, operand_type, padded_keys, padded_values


class ScanShape(NamedTuple):
    value_block: int  # with the warps, such that the state stays in registers
    warps: int
    stages: tuple[tuple[int, int], ...]  # for `Card.first_fitting`: KiB of shared memory, and pipeline stages


# By the terms' bytes per element, and KP. Fewer than 64 value channels take `mma.sync`, which is the faster in tf32.
# A stage holds one chunk. Three fill Hopper's shared memory, and with two the scan takes about 1.4 times as long.
SHAPES = {
    (2, 64): ScanShape(64, 4, ((163, 3), (99, 2))),
    (2, 128): ScanShape(64, 4, ((163, 3), (99, 2))),
    (2, 256): ScanShape(32, 8, ((163, 2), (99, 1))),
    (4, 64): ScanShape(32, 8, ((163, 2), (99, 1))),
    (4, 128): ScanShape(32, 8, ((227, 2), (99, 1))),
    (4, 256): ScanShape(16, 8, ((99, 1),)),
}
LONGEST_RUN = tl.constexpr(128)  # in chunks: how far a scan looks ahead for the next state to save


class Segmentation(NamedTuple):
    """What a scan needs to run the segments of a sequence in parallel."""

    segments: Segments
    states: StridedState  # by row: the state that each segment starts from, or in reverse its last state's gradient


def scan_shape(inputs: DeltaInputs) -> ScanShape:
    return SHAPES[operand_type(inputs).itemsize, padded_keys(inputs.q.shape[3])]


def scan_programs(inputs: DeltaInputs) -> int:
    """For one sequence or segment."""
    return inputs.v.shape[2] * (padded_values(inputs.v.shape[3]) // scan_shape(inputs).value_block)


def count_stages(shape: ScanShape) -> int:
    card = current_card()
    stages = card.first_fitting(*shape.stages)
    return min(stages, 2) if card.mma == "tcgen05" and shape == SHAPES[2, 128] else stages  # it needs more buffers


def scan_config(inputs: DeltaInputs) -> dict[str, int]:
    key_size, (heads, value_size), shape = inputs.q.shape[3], inputs.v.shape[2:], scan_shape(inputs)
    return {
        "HV": heads,
        "K": key_size,
        "V": value_size,
        "KP": padded_keys(key_size),
        "VP": padded_values(value_size),
        "BV": shape.value_block,
        "STAGES": count_stages(shape),
        "num_warps": shape.warps,
        "maxnreg": 255,  # left to itself, ptxas answers a spill by falling back to 32 registers
    }


def scan(
    inputs: DeltaInputs,
    workspace: Workspace,
    o: Tensor | None,
    states: ScanStates,
    segments: Segments | None,
    chunk: int,
) -> None:
    """Write those that are given of o, the final and the saved states, and the record's v_new and states."""
    sequences, record = inputs.sequences, workspace.record
    launch(scan_kernel, count_segments(sequences, segments) * scan_programs(inputs))(
        workspace.terms,
        strided(inputs.v),
        None if o is None else strided(o),
        states,
        *((None, None) if record is None else (record.v_new, record.states)),
        segments,
        *sequences.kernel_arguments,
        CHUNK=chunk,
        **scan_config(inputs),
    )


def scan_backward(
    inputs: DeltaInputs,
    terms: ChunkTerms,
    do: Strided,
    d_final_state: Tensor | None,
    d_initial_state: Tensor | None,
    segmentation: Segmentation | None,
) -> tuple[Tensor, Tensor]:
    """The gradients of v_new and of each chunk's last state, laid out as in the record, and any `d_initial_state`."""
    sequences, (chunks, heads, key_columns) = inputs.sequences, terms.decay.shape
    d_v_new = new_rows(inputs, padded_values(inputs.v.shape[3]))
    d_states = d_v_new.new_empty(chunks, heads, d_v_new.shape[2], key_columns)
    segments, merged = segmentation or (None, None)
    launch(scan_backward_kernel, count_segments(sequences, segments) * scan_programs(inputs))(
        terms,
        do,
        inputs.strided_state(d_final_state),
        inputs.strided_state(d_initial_state),
        d_v_new,
        d_states,
        segments,
        merged,
        *sequences.kernel_arguments,
        **scan_config(inputs),
    )
    return d_v_new, d_states


@triton.jit
def scan_segment(
    state: tl.tensor,
    terms: ChunkTerms,
    v: Strided,
    o: Strided,
    v_new: tl.tensor,
    states: tl.tensor,
    segment: Segment,
    first_row: tl.tensor,
    head: tl.tensor,
    values: tl.tensor,
    CHUNK: tl.constexpr,
    HV: tl.constexpr,
    V: tl.constexpr,
    VP: tl.constexpr,
    STAGES: tl.constexpr,
    SUM_APART: tl.constexpr = False,
) -> tl.tensor:
    """Carry Sᵀ [values, KP] over a segment. Channels from V on have the value 0. o, v_new and states may each be None.

    An MMA truncates each addend to about the precision of the largest, so tiny updates to a large accumulator are lost.
    With SUM_APART, a chunk's update is summed in an accumulator of its own and then added to the state in fp32, which
    takes a second tile of registers. The interpreter shows the loss only with the tests' `truncating_dot`.
    """
    operand: tl.constexpr = terms.queries.dtype.element_ty
    KP: tl.constexpr = state.shape[1]
    t, keys = tl.arange(0, TILE)[:, None], tl.arange(0, KP)[None, :]
    for chunk in tl.range(0, tl.cdiv(segment.count, CHUNK), num_stages=STAGES):
        row, tokens = first_row + chunk * CHUNK, segment.start + chunk * CHUNK + t
        tile = (segment.first_chunk + chunk).to(tl.int64) * HV + head
        valid = t < tl.minimum(segment.count - chunk * CHUNK, CHUNK)
        in_values = valid & (values < V)[None, :]

        entering = to_operand(state, operand)
        if states is not None:
            tl.store(states + tile * (VP * KP) + (values[:, None] * KP + keys), entering)
        value = to_operand(load_tokens(v, segment.batch, tokens, head, values[None, :], in_values), operand)
        v_new_tile = tl.dot(value.T, load_rows(terms.ut_transform, row, valid, TILE))
        v_new_tile = tl.dot(entering, load_rows(terms.w, row, valid, KP).T, v_new_tile)
        if o is not None:
            out = tl.dot(entering, load_rows(terms.queries, row, valid, KP).T)
        decay = tl.load(terms.decay + tile * KP + tl.arange(0, KP))[None, :]
        if not SUM_APART:
            state *= decay
        v_new_tile = to_operand(v_new_tile, operand)
        if o is not None:
            out = tl.dot(v_new_tile, load_rows(terms.scores, row, valid, TILE).T, out)
        decayed_keys = load_rows(terms.decayed_keys, row, valid, KP)
        if SUM_APART:
            state = tl.fma(state, decay, tl.dot(v_new_tile, decayed_keys))
        else:
            state = tl.dot(v_new_tile, decayed_keys, state)
        if v_new is not None:
            tl.store(v_new + row * VP + (t * VP + values[None, :]), v_new_tile.T, mask=valid)
        if o is not None:
            out = out.to(o.data.dtype.element_ty).T
            tl.store(token_pointers(o, segment.batch, tokens, head) + values[None, :], out, mask=in_values)
    return state


@triton.jit
def run_until_saved(states: ScanStates, segment: Segment, first: tl.tensor, CHUNK: tl.constexpr) -> Segment:
    """A segment's chunks from number `first` up to the next one whose state is saved, and LONGEST_RUN at most."""
    chunk_index, skipped, ahead = segment.first_chunk + first, first * CHUNK, 1 + tl.arange(0, LONGEST_RUN)
    rows = tl.load(states.saved_rows + chunk_index + ahead, mask=ahead * CHUNK < segment.count - skipped, other=-1)
    count = tl.minimum(tl.min(tl.where(rows >= 0, ahead, LONGEST_RUN)) * CHUNK, segment.count - skipped)
    return Segment(
        segment.n,
        segment.batch,
        segment.start + skipped,
        count,
        chunk_index,
        segment.before,
        segment.after,
        segment.summarised,
        segment.row,
    )


@triton.jit
def scan_segment_backward(
    d_state: tl.tensor,
    terms: ChunkTerms,
    do: Strided,
    d_v_new: tl.tensor,
    d_states: tl.tensor,
    segment: Segment,
    first_row: tl.tensor,
    head: tl.tensor,
    values: tl.tensor,
    HV: tl.constexpr,
    V: tl.constexpr,
    VP: tl.constexpr,
    STAGES: tl.constexpr,
) -> tl.tensor:
    """d_v_new = scoresᵀ do + decayed_keys dS;    dS ← decay ⊙ dS + queriesᵀ do + wᵀ d_v_new"""
    operand: tl.constexpr = terms.queries.dtype.element_ty
    KP: tl.constexpr = d_state.shape[1]
    t, keys = tl.arange(0, TILE)[:, None], tl.arange(0, KP)[None, :]
    chunks = tl.cdiv(segment.count, TILE)
    for step in tl.range(0, chunks, num_stages=STAGES):
        chunk = chunks - 1 - step
        row, tokens = first_row + chunk * TILE, segment.start + chunk * TILE + t
        tile = (segment.first_chunk + chunk).to(tl.int64) * HV + head
        valid = t < segment.count - chunk * TILE
        in_values = valid & (values < V)[None, :]

        leaving = to_operand(d_state, operand)
        if d_states is not None:
            tl.store(d_states + tile * (VP * KP) + (values[:, None] * KP + keys), leaving)
        d_out = to_operand(load_tokens(do, segment.batch, tokens, head, values[None, :], in_values), operand).T
        d_v_new_tile = tl.dot(d_out, load_rows(terms.scores, row, valid, TILE))
        d_v_new_tile = tl.dot(leaving, load_rows(terms.decayed_keys, row, valid, KP).T, d_v_new_tile)
        d_state *= tl.load(terms.decay + tile * KP + tl.arange(0, KP))[None, :]
        d_v_new_tile = to_operand(d_v_new_tile, operand)
        d_state = tl.dot(d_out, load_rows(terms.queries, row, valid, KP), d_state)
        d_state = tl.dot(d_v_new_tile, load_rows(terms.w, row, valid, KP), d_state)
        if d_v_new is not None:
            tl.store(d_v_new + row * VP + (t * VP + values[None, :]), d_v_new_tile.T, mask=valid)
    return d_state


@triton.jit(do_not_specialize=["sequences", "length"])
def scan_kernel(
    terms: ChunkTerms,
    v: Strided,
    o: Strided,
    states: ScanStates,
    v_new: tl.tensor,
    chunk_states: tl.tensor,
    segments: Segments,
    cu_seqlens: tl.tensor,
    sequences: tl.tensor,
    length: tl.tensor,
    CHUNK: tl.constexpr,
    HV: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    KP: tl.constexpr,
    VP: tl.constexpr,
    BV: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    program, value_tile = tl.program_id(0) // (VP // BV), tl.program_id(0) % (VP // BV)
    segment, head = locate_segment(program // HV, segments, cu_seqlens, sequences, length, CHUNK), program % HV
    if (segment.before < 0) | (segment.after < 0):
        return
    row = head_major_row(head, segment.batch, segment.start, cu_seqlens, sequences, length)
    keys, values = tl.arange(0, KP)[None, :], value_tile * BV + tl.arange(0, BV)
    in_state = (values < V)[:, None] & (keys < K)
    state = load_scan_start(states, segment, head, keys, values[:, None], in_state)
    if not states.SAVES:
        state = scan_segment(
            state, terms, v, o, v_new, chunk_states, segment, row, head, values, CHUNK, HV, V, VP, STAGES
        )
    else:
        # Storing an fp32 tile takes shared memory, which the pipelined loop's stages fill. So it ends at each save.
        done = 0
        while done < tl.cdiv(segment.count, CHUNK):
            run, first_row = run_until_saved(states, segment, done, CHUNK), row + done * CHUNK
            save_state(states, state, run.first_chunk, head, keys, values[:, None], in_state)
            state = scan_segment(
                state, terms, v, o, v_new, chunk_states, run, first_row, head, values, CHUNK, HV, V, VP, STAGES
            )
            done += tl.cdiv(run.count, CHUNK)
    store_final_state(states, state, segment, head, keys, values[:, None], in_state)


@triton.jit(do_not_specialize=["sequences", "length"])
def scan_backward_kernel(
    terms: ChunkTerms,
    do: Strided,
    d_final_state: StridedState,
    d_initial_state: StridedState,
    d_v_new: tl.tensor,
    d_states: tl.tensor,
    segments: Segments,
    merged: StridedState,
    cu_seqlens: tl.tensor,
    sequences: tl.tensor,
    length: tl.tensor,
    HV: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    KP: tl.constexpr,
    VP: tl.constexpr,
    BV: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    program, value_tile = tl.program_id(0) // (VP // BV), tl.program_id(0) % (VP // BV)
    segment, head = locate_segment(program // HV, segments, cu_seqlens, sequences, length, TILE), program % HV
    if (segment.before < 0) | (segment.after < 0):
        return
    row = head_major_row(head, segment.batch, segment.start, cu_seqlens, sequences, length)
    keys, values = tl.arange(0, KP)[None, :], value_tile * BV + tl.arange(0, BV)
    in_state = (values < V)[:, None] & (keys < K)
    d_state = load_start(d_final_state, merged, segment, head, keys, values[:, None], in_state)
    d_state = scan_segment_backward(
        d_state, terms, do, d_v_new, d_states, segment, row, head, values, HV, V, VP, STAGES
    )
    if d_initial_state is not None:
        pointers = state_pointers(d_initial_state, segment.n, head, keys, values[:, None])
        tl.store(pointers, d_state, mask=in_state & (segment.before == 0))
