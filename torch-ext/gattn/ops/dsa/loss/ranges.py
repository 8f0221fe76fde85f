"""The loss over each query's whole range of keys, on the latent. `warm_up.py` has it for the expanded form.

One slab of queries at a time has its ranges written out as indices, and takes the top-k loss. The logits' gradient
would be [Q, N], so it is not kept: the backward computes each slab's again.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ...utils.autograd import by_name, save, saved
from ...utils.op import BackwardOp, Gradients, Op
from ..common.arguments import Loss, RangeLoss
from ..common.slabs import even_slabs
from . import selected

SLAB_BYTES = 2**30
KERNEL_PAIR_BYTES = 16  # for each query and key: its index, mass and logit, and the temporaries that make the index


def pair_bytes_of_reference(x: RangeLoss) -> int:
    """It gathers both kinds of key for each query, and has several tensors with a value for each head."""
    return 4 * sum(q.shape[2] + 6 * q.shape[1] for q in (x.index_q, x.q))


def as_indices(starts: Tensor, ends: Tensor, length: int, longest: int) -> Tensor:
    """[Q, `longest` rounded up to 16]. The padding comes last, where the kernels skip it."""
    starts, ends = (bound.clamp(0, length).int()[:, None] for bound in (starts, ends))
    positions = starts + torch.arange(-(-longest // 16) * 16, dtype=torch.int32, device=starts.device)
    return positions.masked_fill_(positions >= ends, -1)


def slabs_of(x: RangeLoss, pair_bytes: int) -> Iterator[tuple[slice, Loss]]:
    length = len(x.index_k)
    for slab in even_slabs(len(x.q), x.longest * x.group * pair_bytes, SLAB_BYTES):
        indices, members = as_indices(x.starts[slab], x.ends[slab], length, x.longest), None
        if x.group > 1:  # those of a −1 are all negative
            members = indices[..., None] * x.group + torch.arange(x.group, dtype=torch.int32, device=indices.device)
        lse = None if x.lse is None else x.lse[slab]
        indexer = x.index_q[slab], x.index_k, x.weights[slab], indices
        yield slab, Loss(*indexer, x.q[slab], x.kv, x.k_rope, lse, members, x.scale)


def new_loss(x: RangeLoss) -> Tensor:
    return x.q.new_empty(x.q.shape[0], dtype=torch.float32)


def loss_by_slabs(x: RangeLoss, pair_bytes: int, forward: Callable[[Loss], tuple[Tensor, Tensor]]) -> Tensor:
    loss = new_loss(x)
    for slab, inputs in slabs_of(x, pair_bytes):
        loss[slab] = forward(inputs)[0]
    return loss


def gradients_by_slabs(
    d_loss: Tensor,
    x: RangeLoss,
    pair_bytes: int,
    forward: Callable[[Loss], tuple[Tensor, Tensor]],
    backward: Callable[..., list[Tensor]],
) -> list[Tensor]:
    dq, d_weights = x.index_q.new_empty(x.index_q.shape), x.weights.new_empty(x.weights.shape)
    dk = x.index_k.new_zeros(x.index_k.shape, dtype=torch.float32)
    for slab, inputs in slabs_of(x, pair_bytes):
        trained = selected.trained_of(inputs)
        dq[slab], slab_dk, d_weights[slab] = backward(d_loss[slab], forward(inputs)[1], trained, inputs.indices)
        dk += slab_dk
    return [dq, dk, d_weights]


def run_kernels(x: RangeLoss) -> Tensor:
    return loss_by_slabs(x, KERNEL_PAIR_BYTES, selected.run_kernels)


def run_reference(x: RangeLoss) -> Tensor:
    return loss_by_slabs(x, pair_bytes_of_reference(x), selected.run_reference)


def run_backward_kernels(d_loss: Tensor, x: RangeLoss) -> list[Tensor]:
    return gradients_by_slabs(d_loss, x, KERNEL_PAIR_BYTES, selected.run_kernels, selected.run_backward_kernels)


def run_backward_reference(d_loss: Tensor, x: RangeLoss) -> list[Tensor]:
    pair_bytes = pair_bytes_of_reference(x)
    return gradients_by_slabs(d_loss, x, pair_bytes, selected.run_reference, selected.run_backward_reference)


def backward(ctx: Any, d_loss: Tensor) -> Gradients:
    (x,) = saved(ctx)
    return by_name(selected.trained_of(x)._asdict(), range_loss_backward_op(d_loss, x))


range_loss_op = Op(
    "indexer_range_loss",
    kernels=run_kernels,
    reference=run_reference,
    fake=new_loss,
    eager=True,
    logged_as="indexer_kl_loss",
)
range_loss_backward_op = BackwardOp(
    "indexer_range_loss_backward",
    kernels=run_backward_kernels,
    reference=run_backward_reference,
    fake=lambda d_loss, x: selected.new_trained_gradients(selected.trained_of(x)),
    eager=True,
)
range_loss_op.define_backward(lambda ctx, loss, x: save(ctx, x), backward)
