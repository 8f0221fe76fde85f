"""What transformers does around a stock `forward`, and a replacement must do too."""

import warnings
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeAlias

import torch
from torch import Tensor

Forward: TypeAlias = Callable[..., Any]


def accepts_past_key_values(forward: Forward) -> Forward:
    """Accept `past_key_values`, the deprecated name of the `cache` argument."""

    @wraps(forward)
    def wrapped(self: Any, *args: Any, **kwargs: Any) -> Any:
        if "past_key_values" in kwargs:
            warn("`past_key_values` is deprecated in transformers: pass `cache`", FutureWarning)
            kwargs.setdefault("cache", kwargs.pop("past_key_values"))
        return forward(self, *args, **kwargs)

    return wrapped


def is_checkpointed(module: Any) -> bool:
    return module.gradient_checkpointing and module.training and torch.is_grad_enabled()


def in_graph(x: Tensor) -> bool:
    """Whether the call is being compiled or captured, so that it can't sync."""
    return torch.compiler.is_compiling() or (x.is_cuda and torch.cuda.is_current_stream_capturing())


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    if not torch.compiler.is_compiling():
        warnings.warn(message, category, stacklevel=3)
