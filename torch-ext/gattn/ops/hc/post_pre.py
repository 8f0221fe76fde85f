"""`hc_post_pre`: one block's `hc_post` and the next one's `hc_pre`, with one pass less over the streams each way."""

from typing import Any

from torch import Tensor

from ..utils.autograd import by_name, save, saved
from ..utils.op import Gradients, Op
from ..utils.replay import replayed
from . import naive, pre
from .arguments import (
    Mix,
    Options,
    Weights,
    check_mix,
    check_weights,
    checked_options,
)
from .collapse import collapse
from .mix_project import mix_and_project
from .post import post_gradients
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
    x_next, *results = post_pre_op(Mix(y, x, post, comb), Weights(fn, scale, base), options)
    return x_next, *pre.public_results(results)


def run_kernels(mix: Mix, weights: Weights, options: Options) -> list[Tensor]:
    """x_next, and then the results of `pre_op`."""
    results = pre.new_results(mix.x, weights.fn)
    x_next, partial_sums = mix_and_project(*mix, weights.fn)
    collapse(streams_of(x_next), partial_sums, weights, options, *results)
    return [x_next, *results]


def run_reference(mix: Mix, weights: Weights, options: Options) -> list[Tensor]:
    x_next = naive.post(*mix)
    return [x_next, *pre.run_reference(x_next, weights, options)]


def new_results(mix: Mix, weights: Weights, options: Options) -> list[Tensor]:
    return [mix.x.new_empty(mix.x.shape), *pre.new_results(mix.x, weights.fn)]


def prepare_backward(ctx: Any, results: list[Tensor], mix: Mix, weights: Weights, options: Options) -> None:
    x_next, mixes, *_ = results
    save(ctx, x_next, mixes, mix, weights, options)
    ctx.mark_non_differentiable(mixes)


def backward(ctx: Any, d_results: list[Tensor]) -> Gradients:
    (x_next, mixes, mix, weights, options), (d_next, _, *d_others) = saved(ctx), d_results
    found = pre.pre_backward_op(d_others, d_next, mixes, x_next, weights, options)
    gradients = by_name(pre.leaves_of(x_next, weights), found)
    return gradients | post_gradients(gradients["x"], mix)  # there, x is the streams before the mix


post_pre_op = Op("hc_post_pre", kernels=replayed(run_kernels), reference=run_reference, fake=new_results, eager=True)
post_pre_op.define_backward(prepare_backward, backward)
