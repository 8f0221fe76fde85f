"""`indexer_kl_loss`: the interface and autograd."""

from typing import Any

import torch
from torch import Tensor

from ...._ops import add_op_namespace_prefix
from ...utils.checks import check_range, check_shape
from ...utils.launch import choose_kernels, runs_kernels
from ...utils.reference import reference_gradients
from .. import naive
from ..common.arguments import (
    LOSS_SCHEMA,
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
    """The loss that teaches the indexer the attention's choices: KL(target ‖ softmax of its logits) over the picks.

    The target is the attention's probabilities, summed over the heads and normalised. Only `index_q`, `index_k` and
    `weights` get gradients.

    Args:
        index_q, index_k, weights: the q, k and weights of `indexer_logits`, not in fp8. index_k is rounded to
            index_q's type.
        indices: [Q, topk], rows of index_k. One outside them is skipped.
        q, kv, scale, k_rope: those of `sparse_attention`.
        lse: [Q, H] from `sparse_attention`. It is needed if the attention also covered a sink or other keys, and
            otherwise saves a pass.
        kv_indices: [Q, topk, group], the rows of kv that each pick stands for. By default, the one of its own number.

    Returns:
        fp32 [Q], with zero for a query with no pick.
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
    attention = [None if x is None else x.detach() for x in (q, kv, k_rope, lse)]
    return loss_op(index_q, index_k, weights, indices, *attention, kv_indices, checked_scale(scale, q))[0]


def target_mass(x: Loss) -> Tensor:
    length = x.index_k.shape[0]
    if x.kv_indices is None:
        k_rope = None if x.k_rope is None else x.k_rope[:length]
        return attention_mass(x.q, x.kv[:length], k_rope, x.indices, x.lse, x.scale)
    rows = x.kv_indices.where(((x.indices >= 0) & (x.indices < length))[..., None], -1)
    return attention_mass(x.q, x.kv, x.k_rope, rows.flatten(1), x.lse, x.scale).view(rows.shape).sum(2)


@torch.library.custom_op(
    add_op_namespace_prefix("indexer_kl_loss"), mutates_args=(), schema=f"({LOSS_SCHEMA}) -> (Tensor, Tensor)"
)
def loss_op(*arguments: Any) -> tuple[Tensor, Tensor]:
    """The loss, and the gradient of each pick's logit."""
    x = Loss(*arguments)
    if not choose_kernels("indexer_kl_loss", *x[:-1]):
        with torch.autocast("cpu", enabled=False):
            loss, d_logits = naive.divergence(**x._asdict())
        return loss, d_logits.contiguous()
    with torch.cuda.device_of(x.q):
        return divergence(*x[:4], target_mass(x))


@loss_op.register_fake
def _(*arguments: Any) -> tuple[Tensor, Tensor]:
    x = Loss(*arguments)
    return x.q.new_empty(x.q.shape[0], dtype=torch.float32), x.q.new_empty(x.indices.shape, dtype=torch.float32)


@torch.library.custom_op(add_op_namespace_prefix("indexer_kl_loss_backward"), mutates_args=())
def loss_backward_op(
    d_loss: Tensor, d_logits: Tensor, index_q: Tensor, index_k: Tensor, weights: Tensor, indices: Tensor
) -> list[Tensor]:
    if not runs_kernels(index_q):
        return reference_gradients(
            lambda *leaves: naive.picked_logits(leaves[0], leaves[1], leaves[2], indices),
            (index_q, index_k, weights),
            (d_loss[:, None] * d_logits, None),
        )
    with torch.cuda.device_of(index_q):
        return divergence_backward(d_loss, d_logits, index_q, index_k, weights, indices)


@loss_backward_op.register_fake
def _(d_loss: Tensor, d_logits: Tensor, *arguments: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in arguments[:3]]


def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(output[1], *inputs[:4])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def backward(ctx: Any, d_loss: Tensor | None, unused: None) -> tuple[Tensor | None, ...]:
    if d_loss is None:
        return (None,) * 10
    return *loss_backward_op(d_loss, *ctx.saved_tensors), *[None] * 7


loss_op.register_autograd(backward, setup_context=setup_context)
