"""The dense backward, in two kernels with no atomics. Each recomputes the probabilities P from the lse.

    delta = Σ dO ⊙ O;    dS = P ⊙ (dO Vᵀ − delta);    dQ = scale · dS K;    dK = scale · dSᵀ Q;    dV = Pᵀ dO

The first takes a tile of queries, and writes dQ and delta. The second takes a tile of keys, and works on transposes.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...utils.launch import launch
from ...utils.tiles import LOG2_E, Strided, with_constant_stride
from ..common.arguments import Expanded
from .blocks import (
    BLOCK,
    Config,
    Tokens,
    add_weighted,
    block_places,
    choose_config,
    load_blocks,
    load_keys,
    load_queries,
    operands_of,
    own_tokens,
    pair_dots,
    sizes_of,
    statistics_of,
    store_blocks,
    zero_blocks,
)
from .visible import Visible, find_visible, is_seen, key_bounds, load_ranges, query_bounds, sees

QUERY_CONFIGS = Config(128, 64, 8, 3), Config(128, 32, 8, 2)
KEY_CONFIGS = Config(32, 128, 8, 3), Config(32, 128, 8, 2)
TOGETHER = 320


def attend_backward(x: Expanded, out: Tensor, lse: Tensor, d_out: Tensor) -> tuple[list[Tensor], Tensor]:
    """dq, dkv and any dk_rope, and then delta. `lse` includes the sink."""
    (rows, length, heads, _), keys, sizes = x.q.shape, x.kv.shape[1], sizes_of(x.q, x.kv, x.k_rope)
    dq, dkv, delta = x.q.new_empty(x.q.shape), x.kv.new_empty(x.kv.shape), torch.zeros_like(lse)
    visible = find_visible(x, with_transpose=True)
    shared = *operands_of(x.q, x.kv, x.k_rope), visible, with_constant_stride(d_out), lse, delta, x.scale, length, keys
    config = choose_config(x, *QUERY_CONFIGS)
    launch(dense_query_gradient_kernel, rows * heads * triton.cdiv(length, config.queries))(
        *shared, with_constant_stride(out), with_constant_stride(dq), sizes, **config.options()
    )
    by_head = None if x.k_rope is None else dq.new_empty(rows, keys, heads, sizes.ROPE)
    config = choose_config(x, *KEY_CONFIGS)
    # Registers hold the sums of up to 320 columns.
    for parts in [(True, True)] if sizes.NOPE + sizes.ROPE + sizes.V <= TOGETHER else [(True, False), (False, True)]:
        launch(dense_key_gradient_kernel, rows * heads * triton.cdiv(keys, config.keys))(
            *shared,
            with_constant_stride(dkv),
            None if by_head is None else with_constant_stride(by_head),
            sizes,
            *parts,
            **config.options(),
        )
    return [dq, dkv, *([] if by_head is None else [by_head.sum(2)])], delta


@triton.jit
def row_dots(x: Strided, y: Strided, tokens: Tokens, WIDTH: tl.constexpr) -> tl.tensor:
    total = tl.zeros(tokens.offsets.shape, tl.float32)
    for first in tl.static_range(0, WIDTH, BLOCK):
        x_places, mask = block_places(x, tokens, first, WIDTH)
        y_places = block_places(y, tokens, first, WIDTH)[0]
        total += tl.sum(tl.load(x_places, mask, 0.0).to(tl.float32) * tl.load(y_places, mask, 0.0).to(tl.float32), 1)
    return total


@triton.jit(do_not_specialize=["length", "key_count"])
def dense_query_gradient_kernel(
    q: Strided,
    kv: Strided,
    k_rope: Strided,
    visible: Visible,
    d_out: Strided,
    lse: tl.tensor,
    delta: tl.tensor,
    scale: tl.tensor,
    length: tl.tensor,
    key_count: tl.tensor,
    out: Strided,
    dq: Strided,
    SIZES: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    own = own_tokens(length, QUERIES, SIZES.H, LAST_FIRST=True)
    starts, ends = load_ranges(visible, own.row, own.first + own.offsets)
    deltas = row_dots(d_out, out, own, SIZES.V)
    tl.store(statistics_of(delta, own, visible.queries, SIZES.H), deltas)
    shift = tl.load(statistics_of(lse, own, visible.queries, SIZES.H)) * LOG2_E
    queries, d_outs = load_queries(q, own, SIZES), load_blocks(d_out, own, 0, SIZES.V)
    totals = zero_blocks(QUERIES, SIZES.NOPE) + zero_blocks(QUERIES, SIZES.ROPE)
    start, end = key_bounds(starts, ends, KEYS)
    for first in range(start, end, KEYS):
        tokens = Tokens(own.row, own.head, first, tl.arange(0, KEYS), key_count)
        keys, values = load_keys(kv, k_rope, tokens, SIZES), load_blocks(kv, tokens, SIZES.NOPE, SIZES.V)
        mask = sees(visible, own.row, own.first + own.offsets, starts, ends, first, KEYS)
        scores, d_weights = pair_dots(queries, keys), pair_dots(d_outs, values)
        weights = tl.exp2(scores * (scale * LOG2_E) - shift[:, None])
        totals = add_weighted(totals, tl.where(mask, weights * (d_weights - deltas[:, None]), 0.0), keys)
    store_blocks(dq, own, 0, SIZES.NOPE, totals, 0, scale)
    store_blocks(dq, own, SIZES.NOPE, SIZES.ROPE, totals, (SIZES.NOPE + BLOCK - 1) // BLOCK, scale)


@triton.jit(do_not_specialize=["length", "key_count"])
def dense_key_gradient_kernel(
    q: Strided,
    kv: Strided,
    k_rope: Strided,
    visible: Visible,
    d_out: Strided,
    lse: tl.tensor,
    delta: tl.tensor,
    scale: tl.tensor,
    length: tl.tensor,
    key_count: tl.tensor,
    dkv: Strided,
    dk_rope: Strided,  # for each head
    SIZES: tl.constexpr,
    OF_KEYS: tl.constexpr,
    OF_VALUES: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    own = own_tokens(key_count, KEYS, SIZES.H, LAST_FIRST=False)
    keys, values = load_keys(kv, k_rope, own, SIZES), load_blocks(kv, own, SIZES.NOPE, SIZES.V)
    dk, dv = zero_blocks(KEYS, SIZES.NOPE) + zero_blocks(KEYS, SIZES.ROPE), zero_blocks(KEYS, SIZES.V)
    start, end = query_bounds(visible, own.row, own.first, KEYS, QUERIES)
    for first in range(start, end, QUERIES):
        tokens = Tokens(own.row, own.head, first, tl.arange(0, QUERIES), length)
        queries, d_outs = load_queries(q, tokens, SIZES), load_blocks(d_out, tokens, 0, SIZES.V)
        shift = tl.load(statistics_of(lse, tokens, visible.queries, SIZES.H)) * LOG2_E
        mask = is_seen(visible, own.row, own.first + own.offsets, first, QUERIES)
        weights = tl.where(mask, tl.exp2(pair_dots(keys, queries) * (scale * LOG2_E) - shift[None, :]), 0.0)
        if OF_VALUES:
            dv = add_weighted(dv, weights, d_outs)
        if OF_KEYS:
            deltas = tl.load(statistics_of(delta, tokens, visible.queries, SIZES.H))
            dk = add_weighted(dk, weights * (pair_dots(values, d_outs) - deltas[None, :]), queries)
    if OF_KEYS:
        store_blocks(dkv, own, 0, SIZES.NOPE, dk, 0, scale)
        store_blocks(dk_rope, own, 0, SIZES.ROPE, dk, (SIZES.NOPE + BLOCK - 1) // BLOCK, scale)
    if OF_VALUES:
        store_blocks(dkv, own, SIZES.NOPE, SIZES.V, dv, 0, 1.0)
