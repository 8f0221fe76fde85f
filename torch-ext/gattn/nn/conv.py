"""The short convolution, with its weights."""

from typing import Any

import torch
from torch import Tensor, nn

from ..ops.conv import causal_conv1d, causal_conv1d_update


class ShortConvolution(nn.Module):
    """A depthwise causal convolution and SiLU. Its parameters are shaped and drawn as `nn.Conv1d`'s."""

    def __init__(self, channels: int, width: int, bias: bool, **factory: Any) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(channels, 1, width, **factory))
        self.bias = nn.Parameter(torch.empty(channels, **factory)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = self.weight.shape[2] ** -0.5
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -bound, bound)

    def forward(
        self, x: Tensor, window: Tensor | None, in_place: bool = False, **options: Any
    ) -> tuple[Tensor, Tensor | None]:
        """`window` [N, D, W] has the tokens before x. `in_place` shifts x into it. `options` are `causal_conv1d`'s."""
        weight = self.weight.squeeze(1)
        if in_place and window is not None:
            return causal_conv1d_update(x, window, weight=weight, bias=self.bias, activation="silu")
        return causal_conv1d(x, weight, self.bias, initial_state=window, activation="silu", **options)

    def extra_repr(self) -> str:
        return f"{self.weight.shape[0]}, width={self.weight.shape[2]}, bias={self.bias is not None}"
