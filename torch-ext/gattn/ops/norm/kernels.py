"""The forward and backward kernels of the RMS norm, for x and any gate g as rows [count, D].

A forward program takes a tile of BR whole rows. The backward is a persistent kernel: a program loops over tiles, and
keeps partial sums of the weight's and bias's gradients. Each reads its rows once, and the backward recomputes the RMS.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..utils.card import current_card
from ..utils.launch import launch
from ..utils.plans import Plan, Tensors
from ..utils.sums import add_up
from ..utils.tiles import LOG2_E, dense, power_of_two, sigmoid

TILE_ELEMENTS = 1024
# The backward's elements in a tile, warps on an SM and registers of a thread. The models' call, in 16 bits
# with a weight alone, is lean enough for larger tiles.
BACKWARD, LEAN_BACKWARD = (TILE_ELEMENTS, 32, None), (2048, 24, 80)
# The stride from one row to the next and, if the rows come in groups, the groups' size and stride.
RowPlaces = tuple[int, int | None, int | None] | None


def as_rows(x: Tensor | None) -> tuple[Tensor | None, RowPlaces]:
    """x and where its rows lie. A view into a fused projection is not copied: a token's heads are a group of rows."""
    if x is None:
        return None, None
    if not x.is_contiguous() and x.ndim > 1 and x.stride(-1) == 1:
        x = x.reshape(-1, *x.shape[-2:])
        return x, (x.stride(1), x.shape[1], x.stride(0))
    return x.contiguous(), (x.shape[-1], None, None)


