"""Layers for transformers' `chunk_kda` and `fused_recurrent_kda` hooks.

query, key and g are [B, T, H, K], value is [B, T, H, V], beta is [B, T, H] and states are [B, H, K, V].
"""

from typing import Any

from torch import Tensor, nn

from ...ops.kda import chunk_kda, fused_recurrent_kda
from .rows import chunk_hook, recurrent_hook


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
        inputs = (query, key, value, g, beta)
        return chunk_hook(chunk_kda, inputs, initial_state, output_final_state, use_qk_l2norm_in_kernel, kwargs)


class recurrent_kimi_delta_attention(nn.Module):
    """KDA for a decode step."""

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
        inputs, options = (query, key, value, g, beta), (output_final_state, use_qk_l2norm_in_kernel, kwargs)
        return recurrent_hook(chunk_kda, fused_recurrent_kda, inputs, initial_state, *options)
