"""The tile scheduler of Hopper's persistent attention kernels, and their epilogue's store.

A work tile is one query, one split of its keys (split-KV) and one block of heads. The schedule is static: program p
takes work tiles p, p + programs, and so on. Each of its warpgroups computes the same work tiles and loop bounds for
itself. The pipeline is not drained between work tiles, so the producer runs ahead into the next query.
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
    """What maps a work tile's number to its query, split and block of heads."""

    topk_lengths: Buffer  # [Q], each list's length without its trailing padding, or None to take whole lists
    splits: gl.tensor
    head_blocks: gl.tensor
    work_tiles: gl.tensor  # queries · splits · head_blocks


class WorkTile(NamedTuple):
    query: gl.tensor
    split: gl.tensor
    head_block: gl.tensor
    row: gl.tensor  # of out and lse: query · splits + split
    bounds: LoopBounds  # of all the query's keys
    begin: gl.tensor  # this split's steps
    stop: gl.tensor


@gluon.jit
def get_work_tile(scheduler: TileScheduler, selection: KeySelection, work_id: gl.tensor) -> WorkTile:
    """A work tile has at least one step, so that it writes its results. A step past the loop's bounds has no keys."""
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
    """The work tile's heads, laid out as the rows of a tensor in LAYOUT."""
    return work.head_block * HEADS + gl.arange(0, HEADS, gl.SliceLayout(1, LAYOUT))


@gluon.jit
def store_results(out: Heads, work: WorkTile, FIRST: gl.constexpr, tile: gl.tensor) -> None:
    """Store the output's columns from FIRST on. The stores are streaming (.cs), which leaves the cache to the keys."""
    LAYOUT: gl.constexpr = tile.type.layout
    heads = heads_of_work(work, tile.shape[0], LAYOUT)
    columns = FIRST + gl.arange(0, tile.shape[1], gl.SliceLayout(0, LAYOUT))
    pointers = head_pointers(out, work.row, heads)[:, None] + columns[None, :]
    gl.store(pointers, tile, (heads < out.H)[:, None], cache_modifier=".cs")
