"""Sparse attention's forward for Hopper, 64 heads at a time: a persistent, warp-specialised kernel on wgmma.

It is bound by the tensor cores. A work tile is a query, a split of its keys and 64 heads, and a step takes 64 keys. Q
is in shared memory. Four warpgroups share a pipeline of two stages (`pipeline_sm90.py`):

- The producer gathers the keys.
- One consumer computes QKᵀ, [64, 64], and the online softmax, and writes the probabilities P to shared memory.
- Two consumers each accumulate PV for half of the values' columns, [64, value_dim / 2].

The two halves alternate on the tensor cores. The left half's PV runs beside the next step's QKᵀ, and the right half's
during that step's softmax, when the tensor cores would otherwise idle. This saves about 5%, but only if the right half
starts just after the last wgmma of that QKᵀ is issued, and not a few wgmmas earlier.
"""

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from ...utils.sharing_sm90 import PLAIN, ROWS, SHARED, new_barriers, wait_for_own_copies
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
# PV's accumulator. With sixteen warps in the kernel, ptxas refuses a wgmma of N = 256.
SUMS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 16]))
# Lazy rescaling, as in FlashAttention-4. A head's `reference` stands in for its running maximum, and moves only when a
# logit exceeds it by this much in base 2, a factor of 64. So most steps don't rescale the accumulators, which saves
# about 5%.
RESCALE_THRESHOLD = gl.constexpr(6.0)
BITS_OF_ONE = gl.constexpr(0x3F800000)


class Handover(NamedTuple):
    """What the softmax warpgroup passes to the PV warpgroups besides P. Each field has an entry for each stage."""

    decays: Buffer  # [heads], the factors that rescale the accumulator
    inverses: Buffer  # [heads], 1 / the softmax's denominator, written at a work tile's last step
    right_due: Buffer  # the mbarrier that starts the right half's PV. It only schedules, and guards no data


@gluon.constexpr_function
def results_layout(columns: int) -> gl.DistributedLinearLayout:
    """The accumulator's layout after one shuffle, with which each store covers whole sectors of global memory."""
    registers = [[0, 1], [0, 2], [8, 0], *([0, 1 << bit] for bit in range(4, columns.bit_length() - 1))]
    lanes = [[0, 8], [0, 4], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(registers, lanes, [[16, 0], [32, 0]], [], [HEADS.value, columns])


@gluon.jit
def copy_queries(q: Heads, work: WorkTile, HALF: gl.constexpr) -> tl.tuple:
    """Copy Q to shared memory, divided by columns as a stage's keys are: left half, right half and rest.

    It is not prefetched. With 2,048 keys a query, hiding this copy is worth at most 1%.
    """
    heads, tiles = heads_of_work(work, HEADS, ROWS), ()
    for first in gl.static_range(0, q.WIDTH, HALF):
        tile = gl.allocate_shared_memory(q.data.dtype.element_ty, (HEADS, min(HALF, q.WIDTH - first)), SHARED)
        copy_rows(tile, head_pointers(q, work.query, heads) + first, heads < q.H)
        tiles += (tile,)
    wait_for_own_copies()
    return tiles


@gluon.jit
def qk_matmul(
    queries: tl.tuple, pipeline: Pipeline, handover: Handover, state: gl.tensor, follows: gl.tensor
) -> gl.tensor:
    """Unscaled QKᵀ [heads, keys], with −inf for missing keys. `follows` is false at a work tile's first step."""
    stage, total = stage_of(pipeline.scores_full, state), gl.zeros((HEADS, TILE), gl.float32, LOGITS)
    wait(pipeline.left.full, state)  # the producer's writes of the left half come before this wgmma's reads
    total = warpgroup_mma(
        queries[0], pipeline.left.keys.index(stage).permute((1, 0)), total, use_acc=False, is_async=True
    )
    wait(pipeline.right.full, state)  # likewise for the right half, `rest` and `rows`
    total = warpgroup_mma(queries[1], pipeline.right.keys.index(stage).permute((1, 0)), total, is_async=True)
    if len(queries) == 3:
        total = warpgroup_mma(queries[2], pipeline.rest.index(stage).permute((1, 0)), total, is_async=True)
    if follows:  # all of QKᵀ is issued, so the previous step's right half may start its PV
        mbarrier.arrive(handover.right_due.index(1 - stage))
    incomplete = lacks_keys(pipeline.rows.index(stage))  # while the wgmmas run
    # The wgmmas' writes of `total` come before its use, and their reads of `rest` before P overwrites it.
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
    """QKᵀ and the online softmax. It takes the maximum before it scales, which needs a positive scale."""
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
            # Every warp's wgmmas have read `rest` before P overwrites it, and Q before the next work tile does.
            tl.debug_barrier()
            pipeline.rest.index(stage).store(weights.to(pipeline.rest.dtype))
            handover.decays.index(stage).store(decay)
            if step == work.stop - 1:
                handover.inverses.index(stage).store(reciprocal(denominator))
            fence_async_shared()  # makes this thread's stores of P visible to wgmma's async proxy
            # The stores of P, `decays` and `inverses` come before the PV warpgroups' reads.
            arrive(pipeline.scores_full, state)
            if step == work.stop - 1:
                mbarrier.arrive(handover.right_due.index(stage))  # no further QKᵀ in this work tile will start it
            state = advance(pipeline.scores_full, state)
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
    """Accumulate PV for the half of the output's columns that begins at FIRST, and store it."""
    HALF: gl.constexpr = out.WIDTH // 2
    BY_HEAD: gl.constexpr = gl.SliceLayout(1, SUMS)
    state = 0
    for work_id in range(gl.program_id(0), scheduler.work_tiles, gl.num_programs(0)):
        work = get_work_tile(scheduler, selection, work_id)
        total, inverse = gl.zeros((HEADS, HALF), gl.float32, SUMS), gl.zeros((HEADS,), gl.float32, BY_HEAD)
        for step in range(work.begin, work.stop):
            stage = stage_of(pipeline.scores_full, state)
            wait(pipeline.scores_full, state)  # the writes of P, the handover and the keys come before these reads
            decays = handover.decays.index(stage)
            # Rescale only if some head's factor is not 1. No factor is negative or above 1, so the minimum tells.
            if gl.min(decays.load(IN_EACH_WARP).to(gl.int32, bitcast=True)) != BITS_OF_ONE:
                total *= decays.load(BY_HEAD)[:, None]
            if FIRST > 0:  # both waits only schedule the tensor cores, and guard no data
                wait(handover.right_due, state)  # the next step's QKᵀ is issued, or there is none
                wait(pipeline.left.empty, state)  # the left PV is done: the producer refills that half first
            total = warpgroup_mma(pipeline.rest.index(stage), half.keys.index(stage), total)
            if step == work.stop - 1:
                inverse = handover.inverses.index(stage).load(BY_HEAD)
            # The wgmma above is synchronous. Its reads of P and of this half come before the producer's refill.
            arrive(half.empty, state)
            state = advance(pipeline.scores_full, state)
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
        # Registers a thread, for the last three warpgroups. The first gets what is left of 512.
        [160, 160, 56 if keys.scales.data is None else 112],
    )
