"""The producer warpgroup of Hopper's attention kernels, which gathers keys into the pipeline's stages.

At each step it takes 64 of a query's keys. 16-bit keys are copied with cp.async. Keys from an fp8 cache are loaded into
registers, dequantised and stored. `pipeline_sm90.py` describes the stages and their barriers.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, fence_async_shared

from ...utils.sharing_sm90 import ROWS, async_load
from ..common.cache import KeySelection, row_pointers
from ..common.fp8_cache import load_scales
from ..common.keys import Keys, prefetch_indices, step_rows
from .pipeline_sm90 import TILE, Pipeline, advance, arrive, columns_at, producer_acquire, stage_of
from .scheduler_sm90 import TileScheduler, get_work_tile


@gluon.jit
def kv_producer(pipeline: Pipeline, scheduler: TileScheduler, selection: KeySelection, keys: Keys) -> None:
    offsets, state = gl.arange(0, TILE, gl.SliceLayout(1, ROWS)), 0
    for work_id in range(gl.program_id(0), scheduler.work_tiles, gl.num_programs(0)):
        work = get_work_tile(scheduler, selection, work_id)
        indices = prefetch_indices(selection, work.query, work.begin, offsets)
        for step in range(work.begin, work.stop):
            rows = step_rows(selection, work.query, work.bounds, step, indices, offsets)
            indices = prefetch_indices(selection, work.query, step + 1, offsets)
            if keys.scales.data is None:
                copy_keys(pipeline, state, keys, rows)
            else:
                dequantize_keys(pipeline, state, keys, rows)
            pipeline.rows.index(stage_of(pipeline.scores_full, state)).store(rows)
            # The stores of `rows`, and of any dequantised right half, come before the consumers' reads.
            arrive(pipeline.right.full, state)
            state = advance(pipeline.scores_full, state)


@gluon.jit
def copy_rows(tile: gl.shared_memory_descriptor, pointers: gl.tensor, found: gl.tensor) -> None:
    """Start a cp.async of a row from each pointer. Rows that are not `found` become zeros."""
    columns = gl.arange(0, tile.shape[1], gl.SliceLayout(0, ROWS))
    async_load(tile, pointers[:, None] + columns[None, :], found[:, None])


@gluon.jit
def copy_keys(pipeline: Pipeline, state: gl.tensor, keys: Keys, rows: gl.tensor) -> None:
    """Fill a stage with 16-bit keys. Each thread's arrival on a full barrier happens when its cp.asyncs have landed.

    Those barriers are all that orders the copies before the wgmmas that read the keys. There is no proxy fence between
    them: the producer doesn't wait for its copies, and so has no point at which to issue one.
    """
    stage, pointers = stage_of(pipeline.scores_full, state), row_pointers(keys.main, rows)
    producer_acquire(pipeline.left.empty, state)  # the left PV warpgroup's reads come before these copies
    copy_rows(pipeline.left.keys.index(stage), pointers, rows >= 0)
    # The left half's copies come before QKᵀ reads it.
    async_copy.mbarrier_arrive(pipeline.left.full.index(stage), increment_count=False)
    producer_acquire(pipeline.right.empty, state)  # likewise on the right. Now no consumer reads `rest` or `rows`
    copy_rows(pipeline.right.keys.index(stage), pointers + keys.main.WIDTH // 2, rows >= 0)
    if keys.REST:
        copy_rows(pipeline.rest.index(stage), row_pointers(keys.rest, rows), rows >= 0)
    # The copies of the right half and of the rest come before QKᵀ reads them.
    async_copy.mbarrier_arrive(pipeline.right.full.index(stage), increment_count=False)


@gluon.jit
def dequantize_keys(pipeline: Pipeline, state: gl.tensor, keys: Keys, rows: gl.tensor) -> None:
    """Fill a stage from an fp8 cache. The fp8 loads are all in flight before the first wait.

    The keys' bf16 columns are copied to just after the fp8 ones: into `rest` for DeepSeek V3.2, and into the end of the
    right half for V4.
    """
    HALF: gl.constexpr = pipeline.left.keys.shape[2]
    stage, tiles, scales = stage_of(pipeline.scores_full, state), (), ()
    pointers = row_pointers(keys.main, rows)[:, None] + gl.arange(0, TILE, gl.SliceLayout(0, ROWS))[None, :]
    for first in gl.static_range(0, keys.main.WIDTH, TILE):
        tiles += (gl.load(pointers + first, (rows >= 0)[:, None], 0.0),)
        if first % keys.COLUMN_BLOCK == 0:
            scales += (load_scales(keys.scales, rows, first // keys.COLUMN_BLOCK),)

    producer_acquire(pipeline.left.empty, state)  # the left PV warpgroup's reads come before these stores
    for first in gl.static_range(0, keys.main.WIDTH, TILE):
        if first == HALF:
            fence_async_shared()  # makes this thread's stores of the left half visible to wgmma's async proxy
            arrive(pipeline.left.full, state)  # those stores come before QKᵀ reads them
            producer_acquire(pipeline.right.empty, state)  # the right PV warpgroup's reads come before the writes below
            copy_rows(columns_at(pipeline, stage, keys.main.WIDTH), row_pointers(keys.rest, rows), rows >= 0)
            # The copy of the bf16 columns comes before QKᵀ reads them.
            async_copy.mbarrier_arrive(pipeline.right.full.index(stage), increment_count=False)
        exact = tiles[first // TILE].to(gl.float32) * scales[first // keys.COLUMN_BLOCK][:, None]
        columns_at(pipeline, stage, first).store(exact.to(pipeline.rest.dtype))
    fence_async_shared()  # makes the right half's stores visible to wgmma, before the caller arrives on its barrier
