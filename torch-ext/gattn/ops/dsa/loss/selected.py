"""The loss over each query's top-k keys. It keeps the logits' gradient [Q, topk] for the backward."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...utils.autograd import by_name, new_gradients, reference_gradients, save, saved
from ...utils.op import BackwardOp, Gradients, Op
from .. import naive
from ..common.arguments import Loss, RangeLoss
from .divergence import divergence, divergence_backward
from .target import attention_mass


def target_mass(x: Loss) -> Tensor:
    """The unnormalised target [Q, topk]."""
    length = x.index_k.shape[0]
    if x.kv_indices is None:
        k_rope = None if x.k_rope is None else x.k_rope[:length]
        return attention_mass(x.q, x.kv[:length], k_rope, x.indices, x.lse, x.scale)
    rows = x.kv_indices.where(((x.indices >= 0) & (x.indices < length))[..., None], -1)
    return attention_mass(x.q, x.kv, x.k_rope, rows.flatten(1), x.lse, x.scale).view(rows.shape).sum(2)


def run_kernels(x: Loss) -> tuple[Tensor, Tensor]:
    """The loss, and the gradient of the logit at each top-k position."""
    return divergence(x.index_q, x.index_k, x.weights, x.indices, target_mass(x))


def run_reference(x: Loss) -> tuple[Tensor, Tensor]:
    loss, d_logits = naive.divergence(**x._asdict())
    return loss, d_logits.contiguous()


def new_results(x: Loss) -> tuple[Tensor, Tensor]:
    return x.q.new_empty(x.q.shape[0], dtype=torch.float32), x.q.new_empty(x.indices.shape, dtype=torch.float32)


class Trained(NamedTuple):
    """The inputs that get gradients."""

    index_q: Tensor
    index_k: Tensor
    weights: Tensor


def trained_of(x: Loss | RangeLoss) -> Trained:
    return Trained(x.index_q, x.index_k, x.weights)


def with_wide_keys(trained: Trained) -> Trained:
    """index_k's gradient is fp32, so that slabs of queries can add theirs up. Autograd rounds it to index_k's type."""
    return trained._replace(index_k=trained.index_k.float())


def new_trained_gradients(trained: Trained) -> list[Tensor]:
    return new_gradients(with_wide_keys(trained)._asdict())


def run_backward_kernels(d_loss: Tensor, d_logits: Tensor, trained: Trained, indices: Tensor) -> list[Tensor]:
    return divergence_backward(d_loss, d_logits, *trained, indices)


def run_backward_reference(d_loss: Tensor, d_logits: Tensor, trained: Trained, indices: Tensor) -> list[Tensor]:
    logits = partial(naive.selected_logits, indices=indices)
    return reference_gradients(logits, with_wide_keys(trained)._asdict(), [d_loss[:, None] * d_logits, None])


def prepare_backward(ctx: Any, results: tuple[Tensor, Tensor], x: Loss) -> None:
    _, d_logits = results
    save(ctx, d_logits, trained_of(x), x.indices)
    ctx.mark_non_differentiable(d_logits)
    ctx.set_materialize_grads(False)


def backward(ctx: Any, d_loss: Tensor | None, unused: None) -> Gradients:
    d_logits, trained, indices = saved(ctx)
    return {} if d_loss is None else by_name(trained._asdict(), loss_backward_op(d_loss, d_logits, trained, indices))


loss_op = Op("indexer_kl_loss", kernels=run_kernels, reference=run_reference, fake=new_results, eager=True)
loss_backward_op = BackwardOp(
    "indexer_kl_loss_backward",
    kernels=run_backward_kernels,
    reference=run_backward_reference,
    fake=lambda d_loss, d_logits, trained, indices: new_trained_gradients(trained),
    eager=True,
)
loss_op.define_backward(prepare_backward, backward)
