"""The PyTorch reference, in fp32, which CPU tensors run. Inputs are made contiguous, so that strides change no bit."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def pre(x: Tensor, weights: Sequence[Tensor], options: Sequence[Any]) -> tuple[Tensor, ...]:
    """`collapsed`, then `post` and `comb` as far as fn has rows for them."""
    (fn, scale, base), (norm_eps, eps, sinkhorn_iters, post_scale, post_eps) = weights, options
    n, streams = x.shape[-2], x.float().contiguous()
    flat = streams.flatten(-2)
    with torch.autocast(x.device.type, enabled=False):
        mixes = flat @ fn.float().contiguous().T * (flat.square().mean(-1, keepdim=True) + norm_eps).rsqrt()
    sizes = (n, n, n * n)[: len(scale)]
    logits = [
        z * s + b for z, s, b in zip(mixes.split(sizes, -1), scale.float(), base.float().split(sizes), strict=True)
    ]

    results = [((logits[0].sigmoid() + eps)[..., None] * streams).sum(-2).to(x.dtype)]
    if len(logits) > 1:
        results.append(post_scale * logits[1].sigmoid() + post_eps)
    if len(logits) > 2:
        results.append(sinkhorn(logits[2].unflatten(-1, (n, n)), eps, sinkhorn_iters))
    return tuple(results)


def sinkhorn(logits: Tensor, eps: float, iterations: int) -> Tensor:
    comb = logits.softmax(-1) + eps
    comb = comb / (comb.sum(-2, keepdim=True) + eps)
    for _ in range(iterations - 1):
        comb = comb / (comb.sum(-1, keepdim=True) + eps)
        comb = comb / (comb.sum(-2, keepdim=True) + eps)
    return comb


def post(y: Tensor, x: Tensor, post: Tensor, comb: Tensor | None) -> Tensor:
    mixed = x.float().contiguous()
    if comb is not None:
        with torch.autocast(x.device.type, enabled=False):
            mixed = comb.float().contiguous().mT @ mixed
    return (post.float().contiguous()[..., None] * y.float().contiguous()[..., None, :] + mixed).to(x.dtype)
