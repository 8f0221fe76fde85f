"""Sparse attention's forward for Hopper, on jobs of 64 heads. It is bound by the products, which are wgmmas.

Four warps gather keys, and four turn them into softmax weights. Each of the other two fours sums half of the values'
columns. They take turns on the tensor cores: the left half's product runs beside that of the next logits, and the
right half's during their softmax, when the cores would otherwise idle.
"""

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from ...utils.sharing_sm90 import PLAIN, ROWS, SHARED, new_barriers
from ...utils.tiles import LOG2_E, Buffer
from ..common.cache import KeySelection
from ..common.heads import Heads, head_pointers
from ..common.keys import Keys
from ..common.softmax import NO_LOGIT, add_sink, reciprocal, store_lse
from .pipeline_sm90 import (
    IN_EACH_WARP,
    TILE,
    Half,
    Pipeline,
    advance,
    arrive,
    lacks_keys,
    new_pipeline,
    stage_of,
    wait,
    without_missing_keys,
)
from .producer_sm90 import copy_rows, kv_producer
from .scheduler_sm90 import TileScheduler, WorkTile, get_work_tile, heads_of_work, store_results

HEADS = gl.constexpr(64)
STAGES = gl.constexpr(2)  # with the queries, they fill the shared memory
LOGITS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16]))
SUMS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 16]))  # ptxas refuses 256 to sixteen warps
# A head's reference logit moves only when one exceeds it by this much, in base 2. So most steps rescale no sums.
RESCALE_THRESHOLD = gl.constexpr(6.0)
BITS_OF_ONE = gl.constexpr(0x3F800000)


class Handover(NamedTuple):
    """What passes from the softmax to the sums beside the weights, with an entry for each stage."""

    decays: Buffer  # [heads], of the earlier keys' sum
    inverses: Buffer  # [heads], 1 / the denominator, at a job's last step
    right_due: Buffer  # the barrier that starts the right half's product. It sets the pace, and guards no data.


