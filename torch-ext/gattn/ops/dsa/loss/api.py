"""`indexer_kl_loss`: the interface and autograd."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...utils.autograd import by_name, new_gradients, reference_gradients, save, saved
from ...utils.checks import check_range, check_shape
from ...utils.op import BackwardOp, Gradients, Op
from .. import naive
from ..common.arguments import (
    MAX_INDEXER_WIDTH,
    MAX_KEYS,
    Loss,
    check_attention,
    check_indices,
    check_keys,
    check_per_head,
    check_per_query,
    check_queries,
    checked_scale,
)
from .divergence import divergence, divergence_backward
from .target import attention_mass


def indexer_kl_loss(
    index_q: Tensor,
    index_k: Tensor,
    weights: Tensor,
    indices: Tensor,
    q: Tensor,
    kv: Tensor,
    *,
    scale: float | None = None,
    lse: Tensor | None = None,
    k_rope: Tensor | None = None,
    kv_indices: Tensor | None = None,
) -> Tensor:
    """The loss that trains the indexer: KL(target ‖ softmax of its logits) over each query's selected keys.

    The target is the attention's probabilities, summed over the heads and normalised. Only `index_q`, `index_k` and
    `weights` get gradients.

    Args:
        index_q, index_k, weights: the q, k and weights of `indexer_logits`, not in fp8. index_k is rounded to
            index_q's type.
        indices: [Q, topk], rows of index_k. One outside them is skipped.
        q, kv, scale, k_rope: those of `sparse_attention`.
        lse: [Q, H] from `sparse_attention`. It is needed if the attention also covered a sink or other keys, and
            otherwise saves a pass.
        kv_indices: [Q, topk, group], the rows of kv that each index stands for. By default, index j stands for row j.

    Returns:
        fp32 [Q], with zero for a query with no selected key.
    """
    check_queries("index_q", index_q, None, MAX_INDEXER_WIDTH)
    check_keys("index_k", index_k, index_q, None, index_q.shape[2])
    check_per_head("weights", weights, index_q)
    check_indices(indices, index_q)
    check_attention(q, kv, k_rope, None, index_q.device)
    check_shape("q", q, "[Q, H, D]", (index_q.shape[0], *q.shape[1:]))
    if lse is not None:
        check_per_head("lse", lse, q)
    if kv_indices is not None:
        check_per_query("kv_indices", kv_indices, q, "[Q, topk, group]", 3)
        check_shape("kv_indices", kv_indices, "[Q, topk, group]", (*indices.shape, kv_indices.shape[2]))
        check_range("kv_indices' topk · group", indices.shape[1] * kv_indices.shape[2], 0, MAX_KEYS)
    # Detached, the attention's inputs don't make the loss ask for a gradient that it can't give.
    k_rope, lse = (None if x is None else x.detach() for x in (k_rope, lse))
    scale = checked_scale(scale, q)
    loss, _ = loss_op(Loss(index_q, index_k, weights, indices, q.detach(), kv.detach(), k_rope, lse, kv_indices, scale))
    return loss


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


def run_backward_kernels(d_loss: Tensor, d_logits: Tensor, trained: Trained, indices: Tensor) -> list[Tensor]:
    return divergence_backward(d_loss, d_logits, *trained, indices)


def run_backward_reference(d_loss: Tensor, d_logits: Tensor, trained: Trained, indices: Tensor) -> list[Tensor]:
    logits = partial(naive.selected_logits, indices=indices)
    return reference_gradients(logits, trained._asdict(), [d_loss[:, None] * d_logits, None])


def prepare_backward(ctx: Any, results: tuple[Tensor, Tensor], x: Loss) -> None:
    _, d_logits = results
    save(ctx, d_logits, Trained(x.index_q, x.index_k, x.weights), x.indices)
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
    fake=lambda d_loss, d_logits, trained, indices: new_gradients(trained._asdict()),
    eager=True,
)
loss_op.define_backward(prepare_backward, backward)
