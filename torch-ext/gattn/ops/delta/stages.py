"""The order of a chunked call's launches. The stages in brackets run only for segments or shards (see `segmented.py`).

forward     the family's prepare  →  [summary  →  merge]  →  scan
fused       [fused_summary  →  merge]  →  fused_scan
backward    [summary_backward  →  merge]  →  scan_backward  →  the family's chunk_gradients

`prepare` and `chunk_gradients` are *token-parallel* (fla's "intra"): each chunk is independent. The scans are serial
over the chunks. The workspace goes from `prepare` to `scan` through global memory. The fused forward builds the terms
on chip. Before it, KDA still makes its `CompactTerms`, and training the workspace for the backward (see `forwards.py`).
"""

import torch
from torch import Tensor

from ..common.inputs import DeltaInputs
from ..common.scan import scan_backward
from ..common.states import ScanStates, StateIndices
from ..common.workspace import Workspace, operand_type
from ..cp.exchange import Link
from ..fused.forward import FusedForward
from ..utils.launch import log_path
from ..utils.tiles import strided
from .family import Family
from .forwards import Forward, start_forward
from .positions import Saves
from .segmented import Transitions, lead_forward, segment_backward, segment_forward, summarise_sequences


def run_forward(
    family: Family,
    forward: Forward,
    initial_state: Tensor | None,
    output_final_state: bool,
    link: Link,
    indices: StateIndices | None = None,
    saves: Saves | None = None,
) -> tuple[Tensor, Tensor, Transitions]:
    """With `indices`, `initial_state` is a pool that gets the final states. `serving.py` passes them, and `saves`."""
    name, inputs = f"chunk_{family.name}", forward.inputs
    if operand_type(inputs) == torch.float32:
        log_path(name, "its matmuls in tf32, because the faster bf16 needs bf16 inputs and K of 64 or more")
    segmentation, transitions = segment_forward(forward, initial_state, link, indices)
    # Allocated only now, they can take the memory of the summaries.
    o, final_state = inputs.v.new_empty(inputs.v.shape), inputs.new_final_state(output_final_state)
    initial = inputs.strided_state(initial_state)
    final = inputs.strided_state(final_state if output_final_state else None)
    states = ScanStates(initial, final if indices is None else initial, None, indices)
    if saves is not None:
        states = states.saving(saves.rows, inputs.strided_state(saves.states))
    if segmentation is None and isinstance(forward, FusedForward):
        segmentation = lead_forward(forward, o, states)
    if segmentation is not None and link.group is None:
        log_path(name, "the segments of long sequences in parallel, because the heads alone don't fill the card")
    segments, merged = segmentation or (None, None)
    forward.scan(o, states._replace(merged=merged), segments)
    inputs.sequences.zero_gaps(o)
    return o, final_state, transitions


def run_backward(
    family: Family,
    inputs: DeltaInputs,
    workspace: Workspace,
    transitions: Transitions,
    initial_state: Tensor | None,
    do: Tensor,
    d_final_state: Tensor | None,
    link: Link,
) -> list[Tensor]:
    """The gradients of `inputs.leaves(initial_state)`."""
    d_out = strided(do)
    d_initial_state = None if initial_state is None else initial_state.new_empty(initial_state.shape)

    def reverse_scan() -> tuple[Tensor, Tensor]:
        segmentation = segment_backward(inputs, workspace.terms, transitions, d_out, d_final_state, link)
        return scan_backward(inputs, workspace.terms, d_out, d_final_state, d_initial_state, segmentation)

    gradients = family.chunk_gradients(inputs, workspace, d_out, reverse_scan)
    return gradients if d_initial_state is None else [d_initial_state, *gradients]


def run_summary(family: Family, inputs: DeltaInputs) -> tuple[Tensor, Tensor]:
    return summarise_sequences(start_forward(family, inputs))
