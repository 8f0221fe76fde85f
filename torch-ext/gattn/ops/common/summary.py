"""Each segment's *summary*: the affine map S_out = transition [K, K] S_in + offset [K, V], from the scan's own loops.

From the state [0 | I] with the values [v | 0], the scan ends in [offset | transition]. The gradient of a segment's
first state is transitionᵀ (that of its last) plus a *reverse offset*, which the reverse scan makes from zero.

A program takes one segment, one head and a tile of BV columns.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..utils.launch import launch
from ..utils.sequences import head_major_row
from ..utils.tiles import Strided, StridedState, ones_where, state_pointers, strided, strided_state
from .inputs import DeltaInputs
from .scan import scan_config, scan_programs, scan_segment, scan_segment_backward
from .segments import Segments, locate_segment
from .workspace import TILE, ChunkTerms


def new_offsets(inputs: DeltaInputs, rows: int) -> Tensor:
    return inputs.q.new_empty(rows, inputs.v.shape[2], inputs.q.shape[3], inputs.v.shape[3], dtype=torch.float32)


def summarise(inputs: DeltaInputs, terms: ChunkTerms, segments: Segments, chunk: int) -> tuple[Tensor, Tensor]:
    """The transitions and offsets, by row."""
    sequences, config = inputs.sequences, scan_config(inputs)
    transitions = inputs.new_transitions(segments.rows(sequences))
    offsets = new_offsets(inputs, len(transitions))
    programs = config["HV"] * (config["VP"] + config["KP"]) // config["BV"]
    launch(summary_kernel, sequences.max_chunks(segments.length) * programs)(
        terms,
        strided(inputs.v),
        strided_state(transitions),
        strided_state(offsets),
        segments,
        *sequences.kernel_arguments,
        CHUNK=chunk,
        **config | {"STAGES": min(config["STAGES"], 2)},  # so that two programs share an SM
    )
    return transitions, offsets


def summarise_backward(
    inputs: DeltaInputs, terms: ChunkTerms, do: Strided, segments: Segments, offsets: Tensor
) -> None:
    """Write the reverse offsets, by row."""
    sequences = inputs.sequences
    launch(summary_backward_kernel, sequences.max_chunks(segments.length) * scan_programs(inputs))(
        terms, do, strided_state(offsets), segments, *sequences.kernel_arguments, **scan_config(inputs)
    )


@triton.jit(do_not_specialize=["sequences", "length"])
def summary_kernel(
    terms: ChunkTerms,
    v: Strided,
    transitions: StridedState,
    offsets: StridedState,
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
    """One segment and head, and BV of the VP + KP columns."""
    program, column_tile = tl.program_id(0) // ((VP + KP) // BV), tl.program_id(0) % ((VP + KP) // BV)
    segment, head = locate_segment(program // HV, segments, cu_seqlens, sequences, length, CHUNK), program % HV
    if (segment.before < 0) | (segment.after < 0) | ~segment.summarised:
        return
    row = head_major_row(head, segment.batch, segment.start, cu_seqlens, sequences, length)
    keys, columns = tl.arange(0, KP)[None, :], column_tile * BV + tl.arange(0, BV)
    values, sources = columns[:, None], columns[:, None] - VP
    state = ones_where(sources == keys, tl.float32)
    # The updates to a transition's diagonal are tiny and all of one sign, so the MMA's truncation errors would add up.
    state = scan_segment(
        state, terms, v, None, None, None, segment, row, head, columns, CHUNK, HV, V, VP, STAGES, SUM_APART=True
    )
    tl.store(state_pointers(offsets, segment.row, head, keys, values), state, mask=(values < V) & (keys < K))
    in_transition = (sources >= 0) & (sources < K) & (keys < K)
    tl.store(state_pointers(transitions, segment.row, head, keys, sources), state, mask=in_transition)


@triton.jit(do_not_specialize=["sequences", "length"])
def summary_backward_kernel(
    terms: ChunkTerms,
    do: Strided,
    offsets: StridedState,
    segments: Segments,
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
    if (segment.before < 0) | (segment.after < 0) | ~segment.summarised:
        return
    row = head_major_row(head, segment.batch, segment.start, cu_seqlens, sequences, length)
    keys, values = tl.arange(0, KP)[None, :], value_tile * BV + tl.arange(0, BV)
    d_state = tl.zeros((BV, KP), tl.float32)
    d_state = scan_segment_backward(d_state, terms, do, None, None, segment, row, head, values, HV, V, VP, STAGES)
    in_state = (values < V)[:, None] & (keys < K)
    tl.store(state_pointers(offsets, segment.row, head, keys, values[:, None]), d_state, mask=in_state)
