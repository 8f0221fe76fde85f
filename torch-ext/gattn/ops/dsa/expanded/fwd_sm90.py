"""The dense forward (`fwd.py`) for Hopper."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma_wait

from ...common.fragments_sm90 import accumulator_layout, narrow, relabel
from ...utils.sharing_sm90 import VECTOR, wait_for_own_copies
from ...utils.tiles import Strided
from ..attention.pipeline_sm90 import advance, arrive, stage_of, wait
from ..common.softmax import NO_LOGIT
from .blocks import own_tokens
from .pipeline_sm90 import (
    HALF,
    Ring,
    Work,
    at,
    copy_queries,
    finished,
    key_producer,
    new_ring,
    new_tiles,
    own_words,
    sees,
    start_adding,
    start_pair_dots,
    store_blocks,
    tokens_of,
    zeros_like,
)
from .softmax import add_scores, finish_softmax
from .visible import Visible, key_bounds, load_ranges


@gluon.jit
def in_registers(blocks: gl.tuple, LAYOUT: gl.constexpr) -> gl.tuple:
    """A wgmma of 64 columns that reads both operands from shared memory takes all of its bandwidth."""
    loaded = ()
    for number in gl.static_range(len(blocks)):
        loaded += (blocks[number].load(gl.DotOperandLayout(0, LAYOUT, 2)),)
    return loaded


@gluon.jit
def scaled(totals: gl.tuple, factors: gl.tensor) -> gl.tuple:
    products = ()
    for number in gl.static_range(len(totals)):
        rows = relabel(factors, gl.SliceLayout(1, accumulator_layout(totals[number].shape[1])))
        products += (totals[number] * rows[:, None],)
    return products


@gluon.jit
def consumer(
    ring: Ring,
    work: Work,
    q: Strided,
    visible: Visible,
    sink: gl.tensor,
    scale: gl.tensor,
    out: Strided,
    lse: gl.tensor,
    SIZES: gl.constexpr,
    CONSUMER: gl.constexpr,
) -> None:
    STEP: gl.constexpr = ring.tiles.nope[0].shape[1]
    SCORES: gl.constexpr = accumulator_layout(STEP)
    own, tiles = tokens_of(work, CONSUMER, SCORES), new_tiles(q, 1, HALF, SIZES, 0)
    copy_queries(tiles, 0, q, None, own, SIZES)
    starts, ends = load_ranges(visible, own.row, own.first + own.offsets)
    wait_for_own_copies()
    queries = at(tiles.nope + tiles.rope, 0)
    if SIZES.NOPE + SIZES.V <= 256:
        queries = in_registers(queries, SCORES)
    largest = gl.full((HALF,), NO_LOGIT, gl.float32, gl.SliceLayout(1, SCORES))
    denominator = gl.zeros((HALF,), gl.float32, gl.SliceLayout(1, SCORES))
    totals = zeros_like(ring.tiles.value)
    state = 0
    for first in range(work.start, work.end, STEP):
        stage = stage_of(ring.full, state)
        wait(ring.full, state)  # the producer's writes of the stage come before the reads below
        scores = start_pair_dots(queries, at(ring.tiles.nope + ring.tiles.rope, stage))
        words = own_words(ring, stage, CONSUMER, SCORES)
        scores = warpgroup_mma_wait(0, deps=[scores])
        mask = sees(words, starts, ends, first, STEP)
        largest, denominator, weights, decay = add_scores(scores, mask, scale, largest, denominator)
        weights = narrow(weights, q.data.dtype.element_ty)
        totals = finished(start_adding(scaled(totals, decay), weights, at(ring.tiles.value, stage)))
        arrive(ring.empty, state)  # those reads come before the producer's next writes
        state = advance(ring.full, state)
    totals = scaled(totals, finish_softmax(largest, denominator, sink, lse, own, visible.queries, SIZES.H))
    store_blocks(out, work, CONSUMER, 0, SIZES.V, totals, 0, 1.0)


@gluon.jit(do_not_specialize=["length", "key_count"])
def dense_forward_sm90_kernel(
    q: Strided,
    kv: Strided,
    k_rope: Strided,
    visible: Visible,
    sink: gl.tensor,
    scale: gl.tensor,
    out: Strided,
    lse: gl.tensor,
    length: gl.tensor,
    key_count: gl.tensor,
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
            (consumer, (ring, work, q, visible, sink, scale, out, lse, SIZES, 0)),
            (consumer, (ring, work, q, visible, sink, scale, out, lse, SIZES, 1)),
            (key_producer, (ring, work, kv, k_rope, visible, SIZES)),
        ],
        [4, 4],
        [232, 40],
    )
