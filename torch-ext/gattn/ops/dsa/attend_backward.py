"""Sparse attention's backward. With P the probabilities, per query:

    dS = P ⊙ (dO Vᵀ − Σ dO ⊙ O);    dQ = scale · dS K;    dK = scale · dSᵀ Q + Pᵀ dO

dQ and dK don't fit one program's registers together. So the first kernel sums dQ and writes P and dS for a slab of
queries, and the second makes dK from them. It sums over all heads before its atomics, which are what limits it.
A range's length is unknown on the host, so its P and dS can't be stored, and a third kernel computes them again.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..utils.launch import architecture
from ..utils.tiles import to_operand
from .arguments import Attention
from .cache import Choice, choice_of, count_slots, load_picks, load_range, rows_at
from .heads import LOG2_E, Heads, even_slabs, heads_of, load_heads, load_scalars, product, side
from .keys import (
    Keys,
    add_weighted_keys,
    fetch_picks,
    inner_products,
    keys_of,
    load_keys,
    load_tiles,
    plan_walk,
    scaled,
    step_rows,
    store_tiles,
    transposed,
    zero_tiles,
)
from .sums import Sums, accumulate, add_rows

SLAB_BYTES = 2**30


class Config(NamedTuple):
    heads: int
    keys: int
    warps: int
    stages: int
    transposed: bool = False
    unchain: bool = False
    late: bool = False
    chunk: int = 512
    regs: int | None = None


class ScatterConfig(NamedTuple):
    heads: int
    keys: int
    columns: int
    warps: int
    stages: int
    columns_first: bool = False


def choose_configs(x: Attention, keys: Keys) -> tuple[Config, ScatterConfig, Config]:
    """For dQ, the picks' dK and the ranges' dK."""
    heads = side(x.q.shape[1])
    if torch.float32 in (x.q.dtype, keys.main.data.dtype, keys.rest.data.dtype):
        return Config(16, 16, 8, 1), ScatterConfig(min(heads, 32), 32, 64, 4, 2), Config(16, 16, 8, 1)
    if architecture() != 90 or keys.CHUNK.value + keys.REST.value > 576:
        return Config(16, 16, 4, 2), ScatterConfig(min(heads, 64), 32, 128, 4, 2), Config(16, 16, 4, 2)
    scatter = ScatterConfig(min(heads, 128), 64, 128, 4, 2)
    if heads <= 32:
        return Config(heads, 64, 8, 2, True), scatter, Config(heads, 32, 8, 1)
    return Config(64, 32, 8, 2, False, True, True), scatter, Config(32, 32, 8, 1)


class Slab(NamedTuple):
    """The forward's tensors and their gradients, for a run of queries."""

    q: Heads
    d_out: Heads
    lse: Heads
    delta: Heads  # Σ dO ⊙ O
    scale: float
    one: float
    H: tl.constexpr


