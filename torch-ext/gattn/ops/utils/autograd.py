"""What the ops' backwards share: saving records, naming gradients, and differentiating a PyTorch reference."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from .threads import NewThreads

Leaves = dict[str, Tensor]  # the inputs that get a gradient, by name, in the order in which a backward op returns them


def save(ctx: Any, *values: Any) -> None:
    """`ctx.save_for_backward` for tensors, options, and flat lists and records of them."""
    flat: list[Any] = []
    layout: list[tuple[Any, Any]] = []  # for each value: what rebuilds it or None, and its flat position
    for value in values:
        if isinstance(value, (list, tuple)):
            layout.append((getattr(type(value), "_make", type(value)), slice(len(flat), len(flat) + len(value))))
            flat += value
        else:
            layout.append((None, len(flat)))
            flat.append(value)
    ctx.tensor_positions = positions = [i for i, x in enumerate(flat) if isinstance(x, Tensor)]
    ctx.save_for_backward(*[flat[i] for i in positions])
    for i in positions:
        flat[i] = None
    ctx.options, ctx.layout = flat, layout


def saved(ctx: Any) -> list[Any]:
    flat = ctx.options.copy()
    for i, tensor in zip(ctx.tensor_positions, ctx.saved_tensors, strict=True):
        flat[i] = tensor
    return [flat[place] if make is None else make(flat[place]) for make, place in ctx.layout]


def as_allocated(x: Tensor) -> Tensor:
    """A result of the forward, dense and aligned as it was made. A saved-tensor hook may give it back as any view."""
    return x if x.is_contiguous() and x.data_ptr() % 16 == 0 else x.clone(memory_format=torch.contiguous_format)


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
            loss = loss if dy is None else loss + (y * dy.contiguous()).sum()
        gradients = torch.autograd.grad(loss, inputs, materialize_grads=True)
        return [dx.detach().clone(memory_format=torch.contiguous_format) for dx in gradients]

    # Inside an op autograd is off. The dispatcher's state is thread-local, so a new thread has it on.
    with NewThreads() as thread:
        return thread.submit(differentiate).result()
