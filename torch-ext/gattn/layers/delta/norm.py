"""The layer for transformers' `RMSNormGated` hook."""

from typing import Any

from torch import Tensor, nn

from ...ops.norm import rms_norm_gated


class RMSNormGated(nn.Module):
    has_backward = True
    can_torch_compile = True

    def forward(self: Any, hidden_states: Tensor, gate: Tensor) -> Tensor:
        return rms_norm_gated(hidden_states, gate, self.weight, None, self.activation, eps=self.variance_epsilon)
