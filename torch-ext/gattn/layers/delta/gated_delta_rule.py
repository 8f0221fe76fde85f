"""Layers for transformers' `chunk_gated_delta_rule` and `fused_recurrent_gated_delta_rule` hooks.

query and key are [B, T, H, K], value is [B, T, HV, V], g and beta are [B, T, HV], and states are [B, HV, K, V].
"""

from typing import Any

from torch import Tensor, nn

from ...ops import gated_delta_rule as ops
from .rows import chunk_hook, recurrent_hook


class chunk_gated_delta_rule(nn.Module):
    """The gated delta rule over many tokens, packed or not. `chunk_size` changes no result, and is ignored."""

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
        return chunk_hook(
            ops.chunk_gated_delta_rule, inputs, initial_state, output_final_state, use_qk_l2norm_in_kernel, kwargs
        )


class recurrent_gated_delta_rule(nn.Module):
    """The gated delta rule for a decode step."""

    has_backward = True
    can_torch_compile = True

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        g: Tensor,
        beta: Tensor,
        initial_state: Tensor | None = None,
        output_final_state: bool = False,
        use_qk_l2norm_in_kernel: bool = False,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None]:
        inputs, options = (query, key, value, g, beta), (output_final_state, use_qk_l2norm_in_kernel, kwargs)
        return recurrent_hook(
            ops.chunk_gated_delta_rule, ops.fused_recurrent_gated_delta_rule, inputs, initial_state, *options
        )
