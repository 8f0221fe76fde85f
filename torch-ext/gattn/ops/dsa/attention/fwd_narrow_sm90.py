"""Sparse attention's forward for Hopper, on jobs of 16 heads. It is bound by the gather, and multiplies with mma.sync.

Four warps gather keys. Four make their logits, with the queries in registers, which leaves room for a third stage.
Each of the other eight takes the whole softmax for itself, so that no maximum crosses warps, and sums its own columns.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mma_v2

from ...utils.sharing_sm90 import ROWS, reinterpret
from ...utils.tiles import LOG2_E
from ..common.cache import Choice
from ..common.heads import Heads, head_pointers
from ..common.keys import Keys
from ..common.softmax import NO_LOGIT, add_logits, add_sink, reciprocal, store_lse
from .pipeline_sm90 import (
    TILE,
    Half,
    Ring,
    arrive,
    columns_at,
    lacks_keys,
    new_ring,
    next_turn,
    stage_of,
    wait,
    without_missing_keys,
)
from .producer_sm90 import gather_keys
from .scheduler_sm90 import Job, Jobs, heads_of_job, open_job, store_results

HEADS = gl.constexpr(16)
STAGES = gl.constexpr(3)
PRODUCT = gl.constexpr(gl.NVMMADistributedLayout([2, 0], [1, 4], [16, 8]))
LEFT = gl.constexpr(gl.DotOperandLayout(0, PRODUCT.value, 2))  # each warp holds a whole copy
RIGHT = gl.constexpr(gl.DotOperandLayout(1, PRODUCT.value, 2))
SHARED_LOGITS = gl.constexpr(gl.SwizzledSharedLayout(8, 1, 8, [1, 0]))


@gluon.jit
def logits_tile(ring: Ring, stage: gl.tensor) -> gl.shared_memory_descriptor:
    return reinterpret(ring.rest.index(stage), gl.float32, (TILE // 2, TILE), SHARED_LOGITS).slice(0, HEADS)


@gluon.jit
def load_queries(q: Heads, job: Job) -> tl.tuple:
    """In tiles of 64 columns. All loads are under way before the first is needed."""
    heads, tiles, operands = heads_of_job(job, HEADS, ROWS), (), ()
    pointers = head_pointers(q, job.query, heads)[:, None] + gl.arange(0, TILE, gl.SliceLayout(0, ROWS))[None, :]
    for first in gl.static_range(0, q.WIDTH, TILE):
        tiles += (gl.load(pointers + first, (heads < q.H)[:, None], 0.0),)
    for index in gl.static_range(len(tiles)):
        operands += (gl.convert_layout(tiles[index], LEFT),)
    return operands


@gluon.jit
def score_keys(ring: Ring, jobs: Jobs, choice: Choice, q: Heads, scale: gl.tensor) -> None:
    turn = 0
    for number in range(gl.program_id(0), jobs.total, gl.num_programs(0)):
        job = open_job(jobs, choice, number)
        queries = load_queries(q, job)
        for _ in range(job.begin, job.stop):
            stage, total = stage_of(ring.scored, turn), gl.zeros((HEADS, TILE), gl.float32, PRODUCT)
            other = total  # two chains of sums, so that a product need not wait for the last
            wait(ring.left.filled, turn)
            for index in gl.static_range(len(queries)):
                if index * TILE == ring.left.keys.shape[2]:
                    wait(ring.right.filled, turn)
                keys = columns_at(ring, stage, index * TILE).permute((1, 0)).load(RIGHT)
                total, other = other, mma_v2(queries[index], keys, total)
            logits = (total + other) * (scale * LOG2_E)
            if lacks_keys(ring.rows.index(stage)):
                logits = without_missing_keys(logits, ring.rows.index(stage))
            tl.debug_barrier()  # every warp has read the rest
            logits_tile(ring, stage).store(logits)
            arrive(ring.scored, turn)
            turn = next_turn(ring, turn)


@gluon.jit
def weigh_values(
    ring: Ring, jobs: Jobs, choice: Choice, half: Half, sink: gl.tensor, out: Heads, lse: gl.tensor, FIRST: gl.constexpr
) -> None:
    BY_HEAD: gl.constexpr = gl.SliceLayout(1, PRODUCT)
    turn = 0
    for number in range(gl.program_id(0), jobs.total, gl.num_programs(0)):
        job = open_job(jobs, choice, number)
        heads, total = heads_of_job(job, HEADS, LEFT), gl.zeros((HEADS, out.WIDTH // 2), gl.float32, PRODUCT)
        largest = gl.full((HEADS,), NO_LOGIT, gl.float32, gl.SliceLayout(1, LEFT))
        largest, denominator = add_sink(sink, heads, (heads < out.H) & (job.split == 0), largest)
        for _ in range(job.begin, job.stop):
            stage = stage_of(ring.scored, turn)
            wait(ring.scored, turn)
            largest, denominator, weights, decay = add_logits(logits_tile(ring, stage).load(LEFT), largest, denominator)
            total *= gl.convert_layout(decay, BY_HEAD, assert_trivial=True)[:, None]
            total = mma_v2(weights.to(half.keys.dtype), half.keys.index(stage).load(RIGHT), total)
            arrive(half.emptied, turn)
            turn = next_turn(ring, turn)
        total *= gl.convert_layout(reciprocal(denominator), BY_HEAD, assert_trivial=True)[:, None]
        store_results(out, job, FIRST, total.to(out.data.dtype.element_ty))
        if FIRST == 0:
            store_lse(lse, job.row, heads, out.H, largest, denominator)


@gluon.jit(do_not_specialize=["splits", "head_blocks", "total"])
def attend_narrow_sm90_kernel(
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
    gl.warp_specialize(
        [
            (score_keys, (ring, jobs, choice, q, scale)),
            (weigh_values, (ring, jobs, choice, ring.left, sink, out, lse, 0)),
            (weigh_values, (ring, jobs, choice, ring.right, sink, out, lse, out.WIDTH // 2)),
            (gather_keys, (ring, jobs, choice, keys)),
        ],
        [4, 4, 4],
        [128, 128, 48] if keys.scales.data is None else [96, 96, 112],  # registers: the first role gets the rest of 512
    )
