"""All that is particular to one delta rule. The shared code reads it here, and infers nothing from the inputs."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from torch import Tensor

from ..common.inputs import DeltaInputs, Gating
from ..common.naive import Step
from ..common.scalar_gate import chunk_intra, chunk_intra_bwd
from ..common.workspace import CHUNK, CompactTerms, ReverseScan, Workspace, new_workspace
from ..utils.tiles import Strided


class Family(NamedTuple):
    name: str
    gating: Gating
    step: Step  # the PyTorch reference, for one token
    new_gates: Callable[[DeltaInputs], Tensor]  # for the workspace
    norm_columns: int  # of the record's `norms`
    # The token-parallel stage, which writes the WY terms. It also takes the chunk size and `joining.py`'s resets.
    prepare: Callable[[DeltaInputs, Workspace, int, Tensor | None], None]
    # The same before the fused scan, or None if that builds all its terms itself.
    prepare_fused: Callable[[DeltaInputs, int, Tensor | None], CompactTerms] | None
    chunk_gradients: Callable[[DeltaInputs, Workspace, Strided, ReverseScan], list[Tensor]]  # of the inputs' `leaves`
    chunk_sizes: tuple[int, ...] = (16, 32, 64)  # that a caller may ask for, as in fla

    def new_workspace(self, inputs: DeltaInputs, recorded: bool, chunk: int = CHUNK) -> Workspace:
        return new_workspace(inputs, self.new_gates(inputs), self.norm_columns, chunk, recorded)


def scalar_gate_family(name: str, step: Step, reads_before_decay: bool) -> Family:
    """A delta rule with one gate for each head."""
    gating = Gating(per_channel=False, reads_before_decay=reads_before_decay)
    return Family(
        name=name,
        gating=gating,
        step=step,
        new_gates=chunk_intra.new_gates,
        norm_columns=chunk_intra.NORM_COLUMNS.value,
        prepare=partial(chunk_intra.prepare, gating),
        prepare_fused=None,
        chunk_gradients=partial(chunk_intra_bwd.chunk_gradients, gating),
    )
