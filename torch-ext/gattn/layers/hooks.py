"""Whether other code can see, or change, the call of a module."""

from functools import partial
from types import MethodType
from typing import Any

from torch import nn

from ..ops.utils.private import has_forward_hooks, torch_hooks
from .swaps import forward_attribute

# These packages' hooks bring in a module's weights, and take arguments and results of any structure.
WEIGHT_MOVERS = ("accelerate.", "torch.distributed.fsdp.")


def hooks_of(module: nn.Module) -> list[Any]:
    """Its torch hooks, the global ones included, and accelerate's."""
    hooks: list[Any] = []
    if hasattr(module, "_hf_hook"):
        # accelerate's wrapper is a partial, and each appended hook nests the earlier ones.
        hooks += [module.forward.func if isinstance(module.forward, partial) else None, *_chained(module._hf_hook)]
    return hooks + torch_hooks(module)


def is_watched(module: nn.Module, trusted: tuple[str, ...] = WEIGHT_MOVERS) -> bool:
    """Whether it has a hook from outside the `trusted` packages."""
    return any(not str(getattr(hook, "__module__", None)).startswith(trusted) for hook in hooks_of(module))


def bound_forward(module: nn.Module) -> Any:
    """The function that a call runs, or None for a wrapper, such as PEFT's, that delegates to the module inside it."""
    forward = getattr(module, forward_attribute(module))
    return forward.__func__ if isinstance(forward, MethodType) and forward.__self__ is module else None


def runs_stock_forward(module: nn.Module, equivalents: tuple[str, ...] = ()) -> bool:
    """`equivalents` are the qualified names of other forwards that compute the same."""
    forward = bound_forward(module)
    if getattr(forward, "__qualname__", None) in equivalents:
        return not hasattr(forward, "__wrapped__")
    return forward is type(module).forward and _is_from(forward, "transformers.")


def is_plain_linear(module: nn.Module) -> bool:
    """Whether its call, without gradients or global hooks, is only the matmul with its weight."""
    if type(module) is not nn.Linear or "forward" in module.__dict__ or not _is_from(nn.Linear.forward, "torch."):
        return False
    return not has_forward_hooks(module) and module.bias is None


def _is_from(function: Any, package: str) -> bool:
    """`functools.wraps` gives a patch the module of the function that it wraps."""
    return function.__module__.startswith(package) and not hasattr(function, "__wrapped__")


def _chained(hook: Any) -> list[Any]:
    return [hook, *(inner for appended in getattr(hook, "hooks", ()) for inner in _chained(appended))]
