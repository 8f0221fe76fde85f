"""The norm of each head's output, with its weight."""

from typing import Any

import torch
from torch import Tensor, nn

from ..ops.norm.api import rms_norm, rms_norm_gated


class OutputNorm(nn.Module):
    """RMS norm over the last dimension, times activation(gate) if there is a gate."""

    def __init__(self, size: int, eps: float, activation: str, **factory: Any) -> None:
        super().__init__()
        self.eps, self.activation = eps, activation
        self.weight = nn.Parameter(torch.ones(size, **factory))

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)

    def forward(self, x: Tensor, gate: Tensor | None) -> Tensor:
        if gate is None:
            return rms_norm(x, self.weight, self.eps, zero_centered=False)
        return rms_norm_gated(x, gate, self.weight, None, self.activation, eps=self.eps)

    def extra_repr(self) -> str:
        return f"{self.weight.shape[0]}, eps={self.eps}"
