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
from ..common.cache import Choice
from ..common.heads import Heads, head_pointers
from ..common.keys import Keys
from ..common.softmax import NO_LOGIT, add_sink, reciprocal, store_lse
from .pipeline_sm90 import (
    IN_EACH_WARP,
    TILE,
    Half,
    Ring,
    arrive,
    lacks_keys,
    new_ring,
    next_turn,
    stage_of,
    wait,
    without_missing_keys,
)
from .producer_sm90 import copy_rows, gather_keys
from .scheduler_sm90 import Job, Jobs, heads_of_job, open_job, store_results

HEADS = gl.constexpr(64)
STAGES = gl.constexpr(2)  # with the queries, they fill the shared memory
LOGITS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16]))
SUMS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 16]))  # ptxas refuses 256 to sixteen warps
# A head's reference logit moves only when one exceeds it by this much, in base 2. So most steps rescale no sums.
SLACK = gl.constexpr(6.0)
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
def copy_queries(q: Heads, job: Job, HALF: gl.constexpr) -> tl.tuple:
    """To shared memory, cut as the ring cuts keys."""
    heads, parts = heads_of_job(job, HEADS, ROWS), ()
    for first in gl.static_range(0, q.WIDTH, HALF):
        part = gl.allocate_shared_memory(q.data.dtype.element_ty, (HEADS, min(HALF, q.WIDTH - first)), SHARED)
        copy_rows(part, head_pointers(q, job.query, heads) + first, heads < q.H)
        parts += (part,)
    async_copy.commit_group()
    async_copy.wait_group(0)
    fence_async_shared()
    tl.debug_barrier()
    return parts


@gluon.jit
def inner_products(queries: tl.tuple, ring: Ring, handover: Handover, turn: gl.tensor, follows: gl.tensor) -> gl.tensor:
    stage, total = stage_of(ring.scored, turn), gl.zeros((HEADS, TILE), gl.float32, LOGITS)
    wait(ring.left.filled, turn)
    total = warpgroup_mma(queries[0], ring.left.keys.index(stage).permute((1, 0)), total, use_acc=False, is_async=True)
    wait(ring.right.filled, turn)
    total = warpgroup_mma(queries[1], ring.right.keys.index(stage).permute((1, 0)), total, is_async=True)
    if len(queries) == 3:
        total = warpgroup_mma(queries[2], ring.rest.index(stage).permute((1, 0)), total, is_async=True)
    if follows:  # another step of the job, whose right half is now due
        mbarrier.arrive(handover.right_due.index(1 - stage))
    incomplete = lacks_keys(ring.rows.index(stage))  # while the products run
    total = warpgroup_mma_wait(0, deps=[total])
    if incomplete:
        total = without_missing_keys(total, ring.rows.index(stage))
    return total


@gluon.jit
def weigh_keys(
    ring: Ring,
    handover: Handover,
    jobs: Jobs,
    choice: Choice,
    q: Heads,
    sink: gl.tensor,
    scale: gl.tensor,
    lse: gl.tensor,
) -> None:
    """The scale is positive."""
    turn, scale = 0, scale * LOG2_E
    for number in range(gl.program_id(0), jobs.total, gl.num_programs(0)):
        job = open_job(jobs, choice, number)
        queries, heads = copy_queries(q, job, ring.left.keys.shape[2]), heads_of_job(job, HEADS, LOGITS)
        reference = gl.full((HEADS,), NO_LOGIT, gl.float32, gl.SliceLayout(1, LOGITS))
        reference, denominator = add_sink(sink, heads, (heads < q.H) & (job.split == 0), reference)
        for step in range(job.begin, job.stop):
            stage = stage_of(ring.scored, turn)
            products = inner_products(queries, ring, handover, turn, step > job.begin)
            largest, previous = gl.max(products, 1) * scale, reference
            reference = gl.where(largest > reference + SLACK, largest, reference)
            weights, decay = gl.exp2(products * scale - reference[:, None]), gl.exp2(previous - reference)
            denominator = denominator * decay + gl.sum(weights, 1)
            tl.debug_barrier()  # every warp has read the rest
            ring.rest.index(stage).store(weights.to(ring.rest.dtype))
            handover.decays.index(stage).store(decay)
            if step == job.stop - 1:
                handover.inverses.index(stage).store(reciprocal(denominator))
            fence_async_shared()
            arrive(ring.scored, turn)
            if step == job.stop - 1:
                mbarrier.arrive(handover.right_due.index(stage))
            turn = next_turn(ring, turn)
        store_lse(lse, job.row, heads, q.H, reference, denominator)


@gluon.jit
def sum_values(
    ring: Ring, handover: Handover, jobs: Jobs, choice: Choice, half: Half, out: Heads, FIRST: gl.constexpr
) -> None:
    HALF: gl.constexpr = out.WIDTH // 2
    BY_HEAD: gl.constexpr = gl.SliceLayout(1, SUMS)
    turn = 0
    for number in range(gl.program_id(0), jobs.total, gl.num_programs(0)):
        job = open_job(jobs, choice, number)
        total, inverse = gl.zeros((HEADS, HALF), gl.float32, SUMS), gl.zeros((HEADS,), gl.float32, BY_HEAD)
        for step in range(job.begin, job.stop):
            stage = stage_of(ring.scored, turn)
            wait(ring.scored, turn)
            decays = handover.decays.index(stage)
            if gl.min(decays.load(IN_EACH_WARP).to(gl.int32, bitcast=True)) != BITS_OF_ONE:
                total *= decays.load(BY_HEAD)[:, None]
            if FIRST > 0:
                wait(handover.right_due, turn)
                wait(ring.left.emptied, turn)  # the left keys are the first to be replaced
            total = warpgroup_mma(ring.rest.index(stage), half.keys.index(stage), total)
            if step == job.stop - 1:
                inverse = handover.inverses.index(stage).load(BY_HEAD)
            arrive(half.emptied, turn)
            turn = next_turn(ring, turn)
        results = (total * inverse[:, None]).to(out.data.dtype.element_ty)
        store_results(out, job, FIRST, gl.convert_layout(results, results_layout(HALF)))


@gluon.jit(do_not_specialize=["splits", "head_blocks", "total"])
def attend_wide_sm90_kernel(
    q: Heads,
    keys: Keys,
    choice: Choice,
    sink: gl.tensor,
    scale: gl.tensor,
    out: Heads,
    lse: gl.tensor,
    splits: gl.tensor,
    slots: gl.tensor,
    head_blocks: gl.tensor,
    total: gl.tensor,
) -> None:
    ring, jobs = new_ring(keys, q.data.dtype.element_ty, STAGES, out.WIDTH), Jobs(slots, splits, head_blocks, total)
    handover = Handover(
        gl.allocate_shared_memory(gl.float32, (STAGES, HEADS), PLAIN),
        gl.allocate_shared_memory(gl.float32, (STAGES, HEADS), PLAIN),
        new_barriers(STAGES, 1),
    )
    gl.warp_specialize(
        [
            (weigh_keys, (ring, handover, jobs, choice, q, sink, scale, lse)),
            (sum_values, (ring, handover, jobs, choice, ring.left, out, 0)),
            (sum_values, (ring, handover, jobs, choice, ring.right, out, out.WIDTH // 2)),
            (gather_keys, (ring, jobs, choice, keys)),
        ],
        [4, 4, 4],
        [160, 160, 56 if keys.scales.data is None else 112],  # registers: the first role gets the rest of 512
    )
