"""The dense backward, in two kernels with no atomics. Each recomputes the probabilities P from the lse.

    delta = Σ dO ⊙ O;    dS = P ⊙ (dO Vᵀ − delta);    dQ = scale · dS K;    dK = scale · dSᵀ Q;    dV = Pᵀ dO

The first takes a tile of queries, and writes dQ and delta. The second takes a tile of keys, and works on transposes.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...utils.hopper import gluon_for_hopper
from ...utils.stage import Stage, portable
from ...utils.tiles import LOG2_E, Strided, with_constant_stride
from ..common.arguments import Expanded
from .blocks import (
    BLOCK,
    Tokens,
    add_weighted,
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
from .configs import Configured, in_gluon, in_triton, is_narrow, unmet_gluon_need
from .softmax import row_dots
from .visible import Visible, find_visible, is_seen, key_bounds, load_ranges, query_bounds, sees


def for_hopper(x: Expanded, d_out: Tensor) -> list[Configured]:
    from .bwd_sm90 import dense_key_gradient_sm90_kernel, dense_query_gradient_sm90_kernel

    kernels = dense_query_gradient_sm90_kernel, dense_key_gradient_sm90_kernel
    return [in_gluon(kernel, step=64 if is_narrow(x) else 32, stages=3 if is_narrow(x) else 2) for kernel in kernels]


def for_any_card(x: Expanded, d_out: Tensor) -> list[Configured]:
    return [in_triton(kernel, x) for kernel in (dense_query_gradient_kernel, dense_key_gradient_kernel)]


BACKWARD = Stage(
    "The dense attention's backward", gluon_for_hopper(for_hopper, unmet_gluon_need), portable(for_any_card)
)


def attend_backward(x: Expanded, out: Tensor, lse: Tensor, d_out: Tensor) -> tuple[list[Tensor], Tensor]:
    """dq, dkv and any dk_rope, and then delta. `lse` includes the sink."""
    (rows, length, heads, _), keys, sizes = x.q.shape, x.kv.shape[1], sizes_of(x.q, x.kv, x.k_rope)
    dq, dkv, delta = x.q.new_empty(x.q.shape), x.kv.new_empty(x.kv.shape), torch.zeros_like(lse)
    visible = find_visible(x, with_transpose=True)
    shared = *operands_of(x.q, x.kv, x.k_rope), visible, with_constant_stride(d_out), lse, delta, x.scale, length, keys
    by_queries, by_keys = BACKWARD.choose(x, d_out)
    by_queries.launch(x.q, *shared, with_constant_stride(out), with_constant_stride(dq), sizes)
    by_head = None if x.k_rope is None else dq.new_empty(rows, keys, heads, sizes.ROPE)
    results = with_constant_stride(dkv), None if by_head is None else with_constant_stride(by_head)
    # Registers can't hold a wide head's dK and dV at once.
    for of_keys, of_values in [(True, True)] if is_narrow(x) else [(True, False), (False, True)]:
        by_keys.launch(x.kv, *shared, *results, sizes, of_keys, of_values)
    return [dq, dkv, *([] if by_head is None else [by_head.sum(2)])], delta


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
    OWN: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    own = own_tokens(length, tl.arange(0, OWN), SIZES.H, LAST_FIRST=True)
    starts, ends = load_ranges(visible, own.row, own.first + own.offsets)
    deltas = row_dots(d_out, out, own, tl.arange(0, 64), SIZES.V)
    tl.store(statistics_of(delta, own, visible.queries, SIZES.H), deltas)
    shift = tl.load(statistics_of(lse, own, visible.queries, SIZES.H)) * LOG2_E
    queries, d_outs = load_queries(q, own, SIZES), load_blocks(d_out, own, 0, SIZES.V)
    totals = zero_blocks(OWN, SIZES.NOPE) + zero_blocks(OWN, SIZES.ROPE)
    start, end = key_bounds(starts, ends, STEP)
    for step in range(tl.cdiv(end - start, STEP)):
        tokens = Tokens(own.row, own.head, start + step * STEP, tl.arange(0, STEP), key_count)
        keys, values = load_keys(kv, k_rope, tokens, SIZES), load_blocks(kv, tokens, SIZES.NOPE, SIZES.V)
        mask = sees(visible, own, starts, ends, tokens)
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
    OWN: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    own = own_tokens(key_count, tl.arange(0, OWN), SIZES.H, LAST_FIRST=False)
    keys, values = load_keys(kv, k_rope, own, SIZES), load_blocks(kv, own, SIZES.NOPE, SIZES.V)
    dk, dv = zero_blocks(OWN, SIZES.NOPE) + zero_blocks(OWN, SIZES.ROPE), zero_blocks(OWN, SIZES.V)
    start, end = query_bounds(visible, own, tl.arange(0, 2048), STEP)
    for step in range(tl.cdiv(end - start, STEP)):
        tokens = Tokens(own.row, own.head, start + step * STEP, tl.arange(0, STEP), length)
        queries, d_outs = load_queries(q, tokens, SIZES), load_blocks(d_out, tokens, 0, SIZES.V)
        shift = tl.load(statistics_of(lse, tokens, visible.queries, SIZES.H)) * LOG2_E
        mask = is_seen(visible, own, tokens)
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
