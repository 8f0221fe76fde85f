"""gattn and the installed peers, each behind one interface.

A contender turns a case's inputs into its own, outside the timed region, and returns its call for each op that it has.
The call of a training step returns the gradients of x and fn.
"""

import importlib.util
import math
from collections.abc import Callable
from functools import cache, partial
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


def post_backward(hc_post: Callable[..., Tensor], inputs: Inputs) -> Callable[[], Any]:
    """Only the first call runs the forward."""
    leaves, d_out = [x.detach().requires_grad_() for x in inputs[:4]], inputs.x.roll(1, 2)
    mixed = cache(partial(hc_post, *leaves))
    return lambda: torch.autograd.grad(mixed(), leaves, d_out, retain_graph=True)


def same_interface(ops: Any, inputs: Inputs, wrap: Callable[[Any], Any] = lambda function: function) -> Calls:
    def block(x: Tensor, *weights: Tensor) -> Tensor:
        post, comb, collapsed = ops.hc_pre(x, *weights)
        return ops.hc_post(collapsed, x, post, comb)

    return {
        "pre": partial(wrap(ops.hc_pre), inputs.x, *inputs[4:]),
        "post": partial(wrap(ops.hc_post), *inputs[:4]),
        "post_pre": partial(wrap(ops.hc_post_pre), *inputs),
        "head": partial(wrap(ops.hc_head), inputs.x, *head_weights(inputs)),
        "post_backward": post_backward(wrap(ops.hc_post), inputs),
        "training": training_step(wrap(block), inputs, *inputs[4:]),
    }


def compiled(inputs: Inputs) -> Calls:
    torch.compiler.reset()  # each case gets code for its own shapes
    return same_interface(plain, inputs, partial(torch.compile, fullgraph=True, dynamic=False))


def liger(inputs: Inputs) -> Calls:
    """It takes fn transposed and in the streams' type, and mixes by comb's transpose. It has no head."""
    from liger_kernel.ops.mhc import LigerMHCCoeffsFunction, LigerMHCPostResFunction, LigerMHCPreFunction

    y, x, post, comb, fn, scale, base = inputs
    weights, comb = (fn.T.to(x.dtype).contiguous(), base, *scale), comb.mT.contiguous().mT

    def pre(x: Tensor, *weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        gates, post, comb = LigerMHCCoeffsFunction.apply(x, *weights, True, ITERATIONS, EPS, EPS, EPS, 2.0)
        return post, comb, LigerMHCPreFunction.apply(x, gates)

    def mix(y: Tensor, x: Tensor, post: Tensor, comb: Tensor) -> Tensor:
        return LigerMHCPostResFunction.apply(x, y, post, comb.mT)

    def block(x: Tensor, *weights: Tensor) -> Tensor:
        post, comb, collapsed = pre(x, *weights)
        return mix(collapsed, x, post, comb)

    step = training_step(block, inputs, *weights)
    return {
        "pre": partial(pre, x, *weights),
        "post": partial(mix, y, x, post, comb),
        "post_pre": lambda: (mixed := mix(y, x, post, comb), *pre(mixed, *weights)),
        "post_backward": post_backward(mix, inputs),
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


def deepseek(inputs: Inputs) -> Calls:
    """TileKernels, with DeepGEMM for the matmul. They take only bf16 streams."""
    from deep_gemm import tf32_hc_prenorm_gemm
    from tile_kernels.mhc import mhc_post_bwd, mhc_post_fwd, mhc_pre_big_fuse_fwd

    y, x, post, comb, fn, scale, base = inputs
    if x.dtype != torch.bfloat16:
        return {}
    # The matmul has blocks of 64 tokens. Its inner dimension is split to fill the card, into runs of at least 256.
    multiprocessors = torch.cuda.get_device_properties(x.device).multi_processor_count
    splits = max(min(multiprocessors // math.ceil(len(x) / 64), fn.shape[1] // 256), 1)

    def pre(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        products, squares = fn.new_empty(splits, len(x), len(fn)), fn.new_empty(splits, len(x))
        tf32_hc_prenorm_gemm(x.flatten(1), fn, products, squares, splits)
        gates, matrix, collapsed = (torch.empty_like(each) for each in (post, comb, y))
        results = gates, matrix.flatten(1), collapsed
        mhc_pre_big_fuse_fwd(products, squares, scale, base, x, *results, EPS, EPS, EPS, 2.0, ITERATIONS, splits)
        return gates, matrix, collapsed

    batched, d_out = (y[None], x[None], post[None, ..., None], comb[None]), x.roll(1, 2)[None]
    return {
        "pre": partial(pre, x),
        "post": lambda: mhc_post_fwd(*batched)[0],
        "post_pre": lambda: (mixed := mhc_post_fwd(*batched)[0], *pre(mixed)),
        "post_backward": lambda: tuple(map(Tensor.view_as, mhc_post_bwd(*batched, d_out), inputs)),
    }


# Each one's package, and its calls.
CONTENDERS: dict[str, tuple[str, Callable[[Inputs], Calls]]] = {
    "gattn": ("kernels", lambda inputs: same_interface(load_gattn(), inputs)),
    "Eager": ("torch", partial(same_interface, plain)),
    "torch.compile": ("torch", compiled),
    "Liger": ("liger_kernel", liger),
    "FlagGems": ("flag_gems", flag_gems),
    "DeepSeek": ("tile_kernels", deepseek),
}


def installed() -> list[str]:
    return [name for name, (package, _) in CONTENDERS.items() if importlib.util.find_spec(package)]
