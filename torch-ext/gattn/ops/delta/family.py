"""All that is particular to one delta rule. The shared code reads it here, and infers nothing from the inputs."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from ..common.inputs import DeltaInputs, Gating
from ..common.naive import Step
from ..common.workspace import CHUNK, Workspace, new_workspace
from ..utils.tiles import Strided

# It returns the gradients of v_new and of the states. The family calls it, so that it can free them early.
ReverseScan = Callable[[], tuple[Tensor, Tensor]]


class Family(NamedTuple):
    name: str
    gating: Gating
    step: Step  # the PyTorch reference, for one token
    new_gates: Callable[[DeltaInputs], Tensor]  # for the workspace
    norm_columns: int  # of the record's `norms`
    # The token-parallel stage, which writes the WY terms. It also takes the chunk size and `joining.py`'s resets.
    prepare: Callable[[DeltaInputs, Workspace, int, Tensor | None], None]
    chunk_gradients: Callable[[DeltaInputs, Workspace, Strided, ReverseScan], list[Tensor]]  # of the inputs' `leaves`

    def new_workspace(self, inputs: DeltaInputs, recorded: bool, chunk: int = CHUNK) -> Workspace:
        return new_workspace(inputs, self.new_gates(inputs), self.norm_columns, chunk, recorded)
