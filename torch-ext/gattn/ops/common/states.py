"""The states that a scan or a merge loads and stores. The Triton and the Gluon kernels share these functions.

The caller passes a tile's `keys`, `values` and `mask`, so nothing here chooses a layout.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..utils.tiles import Buffer, StridedState, state_pointers
from .segments import Segment


class StateIndices(NamedTuple):
    """Where in a pool each sequence's state is. A sequence whose index is outside the pool is *padding*."""

    data: Buffer  # [N]
    stride: int
    pool_size: int


class ScanStates(NamedTuple):
    """All that a forward scan reads and writes of states. Each tensor may be None.

    A scan calls `load_scan_start`, then `save_state` before each chunk (or each that has a row), then
    `store_final_state`. Padding is scanned as any other sequence, from zero: `delta/serving.py` then clears its output.
    """

    initial: StridedState | None  # by sequence, or the pool
    final: StridedState | None  # by sequence, or the same pool
    merged: StridedState | None  # by row: the state that each summarised segment starts from
    indices: StateIndices | None
    saved_rows: Buffer = None  # int32, by chunk index: the row of `saved` that gets the state before the chunk, or −1
    saved: StridedState | None = None  # fp32
    # Whether `saved` is given. The last field must be a constant, or Triton 3.6 loses the strides of 1 in those above.
    SAVES: tl.constexpr = tl.constexpr(False)

    def saving(self, rows: Buffer, saved: StridedState | None) -> "ScanStates":
        return self._replace(saved_rows=rows, saved=saved, SAVES=tl.constexpr(True))


@triton.jit
def locate_state(indices: StateIndices, n: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The row of sequence n's state, and whether it has one."""
    if indices is None:
        row, exists = n, n >= 0
    else:
        row = tl.load(indices.data + n.to(tl.int64) * indices.stride)
        exists = (row >= 0) & (row < indices.pool_size)
    return row, exists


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


@triton.jit
def load_scan_start(
    states: ScanStates, segment: Segment, head: tl.tensor, keys: tl.tensor, values: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    """`load_start` for the forward scan, which may find the caller's state in a pool."""
    if states.indices is None:
        tile = load_start(states.initial, states.merged, segment, head, keys, values, mask)
    else:
        row, exists = locate_state(states.indices, segment.n)
        if states.merged is None:
            tile = load_state(states.initial, row, head, keys, values, mask & exists)
        else:
            tile = load_state(states.initial, row, head, keys, values, mask & (exists & ~segment.summarised))
            tile += load_state(states.merged, segment.row, head, keys, values, mask & segment.summarised)
    return tile


@triton.jit
def save_state(
    states: ScanStates,
    state: tl.tensor,
    chunk_index: tl.tensor,
    head: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    mask: tl.tensor,
) -> None:
    """Store the fp32 state that enters a chunk, if the caller asked for it. All threads take the same branch."""
    if states.SAVES:
        row = tl.load(states.saved_rows + chunk_index)
        if row >= 0:
            tl.store(state_pointers(states.saved, row, head, keys, values), state, mask=mask)


@triton.jit
def store_final_state(
    states: ScanStates,
    state: tl.tensor,
    segment: Segment,
    head: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    mask: tl.tensor,
) -> None:
    """Store the state after a sequence's last segment.

    A pool needs no fence: the tile's only reader was this program or, for a segmented sequence, the earlier merge.
    """
    if states.final is not None:
        row, is_stored = segment.n, segment.after == 0
        if states.indices is not None:
            row, exists = locate_state(states.indices, segment.n)
            is_stored &= exists & (segment.count > 0)  # so an empty sequence may name the state of another
        tl.store(state_pointers(states.final, row, head, keys, values), state, mask=mask & is_stored)
