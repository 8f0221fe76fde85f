"""Bounding the cost of a `cu_seqlens` with very many documents, such as one padded to a fixed size for a CUDA graph.

Grids and workspaces depend on shapes alone, so each entry of `cu_seqlens` costs a chunk, even an empty document's. A
call with no initial or final states need not pay that. Its offsets are cut down, on the device, to `most_sequences`:

- Empty documents are dropped. That changes no bit of the results.
- If too many remain, neighbours are *joined* into one sequence. A *reset*, which is a gate of −inf, clears the state
  between them. So short documents share chunks, and a NaN in one of them reaches those joined to it.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..common.inputs import DeltaInputs
from ..common.workspace import CHUNK
from ..utils.launch import launch
from ..utils.sequences import is_out_of_order, load_boundary

NEVER_JOINED = 64  # documents
TILE = tl.constexpr(2048)


def most_sequences(length: int) -> int:
    """With this many, at most a third of the chunk indices are unused."""
    return torch.sym_max(length // (2 * CHUNK), NEVER_JOINED)


def joined_shapes(inputs: DeltaInputs) -> DeltaInputs:
    """The shapes of `join_documents`' result, for the compiler."""
    if inputs.cu_seqlens is None or inputs.invariant:
        return inputs
    count = torch.sym_min(inputs.sequences.total, most_sequences(inputs.q.shape[1]))
    return inputs._replace(cu_seqlens=inputs.cu_seqlens.new_empty(count + 1))


def join_documents(inputs: DeltaInputs) -> tuple[DeltaInputs, Tensor | None]:
    """The inputs with at most `most_sequences`, and for each token whether it has a reset, or None if none has."""
    cu_seqlens, length = inputs.cu_seqlens, inputs.q.shape[1]
    if cu_seqlens is None or inputs.invariant or cu_seqlens.shape[0] - 1 <= (most := most_sequences(length)):
        return inputs, None
    kept, resets = cu_seqlens.new_empty(most + 1), cu_seqlens.new_empty(length, dtype=torch.int8)
    launch(join_kernel, 1)(kept, resets, most, *inputs.sequences.kernel_arguments)
    return inputs._replace(cu_seqlens=kept), resets


@triton.jit
def load_documents(
    first: tl.tensor, cu_seqlens: tl.tensor, sequences: tl.tensor, length: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """A tile of documents: where each starts, and whether it has tokens."""
    n = first + tl.arange(0, TILE)
    start = load_boundary(cu_seqlens, tl.minimum(n, sequences), length)
    return start, load_boundary(cu_seqlens, tl.minimum(n + 1, sequences), length) > start


@triton.jit(do_not_specialize=["most", "sequences", "length"])
def join_kernel(
    kept: tl.tensor, resets: tl.tensor, most: tl.tensor, cu_seqlens: tl.tensor, sequences: tl.tensor, length: tl.tensor
) -> None:
    """One program. It deals the documents that have tokens to the sequences, in equal runs."""
    count, end = 0, load_boundary(cu_seqlens, sequences, length)
    for first in range(0, sequences, TILE):
        count += tl.sum(load_documents(first, cu_seqlens, sequences, length)[1].to(tl.int32))
    for first in range(0, tl.maximum(length, most + 1), TILE):
        places = first + tl.arange(0, TILE)
        tl.store(resets + places, 0, mask=places < length)
        tl.store(kept + places, end, mask=places <= most)
    tl.debug_barrier()  # orders those defaults before the stores below, which come from other threads

    if is_out_of_order(cu_seqlens, sequences, length):  # then so is the result
        tl.store(kept + tl.arange(0, 2), tl.where(tl.arange(0, 2) == 0, length, 0))
        return

    per_sequence, before = tl.cdiv(tl.maximum(count, 1), most), 0
    for first in range(0, sequences, TILE):
        start, is_filled = load_documents(first, cu_seqlens, sequences, length)
        number = before + tl.cumsum(is_filled.to(tl.int32), 0) - 1
        leads = number % per_sequence == 0
        tl.store(kept + number // per_sequence, start, mask=is_filled & leads)
        tl.store(resets + start, 1, mask=is_filled & ~leads)
        before += tl.sum(is_filled.to(tl.int32))
