"""Layers for transformers' `chunk_kda` and `fused_recurrent_kda` hooks.

query, key and g are [B, T, H, K], value is [B, T, H, V], beta is [B, T, H] and states are [B, H, K, V]. Like the
functions they replace, the layers ignore the keywords that a model passes down for its other layers.
"""

from typing import Any

import torch
from torch import Tensor, nn

from ...ops.kda import chunk_kda, fused_recurrent_kda
from ...ops.utils.op import needs_gradients
from ..calls import refuse_op_keywords
from ..packing.offsets import document_offsets, first_documents, join_rows, last_documents


class chunk_kimi_delta_attention(nn.Module):
    """KDA over many tokens, packed or not. `chunk_size` changes no result, and is ignored."""

    has_backward = True
    can_torch_compile = True

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        g: Tensor,
        beta: Tensor,
        chunk_size: int = 64,
        initial_state: Tensor | None = None,
        output_final_state: bool = False,
        use_qk_l2norm_in_kernel: bool = False,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None]:
        refuse_op_keywords(kwargs)
        offsets = document_offsets(kwargs, query.device)
        options = {"output_final_state": output_final_state, "use_qk_l2norm_in_kernel": use_qk_l2norm_in_kernel}
        return chunked((query, key, value, g, beta), initial_state, offsets, **options)


class recurrent_kimi_delta_attention(nn.Module):
    """KDA for a decode step. A step that needs gradients runs the chunk kernels, which have a backward."""

    has_backward = True
    can_torch_compile = True

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        g: Tensor,
        beta: Tensor,
        initial_state: Tensor | None,
        output_final_state: bool,
        use_qk_l2norm_in_kernel: bool = False,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None]:
        refuse_op_keywords(kwargs)
        # A row of one token has no boundary, and `generate` repeats the prompt's offsets on every step.
        offsets = None if query.shape[1] == 1 else document_offsets(kwargs, query.device)
        inputs = (query, key, value, g, beta)
        options = {"output_final_state": output_final_state, "use_qk_l2norm_in_kernel": use_qk_l2norm_in_kernel}
        if offsets is not None or needs_gradients(*inputs, initial_state):
            return chunked(inputs, initial_state, offsets, **options)
        return fused_recurrent_kda(*inputs, initial_state=initial_state, **options)  # type: ignore[arg-type]


def chunked(
    inputs: tuple[Tensor, Tensor, Tensor, Tensor, Tensor], state: Tensor | None, offsets: Tensor | None, **options: Any
) -> tuple[Tensor, Tensor | None]:
    """`chunk_kda` with one state for each batch row, however many documents the rows hold."""
    rows, row_length = inputs[0].shape[:2]
    if offsets is None or row_length == 0:
        if state is not None and torch.is_grad_enabled():
            # The cache overwrites its state in place, before the backward reads it.
            state = state.clone()
        return chunk_kda(*inputs, initial_state=state, **options)[:2]

    if state is not None:
        if state.shape[0] != rows:
            raise ValueError(
                f"initial_state has {state.shape[0]} states, expected one for each of the {rows} rows; "
                "for a state for each document, call gattn.chunk_kda"
            )
        document_states = state.new_zeros(offsets.shape[0] - 1, *state.shape[1:])
        state = document_states.index_copy(0, first_documents(offsets, rows, row_length), state)
    q, k, v, g, beta = (join_rows(x) for x in inputs)
    output, state = chunk_kda(q, k, v, g, beta, initial_state=state, cu_seqlens=offsets, **options)[:2]
    if state is not None:
        state = state.index_select(0, last_documents(offsets, rows, row_length))
    return output[0].unflatten(0, (rows, row_length)), state
