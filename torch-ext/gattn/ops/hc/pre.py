"""`hc_pre`: the interface, the order of its stages, and autograd. `hc_head` is the same op with fewer rows in fn."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._ops import add_op_namespace_prefix
from ..utils.launch import choose_kernels, runs_kernels
from ..utils.reference import reference_gradients
from . import naive
from .arguments import GATE_SCHEMA, Options, Weights, check_streams, check_weights, checked_options, gate_arguments
from .collapse import collapse, collapse_backward
from .gates import gates_backward
from .project import project, project_backward
from .streams import mixes_width, streams_of


def hc_pre(
    x: Tensor,
    fn: Tensor,
    scale: Tensor,
    base: Tensor,
    *,
    norm_eps: float = 1e-6,
    eps: float = 1e-6,
    sinkhorn_iters: int = 20,
    post_scale: float = 2.0,
    post_eps: float = 0.0,
) -> tuple[Tensor, Tensor | None, Tensor]:
    """Collapse n residual streams into a block's input, and find the gates that `hc_post` needs after the block.

        z = scale · (fn @ rms_norm(x.flatten(-2))) + base, in parts of n, n and n² with a scale each
        collapsed = Σ_i (sigmoid(z₁[i]) + eps) x[i]
        post = post_scale · sigmoid(z₂) + post_eps
        comb = sinkhorn(softmax(z₃, -1) + eps)

    Args:
        x: [..., n, D], with n from 2 to 8.
        fn: [2n + n², n·D], or [2n, n·D] for no `comb`.
        scale: [3], or [2] for no `comb`.
        base: a number for each row of fn.
        norm_eps: added to the mean square.
        eps: also added to each of Sinkhorn's sums.
        sinkhorn_iters: how often the columns are normalised. The rows are, once, between each two.

    Returns:
        post [..., n] and comb [..., n, n] or None, in fp32, and collapsed [..., D] in x's type.
    """
    check_streams(x)
    check_weights(x, fn, scale, base)
    options = checked_options(norm_eps, eps, sinkhorn_iters, post_scale, post_eps)
    return public_results(pre_op(x, fn, scale, base, *options))


def public_results(results: Sequence[Tensor]) -> tuple[Tensor, Tensor | None, Tensor]:
    _, collapsed, post, *comb = results
    return post, comb[0] if comb else None, collapsed


def new_results(x: Tensor, fn: Tensor, collapsed: Tensor | None = None) -> list[Tensor]:
    """What `pre_op` returns: the mixes, for the backward; collapsed; post and comb as far as fn has rows for them."""
    *leading, n, width = x.shape
    gates = [(*leading, n), (*leading, n, n)][: min(len(fn) // n, 3) - 1]
    return [
        x.new_empty((*leading, mixes_width(len(fn))), dtype=torch.float32),
        x.new_empty((*leading, width)) if collapsed is None else collapsed,
        *(x.new_empty(shape, dtype=torch.float32) for shape in gates),
    ]


def reference_results(x: Tensor, weights: Weights, options: Options) -> list[Tensor]:
    no_mixes = x.new_zeros((*x.shape[:-2], mixes_width(len(weights.fn))), dtype=torch.float32)
    return [no_mixes, *naive.pre(x, weights, options)]


def run_kernels(x: Tensor, weights: Weights, options: Options, results: list[Tensor]) -> list[Tensor]:
    with torch.cuda.device_of(x):
        streams = streams_of(x)
        collapse(streams, project(streams, weights.fn), weights, options, *results)
    return results


@torch.library.custom_op(
    add_op_namespace_prefix("hc_pre"), mutates_args=(), schema=f"(Tensor x, {GATE_SCHEMA}) -> Tensor[]"
)
def pre_op(x: Tensor, *arguments: Any) -> list[Tensor]:
    weights, options = gate_arguments(arguments)
    if not choose_kernels("hc_pre" if len(weights.scale) > 1 else "hc_head", x, *weights):
        return reference_results(x, weights, options)
    return run_kernels(x, weights, options, new_results(x, weights.fn))


@pre_op.register_fake
def _(x: Tensor, fn: Tensor, *others: Any) -> list[Tensor]:
    return new_results(x, fn)


@torch.library.custom_op(
    add_op_namespace_prefix("hc_pre_backward"),
    mutates_args=(),
    schema=f"(Tensor[] d_results, Tensor? other_dx, Tensor mixes, Tensor x, {GATE_SCHEMA}) -> Tensor[]",
)
def pre_backward_op(
    d_results: list[Tensor], other_dx: Tensor | None, mixes: Tensor, x: Tensor, *arguments: Any
) -> list[Tensor]:
    """The gradients of x, fn, scale and base. `other_dx`, which reaches x by another way, is added to the first."""
    weights, options = gate_arguments(arguments)
    if not runs_kernels(x):
        return reference_gradients(
            lambda x, *weights: (x, *naive.pre(x, weights, options)),
            (x, *weights),
            (other_dx, *d_results),
        )
    with torch.cuda.device_of(x):
        streams, d_collapsed = streams_of(x), streams_of(d_results[0].unsqueeze(-2))
        d_pre = collapse_backward(streams, d_collapsed)
        d_projection, factors, d_scale, d_base = gates_backward(streams, mixes, weights, options, d_pre, *d_results[1:])
        dx = x.new_empty(x.shape)
        addend = None if other_dx is None else streams_of(other_dx)
        d_fn = project_backward(streams, weights.fn, d_projection, factors, d_collapsed, addend, dx)
    return [dx, d_fn, d_scale, d_base]


@pre_backward_op.register_fake
def _(d_results: list[Tensor], other_dx: Tensor | None, mixes: Tensor, *arguments: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in arguments[:4]]


def setup_context(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.options = inputs[4:]
    ctx.save_for_backward(output[0], *inputs[:4])
    ctx.mark_non_differentiable(output[0])


def backward(ctx: Any, d_outputs: list[Tensor]) -> tuple[Tensor | None, ...]:
    return *pre_backward_op(d_outputs[1:], None, *ctx.saved_tensors, *ctx.options), *[None] * len(ctx.options)


pre_op.register_autograd(backward, setup_context=setup_context)
