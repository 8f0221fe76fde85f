"""Sparse attention's forward for Hopper, 16 heads at a time: a persistent, warp-specialised kernel on mma.sync.

It is for up to 16 heads or a lone query, where the gather is the limit. A work tile is a query, a split of its keys and
16 heads, and a step takes 64 keys. Four warpgroups share a pipeline of three stages (`pipeline_sm90.py`):

- The producer gathers the keys.
- One consumer computes the logits QKᵀ, [16, 64]. It keeps Q in registers, which leaves room for the third stage.
- Two consumers each accumulate PV for half of the values' columns, [16, value_dim / 2].

Each of those last eight warps repeats the whole online softmax. That is cheaper than a maximum across warps, which
takes a dozen round trips through shared memory, each of them slow while the gather writes there.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mma_v2

from ...utils.sharing_sm90 import ROWS, reinterpret
from ...utils.tiles import LOG2_E
from ..common.cache import KeySelection
from ..common.heads import Heads, head_pointers
from ..common.keys import Keys
from ..common.softmax import NO_LOGIT, add_logits, add_sink, reciprocal, store_lse
from .pipeline_sm90 import (
    TILE,
    Half,
    Pipeline,
    advance,
    arrive,
    columns_at,
    lacks_keys,
    new_pipeline,
    stage_of,
    wait,
    without_missing_keys,
)
from .producer_sm90 import kv_producer
from .scheduler_sm90 import TileScheduler, WorkTile, get_work_tile, heads_of_work, store_results

HEADS = gl.constexpr(16)
STAGES = gl.constexpr(3)
ACCUMULATOR = gl.constexpr(gl.NVMMADistributedLayout([2, 0], [1, 4], [16, 8]))
OPERAND_A = gl.constexpr(gl.DotOperandLayout(0, ACCUMULATOR.value, 2))  # each warp holds a whole copy
OPERAND_B = gl.constexpr(gl.DotOperandLayout(1, ACCUMULATOR.value, 2))
SHARED_LOGITS = gl.constexpr(gl.SwizzledSharedLayout(8, 1, 8, [1, 0]))


@gluon.jit
def logits_tile(pipeline: Pipeline, stage: gl.tensor) -> gl.shared_memory_descriptor:
    """The stage's `rest` buffer, reused for fp32 logits [heads, keys]."""
    return reinterpret(pipeline.rest.index(stage), gl.float32, (TILE // 2, TILE), SHARED_LOGITS).slice(0, HEADS)


@gluon.jit
def load_queries(q: Heads, work: WorkTile) -> tl.tuple:
    """Q as MMA operands in registers, in blocks of 64 columns. All loads are in flight before the first is needed."""
    heads, tiles, operands = heads_of_work(work, HEADS, ROWS), (), ()
    pointers = head_pointers(q, work.query, heads)[:, None] + gl.arange(0, TILE, gl.SliceLayout(0, ROWS))[None, :]
    for first in gl.static_range(0, q.WIDTH, TILE):
        tiles += (gl.load(pointers + first, (heads < q.H)[:, None], 0.0),)
    for index in gl.static_range(len(tiles)):
        operands += (gl.convert_layout(tiles[index], OPERAND_A),)
    return operands


@gluon.jit
def qk_consumer(
    pipeline: Pipeline, scheduler: TileScheduler, selection: KeySelection, q: Heads, scale: gl.tensor
) -> None:
    state = 0
    for work_id in range(gl.program_id(0), scheduler.work_tiles, gl.num_programs(0)):
        work = get_work_tile(scheduler, selection, work_id)
        queries = load_queries(q, work)
        for _ in range(work.begin, work.stop):
            stage, total = stage_of(pipeline.scores_full, state), gl.zeros((HEADS, TILE), gl.float32, ACCUMULATOR)
            other = total  # two accumulators in turn, so that an MMA need not wait for the one before
            wait(pipeline.left.full, state)  # the producer's writes of the left half come before these reads
            for index in gl.static_range(len(queries)):
                if index * TILE == pipeline.left.keys.shape[2]:
                    wait(pipeline.right.full, state)  # likewise for the right half, `rest` and `rows`
                keys = columns_at(pipeline, stage, index * TILE).permute((1, 0)).load(OPERAND_B)
                total, other = other, mma_v2(queries[index], keys, total)
            logits = (total + other) * (scale * LOG2_E)
            if lacks_keys(pipeline.rows.index(stage)):
                logits = without_missing_keys(logits, pipeline.rows.index(stage))
            tl.debug_barrier()  # every warp's reads of `rest` come before the logits overwrite it
            logits_tile(pipeline, stage).store(logits)
            arrive(pipeline.scores_full, state)  # the logits' stores come before the PV warpgroups' loads
            state = advance(pipeline.scores_full, state)


@gluon.jit
def softmax_pv_consumer(
    pipeline: Pipeline,
    scheduler: TileScheduler,
    selection: KeySelection,
    half: Half,
    sink: gl.tensor,
    out: Heads,
    lse: gl.tensor,
    FIRST: gl.constexpr,
) -> None:
    BY_HEAD: gl.constexpr = gl.SliceLayout(1, ACCUMULATOR)
    state = 0
    for work_id in range(gl.program_id(0), scheduler.work_tiles, gl.num_programs(0)):
        work = get_work_tile(scheduler, selection, work_id)
        heads, total = heads_of_work(work, HEADS, OPERAND_A), gl.zeros((HEADS, out.WIDTH // 2), gl.float32, ACCUMULATOR)
        largest = gl.full((HEADS,), NO_LOGIT, gl.float32, gl.SliceLayout(1, OPERAND_A))
        largest, denominator = add_sink(sink, heads, (heads < out.H) & (work.split == 0), largest)
        for _ in range(work.begin, work.stop):
            stage = stage_of(pipeline.scores_full, state)
            wait(pipeline.scores_full, state)  # the writes of the logits, and so of the keys, come before these reads
            largest, denominator, weights, decay = add_logits(
                logits_tile(pipeline, stage).load(OPERAND_A), largest, denominator
            )
            total *= gl.convert_layout(decay, BY_HEAD, assert_trivial=True)[:, None]
            total = mma_v2(weights.to(half.keys.dtype), half.keys.index(stage).load(OPERAND_B), total)
            arrive(half.empty, state)  # the reads of the logits and of this half come before the producer's refill
            state = advance(pipeline.scores_full, state)
        total *= gl.convert_layout(reciprocal(denominator), BY_HEAD, assert_trivial=True)[:, None]
        store_results(out, work, FIRST, total.to(out.data.dtype.element_ty))
        if FIRST == 0:
            store_lse(lse, work.row, heads, out.H, largest, denominator)


@gluon.jit(do_not_specialize=["splits", "head_blocks", "work_tiles"])
def attend_narrow_sm90_kernel(
    q: Heads,
    keys: Keys,
    selection: KeySelection,
    sink: gl.tensor,
    scale: gl.tensor,
    out: Heads,
    lse: gl.tensor,
    splits: gl.tensor,
    topk_lengths: gl.tensor,
    head_blocks: gl.tensor,
    work_tiles: gl.tensor,
) -> None:
    pipeline, scheduler = (
        new_pipeline(keys, q.data.dtype.element_ty, STAGES, out.WIDTH),
        TileScheduler(topk_lengths, splits, head_blocks, work_tiles),
    )
    gl.warp_specialize(
        [
            (qk_consumer, (pipeline, scheduler, selection, q, scale)),
            (softmax_pv_consumer, (pipeline, scheduler, selection, pipeline.left, sink, out, lse, 0)),
            (softmax_pv_consumer, (pipeline, scheduler, selection, pipeline.right, sink, out, lse, out.WIDTH // 2)),
            (kv_producer, (pipeline, scheduler, selection, keys)),
        ],
        [4, 4, 4],
        # Registers a thread, for the last three warpgroups. The first gets what is left of 512.
        [128, 128, 48] if keys.scales.data is None else [96, 96, 112],
    )
