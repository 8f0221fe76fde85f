"""gattn and the installed peers, each behind one interface.

A contender turns a case's inputs into its own, outside the timed region, and returns its call for each op that it has.
The call of a training step returns the gradients of x and fn.
"""

import importlib.util
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from package import load_gattn

from . import plain
from .plain import EPS, ITERATIONS
from .workloads import STREAMS, Inputs

Calls = dict[str, Callable[[], Any]]


def head_weights(inputs: Inputs) -> tuple[Tensor, ...]:
    return inputs.fn[:STREAMS], inputs.scale[:1], inputs.base[:STREAMS]


def training_step(forward: Callable[..., Tensor], inputs: Inputs, *weights: Tensor) -> Callable[[], Any]:
    leaves = [x.detach().requires_grad_() for x in (inputs.x, *weights)]
    d_out = inputs.x.roll(1, 2)
    return lambda: torch.autograd.grad(forward(*leaves), leaves, d_out)[:2]


def same_interface(ops: Any, inputs: Inputs, wrap: Callable[[Any], Any] = lambda function: function) -> Calls:
    def block(x: Tensor, *weights: Tensor) -> Tensor:
        post, comb, collapsed = ops.hc_pre(x, *weights)
        return ops.hc_post(collapsed, x, post, comb)

    return {
        "pre": partial(wrap(ops.hc_pre), inputs.x, *inputs[4:]),
        "post": partial(wrap(ops.hc_post), *inputs[:4]),
        "post_pre": partial(wrap(ops.hc_post_pre), *inputs),
        "head": partial(wrap(ops.hc_head), inputs.x, *head_weights(inputs)),
        "training": training_step(wrap(block), inputs, *inputs[4:]),
    }


def compiled(inputs: Inputs) -> Calls:
    torch.compiler.reset()  # each case gets code for its own shapes
    return same_interface(plain, inputs, partial(torch.compile, fullgraph=True, dynamic=False))


def liger(inputs: Inputs) -> Calls:
    """It takes fn transposed and in the streams' type, and mixes by comb's transpose. It has no head."""
    from liger_kernel.ops.mhc import LigerMHCCoeffsFunction, LigerMHCPostResFunction, LigerMHCPreFunction

    y, x, post, comb, fn, scale, base = inputs
    weights, transposed = (fn.T.to(x.dtype).contiguous(), base, *scale), comb.mT.contiguous()

    def pre(x: Tensor, *weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        gates, post, comb = LigerMHCCoeffsFunction.apply(x, *weights, True, ITERATIONS, EPS, EPS, EPS, 2.0)
        return post, comb, LigerMHCPreFunction.apply(x, gates)

    def block(x: Tensor, *weights: Tensor) -> Tensor:
        post, comb, collapsed = pre(x, *weights)
        return LigerMHCPostResFunction.apply(x, collapsed, post, comb.mT)

    mix, step = partial(LigerMHCPostResFunction.apply, x, y, post, transposed), training_step(block, inputs, *weights)
    return {
        "pre": partial(pre, x, *weights),
        "post": mix,
        "post_pre": lambda: (mixed := mix(), *pre(mixed, *weights)),
        "training": lambda: ((gradients := step())[0], gradients[1].T),
    }


def flag_gems(inputs: Inputs) -> Calls:
    """It takes only bf16 streams, and has no backward to match these calls."""
    from flag_gems.fused.mhc.hc_head_fused_kernel import hc_head_fused_kernel
    from flag_gems.fused.mhc.mhc_post import mhc_post
    from flag_gems.fused.mhc.mhc_pre import mhc_pre

    y, x, post, comb, *weights = inputs
    if x.dtype != torch.bfloat16:
        return {}

    def pre(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        post, comb, collapsed = mhc_pre(x, *weights, EPS, EPS, EPS, 2.0, ITERATIONS)
        return post.squeeze(2), comb, collapsed

    mix = partial(mhc_post, y, x, post[..., None], comb)
    head = (x, *head_weights(inputs), torch.empty_like(y), x.shape[2], EPS, EPS, STREAMS)
    return {
        "pre": partial(pre, x),
        "post": mix,
        "post_pre": lambda: (mixed := mix(), *pre(mixed)),
        "head": partial(hc_head_fused_kernel, *head),
    }


# Each one's package, and its calls.
CONTENDERS: dict[str, tuple[str, Callable[[Inputs], Calls]]] = {
    "gattn": ("kernels", lambda inputs: same_interface(load_gattn(), inputs)),
    "Eager": ("torch", partial(same_interface, plain)),
    "torch.compile": ("torch", compiled),
    "Liger": ("liger_kernel", liger),
    "FlagGems": ("flag_gems", flag_gems),
}


def installed() -> list[str]:
    return [name for name, (package, _) in CONTENDERS.items() if importlib.util.find_spec(package)]
