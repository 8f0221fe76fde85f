"""The checks that the convolution's two forms share."""

from typing import Any

from torch import Tensor

from ..utils.checks import check_range, check_rank, check_shape, check_tensor

MAX_WIDTH = 16  # the window stays in registers
FUSED_ACTIVATIONS = (None, "silu", "swish")


def check_filter(x: Tensor, weight: Any, bias: Tensor | None, residual: Tensor | None, activation: str | None) -> None:
    check_tensor("weight", weight, x.device)
    check_rank("weight", weight, "[D, W]", 2)
    check_range("weight's width W", weight.shape[1], 1, MAX_WIDTH)
    if bias is not None:
        check_tensor("bias", bias, x.device)
        check_shape("bias", bias, "[D]", weight.shape[:1])
    if residual is not None:
        check_tensor("residual", residual, x.device)
        check_shape("residual", residual, "of x", x.shape)
    if activation not in FUSED_ACTIVATIONS:
        raise ValueError(f"activation must be None, 'silu' or 'swish', got {activation!r}")