def attend_backward(x: Attention, out: Tensor, lse: Tensor, d_out: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """dq, the keys' gradient in fp32 with k_rope's columns last, and Σ dO ⊙ O."""
    queries, heads, width = x.q.shape
    dq, delta = x.q.new_empty(x.q.shape), lse.new_empty(lse.shape)
    d_keys = lse.new_zeros(*x.kv.shape[:-1], width)
    keys = keys_of(x.kv, x.k_rope)
    config, scatter, ranged = choose_configs(x, keys)
    topk = 0 if x.indices is None else x.indices.shape[1]
    stored_heads = -(-heads // 16) * 16

    def run_slab(rows: slice) -> None:
        indices, starts, ends, block_table = (None if y is None else y[rows] for y in x[4:8])
        choice = choice_of(x.kv, indices, starts, ends, block_table)
        slab = Slab(*(heads_of(y[rows]) for y in (x.q, d_out, lse, delta)), x.scale, 1.0, tl.constexpr(heads))
        count = slab.q.data.shape[0]
        stored = x.q.new_empty(count, topk, 2, stored_heads)  # dS and P
        query_gradient_kernel[(count * triton.cdiv(heads, config.heads),)](
            slab,
            choice,
            keys.in_chunks(config.chunk),
            heads_of(out[rows]),
            heads_of(dq[rows]),
            stored,
            stored_heads,
            config.heads,
            config.keys,
            config.transposed,
            config.unchain,
            config.late,
            config.stages,
            num_warps=config.warps,
            num_stages=config.stages,
            maxnreg=config.regs,
        )

        def add_key_gradients(sums: Sums) -> None:
            main = keys.main.WIDTH.value
            for first, end in ((0, main), (main, width)) if topk else ():
                if first == end:
                    continue
                columns = min(side(end - first), scatter.columns)
                programs = count * triton.cdiv(heads, scatter.heads) * triton.cdiv(end - first, columns)
                pick_gradient_kernel[(programs,)](
                    slab,
                    choice,
                    stored,
                    sums,
                    stored_heads,
                    first,
                    end,
                    scatter.heads,
                    scatter.keys,
                    columns,
                    scatter.columns_first,
                    num_warps=scatter.warps,
                    num_stages=scatter.stages,
                )
            if starts is not None:
                range_gradient_kernel[(count * triton.cdiv(heads, ranged.heads),)](
                    slab,
                    choice,
                    keys.in_chunks(ranged.chunk),
                    sums,
                    ranged.heads,
                    ranged.keys,
                    ranged.transposed,
                    num_warps=ranged.warps,
                    num_stages=ranged.stages,
                    maxnreg=ranged.regs,
                )

        accumulate(d_keys.view(-1, width), add_key_gradients)

    for rows in even_slabs(queries, SLAB_BYTES // max(2 * topk * stored_heads * x.q.itemsize, 1)):
        run_slab(rows)
    return dq, d_keys, delta


@triton.jit
def score_gradients(
    slab: Slab,
    keys: Keys,
    q: tl.tuple,
    d_out: tl.tuple,
    k: tl.tuple,
    lse: tl.tensor,
    delta: tl.tensor,
    rows: tl.tensor,
    TRANSPOSED: tl.constexpr,
    UNCHAIN: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """P and dS, [heads, keys], rounded for the next product. dS leaves out the scale, to stay within fp16's range."""
    logits = tl.zeros((lse.shape[0], rows.shape[0]), tl.float32)
    d_p = logits
    if UNCHAIN:
        logits = inner_products(q, k, slab.scale * LOG2_E, TRANSPOSED)
        d_p = inner_products(d_out, k, slab.one, TRANSPOSED)
    p = tl.where((rows >= 0)[None, :], tl.exp2(logits - (lse * LOG2_E)[:, None]), 0.0)
    return to_operand(p, q[0].dtype), to_operand(p * (d_p - delta[:, None]), q[0].dtype)


@triton.jit
def query_gradient_kernel(
    slab: Slab,
    choice: Choice,
    keys: Keys,
    out: Heads,
    dq: Heads,
    stored: tl.tensor,
    STORED_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEYS: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    UNCHAIN: tl.constexpr,
    LATE: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    dtype: tl.constexpr = dq.data.dtype.element_ty
    query = tl.program_id(0) // tl.cdiv(dq.H, HEADS)
    heads = tl.program_id(0) % tl.cdiv(dq.H, HEADS) * HEADS + tl.arange(0, HEADS)
    walk = plan_walk(choice, query, KEYS)
    d_out, o = load_tiles(slab.d_out, keys, query, heads, dtype), load_tiles(out, keys, query, heads, dtype)
    delta = tl.zeros((HEADS,), tl.float32)
    for tile in tl.static_range(len(o)):
        delta += tl.sum(d_out[tile].to(tl.float32) * o[tile].to(tl.float32), 1)
    tl.store(slab.delta.data + query.to(tl.int64) * dq.H + heads, delta, mask=heads < dq.H)
    q, lse = load_tiles(slab.q, keys, query, heads, dtype), load_scalars(slab.lse, query, heads)
    topk = choice.indices.size
    stored += query.to(tl.int64) * topk * (2 * STORED_HEADS) + heads[:, None]

    total = zero_tiles(dq, keys, HEADS)
    picks = fetch_picks(choice, query, 0, KEYS)
    for step in tl.range(walk.steps, num_stages=STAGES):
        rows, picks = step_rows(choice, query, walk, step, picks), fetch_picks(choice, query, step + 1, KEYS)
        k = load_keys(keys, rows, dtype)
        k_columns = transposed(k)
        if step < walk.steps if LATE else True:
            p, d_scores = score_gradients(
                slab, keys, q, d_out, k_columns, lse, delta, rows, TRANSPOSED, step != walk.steps if UNCHAIN else True
            )
            if choice.indices.data is not None:
                slots = step * KEYS + tl.arange(0, KEYS)[None, :]
                mask = (heads < STORED_HEADS)[:, None] & (slots < topk)
                tl.store(stored + slots.to(tl.int64) * (2 * STORED_HEADS), d_scores, mask=mask)
                tl.store(stored + slots.to(tl.int64) * (2 * STORED_HEADS) + STORED_HEADS, p, mask=mask)
            total = add_weighted_keys(total, d_scores, k, TRANSPOSED)
    store_tiles(dq, keys, query, heads, scaled(total, slab.scale))


@triton.jit
def pick_gradient_kernel(
    slab: Slab,
    choice: Choice,
    stored: tl.tensor,
    sums: Sums,
    STORED_HEADS: tl.constexpr,
    FIRST: tl.constexpr,
    END: tl.constexpr,
    HEADS: tl.constexpr,
    KEYS: tl.constexpr,
    COLUMNS: tl.constexpr,
    COLUMNS_FIRST: tl.constexpr,
) -> None:
    """A block of dK's columns from FIRST to END, for all of a query's picks."""
    dtype: tl.constexpr = stored.dtype.element_ty
    BLOCKS: tl.constexpr = (END - FIRST + COLUMNS - 1) // COLUMNS
    if COLUMNS_FIRST:
        job, block = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS
    else:
        jobs = tl.num_programs(0) // BLOCKS
        job, block = tl.program_id(0) % jobs, tl.program_id(0) // jobs
    query, first = job // tl.cdiv(slab.H, HEADS), FIRST + block * COLUMNS
    heads = job % tl.cdiv(slab.H, HEADS) * HEADS + tl.arange(0, HEADS)
    used = count_slots(choice, query)
    q = to_operand(load_heads(slab.q, query, heads, first, COLUMNS, END), dtype)
    if FIRST < slab.d_out.WIDTH:
        d_out = to_operand(load_heads(slab.d_out, query, heads, first, COLUMNS, slab.d_out.WIDTH), dtype)
    stored += query.to(tl.int64) * choice.indices.size * (2 * STORED_HEADS) + heads[None, :]

    for first_slot in range(0, used, KEYS):
        slots = first_slot + tl.arange(0, KEYS)
        rows = rows_at(choice, query, load_picks(choice, query, slots))
        pointers = stored + slots.to(tl.int64)[:, None] * (2 * STORED_HEADS)
        mask = (slots < used)[:, None] & (heads < STORED_HEADS)[None, :]
        tile = tl.dot(tl.load(pointers, mask=mask, other=0.0), q) * slab.scale
        if FIRST < slab.d_out.WIDTH:
            tile = tl.dot(tl.load(pointers + STORED_HEADS, mask=mask, other=0.0), d_out, tile)
        add_rows(sums, rows, first, tile, END)


@triton.jit
def range_gradient_kernel(
    slab: Slab,
    choice: Choice,
    keys: Keys,
    sums: Sums,
    HEADS: tl.constexpr,
    KEYS: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> None:
    dtype: tl.constexpr = slab.q.data.dtype.element_ty
    query = tl.program_id(0) // tl.cdiv(slab.H, HEADS)
    heads = tl.program_id(0) % tl.cdiv(slab.H, HEADS) * HEADS + tl.arange(0, HEADS)
    q, d_out = load_tiles(slab.q, keys, query, heads, dtype), load_tiles(slab.d_out, keys, query, heads, dtype)
    lse, delta = load_scalars(slab.lse, query, heads), load_scalars(slab.delta, query, heads)
    start, end = load_range(choice, query)

    for first in range(start, end, KEYS):
        positions = first + tl.arange(0, KEYS)
        rows = rows_at(choice, query, tl.where(positions < end, positions, -1))
        p, d_scores = score_gradients(
            slab, keys, q, d_out, transposed(load_keys(keys, rows, dtype)), lse, delta, rows, False, True
        )
        for tile in tl.static_range(len(q)):
            d_keys = product(d_scores.T, q[tile], None, TRANSPOSED) * slab.scale
            if tile < len(d_out):
                d_keys = product(p.T, d_out[tile], d_keys, TRANSPOSED)
            if tile * keys.CHUNK < keys.main.WIDTH:
                add_rows(sums, rows, tile * keys.CHUNK, d_keys, keys.main.WIDTH)
            else:
                add_rows(sums, rows, keys.main.WIDTH, d_keys, slab.q.WIDTH)
