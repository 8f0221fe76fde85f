"""The fused kernels' shared memory and mbarriers.

Each buffer is a ring. Chunk c uses place c % (the ring's size), and phase c // STAGES % 2 of its barriers.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ..common.segments import Segment
from ..common.workspace import TILE
from ..utils.sharing_sm90 import PLAIN, SHARED, new_barriers, unhoisted
from ..utils.tiles import Buffer
from .arguments import TokenInputs

# A chunk each for the loader, the producer and the consumers. What one of them never touches needs only two.
STAGES = gl.constexpr(3)


class WorkTile(NamedTuple):
    """What one program takes."""

    segment: Segment
    head: gl.tensor
    first_row: gl.tensor  # in head-major workspaces
    first_value: gl.tensor


class Factors(NamedTuple):
    """In fp32. The first three have a number for each token."""

    read: Buffer
    write: Buffer
    query: Buffer
    decay: Buffer  # [KP], or [1] with one gate a head


class Tiles(NamedTuple):
    """With the state S that enters a chunk, and each factor as a column that scales the tokens' rows:

    v_new = T (v + read ⊙ read_keys S);    o = query ⊙ queries S + scores v_new
    S ← decay ⊙ S + keysᵀ (write ⊙ v_new)
    """

    keys: Buffer  # [64, KP]. A variant that lacks one of the next two has this same buffer in its place
    queries: Buffer
    read_keys: Buffer
    v: Buffer  # [64, KP]. The consumers write o over it
    ut_transform: Buffer  # [64, 64]: Tᵀ
    scores: Buffer  # [64, 64]


class Pipeline(NamedTuple):
    tiles: Tiles
    factors: Factors
    loaded: Buffer  # the producer may start: the chunk's keys have landed, and any vectors for it are written
    full: Buffer  # the consumers may start: the producer is done, and the rest of the chunk has landed
    empty: Buffer  # each consumer arrives once it has read the chunk and written its output


@gluon.jit
def new_tiles(COUNT: gl.constexpr, COLUMNS: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(gl.bfloat16, (COUNT, TILE, COLUMNS), SHARED)


@gluon.jit
def new_vectors(SIZE: gl.constexpr = TILE) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(gl.float32, (STAGES, SIZE), PLAIN)


@gluon.jit
def new_pipeline(inputs: TokenInputs, VARIANT: gl.constexpr) -> Pipeline:
    """Triton gives no memory to a buffer that is never used."""
    KP: gl.constexpr = VARIANT.KP
    keys = new_tiles(STAGES, KP)
    read_keys = new_tiles(STAGES, KP) if VARIANT.PER_CHANNEL or inputs.p is not None else keys
    queries = keys if inputs.q is None else new_tiles(STAGES, KP)
    ut_transform = new_tiles(2, TILE)
    tiles = Tiles(
        keys,
        queries,
        read_keys,
        new_tiles(2, KP),
        ut_transform,
        ut_transform if inputs.q is None else new_tiles(2, TILE),
    )
    factors = Factors(new_vectors(), new_vectors(), new_vectors(), new_vectors(KP if VARIANT.PER_CHANNEL else 1))
    # Each of the loader's 128 threads arrives when its copies have landed. A warpgroup's work is one more arrival.
    loaded, full = new_barriers(STAGES, 128 if VARIANT.PER_CHANNEL else 128 + 1), new_barriers(STAGES, 128 + 1)
    return Pipeline(tiles, factors, loaded, full, new_barriers(STAGES, KP // TILE))


@gluon.jit
def buffer_of(ring: gl.shared_memory_descriptor, chunk: gl.tensor) -> gl.shared_memory_descriptor:
    place = (chunk.to(gl.uint32) % ring.shape[0]).to(gl.int32)
    # Hidden from LLVM, which would give each address in the buffer a loop counter of its own. They would spill.
    return ring.index(gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [place], gl.int32, True, 1))


@gluon.jit
def tiles_of(pipeline: Pipeline, chunk: gl.tensor) -> Tiles:
    keys, queries, read_keys, v, ut_transform, scores = pipeline.tiles
    return Tiles(
        buffer_of(keys, chunk),
        buffer_of(queries, chunk),
        buffer_of(read_keys, chunk),
        buffer_of(v, chunk),
        buffer_of(ut_transform, chunk),
        buffer_of(scores, chunk),
    )


@gluon.jit
def factors_of(pipeline: Pipeline, chunk: gl.tensor) -> Factors:
    read, write, query, decay = pipeline.factors
    return Factors(buffer_of(read, chunk), buffer_of(write, chunk), buffer_of(query, chunk), buffer_of(decay, chunk))


@gluon.jit
def wait_for(barriers: gl.shared_memory_descriptor, chunk: gl.tensor) -> None:
    """Until all have arrived for this chunk. It returns at once for the STAGES chunks before the first."""
    later = (chunk + 2 * STAGES).to(gl.uint32)
    mbarrier.wait(buffer_of(barriers, later), (later // STAGES % 2).to(gl.int32))


@gluon.jit
def count_chunks(work: WorkTile, VARIANT: gl.constexpr) -> gl.tensor:
    return gl.cdiv(work.segment.count, VARIANT.CHUNK)


class Chunk(NamedTuple):
    batch: gl.tensor
    head: gl.tensor
    first: gl.tensor  # token
    count: gl.tensor  # of its tokens, which is 0 past the segment's end
    row: gl.tensor  # in [HV, tokens, ...] workspaces
    tile: gl.tensor  # in [chunks, HV, ...] workspaces


@gluon.jit
def locate(work: WorkTile, chunk: gl.tensor, VARIANT: gl.constexpr) -> Chunk:
    segment = work.segment
    chunk = unhoisted(gl.to_tensor(chunk))
    if VARIANT.REVERSE:  # the rings count steps, which then go from the last chunk to the first, and past the end
        chunks = count_chunks(work, VARIANT)
        chunk = gl.where(chunk < chunks, chunks - 1 - chunk, chunks)
    skipped = gl.minimum(chunk * VARIANT.CHUNK, segment.count)
    count = gl.minimum(segment.count - skipped, VARIANT.CHUNK)
    head = unhoisted(work.head)
    tile = (segment.first_chunk + chunk).to(gl.int64) * VARIANT.HV + head
    return Chunk(unhoisted(segment.batch), head, segment.start + skipped, count, work.first_row + skipped, tile)
