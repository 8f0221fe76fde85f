"""What Hopper's dense kernels share: tiles in shared memory, the ring of steps, its producer, and the matmuls.

Two consumers keep 64 of the program's own tokens each. The producer streams the other kind past both, with cp.async.
Nothing orders the consumers, so one runs its matmuls while the other takes its exponentials, as in FlashAttention-3.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from ...common.copies_sm90 import copy_in, token_start
from ...common.fragments_sm90 import accumulator_layout, narrow, relabel, runs_layout, transposed
from ...utils.sharing_sm90 import PLAIN, SHARED, VECTOR, async_load, new_barriers, unhoisted
from ...utils.tiles import Buffer, Strided
from ..attention.pipeline_sm90 import advance, producer_acquire, stage_of
from .blocks import BLOCK, Tokens, block_places, statistics_of
from .visible import WORD, Visible, keys_in_ranges, unpack, word_pointers

HALF = gl.constexpr(64)  # a consumer's tokens


class Work(NamedTuple):
    """A program's own tile, and the span of the other kind that its steps cover. Unlike `Tokens`, it has no layout."""

    row: gl.tensor
    head: gl.tensor
    first: gl.tensor
    length: gl.tensor
    start: gl.tensor
    end: gl.tensor
    other_length: gl.tensor


class Tiles(NamedTuple):
    """Tuples of column blocks [count, tokens, 64 or 128]: of the keys and values, or of the queries and dO."""

    nope: gl.tuple
    rope: gl.tuple
    value: gl.tuple


class Ring(NamedTuple):
    """Each buffer has an entry for each stage. A warpgroup's `state` is as in `attention/pipeline_sm90.py`."""

    tiles: Tiles
    words: gl.tuple  # of the own tokens, if the call has a bit mask
    ranges: gl.tuple  # the step's queries' starts and ends, if it has none
    statistics: gl.tuple  # those queries' lse and delta
    full: Buffer  # each of the producer's threads arrives once its copies have landed
    empty: Buffer  # each consumer arrives once it has read the stage


@gluon.jit
def new_blocks(DTYPE: gl.constexpr, COUNT: gl.constexpr, TOKENS: gl.constexpr, WIDTH: gl.constexpr) -> gl.tuple:
    blocks = ()
    for first in gl.static_range(0, WIDTH, BLOCK):
        blocks += (gl.allocate_shared_memory(DTYPE, (COUNT, TOKENS, 64 if WIDTH - first <= 64 else 128), SHARED),)
    return blocks


@gluon.jit
def new_tiles(x: Strided, COUNT: gl.constexpr, TOKENS: gl.constexpr, SIZES: gl.constexpr, V: gl.constexpr) -> Tiles:
    DTYPE: gl.constexpr = x.data.dtype.element_ty
    nope, rope = new_blocks(DTYPE, COUNT, TOKENS, SIZES.NOPE), new_blocks(DTYPE, COUNT, TOKENS, SIZES.ROPE)
    return Tiles(nope, rope, new_blocks(DTYPE, COUNT, TOKENS, V))


@gluon.jit
def new_vectors(DTYPE: gl.constexpr, STAGES: gl.constexpr, SIZE: gl.constexpr, COUNT: gl.constexpr) -> gl.tuple:
    vectors = ()
    for _ in gl.static_range(COUNT):
        vectors += (gl.allocate_shared_memory(DTYPE, (STAGES, SIZE), PLAIN),)
    return vectors


