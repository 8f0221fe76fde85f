"""`topk_indices`: the interface."""

import torch
from torch import Tensor

from ...utils.checks import check_flag, check_range, check_rank, check_tensor, checked_count
from ...utils.op import Op
from .. import naive
from ..common.arguments import MAX_KEYS, check_per_query
from .kernels import select


def topk_indices(
    logits: Tensor, topk: int, starts: Tensor | None = None, ends: Tensor | None = None, *, sorted: bool = True
) -> Tensor:
    """The columns of exactly the `topk` largest logits of each row. Ties go to the lower column.

    Args:
        logits: [Q, N]. −inf and NaN are never chosen.
        starts, ends: [Q]. Row i chooses among starts[i] <= j < ends[i], by default among all.
        sorted: False allows any order. The ascending one costs these kernels nothing, so it is what they give.

    Returns:
        int32 [Q, topk]: the columns in ascending order, padded with −1.
    """
    check_tensor("logits", logits, None)
    check_rank("logits", logits, "[Q, N]", 2)
    check_range("logits' length N", logits.shape[1], 0, MAX_KEYS)
    topk = checked_count("topk", topk, 0, MAX_KEYS)
    check_flag("sorted", sorted)
    for name, bounds in (("starts", starts), ("ends", ends)):
        if bounds is not None:
            check_per_query(name, bounds, logits, "[Q]", 1)
    return topk_op(logits, topk, starts, ends)


def new_indices(logits: Tensor, topk: int, starts: Tensor | None, ends: Tensor | None) -> Tensor:
    return logits.new_empty(logits.shape[0], topk, dtype=torch.int32)


def run_kernels(logits: Tensor, topk: int, starts: Tensor | None, ends: Tensor | None) -> Tensor:
    indices = new_indices(logits, topk, starts, ends)
    select(logits, starts, ends, indices, logits.shape[1])
    return indices


topk_op = Op("topk_indices", kernels=run_kernels, reference=naive.topk_indices, fake=new_indices, eager=True)
