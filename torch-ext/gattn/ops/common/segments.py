"""*Segments*: the parts of a long sequence that the scan runs in parallel, when the heads alone don't fill the GPU.

The host picks the segment length from the shapes alone. Whether a packed sequence is long enough to be segmented is
decided on the device. Segments are indexed as chunks are (see `utils/sequences.py`).

A sequence is *summarised* if `summary.py` computes its segments' transitions and offsets. Each such segment has a *row*
in the tensors that hold summaries and boundary states. Packed sequence n's rows begin at
2 (start // segment length) + min(n, ends). They overlap no other sequence's, and short documents between the long ones
add no rows. With a leading segment only sequences of over two segments have rows, so the 2 becomes 1.5.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ..utils.card import H100
from ..utils.sequences import Sequences, locate_sequence, sequence_of_chunk
from .workspace import CHUNK

# The least segment length, in chunks. Below it, merging one more summary costs more than the shorter scan saves.
MIN_SEGMENT_CHUNKS = 16
# The fused forward's chunks take longer, since it builds their terms one after the other.
MIN_FUSED_SEGMENT_CHUNKS = 6
# The merge is serial, so with one or two heads and no limit it would outlast the scan.
MAX_SEGMENTS = 32
# The segment length decides the shapes of an op's results, which the compiler must know without asking a card.
MULTIPROCESSORS = H100.multiprocessors
# Summarising a segment and then scanning it takes about as long as scanning this many segments.
BREAK_EVEN = 3
# For `Segments.ends`.
EVERY_SEQUENCE = 2**30


class Segments(NamedTuple):
    length: int  # tokens in a segment: whole chunks
    longest: int  # a sequence of more tokens is segmented, and summarised
    ends: int  # this many sequences at each end of the batch are summarised even if they are not segmented
    # 1 if a segmented sequence's first segment *leads*: it is scanned while the next ones are summarised, and its end
    # state stands for its summary. The last one is not summarised. In reverse they swap. For the fused scans only.
    leads: int = 0

    def rows(self, sequences: Sequences) -> int:
        if sequences.cu_seqlens is None:
            return sequences.max_chunks(self.length)
        if self.leads:
            return 3 * (sequences.length // self.length) // 2
        return 2 * (sequences.length // self.length) + torch.sym_min(sequences.total, 2 * self.ends)


def plan_segments(
    sequences: Sequences, programs: int, ends: int, fused: bool = False, leads: bool = False
) -> Segments | None:
    """Segments that fill the card, given the scan's `programs` for one sequence. None if nothing is summarised."""
    count = torch.sym_max(MULTIPROCESSORS // (programs * torch.sym_max(sequences.batch, 1)), 1)
    count = torch.sym_min(count, MAX_SEGMENTS) + int(leads)
    least = min(MIN_SEGMENT_CHUNKS, MIN_FUSED_SEGMENT_CHUNKS) if fused else MIN_SEGMENT_CHUNKS
    tokens = CHUNK * torch.sym_max((sequences.length + CHUNK * count - 1) // (CHUNK * count), least)
    if ends:  # those summaries are needed anyway
        return Segments(tokens, tokens, ends)
    # A fused summary takes only as long as the scan. The merge and two more launches cost a few chunks.
    longest = torch.sym_max((BREAK_EVEN - 1) * tokens + CHUNK * least, 0) if fused else BREAK_EVEN * tokens
    if leads:
        longest = torch.sym_max(longest, 2 * tokens)
    return Segments(tokens, longest, 0, int(leads)) if sequences.length > longest else None


def count_segments(sequences: Sequences, segments: Segments | None) -> int:
    """The number of segment indices."""
    return sequences.total if segments is None else sequences.max_chunks(segments.length)


class Segment(NamedTuple):
    """As `locate_segment` finds it."""

    n: tl.tensor  # its sequence
    batch: tl.tensor
    start: tl.tensor
    count: tl.tensor  # of its tokens
    first_chunk: tl.tensor  # the index of its first chunk
    before: tl.tensor  # how many of the sequence's segments come before it
    after: tl.tensor  # and after it. One of the two is negative at an unused segment index
    summarised: tl.tensor
    row: tl.tensor


@triton.jit
def segments_of(
    n: tl.tensor, segments: Segments, cu_seqlens: tl.tensor, sequences: tl.tensor, length: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Sequence n's number of segments, whether it is summarised, and its first row."""
    _, start, count, row = locate_sequence(n, cu_seqlens, length, segments.length)
    if cu_seqlens is not None:
        whole = start // segments.length
        row = tl.where(segments.leads != 0, 3 * whole // 2, 2 * whole + tl.minimum(n, segments.ends))
    segmented = count > segments.longest
    summarised = segmented | (n < segments.ends) | (n >= sequences - segments.ends)
    return tl.where(segmented, tl.cdiv(count, segments.length), 1), summarised, row


@triton.jit
def locate_segment(
    index: tl.tensor,
    segments: Segments,
    cu_seqlens: tl.tensor,
    sequences: tl.tensor,
    length: tl.tensor,
    CHUNK: tl.constexpr,
) -> Segment:
    """The segment with the given index. Without `segments`, each sequence is one segment."""
    if segments is None:
        batch, start, count, first_chunk = locate_sequence(index, cu_seqlens, length, CHUNK)
        segment = Segment(index, batch, start, count, first_chunk, index * 0, index * 0, index < 0, index)
    else:
        n = sequence_of_chunk(index, cu_seqlens, sequences, length, segments.length)
        total, summarised, row = segments_of(n, segments, cu_seqlens, sequences, length)
        before = index - locate_sequence(n, cu_seqlens, length, segments.length)[3]
        after, skipped = total - 1 - before, before * segments.length
        batch, start, count, first_chunk = locate_sequence(n, cu_seqlens, length, CHUNK)
        count, first_chunk = tl.where(after == 0, count - skipped, segments.length), first_chunk + skipped // CHUNK
        segment = Segment(n, batch, start + skipped, count, first_chunk, before, after, summarised, row + before)
    return segment
