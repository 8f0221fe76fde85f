"""The dense backward's two kernels (`bwd.py`) for Hopper."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma_wait

from ...common.fragments_sm90 import accumulator_layout, narrow, widen
from ...utils.sharing_sm90 import ROWS, VECTOR, wait_for_own_copies
from ...utils.tiles import LOG2_E, Strided
from ..attention.pipeline_sm90 import advance, arrive, stage_of, wait
from .blocks import own_tokens, statistics_of
from .pipeline_sm90 import (
    HALF,
    Ring,
    Work,
    at,
    copy_keys,
    copy_queries,
    finished,
    key_producer,
    mask_of,
    new_ring,
    new_tiles,
    own_words,
    query_producer,
    sees,
    start_adding,
    start_pair_dots,
    store_blocks,
    tokens_of,
    zeros_like,
)
from .softmax import row_dots
from .visible import Visible, in_ranges, key_bounds, load_ranges, query_bounds


@gluon.jit
def query_consumer(
    ring: Ring,
    work: Work,
    q: Strided,
    visible: Visible,
    d_out: Strided,
    lse: gl.tensor,
    delta: gl.tensor,
    scale: gl.tensor,
    out: Strided,
    dq: Strided,
    SIZES: gl.constexpr,
    CONSUMER: gl.constexpr,
) -> None:
    STEP: gl.constexpr = ring.tiles.nope[0].shape[1]
    SCORES: gl.constexpr = accumulator_layout(STEP)
    own, tiles = tokens_of(work, CONSUMER, SCORES), new_tiles(q, 1, HALF, SIZES, SIZES.V)
    copy_queries(tiles, 0, q, d_out, own, SIZES)
    starts, ends = load_ranges(visible, own.row, own.first + own.offsets)
    shift = gl.load(statistics_of(lse, own, visible.queries, SIZES.H)) * LOG2_E
    deltas = row_dots(d_out, out, tokens_of(work, CONSUMER, ROWS), gl.arange(0, 64, gl.SliceLayout(0, ROWS)), SIZES.V)
    deltas = gl.convert_layout(deltas, gl.SliceLayout(1, SCORES))
    gl.store(statistics_of(delta, own, visible.queries, SIZES.H), deltas)
    wait_for_own_copies()
    queries, d_outs = at(tiles.nope + tiles.rope, 0), at(tiles.value, 0)
    totals = zeros_like(tiles.nope + tiles.rope)
    state = 0
    for first in range(work.start, work.end, STEP):
        stage = stage_of(ring.full, state)
        keys = at(ring.tiles.nope + ring.tiles.rope, stage)
        wait(ring.full, state)  # the producer's writes of the stage come before the reads below
        scores, d_weights = start_pair_dots(queries, keys), start_pair_dots(d_outs, at(ring.tiles.value, stage))
        words = own_words(ring, stage, CONSUMER, SCORES)
        weights = gl.exp2(warpgroup_mma_wait(len(d_outs), deps=[scores]) * (scale * LOG2_E) - shift[:, None])
        mask = sees(words, starts, ends, first, STEP)
        d_scores = gl.where(mask, weights, 0.0) * (warpgroup_mma_wait(0, deps=[d_weights]) - deltas[:, None])
        totals = finished(start_adding(totals, narrow(d_scores, q.data.dtype.element_ty), keys))
        arrive(ring.empty, state)  # those reads come before the producer's next writes
        state = advance(ring.full, state)
    store_blocks(dq, work, CONSUMER, 0, SIZES.NOPE, totals, 0, scale)
    store_blocks(dq, work, CONSUMER, SIZES.NOPE, SIZES.ROPE, totals, len(tiles.nope), scale)


@gluon.jit(do_not_specialize=["length", "key_count"])
def dense_query_gradient_sm90_kernel(
    q: Strided,
    kv: Strided,
    k_rope: Strided,
    visible: Visible,
    d_out: Strided,
    lse: gl.tensor,
    delta: gl.tensor,
    scale: gl.tensor,
    length: gl.tensor,
    key_count: gl.tensor,
    out: Strided,
    dq: Strided,
    SIZES: gl.constexpr,
    OWN: gl.constexpr,
    STEP: gl.constexpr,
    STAGES: gl.constexpr,
) -> None:
    own = own_tokens(length, gl.arange(0, OWN, VECTOR), SIZES.H, LAST_FIRST=True)
    start, end = key_bounds(*load_ranges(visible, own.row, own.first + own.offsets), STEP)
    work = Work(own.row, own.head, own.first, length, start, end, key_count)
    ring = new_ring(q, visible, SIZES, STEP, STAGES, OF_QUERIES=False)
    gl.warp_specialize(
        [
            (query_consumer, (ring, work, q, visible, d_out, lse, delta, scale, out, dq, SIZES, 0)),
            (query_consumer, (ring, work, q, visible, d_out, lse, delta, scale, out, dq, SIZES, 1)),
            (key_producer, (ring, work, kv, k_rope, visible, SIZES)),
        ],
        [4, 4],
        [232, 40],
    )


@gluon.jit
def key_consumer(
    ring: Ring,
    work: Work,
    kv: Strided,
    k_rope: Strided,
    scale: gl.tensor,
    dkv: Strided,
    dk_rope: Strided,
    SIZES: gl.constexpr,
    OF_KEYS: gl.constexpr,
    OF_VALUES: gl.constexpr,
    CONSUMER: gl.constexpr,
) -> None:
    """P is rounded before dP is computed, since registers can't hold both in fp32 beside the sums."""
    STEP: gl.constexpr = ring.tiles.nope[0].shape[1]
    SCORES: gl.constexpr = accumulator_layout(STEP)
    COLUMNS: gl.constexpr = gl.SliceLayout(0, SCORES)
    DTYPE: gl.constexpr = kv.data.dtype.element_ty
    own, tiles = tokens_of(work, CONSUMER, SCORES), new_tiles(kv, 1, HALF, SIZES, SIZES.V if OF_KEYS else 0)
    copy_keys(tiles, 0, kv, k_rope, own, SIZES)
    wait_for_own_copies()
    keys, values = at(tiles.nope + tiles.rope, 0), at(tiles.value, 0)
    dk, dv = zeros_like(tiles.nope + tiles.rope), zeros_like(ring.tiles.value)
    state = 0
    for _ in range(work.start, work.end, STEP):
        stage = stage_of(ring.full, state)
        queries, d_outs = at(ring.tiles.nope + ring.tiles.rope, stage), at(ring.tiles.value, stage)
        wait(ring.full, state)  # the producer's writes of the stage come before the reads below
        scores = warpgroup_mma_wait(0, deps=[start_pair_dots(keys, queries)])
        if len(ring.words) > 0:
            mask = mask_of(own_words(ring, stage, CONSUMER, SCORES), STEP)
        else:
            starts, ends = ring.ranges[0].index(stage).load(COLUMNS), ring.ranges[1].index(stage).load(COLUMNS)
            mask = in_ranges((own.first + own.offsets)[:, None], starts[None, :], ends[None, :])
        shift = ring.statistics[0].index(stage).load(COLUMNS) * LOG2_E
        weights = narrow(gl.where(mask, gl.exp2(scores * (scale * LOG2_E) - shift[None, :]), 0.0), DTYPE)
        if OF_KEYS:
            d_weights = start_pair_dots(values, d_outs)
        if OF_VALUES:
            dv = finished(start_adding(dv, weights, d_outs))
        if OF_KEYS:
            d_weights = warpgroup_mma_wait(0, deps=[d_weights])
            deltas = ring.statistics[1].index(stage).load(COLUMNS)
            d_scores = (widen(weights) if gl.bfloat16 == DTYPE else weights) * (d_weights - deltas[None, :])
            dk = finished(start_adding(dk, narrow(d_scores, DTYPE), queries))
        arrive(ring.empty, state)  # those reads come before the producer's next writes
        state = advance(ring.full, state)
    if OF_KEYS:
        store_blocks(dkv, work, CONSUMER, 0, SIZES.NOPE, dk, 0, scale)
        store_blocks(dk_rope, work, CONSUMER, 0, SIZES.ROPE, dk, len(tiles.nope), scale)
    if OF_VALUES:
        store_blocks(dkv, work, CONSUMER, SIZES.NOPE, SIZES.V, dv, 0, 1.0)


