"""Sparse attention's whole backward for Hopper, in one warp-specialised kernel on wgmma. `bwd.py` has the equations.

A program takes a query and 64 heads, with Q and dO in shared memory, and a step takes 64 keys. It is bound by the rate
of the L2 cache's atomics, so the warpgroup that issues them does little else, and runs up to a step behind the others:

- One consumer computes S and dP, [heads, keys], and writes P and dS to shared memory.
- Two consumers each accumulate dQ for half of the values' columns. The first consumer does so for the keys' rest.
- One consumer takes P and dS into registers, computes dKV a block of columns at a time, and adds it to the sums.

Shared memory has room for one tile of keys, and no registers are left for a producer. So each warpgroup gathers the
next step's columns of the keys once its own dQ matmul, their last reader, is done.

As in cuDNN's kernel, the five matmuls share one gather, and each atomic instruction covers whole cache lines.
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

from ...utils.sharing_sm90 import PLAIN, ROWS, SHARED, VECTOR, arrive_together, new_barriers, reinterpret, unhoisted
from ...utils.tiles import LOG2_E, Buffer
from ..common.cache import Cache, KeySelection, row_pointers
from ..common.heads import Heads, head_pointers, load_scalars
from ..common.keys import Keys, LoopBounds, loop_bounds_for, prefetch_indices, step_rows
from .bwd_dq import Slab
from .fwd_wide_sm90 import HEADS, LOGITS, SUMS, results_layout
from .pipeline_sm90 import TILE
from .producer_sm90 import copy_rows

REST = gl.constexpr(2)  # the part of the columns that follows the values' halves
BLOCK = gl.constexpr(32)  # dKV's columns at a time: a cache line of each key's sums
SHARED_BLOCKS = gl.constexpr(gl.NVMMASharedLayout(64, 16))  # for Q and dO, so that a block is a wgmma operand
DKV = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, BLOCK.value, 16]))
TRANSPOSED_SCORES = gl.constexpr(gl.DotOperandLayout(0, DKV.value, 2))
# A thread adds four columns at once, and a warp four whole lines. With half lines the atomics take a fifth longer.
LINES = gl.constexpr(
    gl.DistributedLinearLayout(
        [[0, 1], [0, 2], [1, 0], [8, 0]], [[0, 4], [0, 8], [0, 16], [2, 0], [4, 0]], [[16, 0], [32, 0]], [], [64, 32]
    )
)


class Operands(NamedTuple):
    """In shared memory, in *parts* of the columns: the values' two halves, and any rest of the keys."""

    q: tl.tuple  # [heads, columns]
    d_out: tl.tuple  # [heads, columns], with no rest
    keys: tl.tuple  # [keys, columns]
    full: Buffer  # each part's mbarrier, which orders its gather before the matmuls. Each of 128 threads arrives


class Scores(NamedTuple):
    """What the first consumer hands to the others at each step. A barrier's phase is the step's parity."""

    p: Buffer  # [heads, keys]
    d_scores: Buffer  # [heads, keys], scale · dS
    rows: Buffer  # [2, keys]: the cache rows of this step and the next, by parity, with −1 for a missing key
    full: Buffer
    empty: Buffer  # only the dKV consumer arrives. The others are done with the scores once their next keys are full


class Work(NamedTuple):
    query: gl.tensor
    first_head: gl.tensor
    bounds: LoopBounds
    descends: gl.tensor  # whether it takes the top-k list from its end


@gluon.jit
def new_parts(HALF: gl.constexpr, REST_WIDTH: gl.constexpr, LAYOUT: gl.constexpr) -> tl.tuple:
    parts = ()
    for part in gl.static_range(3 if REST_WIDTH else 2):
        parts += (gl.allocate_shared_memory(gl.bfloat16, (TILE, REST_WIDTH if part == REST else HALF), LAYOUT),)
    return parts


