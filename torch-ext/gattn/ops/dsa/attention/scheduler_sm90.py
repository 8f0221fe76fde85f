"""The jobs of Hopper's attention kernels, and where their results go.

A program stays on its multiprocessor and takes job after job, so its ring runs on from one query into the next. Each
of its roles walks the same jobs and steps.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...utils.tiles import Buffer
from ..common.cache import KeySelection
from ..common.heads import Heads, head_pointers
from ..common.keys import LoopBounds, loop_bounds_for
from .pipeline_sm90 import TILE


class TileScheduler(NamedTuple):
    """One for each query, split of its keys and block of heads."""

    topk_lengths: Buffer  # [Q], each query's up to its last real pick, or None for all
    splits: gl.tensor
    head_blocks: gl.tensor
    work_tiles: gl.tensor


class WorkTile(NamedTuple):
    query: gl.tensor
    split: gl.tensor
    head_block: gl.tensor
    row: gl.tensor  # of the results
    bounds: LoopBounds
    begin: gl.tensor
    stop: gl.tensor


@gluon.jit
def get_work_tile(scheduler: TileScheduler, selection: KeySelection, work_id: gl.tensor) -> WorkTile:
    """It has at least one step. A step past the end of the walk has no keys."""
    row = work_id // scheduler.head_blocks
    query, split = row // scheduler.splits, row % scheduler.splits
    bounds = loop_bounds_for(
        selection,
        query,
        selection.indices.size if scheduler.topk_lengths is None else gl.load(scheduler.topk_lengths + query),
        TILE,
    )
    steps_per_split = gl.cdiv(bounds.steps, scheduler.splits)
    stop = gl.maximum(gl.minimum((split + 1) * steps_per_split, bounds.steps), split * steps_per_split + 1)
    return WorkTile(query, split, work_id % scheduler.head_blocks, row, bounds, split * steps_per_split, stop)


@gluon.jit
def heads_of_work(work: WorkTile, HEADS: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """For the rows of a tile in that layout."""
    return work.head_block * HEADS + gl.arange(0, HEADS, gl.SliceLayout(1, LAYOUT))


@gluon.jit
def store_results(out: Heads, work: WorkTile, FIRST: gl.constexpr, tile: gl.tensor) -> None:
    """They are the first to leave the cache, which the keys need."""
    LAYOUT: gl.constexpr = tile.type.layout
    heads = heads_of_work(work, tile.shape[0], LAYOUT)
    columns = FIRST + gl.arange(0, tile.shape[1], gl.SliceLayout(0, LAYOUT))
    pointers = head_pointers(out, work.row, heads)[:, None] + columns[None, :]
    gl.store(pointers, tile, (heads < out.H)[:, None], cache_modifier=".cs")
