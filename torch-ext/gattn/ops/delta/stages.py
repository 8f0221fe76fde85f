"""The order of a chunked call's launches. The stages in brackets run only for segments or shards (see `segmented.py`).

forward     the family's prepare  →  [summary  →  merge]  →  scan
backward    prepare  →  scan  →  [summary_backward  →  merge]  →  scan_backward  →  the family's chunk_gradients

`prepare` and `chunk_gradients` are *token-parallel* (fla's "intra"): each chunk is independent. The scans are serial
over the chunks. The workspace goes from `prepare` to the scans through global memory. On Hopper the fused kernels build
the terms on chip, once KDA has made its `CompactTerms`:

forward     [fused_summary  →  merge]  →  fused_scan
backward    recompute  →  [reverse_scan  →  merge]  →  reverse_scan  →  gradients
"""

import torch
from torch import Tensor

from ..common.inputs import DeltaInputs
from ..common.states import ScanStates, StateIndices
from ..common.workspace import operand_type
from ..cp.exchange import Link
from ..fused.forward import FusedForward
from ..utils.launch import log_path
from ..utils.tiles import strided_state
from .backwards import BACKWARD, Boundaries
from .family import Family
from .forwards import Forward, start_forward
from .kept import Kept
from .positions import Saves
from .segmented import Merged, lead_forward, segment_forward, summarise_sequences


def run_forward(
    family: Family,
    forward: Forward,
    initial_state: Tensor | None,
    output_final_state: bool,
    link: Link,
    indices: StateIndices | None = None,
    saves: Saves | None = None,
) -> tuple[Tensor, Tensor, Merged | None]:
    """With `indices`, `initial_state` is a pool that gets the final states. `serving.py` passes them, and `saves`."""
    name, inputs = f"chunk_{family.name}", forward.inputs
    if operand_type(inputs) == torch.float32:
        log_path(name, "its matmuls in tf32, because the faster bf16 needs bf16 inputs and K of 64 or more")
    merged = segment_forward(forward, initial_state, link, indices)
    # Allocated only now, they can take the memory of the summaries.
    o, final_state = inputs.v.new_empty(inputs.v.shape), inputs.new_final_state(output_final_state)
    initial = inputs.strided_state(initial_state)
    final = inputs.strided_state(final_state if output_final_state else None)
    states = ScanStates(initial, final if indices is None else initial, None, indices)
    if saves is not None:
        states = states.saving(saves.rows, inputs.strided_state(saves.states))
    if merged is None and isinstance(forward, FusedForward):
        merged = lead_forward(forward, o, states)
    if merged is None:
        forward.scan(o, states, None)
    else:
        if link.group is None:
            log_path(name, "the segments of long sequences in parallel, because the heads alone don't fill the card")
        forward.scan(o, states._replace(merged=strided_state(merged.starts)), merged.segments)
    inputs.sequences.zero_gaps(o)
    return o, final_state, merged


def run_backward(
    family: Family,
    inputs: DeltaInputs,
    resets: Tensor | None,
    kept: Kept,
    initial_state: Tensor | None,
    do: Tensor,
    d_final_state: Tensor | None,
    link: Link,
) -> list[Tensor]:
    """The gradients of `inputs.leaves(initial_state)`."""
    d_initial_state = None if initial_state is None else initial_state.new_empty(initial_state.shape)
    ends = Boundaries(initial_state, d_initial_state, d_final_state)
    gradients = BACKWARD.choose(inputs)(family, inputs, resets, kept, do, ends, link)
    return gradients if d_initial_state is None else [d_initial_state, *gradients]


def run_summary(family: Family, inputs: DeltaInputs) -> tuple[Tensor, Tensor]:
    return summarise_sequences(start_forward(family, inputs))
