"""The fused kernels' work on a chunk with a gate for each key channel: KDA's.

KDA's pairs take longer than a step of the scan, so a token-parallel kernel has built T and the scores (see
`CompactTerms`), and the loader copies them. What is left for the producer is to decay q and k. It does that in place:
the read keys replace the gates.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma_wait

from ..common.copies_sm90 import copy_in, triangle_places
from ..common.fragments_sm90 import (
    ACC,
    LEFT,
    in_halves,
    in_shared,
    indices,
    narrow,
    relabel,
    span,
    start_matmul,
    widen,
    with_type,
)
from ..common.workspace import TILE, CompactTerms
from ..utils.sharing_sm90 import VECTOR, arrive_together, async_load, unhoisted
from .arguments import TokenInputs
from .pipeline_sm90 import Pipeline, WorkTile, buffer_of, count_chunks, factors_of, locate, tiles_of, wait_for


@gluon.jit
def copy_gates(
    pipeline: Pipeline, terms: CompactTerms, work: WorkTile, chunk: gl.tensor, VARIANT: gl.constexpr
) -> None:
    place, gates = locate(work, chunk, VARIANT), with_type(buffer_of(pipeline.tiles.read_keys, chunk), gl.float16)
    copy_in(gates, terms.gates + place.row * VARIANT.KP, VARIANT.KP, place.count, VARIANT.KP)


@gluon.jit
def copy_vector(vector: gl.shared_memory_descriptor, pointer: gl.tensor) -> None:
    async_load(vector, pointer + unhoisted(gl.arange(0, vector.shape[0], VECTOR)))


@gluon.jit
def copy_terms(
    pipeline: Pipeline,
    inputs: TokenInputs,
    terms: CompactTerms,
    work: WorkTile,
    chunk: gl.tensor,
    VARIANT: gl.constexpr,
) -> None:
    """T, the scores and the factors."""
    tiles, factors, place = tiles_of(pipeline, chunk), factors_of(pipeline, chunk), locate(work, chunk, VARIANT)
    pointers, is_stored = triangle_places(terms.triangles, place.row, place.count, False)
    async_load(tiles.ut_transform, pointers, is_stored)
    if inputs.q is not None:
        pointers, is_stored = triangle_places(terms.triangles, place.row, place.count, True)
        async_load(tiles.scores, pointers, is_stored)
    for number in gl.static_range(2 if inputs.q is None else 3):
        copy_vector(factors[number], terms.factors + (place.tile * 3 + number) * TILE)
    copy_vector(factors.decay, terms.decay + place.tile * VARIANT.KP)


@gluon.jit
def new_start_span() -> gl.shared_memory_descriptor:
    """The span from the chunk's start (see `kda/levels.py`). The producer has no registers for it."""
    i, j = indices(TILE, TILE, ACC)
    tile = in_shared(span(i, -1, j))
    fence_async_shared()  # orders that store before the producer's wgmmas
    return tile


@gluon.jit
def end_span() -> gl.tensor:
    """The span to the chunk's end: 1 where i < j. Each use builds it anew, with one comparison for each register."""
    i, j = indices(TILE, TILE, ACC)
    operands = [(i - j % 8).to(gl.float16), (j // 8 * 8).to(gl.float16)]  # a thread's own part, and a constant
    later = gl.inline_asm_elementwise("set.lt.f16x2.f16x2 $0, $1, $2;", "=r,r,r", operands, gl.float16, False, 2)
    return relabel(later, LEFT)


@gluon.jit
def decay_producer(
    pipeline: Pipeline,
    start_span: gl.shared_memory_descriptor,
    inputs: TokenInputs,
    work: WorkTile,
    VARIANT: gl.constexpr,
) -> None:
    for chunk in range(count_chunks(work, VARIANT)):
        tiles = tiles_of(pipeline, chunk)
        wait_for(pipeline.loaded, chunk)  # orders the loader's copies before the reads here
        for half in range(VARIANT.KP // TILE):
            keys, read_keys = in_halves(tiles.keys).index(half), in_halves(tiles.read_keys).index(half)
            from_start = start_matmul(start_span, with_type(read_keys, gl.float16))
            later = end_span()
            to_end = start_matmul(later, with_type(read_keys, gl.float16))
            key = keys.load(ACC)
            from_start, to_end, _ = warpgroup_mma_wait(0, deps=[from_start, to_end, later])
            tl.debug_barrier()  # every warp's wgmmas have read the gates before any warp overwrites them
            from_start, key = gl.exp2(from_start), widen(key)
            read_key = narrow(key * from_start)
            keys.store(narrow(key * gl.exp2(to_end)))
            if inputs.q is not None:
                queries = in_halves(tiles.queries).index(half)
                query = queries.load(ACC)
            read_keys.store(read_key)
            if inputs.q is not None:
                queries.store(narrow(widen(query) * from_start))
        fence_async_shared()  # orders those stores before the consumers' wgmmas
        arrive_together(buffer_of(pipeline.full, chunk))
