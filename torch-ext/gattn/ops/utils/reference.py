"""The backward of a PyTorch reference, for use inside an op, where autograd itself is switched off."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


def reference_gradients(
    function: Callable[..., tuple[Tensor, ...]], inputs: Sequence[Tensor | None], d_outputs: Sequence[Tensor | None]
) -> list[Tensor]:
    """The contiguous gradients of those inputs that are not None. A missing output gradient is zero."""

    def of_present(*present: Tensor) -> tuple[Tensor, ...]:
        remaining = iter(present)
        return function(*(None if x is None else next(remaining) for x in inputs))

    outputs, backward = torch.func.vjp(of_present, *(x for x in inputs if x is not None))[:2]
    given = (torch.zeros_like(y) if dy is None else dy.to(y.dtype) for y, dy in zip(outputs, d_outputs, strict=True))
    return [dx.clone(memory_format=torch.contiguous_format) for dx in backward(tuple(given))]


def in_input_order(gradients: Sequence[Tensor], inputs: Sequence[Tensor | None]) -> list[Tensor | None]:
    """Spread a backward op's results over the inputs, with None for those that were None."""
    remaining = iter(gradients)
    return [None if x is None else next(remaining) for x in inputs]
