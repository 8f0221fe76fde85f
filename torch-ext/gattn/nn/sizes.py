"""A layer's heads, and how values that are too wide for the ops are split."""

import math
import sys
from typing import Any

from ..ops.utils.checks import check_finite, checked_count

MIN_HEAD_DIM, MAX_HEAD_DIM = 16, 256  # the ops' limits


def positive_count(name: str, value: Any) -> int:
    count = checked_count(name, value, -sys.maxsize, sys.maxsize)
    if count < 1:
        raise ValueError(f"{name} must be at least 1, got {count}")
    return count


def value_heads(num_heads: int, num_v_heads: Any) -> int:
    count = num_heads if num_v_heads is None else positive_count("num_v_heads", num_v_heads)
    if count % num_heads:
        raise ValueError(f"num_v_heads must be a multiple of num_heads = {num_heads}, got {count}")
    return count


def value_head_dim(head_dim: int, expand_v: Any) -> int:
    size = head_dim * check_finite("expand_v", expand_v, signed=True)
    if not math.isclose(size, round(size), rel_tol=1e-5) or round(size) < MIN_HEAD_DIM:
        raise ValueError(f"head_dim · expand_v must be a whole number from {MIN_HEAD_DIM} up, got {size:g}")
    return round(size)


def value_splits(head_v_dim: int) -> int:
    """The fewest equal splits of a value head that the ops take."""
    for size in range(min(head_v_dim, MAX_HEAD_DIM), MIN_HEAD_DIM - 1, -1):
        if head_v_dim % size == 0:
            return head_v_dim // size
    raise ValueError(f"head_dim · expand_v must have a divisor from {MIN_HEAD_DIM} to {MAX_HEAD_DIM}, got {head_v_dim}")
