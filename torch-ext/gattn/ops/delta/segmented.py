"""Segmented scans, on one rank or several: summarise the segments, then merge the summaries into their start states."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..common.inputs import DeltaInputs
from ..common.scan import Segmentation, scan_programs
from ..common.segments import EVERY_SEQUENCE, Segments, plan_segments
from ..common.states import ScanStates, StateIndices
from ..common.summary import new_offsets, summarise_backward
from ..common.workspace import ChunkTerms, operand_type
from ..cp.exchange import Link, pass_gradient, pass_state
from ..cp.merge import merge
from ..fused.forward import FusedForward, fused_programs, has_fused_shape
from ..utils.sequences import Sequences
from ..utils.tiles import Strided, strided_state
from .forwards import Forward


class Transitions(NamedTuple):
    """What the forward keeps for the backward. Each is [rows, HV, K, K], and may have no rows."""

    segments: Tensor
    ranks: Tensor  # of the link's `ranks_crossed`


class Chains(NamedTuple):
    """For each summarised sequence, the chain of its segments' summaries in the scan's direction. States are [K, V]."""

    transitions: Tensor
    offsets: Tensor | None
    passed: Tensor  # receives the state before each segment
    sequences: Sequences
    segments: Segments
    exact: bool  # whether the merge is in full fp32
    reverse: bool = False

    def run(
        self, chosen: range, first: Tensor | None, last: Tensor | None = None, indices: StateIndices | None = None
    ) -> None:
        """`first` and `last` have a row for each chosen sequence, unless `indices` make `first` a pool."""
        transitions, offsets, passed, sequences, segments, exact, reverse = self
        if chosen:
            merge(transitions, offsets, first, passed, last, sequences, segments, chosen, reverse, indices, exact)

    def compose(self, chosen: range, composed: Tensor) -> None:
        """Write the transition of each chosen sequence as a whole."""
        self._replace(offsets=None, passed=torch.empty_like(self.transitions)).run(
            chosen, identities(composed), composed
        )


def is_exact(inputs: DeltaInputs) -> bool:
    """Whether the merge runs in full fp32. For summaries made with bf16 matmuls, tf32 is enough."""
    return operand_type(inputs) == torch.float32


def identities(like: Tensor) -> Tensor:
    return torch.eye(like.shape[3], dtype=like.dtype, device=like.device).expand(like.shape)


def segments_for(inputs: DeltaInputs, link: Link) -> Segments | None:
    """Those that the forward and the backward share. They depend on the shapes alone, whatever the card and kernel."""
    sequences, ends = inputs.sequences, 0 if link.group is None else 1
    segments = plan_segments(sequences, scan_programs(inputs), ends)
    if segments is None or not has_fused_shape(inputs):
        return segments
    return plan_segments(sequences, fused_programs(inputs), ends, fused=True)


def lead_forward(forward: FusedForward, o: Tensor, states: ScanStates) -> Segmentation | None:
    """The fused forward has fewer programs, so it also segments sequences that `segments_for` leaves whole.

    The backward needs no transitions of these, so their first segments can lead. This scans them.
    """
    inputs, sequences = forward.inputs, forward.inputs.sequences
    segments = plan_segments(sequences, fused_programs(inputs), 0, fused=True, leads=True)
    if segments is None:
        return None
    # Segment i's offset shares its memory with the state before segment i + 1, which the merge writes over it.
    # A leading segment's offset already is that state. The last segment has no summary.
    passed = new_offsets(inputs, segments.rows(sequences))
    transitions, offsets = inputs.new_transitions(len(passed) - 1), passed[1:]
    forward.lead(o, states, segments, transitions, offsets)
    Chains(transitions, offsets, passed, sequences, segments, exact=False).run(range(sequences.total), None)
    return Segmentation(segments, strided_state(passed))


def new_transitions(inputs: DeltaInputs, link: Link) -> Transitions:
    segments = segments_for(inputs, link)
    rows = 0 if segments is None else segments.rows(inputs.sequences)
    return Transitions(inputs.new_transitions(rows), inputs.new_transitions(link.ranks_crossed))


def chosen_rows(inputs: DeltaInputs, states: Tensor | None, chosen: range) -> Tensor | None:
    return None if states is None else inputs.keys_first(states)[chosen.start : chosen.stop]


def segment_forward(
    forward: Forward, initial_state: Tensor | None, link: Link, indices: StateIndices | None
) -> tuple[Segmentation | None, Transitions]:
    """A document that began on an earlier rank must have zeros as its initial state. A pool is for one rank only."""
    inputs = forward.inputs
    segments = segments_for(inputs, link)
    if segments is None:
        return None, Transitions(inputs.new_transitions(0), inputs.new_transitions(0))
    transitions, offsets = forward.summarise(segments)
    chains = Chains(transitions, offsets, torch.empty_like(offsets), inputs.sequences, segments, is_exact(inputs))
    own, crossed = range(inputs.sequences.total), inputs.new_transitions(0)
    if link.group is not None:
        _, heads, key_size, value_size = offsets.shape
        summary = offsets.new_zeros(1, heads, key_size, key_size + value_size)
        if link.ranks_after:
            chains.run(own[-1:], chosen_rows(inputs, initial_state, own[-1:]), summary[..., key_size:])
            if link.ranks_before and len(own) == 1:
                chains.compose(own, summary[..., :key_size])
            own = own[:-1]
        arriving, crossed = pass_state(link, summary)
        if arriving is not None:
            chains.run(range(1), arriving)
            own = own[1:]
    if indices is None or initial_state is None:
        chains.run(own, chosen_rows(inputs, initial_state, own))
    else:
        chains.run(own, inputs.keys_first(initial_state), indices=indices)
    return Segmentation(segments, strided_state(chains.passed)), Transitions(transitions, crossed)


def segment_backward(
    inputs: DeltaInputs, terms: ChunkTerms, kept: Transitions, do: Strided, d_final_state: Tensor | None, link: Link
) -> Segmentation | None:
    """A document that ends on a later rank must have zeros as its final state's gradient."""
    if len(kept.segments) == 0 and link.group is None:
        return None
    segments = segments_for(inputs, link)
    assert segments is not None
    offsets, total = summarise_backward(inputs, terms, do, segments), inputs.sequences.total
    chains = Chains(
        kept.segments, offsets, torch.empty_like(offsets), inputs.sequences, segments, is_exact(inputs), reverse=True
    )
    own = range(total)
    if link.group is not None:
        offset = new_offsets(inputs, 1).zero_()
        if link.ranks_before:
            chains.run(own[:1], chosen_rows(inputs, d_final_state, own[:1]), offset)
            own = own[1:]
        arriving = pass_gradient(link, kept.ranks, offset)
        if arriving is not None:
            chains.run(range(total - 1, total), arriving)
            own = own[:-1]
    chains.run(own, chosen_rows(inputs, d_final_state, own))
    return Segmentation(segments, strided_state(chains.passed))


def summarise_sequences(forward: Forward) -> tuple[Tensor, Tensor]:
    """The transition and the offset of each whole sequence."""
    inputs, fused = forward.inputs, isinstance(forward, FusedForward)
    sequences, every = inputs.sequences, range(inputs.sequences.total)
    if sequences.length == 0:  # a dense batch then has no chunks
        return identities(inputs.new_transitions(len(every))).contiguous(), new_offsets(inputs, len(every)).zero_()
    segments = plan_segments(sequences, (fused_programs if fused else scan_programs)(inputs), EVERY_SEQUENCE, fused)
    assert segments is not None
    transitions, offsets = forward.summarise(segments)
    if sequences.length < segments.length:  # nothing is segmented, and row n is sequence n's
        return transitions, offsets
    chains = Chains(transitions, offsets, torch.empty_like(offsets), sequences, segments, is_exact(inputs))
    whole_transitions, whole_offsets = inputs.new_transitions(len(every)), new_offsets(inputs, len(every))
    chains.run(every, None, whole_offsets)
    chains.compose(every, whole_transitions)
    return whole_transitions, whole_offsets