@gluon.constexpr_function
def results_layout(columns: int) -> gl.DistributedLinearLayout:
    """The sums after one shuffle, which gives each store whole sectors of global memory."""
    registers = [[0, 1], [0, 2], [8, 0], *([0, 1 << bit] for bit in range(4, columns.bit_length() - 1))]
    lanes = [[0, 8], [0, 4], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(registers, lanes, [[16, 0], [32, 0]], [], [HEADS.value, columns])


@gluon.jit
def copy_queries(q: Heads, work: WorkTile, HALF: gl.constexpr) -> tl.tuple:
    """To shared memory, cut as the ring cuts keys."""
    heads, tiles = heads_of_work(work, HEADS, ROWS), ()
    for first in gl.static_range(0, q.WIDTH, HALF):
        tile = gl.allocate_shared_memory(q.data.dtype.element_ty, (HEADS, min(HALF, q.WIDTH - first)), SHARED)
        copy_rows(tile, head_pointers(q, work.query, heads) + first, heads < q.H)
        tiles += (tile,)
    async_copy.commit_group()
    async_copy.wait_group(0)
    fence_async_shared()
    tl.debug_barrier()
    return tiles


@gluon.jit
def qk_matmul(
    queries: tl.tuple, pipeline: Pipeline, handover: Handover, state: gl.tensor, follows: gl.tensor
) -> gl.tensor:
    stage, total = stage_of(pipeline.scores_full, state), gl.zeros((HEADS, TILE), gl.float32, LOGITS)
    wait(pipeline.left.full, state)
    total = warpgroup_mma(
        queries[0], pipeline.left.keys.index(stage).permute((1, 0)), total, use_acc=False, is_async=True
    )
    wait(pipeline.right.full, state)
    total = warpgroup_mma(queries[1], pipeline.right.keys.index(stage).permute((1, 0)), total, is_async=True)
    if len(queries) == 3:
        total = warpgroup_mma(queries[2], pipeline.rest.index(stage).permute((1, 0)), total, is_async=True)
    if follows:  # another step of the job, whose right half is now due
        mbarrier.arrive(handover.right_due.index(1 - stage))
    incomplete = lacks_keys(pipeline.rows.index(stage))  # while the products run
    total = warpgroup_mma_wait(0, deps=[total])
    if incomplete:
        total = without_missing_keys(total, pipeline.rows.index(stage))
    return total


@gluon.jit
def softmax_consumer(
    pipeline: Pipeline,
    handover: Handover,
    scheduler: TileScheduler,
    selection: KeySelection,
    q: Heads,
    sink: gl.tensor,
    scale: gl.tensor,
    lse: gl.tensor,
) -> None:
    """The scale is positive."""
    state, scale = 0, scale * LOG2_E
    for work_id in range(gl.program_id(0), scheduler.work_tiles, gl.num_programs(0)):
        work = get_work_tile(scheduler, selection, work_id)
        queries, heads = copy_queries(q, work, pipeline.left.keys.shape[2]), heads_of_work(work, HEADS, LOGITS)
        reference = gl.full((HEADS,), NO_LOGIT, gl.float32, gl.SliceLayout(1, LOGITS))
        reference, denominator = add_sink(sink, heads, (heads < q.H) & (work.split == 0), reference)
        for step in range(work.begin, work.stop):
            stage = stage_of(pipeline.scores_full, state)
            scores = qk_matmul(queries, pipeline, handover, state, step > work.begin)
            largest, previous = gl.max(scores, 1) * scale, reference
            reference = gl.where(largest > reference + RESCALE_THRESHOLD, largest, reference)
            weights, decay = gl.exp2(scores * scale - reference[:, None]), gl.exp2(previous - reference)
            denominator = denominator * decay + gl.sum(weights, 1)
            tl.debug_barrier()  # every warp has read the rest
            pipeline.rest.index(stage).store(weights.to(pipeline.rest.dtype))
            handover.decays.index(stage).store(decay)
            if step == work.stop - 1:
                handover.inverses.index(stage).store(reciprocal(denominator))
            fence_async_shared()
            arrive(pipeline.scores_full, state)
            if step == work.stop - 1:
                mbarrier.arrive(handover.right_due.index(stage))
            state = advance(pipeline, state)
        store_lse(lse, work.row, heads, q.H, reference, denominator)


@gluon.jit
def pv_consumer(
    pipeline: Pipeline,
    handover: Handover,
    scheduler: TileScheduler,
    selection: KeySelection,
    half: Half,
    out: Heads,
    FIRST: gl.constexpr,
) -> None:
    HALF: gl.constexpr = out.WIDTH // 2
    BY_HEAD: gl.constexpr = gl.SliceLayout(1, SUMS)
    state = 0
    for work_id in range(gl.program_id(0), scheduler.work_tiles, gl.num_programs(0)):
        work = get_work_tile(scheduler, selection, work_id)
        total, inverse = gl.zeros((HEADS, HALF), gl.float32, SUMS), gl.zeros((HEADS,), gl.float32, BY_HEAD)
        for step in range(work.begin, work.stop):
            stage = stage_of(pipeline.scores_full, state)
            wait(pipeline.scores_full, state)
            decays = handover.decays.index(stage)
            if gl.min(decays.load(IN_EACH_WARP).to(gl.int32, bitcast=True)) != BITS_OF_ONE:
                total *= decays.load(BY_HEAD)[:, None]
            if FIRST > 0:
                wait(handover.right_due, state)
                wait(pipeline.left.empty, state)  # the left keys are the first to be replaced
            total = warpgroup_mma(pipeline.rest.index(stage), half.keys.index(stage), total)
            if step == work.stop - 1:
                inverse = handover.inverses.index(stage).load(BY_HEAD)
            arrive(half.empty, state)
            state = advance(pipeline, state)
        results = (total * inverse[:, None]).to(out.data.dtype.element_ty)
        store_results(out, work, FIRST, gl.convert_layout(results, results_layout(HALF)))


@gluon.jit(do_not_specialize=["splits", "head_blocks", "work_tiles"])
def attend_wide_sm90_kernel(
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
    handover = Handover(
        gl.allocate_shared_memory(gl.float32, (STAGES, HEADS), PLAIN),
        gl.allocate_shared_memory(gl.float32, (STAGES, HEADS), PLAIN),
        new_barriers(STAGES, 1),
    )
    gl.warp_specialize(
        [
            (softmax_consumer, (pipeline, handover, scheduler, selection, q, sink, scale, lse)),
            (pv_consumer, (pipeline, handover, scheduler, selection, pipeline.left, out, 0)),
            (pv_consumer, (pipeline, handover, scheduler, selection, pipeline.right, out, out.WIDTH // 2)),
            (kv_producer, (pipeline, scheduler, selection, keys)),
        ],
        [4, 4, 4],
        [160, 160, 56 if keys.scales.data is None else 112],  # registers: the first role gets the rest of 512
    )