def tile_shape(size: int, elements: int) -> tuple[int, int, int]:
    """Rows, columns and warps."""
    columns = power_of_two(size)
    return max(elements // columns, 1), columns, min(max(columns // 512, 4), 16)


def plan_normalize(
    total_type: torch.dtype | None,
    x: Tensor,
    g: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    silu: bool,
    eps: float,
    zero_centered: bool,
) -> tuple[Plan, Tensors]:
    """The launch, whose outputs are y and x + residual, and the tensors to run it on."""
    size, count = x.shape[-1], x.numel() // x.shape[-1]
    block, columns, warps = tile_shape(size, TILE_ELEMENTS)
    outputs = [(x.shape, x.dtype), None if total_type is None else (x.shape, total_type)]
    (x_rows, g_rows, residual_rows), places = zip(*map(as_rows, (x, g, residual)), strict=True)
    constants = (*places, count, eps, size, block, columns, silu, zero_centered)
    plan = Plan(normalize_kernel, -(-count // block), warps, outputs, constants)
    return plan, (x_rows, g_rows, dense(weight), dense(bias), residual_rows)


def normalize_backward(
    dy: Tensor,
    d_total: Tensor | None,
    x: Tensor,
    g: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    silu: bool,
    eps: float,
    zero_centered: bool,
) -> list[Tensor | None]:
    """The gradients of x, g, weight, bias and residual."""
    size, count = x.shape[-1], x.numel() // x.shape[-1]
    lean = size <= TILE_ELEMENTS and x.element_size() == 2 and all(each is None for each in (bias, residual, d_total))
    elements, resident_warps, registers = LEAN_BACKWARD if lean else BACKWARD
    block, columns, warps = tile_shape(size, elements)
    programs = min(-(-count // block), resident_warps // warps * current_card().multiprocessors)
    dx, dg, d_residual = (None if each is None else each.new_empty(each.shape) for each in (x, g, residual))
    sums = [None if each is None else x.new_empty(programs, size, dtype=torch.float32) for each in (weight, bias)]
    tensors, places = zip(*map(as_rows, (x, g, residual, dy, d_total)), strict=True)
    launch(normalize_backward_kernel, programs)(
        *tensors,
        dense(weight),
        dense(bias),
        dx,
        dg,
        d_residual,
        *sums,
        *places,
        count,
        eps,
        D=size,
        BR=block,
        BD=columns,
        SILU=silu,
        ZERO_CENTERED=zero_centered,
        num_warps=warps,
        maxnreg=registers,
    )
    d_weight, d_bias = (
        None if each is None or total is None else add_up(total, each)
        for each, total in zip((weight, bias), sums, strict=True)
    )
    return [dx, dg, d_weight, d_bias, d_residual]


@triton.jit
def load_rows(x: tl.tensor, places: tl.tuple, rows: tl.tensor, columns: tl.tensor, mask: tl.tensor) -> tl.tensor:
    stride, group, group_stride = places
    starts = rows * stride if places[1] is None else rows // group * group_stride + rows % group * stride
    return tl.load(x + starts + columns, mask=mask, other=0.0).to(tl.float32)


@triton.jit
def load_parameter(x: tl.tensor, columns: tl.tensor, D: tl.constexpr, DEFAULT: tl.constexpr) -> tl.tensor:
    return DEFAULT if x is None else tl.load(x + columns, mask=columns < D, other=0.0).to(tl.float32)


@triton.jit
def load_scale(weight: tl.tensor, columns: tl.tensor, D: tl.constexpr, ZERO_CENTERED: tl.constexpr) -> tl.tensor:
    scale = load_parameter(weight, columns, D, 1.0)
    return 1 + scale if ZERO_CENTERED else scale


@triton.jit
def inverse_rms(x: tl.tensor, valid: tl.tensor, eps: tl.tensor, D: tl.constexpr) -> tl.tensor:
    """Zero beyond the last row, whatever eps is."""
    return tl.where(valid, tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / D + eps), 0.0)


@triton.jit(do_not_specialize=["count"])
def normalize_kernel(
    x: tl.tensor,
    g: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    y: tl.tensor,
    total_out: tl.tensor,
    x_places: tl.tuple,
    g_places: tl.tuple,
    residual_places: tl.tuple,
    count: tl.tensor,
    eps: tl.tensor,
    D: tl.constexpr,
    BR: tl.constexpr,
    BD: tl.constexpr,
    SILU: tl.constexpr,
    ZERO_CENTERED: tl.constexpr,
) -> None:
    rows, columns = tl.program_id(0).to(tl.int64) * BR + tl.arange(0, BR)[:, None], tl.arange(0, BD)[None, :]
    mask = (rows < count) & (columns < D)
    total = load_rows(x, x_places, rows, columns, mask)
    if g is not None:
        gate = load_rows(g, g_places, rows, columns, mask)
    if residual is not None:
        total += load_rows(residual, residual_places, rows, columns, mask)
    out = total * inverse_rms(total, rows < count, eps, D) * load_scale(weight, columns, D, ZERO_CENTERED)
    out += load_parameter(bias, columns, D, 0.0)
    if g is not None:
        out = out * sigmoid(gate) * gate if SILU else out * sigmoid(gate)
    tl.store(y + rows * D + columns, out, mask=mask)
    if total_out is not None:
        tl.store(total_out + rows * D + columns, total, mask=mask)


@triton.jit(do_not_specialize=["count"])
def normalize_backward_kernel(
    x: tl.tensor,
    g: tl.tensor,
    residual: tl.tensor,
    dy: tl.tensor,
    d_total: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    dx_out: tl.tensor,
    dg_out: tl.tensor,
    d_residual_out: tl.tensor,
    weight_sums: tl.tensor,
    bias_sums: tl.tensor,
    x_places: tl.tuple,
    g_places: tl.tuple,
    residual_places: tl.tuple,
    dy_places: tl.tuple,
    d_total_places: tl.tuple,
    count: tl.tensor,
    eps: tl.tensor,
    D: tl.constexpr,
    BR: tl.constexpr,
    BD: tl.constexpr,
    SILU: tl.constexpr,
    ZERO_CENTERED: tl.constexpr,
) -> None:
    program, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BD)[None, :]
    scale, shift = load_scale(weight, columns, D, ZERO_CENTERED), load_parameter(bias, columns, D, 0.0)
    d_scale, d_shift = tl.zeros((BR, BD), tl.float32), tl.zeros((BR, BD), tl.float32)
    # Counted in 64 bits, the loop would get a counter for each address from Triton 3.8 on, and they would spill.
    for block in tl.range(tl.program_id(0), tl.cdiv(count, BR), tl.num_programs(0), num_stages=1):
        rows = tl.cast(block, tl.int64) * BR + tl.arange(0, BR)[:, None]
        mask, place = (rows < count) & (columns < D), rows * D + columns
        total = load_rows(x, x_places, rows, columns, mask)
        if g is not None:
            gate = load_rows(g, g_places, rows, columns, mask)
        d_out = load_rows(dy, dy_places, rows, columns, mask)
        if residual is not None:
            total += load_rows(residual, residual_places, rows, columns, mask)
        factor = inverse_rms(total, rows < count, eps, D)
        unit = total * factor

        if g is not None:
            # sigmoid' = sigmoid(g) sigmoid(−g), which keeps its digits where the gate saturates.
            small, larger = tl.exp2(tl.abs(gate) * -LOG2_E), sigmoid(tl.abs(gate))
            activated, slope = tl.where(gate >= 0, larger, small * larger), small * larger * larger
            if SILU:
                activated, slope = gate * activated, activated + gate * slope
            tl.store(dg_out + place, d_out * (unit * scale + shift) * slope, mask=mask)
            d_out *= activated
        d_scale, d_shift = d_scale + d_out * unit, d_shift + d_out
        d_out *= scale
        dx = (d_out - unit * (tl.sum(d_out * unit, 1, keep_dims=True) / D)) * factor
        if d_total is not None:
            dx += load_rows(d_total, d_total_places, rows, columns, mask)
        tl.store(dx_out + place, dx, mask=mask)
        if residual is not None:
            tl.store(d_residual_out + place, dx, mask=mask)
    if weight is not None:
        tl.store(weight_sums + program * D + columns, tl.sum(d_scale, 0, keep_dims=True), mask=columns < D)
    if bias is not None:
        tl.store(bias_sums + program * D + columns, tl.sum(d_shift, 0, keep_dims=True), mask=columns < D)
