"""What the ops' backwards share: saving records, naming gradients, and differentiating a PyTorch reference."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

Leaves = dict[str, Tensor]  # the inputs that get a gradient, by name, in the order in which a backward op returns them


def save(ctx: Any, *values: Any) -> None:
    """`ctx.save_for_backward` for tensors, options, and lists and records of them."""
    tensors: list[Tensor] = []
    ctx.values = _without_tensors(list(values), tensors)
    ctx.save_for_backward(*tensors)


def saved(ctx: Any) -> list[Any]:
    return _with_tensors(ctx.values, iter(ctx.saved_tensors))


def _without_tensors(value: Any, tensors: list[Tensor]) -> Any:
    """Move each tensor into `tensors`, and leave the class `Tensor` as its placeholder."""
    if isinstance(value, Tensor):
        tensors.append(value)
        return Tensor
    return _like(value, [_without_tensors(x, tensors) for x in value]) if isinstance(value, list | tuple) else value


def _with_tensors(value: Any, tensors: Iterator[Tensor]) -> Any:
    if value is Tensor:
        return next(tensors)
    return _like(value, [_with_tensors(x, tensors) for x in value]) if isinstance(value, list | tuple) else value


def _like(container: Any, items: list[Any]) -> Any:
    return container._make(items) if hasattr(container, "_make") else type(container)(items)


def given(**inputs: Tensor | None) -> Leaves:
    return {name: x for name, x in inputs.items() if x is not None}


def by_name(leaves: Leaves, gradients: Iterable[Tensor]) -> dict[str, Tensor]:
    return dict(zip(leaves, gradients, strict=True))


def new_gradients(leaves: Leaves) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in leaves.values()]


def reference_gradients(
    function: Callable[..., Sequence[Tensor]], leaves: Leaves, d_outputs: Sequence[Tensor | None]
) -> list[Tensor]:
    """The contiguous gradients of `function(**leaves)`, from inside an op. A missing output gradient is zero."""

    def differentiate() -> list[Tensor]:
        tracked = {name: x.detach().requires_grad_() for name, x in leaves.items()}
        inputs = list(tracked.values())
        loss = inputs[0].flatten()[:0].sum()  # has a graph even when there are no tokens
        for y, dy in zip(function(**tracked), d_outputs, strict=True):
            loss = loss if dy is None else loss + (y * dy).sum()
        gradients = torch.autograd.grad(loss, inputs, materialize_grads=True)
        return [dx.detach().clone(memory_format=torch.contiguous_format) for dx in gradients]

    # Inside an op autograd is off. The dispatcher's state is thread-local, so a new thread has it on.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(differentiate).result()
