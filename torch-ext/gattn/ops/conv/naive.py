"""The convolution in PyTorch: the definition, and what CPU tensors run."""

import torch
import torch.nn.functional as F
from torch import Tensor


def convolve(
    window: Tensor, count: int, weight: Tensor, bias: Tensor | None, residual: Tensor | None, silu: bool
) -> Tensor:
    """The fp32 outputs for the last `count` tokens of window [..., tokens, D], which has at least W − 1 before them."""
    width = weight.shape[1]
    first = window.shape[-2] - count - (width - 1)
    y = torch.stack([weight[:, w].float() * window.narrow(-2, first + w, count).float() for w in range(width)]).sum(0)
    if bias is not None:
        y = y + bias.float()
    if silu:
        y = F.silu(y)
    return y if residual is None else y + residual.float()


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    initial_state: Tensor | None,
    silu: bool,
    sequences: list[range],
) -> Tensor:
    """x is [B, T, D], and the sequences number its tokens through the whole batch."""
    tokens = x.flatten(0, 1)
    y = torch.zeros_like(tokens, memory_format=torch.contiguous_format)
    for n, sequence in enumerate(sequences):
        own = slice(sequence.start, sequence.stop)
        before = tokens.new_zeros(weight.mT.shape) if initial_state is None else initial_state[n].mT
        window = torch.cat([before.float(), tokens[own].float()])
        skip = None if residual is None else residual.flatten(0, 1)[own]
        y[own] = convolve(window, len(sequence), weight, bias, skip, silu)
    return y.view(x.shape)
