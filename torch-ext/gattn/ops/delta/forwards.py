"""The two ways to run a chunked forward, and the choice between them. Both can summarise segments, and scan."""

from typing import NamedTuple

from torch import Tensor

from ..common.inputs import DeltaInputs
from ..common.scan import scan
from ..common.segments import Segments
from ..common.states import ScanStates
from ..common.summary import summarise
from ..common.workspace import CHUNK, Workspace, new_chunk_states
from ..fused.forward import FusedForward, unmet_fused_need
from ..utils.hopper import gluon_for_hopper
from ..utils.stage import Stage, portable
from .family import Family


class TwoPassForward(NamedTuple):
    """The family's token-parallel stage has written the WY terms to the workspace, and the scans read them back."""

    inputs: DeltaInputs
    workspace: Workspace
    chunk: int

    def summarise(self, segments: Segments) -> tuple[Tensor, Tensor]:
        return summarise(self.inputs, self.workspace.terms, segments, self.chunk)

    def scan(self, o: Tensor | None, states: ScanStates, segments: Segments | None) -> None:
        scan(self.inputs, self.workspace, o, states, segments, self.chunk)


Forward = TwoPassForward | FusedForward

IS_FUSED = Stage("The forward", gluon_for_hopper(lambda inputs: True, unmet_fused_need), portable(lambda inputs: False))


def start_fused(
    family: Family, inputs: DeltaInputs, resets: Tensor | None, chunk: int = CHUNK, chunk_states: Tensor | None = None
) -> FusedForward:
    terms = None if family.prepare_fused is None else family.prepare_fused(inputs, chunk, resets)
    return FusedForward(family.gating, inputs, terms, resets, chunk, chunk_states)


def start_two_pass(
    family: Family, inputs: DeltaInputs, resets: Tensor | None, chunk: int = CHUNK, recorded: bool = False
) -> TwoPassForward:
    workspace = family.new_workspace(inputs, recorded, chunk)
    family.prepare(inputs, workspace, chunk, resets)
    return TwoPassForward(inputs, workspace, chunk)


def start_forward(family: Family, inputs: DeltaInputs, resets: Tensor | None = None) -> Forward:
    return (start_fused if IS_FUSED.choose(inputs) else start_two_pass)(family, inputs, resets)


def start_recording(family: Family, inputs: DeltaInputs, chunk: int) -> tuple[Forward, Tensor]:
    """A forward whose scan also writes the state that enters each chunk, and the tensor that gets them."""
    if IS_FUSED.choose(inputs):
        chunk_states = new_chunk_states(inputs, chunk)
        return start_fused(family, inputs, None, chunk, chunk_states), chunk_states
    forward = start_two_pass(family, inputs, None, chunk, recorded=True)
    assert forward.workspace.record is not None
    return forward, forward.workspace.record.states
