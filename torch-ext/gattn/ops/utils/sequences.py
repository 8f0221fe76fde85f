"""Where each sequence and each chunk lies, for dense and packed (varlen) batches alike, with no host sync.

A *chunk index* numbers the chunks of the whole batch. Packed sequence n has the indices from `start // chunk + n` on.
That needs no prefix sum and no table of chunks, never overlaps the next sequence, and leaves at most one index unused
for each sequence. So a grid depends only on shapes. A program finds its sequence by a binary search in `cu_seqlens`.

The chunk size is an argument, so segments and the convolution's tiles of tokens are indexed by the same functions.

Boundaries are clamped to the tensor, so bad values in `cu_seqlens` cannot address memory outside it. Raising on those
that are out of order would take a sync, so they make every token's result NaN instead.
"""

import itertools
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from .launch import launch
from .tiles import dense


class Sequences(NamedTuple):
    """The sequences of a [batch, length, ...] tensor: its rows, or those that `cu_seqlens` packs into one row."""

    batch: int
    length: int
    cu_seqlens: torch.Tensor | None

    @classmethod
    def of(cls, x: torch.Tensor, cu_seqlens: torch.Tensor | None) -> "Sequences":
        return cls(x.shape[0], x.shape[1], dense(cu_seqlens))

    @property
    def total(self) -> int:
        return self.batch if self.cu_seqlens is None else self.cu_seqlens.shape[0] - 1

    @property
    def tokens(self) -> int:
        return self.batch * self.length

    @property
    def kernel_arguments(self) -> tuple[torch.Tensor | None, int, int]:
        """What kernels take as `cu_seqlens, sequences, length`. They list the two counts in `do_not_specialize`."""
        return self.cu_seqlens, self.total, self.length

    def max_chunks(self, chunk: int) -> int:
        """The number of chunk indices, with the unused ones."""
        if self.cu_seqlens is None:
            return self.batch * ((self.length + chunk - 1) // chunk)
        return self.length // chunk + self.total if self.total else 0

    def ranges(self) -> list[range]:
        """Each sequence's tokens, numbered through the whole batch. With packed input it syncs."""
        if self.cu_seqlens is None:
            return [range(n * self.length, (n + 1) * self.length) for n in range(self.batch)]
        return [range(*bounds) for bounds in itertools.pairwise(self.cu_seqlens.clamp(0, self.length).tolist())]

    def is_in_order(self) -> bool:
        """With packed input it syncs."""
        return all(tokens.start <= tokens.stop for tokens in self.ranges())

    def used_chunk_indices(self, chunk: int) -> list[int]:
        """The chunk indices of a packed batch that hold tokens, in order. It syncs."""
        return [
            tokens.start // chunk + n + index
            for n, tokens in enumerate(self.ranges())
            for index in range(-(-len(tokens) // chunk))
        ]

    def zero_gaps(self, *outputs: torch.Tensor) -> None:
        """Zero the tokens of contiguous [1, length, ...] tensors that lie before or after all packed sequences."""
        if self.cu_seqlens is not None and self.length:
            widths = tuple(x.numel() // self.length for x in outputs)
            launch(zero_gaps_kernel, min(self.length, 256))(outputs, widths, *self.kernel_arguments)


@triton.jit
def load_boundary(cu_seqlens: tl.tensor, n: tl.tensor, length: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(tl.load(cu_seqlens + n), 0), length).to(tl.int32)


@triton.jit
def locate_sequence(
    n: tl.tensor, cu_seqlens: tl.tensor, length: tl.tensor, CHUNK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Sequence n's batch row, first token, number of tokens and first chunk index."""
    if cu_seqlens is None:
        batch, start, count, chunk_index = n, n * 0, length, n * tl.cdiv(length, CHUNK)
    else:
        start = load_boundary(cu_seqlens, n, length)
        count = tl.maximum(load_boundary(cu_seqlens, n + 1, length) - start, 0)
        batch, chunk_index = n * 0, start // CHUNK + n
    return batch, start, count, chunk_index


@triton.jit
def search_sequences(
    index: tl.tensor,
    cu_seqlens: tl.tensor,
    sequences: tl.tensor,
    length: tl.tensor,
    UNIT: tl.constexpr,
    GAP: tl.constexpr,
) -> tl.tensor:
    """The last packed sequence n for which start // UNIT + GAP · n is at most `index`, or else the first."""
    low, high = sequences * 0, sequences
    while high - low > 1:
        middle = (low + high) // 2
        reached = load_boundary(cu_seqlens, middle, length) // UNIT + middle * GAP <= index
        low = tl.where(reached, middle, low)
        high = tl.where(reached, high, middle)
    return low


@triton.jit
def sequence_of_chunk(
    chunk_index: tl.tensor, cu_seqlens: tl.tensor, sequences: tl.tensor, length: tl.tensor, CHUNK: tl.constexpr
) -> tl.tensor:
    """The last sequence whose first chunk index is at most `chunk_index`."""
    if cu_seqlens is None:
        n = chunk_index // tl.cdiv(length, CHUNK)
    else:
        n = search_sequences(chunk_index, cu_seqlens, sequences, length, CHUNK, GAP=1)
    return n


@triton.jit
def sequence_of_token(token: tl.tensor, cu_seqlens: tl.tensor, sequences: tl.tensor, length: tl.tensor) -> tl.tensor:
    """The last sequence that starts at or before a token of the flattened batch, or else the first."""
    if cu_seqlens is None:
        n = (token // length).to(tl.int32)
    else:
        n = search_sequences(token, cu_seqlens, sequences, length, UNIT=1, GAP=0)
    return n


@triton.jit
def locate_chunk(
    chunk_index: tl.tensor, cu_seqlens: tl.tensor, sequences: tl.tensor, length: tl.tensor, CHUNK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A chunk's batch row, first token and number of tokens, which is at most 0 for an unused index."""
    n = sequence_of_chunk(chunk_index, cu_seqlens, sequences, length, CHUNK)
    return locate_chunk_in(n, chunk_index, cu_seqlens, length, CHUNK)


@triton.jit
def locate_chunk_in(
    n: tl.tensor, chunk_index: tl.tensor, cu_seqlens: tl.tensor, length: tl.tensor, CHUNK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """`locate_chunk`, for a chunk that is known to belong to sequence n."""
    batch, start, count, first_chunk = locate_sequence(n, cu_seqlens, length, CHUNK)
    skipped = (chunk_index - first_chunk) * CHUNK
    return batch, start + skipped, tl.where(skipped < 0, 0, tl.minimum(count - skipped, CHUNK))


@triton.jit
def head_major_row(
    head: tl.tensor, batch: tl.tensor, token: tl.tensor, cu_seqlens: tl.tensor, sequences: tl.tensor, length: tl.tensor
) -> tl.tensor:
    """A token's row in a [heads, all tokens, ...] workspace."""
    row = head.to(tl.int64)
    if cu_seqlens is None:
        row = row * sequences + batch
    return row * length + token


@triton.jit
def is_out_of_order(cu_seqlens: tl.tensor, sequences: tl.tensor, length: tl.tensor) -> tl.tensor:
    falls = tl.zeros((1024,), tl.int32)
    for first in range(0, sequences, 1024):
        n = tl.minimum(first + tl.arange(0, 1024), sequences - 1)
        falls |= (load_boundary(cu_seqlens, n + 1, length) < load_boundary(cu_seqlens, n, length)).to(tl.int32)
    return tl.max(falls) > 0


@triton.jit(do_not_specialize=["sequences", "length"])
def zero_gaps_kernel(
    outputs: tl.tuple, widths: tl.tuple, cu_seqlens: tl.tensor, sequences: tl.tensor, length: tl.tensor
) -> None:
    start = load_boundary(cu_seqlens, 0, length)
    is_bad = is_out_of_order(cu_seqlens, sequences, length)
    covered = tl.where(is_bad, 0, load_boundary(cu_seqlens, sequences, length) - start)
    filling = tl.where(is_bad, float("nan"), 0.0)
    for gap in range(tl.program_id(0), length - covered, tl.num_programs(0)):
        token = tl.where(gap < start, gap, gap + covered).to(tl.int64)
        for index in tl.static_range(len(outputs)):
            for first in range(0, widths[index], 1024):
                columns = first + tl.arange(0, 1024)
                tl.store(outputs[index] + token * widths[index] + columns, filling, mask=columns < widths[index])
