"""The causal convolution for decoding, which updates a cache [N, D, L] of earlier tokens in place: op and kernel.

A program takes one sequence and a tile of channels. It loops over the new tokens, and then shifts them into the cache.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..utils.checks import check_range, check_rank, check_shape, check_tensor, check_writable
from ..utils.op import Op
from ..utils.plans import Plan, Tensors, if_as_given, planned
from ..utils.tiles import dense, power_of_two
from . import naive
from .arguments import check_filter

MAX_CACHE_LENGTH = 64


class UpdateInputs(NamedTuple):
    x: Tensor  # [N, T, D]
    cache: Tensor
    weight: Tensor
    bias: Tensor | None
    residual: Tensor | None  # [N, T, D]
    silu: bool


def causal_conv1d_update(
    x: Tensor,
    cache: Tensor,
    residual: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    activation: str | None = None,
) -> tuple[Tensor, Tensor]:
    """`causal_conv1d` for the next few tokens of N sequences, with no backward.

    Args:
        x: [N, D] or [1, N, D] for one token of each, or [N, T, D]. D may be grouped into heads, as [N, T, H, D / H].
        cache: [N, D, L], each sequence's last L tokens, oldest first, with L from W − 1 to 64. Updated in place.
        residual, weight, bias, activation: as for `causal_conv1d`. The weight is required.

    Returns:
        y in x's shape and type, and the cache itself.
    """
    tensors = (x, cache, weight, bias, residual)
    if plan := plan_call(tensors, activation):
        torch.autograd.graph.increment_version(cache)
        return plan.run(tensors)[0], cache
    return update_op(checked_inputs(tensors, activation)).view(x.shape), cache


@planned("causal_conv1d_update")
def plan_call(tensors: Any, activation: str | None) -> Plan | None:
    return if_as_given(tensors, *plan_update(checked_inputs(tensors, activation), y_shape=tensors[0].shape))


def checked_inputs(tensors: Any, activation: str | None) -> UpdateInputs:
    x, cache, weight, bias, residual = tensors
    check_tensor("x", x, None)
    check_rank("x", x, "[N, D], [1, N, D], [N, T, D] or [N, T, H, D / H]", 2, 3, 4)
    check_filter(x, weight, bias, residual, activation)
    check_tensor("cache", cache, x.device)
    check_rank("cache", cache, "[N, D, L]", 3)
    count, channels = cache.shape[0], math.prod(x.shape[2:]) if x.ndim == 4 else x.shape[-1]
    one_token = x.ndim == 2 or (x.shape[0] == 1 and x.shape[1] == count)
    check_shape("weight", weight, "[D, W]", (channels, weight.shape[1]))
    check_shape(
        "cache", cache, "[N, D, L]", (count if one_token and x.ndim > 2 else x.shape[0], channels, cache.shape[2])
    )
    check_range("cache's length L", cache.shape[2], weight.shape[1] - 1, MAX_CACHE_LENGTH)
    check_writable("cache", cache)

    shape = (count, 1 if one_token else x.shape[1], channels)
    skip = None if residual is None else residual.reshape(shape)
    return UpdateInputs(x.reshape(shape), cache, weight, bias, skip, silu=activation is not None)


def run_kernel(inputs: UpdateInputs) -> Tensor:
    plan, tensors = plan_update(inputs, inputs.x.shape)
    return plan.run_in_op(tensors)[0]


def run_reference(inputs: UpdateInputs) -> Tensor:
    x, cache, weight, bias, residual, silu = inputs
    window = torch.cat([cache.mT.float(), x.float()], dim=1)
    cache.copy_(window[:, x.shape[1] :].mT)
    return naive.convolve(window, x.shape[1], weight, bias, residual, silu).to(x.dtype).contiguous()


update_op = Op(
    "causal_conv1d_update",
    kernels=run_kernel,
    reference=run_reference,
    fake=lambda inputs: inputs.x.new_empty(inputs.x.shape),
    mutates=["cache"],
)


def plan_update(inputs: UpdateInputs, y_shape: torch.Size) -> tuple[Plan, Tensors]:
    """The launch, and the tensors to run it on."""
    x, cache, weight, bias, residual, silu = inputs
    (count, length, channels), kept, width = x.shape, cache.shape[2], weight.shape[1]
    columns = power_of_two(max(kept, width))
    block = 1024 // columns
    constants = (x.stride(), cache.stride(), length, max(channels, 1), width, kept, block, columns, silu)
    plan = Plan(update_kernel, count * -(-channels // block), 4, [(y_shape, x.dtype)], constants)
    return plan, (x, cache, dense(weight), dense(bias), dense(residual))


@triton.jit
def load_window(
    x_rows: tl.tensor,
    token_stride: tl.tensor,
    cache_rows: tl.tensor,
    cache_stride: tl.tensor,
    tokens: tl.tensor,
    mask: tl.tensor,
    L: tl.constexpr,
) -> tl.tensor:
    """The given tokens of x, where token −1 is the cache's last."""
    tokens = tokens.to(tl.int64)
    new = tl.load(x_rows + tokens * token_stride, mask=mask & (tokens >= 0), other=0.0)
    old = tl.load(cache_rows + (L + tokens) * cache_stride, mask=mask & (tokens < 0), other=0.0)
    return tl.where(tokens >= 0, new.to(tl.float32), old.to(tl.float32))


@triton.jit(do_not_specialize=["length"])
def update_kernel(
    x: tl.tensor,
    cache: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    y: tl.tensor,
    x_strides: tl.tuple,
    cache_strides: tl.tuple,
    length: tl.tensor,
    D: tl.constexpr,
    W: tl.constexpr,
    L: tl.constexpr,
    BD: tl.constexpr,
    BL: tl.constexpr,
    SILU: tl.constexpr,
) -> None:
    channel_tiles: tl.constexpr = (D + BD - 1) // BD
    n = (tl.program_id(0) // channel_tiles).to(tl.int64)
    channels, columns = tl.program_id(0) % channel_tiles * BD + tl.arange(0, BD)[:, None], tl.arange(0, BL)[None, :]
    valid = channels < D
    x_rows = x + n * x_strides[0] + channels.to(tl.int64) * x_strides[2]
    cache_rows = cache + n * cache_strides[0] + channels.to(tl.int64) * cache_strides[1]
    in_filter, in_cache = valid & (columns < W), valid & (columns < L)
    taps = tl.load(weight + channels * W + columns, mask=in_filter, other=0.0).to(tl.float32)
    moved = load_window(x_rows, x_strides[1], cache_rows, cache_strides[2], length - L + columns, in_cache, L)

    for token in tl.range(length, num_stages=1):
        window = load_window(
            x_rows, x_strides[1], cache_rows, cache_strides[2], token - (W - 1) + columns, in_filter, L
        )
        out = tl.sum(window * taps, 1, keep_dims=True)
        if bias is not None:
            out += tl.load(bias + channels, mask=valid, other=0.0).to(tl.float32)
        if SILU:
            out *= tl.sigmoid(out)
        place = (n * length + token) * D + channels
        if residual is not None:
            out += tl.load(residual + place, mask=valid, other=0.0).to(tl.float32)
        tl.store(y + place, out, mask=valid)

    tl.debug_barrier()  # orders every thread's loads of the old cache before the store that overwrites it
    tl.store(cache_rows + columns.to(tl.int64) * cache_strides[2], moved, mask=in_cache)
