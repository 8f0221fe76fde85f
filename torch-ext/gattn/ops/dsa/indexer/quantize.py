"""`quantize_fp8`: the interface and the kernel. It is per-row absmax quantisation to e4m3.

A program takes a tile of rows of x [..., D], and reads them twice: for their largest magnitudes, then to scale them.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...utils.checks import check_range, check_tensor
from ...utils.launch import check_fp8_support, launch
from ...utils.op import Op
from ...utils.tiles import power_of_two
from .. import naive
from ..common.arguments import FP8, MAX_KEYS

TILE = 4096  # elements


def quantize_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
    """Round each row of the last dimension to fp8, so that x ≈ values · scale[..., None]. For inference.

    Returns:
        values: x's shape in e4m3. A row's largest magnitude becomes 448.
        scale: fp32, x's shape without the last dimension. It is never zero.
    """
    check_tensor("x", x, None)
    if x.ndim == 0:
        raise ValueError("x must have shape [..., D], got []")
    check_range("x's width D", x.shape[-1], 1, MAX_KEYS)
    return quantize_op(x)


def new_results(x: Tensor) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape, dtype=FP8), x.new_empty(x.shape[:-1], dtype=torch.float32)


def run_kernel(x: Tensor) -> tuple[Tensor, Tensor]:
    check_fp8_support("quantize_fp8", x)
    values, scale = new_results(x)
    # Two leading dimensions, so that a slice [Q, H, D] of a fused projection needs no copy.
    inner, width = (1, *x.shape)[-2:]
    x = x.reshape(x.shape[:-2].numel(), inner, width)
    columns = min(power_of_two(width), TILE)
    launch(quantize_kernel, triton.cdiv(scale.numel(), TILE // columns))(
        x, *x.stride(), values, scale, scale.numel(), inner, width, TILE // columns, columns
    )
    return values, scale


quantize_op = Op("quantize_fp8", kernels=run_kernel, reference=naive.quantize_fp8, fake=new_results, eager=True)


@triton.jit(do_not_specialize=["count", "inner"])
def quantize_kernel(
    x: tl.tensor,
    outer_stride: tl.tensor,
    inner_stride: tl.tensor,
    column_stride: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    count: tl.tensor,
    inner: tl.tensor,
    D: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    x += rows // inner * outer_stride + rows % inner * inner_stride
    # Compared as integers, the bits of magnitudes have the floats' order, with NaN above all. So a NaN propagates.
    largest = tl.zeros((ROWS, COLUMNS), tl.int32)
    for first in range(0, D, COLUMNS):
        columns = first + tl.arange(0, COLUMNS)[None, :]
        tile = tl.load(x + columns.to(tl.int64) * column_stride, mask=(rows < count) & (columns < D), other=0.0)
        largest = tl.maximum(largest, tile.to(tl.float32).to(tl.int32, bitcast=True) & 0x7FFFFFFF)
    scale = tl.div_rn(tl.max(largest, 1, keep_dims=True).to(tl.float32, bitcast=True), 448.0)
    scale = tl.maximum(scale, 2.0**-126, propagate_nan=tl.PropagateNan.ALL)
    tl.store(scales + rows, scale, mask=rows < count)
    for first in range(0, D, COLUMNS):
        columns = first + tl.arange(0, COLUMNS)[None, :]
        mask = (rows < count) & (columns < D)
        tile = tl.load(x + columns.to(tl.int64) * column_stride, mask=mask, other=0.0)
        tl.store(values + rows * D + columns, tl.div_rn(tile.to(tl.float32), scale).to(tl.float8e4nv), mask=mask)
