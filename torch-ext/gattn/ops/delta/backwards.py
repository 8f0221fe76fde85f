"""The two ways to run a chunked backward. Both start by recomputing v_new and the state that enters each chunk."""

from typing import NamedTuple

from torch import Tensor

from ..common.inputs import DeltaInputs
from ..common.scan import Segmentation, scan_backward
from ..common.states import ScanStates
from ..common.summary import summarise_backward
from ..common.workspace import CompactTerms
from ..cp.exchange import Link
from ..fused.backward.gates import recompute_gates
from ..fused.backward.launches import FusedBackward
from ..fused.forward import FusedForward, unmet_fused_need
from ..utils.hopper import gluon_for_hopper
from ..utils.stage import Stage, portable
from ..utils.tiles import strided, strided_state
from .family import Family
from .forwards import start_fused, start_two_pass
from .kept import Kept
from .segmented import lead_forward, merge_backward, new_reverse_chains, segment_forward


class Boundaries(NamedTuple):
    """The states at the ends of the sequences. Each may be None."""

    initial: Tensor | None
    d_initial: Tensor | None  # to be written
    d_final: Tensor | None


def fused_backward(
    family: Family, inputs: DeltaInputs, resets: Tensor | None, kept: Kept, do: Tensor, ends: Boundaries, link: Link
) -> list[Tensor]:
    if kept.terms:
        gates = (recompute_gates(inputs, resets),) if inputs.fuses_gate else ()
        forward = FusedForward(family.gating, inputs, CompactTerms(*kept.terms, *gates), resets)
    else:
        forward = start_fused(family, inputs, resets)
    merged = kept.merged or segment_forward(forward, ends.initial, link, None)
    backward, states = FusedBackward(forward, do), ScanStates(inputs.strided_state(ends.initial), None, None, None)
    d_states = ScanStates(inputs.strided_state(ends.d_final), inputs.strided_state(ends.d_initial), None, None)
    # The leading segments' output is not wanted. It goes where v_new will.
    merged = merged or lead_forward(forward, backward.scanned.v_new, states)
    if merged is None:
        backward.recompute(states, None)
        backward.reverse_scan(d_states, None)
    else:
        backward.recompute(states._replace(merged=strided_state(merged.starts)), merged.segments)
        chains = new_reverse_chains(inputs, merged)
        d_states = d_states._replace(merged=strided_state(chains.passed))
        backward.reverse_scan(d_states, merged.segments, chains.offsets, is_first_pass=True)
        merge_backward(inputs, chains, merged.crossed, ends.d_final, link)
        backward.reverse_scan(d_states, merged.segments, chains.offsets)
    return backward.gradients()


def portable_backward(
    family: Family, inputs: DeltaInputs, resets: Tensor | None, kept: Kept, do: Tensor, ends: Boundaries, link: Link
) -> list[Tensor]:
    forward, d_out = start_two_pass(family, inputs, resets, recorded=True), strided(do)
    merged, terms = kept.merged or segment_forward(forward, ends.initial, link, None), forward.workspace.terms
    segments, starts = (None, None) if merged is None else (merged.segments, strided_state(merged.starts))
    forward.scan(None, ScanStates(inputs.strided_state(ends.initial), None, starts, None), segments)

    def reverse_scan() -> tuple[Tensor, Tensor]:
        segmentation = None
        if merged is not None:
            chains = new_reverse_chains(inputs, merged)
            assert chains.offsets is not None
            summarise_backward(inputs, terms, d_out, merged.segments, chains.offsets)
            merge_backward(inputs, chains, merged.crossed, ends.d_final, link)
            segmentation = Segmentation(merged.segments, strided_state(chains.passed))
        return scan_backward(inputs, terms, d_out, ends.d_final, ends.d_initial, segmentation)

    return family.chunk_gradients(inputs, forward.workspace, d_out, reverse_scan)


BACKWARD = Stage(
    "The backward",
    gluon_for_hopper(lambda inputs: fused_backward, unmet_fused_need),
    portable(lambda inputs: portable_backward),
)
