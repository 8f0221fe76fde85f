"""`hc_post`: the interface and autograd."""

from typing import Any

import torch
from torch import Tensor

from ..._ops import add_op_namespace_prefix
from ..utils.launch import choose_kernels, runs_kernels
from ..utils.reference import in_input_order, reference_gradients
from . import naive
from .arguments import MIX_SCHEMA, check_mix
from .mix import computed_gradients, mix, mix_backward


def hc_post(y: Tensor, x: Tensor, post: Tensor, comb: Tensor | None) -> Tensor:
    """Mix the residual streams and add a block's output to them: out[i] = post[i] y + Σ_j comb[j, i] x[j].

    Args:
        y: [..., D], the block's output.
        x: [..., n, D], the streams that `hc_pre` got.
        post: [..., n].
        comb: [..., n, n], or None for the identity.

    Returns:
        The next streams, in x's shape and type.
    """
    check_mix(y, x, post, comb)
    return post_op(y, x, post, comb)


@torch.library.custom_op(add_op_namespace_prefix("hc_post"), mutates_args=(), schema=f"({MIX_SCHEMA}) -> Tensor")
def post_op(y: Tensor, x: Tensor, post: Tensor, comb: Tensor | None) -> Tensor:
    if not choose_kernels("hc_post", x, y, post, comb):
        return naive.post(y, x, post, comb)
    with torch.cuda.device_of(x):
        return mix(y, x, post, comb)


@post_op.register_fake
def _(y: Tensor, x: Tensor, post: Tensor, comb: Tensor | None) -> Tensor:
    return x.new_empty(x.shape)


@torch.library.custom_op(
    add_op_namespace_prefix("hc_post_backward"), mutates_args=(), schema=f"(Tensor d_out, {MIX_SCHEMA}) -> Tensor[]"
)
def post_backward_op(d_out: Tensor, y: Tensor, x: Tensor, post: Tensor, comb: Tensor | None) -> list[Tensor]:
    """The gradients of y and post, and with a comb those of x and comb too."""
    if not runs_kernels(x):
        dy, dx, d_post, *d_comb = reference_gradients(
            lambda *leaves: (naive.post(*leaves),), (y, x, post, comb), (d_out,)
        )
        return [dy, d_post] if comb is None else [dy, dx, d_post, *d_comb]
    with torch.cuda.device_of(x):
        return [dx for dx in mix_backward(d_out, y, x, post, comb) if dx is not None]


@post_backward_op.register_fake
def _(d_out: Tensor, *inputs: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in computed_gradients(*inputs) if x is not None]


def post_gradients(d_out: Tensor, *inputs: Any) -> tuple[Tensor | None, ...]:
    dy, dx, d_post, d_comb = in_input_order(post_backward_op(d_out, *inputs), computed_gradients(*inputs))
    return dy, d_out if dx is None else dx, d_post, d_comb


def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
    return post_gradients(d_out, *ctx.saved_tensors)


post_op.register_autograd(backward, setup_context=setup_context)
