"""`hc_post_pre`: one block's `hc_post` and the next one's `hc_pre`, with one pass less over the streams each way."""

from typing import Any

import torch
from torch import Tensor

from ..._ops import add_op_namespace_prefix
from ..utils.launch import choose_kernels
from . import naive
from .arguments import GATE_SCHEMA, MIX_SCHEMA, check_mix, check_weights, checked_options, gate_arguments
from .collapse import collapse
from .mix_project import mix_and_project
from .post import post_gradients
from .pre import new_results, pre_backward_op, public_results, reference_results
from .streams import streams_of


def hc_post_pre(
    y: Tensor,
    x: Tensor,
    post: Tensor,
    comb: Tensor | None,
    fn: Tensor,
    scale: Tensor,
    base: Tensor,
    *,
    norm_eps: float = 1e-6,
    eps: float = 1e-6,
    sinkhorn_iters: int = 20,
    post_scale: float = 2.0,
    post_eps: float = 0.0,
) -> tuple[Tensor, Tensor, Tensor | None, Tensor]:
    """`x_next = hc_post(y, x, post, comb)`, and then `(x_next, *hc_pre(x_next, fn, scale, base, ...))`."""
    check_mix(y, x, post, comb)
    check_weights(x, fn, scale, base)
    options = checked_options(norm_eps, eps, sinkhorn_iters, post_scale, post_eps)
    x_next, *results = post_pre_op(y, x, post, comb, fn, scale, base, *options)
    return x_next, *public_results(results)


@torch.library.custom_op(
    add_op_namespace_prefix("hc_post_pre"), mutates_args=(), schema=f"({MIX_SCHEMA}, {GATE_SCHEMA}) -> Tensor[]"
)
def post_pre_op(y: Tensor, x: Tensor, post: Tensor, comb: Tensor | None, *arguments: Any) -> list[Tensor]:
    """x_next, and then the results of `pre_op`."""
    weights, options = gate_arguments(arguments)
    if not choose_kernels("hc_post_pre", x, y, post, comb, *weights):
        x_next = naive.post(y, x, post, comb)
        return [x_next, *reference_results(x_next, weights, options)]
    results = new_results(x, weights.fn)
    with torch.cuda.device_of(x):
        x_next, partial_sums = mix_and_project(y, x, post, comb, weights.fn)
        collapse(streams_of(x_next), partial_sums, weights, options, *results)
    return [x_next, *results]


@post_pre_op.register_fake
def _(y: Tensor, x: Tensor, post: Tensor, comb: Tensor | None, fn: Tensor, *others: Any) -> list[Tensor]:
    return [x.new_empty(x.shape), *new_results(x, fn)]


def setup_context(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.options = inputs[7:]
    ctx.save_for_backward(*output[:2], *inputs[:7])
    ctx.mark_non_differentiable(output[1])


def backward(ctx: Any, d_outputs: list[Tensor]) -> tuple[Tensor | None, ...]:
    x_next, mixes, y, x, post, comb, *weights = ctx.saved_tensors
    d_next, *d_weights = pre_backward_op(d_outputs[2:], d_outputs[0], mixes, x_next, *weights, *ctx.options)
    return *post_gradients(d_next, y, x, post, comb), *d_weights, *[None] * len(ctx.options)


post_pre_op.register_autograd(backward, setup_context=setup_context)
