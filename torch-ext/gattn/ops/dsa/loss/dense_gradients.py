"""The indexer's gradients from a dense G [Q, N], by the equations of `divergence.py`. G is zero outside the ranges.

q is taken as [Q · H, D], with H a power of two, so that a tile of its rows holds whole queries or a part of one. One
kernel loops over the keys for dq and d_weights, and the other over the queries for dk.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad

from ...utils.card import current_card
from ...utils.launch import launch
from ...utils.tiles import Buffer, side, to_operand
from ..common.arguments import Indexer
from ..common.cache import Cache, below, cache_of, load_bound, load_rows
from ..common.sums import Sums, accumulate, add_rows
from ..expanded.visible import key_bounds
from ..indexer.logits import head_scores
from .divergence import GRADIENT_SCALE

SPLIT = tl.constexpr(64)  # the queries of one program of dk's kernel


class Config(NamedTuple):
    own: int  # a program's rows of q, or its keys
    step: int  # a step's keys, or its rows of q
    warps: int
    stages: int


def choose_config(q: Tensor) -> Config:
    if q.dtype == torch.float32:
        return Config(32, 16, 4, 1)
    return Config(128, 128, 8, 3) if current_card().mma == "wgmma" and q.shape[2] <= 128 else Config(64, 32, 4, 2)


class Queries(NamedTuple):
    """What goes with the rows of q."""

    weights: Buffer  # [Q · H]
    starts: Buffer
    ends: Buffer
    d_logits: Buffer  # G, whose rows are padded with zeros to a multiple of 256
    d_logits_stride: int


def unscaled_type(q: Tensor) -> torch.dtype:
    """Of dq before any loss scaling has reached it. In fp16 it would underflow."""
    return torch.float32 if q.dtype == torch.float16 else q.dtype


def add_dense_gradients(x: Indexer, d_logits: Tensor, dk: Tensor) -> tuple[Tensor, Tensor]:
    """Add to dk [N, D] in fp32, and return dq and d_weights."""
    (count, heads, width), config = x.q.shape, choose_config(x.q)
    H, q, weights = side(heads), x.q, x.weights.float()
    if heads < H:
        q, weights = pad(q, (0, 0, 0, H - heads)), pad(weights, (0, H - heads))
    ranges = x.starts.contiguous(), x.ends.contiguous()
    queries = Queries(weights.contiguous(), *ranges, d_logits, d_logits.stride(0))
    inputs = queries, cache_of(q.flatten(0, 1)), cache_of(x.k), count, len(x.k)
    options = {"H": H, "WIDTH": side(width), "num_warps": config.warps, "num_stages": config.stages}
    dq, d_weights = q.new_empty(q.shape, dtype=unscaled_type(q)), weights.new_empty(weights.shape)
    launch(indexer_query_gradient_kernel, triton.cdiv(count * H, config.own))(
        *inputs, dq, d_weights, ROWS=config.own, KEYS=config.step, **options
    )
    largest = weights.abs().amax().clamp_min(1e-30)

    def add_key_gradient(sums: Sums) -> None:
        launch(indexer_key_gradient_kernel, triton.cdiv(len(x.k), config.own) * triton.cdiv(count, SPLIT.value))(
            *inputs, largest, sums, ROWS=config.step, KEYS=config.own, **options
        )

    accumulate(dk, add_key_gradient)
    return dq[:, :heads], d_weights[:, :heads]


@triton.jit
def load_d_logits(
    x: Queries, first_row: tl.tensor, count: tl.tensor, keys: tl.tensor, ROWS: tl.constexpr, H: tl.constexpr
) -> tl.tensor:
    """[ROWS, keys]: each row has its query's G, scaled."""
    QUERIES: tl.constexpr = (ROWS + H - 1) // H
    queries = first_row // H + tl.arange(0, QUERIES)[:, None]
    g = tl.load(x.d_logits + queries.to(tl.int64) * x.d_logits_stride + keys[None, :], queries < count, 0.0)
    g = tl.broadcast_to((g * GRADIENT_SCALE)[:, None, :], (QUERIES, ROWS // QUERIES, keys.shape[0]))
    return g.reshape(ROWS, keys.shape[0])


@triton.jit(do_not_specialize=["count", "length"])
def indexer_query_gradient_kernel(
    x: Queries,
    q: Cache,
    k: Cache,
    count: tl.tensor,
    length: tl.tensor,
    dq: tl.tensor,
    d_weights: tl.tensor,
    H: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    dtype: tl.constexpr = q.data.dtype.element_ty
    first_row = (tl.num_programs(0) - 1 - tl.program_id(0)) * ROWS  # causal queries with the most keys go first
    rows = below(first_row + tl.arange(0, ROWS), count * H)
    owners = tl.where(rows >= 0, rows, first_row) // H
    start, end = key_bounds(load_bound(x.starts, owners, length), load_bound(x.ends, owners, length), KEYS)
    q_tile, u = load_rows(q, rows, 0, WIDTH), tl.zeros((ROWS, WIDTH), tl.float32)
    for first in range(start, end, KEYS):
        keys = tl.multiple_of(first, KEYS) + tl.arange(0, KEYS)
        k_tile, g = load_rows(k, below(keys, length), 0, WIDTH), load_d_logits(x, first_row, count, keys, ROWS, H)
        gated = tl.where(head_scores(q_tile, k_tile.T) > 0, g, 0.0)
        u = tl.dot(to_operand(gated, dtype), to_operand(k_tile, dtype), u)

    u, columns = u / GRADIENT_SCALE, tl.arange(0, WIDTH)[None, :]
    mask = (rows >= 0)[:, None] & (columns < k.WIDTH)
    weights = tl.load(x.weights + rows, rows >= 0)
    tl.store(dq + rows.to(tl.int64)[:, None] * k.WIDTH + columns, u * weights[:, None], mask)
    tl.store(d_weights + rows, tl.sum(u * load_rows(q, rows, 0, WIDTH).to(tl.float32), 1), rows >= 0)


@triton.jit(do_not_specialize=["count", "length"])
def indexer_key_gradient_kernel(
    x: Queries,
    q: Cache,
    k: Cache,
    count: tl.tensor,
    length: tl.tensor,
    largest: tl.tensor,  # of the weights, which it normalises: in fp16, small ones would underflow
    sums: Sums,
    H: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    dtype: tl.constexpr = k.data.dtype.element_ty
    tiles = tl.cdiv(length, KEYS)
    first_key, queries = tl.program_id(0) % tiles * KEYS, tl.program_id(0) // tiles * SPLIT + tl.arange(0, SPLIT)
    queries, keys = tl.minimum(queries, count - 1), first_key + tl.arange(0, KEYS)
    starts, ends = load_bound(x.starts, queries, length), load_bound(x.ends, queries, length)
    meets = tl.maximum(starts, first_key) < tl.minimum(ends, first_key + KEYS)
    start, end = key_bounds(queries * H, tl.where(meets, queries + 1, 0) * H, ROWS)
    if start < end:
        k_tile, unit = load_rows(k, below(keys, length), 0, WIDTH), tl.load(largest)
        dk = tl.zeros((KEYS, WIDTH), tl.float32)
        for first in range(start, end, ROWS):
            rows = first + tl.arange(0, ROWS)
            q_tile = load_rows(q, below(rows, end), 0, WIDTH)
            weights = tl.load(x.weights + rows, rows < end, 0.0) * (1 / unit)
            g = load_d_logits(x, first, count, keys, ROWS, H).T
            gated = tl.where(head_scores(k_tile, q_tile.T) > 0, g * weights[None, :], 0.0)
            dk = tl.dot(to_operand(gated, dtype), to_operand(q_tile, dtype), dk)
        add_rows(sums, below(keys, length), 0, dk * (unit / GRADIENT_SCALE), k.WIDTH)
