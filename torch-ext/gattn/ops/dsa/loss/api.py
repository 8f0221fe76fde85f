"""`indexer_kl_loss`: the interface, over top-k indices or over ranges."""

from torch import Tensor

from ...utils.checks import check_range, check_shape
from ..common.arguments import (
    MAX_INDEXER_WIDTH,
    MAX_KEYS,
    Loss,
    RangeLoss,
    check_attention,
    check_indices_and_ranges,
    check_keys,
    check_per_head,
    check_per_query,
    check_queries,
    checked_scale,
)
from .ranges import range_loss_op
from .selected import loss_op


def indexer_kl_loss(
    index_q: Tensor,
    index_k: Tensor,
    weights: Tensor,
    indices: Tensor | None,
    q: Tensor,
    kv: Tensor,
    *,
    scale: float | None = None,
    lse: Tensor | None = None,
    k_rope: Tensor | None = None,
    kv_indices: Tensor | None = None,
    starts: Tensor | None = None,
    ends: Tensor | None = None,
) -> Tensor:
    """The loss that trains the indexer: KL(target ‖ softmax of its logits) over each query's selected keys.

    The target is the attention's probabilities, summed over the heads and normalised. Only `index_q`, `index_k` and
    `weights` get gradients.

    Args:
        index_q, index_k, weights: the q, k and weights of `indexer_logits`, not in fp8. index_k is rounded to
            index_q's type.
        indices: [Q, topk], rows of index_k. One outside them is skipped. None if there are ranges.
        q, kv, scale, k_rope: those of `sparse_attention`.
        lse: [Q, H] from `sparse_attention`. It is needed if the attention also covered a sink or other keys, and
            otherwise saves a pass.
        kv_indices: [Q, topk, group], the rows of kv that each index stands for. By default, index j stands for row j.
        starts, ends: [Q], in place of `indices`. Query i selects every key starts[i] <= j < ends[i].

    Returns:
        fp32 [Q], with zero for a query with no selected key.
    """
    check_queries("index_q", index_q, None, MAX_INDEXER_WIDTH)
    check_keys("index_k", index_k, index_q, None, index_q.shape[2])
    check_per_head("weights", weights, index_q)
    check_indices_and_ranges(indices, starts, ends, index_q)
    if indices is not None and starts is not None:
        raise ValueError("indices must be None with starts and ends: the loss is over one or the other")
    check_attention(q, kv, k_rope, None, index_q.device)
    check_shape("q", q, "[Q, H, D]", (index_q.shape[0], *q.shape[1:]))
    if lse is not None:
        check_per_head("lse", lse, q)
    if kv_indices is not None:
        if indices is None:
            raise ValueError("kv_indices must be None with starts and ends, where key j stands for row j of kv")
        check_per_query("kv_indices", kv_indices, q, "[Q, topk, group]", 3)
        check_shape("kv_indices", kv_indices, "[Q, topk, group]", (*indices.shape, kv_indices.shape[2]))
        check_range("kv_indices' topk · group", indices.shape[1] * kv_indices.shape[2], 0, MAX_KEYS)
    # Detached, the attention's inputs don't make the loss ask for a gradient that it can't give.
    k_rope, lse = (None if x is None else x.detach() for x in (k_rope, lse))
    scale = checked_scale(scale, q)
    q, kv = q.detach(), kv.detach()
    if indices is None:
        assert starts is not None and ends is not None
        indexer = index_q, index_k, weights, starts, ends
        return range_loss_op(RangeLoss(*indexer, q, kv, k_rope, lse, scale, group=1, longest=index_k.shape[0]))
    loss, _ = loss_op(Loss(index_q, index_k, weights, indices, q, kv, k_rope, lse, kv_indices, scale))
    return loss
