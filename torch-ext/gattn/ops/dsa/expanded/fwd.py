"""The dense forward, as in FlashAttention-2: a program takes a tile of one head's queries, and loops over the keys."""

import triton
import triton.language as tl
from torch import Tensor

from ...utils.hopper import gluon_for_hopper
from ...utils.stage import Stage, portable
from ...utils.tiles import Strided, dense, with_constant_stride
from ..common.arguments import Expanded
from ..common.keys import scaled
from ..common.softmax import NO_LOGIT
from .blocks import (
    Tokens,
    add_weighted,
    load_blocks,
    load_keys,
    load_queries,
    operands_of,
    own_tokens,
    pair_dots,
    sizes_of,
    store_blocks,
    zero_blocks,
)
from .configs import Configured, in_gluon, in_triton, is_narrow, unmet_gluon_need
from .softmax import add_scores, finish_softmax
from .visible import Visible, find_visible, key_bounds, load_ranges, sees


def for_hopper(x: Expanded) -> Configured:
    from .fwd_sm90 import dense_forward_sm90_kernel

    return in_gluon(dense_forward_sm90_kernel, step=64, stages=4 if is_narrow(x) else 2)


def for_any_card(x: Expanded) -> Configured:
    return in_triton(dense_forward_kernel, x)


FORWARD = Stage("The dense attention", gluon_for_hopper(for_hopper, unmet_gluon_need), portable(for_any_card))


def attend(x: Expanded, out: Tensor, lse: Tensor) -> None:
    FORWARD.choose(x).launch(
        x.q,
        *operands_of(x.q, x.kv, x.k_rope),
        find_visible(x, with_transpose=False),
        dense(x.sink),
        x.scale,
        with_constant_stride(out),
        lse,
        x.q.shape[1],
        x.kv.shape[1],
        sizes_of(x.q, x.kv, x.k_rope),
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
    OWN: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    own = own_tokens(length, tl.arange(0, OWN), SIZES.H, LAST_FIRST=True)
    starts, ends = load_ranges(visible, own.row, own.first + own.offsets)
    queries, totals = load_queries(q, own, SIZES), zero_blocks(OWN, SIZES.V)
    largest, denominator = tl.full((OWN,), NO_LOGIT, tl.float32), tl.zeros((OWN,), tl.float32)
    start, end = key_bounds(starts, ends, STEP)
    for step in range(tl.cdiv(end - start, STEP)):
        keys = Tokens(own.row, own.head, start + step * STEP, tl.arange(0, STEP), key_count)
        mask = sees(visible, own, starts, ends, keys)
        scores = pair_dots(queries, load_keys(kv, k_rope, keys, SIZES))
        largest, denominator, weights, decay = add_scores(scores, mask, scale, largest, denominator)
        totals = add_weighted(scaled(totals, decay[:, None]), weights, load_blocks(kv, keys, SIZES.NOPE, SIZES.V))
    factor = finish_softmax(largest, denominator, sink, lse, own, visible.queries, SIZES.H)
    store_blocks(out, own, 0, SIZES.V, totals, 0, factor[:, None])
