"""The jobs of Hopper's attention kernels, and where their results go.

A program stays on its multiprocessor and takes job after job, so its ring runs on from one query into the next. Each
of its roles walks the same jobs and steps.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...utils.tiles import Buffer
from ..common.cache import Choice
from ..common.heads import Heads, head_pointers
from ..common.keys import Walk, walk_over
from .pipeline_sm90 import TILE


class Jobs(NamedTuple):
    """One for each query, split of its keys and block of heads."""

    slots: Buffer  # [Q], each query's up to its last real pick, or None for all
    splits: gl.tensor
    head_blocks: gl.tensor
    total: gl.tensor


class Job(NamedTuple):
    query: gl.tensor
    split: gl.tensor
    head_block: gl.tensor
    row: gl.tensor  # of the results
    walk: Walk
    begin: gl.tensor
    stop: gl.tensor


@gluon.jit
def open_job(jobs: Jobs, choice: Choice, number: gl.tensor) -> Job:
    """It has at least one step. A step past the end of the walk has no keys."""
    row = number // jobs.head_blocks
    query, split = row // jobs.splits, row % jobs.splits
    walk = walk_over(choice, query, choice.indices.size if jobs.slots is None else gl.load(jobs.slots + query), TILE)
    share = gl.cdiv(walk.steps, jobs.splits)
    stop = gl.maximum(gl.minimum((split + 1) * share, walk.steps), split * share + 1)
    return Job(query, split, number % jobs.head_blocks, row, walk, split * share, stop)


@gluon.jit
def heads_of_job(job: Job, HEADS: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """For the rows of a tile in that layout."""
    return job.head_block * HEADS + gl.arange(0, HEADS, gl.SliceLayout(1, LAYOUT))


@gluon.jit
def store_results(out: Heads, job: Job, FIRST: gl.constexpr, tile: gl.tensor) -> None:
    """They are the first to leave the cache, which the keys need."""
    LAYOUT: gl.constexpr = tile.type.layout
    heads = heads_of_job(job, tile.shape[0], LAYOUT)
    columns = FIRST + gl.arange(0, tile.shape[1], gl.SliceLayout(0, LAYOUT))
    pointers = head_pointers(out, job.row, heads)[:, None] + columns[None, :]
    gl.store(pointers, tile, (heads < out.H)[:, None], cache_modifier=".cs")
