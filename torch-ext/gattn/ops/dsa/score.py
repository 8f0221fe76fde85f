"""The indexer's logits.

Keys lie in a product's rows and the heads of a few queries in its columns, so most of the sum over heads stays inside
a thread.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..utils.launch import architecture
from ..utils.tiles import power_of_two
from .arguments import FP8, Indexer
from .cache import Cache, Choice, below, cache_of, choice_of, load_range, load_rows, row_pointers, rows_at
from .heads import Heads, heads_of, load_heads, load_scalars

# Up to here a call is likely a decode step, whose queries have no keys in common.
FEW_QUERIES = 128
PROGRAMS = 8192  # to aim for: enough that the last few leave the card little idle
FILL_TILE = tl.constexpr(512)


class Config(NamedTuple):
    keys: int
    columns: int  # queries × heads
    stages: int
    registers: int = 255


def choose_config(x: Indexer) -> Config:
    dtypes = (x.q.dtype, x.k.dtype)
    if torch.float32 in dtypes:
        return Config(32, 32, stages=2)
    if architecture() != 90 or x.q.shape[2] > 128:
        return Config(32, 64, stages=2)
    # In fp8 the sum over heads takes as long as the product. Four programs to a multiprocessor overlap them.
    return Config(64, 128, stages=3, registers=128) if dtypes == (FP8, FP8) else Config(64, 256, stages=3)


def score(x: Indexer, logits: Tensor, fill: bool) -> None:
    """Write logits [Q, at least N]. Without `fill`, what lies outside the ranges is undefined."""
    config, choice = choose_config(x), choice_of(x.k, None, x.starts, x.ends, x.block_table)
    queries, heads, width = x.q.shape
    share_keys = queries > FEW_QUERIES and (x.block_table is None or x.block_table.stride(0) == 0)
    heads = min(max(power_of_two(heads), 16), config.columns)
    together = config.columns // heads if share_keys else 1
    groups = triton.cdiv(queries, together)
    splits = min(triton.cdiv(PROGRAMS, max(groups, 1)), triton.cdiv(choice.length, 4 * config.keys))
    k = cache_of(x.k)
    score_kernel[(groups * splits,)](
        heads_of(x.q),
        k,
        heads_of(x.weights),
        k._replace(WIDTH=tl.constexpr(0)) if x.k_scale is None else cache_of(x.k_scale[..., None]),
        choice,
        logits,
        logits.stride(0),
        queries,
        splits,
        FILL=fill,
        QUERIES=together,
        HEADS=heads,
        KEYS=config.keys,
        WIDTH=max(power_of_two(width), 32),
        num_stages=config.stages,
        maxnreg=config.registers,
    )


@triton.jit
def head_scores(k: tl.tensor, q: tl.tensor) -> tl.tensor:
    """k @ qᵀ. Its sign and its rank are what count, so fp32 keeps nearly all its bits."""
    if q.dtype == tl.float8e4nv:
        q = q.to(k.dtype)
    return tl.dot(k.to(q.dtype), q.T, input_precision="tf32x3")


@triton.jit
def relu(x: tl.tensor) -> tl.tensor:
    return tl.maximum(x, 0.0, propagate_nan=tl.PropagateNan.ALL)


class Group(NamedTuple):
    """The queries of one program."""

    first: tl.tensor
    starts: tl.tensor
    ends: tl.tensor
    logits: tl.tensor  # pointers [1, queries] to their rows
    present: tl.tensor


@triton.jit
def score_tile(
    q: tl.tensor,
    weights: tl.tensor,
    k: Cache,
    k_scale: Cache,
    choice: Choice,
    group: Group,
    first: tl.tensor,
    end: tl.tensor | None,
    first_head: tl.tensor,
    H: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """Add a block of heads to the logits of the keys from `first` on. With no `end`, all the queries see them all."""
    QUERIES: tl.constexpr = group.starts.shape[0]
    HEADS: tl.constexpr = q.shape[0] // QUERIES
    ALL_FOUND: tl.constexpr = end is None and choice.PAGE == 0
    positions = first + tl.arange(0, KEYS)
    rows = rows_at(choice, group.first, positions if end is None else below(positions, end))
    if k_scale.WIDTH:
        scales = tl.load(row_pointers(k_scale, rows), mask=(rows >= 0) | ALL_FOUND).to(tl.float32)
    terms = head_scores(load_rows(k, rows, 0, q.shape[1], ALL_FOUND), q)
    terms = tl.reshape(relu(terms) * weights[None, :], (KEYS, QUERIES, HEADS))
    if H % HEADS:  # an infinite key would make NaN of the padding
        terms = tl.where(first_head + tl.arange(0, HEADS)[None, None, :] < H, terms, 0.0)
    tile = tl.sum(terms, 2)
    if k_scale.WIDTH:
        tile *= scales[:, None]

    positions = positions[:, None]
    mask = group.present[None, :] if end is None else group.present[None, :] & (positions < end)
    if H > HEADS:
        tile += tl.load(group.logits + positions, mask=mask & (first_head > 0), other=0.0)
    if end is not None:
        tile = tl.where((positions >= group.starts[None, :]) & (positions < group.ends[None, :]), tile, -float("inf"))
    if choice.PAGE:
        tile = tl.where((rows >= 0)[:, None], tile, -float("inf"))
    tl.store(group.logits + positions, tile, mask=mask)


@triton.jit(do_not_specialize=["count", "splits"])
def score_kernel(
    q: Heads,
    k: Cache,
    weights: Heads,
    k_scale: Cache,  # of width 0 if there is none
    choice: Choice,
    logits: tl.tensor,
    logits_stride: tl.tensor,
    count: tl.tensor,
    splits: tl.tensor,
    FILL: tl.constexpr,
    QUERIES: tl.constexpr,
    HEADS: tl.constexpr,
    KEYS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """A program takes a group of queries, and a share of the keys that any of them sees."""
    groups = tl.cdiv(count, QUERIES)
    first_query, split = tl.program_id(0) % groups * QUERIES, tl.program_id(0) // groups
    queries = first_query + tl.arange(0, QUERIES)
    starts, ends = load_range(choice, tl.minimum(queries, count - 1))
    high = tl.max(tl.where(starts < ends, ends, 0))
    low = tl.min(tl.where(starts < ends, starts, high)) // KEYS * KEYS
    share = tl.cdiv(tl.cdiv(high - low, KEYS), splits) * KEYS
    begin, end = low + split * share, tl.minimum(low + (split + 1) * share, high)
    group = Group(first_query, starts, ends, logits + queries.to(tl.int64)[None, :] * logits_stride, queries < count)
    # The whole tiles that every query of the group sees need no masks.
    inner_begin = tl.minimum(tl.cdiv(tl.max(starts), KEYS), end // KEYS) * KEYS
    inner_begin = tl.maximum(inner_begin, begin)
    inner_end = tl.maximum(tl.minimum(tl.min(ends), end) // KEYS * KEYS, inner_begin)

    for first_head in range(0, q.H, HEADS):
        columns = tl.arange(0, QUERIES * HEADS)
        owners, heads = tl.minimum(first_query + columns // HEADS, count - 1), first_head + columns % HEADS
        q_tile, head_weights = load_heads(q, owners, heads, 0, WIDTH, q.WIDTH), load_scalars(weights, owners, heads)
        for first in range(inner_begin, inner_end, KEYS):
            score_tile(q_tile, head_weights, k, k_scale, choice, group, first, None, first_head, q.H, KEYS)
        for outer in tl.range(begin, end - (inner_end - inner_begin), KEYS, num_stages=1):
            first = tl.where(outer < inner_begin, outer, outer + (inner_end - inner_begin))
            score_tile(q_tile, head_weights, k, k_scale, choice, group, first, end, first_head, q.H, KEYS)
        tl.debug_barrier()  # the next heads add to these logits

    if FILL:
        fill_unseen(group, split * FILL_TILE, low, splits)
        fill_unseen(group, high + split * FILL_TILE, choice.length, splits)


@triton.jit
def fill_unseen(group: Group, begin: tl.tensor, end: tl.tensor, splits: tl.tensor) -> None:
    for first in range(begin, end, splits * FILL_TILE):
        positions = first + tl.arange(0, FILL_TILE)[:, None]
        tl.store(group.logits + positions, -float("inf"), mask=group.present[None, :] & (positions < end))
