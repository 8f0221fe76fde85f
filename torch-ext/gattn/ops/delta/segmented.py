"""Segmented scans, on one rank or several: summarise the segments, then merge the summaries into their start states."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..common.inputs import DeltaInputs
from ..common.scan import scan_programs
from ..common.segments import EVERY_SEQUENCE, Segments, plan_segments
from ..common.states import ScanStates, StateIndices
from ..common.summary import new_offsets
from ..common.workspace import CHUNK, operand_type
from ..cp.exchange import ALONE, Link, pass_gradient, pass_state
from ..cp.merge import merge
from ..fused.forward import FusedForward, fused_programs, has_fused_shape
from ..utils.sequences import Sequences
from .forwards import Forward


class Merged(NamedTuple):
    """A forward's segments after the merge. The scan reads `starts`, and the backward all of it."""

    segments: Segments
    transitions: Tensor  # [rows, HV, K, K]
    starts: Tensor  # [rows, HV, K, V]: the state before each segment, but for one that leads
    crossed: Tensor  # the transitions of the link's `ranks_crossed`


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
    """They depend on the shapes and types alone, whatever the card and kernel."""
    if inputs.invariant:
        return None
    sequences, ends = inputs.sequences, 0 if link.group is None else 1
    segments = plan_segments(sequences, scan_programs(inputs), ends)
    if segments is None or not has_fused_shape(inputs):
        return segments
    return plan_segments(sequences, fused_programs(inputs), ends, fused=True)


def leading_segments(inputs: DeltaInputs) -> Segments | None:
    """The fused scans have fewer programs, so they also segment sequences that `segments_for` leaves whole."""
    if inputs.invariant:
        return None
    return plan_segments(inputs.sequences, fused_programs(inputs), 0, fused=True, leads=True)


def new_merged(inputs: DeltaInputs, segments: Segments, link: Link) -> Merged:
    rows = segments.rows(inputs.sequences)
    transitions = inputs.new_transitions(rows - segments.leads)  # where one leads, the last segment has no summary
    return Merged(segments, transitions, new_offsets(inputs, rows), inputs.new_transitions(link.ranks_crossed))


def lead_forward(forward: FusedForward, o: Tensor, states: ScanStates) -> Merged | None:
    """Scan the leading segments, if there are any, and merge the summaries of those after them."""
    inputs, sequences = forward.inputs, forward.inputs.sequences
    if (segments := leading_segments(inputs)) is None:
        return None
    _, transitions, starts, _ = merged = new_merged(inputs, segments, ALONE)
    # Segment i's offset shares its memory with the state before segment i + 1, which the merge writes over it.
    # A leading segment's offset already is that state.
    offsets = starts[1:]
    forward.lead(o, states, segments, transitions, offsets)
    Chains(transitions, offsets, starts, sequences, segments, exact=False).run(range(sequences.total), None)
    return merged


def chosen_rows(inputs: DeltaInputs, states: Tensor | None, chosen: range) -> Tensor | None:
    return None if states is None else inputs.keys_first(states)[chosen.start : chosen.stop]


def segment_forward(
    forward: Forward, initial_state: Tensor | None, link: Link, indices: StateIndices | None
) -> Merged | None:
    """A document that began on an earlier rank must have zeros as its initial state. A pool is for one rank only."""
    inputs = forward.inputs
    segments = segments_for(inputs, link)
    if segments is None:
        return None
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
    return Merged(segments, transitions, chains.passed, crossed)


def new_reverse_chains(inputs: DeltaInputs, merged: Merged) -> Chains:
    """With room for the reverse offsets. `passed` gets the gradient of the state after each segment."""
    segments, rows = merged.segments, len(merged.starts)
    if segments.leads:  # they share their memory, as in `lead_forward`
        both = new_offsets(inputs, rows + 1)
        offsets, passed = both[:-1], both[1:]
    else:
        offsets, passed = new_offsets(inputs, rows), new_offsets(inputs, rows)
    return Chains(merged.transitions, offsets, passed, inputs.sequences, segments, is_exact(inputs), reverse=True)


def merge_backward(
    inputs: DeltaInputs, chains: Chains, crossed: Tensor, d_final_state: Tensor | None, link: Link
) -> None:
    """A document that ends on a later rank must have zeros as its final state's gradient."""
    total = inputs.sequences.total
    own = range(total)
    if link.group is not None:
        offset = new_offsets(inputs, 1).zero_()
        if link.ranks_before:
            chains.run(own[:1], chosen_rows(inputs, d_final_state, own[:1]), offset)
            own = own[1:]
        arriving = pass_gradient(link, crossed, offset)
        if arriving is not None:
            chains.run(range(total - 1, total), arriving)
            own = own[:-1]
    chains.run(own, None if chains.segments.leads else chosen_rows(inputs, d_final_state, own))


def summarise_sequences(forward: Forward) -> tuple[Tensor, Tensor]:
    """The transition and the offset of each whole sequence."""
    inputs, fused = forward.inputs, isinstance(forward, FusedForward)
    sequences, every = inputs.sequences, range(inputs.sequences.total)
    if sequences.length == 0:  # a dense batch then has no chunks
        return identities(inputs.new_transitions(len(every))).contiguous(), new_offsets(inputs, len(every)).zero_()
    if inputs.invariant:
        whole = (sequences.length // CHUNK + 1) * CHUNK
        segments: Segments | None = Segments(whole, whole, EVERY_SEQUENCE)
    else:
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
