"""The two ways to run a chunked forward, and the choice between them. Both can summarise segments, and scan."""

from typing import NamedTuple

from torch import Tensor

from ..common.inputs import DeltaInputs
from ..common.scan import scan
from ..common.segments import Segments
from ..common.states import ScanStates
from ..common.summary import summarise
from ..common.workspace import CHUNK, Workspace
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

    def scan(self, o: Tensor, states: ScanStates, segments: Segments | None) -> None:
        scan(self.inputs, self.workspace, o, states, segments, self.chunk)


Forward = TwoPassForward | FusedForward

IS_FUSED = Stage("The forward", gluon_for_hopper(lambda inputs: True, unmet_fused_need), portable(lambda inputs: False))


def start_forward(
    family: Family,
    inputs: DeltaInputs,
    workspace: Workspace | None = None,
    chunk: int = CHUNK,
    resets: Tensor | None = None,
    for_backward: bool = False,
) -> Forward:
    """The scan writes the record of a given `workspace`. The rest of it is written here, if anything will read it."""
    if IS_FUSED.choose(inputs):
        terms = family.prepare_fused(inputs, workspace if for_backward else None, chunk, resets)
        return FusedForward(
            family.gating, inputs, terms, None if workspace is None else workspace.record, chunk, resets
        )
    workspace = workspace or family.new_workspace(inputs, recorded=False)
    family.prepare(inputs, workspace, chunk, resets)
    return TwoPassForward(inputs, workspace, chunk)