@gluon.jit
def new_ring(
    q: Strided,
    visible: Visible,
    SIZES: gl.constexpr,
    STEP: gl.constexpr,
    STAGES: gl.constexpr,
    OF_QUERIES: gl.constexpr,
) -> Ring:
    HAS_WORDS: gl.constexpr = visible.words is not None
    return Ring(
        new_tiles(q, STAGES, STEP, SIZES, SIZES.V),
        new_vectors(gl.int32, STAGES, 2 * HALF, STEP // WORD if HAS_WORDS else 0),
        new_vectors(gl.int32, STAGES, STEP, 2 if OF_QUERIES and not HAS_WORDS else 0),
        new_vectors(gl.float32, STAGES, STEP, 2 if OF_QUERIES else 0),
        new_barriers(STAGES, 128),
        new_barriers(STAGES, 2),
    )


@gluon.jit
def at(buffers: gl.tuple, stage: gl.tensor) -> gl.tuple:
    entries = ()
    for number in gl.static_range(len(buffers)):
        entries += (buffers[number].index(stage),)
    return entries


@gluon.jit
def copy_blocks(blocks: gl.tuple, x: Strided, tokens: Tokens, FIRST: gl.constexpr, WIDTH: gl.constexpr) -> None:
    for number in gl.static_range(len(blocks)):
        first = token_start(x, tokens.row, gl.to_tensor(tokens.first), tokens.head) + (FIRST + number * BLOCK)
        copy_in(blocks[number], first, x.token_stride, tokens.length - tokens.first, WIDTH - number * BLOCK)


@gluon.jit
def copy_keys(
    tiles: Tiles, stage: gl.tensor, kv: Strided, k_rope: Strided, tokens: Tokens, SIZES: gl.constexpr
) -> None:
    copy_blocks(at(tiles.nope, stage), kv, tokens, 0, SIZES.NOPE)
    copy_blocks(at(tiles.rope, stage), k_rope, tokens, 0, SIZES.ROPE)
    copy_blocks(at(tiles.value, stage), kv, tokens, SIZES.NOPE, SIZES.V)


@gluon.jit
def copy_queries(
    tiles: Tiles, stage: gl.tensor, q: Strided, d_out: Strided, tokens: Tokens, SIZES: gl.constexpr
) -> None:
    copy_blocks(at(tiles.nope, stage), q, tokens, 0, SIZES.NOPE)
    copy_blocks(at(tiles.rope, stage), q, tokens, SIZES.NOPE, SIZES.ROPE)
    copy_blocks(at(tiles.value, stage), d_out, tokens, 0, SIZES.V)


@gluon.jit
def copy_words(
    buffers: gl.tuple, words: gl.tensor, work: Work, own_size: gl.tensor, first: gl.tensor, size: gl.tensor
) -> None:
    for number in gl.static_range(len(buffers)):
        own = work.first + gl.arange(0, 2 * HALF, VECTOR)
        async_load(buffers[number], word_pointers(words, work.row, own, own_size, first + number * WORD, size))


@gluon.jit
def key_producer(ring: Ring, work: Work, kv: Strided, k_rope: Strided, visible: Visible, SIZES: gl.constexpr) -> None:
    STEP: gl.constexpr = ring.tiles.nope[0].shape[1]
    state = 0
    for first in range(work.start, work.end, STEP):
        stage = stage_of(ring.full, state)
        producer_acquire(ring.empty, state)
        copy_keys(ring.tiles, stage, kv, k_rope, Tokens(work.row, work.head, first, 0, work.other_length), SIZES)
        copy_words(at(ring.words, stage), visible.words, work, visible.queries, first, visible.keys)
        async_copy.mbarrier_arrive(ring.full.index(stage), increment_count=False)
        state = advance(ring.full, state)


@gluon.jit
def query_producer(
    ring: Ring,
    work: Work,
    q: Strided,
    d_out: Strided,
    visible: Visible,
    lse: gl.tensor,
    delta: gl.tensor,
    SIZES: gl.constexpr,
) -> None:
    STEP: gl.constexpr = ring.tiles.nope[0].shape[1]
    state = 0
    for first in range(work.start, work.end, STEP):
        stage = stage_of(ring.full, state)
        queries = Tokens(work.row, work.head, first, gl.arange(0, STEP, VECTOR), work.other_length)
        producer_acquire(ring.empty, state)
        copy_queries(ring.tiles, stage, q, d_out, queries, SIZES)
        copy_words(at(ring.words, stage), visible.transposed_words, work, visible.keys, first, visible.queries)
        if visible.words is None:
            places = work.row.to(gl.int64) * visible.queries + first + queries.offsets
            async_load(ring.ranges[0].index(stage), visible.starts + places)
            async_load(ring.ranges[1].index(stage), visible.ends + places)
        async_load(ring.statistics[0].index(stage), statistics_of(lse, queries, visible.queries, SIZES.H))
        async_load(ring.statistics[1].index(stage), statistics_of(delta, queries, visible.queries, SIZES.H))
        async_copy.mbarrier_arrive(ring.full.index(stage), increment_count=False)
        state = advance(ring.full, state)


@gluon.jit
def tokens_of(work: Work, CONSUMER: gl.constexpr, LAYOUT: gl.constexpr) -> Tokens:
    """A consumer's own, as the rows of a tile in that layout."""
    offsets = gl.arange(0, HALF, gl.SliceLayout(1, LAYOUT))
    return Tokens(work.row, work.head, work.first + CONSUMER * HALF, offsets, work.length)


@gluon.jit
def own_words(ring: Ring, stage: gl.tensor, CONSUMER: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tuple:
    words = ()
    for number in gl.static_range(len(ring.words)):
        words += (ring.words[number].index(stage).slice(CONSUMER * HALF, HALF).load(gl.SliceLayout(1, LAYOUT)),)
    return words


@gluon.jit
def mask_of(words: gl.tuple, STEP: gl.constexpr) -> gl.tensor:
    """Each bit is hidden from LLVM, which would pack the predicates into registers and unpack them again."""
    return unhoisted(unpack(words, gl.arange(0, STEP, gl.SliceLayout(0, accumulator_layout(STEP))))) != 0


@gluon.jit
def sees(words: gl.tuple, starts: gl.tensor, ends: gl.tensor, first_key: gl.tensor, STEP: gl.constexpr) -> gl.tensor:
    """[queries, keys], from the queries' words or, if there are none, their ranges."""
    if len(words) > 0:
        mask = mask_of(words, STEP)
    else:
        mask = keys_in_ranges(first_key, gl.arange(0, STEP, gl.SliceLayout(0, accumulator_layout(STEP))), starts, ends)
    return mask


@gluon.jit
def zeros(COLUMNS: gl.constexpr) -> gl.tensor:
    return gl.zeros((HALF, COLUMNS), gl.float32, accumulator_layout(COLUMNS))


@gluon.jit
def zeros_like(blocks: gl.tuple) -> gl.tuple:
    """Accumulators with those blocks' columns."""
    totals = ()
    for number in gl.static_range(len(blocks)):
        totals += (zeros(blocks[number].shape[2]),)
    return totals


@gluon.jit
def start_pair_dots(own: gl.tuple, others: gl.tuple) -> gl.tensor:
    """own @ othersᵀ, in a group of wgmmas for each block."""
    total = zeros(others[0].shape[0])
    for number in gl.static_range(len(own)):
        total = warpgroup_mma(own[number], transposed(others[number]), total, use_acc=number > 0, is_async=True)
    return total


@gluon.jit
def start_adding(totals: gl.tuple, weights: gl.tensor, others: gl.tuple) -> gl.tuple:
    """totals + weights @ others."""
    sums = ()
    for number in gl.static_range(len(totals)):
        left = relabel(weights, gl.DotOperandLayout(0, accumulator_layout(others[number].shape[1]), 2))
        sums += (warpgroup_mma(left, others[number], totals[number], is_async=True),)
    return sums


@gluon.jit
def finished(totals: gl.tuple) -> gl.tuple:
    """Wait for all wgmmas."""
    results = warpgroup_mma_wait(0, deps=totals)
    if len(totals) == 1:
        results = (results,)
    return results


@gluon.jit
def store_block(
    x: Strided, work: Work, CONSUMER: gl.constexpr, FIRST: gl.constexpr, END: gl.constexpr, block: gl.tensor
) -> None:
    RUNS: gl.constexpr = runs_layout(block.shape[1])
    columns = gl.arange(0, block.shape[1], gl.SliceLayout(0, RUNS))[None, :]
    pointers, mask = block_places(x, tokens_of(work, CONSUMER, RUNS), columns + FIRST, END)
    gl.store(pointers, gl.convert_layout(narrow(block, x.data.dtype.element_ty), RUNS), mask)


@gluon.jit
def store_blocks(
    x: Strided,
    work: Work,
    CONSUMER: gl.constexpr,
    FIRST: gl.constexpr,
    WIDTH: gl.constexpr,
    blocks: gl.tuple,
    SKIPPED: gl.constexpr,
    factor: gl.tensor,
) -> None:
    """As in `blocks.py`."""
    for first in gl.static_range(0, WIDTH, BLOCK):
        store_block(x, work, CONSUMER, FIRST + first, FIRST + WIDTH, blocks[SKIPPED + first // BLOCK] * factor)
