"""The gated norm in PyTorch: the definition, and what CPU tensors run."""

import torch
from torch import Tensor


def rms_norm_gated(
    x: Tensor, g: Tensor, weight: Tensor | None, bias: Tensor | None, residual: Tensor | None, silu: bool, eps: float
) -> tuple[Tensor, Tensor]:
    """y and x + residual, in fp32."""
    total, g = x.float() if residual is None else x.float() + residual.float(), g.float()
    y = total * torch.rsqrt(total.square().mean(-1, keepdim=True) + eps)
    if weight is not None:
        y = y * weight.float()
    if bias is not None:
        y = y + bias.float()
    return y * (g * g.sigmoid() if silu else g.sigmoid()), total
