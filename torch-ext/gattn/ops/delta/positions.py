"""Saving the states before chosen tokens (`state_positions`), with no host sync.

    mark_positions  →  the scan  →  fill_saved

The first finds each position's chunk, and enters its row of the result in a table by chunk index. The scan reads one
entry a chunk, and stores its accumulator to that row. The last writes the other rows: repeats, padding and bad ones.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..common.inputs import DeltaInputs
from ..common.states import StateIndices, locate_state
from ..common.workspace import CHUNK, TILE
from ..utils.launch import launch
from ..utils.sequences import is_out_of_order, locate_sequence, sequence_of_token

# In place of a position's chunk index.
PADDING = tl.constexpr(-1)  # it is negative, or its sequence is padding: the state is zero
BAD = tl.constexpr(-2)  # no chunk starts there: the state is NaN
BLOCK = tl.constexpr(2048)  # elements of a state


class Saves(NamedTuple):
    chunk_indices: Tensor  # [M]
    rows: Tensor  # by chunk index: the last row that asks for the state before the chunk, or −1
    states: Tensor  # [M, HV, K, V] or [M, HV, V, K]: the result


def new_saved_states(inputs: DeltaInputs, positions: Tensor | None) -> Tensor:
    """An op's results can't be None, so without positions it has no rows."""
    return inputs.q.new_empty(inputs.state_shape(0 if positions is None else positions.shape[0]), dtype=torch.float32)


def mark_positions(inputs: DeltaInputs, positions: Tensor, indices: StateIndices | None) -> Saves:
    sequences, count = inputs.sequences, positions.shape[0]
    chunk_indices = positions.new_empty(count, dtype=torch.int32)
    rows = chunk_indices.new_full((sequences.max_chunks(CHUNK),), -1)
    launch(mark_positions_kernel, count)(
        positions, positions.stride(0), indices, chunk_indices, rows, *sequences.kernel_arguments
    )
    return Saves(chunk_indices, rows, new_saved_states(inputs, positions))


def fill_saved(saves: Saves) -> None:
    count, heads, height, width = saves.states.shape
    launch(fill_saved_kernel, count * heads)(*saves, HV=heads, SIZE=height * width)


@triton.jit(do_not_specialize=["position_stride", "sequences", "length"])
def mark_positions_kernel(
    positions: tl.tensor,
    position_stride: tl.tensor,
    indices: StateIndices,
    chunk_indices: tl.tensor,
    rows: tl.tensor,
    cu_seqlens: tl.tensor,
    sequences: tl.tensor,
    length: tl.tensor,
) -> None:
    """One position."""
    row = tl.program_id(0)
    position = tl.load(positions + row.to(tl.int64) * position_stride).to(tl.int64)
    if cu_seqlens is None:
        in_batch = position < sequences.to(tl.int64) * length
    else:  # with boundaries out of order, sequences may share chunk indices
        in_batch = (position < length) & (sequences > 0) & ~is_out_of_order(cu_seqlens, sequences, length)
    chunk_index = tl.where(position < 0, PADDING, BAD)
    if (position >= 0) & in_batch:
        n = sequence_of_token(position, cu_seqlens, sequences, length)
        batch, start, count, first_chunk = locate_sequence(n, cu_seqlens, length, TILE)
        offset = (position - batch.to(tl.int64) * length).to(tl.int32) - start
        if (offset >= 0) & (offset < count) & (offset % TILE == 0):
            _, has_state = locate_state(indices, n)
            chunk_index = tl.where(has_state, first_chunk + offset // TILE, PADDING)
    tl.store(chunk_indices + row, chunk_index)
    tl.atomic_max(rows + chunk_index, row, mask=chunk_index >= 0, sem="relaxed")


@triton.jit
def fill_saved_kernel(
    chunk_indices: tl.tensor, rows: tl.tensor, states: tl.tensor, HV: tl.constexpr, SIZE: tl.constexpr
) -> None:
    """One row and head. It copies only from rows that the scan wrote, and writes only the others."""
    row, head = tl.program_id(0) // HV, tl.program_id(0) % HV
    chunk_index = tl.load(chunk_indices + row)
    source = tl.load(rows + chunk_index, mask=chunk_index >= 0, other=-1)
    if source == row:
        return
    filling = tl.where(chunk_index == BAD, float("nan"), 0.0)
    for first in range(0, SIZE, BLOCK):
        elements = first + tl.arange(0, BLOCK)
        in_state = elements < SIZE
        copy = tl.load(states + (source.to(tl.int64) * HV + head) * SIZE + elements, mask=in_state & (source >= 0))
        tile = tl.where(source >= 0, copy, filling)
        tl.store(states + (row.to(tl.int64) * HV + head) * SIZE + elements, tile, mask=in_state)
