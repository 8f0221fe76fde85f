"""Sparse attention's forward for Hopper, in Gluon. A program's sixteen warps have four roles.

Four gather keys (`gather_sm90.py`), and four turn them into softmax weights. Each of the other two fours sums half of
the values' columns, while the next keys are being weighed.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from ..utils.tiles import LOG2_E
from .cache import Choice
from .gather_sm90 import gather_keys
from .heads import Heads, head_pointers
from .keys import Keys
from .products_sm90 import add_values, inner_products, load_queries, logits_layout, results_layout, sums_layout
from .ring_sm90 import TILE, WIDE, Half, Job, Jobs, Ring, arrive, new_ring, next_turn, open_job, stage_of, wait
from .softmax import NO_LOGIT, add_sink, reciprocal

# A head's reference logit moves only when one exceeds it by this much, in base 2. So most steps rescale no sums.
SLACK = gl.constexpr(6.0)
# Each warp holds a whole copy, so it reduces with no barrier.
IN_EACH_WARP = gl.constexpr(gl.SliceLayout(0, gl.BlockedLayout([1, 1], [1, 32], [4, 1], [1, 0])))
BITS_OF_ONE = gl.constexpr(0x3F800000)


@gluon.jit
def weights_tile(ring: Ring, stage: gl.tensor) -> gl.shared_memory_descriptor:
    """[heads, keys]."""
    return ring.rest.index(stage).slice(0, ring.decays.shape[1])


@gluon.jit
def without_missing_keys(products: gl.tensor, rows: gl.shared_memory_descriptor) -> gl.tensor:
    if gl.min(rows.load(IN_EACH_WARP)) < 0:
        found = rows.load(gl.SliceLayout(0, products.type.layout)) >= 0
        products = gl.where(found[None, :], products, -float("inf"))
    return products


@gluon.jit
def weigh_keys(
    ring: Ring, jobs: Jobs, choice: Choice, q: Heads, sink: gl.tensor, scale: gl.tensor, lse: gl.tensor
) -> None:
    """The scale is positive."""
    HEADS: gl.constexpr = ring.decays.shape[1]
    BY_HEAD: gl.constexpr = gl.SliceLayout(1, logits_layout(HEADS))
    turn, scale = 0, scale * LOG2_E
    for number in range(gl.program_id(0), jobs.total, gl.num_programs(0)):
        job = open_job(jobs, choice, number)
        queries = load_queries(q, job, HEADS, ring.left.keys.shape[2])
        heads = job.head_block * HEADS + gl.arange(0, HEADS, BY_HEAD)
        reference = gl.full((HEADS,), NO_LOGIT, gl.float32, BY_HEAD)
        reference, sink_term = add_sink(sink, heads, (heads < q.H) & (job.split == 0), reference)
        # The denominator's. In a narrow job a sum over keys crosses warps, so it is left to the last step.
        terms = gl.zeros((HEADS, 1 if HEADS == WIDE else TILE), gl.float32, logits_layout(HEADS))
        for step in range(job.begin, job.stop):
            stage = stage_of(ring.weighted, turn)
            products = without_missing_keys(inner_products(queries, ring, turn), ring.rows.index(stage))
            largest, previous = gl.max(products, 1) * scale, reference
            reference = gl.where(largest > reference + SLACK, largest, reference)
            weights, decay = gl.exp2(products * scale - reference[:, None]), gl.exp2(previous - reference)
            terms = terms * decay[:, None] + (gl.sum(weights, 1)[:, None] if HEADS == WIDE else weights)
            sink_term *= decay
            tl.debug_barrier()  # every warp has read the rest
            weights_tile(ring, stage).store(weights.to(ring.rest.dtype))
            ring.decays.index(stage).store(decay)
            if step == job.stop - 1:
                denominator = gl.sum(terms, 1) + sink_term
                ring.inverses.index(stage).store(reciprocal(denominator))
                pointers = lse + job.row.to(gl.int64) * q.H + heads
                gl.store(pointers, (reference + gl.log2(denominator)) / LOG2_E, heads < q.H)
            if HEADS == WIDE:
                fence_async_shared()
            arrive(ring.weighted, turn)
            turn = next_turn(ring, turn)


@gluon.jit
def sum_values(ring: Ring, jobs: Jobs, choice: Choice, half: Half, out: Heads, FIRST: gl.constexpr) -> None:
    HEADS: gl.constexpr = ring.decays.shape[1]
    BY_HEAD: gl.constexpr = gl.SliceLayout(1, sums_layout(HEADS))
    turn = 0
    for number in range(gl.program_id(0), jobs.total, gl.num_programs(0)):
        job = open_job(jobs, choice, number)
        total = gl.zeros((HEADS, out.WIDTH // 2), gl.float32, sums_layout(HEADS))
        inverse = gl.zeros((HEADS,), gl.float32, BY_HEAD)
        for step in range(job.begin, job.stop):
            stage = stage_of(ring.weighted, turn)
            wait(ring.weighted, turn)
            decays = ring.decays.index(stage)
            if gl.min(decays.load(IN_EACH_WARP).to(gl.int32, bitcast=True)) != BITS_OF_ONE:
                total *= decays.load(BY_HEAD)[:, None]
            total = add_values(total, weights_tile(ring, stage), half.keys.index(stage))
            if step == job.stop - 1:
                inverse = ring.inverses.index(stage).load(BY_HEAD)
            arrive(half.emptied, turn)
            turn = next_turn(ring, turn)
        store_results(out, job, FIRST, (total * inverse[:, None]).to(out.data.dtype.element_ty))


@gluon.jit
def store_results(out: Heads, job: Job, FIRST: gl.constexpr, tile: gl.tensor) -> None:
    """They are the first to leave the cache, which the keys need."""
    LAYOUT: gl.constexpr = results_layout(tile.shape[0], tile.shape[1])
    heads = job.head_block * tile.shape[0] + gl.arange(0, tile.shape[0], gl.SliceLayout(1, LAYOUT))
    columns = FIRST + gl.arange(0, tile.shape[1], gl.SliceLayout(0, LAYOUT))
    pointers = head_pointers(out, job.row, heads)[:, None] + columns[None, :]
    gl.store(pointers, gl.convert_layout(tile, LAYOUT), (heads < out.H)[:, None], cache_modifier=".cs")


@gluon.constexpr_function
def worker_registers(heads: int, quantized: bool) -> list[int]:
    """Of the summing and the gathering warps. The four roles share 512, and the weighing warps get the rest."""
    summing = {16: 80, 32: 104, 64: 160}[heads]
    return [summing, summing, (112 if heads != 32 else 96) if quantized else 56]


@gluon.jit(do_not_specialize=["splits", "queries"])
def attend_sm90_kernel(
    q: Heads,
    keys: Keys,
    choice: Choice,
    sink: gl.tensor,
    scale: gl.tensor,
    out: Heads,
    lse: gl.tensor,
    splits: gl.tensor,
    slots: gl.tensor,
    queries: gl.tensor,
    HEADS: gl.constexpr,
) -> None:
    HALF: gl.constexpr = out.WIDTH // 2
    QUANTIZED: gl.constexpr = keys.scales.data is not None
    ring = new_ring(q.data.dtype.element_ty, HEADS, HALF, QUANTIZED)
    head_blocks = gl.to_tensor((q.H + HEADS - 1) // HEADS)
    jobs = Jobs(slots, splits, head_blocks, queries * splits * head_blocks)
    gl.warp_specialize(
        [
            (weigh_keys, (ring, jobs, choice, q, sink, scale, lse)),
            (sum_values, (ring, jobs, choice, ring.left, out, 0)),
            (sum_values, (ring, jobs, choice, ring.right, out, HALF)),
            (gather_keys, (ring, jobs, choice, keys)),
        ],
        [4, 4, 4],
        worker_registers(HEADS, QUANTIZED),
    )
