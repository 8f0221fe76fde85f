"""A delta rule's ops as transformers calls them: on batch rows, each with one state and any number of documents."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...ops.utils.op import needs_gradients
from ..calls import refuse_op_keywords
from ..packing.offsets import document_offsets, first_documents, join_rows, last_documents

DeltaOp = Callable[..., Any]
Tokens = tuple[Tensor, Tensor, Tensor, Tensor, Tensor]  # q, k, v, g and beta


def chunk_hook(
    chunk_op: DeltaOp,
    inputs: Tokens,
    state: Tensor | None,
    output_final_state: bool,
    normalize: bool,
    kwargs: dict[str, Any],
) -> tuple[Tensor, Tensor | None]:
    """Like the function that it replaces, it ignores the keywords that a model passes down for its other layers."""
    refuse_op_keywords(kwargs)
    offsets = document_offsets(kwargs, inputs[0].device)
    return chunked(
        chunk_op, inputs, state, offsets, output_final_state=output_final_state, use_qk_l2norm_in_kernel=normalize
    )


def recurrent_hook(
    chunk_op: DeltaOp,
    recurrent_op: DeltaOp,
    inputs: Tokens,
    state: Tensor | None,
    output_final_state: bool,
    normalize: bool,
    kwargs: dict[str, Any],
) -> tuple[Tensor, Tensor | None]:
    """A step that needs gradients runs the chunk kernels, which have a backward."""
    refuse_op_keywords(kwargs)
    q, k, v, g, beta = inputs
    offsets = step_offsets(q, kwargs)
    options = {"output_final_state": output_final_state, "use_qk_l2norm_in_kernel": normalize}
    if offsets is not None or needs_gradients(*inputs, state):
        return chunked(chunk_op, inputs, state, offsets, **options)
    return recurrent_op(q, k, v, g, beta=beta, initial_state=state, **options)


def step_offsets(tokens: Tensor, kwargs: dict[str, Any]) -> Tensor | None:
    """A row of one token has no boundary, and `generate` repeats the prompt's offsets on every step."""
    return None if tokens.shape[1] == 1 else document_offsets(kwargs, tokens.device)


def chunked(
    chunk_op: DeltaOp, inputs: Tokens, state: Tensor | None, offsets: Tensor | None, **options: Any
) -> tuple[Tensor, Tensor | None]:
    """The op with one state for each batch row, however many documents the rows hold."""
    rows, row_length = inputs[0].shape[:2]
    if offsets is None or row_length == 0:
        if state is not None and torch.is_grad_enabled():
            # The cache overwrites its state in place, before the backward reads it.
            state = state.clone()
        return chunk_op(*inputs, initial_state=state, **options)[:2]

    if state is not None:
        if state.shape[0] != rows:
            raise ValueError(
                f"initial_state has {state.shape[0]} states, expected one for each of the {rows} rows; "
                f"for a state for each document, call gattn.{chunk_op.__name__}"
            )
        document_states = state.new_zeros(offsets.shape[0] - 1, *state.shape[1:])
        state = document_states.index_copy(0, first_documents(offsets, rows, row_length), state)
    q, k, v, g, beta = (join_rows(x) for x in inputs)
    output, state = chunk_op(q, k, v, g, beta, initial_state=state, cu_seqlens=offsets, **options)[:2]
    if state is not None:
        state = state.index_select(0, last_documents(offsets, rows, row_length))
    return output[0].unflatten(0, (rows, row_length)), state
