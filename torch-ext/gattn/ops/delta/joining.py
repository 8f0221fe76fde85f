"""Bounding the cost of a `cu_seqlens` with very many documents, such as one padded to a fixed size for a CUDA graph.

Grids and workspaces depend on shapes alone, so each entry of `cu_seqlens` costs a chunk, even an empty document's. A
call with no initial or final states need not pay that. Its offsets are cut down, on the device, to `most_sequences`:

- Empty documents are dropped. That changes no bit of the results.
- If too many remain, neighbours are *joined* into one sequence. A *reset*, which is a gate of −inf, clears the state
  between them. So short documents share chunks, and a NaN in one of them reaches those joined to it.
"""

import torch
from torch import Tensor

from ..common.inputs import DeltaInputs
from ..common.workspace import CHUNK

NEVER_JOINED = 64  # documents


def most_sequences(length: int) -> int:
    """With this many, at most a third of the chunk indices are unused."""
    return torch.sym_max(length // (2 * CHUNK), NEVER_JOINED)


def joined_shapes(inputs: DeltaInputs) -> DeltaInputs:
    """The shapes of `join_documents`' result, for the compiler."""
    if inputs.cu_seqlens is None:
        return inputs
    count = torch.sym_min(inputs.sequences.total, most_sequences(inputs.q.shape[1]))
    return inputs._replace(cu_seqlens=inputs.cu_seqlens.new_empty(count + 1))


def join_documents(inputs: DeltaInputs) -> tuple[DeltaInputs, Tensor | None]:
    """The inputs with at most `most_sequences`, and for each token whether it has a reset, or None if none has."""
    cu_seqlens, length = inputs.cu_seqlens, inputs.q.shape[1]
    if cu_seqlens is None or len(cu_seqlens) - 1 <= (most := most_sequences(length)):
        return inputs, None
    bounds = cu_seqlens.long().clamp(0, length)
    filled = (bounds.diff() > 0).cumsum(0)  # the documents that have tokens, up to each document
    per_sequence = (filled[-1:] + (most - 1)) // most
    kept = bounds[torch.searchsorted(filled, torch.arange(most + 1, device=bounds.device) * per_sequence, right=True)]
    resets = bounds.new_zeros(length + 1, dtype=torch.int8).index_fill_(0, bounds, 1).index_fill_(0, kept, 0)
    return inputs._replace(cu_seqlens=kept.to(cu_seqlens.dtype)), resets
