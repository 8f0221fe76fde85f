"""The ops in PyTorch, with the types that transformers' DeepSeek V4 uses. On fp64 inputs they are the exact result."""

import torch
from torch import Tensor

EPS, ITERATIONS = 1e-6, 20


def mixes(x: Tensor, fn: Tensor) -> Tensor:
    flat = x.flatten(1).to(fn.dtype)
    return flat * torch.rsqrt(flat.square().mean(-1, keepdim=True) + EPS) @ fn.T


def collapse(x: Tensor, logits: Tensor) -> Tensor:
    return ((logits.sigmoid() + EPS)[..., None] * x).sum(1).to(x.dtype)


def hc_pre(x: Tensor, fn: Tensor, scale: Tensor, base: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    n = x.shape[1]
    parts = zip(mixes(x, fn).split([n, n, n * n], 1), scale, base.split([n, n, n * n]), strict=True)
    pre, post, comb = (z * factor + bias for z, factor, bias in parts)
    comb = comb.unflatten(1, (n, n)).softmax(2) + EPS
    for axis in ([1, 2] * ITERATIONS)[:-1]:
        comb = comb / (comb.sum(axis, keepdim=True) + EPS)
    return 2 * post.sigmoid(), comb, collapse(x, pre)


def hc_post(y: Tensor, x: Tensor, post: Tensor, comb: Tensor) -> Tensor:
    return post.to(x.dtype)[..., None] * y[:, None] + comb.to(x.dtype).mT @ x


def hc_post_pre(y: Tensor, x: Tensor, post: Tensor, comb: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
    x = hc_post(y, x, post, comb)
    return x, *hc_pre(x, *weights)


def hc_head(x: Tensor, fn: Tensor, scale: Tensor, base: Tensor) -> Tensor:
    return collapse(x, mixes(x, fn) * scale + base)
