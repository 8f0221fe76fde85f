"""The delta rules' fused forward for Hopper: a scan that builds each chunk's terms in shared memory as it goes.

A program takes one sequence or segment, one head and KP value channels. Its warpgroups work on successive chunks:

    loader       copies the inputs in and the outputs out                       `loader_sm90.py`
    producer     with a gate for each head, builds T and the scores             `head_gate_sm90.py`
                 with a gate for each channel, decays q and k                   `channel_gate_sm90.py`
    consumers    carry the state, each for 64 value channels                    `consumer_sm90.py`

`pipeline_sm90.py` has what they hand each other, and the equations. No w or u is formed: T multiplies the residual
v − k S. The warpgroups' loops share the instruction cache, and slow down beyond about 2,000 instructions in all.

FlashInfer and FlashQLA also fuse the gated delta rule into one warp-specialised kernel, and split long sequences.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..common.fragments_sm90 import indices
from ..common.segments import Segments, locate_segment
from ..common.states import ScanStates
from ..common.workspace import TILE, CompactTerms
from ..utils.sequences import head_major_row, load_boundary
from ..utils.tiles import Strided
from .arguments import TokenInputs
from .channel_gate_sm90 import decay_producer, new_start_span
from .consumer_sm90 import scan_consumer, summary_consumer
from .head_gate_sm90 import new_pair_vectors, pairs_producer
from .loader_sm90 import loader
from .pipeline_sm90 import Pipeline, WorkTile, new_pipeline

SORTED = gl.constexpr(64)  # packed sequences. With more, the programs take them in order
CONSUMER_REGISTERS = gl.constexpr(176)
PRODUCER_REGISTERS = gl.constexpr(112)
LOADER_REGISTERS = gl.constexpr(48)  # with 40 it spills in a segmented scan, which then takes 15% longer
AMPLE_REGISTERS = gl.constexpr(160)  # for each of those two, where there is only one consumer


@gluon.jit
def indices_and_lengths(
    n: gl.tensor, segments: Segments, cu_seqlens: gl.tensor, sequences: gl.tensor, length: gl.tensor
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """Each sequence's first segment index, its number of indices, and the tokens of its longest segment."""
    start = load_boundary(cu_seqlens, gl.minimum(n, sequences), length)
    end = load_boundary(cu_seqlens, gl.minimum(n + 1, sequences), length)
    first, count, tokens = n, gl.where(n < sequences, 1, 0), end - start
    if segments is not None:
        first += start // segments.length
        count += gl.maximum(end // segments.length - start // segments.length, 0)
        tokens = gl.where(tokens > segments.longest, segments.length, tokens)
    return first, count, tokens


@gluon.jit
def longest_first(
    place: gl.tensor, segments: Segments, cu_seqlens: gl.tensor, sequences: gl.tensor, length: gl.tensor
) -> gl.tensor:
    """The segment index at a place in the grid, or −1. A long document that started last would leave the card idle."""
    n, other = indices(SORTED, SORTED, gl.BlockedLayout([1, 16], [8, 4], [4, 1], [1, 0]))
    first, count, tokens = indices_and_lengths(n, segments, cu_seqlens, sequences, length)
    _, other_count, other_tokens = indices_and_lengths(other, segments, cu_seqlens, sequences, length)
    is_before = (other_tokens > tokens) | ((other_tokens == tokens) & (other < n))
    within = place - gl.sum(gl.where(is_before, other_count, 0), 1)[:, None]
    return gl.max(gl.max(gl.where((within >= 0) & (within < count), first + within, -1), 1), 0)


@gluon.jit
def is_padding(
    segments: Segments, cu_seqlens: gl.tensor, sequences: gl.tensor, length: gl.tensor, VARIANT: gl.constexpr
) -> gl.tensor:
    """Whether this program's place in the grid is past all documents that have tokens, sorted or not.

    A program has its SM to itself, so thousands of idle ones add up. This takes much less time than `locate_work`.
    """
    result = False
    if cu_seqlens is not None:
        n = gl.program_id(0) // (VARIANT.HV * ((VARIANT.V + VARIANT.KP - 1) // VARIANT.KP))
        if segments is not None:  # n sequences have at most this many more segment indices. `ends` count even if empty
            n = gl.where(segments.ends == 0, n - length // segments.length, -1)
        start = load_boundary(cu_seqlens, gl.maximum(n, 0), length)
        result = (n >= 0) & (start == load_boundary(cu_seqlens, sequences, length))
    return result


@gluon.jit
def locate_work(
    segments: Segments,
    cu_seqlens: gl.tensor,
    sequences: gl.tensor,
    length: gl.tensor,
    SORTS: gl.constexpr,
    VARIANT: gl.constexpr,
) -> tuple[WorkTile, gl.tensor]:
    """This program's work, and whether it has any. With SORTS, the longest packed sequences come first."""
    VALUE_TILES: gl.constexpr = (VARIANT.V + VARIANT.KP - 1) // VARIANT.KP
    program, value_tile = gl.program_id(0) // VALUE_TILES, gl.program_id(0) % VALUE_TILES
    index = program // VARIANT.HV
    if SORTS and cu_seqlens is not None and sequences <= SORTED:
        index = longest_first(index, segments, cu_seqlens, sequences, length)
    segment = locate_segment(gl.maximum(index, 0), segments, cu_seqlens, sequences, length, VARIANT.CHUNK)
    head = program % VARIANT.HV
    row = head_major_row(head, segment.batch, segment.start, cu_seqlens, sequences, length)
    exists = (index >= 0) & (segment.before >= 0) & (segment.after >= 0)
    return WorkTile(segment, head, row, value_tile * VARIANT.KP), exists


@gluon.jit
def producer(
    pipeline: Pipeline, gate_buffers: gl.tuple, inputs: TokenInputs, work: WorkTile, VARIANT: gl.constexpr
) -> None:
    if VARIANT.PER_CHANNEL:
        decay_producer(pipeline, gate_buffers, inputs, work, VARIANT)
    else:
        pairs_producer(pipeline, gate_buffers, inputs, work, VARIANT)


@gluon.jit
def consumer(
    CONSUMER: gl.constexpr,
    pipeline: Pipeline,
    work: WorkTile,
    arguments: gl.tuple,
    HALF: gl.constexpr,
    VARIANT: gl.constexpr,
) -> None:
    CONSUMER(pipeline, work, *arguments, HALF, VARIANT)


@gluon.jit
def run_warpgroups(
    inputs: TokenInputs,
    terms: CompactTerms,
    work: WorkTile,
    CONSUMER: gl.constexpr,
    arguments: gl.tuple,  # the consumers' own
    VARIANT: gl.constexpr,
    o: Strided | None = None,  # these three are the loader's
    first_stored: gl.tensor = 0,
    gate_vectors: gl.tensor = None,
) -> None:
    pipeline = new_pipeline(inputs, VARIANT)
    gate_buffers = new_start_span() if VARIANT.PER_CHANNEL else new_pair_vectors()
    if VARIANT.KP == TILE:
        gl.warp_specialize(
            [
                (consumer, (CONSUMER, pipeline, work, arguments, 0, VARIANT)),
                (producer, (pipeline, gate_buffers, inputs, work, VARIANT)),
                (loader, (pipeline, gate_buffers, inputs, terms, o, first_stored, gate_vectors, work, VARIANT)),
            ],
            [4, 4],
            [AMPLE_REGISTERS, AMPLE_REGISTERS],
        )
    else:
        gl.warp_specialize(
            [
                (consumer, (CONSUMER, pipeline, work, arguments, 0, VARIANT)),
                (consumer, (CONSUMER, pipeline, work, arguments, 1, VARIANT)),
                (producer, (pipeline, gate_buffers, inputs, work, VARIANT)),
                (loader, (pipeline, gate_buffers, inputs, terms, o, first_stored, gate_vectors, work, VARIANT)),
            ],
            [4, 4, 4],
            [CONSUMER_REGISTERS, PRODUCER_REGISTERS, LOADER_REGISTERS],
        )


@gluon.jit(do_not_specialize=["sequences", "length"])
def fused_scan_kernel(
    inputs: TokenInputs,
    terms: CompactTerms,
    o: Strided,
    states: ScanStates,
    chunk_states: gl.tensor,
    segments: Segments,
    cu_seqlens: gl.tensor,
    sequences: gl.tensor,
    length: gl.tensor,
    VARIANT: gl.constexpr,
) -> None:
    """Scan every sequence or segment, but for those that lead."""
    if states.final is None and is_padding(segments, cu_seqlens, sequences, length, VARIANT):
        return
    work, exists = locate_work(segments, cu_seqlens, sequences, length, True, VARIANT)
    if segments is not None:
        exists &= ~(work.segment.summarised & (work.segment.before < segments.leads))
    if exists:
        run_warpgroups(inputs, terms, work, scan_consumer, (states, chunk_states, None), VARIANT, o)


@gluon.jit(do_not_specialize=["sequences", "length"])
def fused_summary_kernel(
    inputs: TokenInputs,
    without_queries: TokenInputs,  # Triton 3.6 can't make that record itself
    terms: CompactTerms,
    o: Strided,  # None unless segments lead, as are the next two
    states: ScanStates,
    chunk_states: gl.tensor,
    transitions: gl.tensor,
    offsets: gl.tensor,
    segments: Segments,
    cu_seqlens: gl.tensor,
    sequences: gl.tensor,
    length: gl.tensor,
    VARIANT: gl.constexpr,
) -> None:
    """Summarise segments. Where they lead (see `Segments`), scan each sequence's first one, and skip its last."""
    if is_padding(segments, cu_seqlens, sequences, length, VARIANT):
        return
    work, exists = locate_work(segments, cu_seqlens, sequences, length, False, VARIANT)
    if exists & work.segment.summarised & (work.segment.after >= segments.leads):
        if o is None or work.segment.before > 0:
            run_warpgroups(without_queries, terms, work, summary_consumer, (transitions, offsets), VARIANT)
        else:
            run_warpgroups(inputs, terms, work, scan_consumer, (states, chunk_states, offsets), VARIANT, o)