@gluon.jit
def column_block(tile: gl.shared_memory_descriptor, FIRST: gl.constexpr, WIDTH: gl.constexpr) -> Buffer:
    """WIDTH columns of a swizzled tile, or all of them, as an operand whose descriptors are not kept in registers."""
    blocks = reinterpret(tile, gl.bfloat16, (tile.shape[1] // WIDTH, TILE, WIDTH), tile.layout)
    return blocks.index(unhoisted(gl.to_tensor(FIRST // WIDTH)))


@gluon.jit
def heads_at(work: Work, LAYOUT: gl.constexpr) -> gl.tensor:
    return work.first_head + gl.arange(0, HEADS, gl.SliceLayout(1, LAYOUT))


@gluon.jit
def load_step_indices(selection: KeySelection, work: Work, step: gl.tensor) -> gl.tensor:
    mirrored = work.bounds.topk_steps - 1 - step
    step = gl.where(work.descends & (mirrored >= 0), mirrored, step)
    return prefetch_indices(selection, work.query, step, gl.arange(0, TILE, VECTOR))


@gluon.jit
def store_rows(scores: Scores, selection: KeySelection, work: Work, step: gl.tensor, indices: gl.tensor) -> None:
    rows = step_rows(selection, work.query, work.bounds, step, indices, gl.arange(0, TILE, VECTOR))
    scores.rows.index(step & 1).store(rows)


@gluon.jit
def gather(operands: Operands, scores: Scores, cache: Cache, step: gl.tensor, PART: gl.constexpr) -> None:
    """Start the copies of a step's keys. As in the forward, only the barrier orders them before the wgmmas."""
    FIRST: gl.constexpr = 0 if PART == REST else PART * operands.keys[0].shape[1]
    rows = scores.rows.index(step & 1).load(gl.SliceLayout(1, ROWS))
    tl.debug_barrier()  # every warp's wgmmas have read the last step's keys before any are overwritten
    copy_rows(operands.keys[PART], row_pointers(cache, rows) + FIRST, rows >= 0)
    async_copy.mbarrier_arrive(operands.full.index(PART), increment_count=False)


@gluon.jit
def store_dq(dq: Heads, work: Work, total: gl.tensor, FIRST: gl.constexpr) -> None:
    LAYOUT: gl.constexpr = results_layout(total.shape[1])
    tile, heads = gl.convert_layout(total.to(gl.bfloat16), LAYOUT), heads_at(work, LAYOUT)
    columns = FIRST + gl.arange(0, total.shape[1], gl.SliceLayout(0, LAYOUT))
    pointers = head_pointers(dq, work.query, heads)[:, None] + columns[None, :]
    gl.store(pointers, tile, (heads < dq.H)[:, None], cache_modifier=".cs")


@gluon.jit
def load_heads_and_delta(operands: Operands, slab: Slab, out: Heads, work: Work) -> gl.tensor:
    """Copy Q and dO to shared memory. Returns delta [heads], and stores it for the sink's gradient."""
    HALF: gl.constexpr = out.WIDTH // 2
    heads, columns = heads_at(work, ROWS), gl.arange(0, TILE, gl.SliceLayout(0, ROWS))
    found, terms = heads < slab.H, gl.zeros((HEADS, TILE), gl.float32, ROWS)
    d_out_rows, out_rows = head_pointers(slab.d_out, work.query, heads), head_pointers(out, work.query, heads)
    for part in gl.static_range(len(operands.keys)):
        copy_rows(operands.q[part], head_pointers(slab.q, work.query, heads) + part * HALF, found)
        if part != REST:
            copy_rows(operands.d_out[part], d_out_rows + part * HALF, found)
    async_copy.commit_group()
    for first in gl.static_range(0, out.WIDTH, TILE):
        d_out = gl.load(d_out_rows[:, None] + first + columns[None, :], found[:, None], 0.0).to(gl.float32)
        terms += d_out * gl.load(out_rows[:, None] + first + columns[None, :], found[:, None], 0.0).to(gl.float32)
    delta = gl.sum(terms, 1)
    gl.store(head_pointers(slab.delta, work.query, heads), delta, found)
    async_copy.wait_group(0)  # this thread's copies have landed
    fence_async_shared()  # makes them visible to wgmma's async proxy
    tl.debug_barrier()  # every thread's copies come before any wgmma reads them
    return gl.convert_layout(delta, gl.SliceLayout(1, LOGITS))


@gluon.jit
def times_keys(x: tl.tuple, operands: Operands, step: gl.tensor, WAITS: gl.constexpr) -> gl.tensor:
    """x Kᵀ, [heads, keys]. With WAITS, each part is multiplied as soon as its keys have landed."""
    total = gl.zeros((HEADS, TILE), gl.float32, LOGITS)
    for part in gl.static_range(len(x)):
        if WAITS:
            mbarrier.wait(operands.full.index(part), step & 1)
        keys = column_block(operands.keys[part], 0, x[part].shape[1]).permute((1, 0))
        total = warpgroup_mma(column_block(x[part], 0, x[part].shape[1]), keys, total, use_acc=part > 0, is_async=True)
    return warpgroup_mma_wait(0, deps=[total])


@gluon.jit
def scores_consumer(
    operands: Operands,
    scores: Scores,
    work: Work,
    slab: Slab,
    selection: KeySelection,
    keys: Keys,
    out: Heads,
    dq: Heads,
    WITH_KEYS: gl.constexpr,
) -> None:
    """P and dS, and dQ of the keys' rest. It also finds the rows of each step, one step ahead."""
    if keys.REST:
        gather(operands, scores, keys.rest, 0, REST)
    lse = load_scalars(slab.lse, work.query, heads_at(work, LOGITS)) * LOG2_E
    delta, total = load_heads_and_delta(operands, slab, out, work), gl.zeros((HEADS, TILE), gl.float32, LOGITS)
    for step in range(work.bounds.steps):
        indices = load_step_indices(selection, work, step + 1)
        logits = times_keys(operands.q, operands, step, True)
        found = scores.rows.index(step & 1).load(gl.SliceLayout(0, LOGITS)) >= 0
        p = gl.where(found[None, :], gl.exp2(logits * (slab.scale * LOG2_E) - lse[:, None]), 0.0)
        if WITH_KEYS:  # the dKV consumer has read the last step's scores and rows. The first step does not wait
            mbarrier.wait(scores.empty, (step & 1) ^ 1)
        scores.p.store(p.to(gl.bfloat16))  # and read back, since there are no registers for it beside dP
        d_p = times_keys(operands.d_out, operands, step, False)
        scores.d_scores.store((scores.p.load(LOGITS) * (d_p - delta[:, None]) * slab.scale).to(gl.bfloat16))
        store_rows(scores, selection, work, step + 1, indices)
        fence_async_shared()  # makes this thread's stores of dS visible to wgmma's async proxy
        arrive_together(scores.full)  # the stores come before every warp's reads, in this warpgroup too
        if keys.REST:
            d_scores = column_block(scores.d_scores, 0, TILE)
            total = warpgroup_mma(d_scores, column_block(operands.keys[REST], 0, TILE), total)
            if step + 1 < work.bounds.steps:
                gather(operands, scores, keys.rest, step + 1, REST)
    if keys.REST:
        store_dq(dq, work, total, out.WIDTH)


@gluon.jit
def dq_consumer(operands: Operands, scores: Scores, work: Work, cache: Cache, dq: Heads, PART: gl.constexpr) -> None:
    """Accumulate dS K for one half of the values' columns, and gather that half."""
    HALF: gl.constexpr = operands.keys[PART].shape[1]
    total = gl.zeros((HEADS, HALF), gl.float32, SUMS)
    for step in range(work.bounds.steps):
        gather(operands, scores, cache, step, PART)
        mbarrier.wait(scores.full, step & 1)  # the writes of dS, the next rows and the keys come before these reads
        total = warpgroup_mma(scores.d_scores, operands.keys[PART], total)
    store_dq(dq, work, total, PART * HALF)


@gluon.jit
def dkv_matmuls(operands: Operands, p: gl.tensor, d_scores: gl.tensor, FIRST: gl.constexpr) -> gl.tensor:
    """dSᵀ Q + Pᵀ dO, [keys, BLOCK], for the columns from FIRST on."""
    HALF: gl.constexpr = operands.keys[0].shape[1]
    q, total = column_block(operands.q[FIRST // HALF], FIRST % HALF, BLOCK), gl.zeros((TILE, BLOCK), gl.float32, DKV)
    total = warpgroup_mma(d_scores, q, total, use_acc=False, is_async=True)
    if FIRST // HALF != REST:
        d_out = column_block(operands.d_out[FIRST // HALF], FIRST % HALF, BLOCK)
        total = warpgroup_mma(p, d_out, total, is_async=True)
    return warpgroup_mma_wait(0, deps=[total])


@gluon.jit
def dkv_consumer(operands: Operands, scores: Scores, work: Work, sums: gl.tensor, WIDTH: gl.constexpr) -> None:
    """Add dKV to the sums, with the columns in the order that `round_sums_kernel` undoes."""
    if sums is not None:
        for step in range(work.bounds.steps):
            mbarrier.wait(scores.full, step & 1)  # the writes of the scores, Q and dO come before these reads
            p = scores.p.permute((1, 0)).load(TRANSPOSED_SCORES)
            d_scores = scores.d_scores.permute((1, 0)).load(TRANSPOSED_SCORES)
            rows = scores.rows.index(step & 1).load(gl.SliceLayout(1, LINES))
            arrive_together(scores.empty)
            columns = gl.arange(0, BLOCK, gl.SliceLayout(0, LINES))
            pointers = sums + rows.to(gl.int64)[:, None] * WIDTH + columns[None, :]
            # The rest goes first. Where P's last use comes before dS's, the ptxas of Triton 3.9 spills them.
            for first in gl.static_range(WIDTH - BLOCK, -1, -BLOCK):
                total = dkv_matmuls(operands, p, d_scores, first)
                total = total.reshape(TILE, BLOCK // 16, 2, 4, 2).permute(0, 1, 3, 2, 4).reshape(TILE, BLOCK)
                gl.atomic_add(pointers + first, gl.convert_layout(total, LINES), (rows >= 0)[:, None], sem="relaxed")


@gluon.jit(do_not_specialize=["wave"])
def backward_sm90_kernel(
    slab: Slab,
    selection: KeySelection,
    keys: Keys,
    topk_lengths: gl.tensor,
    out: Heads,
    dq: Heads,
    sums: gl.tensor,  # fp32 [rows, D], or None for frozen keys
    wave: gl.tensor,  # the programs that run at a time
) -> None:
    HALF: gl.constexpr = out.WIDTH // 2
    query, head_block = gl.program_id(0) // gl.cdiv(slab.H, HEADS), gl.program_id(0) % gl.cdiv(slab.H, HEADS)
    bounds = loop_bounds_for(selection, query, 0 if topk_lengths is None else gl.load(topk_lengths + query), TILE)
    work = Work(query, head_block * HEADS, bounds, gl.program_id(0) // wave % 2 == 1)
    operands = Operands(
        new_parts(HALF, keys.REST, SHARED_BLOCKS),
        new_parts(HALF, 0, SHARED_BLOCKS),
        new_parts(HALF, keys.REST, SHARED),
        new_barriers(3, 128),
    )
    scores = Scores(
        gl.allocate_shared_memory(gl.bfloat16, (HEADS, TILE), SHARED),
        gl.allocate_shared_memory(gl.bfloat16, (HEADS, TILE), SHARED),
        gl.allocate_shared_memory(gl.int32, (2, TILE), PLAIN),
        new_barriers(1, 1).index(0),
        new_barriers(1, 1).index(0),
    )
    store_rows(scores, selection, work, 0, load_step_indices(selection, work, 0))
    gl.warp_specialize(
        [
            (scores_consumer, (operands, scores, work, slab, selection, keys, out, dq, sums is not None)),
            (dq_consumer, (operands, scores, work, keys.main, dq, 0)),
            (dq_consumer, (operands, scores, work, keys.main, dq, 1)),
            (dkv_consumer, (operands, scores, work, sums, dq.WIDTH)),
        ],
        [4, 4, 4],
        # Registers a thread, for the last three warpgroups. The first gets what is left of 512. ptxas puts a wgmma's
        # operands above the first 24, so 128 accumulators need 160.
        [160, 160, 80],
    )
    if sums is None:
        # No consumer waits on it. Without a last use, Triton would lend its memory out while it is still an mbarrier.
        mbarrier.invalidate(scores.empty)
