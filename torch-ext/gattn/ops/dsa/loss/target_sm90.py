"""The loss's target (`target.py`) for Hopper, at 65 to 128 heads and with the attention's lse.

The gather from the L2 cache bounds it, so it gathers each key once for all heads. Two consumers keep Q for 64 heads
each in registers. That leaves shared memory to three stages of the attention's pipeline, which its producer fills.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, warpgroup_mma, warpgroup_mma_wait

from ...utils.sharing_sm90 import VECTOR
from ...utils.tiles import LOG2_E
from ..attention.pipeline_sm90 import TILE, Pipeline, advance, arrive, new_pipeline, stage_of, wait
from ..attention.producer_sm90 import kv_producer
from ..attention.scheduler_sm90 import TileScheduler, get_work_tile
from ..common.cache import KeySelection
from ..common.heads import Heads, head_pointers
from ..common.keys import Keys

HEADS = gl.constexpr(64)  # of a consumer
STAGES = gl.constexpr(3)
LOGITS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16]))
QUERIES = gl.constexpr(gl.DotOperandLayout(0, LOGITS, 2))
BY_KEY = gl.constexpr(gl.BlockedLayout([4, 1], [1, 32], [1, 4], [1, 0]))  # the four warps' sums of a key, in one thread


@gluon.jit
def load_queries(
    q: Heads, query: gl.tensor, FIRST_HEAD: gl.constexpr, FIRST: gl.constexpr, COLUMNS: gl.constexpr
) -> gl.tensor:
    """Heads past the last repeat it."""
    heads = gl.minimum(FIRST_HEAD + gl.arange(0, HEADS, gl.SliceLayout(1, QUERIES)), q.H - 1)
    return gl.load(
        head_pointers(q, query, heads)[:, None] + FIRST + gl.arange(0, COLUMNS, gl.SliceLayout(0, QUERIES))[None, :]
    )


@gluon.jit
def sum_over_heads(x: gl.tensor) -> gl.tensor:
    by_warp = gl.sum(x.reshape(4, HEADS // 4, TILE), 1)
    return gl.convert_layout(gl.sum(gl.convert_layout(by_warp, BY_KEY), 0), VECTOR, assert_trivial=True)


@gluon.jit
def consumer(
    pipeline: Pipeline,
    scheduler: TileScheduler,
    selection: KeySelection,
    q: Heads,
    lse: gl.tensor,
    scale: gl.tensor,
    mass: gl.tensor,
    FIRST_HEAD: gl.constexpr,
) -> None:
    HALF: gl.constexpr = pipeline.left.keys.shape[2]
    state, heads = 0, FIRST_HEAD + gl.arange(0, HEADS, gl.SliceLayout(1, LOGITS))
    for work_id in range(gl.program_id(0), scheduler.work_tiles, gl.num_programs(0)):
        work = get_work_tile(scheduler, selection, work_id)
        left = load_queries(q, work.query, FIRST_HEAD, 0, HALF)
        right = load_queries(q, work.query, FIRST_HEAD, HALF, HALF)
        if q.WIDTH > 2 * HALF:
            rest = load_queries(q, work.query, FIRST_HEAD, 2 * HALF, TILE)
        shift = gl.load(lse + work.query.to(gl.int64) * q.H + heads, heads < q.H, float("inf")).to(gl.float32) * LOG2_E
        for step in range(work.begin, work.stop):
            stage, scores = stage_of(pipeline.scores_full, state), gl.zeros((HEADS, TILE), gl.float32, LOGITS)
            wait(pipeline.left.full, state)  # the producer's writes of the left half come before this wgmma's reads
            keys = pipeline.left.keys.index(stage).permute((1, 0))
            scores = warpgroup_mma(left, keys, scores, use_acc=False, is_async=True)
            wait(pipeline.right.full, state)  # likewise for the right half, `rest` and `rows`
            scores = warpgroup_mma(right, pipeline.right.keys.index(stage).permute((1, 0)), scores, is_async=True)
            if q.WIDTH > 2 * HALF:
                scores = warpgroup_mma(rest, pipeline.rest.index(stage).permute((1, 0)), scores, is_async=True)
            found = pipeline.rows.index(stage).load(VECTOR) >= 0
            scores = warpgroup_mma_wait(0, deps=[scores])
            total = sum_over_heads(gl.exp2(scores * (scale * LOG2_E) - shift[:, None]))
            arrive(pipeline.left.empty, state)  # its thread barrier also serves the next arrival
            mbarrier.arrive(pipeline.right.empty.index(stage))
            # Two terms are added to zero, so their order changes no bit.
            pointers = (
                mass + work.query.to(gl.int64) * selection.indices.size + step * TILE + gl.arange(0, TILE, VECTOR)
            )
            gl.atomic_add(pointers, total, found, sem="relaxed")
            state = advance(pipeline.scores_full, state)


@gluon.jit(do_not_specialize=["queries"])
def target_sm90_kernel(
    q: Heads,
    keys: Keys,
    selection: KeySelection,
    lse: gl.tensor,
    scale: gl.tensor,
    mass: gl.tensor,
    topk_lengths: gl.tensor,
    queries: gl.tensor,
) -> None:
    pipeline = new_pipeline(keys, q.data.dtype.element_ty, STAGES, keys.main.WIDTH, READERS=2)
    scheduler = TileScheduler(topk_lengths, 1, 1, queries)
    gl.warp_specialize(
        [
            (consumer, (pipeline, scheduler, selection, q, lse, scale, mass, 0)),
            (consumer, (pipeline, scheduler, selection, q, lse, scale, mass, HEADS)),
            (kv_producer, (pipeline, scheduler, selection, keys)),
        ],
        [4, 4],
        [224, 56],
    )
    # No consumer waits on these. Without a last use, Triton would lend their memory out while they are still mbarriers.
    for stage in gl.static_range(STAGES):
        mbarrier.invalidate(pipeline.scores_full.index(stage))
