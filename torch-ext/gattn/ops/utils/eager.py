"""Eager calls that go around the dispatcher.

Dispatch and autograd for a `torch.library` op cost the host more than the op's own checks and launches. With five such
ops in a layer, a prefill or a training step of 8,192 tokens would wait for the host.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from .launch import runs_kernels

PLAIN_TENSORS = (Tensor, torch.nn.Parameter)


def is_traced() -> bool:
    """Whether a compiler, a tracer, a mode or a transform must see each op."""
    return (
        torch.compiler.is_compiling()
        or is_in_torch_dispatch_mode()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    )


def needs_gradients(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


def with_autograd(
    op: Any, body: Callable[..., Any], setup_context: Callable[..., None], formula: Callable[..., Any]
) -> Callable[..., Any]:
    """Register the op's backward `formula`. The result stands for the op, and calls its `body` in eager mode."""
    op.register_autograd(formula, setup_context=setup_context)

    class EagerOp(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *arguments: Any) -> Any:
            setup_context(ctx, arguments, results := body(*arguments))
            ctx.returns_list = isinstance(results, list)
            return tuple(results) if ctx.returns_list else results

        @staticmethod
        def backward(ctx: Any, *gradients: Any) -> Any:
            return formula(ctx, gradients) if ctx.returns_list else formula(ctx, *gradients)

    def call(*arguments: Any) -> Any:
        if not runs_eagerly(tensors := [x for x in arguments if isinstance(x, Tensor)]):
            return op(*arguments)
        return EagerOp.apply(*arguments) if needs_gradients(*tensors) else body(*arguments)

    return call


def eager_backward(op: Any, body: Callable[..., Any]) -> Callable[..., Any]:
    """Stands for an op that gives gradients. Under `create_graph` it is the op, which refuses a second derivative."""

    def call(*arguments: Any) -> Any:
        skips = not torch.is_grad_enabled() and runs_eagerly([x for x in arguments if isinstance(x, Tensor)])
        return (body if skips else op)(*arguments)

    return call


def runs_eagerly(tensors: list[Tensor]) -> bool:
    return not is_traced() and runs_kernels(tensors[0]) and all(type(x) in PLAIN_TENSORS for x in tensors)
