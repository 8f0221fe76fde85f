"""`indexer_logits` and `indexer_topk`: the interfaces, and the slabs that bound the memory."""

from typing import Any

import torch
from torch import Tensor

from ...._ops import add_op_namespace_prefix
from ...utils.checks import checked_count
from ...utils.launch import check_fp8_support, choose_kernels
from .. import naive
from ..common.arguments import FP8, INDEXER_SCHEMA, MAX_KEYS, Indexer, check_indexer, count_positions
from ..common.slabs import even_slabs
from ..topk.kernels import select, tile_for, workspace_size
from .logits import may_share_keys, score

SLAB_BYTES = 768 * 2**20


def indexer_logits(
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    starts: Tensor,
    ends: Tensor,
    *,
    k_scale: Tensor | None = None,
    block_table: Tensor | None = None,
) -> Tensor:
    """The lightning indexer's scores: Σ_h weights[i, h] · relu(q[i, h] · k[j]) · k_scale[j]. For inference.

    Args:
        q: [Q, H, D], which may be fp8 e4m3. Multiply its scale into `weights`.
        k: [N, D], or with `block_table` a paged cache [blocks, page, D]. It may be fp8 e4m3. Unless q is, it is
            rounded to q's type.
        weights: [Q, H].
        starts, ends: [Q]. Query i sees the keys starts[i] <= j < ends[i].
        k_scale: [N], or [blocks, page].
        block_table: [Q, pages], the block that holds each page of a query's keys. N is then pages · page.

    Returns:
        fp32 [Q, N], with −inf outside each query's range.
    """
    inputs = Indexer(q, k, weights, starts, ends, k_scale, block_table)
    check_indexer(*inputs)
    return logits_op(*inputs)


def indexer_topk(
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    starts: Tensor,
    ends: Tensor,
    topk: int,
    *,
    k_scale: Tensor | None = None,
    block_table: Tensor | None = None,
) -> Tensor:
    """`topk_indices` of `indexer_logits`, with under 1 GiB of scores at a time.

    Returns:
        int32 [Q, topk]: each query's best keys in ascending order, then −1 for what is missing.
    """
    inputs = Indexer(q, k, weights, starts, ends, k_scale, block_table)
    check_indexer(*inputs)
    return indexer_topk_op(*inputs, checked_count("topk", topk, 0, MAX_KEYS))


def choose_indexer_kernels(op: str, x: Indexer) -> bool:
    for name, tensor in (("q", x.q), ("k", x.k)):
        if tensor.dtype == FP8:
            check_fp8_support(f"{name} in fp8", tensor)
    return choose_kernels(op, x.q, x.k, x.weights, x.k_scale)


def reference_logits(x: Indexer) -> Tensor:
    return naive.indexer_logits(*x[:5], k_scale=x.k_scale, block_table=x.block_table)


def new_logits(*arguments: Any) -> Tensor:
    x = Indexer(*arguments)
    return x.q.new_empty(x.q.shape[0], count_positions(x.k, x.block_table), dtype=torch.float32)


@torch.library.custom_op(
    add_op_namespace_prefix("indexer_logits"), mutates_args=(), schema=f"({INDEXER_SCHEMA}) -> Tensor"
)
def logits_op(*arguments: Any) -> Tensor:
    x = Indexer(*arguments)
    if not choose_indexer_kernels("indexer_logits", x):
        with torch.autocast("cpu", enabled=False):
            return reference_logits(x)
    logits = new_logits(*x)
    with torch.cuda.device_of(x.q):
        score(x, logits, may_share_keys(x), fill=True)
    return logits


logits_op.register_fake(new_logits)


def new_indices(q: Tensor, *arguments: Any) -> Tensor:
    return q.new_empty(q.shape[0], arguments[-1], dtype=torch.int32)


@torch.library.custom_op(
    add_op_namespace_prefix("indexer_topk"), mutates_args=(), schema=f"({INDEXER_SCHEMA}, SymInt topk) -> Tensor"
)
def indexer_topk_op(*arguments: Any) -> Tensor:
    x, topk, indices = Indexer(*arguments[:-1]), arguments[-1], new_indices(*arguments)
    queries, heads, width = x.q.shape
    length = count_positions(x.k, x.block_table)
    if not choose_indexer_kernels("indexer_topk", x):
        with torch.autocast("cpu", enabled=False):
            for slab in even_slabs(queries, 4 * length * (2 * heads + width + 8), SLAB_BYTES):
                indices[slab] = naive.topk_indices(reference_logits(some_queries(x, slab)), topk)
        return indices

    padded = -(-length // 16) * 16  # for wide loads
    x = x._replace(k=x.k if x.k.stride(-1) == 1 else x.k.contiguous())
    with torch.cuda.device_of(x.q):
        for slab in even_slabs(queries, 4 * (padded + workspace_size(length, tile_for(topk))), SLAB_BYTES):
            part = some_queries(x, slab)
            logits = x.q.new_empty(part.q.shape[0], padded, dtype=torch.float32)
            score(part, logits, may_share_keys(x), fill=False)
            select(logits, part.starts, part.ends, indices[slab], length)
            del logits
    return indices


indexer_topk_op.register_fake(new_indices)


def some_queries(x: Indexer, slab: slice) -> Indexer:
    block_table = None if x.block_table is None else x.block_table[slab]
    return Indexer(x.q[slab], x.k, x.weights[slab], x.starts[slab], x.ends[slab], x.k_scale, block_table)
