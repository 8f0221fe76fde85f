"""Argument checks. Each error names the argument, what came and what was expected."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
INDICES = (torch.int32, torch.int64)


def check_tensor(name: str, x: Any, device: torch.device | None, dtypes: Sequence[torch.dtype] = FLOATS) -> None:
    """`device` is that of the op's first tensor, or None for that tensor itself."""
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(x).__name__}")
    if x.dtype not in dtypes:
        raise TypeError(f"{name} must have dtype {' or '.join([str(dtype) for dtype in dtypes])}, got {x.dtype}")
    if device is None:
        if not (x.is_cuda or x.is_cpu or x.is_meta):
            raise ValueError(f"{name} must be on a CUDA device or the CPU, got {x.device}")
    elif x.device != device:
        raise ValueError(f"{name} must be on {device} with the other inputs, got {x.device}")


def check_rank(name: str, x: Tensor, layout: str, *ranks: int) -> None:
    if x.ndim not in ranks:
        raise ValueError(f"{name} must have shape {layout}, got {list(x.shape)}")


def check_shape(name: str, x: Tensor, layout: str, shape: Sequence[int]) -> None:
    if x.shape != tuple(shape):
        raise ValueError(f"{name} must have shape {layout} = {list(shape)}, got {list(x.shape)}")


def check_range(name: str, size: int, low: int, high: int) -> None:
    if not low <= size <= high:
        raise ValueError(f"{name} must be from {low} to {high}, got {size}")


def checked_count(name: str, value: Any, low: int, high: int) -> Any:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral | torch.SymInt):
        raise TypeError(f"{name} must be an int, got {type(value).__name__}")
    count: Any = value if isinstance(value, int | torch.SymInt) else int(value)
    check_range(name, count, low, high)
    return count


def check_flag(name: str, x: Any) -> None:
    if not isinstance(x, bool):
        raise TypeError(f"{name} must be True or False, got {type(x).__name__}")


def check_number(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")
    return float(value)


def check_finite(name: str, value: Any, signed: bool) -> float:
    value = check_number(name, value)
    if not (-math.inf < value < math.inf and (signed or value >= 0)):
        raise ValueError(f"{name} must be finite{'' if signed else ' and at least 0'}, got {value}")
    return value


def check_boundaries(cu_seqlens: Any, device: torch.device | None) -> None:
    check_tensor("cu_seqlens", cu_seqlens, device, INDICES)
    if cu_seqlens.ndim != 1 or cu_seqlens.shape[0] == 0:
        raise ValueError(f"cu_seqlens must have shape [N + 1], got {list(cu_seqlens.shape)}")


def check_packing(cu_seqlens: Any, name: str, x: Tensor) -> int:
    """Check the sequence boundaries of x [B, T, ...], if any, and return the number of sequences."""
    if cu_seqlens is None:
        return x.shape[0]
    check_boundaries(cu_seqlens, x.device)
    if x.shape[0] != 1:
        raise ValueError(f"with cu_seqlens, {name} must have a batch size of 1, got {x.shape[0]}")
    return cu_seqlens.shape[0] - 1


def check_writable(name: str, x: Tensor) -> None:
    for size, stride in zip(x.shape, x.stride(), strict=True):
        if stride == 0 and size > 1:
            raise ValueError(f"{name} is updated in place and must not be an expanded view, got strides {x.stride()}")
