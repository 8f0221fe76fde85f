"""Sparse attention's forward: an online softmax over gathered keys, one program for a query and a block of heads.

With few queries, each one's keys are split over programs, and a second kernel merges their results.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..utils.launch import MULTIPROCESSORS, architecture
from ..utils.tiles import dense, power_of_two, to_operand
from .arguments import Attention
from .cache import Choice, choice_of
from .heads import LOG2_E, Heads, heads_of, side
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

MOST_SPLITS = 64
# A finite start for the running maximum, so that a step with no key subtracts no infinities.
NO_LOGIT = tl.constexpr(-3e38)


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
    slots: int = MULTIPROCESSORS


def choose_config(x: Attention, keys: Keys) -> Config:
    if torch.float32 in (x.q.dtype, keys.main.data.dtype, keys.rest.data.dtype):
        return Config(16, 16, 4, 1)
    if architecture() != 90 or keys.CHUNK.value + keys.REST.value > 576:
        return Config(16, 32, 4, 2)
    if x.q.shape[1] <= 32:
        return Config(side(x.q.shape[1]), 64, 4, 2, True)
    return Config(64, 64, 8, 2, False, True, True)


def attend(x: Attention, out: Tensor, lse: Tensor) -> None:
    """Write out [Q, H, value_dim] and lse [Q, H]."""
    keys, choice = keys_of(x.kv, x.k_rope), choice_of(x.kv, x.indices, x.starts, x.ends, x.block_table)
    config, (queries, heads, _) = choose_config(x, keys), x.q.shape
    jobs = queries * triton.cdiv(heads, config.heads)
    most_keys = choice.indices.size + (0 if x.starts is None else choice.length)
    splits = max(min(config.slots // max(jobs, 1), triton.cdiv(most_keys, config.keys), MOST_SPLITS), 1)
    split_out, split_lse = out, lse
    if splits > 1:
        split_out, split_lse = (
            lse.new_empty(queries * splits, heads, x.value_dim),
            lse.new_empty(queries * splits, heads),
        )
    attend_kernel[(jobs * splits,)](
        heads_of(x.q),
        keys.in_chunks(config.chunk),
        choice,
        dense(x.sink),
        x.scale,
        heads_of(split_out),
        split_lse,
        splits,
        SPLIT=splits > 1,
        HEADS=config.heads,
        KEYS=config.keys,
        TRANSPOSED=config.transposed,
        UNCHAIN=config.unchain,
        num_warps=config.warps,
        LATE=config.late,
        STAGES=config.stages,
        maxnreg=config.regs,
    )
    if splits > 1:
        most = 8 if splits <= 8 else MOST_SPLITS
        columns = min(power_of_two(x.value_dim), 8192 // most)
        merge_kernel[(queries * heads, triton.cdiv(x.value_dim, columns))](
            split_out, split_lse, out, lse, splits, heads, x.value_dim, most, columns
        )


@triton.jit(do_not_specialize=["splits"])
def attend_kernel(
    q: Heads,
    keys: Keys,
    choice: Choice,
    sink: tl.tensor,
    scale: tl.tensor,
    out: Heads,
    lse: tl.tensor,
    splits: tl.tensor,
    SPLIT: tl.constexpr,
    HEADS: tl.constexpr,
    KEYS: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    UNCHAIN: tl.constexpr,
    LATE: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    dtype: tl.constexpr = q.data.dtype.element_ty
    job = tl.program_id(0) // tl.cdiv(q.H, HEADS)
    heads = tl.program_id(0) % tl.cdiv(q.H, HEADS) * HEADS + tl.arange(0, HEADS)
    query, split = job // splits, job % splits
    q_tiles = load_tiles(q, keys, query, heads, dtype)
    walk = plan_walk(choice, query, KEYS, TRIM=not SPLIT)

    # In base 2: the largest logit so far, and Σ exp2(logit − largest) without and with the values.
    largest, mass = tl.full((HEADS,), NO_LOGIT, tl.float32), tl.zeros((HEADS,), tl.float32)
    total = zero_tiles(out, keys, HEADS)
    if sink is not None:
        sinks = tl.load(sink + heads, mask=(heads < q.H) & (split == 0), other=-float("inf")).to(tl.float32) * LOG2_E
        largest = tl.maximum(largest, sinks)
        mass = tl.exp2(sinks - largest)

    share = tl.cdiv(walk.steps, splits)
    stop = tl.minimum((split + 1) * share, walk.steps)
    picks = fetch_picks(choice, query, split * share, KEYS)
    for step in tl.range(split * share, stop, num_stages=STAGES):
        rows, picks = step_rows(choice, query, walk, step, picks), fetch_picks(choice, query, step + 1, KEYS)
        k = load_keys(keys, rows, dtype)
        k_columns = transposed(k)
        if step < stop if LATE else True:
            logits = tl.zeros((HEADS, KEYS), tl.float32)
            if step != stop if UNCHAIN else True:
                logits = inner_products(q_tiles, k_columns, scale * LOG2_E, TRANSPOSED)
            logits = tl.where((rows >= 0)[None, :], logits, -float("inf"))
            previous, largest = largest, tl.maximum(largest, tl.max(logits, 1))
            weights, decay = tl.exp2(logits - largest[:, None]), tl.exp2(previous - largest)
            mass = mass * decay + tl.sum(weights, 1)
            total = scaled(total, decay[:, None])
            total = add_weighted_keys(total, to_operand(weights, dtype), k, TRANSPOSED)

    store_tiles(out, keys, job, heads, scaled(total, tl.where(mass == 0, 0.0, 1 / mass)[:, None]))
    tl.store(lse + job.to(tl.int64) * q.H + heads, (largest + tl.log2(mass)) / LOG2_E, mask=heads < q.H)


@triton.jit(do_not_specialize=["splits"])
def merge_kernel(
    split_out: tl.tensor,
    split_lse: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    splits: tl.tensor,
    H: tl.constexpr,
    V: tl.constexpr,
    SPLITS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """out = Σ_split softmax(split_lse) split_out, for one query, head and block of columns."""
    row, parts = tl.program_id(0), tl.arange(0, SPLITS)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    rows = (row // H * splits + parts) * H + row % H
    logits = tl.load(split_lse + rows, mask=parts < splits, other=-float("inf"))
    mask = (parts < splits)[:, None] & (columns < V)[None, :]
    tile = tl.load(split_out + rows[:, None] * V + columns[None, :], mask=mask, other=0.0)
    largest = tl.maximum(tl.max(logits), NO_LOGIT)
    weights = tl.exp(logits - largest)
    mass = tl.sum(weights)
    merged = tl.sum(tile * weights[:, None], 0) * tl.where(mass == 0, 0.0, 1 / mass)
    tl.store(out + row * V + columns, merged.to(out.dtype.element_ty), mask=columns < V)
    tl.store(lse + row, largest + tl.log(mass), mask=tl.program_id(1) == 0)
