"""The all-gather between ranks, and its form with a backward, by which attention gets the other ranks' keys."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..utils.autograd import save, saved
from ..utils.launch import PRECOMPILING
from ..utils.op import Gradients, Op
from ..utils.private import process_group_named


def gather(x: Tensor, group: str) -> Tensor:
    """[P, ...]: every rank's x."""
    ranks = process_group_named(group)
    gathered = x.new_empty(ranks.size(), *x.shape)
    if not PRECOMPILING.get():  # the other ranks may not be precompiling, and would not join
        dist.all_gather(list(gathered), x.contiguous(), ranks)
    return gathered


def reduce_scatter(x: Tensor, group: str) -> Tensor:
    """The sum of every rank's x[this rank], which is taken in at least fp32."""
    terms = x.to(torch.promote_types(x.dtype, torch.float32)).contiguous()
    total = terms.new_empty(x.shape[1:])
    dist.reduce_scatter(total, list(terms), group=process_group_named(group))
    return total.to(x.dtype)


def backward(ctx: Any, d_gathered: Tensor) -> Gradients:
    return {"x": reduce_scatter_op(d_gathered, *saved(ctx))}


all_gather_op = Op(
    "all_gather",
    kernels=gather,
    reference=None,
    fake=lambda x, group: x.new_empty(process_group_named(group).size(), *x.shape),
)
reduce_scatter_op = Op(
    "reduce_scatter", kernels=reduce_scatter, reference=None, fake=lambda x, group: x.new_empty(x.shape[1:])
)
all_gather_op.define_backward(lambda ctx, gathered, x, group: save(ctx, group), backward)
