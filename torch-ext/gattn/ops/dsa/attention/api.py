"""`sparse_attention`: the interface and autograd."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...utils.autograd import Leaves, as_allocated, by_name, given, new_gradients, reference_gradients, save, saved
from ...utils.checks import check_shape, check_tensor, checked_count
from ...utils.launch import check_fp8_support
from ...utils.op import BackwardOp, Gradients, Op
from ...utils.replay import replayed
from .. import naive
from ..common.arguments import (
    Attention,
    check_attention,
    check_indices_and_ranges,
    checked_fp8_cache,
    checked_scale,
    table_for_each_query,
)
from ..common.fp8_cache import dequantized
from .bwd import attend_backward
from .fwd import attend, growing_cache


def sparse_attention(
    q: Tensor,
    kv: Tensor,
    indices: Tensor | None,
    *,
    scale: float | None = None,
    value_dim: int | None = None,
    sink: Tensor | None = None,
    return_lse: bool = False,
    k_rope: Tensor | None = None,
    starts: Tensor | None = None,
    ends: Tensor | None = None,
    block_table: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Softmax attention of each query's heads over the keys selected for it. All heads share the keys (MQA).

    Args:
        q: [Q, H, D].
        kv: [N, D], or with `block_table` a paged cache [blocks, page, D]. It is rounded to q's type. In uint8 it
            is FlashMLA's fp8 cache, [blocks, page, 656] for D = 576 or [blocks, page, 584] for 512, and there is no
            backward. Without a `block_table`, a key's index is then block · page + offset.
        indices: [Q, topk], the top-k indices. One outside [0, N) is skipped, and a key listed twice counts twice. It
            may be None if there are ranges.
        scale: of the logits, by default D^−0.5.
        value_dim: a value is its key's first `value_dim` columns, by default all.
        sink: [H], one more logit for each head, which has no value.
        k_rope: [N, R] or [blocks, page, R], the keys' last R columns. kv then has only the first D − R.
        starts, ends: [Q]. Query i also attends to the keys starts[i] <= j < ends[i].
        block_table: [Q / S, pages], the block that holds each page of the keys. N is then pages · page. A row serves
            S consecutive queries.

    Returns:
        [Q, H, value_dim] in q's type, with zeros for a query with no key. With `return_lse`, also the natural log of
        the softmax's denominator, sink included: fp32 [Q, H], with no gradient.
    """
    if isinstance(kv, Tensor) and kv.dtype == torch.uint8:
        kv = checked_fp8_cache(q, kv, k_rope, block_table)
    else:
        check_attention(q, kv, k_rope, block_table, None)
    check_indices_and_ranges(indices, starts, ends, q)
    if sink is not None:
        check_tensor("sink", sink, q.device)
        check_shape("sink", sink, "[H]", q.shape[1:2])
    value_dim = q.shape[2] if value_dim is None else value_dim
    value_dim = checked_count("value_dim", value_dim, 1, q.shape[2])
    scale = checked_scale(scale, q)
    block_table = table_for_each_query(block_table, q.shape[0])
    out, lse = attention_op(Attention(q, kv, k_rope, sink, indices, starts, ends, block_table, scale, value_dim))
    return (out, lse) if return_lse else out


def new_results(x: Attention) -> tuple[Tensor, Tensor]:
    return x.q.new_empty(*x.q.shape[:2], x.value_dim), x.q.new_empty(x.q.shape[:2], dtype=torch.float32)


@partial(replayed, find_growing=growing_cache)
def launch_forward(x: Attention) -> list[Tensor]:
    out, lse = new_results(x)
    attend(x, out, lse)
    return [out, lse]


def run_kernels(x: Attention) -> tuple[Tensor, Tensor]:
    if x.kv.dtype == torch.uint8:
        check_fp8_support("sparse_attention with a uint8 kv", x.q)
    out, lse = launch_forward(x)
    return out, lse


def run_reference(x: Attention) -> Any:
    if x.kv.dtype == torch.uint8:
        x = x._replace(kv=dequantized(x.kv).flatten(0, -2 if x.block_table is None else 0))
    return naive.sparse_attention(**x._asdict(), return_lse=True)


def leaves_of(x: Attention, with_keys: bool) -> Leaves:
    """The inputs that get gradients. Frozen keys are left out: theirs is half the work, and as large as the cache."""
    return given(q=x.q, kv=x.kv, k_rope=x.k_rope, sink=x.sink) if with_keys else given(q=x.q, sink=x.sink)


def run_backward_kernels(d_out: Tensor, out: Tensor, lse: Tensor, x: Attention, with_keys: bool) -> list[Tensor]:
    out, lse = as_allocated(out), as_allocated(lse)
    gradients = new_gradients(leaves_of(x._replace(sink=None), with_keys))
    delta = attend_backward(x, out, lse, d_out, gradients[0], gradients[1:])
    if x.sink is not None:
        # The sink has no value, so its dS is −P · delta. If the lse is infinite, so is the sink, and that is zero.
        probability = (x.sink - lse).exp().masked_fill(lse.isinf(), 0)
        gradients.append(-(probability * delta).sum(0).to(x.sink.dtype))
    return gradients


def run_backward_reference(d_out: Tensor, out: Tensor, lse: Tensor, x: Attention, with_keys: bool) -> list[Tensor]:
    return reference_gradients(
        lambda **leaves: run_reference(x._replace(**leaves)), leaves_of(x, with_keys), [d_out, None]
    )


def prepare_backward(ctx: Any, results: tuple[Tensor, Tensor], x: Attention) -> None:
    out, lse = results
    save(ctx, out, lse, x)
    ctx.mark_non_differentiable(lse)
    ctx.set_materialize_grads(False)


def backward(ctx: Any, d_out: Tensor | None, d_lse: None) -> Gradients:
    out, lse, x = saved(ctx)
    if x.kv.dtype == torch.uint8:
        raise RuntimeError("sparse_attention has no backward with a uint8 kv, which is for inference")
    d_out = torch.zeros_like(out) if d_out is None else d_out
    with_keys = attention_op.needs_gradient(ctx, "kv") or attention_op.needs_gradient(ctx, "k_rope")
    return by_name(leaves_of(x, with_keys), attention_backward_op(d_out, out, lse, x, with_keys))


attention_op = Op("sparse_attention", kernels=run_kernels, reference=run_reference, fake=new_results, eager=True)
attention_backward_op = BackwardOp(
    "sparse_attention_backward",
    kernels=run_backward_kernels,
    reference=run_backward_reference,
    fake=lambda d_out, out, lse, x, with_keys: new_gradients(leaves_of(x, with_keys)),
    eager=True,
)
attention_op.define_backward(prepare_backward, backward)
