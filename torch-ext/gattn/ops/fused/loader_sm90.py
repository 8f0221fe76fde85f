"""The fused kernels' loader: the warpgroup that copies chunks in with cp.async, and stores their outputs.

It has few registers, and must not spill (see `unhoisted`). So it works out each address anew.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from ..common.copies_sm90 import copy_out, copy_tokens_in, token_start
from ..common.fragments_sm90 import in_halves
from ..common.workspace import TILE, CompactTerms
from ..utils.sharing_sm90 import arrive_together, unhoisted
from ..utils.tiles import Strided
from .arguments import TokenInputs
from .channel_gate_sm90 import copy_gates, copy_terms
from .head_gate_sm90 import PairVectors, gate_parameters, load_scalars, write_vectors
from .pipeline_sm90 import STAGES, Pipeline, WorkTile, buffer_of, count_chunks, locate, tiles_of, wait_for


@gluon.jit
def arrive_when_landed(barriers: gl.shared_memory_descriptor, chunk: gl.tensor) -> None:
    """Each thread arrives once its copies so far have landed, which orders them before the reads of whoever waits."""
    async_copy.mbarrier_arrive(buffer_of(barriers, chunk), increment_count=False)


@gluon.jit
def copy_keys(pipeline: Pipeline, inputs: TokenInputs, work: WorkTile, chunk: gl.tensor, VARIANT: gl.constexpr) -> None:
    tiles, place = tiles_of(pipeline, chunk), locate(work, chunk, VARIANT)
    head = place.head // inputs.GROUP
    copy_tokens_in(tiles.keys, inputs.k, place.batch, place.first, place.count, head, 0, VARIANT.K)
    copy_tokens_in(tiles.read_keys, inputs.p, place.batch, place.first, place.count, head, 0, VARIANT.K)
    copy_tokens_in(tiles.queries, inputs.q, place.batch, place.first, place.count, head, 0, VARIANT.K)
    async_copy.commit_group()  # for `inverse_lengths`


@gluon.jit
def first_value_of(work: WorkTile, chunk: gl.tensor, VARIANT: gl.constexpr) -> gl.tensor:
    """`work.first_value`, plus a zero that depends on the chunk. Triton 3.9 would spill the masks made from it."""
    if VARIANT.V <= VARIANT.KP:
        return work.first_value
    return (work.first_value // VARIANT.KP + (unhoisted(chunk) >> 30)) * VARIANT.KP


@gluon.jit
def copy_values(pipeline: Pipeline, v: Strided, work: WorkTile, chunk: gl.tensor, VARIANT: gl.constexpr) -> None:
    """If `store_output` has just read the buffer, Triton adds a thread barrier."""
    tile, place = buffer_of(pipeline.tiles.v, chunk), locate(work, chunk, VARIANT)
    first_value = first_value_of(work, chunk, VARIANT)
    copy_tokens_in(tile, v, place.batch, place.first, place.count, place.head, first_value, VARIANT.V)


@gluon.jit
def store_output(pipeline: Pipeline, o: Strided, work: WorkTile, chunk: gl.tensor, VARIANT: gl.constexpr) -> None:
    halves, place = in_halves(buffer_of(pipeline.tiles.v, chunk)), locate(work, chunk, VARIANT)
    first = token_start(o, place.batch, place.first, place.head)
    for half in range(VARIANT.KP // TILE):  # as far as registers allow
        first_value = first_value_of(work, chunk, VARIANT) + half * TILE
        copy_out(halves.index(half), first + first_value, o.token_stride, place.count, VARIANT.V - first_value)


@gluon.jit
def loader(
    pipeline: Pipeline,
    vectors: PairVectors,
    inputs: TokenInputs,
    terms: CompactTerms,
    o: Strided,
    first_stored: gl.tensor,  # chunk, of o
    gate_vectors: gl.tensor,
    work: WorkTile,
    VARIANT: gl.constexpr,
) -> None:
    chunks = count_chunks(work, VARIANT)
    if not VARIANT.PER_CHANNEL:
        parameters = gate_parameters(inputs, work.head)
    for done in range(-STAGES, chunks):
        for_producer, for_consumers = done + STAGES, done + STAGES - 1
        if not VARIANT.PER_CHANNEL:  # they land during the waits and copies below
            scalars = load_scalars(inputs, locate(work, for_producer, VARIANT))
        # Orders the consumers' reads of that chunk, and their writes of its output, before all that follows.
        wait_for(pipeline.empty, done)
        if for_producer < chunks:
            copy_keys(pipeline, inputs, work, for_producer, VARIANT)
            if VARIANT.PER_CHANNEL:
                copy_gates(pipeline, terms, work, for_producer, VARIANT)
            arrive_when_landed(pipeline.loaded, for_producer)
        if o is not None and done >= first_stored:
            store_output(pipeline, o, work, done, VARIANT)
        if (for_consumers >= 0) & (for_consumers < chunks):
            copy_values(pipeline, inputs.v, work, for_consumers, VARIANT)
            if VARIANT.PER_CHANNEL:
                copy_terms(pipeline, inputs, terms, work, for_consumers, VARIANT)
            arrive_when_landed(pipeline.full, for_consumers)
        if not VARIANT.PER_CHANNEL and for_producer < chunks:
            write_vectors(pipeline, vectors, scalars, parameters, inputs, gate_vectors, work, for_producer, VARIANT)
            arrive_together(buffer_of(pipeline.loaded, for_producer))
