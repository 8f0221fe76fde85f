"""The norm in PyTorch: the definition, and what CPU tensors run."""

import torch
import torch.nn.functional as F
from torch import Tensor


def rms_norm_gated(
    x: Tensor,
    g: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    silu: bool,
    eps: float,
    zero_centered: bool,
) -> tuple[Tensor, Tensor]:
    """y and x + residual, in fp32."""
    total = x.float() if residual is None else x.float() + residual.float()
    y = total * torch.rsqrt(total.square().mean(-1, keepdim=True) + eps)
    if weight is not None:
        y = y * (weight.float() + zero_centered)
    if bias is not None:
        y = y + bias.float()
    if g is None:
        return y, total
    g = g.float()
    gate = F.logsigmoid(g).exp()  # the gradient of `torch.sigmoid` rounds to zero from g = 17 on
    return y * (g * gate if silu else gate), total
