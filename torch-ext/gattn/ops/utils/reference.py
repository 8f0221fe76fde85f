"""The backward of a PyTorch reference, for use inside an op, where autograd itself is switched off."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor


def reference_gradients(
    function: Callable[..., tuple[Tensor, ...]], inputs: Sequence[Tensor | None], d_outputs: Sequence[Tensor | None]
) -> list[Tensor]:
    """The contiguous gradients of those inputs that are not None. A missing output gradient is zero."""

    def differentiate() -> list[Tensor]:
        leaves = [None if x is None else x.detach().requires_grad_() for x in inputs]
        present = [x for x in leaves if x is not None]
        loss = present[0].flatten()[:0].sum()  # has a graph even when there are no tokens
        for y, dy in zip(function(*leaves), d_outputs, strict=True):
            loss = loss if dy is None else loss + (y * dy).sum()
        gradients = torch.autograd.grad(loss, present, materialize_grads=True)
        return [dx.detach().clone(memory_format=torch.contiguous_format) for dx in gradients]

    # The dispatcher's switches belong to the thread, so a new one has autograd on.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(differentiate).result()


def in_input_order(gradients: Sequence[Tensor], inputs: Sequence[Tensor | None]) -> list[Tensor | None]:
    """Spread a backward op's results over the inputs, with None for those that were None."""
    remaining = iter(gradients)
    return [None if x is None else next(remaining) for x in inputs]
