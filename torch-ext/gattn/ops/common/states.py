"""Loading the state that a scan or a merge starts from. The Triton and the Gluon kernels share it."""

import triton
import triton.language as tl

from ..utils.tiles import StridedState, state_pointers
from .segments import Segment


@triton.jit
def load_state(
    state: StridedState, n: tl.tensor, head: tl.tensor, keys: tl.tensor, values: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    """A tile of a state in fp32, or zeros where there is none."""
    if state is None:
        tile = tl.where(mask, 0.0, 0.0)  # in the mask's layout, which Gluon needs
    else:
        tile = tl.load(state_pointers(state, n, head, keys, values), mask=mask, other=0.0).to(tl.float32)
    return tile


@triton.jit
def load_start(
    given: StridedState,
    merged: StridedState,
    segment: Segment,
    head: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    mask: tl.tensor,
) -> tl.tensor:
    """The state that a scan starts from: the caller's for its sequence, or the merge's for its segment."""
    if merged is None:
        tile = load_state(given, segment.n, head, keys, values, mask)
    else:
        tile = load_state(given, segment.n, head, keys, values, mask & ~segment.summarised)
        tile += load_state(merged, segment.row, head, keys, values, mask & segment.summarised)
    return tile
