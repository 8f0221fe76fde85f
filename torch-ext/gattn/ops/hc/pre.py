"""`hc_pre`: the interface, the order of its stages, and autograd. `hc_head` is the same op with fewer rows in fn."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..utils.autograd import Leaves, as_allocated, by_name, new_gradients, reference_gradients, save, saved
from ..utils.op import BackwardOp, Gradients, Op
from ..utils.replay import replayed
from . import naive
from .arguments import Options, Weights, check_streams, check_weights, checked_options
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

        z = scale · (fn @ rms_norm(x.flatten(-2))) + base, with z₁, z₂, z₃ of n, n and n² entries and a scale each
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
        sinkhorn_iters: how often the columns are normalised. The rows are normalised between each two of those.

    Returns:
        post [..., n] and comb [..., n, n] or None, in fp32, and collapsed [..., D] in x's type.
    """
    check_streams(x)
    check_weights(x, fn, scale, base)
    options = checked_options(norm_eps, eps, sinkhorn_iters, post_scale, post_eps)
    return public_results(pre_op(x, Weights(fn, scale, base), options))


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


def run_kernels_into(results: list[Tensor], x: Tensor, weights: Weights, options: Options) -> list[Tensor]:
    streams = streams_of(x)
    collapse(streams, project(streams, weights.fn), weights, options, *results)
    return results


def run_kernels(x: Tensor, weights: Weights, options: Options) -> list[Tensor]:
    return run_kernels_into(new_results(x, weights.fn), x, weights, options)


def run_reference(x: Tensor, weights: Weights, options: Options) -> list[Tensor]:
    no_mixes = x.new_zeros((*x.shape[:-2], mixes_width(len(weights.fn))), dtype=torch.float32)
    return [no_mixes, *naive.pre(x, weights, options)]


def leaves_of(x: Tensor, weights: Weights) -> Leaves:
    return {"x": x, **weights._asdict()}


def run_backward_kernels(
    d_results: list[Tensor], other_dx: Tensor | None, mixes: Tensor, x: Tensor, weights: Weights, options: Options
) -> list[Tensor]:
    """`d_results` are the gradients of collapsed and the gates. `other_dx`, from another use of x, is added to dx."""
    d_collapsed, *d_gates = d_results
    streams, d_stream = streams_of(x), streams_of(d_collapsed.unsqueeze(-2))
    d_pre = collapse_backward(streams, d_stream)
    d_projection, factors, d_scale, d_base = gates_backward(
        streams, as_allocated(mixes), weights, options, d_pre, *d_gates
    )
    dx = x.new_empty(x.shape)
    addend = None if other_dx is None else streams_of(other_dx)
    d_fn = project_backward(streams, weights.fn, d_projection, factors, d_stream, addend, dx)
    return [dx, d_fn, d_scale, d_base]


def run_backward_reference(
    d_results: list[Tensor], other_dx: Tensor | None, mixes: Tensor, x: Tensor, weights: Weights, options: Options
) -> list[Tensor]:
    def forward(x: Tensor, **weights: Tensor) -> list[Tensor]:
        return [x, *naive.pre(x, Weights(**weights), options)]

    return reference_gradients(forward, leaves_of(x, weights), [other_dx, *d_results])


def prepare_backward(ctx: Any, results: list[Tensor], x: Tensor, weights: Weights, options: Options) -> None:
    mixes, *_ = results
    save(ctx, mixes, x, weights, options)
    ctx.mark_non_differentiable(mixes)


def backward(ctx: Any, d_results: list[Tensor]) -> Gradients:
    (mixes, x, weights, options), (_, *d_others) = saved(ctx), d_results
    return by_name(leaves_of(x, weights), pre_backward_op(d_others, None, mixes, x, weights, options))


def define_pre_op(name: str) -> Op:
    op = Op(
        name,
        kernels=replayed(run_kernels),
        reference=run_reference,
        fake=lambda x, weights, options: new_results(x, weights.fn),
        eager=True,
    )
    op.define_backward(prepare_backward, backward)
    return op


pre_op = define_pre_op("hc_pre")
pre_backward_op = BackwardOp(
    "hc_pre_backward",
    kernels=run_backward_kernels,
    reference=run_backward_reference,
    fake=lambda d_results, other_dx, mixes, x, weights, options: new_gradients(leaves_of(x, weights)),
    eager=True,
)
