"""The gated norm in PyTorch: the definition, and what CPU tensors run."""

import torch
import torch.nn.functional as F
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
    gate = F.logsigmoid(g).exp()  # the gradient of `torch.sigmoid` rounds to zero from g = 17 on
    return y * (g * gate if silu else gate), total
