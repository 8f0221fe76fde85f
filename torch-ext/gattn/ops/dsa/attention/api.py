"""`sparse_attention`: the interface and autograd."""

from typing import Any

import torch
from torch import Tensor

from ...._ops import add_op_namespace_prefix
from ...utils.checks import check_shape, check_tensor, checked_count
from ...utils.launch import check_fp8_support, choose_kernels, runs_kernels
from ...utils.reference import in_input_order, reference_gradients
from .. import naive
from ..common.arguments import (
    ATTENTION_SCHEMA,
    Attention,
    check_attention,
    check_indices,
    check_per_query,
    checked_fp8_cache,
    checked_scale,
)
from ..common.fp8_cache import dequantized
from .bwd import attend_backward
from .fwd import attend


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
    """Softmax attention of each query's heads over its own choice of keys, which all heads share.

    Args:
        q: [Q, H, D].
        kv: [N, D], or with `block_table` a paged cache [blocks, page, D]. It is rounded to q's type. In uint8 it
            is FlashMLA's fp8 cache, [blocks, page, 656] for D = 576 or [blocks, page, 584] for 512, and there is no
            backward. Without a `block_table`, its key block · page + offset is named by that number.
        indices: [Q, topk]. One outside [0, N) is skipped, and a key named twice counts twice. It may be None if there
            are ranges.
        scale: of the logits, by default D^−0.5.
        value_dim: a value is its key's first `value_dim` columns, by default all.
        sink: [H], one more logit for each head, which has no value.
        k_rope: [N, R] or [blocks, page, R], the keys' last R columns. kv then has only the first D − R.
        starts, ends: [Q]. Query i also attends to the keys starts[i] <= j < ends[i].
        block_table: [Q, pages], the block that holds each page of a query's keys. N is then pages · page.

    Returns:
        [Q, H, value_dim] in q's type, with zeros for a query with no key. With `return_lse`, also the natural log of
        the softmax's denominator, sink included: fp32 [Q, H], with no gradient.
    """
    if isinstance(kv, Tensor) and kv.dtype == torch.uint8:
        kv = checked_fp8_cache(q, kv, k_rope, block_table)
    else:
        check_attention(q, kv, k_rope, block_table, None)
    if indices is not None:
        check_indices(indices, q)
    if starts is not None or ends is not None:
        if starts is None or ends is None:
            raise ValueError(
                f"starts and ends must be given together, got only {'ends' if starts is None else 'starts'}"
            )
        check_per_query("starts", starts, q, "[Q]", 1)
        check_per_query("ends", ends, q, "[Q]", 1)
    elif indices is None:
        raise ValueError("indices must be a tensor unless starts and ends are given, got None")
    if sink is not None:
        check_tensor("sink", sink, q.device)
        check_shape("sink", sink, "[H]", q.shape[1:2])
    value_dim = q.shape[2] if value_dim is None else value_dim
    value_dim = checked_count("value_dim", value_dim, 1, q.shape[2])
    out, lse = attention_op(q, kv, k_rope, sink, indices, starts, ends, block_table, checked_scale(scale, q), value_dim)
    return (out, lse) if return_lse else out


def reference(*arguments: Any) -> Any:
    x = Attention(*arguments)
    if x.kv.dtype == torch.uint8:
        x = x._replace(kv=dequantized(x.kv).flatten(0, -2 if x.block_table is None else 0))
    with torch.autocast("cpu", enabled=False):
        return naive.sparse_attention(**x._asdict(), return_lse=True)


def new_results(*arguments: Any) -> tuple[Tensor, Tensor]:
    x = Attention(*arguments)
    return x.q.new_empty(*x.q.shape[:2], x.value_dim), x.q.new_empty(x.q.shape[:2], dtype=torch.float32)


@torch.library.custom_op(
    add_op_namespace_prefix("sparse_attention"), mutates_args=(), schema=f"({ATTENTION_SCHEMA}) -> (Tensor, Tensor)"
)
def attention_op(*arguments: Any) -> tuple[Tensor, Tensor]:
    x = Attention(*arguments)
    if not choose_kernels("sparse_attention", *x[:4]):
        return reference(*x)
    if x.kv.dtype == torch.uint8:
        check_fp8_support("sparse_attention with a uint8 kv", x.q)
    out, lse = new_results(*x)
    with torch.cuda.device_of(x.q):
        attend(x, out, lse)
    return out, lse


attention_op.register_fake(new_results)


@torch.library.custom_op(
    add_op_namespace_prefix("sparse_attention_backward"),
    mutates_args=(),
    schema=f"(Tensor d_out, Tensor out, Tensor lse, bool with_keys, {ATTENTION_SCHEMA}) -> Tensor[]",
)
def attention_backward_op(d_out: Tensor, out: Tensor, lse: Tensor, with_keys: bool, *arguments: Any) -> list[Tensor]:
    """The gradients of those `differentiated` that are not None."""
    x = Attention(*arguments)
    if not runs_kernels(x.q):
        found = reference_gradients(lambda *leaves: reference(*leaves, *x[4:]), x[:4], (d_out, None))
        pairs = zip(in_input_order(found, x[:4]), differentiated(with_keys, *x), strict=True)
        return [dy for dy, y in pairs if dy is not None and y is not None]
    d_keys = lse.new_zeros(*x.kv.shape[:-1], x.q.shape[2]) if with_keys else None
    with torch.cuda.device_of(x.q):
        dq, delta = attend_backward(x, out, lse, d_out, None if d_keys is None else d_keys.flatten(0, -2))
    gradients = [dq]
    if d_keys is not None and x.k_rope is None:
        gradients.append(d_keys.to(x.kv.dtype))
    elif d_keys is not None and x.k_rope is not None:
        parts = zip((x.kv, x.k_rope), d_keys.split([x.kv.shape[-1], x.k_rope.shape[-1]], -1), strict=True)
        gradients += [part.new_empty(part.shape).copy_(d_part) for part, d_part in parts]
    if x.sink is not None:
        # The sink's dS, with no value. Where the lse is infinite, so is the sink, and nothing depends on it.
        probability = (x.sink - lse).exp().masked_fill(lse.isinf(), 0)
        gradients.append(-(probability * delta).sum(0).to(x.sink.dtype))
    return gradients


@attention_backward_op.register_fake
def _(d_out: Tensor, out: Tensor, lse: Tensor, *arguments: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in differentiated(*arguments) if x is not None]


def differentiated(with_keys: bool, *arguments: Any) -> tuple[Tensor | None, ...]:
    """q, kv, k_rope and sink, but for frozen keys: their gradient is half the work, and as large as the whole cache."""
    x = Attention(*arguments)
    return x[:4] if with_keys else (x.q, None, None, x.sink)


def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:-2])
    ctx.options = inputs[-2:]
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def backward(ctx: Any, d_out: Tensor | None, d_lse: None) -> tuple[Tensor | None, ...]:
    out, lse, *inputs = ctx.saved_tensors
    if inputs[1].dtype == torch.uint8:
        raise RuntimeError("sparse_attention has no backward with a uint8 kv, which is for inference")
    d_out = torch.zeros_like(out) if d_out is None else d_out
    arguments = any(ctx.needs_input_grad[1:3]), *inputs, *ctx.options
    return *in_input_order(attention_backward_op(d_out, out, lse, *arguments), differentiated(*arguments)), *[None] * 6


attention_op.register_autograd(backward, setup_context=setup_context)
