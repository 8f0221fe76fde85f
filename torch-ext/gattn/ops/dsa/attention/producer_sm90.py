"""The warps that fill the ring of Hopper's attention kernels with keys."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, fence_async_shared

from ...utils.sharing_sm90 import ROWS, async_load
from ..common.cache import Choice, row_pointers
from ..common.fp8_cache import load_scales
from ..common.keys import Keys, fetch_picks, step_rows
from .pipeline_sm90 import TILE, Ring, arrive, columns_at, next_turn, stage_of, wait_for_room
from .scheduler_sm90 import Jobs, open_job


@gluon.jit
def gather_keys(ring: Ring, jobs: Jobs, choice: Choice, keys: Keys) -> None:
    lanes, turn = gl.arange(0, TILE, gl.SliceLayout(1, ROWS)), 0
    for number in range(gl.program_id(0), jobs.total, gl.num_programs(0)):
        job = open_job(jobs, choice, number)
        picks = fetch_picks(choice, job.query, job.begin, lanes)
        for step in range(job.begin, job.stop):
            rows = step_rows(choice, job.query, job.walk, step, picks, lanes)
            picks = fetch_picks(choice, job.query, step + 1, lanes)
            if keys.scales.data is None:
                copy_keys(ring, turn, keys, rows)
            else:
                dequantize_keys(ring, turn, keys, rows)
            ring.rows.index(stage_of(ring.scored, turn)).store(rows)
            arrive(ring.right.filled, turn)
            turn = next_turn(ring, turn)


@gluon.jit
def copy_rows(tile: gl.shared_memory_descriptor, pointers: gl.tensor, found: gl.tensor) -> None:
    """Rows that are not found become zeros."""
    columns = gl.arange(0, tile.shape[1], gl.SliceLayout(0, ROWS))
    async_load(tile, pointers[:, None] + columns[None, :], found[:, None])


@gluon.jit
def copy_keys(ring: Ring, turn: gl.tensor, keys: Keys, rows: gl.tensor) -> None:
    stage, pointers = stage_of(ring.scored, turn), row_pointers(keys.main, rows)
    wait_for_room(ring.left, turn)
    copy_rows(ring.left.keys.index(stage), pointers, rows >= 0)
    async_copy.mbarrier_arrive(ring.left.filled.index(stage), increment_count=False)
    wait_for_room(ring.right, turn)
    copy_rows(ring.right.keys.index(stage), pointers + keys.main.WIDTH // 2, rows >= 0)
    if keys.REST:
        copy_rows(ring.rest.index(stage), row_pointers(keys.rest, rows), rows >= 0)
    async_copy.mbarrier_arrive(ring.right.filled.index(stage), increment_count=False)


@gluon.jit
def dequantize_keys(ring: Ring, turn: gl.tensor, keys: Keys, rows: gl.tensor) -> None:
    """All loads are under way before the first wait. The 16-bit columns follow the fp8 ones, wherever those end."""
    HALF: gl.constexpr = ring.left.keys.shape[2]
    stage, tiles, scales = stage_of(ring.scored, turn), (), ()
    pointers = row_pointers(keys.main, rows)[:, None] + gl.arange(0, TILE, gl.SliceLayout(0, ROWS))[None, :]
    for first in gl.static_range(0, keys.main.WIDTH, TILE):
        tiles += (gl.load(pointers + first, (rows >= 0)[:, None], 0.0),)
        if first % keys.CHUNK == 0:
            scales += (load_scales(keys.scales, rows, first // keys.CHUNK),)

    wait_for_room(ring.left, turn)
    for first in gl.static_range(0, keys.main.WIDTH, TILE):
        if first == HALF:
            fence_async_shared()
            arrive(ring.left.filled, turn)
            wait_for_room(ring.right, turn)
            copy_rows(columns_at(ring, stage, keys.main.WIDTH), row_pointers(keys.rest, rows), rows >= 0)
            async_copy.mbarrier_arrive(ring.right.filled.index(stage), increment_count=False)
        exact = tiles[first // TILE].to(gl.float32) * scales[first // keys.CHUNK][:, None]
        columns_at(ring, stage, first).store(exact.to(ring.rest.dtype))
    fence_async_shared()
