"""The merge: a serial scan over summaries, s ← transition s + offset. Its interface, op and kernel.

It gives the state at each boundary between segments or shards. A program takes one sequence, one head and a narrow tile
of the state's columns, and loops over that sequence's summaries. It runs in full fp32, unless the summaries were made
with bf16 matmuls.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..common.segments import Segments, segments_of
from ..common.states import StateIndices, load_state, locate_state
from ..utils.card import current_card
from ..utils.checks import check_range, check_rank, check_shape, check_tensor
from ..utils.launch import launch
from ..utils.op import Op
from ..utils.sequences import Sequences
from ..utils.tiles import StridedState, side, state_pointers, strided_state, to_operand

# The state's columns are independent, and a chain is serial: narrow tiles give the card more programs to run at once.
COLUMN_BLOCK = 16
INNER_BLOCK = 32


def merge_summaries(
    transitions: Tensor, offsets: Tensor, initial_state: Tensor | None = None, *, reverse: bool = False
) -> Tensor:
    """The states at all boundaries of P consecutive segments, from their summaries. It has no backward.

        forward:  s[0] = initial_state,   s[i + 1] = transitions[i] s[i] + offsets[i]
        reverse:  s[P] = initial_state,   s[i] = transitions[i]ᵀ s[i + 1] + offsets[i]

    Args:
        transitions: [P, N, HV, K, K], with K up to 256.
        offsets: [P, N, HV, K, V].
        initial_state: [N, HV, K, V]. Zero by default.
        reverse: the form that carries gradients from the last boundary to the first.

    Returns:
        s [P + 1, N, HV, K, V] in fp32.
    """
    check_tensor("transitions", transitions, None)
    check_tensor("offsets", offsets, transitions.device)
    check_rank("offsets", offsets, "[P, N, HV, K, V]", 5)
    check_shape("transitions", transitions, "[P, N, HV, K, K]", (*offsets.shape[:4], offsets.shape[3]))
    check_range("the head size K", offsets.shape[3], 1, 256)
    if initial_state is not None:
        check_tensor("initial_state", initial_state, transitions.device)
        check_shape("initial_state", initial_state, "[N, HV, K, V]", offsets.shape[1:])
    return merge_op(transitions, offsets, initial_state, bool(reverse))


def new_states(transitions: Tensor, offsets: Tensor, initial_state: Tensor | None, reverse: bool) -> Tensor:
    return offsets.new_empty(offsets.shape[0] + 1, *offsets.shape[1:], dtype=torch.float32)


def run_kernel(transitions: Tensor, offsets: Tensor, initial_state: Tensor | None, reverse: bool) -> Tensor:
    states, steps = new_states(transitions, offsets, initial_state, reverse), len(offsets)
    passed, last = (states[1:], states[0]) if reverse else (states[:-1], states[-1])
    transitions, offsets, passed = (x.flatten(0, 1) for x in (transitions, offsets, passed))
    chains = Sequences(len(last), steps, None)
    merge(transitions, offsets, initial_state, passed, last, chains, None, range(len(last)), reverse)
    return states


def run_reference(transitions: Tensor, offsets: Tensor, initial_state: Tensor | None, reverse: bool) -> Tensor:
    states, steps = new_states(transitions, offsets, initial_state, reverse), len(offsets)
    states[-reverse] = 0 if initial_state is None else initial_state
    for step in reversed(range(steps)) if reverse else range(steps):
        matrix = transitions[step].double()
        carried = (matrix.mT if reverse else matrix) @ states[step + reverse].double()
        states[step + 1 - reverse] = carried + offsets[step]
    return states


merge_op = Op("merge_summaries", kernels=run_kernel, reference=run_reference, fake=new_states, eager=True)


def merged_states(transitions: Tensor, offsets: Tensor, initial_state: Tensor | None, reverse: bool) -> Tensor:
    """`merge_summaries`, for use inside another op."""
    return merge_op.run((transitions, offsets, initial_state, reverse), [transitions, offsets])


def merge(
    transitions: Tensor,
    offsets: Tensor | None,
    first: Tensor | None,
    passed: Tensor,
    last: Tensor | None,
    sequences: Sequences,
    segments: Segments | None,
    chosen: range,
    reverse: bool,
    indices: StateIndices | None = None,
    exact: bool = True,
) -> None:
    """Run a chain for each of the chosen sequences that is summarised. All tensors are [rows, HV, K, columns].

    `first` and `last` have a row for each chosen sequence: the states before and after its chain. The others have one
    for each step, and `passed` gets the state before it. Without `segments`, a sequence's steps are its tokens, and
    step i of sequence n has the row i N + n. `offsets` and `first` are zero if None. With `indices`, which has an
    entry for each chosen sequence, `first` is a pool. Unless `exact`, the matmuls may be in tf32.
    """
    heads, key_size, columns = passed.shape[1:]
    config = {"BK": min(side(key_size), INNER_BLOCK), "BV": COLUMN_BLOCK, "STAGES": None}
    if not exact and key_size <= 128:
        card = current_card()
        # Every program loads whole transitions, which takes the most time. So there are no more programs than SMs.
        block = COLUMN_BLOCK * (2 if heads * columns > COLUMN_BLOCK * card.multiprocessors else 1)
        config |= {"BV": block, "STAGES": card.first_fitting((227, 3), (99, 1)), "num_warps": block // 4}
    tensors = (transitions.mT if reverse else transitions, offsets, first, passed, last)
    launch(merge_kernel, len(chosen) * heads * triton.cdiv(columns, config["BV"]))(
        *(None if x is None else strided_state(x) for x in tensors),
        indices,
        chosen.start,
        segments,
        *sequences.kernel_arguments,
        REVERSE=reverse,
        HV=heads,
        K=key_size,
        V=columns,
        KP=side(key_size),
        **config,
    )


@triton.jit
def add_in_fp32(
    total: tl.tensor,
    transitions: StridedState,
    passed: StridedState,
    row: tl.tensor,
    head: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    K: tl.constexpr,
    V: tl.constexpr,
    BK: tl.constexpr,
) -> tl.tensor:
    """total + transition · state. A 256 × 256 transition fits no tile, so it reloads BK rows of the state at a time."""
    for first in range(0, K, BK):
        inner = first + tl.arange(0, BK)
        matrix = load_state(transitions, row, head, keys, inner[None, :], (keys < K) & (inner < K)[None, :])
        rows = load_state(passed, row, head, inner[:, None], values, (inner < K)[:, None] & (values < V))
        total = tl.dot(matrix, rows, total, input_precision="ieee")
    return total


@triton.jit
def times_transition(
    state: tl.tensor, transitions: StridedState, row: tl.tensor, head: tl.tensor, keys: tl.tensor, K: tl.constexpr
) -> tl.tensor:
    """Sᵀ transitionᵀ. As in the scan, only the state's change is rounded.

    The tensor cores truncate the transition to tf32. What that takes from its diagonal is put back in fp32.
    """
    inner = tl.arange(0, state.shape[1])[:, None]
    matrix = load_state(transitions, row, head, keys, inner, (keys < K) & (inner < K))
    diagonal, rounded = load_state(transitions, row, head, keys, keys, keys < K), to_operand(state, tl.float32)
    truncated = (diagonal.to(tl.int32, bitcast=True) & -0x2000).to(tl.float32, bitcast=True)
    return (tl.dot(rounded, matrix) - rounded * truncated) + state * diagonal


@triton.jit(do_not_specialize=["first_chosen", "sequences", "length"])
def merge_kernel(
    transitions: StridedState,
    offsets: StridedState,
    first: StridedState,
    passed: StridedState,
    last: StridedState,
    indices: StateIndices,
    first_chosen: tl.tensor,
    segments: Segments,
    cu_seqlens: tl.tensor,
    sequences: tl.tensor,
    length: tl.tensor,
    REVERSE: tl.constexpr,
    HV: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    KP: tl.constexpr,
    BK: tl.constexpr,
    BV: tl.constexpr,
    STAGES: tl.constexpr,  # None for full fp32
) -> None:
    value_tiles: tl.constexpr = (V + BV - 1) // BV
    program, value_tile = tl.program_id(0) // value_tiles, tl.program_id(0) % value_tiles
    chain, head = program // HV, program % HV
    if segments is None:
        steps, first_row, row_stride = length, first_chosen + chain, sequences
    else:
        steps, summarised, first_row = segments_of(first_chosen + chain, segments, cu_seqlens, sequences, length)
        row_stride = 1
        if not summarised:
            return
    keys, values = tl.arange(0, KP), value_tile * BV + tl.arange(0, BV)
    keys, values = keys[:, None], values[None, :]
    in_state = (keys < K) & (values < V)

    source, exists = locate_state(indices, chain)
    state = load_state(first, source, head, keys, values, in_state & exists)
    skipped = 0 if segments is None else segments.leads
    if skipped != 0:  # a leading segment's offset is the state after it
        state = load_state(offsets, first_row, head, keys, values, in_state)
    stop, row_step = steps - 1 if last is None else steps, -row_stride if REVERSE else row_stride
    first_row = first_row + tl.cast(steps - 1 if REVERSE else 0, tl.int64) * row_stride
    # Loaded a step ahead by hand. Triton's pipeline would transpose it into shared memory, four bytes at a time.
    next_offset = load_state(offsets, first_row + skipped * row_step, head, keys, values, in_state & (skipped < stop))
    for step in tl.range(skipped, stop, num_stages=STAGES):
        row, offset = first_row + tl.cast(step, tl.int64) * row_step, next_offset
        tl.store(state_pointers(passed, row, head, keys, values), state, mask=in_state)
        next_offset = load_state(offsets, row + row_step, head, keys, values, in_state & (step + 1 < stop))
        if STAGES is None:
            tl.debug_barrier()  # orders that store before the loads of `passed`, which other threads do
            state = add_in_fp32(offset, transitions, passed, row, head, keys, values, K, V, BK)
        else:
            state = offset + times_transition(state.T, transitions, row, head, keys.T, K).T
    if last is not None:
        tl.store(state_pointers(last, chain, head, keys, values), state, mask=in_state)
    else:
        row = first_row + tl.cast(stop, tl.int64) * row_step
        tl.store(state_pointers(passed, row, head, keys, values), state, mask=in_state & (steps > 0))
