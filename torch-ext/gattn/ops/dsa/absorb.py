"""MLA's weight absorption for a decode step: a few tokens times each head's part of `kv_b_proj`. For the layers.

A program takes up to 16 tokens, a head and a tile of the result's columns. It makes each tile of the matrix in
registers, from fp8 blocks and LoRA's factors, so the matrix is never written and nothing is cached.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..utils.launch import launch
from ..utils.op import Op
from ..utils.replay import replayed_tensor
from ..utils.tiles import Buffer, side
from .common.heads import Heads, head_pointers, heads_of

TOKENS, TILE = tl.constexpr(16), tl.constexpr(64)
MOST_RANK = 128  # of an adapter


class Factored(NamedTuple):
    """The matrix weight ⊙ scales + lora_scale · lora_b @ lora_a, of shape [H · (nope + V), rank]."""

    weight: Tensor
    scales: Tensor | None = None  # fp32, one for each block of the weight
    block_rows: int = 0
    block_columns: int = 0
    lora_a: Tensor | None = None
    lora_b: Tensor | None = None
    lora_scale: float = 0.0

    def matrix(self, dtype: torch.dtype) -> Tensor:
        """With the gradients of all but fp8's parts. `dtype` is for a quantised weight."""
        weight = self.weight
        if self.scales is not None:
            rows, columns = (torch.arange(size, device=weight.device) for size in weight.shape)
            scales = self.scales[rows // self.block_rows][:, columns // self.block_columns]
            weight = (weight.detach().float() * scales.detach()).to(dtype)
        if self.lora_a is not None and self.lora_b is not None:
            weight = (weight + self.lora_b @ self.lora_a * self.lora_scale).to(weight.dtype)
        return weight

    @property
    def fits_kernel(self) -> bool:
        tensors = (self.weight, self.scales, self.lora_a, self.lora_b)
        has_wide_blocks = self.block_columns % TILE.value == 0 or self.block_columns >= self.weight.shape[1]
        has_low_rank = self.lora_a is None or len(self.lora_a) <= MOST_RANK
        return all(x is None or x.is_contiguous() for x in tensors) and has_wide_blocks and has_low_rank


def new_result(x: Tensor, up: Factored, nope: int, to_latents: bool) -> Tensor:
    (tokens, heads, width), (rows, rank) = x.shape, up.weight.shape
    return x.new_empty(tokens, heads, rank + width - nope if to_latents else rows // heads - nope)


def run_kernel(x: Tensor, up: Factored, nope: int, to_latents: bool) -> Tensor:
    """Either from queries [Q, H, nope + R] to [Q, H, rank + R], or from outputs [Q, H, rank] to [Q, H, V]."""
    out, (tokens, heads, _), (rows, rank) = new_result(x, up, nope, to_latents), x.shape, up.weight.shape
    column_tiles = triton.cdiv(rank if to_latents else out.shape[2], TILE.value)
    blocks = (0, 1, 1) if up.scales is None else (up.scales.shape[1], up.block_rows, up.block_columns)
    lora_rank = 0 if up.lora_a is None else up.lora_a.shape[0]
    matrix = Matrix(up.weight, up.scales, up.lora_a, up.lora_b, up.lora_scale, *map(tl.constexpr, (*blocks, rank)))
    launch(absorb_kernel, heads * column_tiles, triton.cdiv(tokens, TOKENS.value))(
        heads_of(x), matrix, heads_of(out), tokens, nope, rows // heads, lora_rank, side(lora_rank), to_latents
    )
    return out


def run_reference(x: Tensor, up: Factored, nope: int, to_latents: bool) -> Tensor:
    by_head = up.matrix(x.dtype).to(x.dtype).unflatten(0, (x.shape[1], -1)).float()
    if not to_latents:
        return torch.einsum("qhc,hvc->qhv", x.float(), by_head[:, nope:]).to(x.dtype).contiguous()
    latent = torch.einsum("qhn,hnc->qhc", x[..., :nope].float(), by_head[:, :nope])
    return torch.cat([latent.to(x.dtype), x[..., nope:]], 2)


absorb_op = Op("absorb", kernels=replayed_tensor(run_kernel), reference=run_reference, fake=new_result, eager=True)


class Matrix(NamedTuple):
    """`Factored`, as the kernel takes it."""

    weight: Buffer
    scales: Buffer
    lora_a: Buffer
    lora_b: Buffer
    lora_scale: float
    SCALES_STRIDE: tl.constexpr
    BLOCK_ROWS: tl.constexpr
    BLOCK_COLUMNS: tl.constexpr
    RANK: tl.constexpr


@triton.jit
def load_tile(
    x: Matrix,
    first_row: tl.tensor,
    end_row: tl.tensor,
    first_column: tl.tensor,
    LORA_RANK: tl.constexpr,
    LORA_TILE: tl.constexpr,
    dtype: tl.constexpr,
) -> tl.tensor:
    """[TILE, TILE], with zeros from `end_row` on and past the columns."""
    rows, columns = first_row + tl.arange(0, TILE)[:, None], first_column + tl.arange(0, TILE)[None, :]
    tile = tl.load(x.weight + rows.to(tl.int64) * x.RANK + columns, (rows < end_row) & (columns < x.RANK), 0.0)
    if x.scales is not None:
        blocks = rows // x.BLOCK_ROWS * x.SCALES_STRIDE + first_column // x.BLOCK_COLUMNS
        tile = tile.to(tl.float32) * tl.load(x.scales + blocks, rows < end_row, 0.0)
    if x.lora_a is not None:
        inner = tl.arange(0, LORA_TILE)
        b = tl.load(x.lora_b + rows * LORA_RANK + inner[None, :], (rows < end_row) & (inner < LORA_RANK)[None, :], 0.0)
        a = tl.load(
            x.lora_a + inner[:, None] * x.RANK + columns, (inner < LORA_RANK)[:, None] & (columns < x.RANK), 0.0
        )
        tile = tile.to(tl.float32) + tl.dot(b.to(dtype), a.to(dtype), input_precision="tf32x3") * x.lora_scale
    return tile.to(dtype)


@triton.jit(do_not_specialize=["count"])
def absorb_kernel(
    x: Heads,
    matrix: Matrix,
    out: Heads,
    count: tl.tensor,
    NOPE: tl.constexpr,
    HEAD_ROWS: tl.constexpr,
    LORA_RANK: tl.constexpr,
    LORA_TILE: tl.constexpr,
    TO_LATENTS: tl.constexpr,
) -> None:
    dtype: tl.constexpr = x.data.dtype.element_ty
    INNER: tl.constexpr = NOPE if TO_LATENTS else matrix.RANK
    OUTER: tl.constexpr = matrix.RANK if TO_LATENTS else HEAD_ROWS - NOPE
    head, first = tl.program_id(0) // tl.cdiv(OUTER, TILE), tl.program_id(0) % tl.cdiv(OUTER, TILE) * TILE
    tokens, offsets = tl.program_id(1) * TOKENS + tl.arange(0, TOKENS)[:, None], tl.arange(0, TILE)[None, :]
    sources, targets = head_pointers(x, tokens, head), head_pointers(out, tokens, head)
    keys, values, end = head * HEAD_ROWS, head * HEAD_ROWS + NOPE, (head + 1) * HEAD_ROWS  # rows of the matrix
    total = tl.zeros((TOKENS, TILE), tl.float32)
    for inner in tl.static_range(0, INNER, TILE):
        if TO_LATENTS:
            tile = load_tile(matrix, keys + inner, values, first, LORA_RANK, LORA_TILE, dtype)
        else:
            tile = load_tile(matrix, values + first, end, inner, LORA_RANK, LORA_TILE, dtype).T
        given = tl.load(sources + inner + offsets, (tokens < count) & (inner + offsets < INNER), 0.0)
        total = tl.dot(given, tile, total, input_precision="tf32x3")
    tl.store(targets + first + offsets, total, (tokens < count) & (first + offsets < OUTER))
    if TO_LATENTS and first == 0:  # the rotated columns pass through
        for column in tl.static_range(0, x.WIDTH - NOPE, TILE):
            mask = (tokens < count) & (NOPE + column + offsets < x.WIDTH)
            tl.store(targets + OUTER + column + offsets, tl.load(sources + NOPE + column + offsets, mask), mask)