@gluon.jit(do_not_specialize=["length", "key_count"])
def dense_key_gradient_sm90_kernel(
    q: Strided,
    kv: Strided,
    k_rope: Strided,
    visible: Visible,
    d_out: Strided,
    lse: gl.tensor,
    delta: gl.tensor,
    scale: gl.tensor,
    length: gl.tensor,
    key_count: gl.tensor,
    dkv: Strided,
    dk_rope: Strided,
    SIZES: gl.constexpr,
    OF_KEYS: gl.constexpr,
    OF_VALUES: gl.constexpr,
    OWN: gl.constexpr,
    STEP: gl.constexpr,
    STAGES: gl.constexpr,
) -> None:
    own = own_tokens(key_count, gl.arange(0, OWN, VECTOR), SIZES.H, LAST_FIRST=False)
    start, end = query_bounds(visible, own, gl.arange(0, 2048, VECTOR), STEP)
    work = Work(own.row, own.head, own.first, key_count, start, end, length)
    ring = new_ring(q, visible, SIZES, STEP, STAGES, OF_QUERIES=True)
    gl.warp_specialize(
        [
            (key_consumer, (ring, work, kv, k_rope, scale, dkv, dk_rope, SIZES, OF_KEYS, OF_VALUES, 0)),
            (key_consumer, (ring, work, kv, k_rope, scale, dkv, dk_rope, SIZES, OF_KEYS, OF_VALUES, 1)),
            (query_producer, (ring, work, q, d_out, visible, lse, delta, SIZES)),
        ],
        [4, 4],
        [240, 24],
    )
