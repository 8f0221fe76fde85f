"""`indexer_logits` and `indexer_topk`: the interfaces, and the loop over slabs of queries that bounds the memory."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ...utils.checks import check_flag, checked_count
from ...utils.launch import check_fp8_support
from ...utils.op import Op
from .. import naive
from ..common.arguments import FP8, MAX_KEYS, Indexer, check_indexer, count_positions, table_for_each_query
from ..common.slabs import even_slabs
from ..topk.kernels import select, workspace_bytes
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
        block_table: [Q / S, pages], the block that holds each page of the keys. N is then pages · page. A row serves
            S consecutive queries, such as one sequence's drafted tokens, which then share their loads of the keys.

    Returns:
        fp32 [Q, N], with −inf outside each query's range.
    """
    inputs = Indexer(q, k, weights, starts, ends, k_scale, block_table)
    check_indexer(*inputs)
    return logits_op(inputs)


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
    sorted: bool = True,
) -> Tensor:
    """`topk_indices` of `indexer_logits`, with under 1 GiB of scores at a time.

    Returns:
        int32 [Q, topk]: each query's top-k indices in ascending order, padded with −1.
    """
    inputs = Indexer(q, k, weights, starts, ends, k_scale, block_table)
    check_indexer(*inputs)
    check_flag("sorted", sorted)
    return indexer_topk_op(inputs, checked_count("topk", topk, 0, MAX_KEYS))


def check_fp8_inputs(x: Indexer) -> None:
    for name, tensor in (("q", x.q), ("k", x.k)):
        if tensor.dtype == FP8:
            check_fp8_support(f"{name} in fp8", tensor)


def new_logits(x: Indexer) -> Tensor:
    return x.q.new_empty(x.q.shape[0], count_positions(x.k, x.block_table), dtype=torch.float32)


def run_logits_kernel(x: Indexer) -> Tensor:
    check_fp8_inputs(x)
    logits = new_logits(x)
    score(x, logits, may_share_keys(x), fill=True)
    return logits


def run_logits_reference(x: Indexer) -> Tensor:
    return naive.indexer_logits(**x._replace(block_table=table_for_each_query(x.block_table, len(x.q)))._asdict())


def new_indices(x: Indexer, topk: int) -> Tensor:
    return x.q.new_empty(x.q.shape[0], topk, dtype=torch.int32)


def run_topk_kernels(x: Indexer, topk: int) -> Tensor:
    check_fp8_inputs(x)
    indices, length = new_indices(x, topk), count_positions(x.k, x.block_table)
    padded = -(-length // 16) * 16  # for wide loads
    x = x._replace(k=x.k if x.k.stride(-1) == 1 else x.k.contiguous())
    for slab, inputs in slabs_of(x, 4 * padded + workspace_bytes(length, topk)):
        logits = x.q.new_empty(inputs.q.shape[0], padded, dtype=torch.float32)
        score(inputs, logits, may_share_keys(x), fill=False)
        select(logits, inputs.starts, inputs.ends, indices[slab], length)
        del logits
    return indices


def run_topk_reference(x: Indexer, topk: int) -> Tensor:
    indices, (_, heads, width) = new_indices(x, topk), x.q.shape
    for slab, inputs in slabs_of(x, 4 * count_positions(x.k, x.block_table) * (2 * heads + width + 8)):
        indices[slab] = naive.topk_indices(run_logits_reference(inputs), topk)
    return indices


logits_op = Op("indexer_logits", kernels=run_logits_kernel, reference=run_logits_reference, fake=new_logits, eager=True)
indexer_topk_op = Op(
    "indexer_topk", kernels=run_topk_kernels, reference=run_topk_reference, fake=new_indices, eager=True
)


def slabs_of(x: Indexer, query_bytes: int) -> Iterator[tuple[slice, Indexer]]:
    """Each slab's queries and inputs. It has all the queries of some rows of the block table, or some of one row's."""
    queries, table = x.q.shape[0], x.block_table
    if queries * query_bytes <= SLAB_BYTES:
        yield slice(None), x
        return
    run = 1 if table is None else queries // len(table)
    for rows in even_slabs(queries // run, run * query_bytes, SLAB_BYTES):
        first, stop = rows.start * run, rows.stop * run
        for part in even_slabs(run, query_bytes, SLAB_BYTES) if stop - first == run else [slice(0, stop - first)]:
            slab = slice(first + part.start, min(first + part.stop, stop))
            per_query = {name: getattr(x, name)[slab] for name in ("q", "weights", "starts", "ends")}
            yield slab, x._replace(**per_query, block_table=None if table is None else table[rows])
