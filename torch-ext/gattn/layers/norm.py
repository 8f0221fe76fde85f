"""Layers for a text model's RMS norms.

The stock forward takes eight launches, and keeps two fp32 copies of its input for the backward.
"""

from typing import Any

import torch
from torch import Tensor, nn

from ..ops.norm.api import MAX_SIZE, rms_norm
from ..ops.utils.op import PLAIN_TENSORS, is_traced


class RMSNorm(nn.Module):
    has_backward = True
    can_torch_compile = True

    def forward(self: Any, hidden_states: Tensor) -> Tensor:
        return _normed(self, hidden_states, self.variance_epsilon, zero_centered=False)


class RMSNormPromoting(nn.Module):
    """As in Llama, a weight of a wider type than the input widens the result."""

    has_backward = True
    can_torch_compile = True

    def forward(self: Any, hidden_states: Tensor) -> Tensor:
        if hidden_states.dtype != self.weight.dtype:
            return type(self).forward(self, hidden_states)
        return _normed(self, hidden_states, self.variance_epsilon, zero_centered=False)


class RMSNormZeroCentered(nn.Module):
    """Its scale is 1 + weight."""

    has_backward = True
    can_torch_compile = True

    def forward(self: Any, x: Tensor) -> Tensor:
        return _normed(self, x, self.eps, zero_centered=True)


def _normed(module: Any, x: Tensor, eps: float, zero_centered: bool) -> Tensor:
    """A compiler fuses the stock forward with its neighbours, and transforms and DTensors have rules for its ops."""
    weight = module.weight
    if is_traced() or type(x) not in PLAIN_TENSORS or type(weight) not in PLAIN_TENSORS or x.dtype == torch.float64:
        return type(module).forward(module, x)
    return rms_norm(x, weight, eps, zero_centered)


def has_supported_size(norm: Any) -> bool:
    return norm.weight.shape[0] <= MAX_SIZE
