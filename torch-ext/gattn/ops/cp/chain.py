"""What the merge's Triton and Gluon kernels share: a program's chain of summaries, and the states at its ends."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..common.segments import Segments, segments_of
from ..common.states import StateIndices, load_state, locate_state
from ..utils.sequences import Sequences, load_boundary, sequence_of_token
from ..utils.tiles import StridedState, state_pointers


class Chain(NamedTuple):
    n: tl.tensor  # among the chosen sequences
    head: tl.tensor
    row: tl.tensor  # of the first step to run
    row_step: tl.tensor  # from one step's row to the next
    steps: tl.tensor  # the number of rows from that one on


def count_chains(chosen: range, sequences: Sequences, segments: Segments | None) -> int:
    """Without `ends`, all sequences are chosen and only the long ones are summarised. Few of those fit a packed row."""
    if segments is None or sequences.cu_seqlens is None or segments.ends:
        return len(chosen)
    return min(len(chosen), sequences.length // segments.longest + 1)


@triton.jit
def sequence_of_chain(
    number: tl.tensor, segments: Segments, cu_seqlens: tl.tensor, sequences: tl.tensor, length: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """For a number below `count_chains`: its place among the chosen sequences, and whether it has one.

    Every long sequence holds a token whose position is a multiple of `longest`. The first such multiple numbers it.
    """
    n, exists = number, number >= 0
    if cu_seqlens is not None and (segments.ends == 0) & (sequences > length // segments.longest + 1):
        n = sequence_of_token(number * segments.longest, cu_seqlens, sequences, length)
        exists = tl.cdiv(load_boundary(cu_seqlens, n, length), segments.longest) == number
    return n, exists


@triton.jit
def locate_chain(
    program: tl.tensor,
    first_chosen: tl.tensor,
    segments: Segments,
    cu_seqlens: tl.tensor,
    sequences: tl.tensor,
    length: tl.tensor,
    HV: tl.constexpr,
    REVERSE: tl.constexpr,
) -> tuple[Chain, tl.tensor]:
    """The chain, and whether its sequence is summarised. It starts after a leading segment."""
    n, head = program // HV, program % HV
    if segments is None:
        steps, summarised, row, row_step = length, n >= 0, first_chosen + n, sequences
    else:
        n, exists = sequence_of_chain(n, segments, cu_seqlens, sequences, length)
        steps, summarised, row = segments_of(first_chosen + n, segments, cu_seqlens, sequences, length)
        summarised &= exists
        steps, row, row_step = steps - segments.leads, row if REVERSE else row + segments.leads, 1
    row, row_step = tl.cast(row, tl.int64), tl.cast(row_step, tl.int64)
    if REVERSE:
        row, row_step = row + (steps - 1) * row_step, -row_step
    return Chain(n, head, row, row_step, steps), summarised


@triton.jit
def load_first_state(
    chain: Chain,
    first: StridedState,
    offsets: StridedState,
    indices: StateIndices,
    segments: Segments,
    keys: tl.tensor,
    values: tl.tensor,
    mask: tl.tensor,
) -> tl.tensor:
    source, exists = locate_state(indices, chain.n)
    state = load_state(first, source, chain.head, keys, values, mask & exists)
    if segments is not None and segments.leads != 0:  # a leading segment's offset is the state after it
        state = load_state(offsets, chain.row - chain.row_step, chain.head, keys, values, mask)
    return state


@triton.jit
def store_last_state(
    chain: Chain,
    state: tl.tensor,
    passed: StridedState,
    last: StridedState,
    keys: tl.tensor,
    values: tl.tensor,
    mask: tl.tensor,
) -> None:
    """Without `last`, the chain stops before its last step."""
    if last is not None:
        tl.store(state_pointers(last, chain.n, chain.head, keys, values), state, mask=mask)
    else:
        row = chain.row + (chain.steps - 1) * chain.row_step
        tl.store(state_pointers(passed, row, chain.head, keys, values), state, mask=mask & (chain.steps > 0))


@triton.jit
def with_exact_diagonal(product: tl.tensor, diagonal: tl.tensor, state: tl.tensor, rounded: tl.tensor) -> tl.tensor:
    """transition · state, from a tf32 matmul with `rounded`. As in the scan, only the state's change is rounded.

    The tensor cores truncate the transition to tf32. What that takes from its diagonal is put back in fp32.
    """
    truncated = (diagonal.to(tl.int32, bitcast=True) & -0x2000).to(tl.float32, bitcast=True)
    return (product - rounded * truncated) + state * diagonal
