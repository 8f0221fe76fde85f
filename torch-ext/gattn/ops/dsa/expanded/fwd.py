"""The dense forward, as in FlashAttention-2: a program takes a tile of one head's queries, and loops over the keys."""

import triton
import triton.language as tl
from torch import Tensor

from ...utils.launch import launch
from ...utils.tiles import LOG2_E, Strided, dense, with_constant_stride
from ..common.arguments import Expanded
from ..common.keys import scaled
from ..common.softmax import NO_LOGIT, reciprocal
from .blocks import (
    Config,
    Tokens,
    add_weighted,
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
from .visible import Visible, find_visible, key_bounds, load_ranges, sees

CONFIGS = Config(128, 64, 8, 3), Config(128, 64, 8, 2)


def attend(x: Expanded, out: Tensor, lse: Tensor) -> None:
    config, (rows, length, heads, _) = choose_config(x, *CONFIGS), x.q.shape
    launch(dense_forward_kernel, rows * heads * triton.cdiv(length, config.queries))(
        *operands_of(x.q, x.kv, x.k_rope),
        find_visible(x, with_transpose=False),
        dense(x.sink),
        x.scale,
        with_constant_stride(out),
        lse,
        length,
        x.kv.shape[1],
        sizes_of(x.q, x.kv, x.k_rope),
        **config.options(),
    )


@triton.jit(do_not_specialize=["length", "key_count"])
def dense_forward_kernel(
    q: Strided,
    kv: Strided,
    k_rope: Strided,
    visible: Visible,
    sink: tl.tensor,
    scale: tl.tensor,
    out: Strided,
    lse: tl.tensor,
    length: tl.tensor,
    key_count: tl.tensor,
    SIZES: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """It takes the maximum before it scales, which needs a positive scale."""
    own = own_tokens(length, QUERIES, SIZES.H, LAST_FIRST=True)
    starts, ends = load_ranges(visible, own.row, own.first + own.offsets)
    queries, totals, scale = load_queries(q, own, SIZES), zero_blocks(QUERIES, SIZES.V), scale * LOG2_E
    largest, denominator = tl.full((QUERIES,), NO_LOGIT, tl.float32), tl.zeros((QUERIES,), tl.float32)
    start, end = key_bounds(starts, ends, KEYS)
    for first in range(start, end, KEYS):
        keys = Tokens(own.row, own.head, first, tl.arange(0, KEYS), key_count)
        mask = sees(visible, own.row, own.first + own.offsets, starts, ends, first, KEYS)
        scores = tl.where(mask, pair_dots(queries, load_keys(kv, k_rope, keys, SIZES)), -float("inf"))
        previous, largest = largest, tl.maximum(largest, tl.max(scores, 1) * scale)
        weights, decay = tl.exp2(scores * scale - largest[:, None]), tl.exp2(previous - largest)
        denominator = denominator * decay + tl.sum(weights, 1)
        totals = add_weighted(scaled(totals, decay[:, None]), weights, load_blocks(kv, keys, SIZES.NOPE, SIZES.V))

    tl.store(statistics_of(lse, own, visible.queries, SIZES.H), (largest + tl.log2(denominator)) / LOG2_E)
    if sink is not None:
        denominator += tl.exp2(tl.load(sink + own.head).to(tl.float32) * LOG2_E - largest)
    store_blocks(out, own, 0, SIZES.V, totals, 0, reciprocal(denominator)[:, None])
