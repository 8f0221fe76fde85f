"""The merge: a serial scan over summaries, s ← transition s + offset, in full fp32. Its interface, op and kernel.

It gives the state at each boundary between segments or shards. A program takes one sequence, one head and a tile of 16
columns of the state [K, V], and loops over that sequence's summaries.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..common.segments import Segments, segments_of
from ..common.states import StateIndices, load_state, locate_state
from ..utils.checks import check_range, check_rank, check_shape, check_tensor
from ..utils.launch import launch
from ..utils.op import Op
from ..utils.sequences import Sequences
from ..utils.tiles import StridedState, side, state_pointers, strided_state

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
) -> None:
    """Run a chain for each of the chosen sequences that is summarised. All tensors are [rows, HV, K, columns].

    `first` and `last` have a row for each chosen sequence: the states before and after its chain. The others have one
    for each step, and `passed` gets the state before it. Without `segments`, a sequence's steps are its tokens, and
    step i of sequence n has the row i N + n. `offsets` and `first` are zero if None. With `indices`, which has an
    entry for each chosen sequence, `first` is a pool.
    """
    heads, key_size, columns = passed.shape[1:]
    tensors = (transitions.mT if reverse else transitions, offsets, first, passed, last)
    launch(merge_kernel, len(chosen) * heads * triton.cdiv(columns, COLUMN_BLOCK))(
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
        BK=min(side(key_size), INNER_BLOCK),
        BV=COLUMN_BLOCK,
    )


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
) -> None:
    """A 256 × 256 transition fits no tile, so the matmul loops over K, reloading BK rows of the state from `passed`."""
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
    keys, values = tl.arange(0, KP)[:, None], value_tile * BV + tl.arange(0, BV)[None, :]
    in_state = (keys < K) & (values < V)

    source, exists = locate_state(indices, chain)
    state = load_state(first, source, head, keys, values, in_state & exists)
    for step in range(steps):
        row = first_row + tl.cast(steps - 1 - step if REVERSE else step, tl.int64) * row_stride
        tl.store(state_pointers(passed, row, head, keys, values), state, mask=in_state)
        tl.debug_barrier()  # orders that store before the loads of `passed` below, which other threads do
        state = load_state(offsets, row, head, keys, values, in_state)
        for offset in range(0, K, BK):
            inner = offset + tl.arange(0, BK)
            matrix = load_state(transitions, row, head, keys, inner[None, :], (keys < K) & (inner < K)[None, :])
            rows = load_state(passed, row, head, inner[:, None], values, (inner < K)[:, None] & (values < V))
            state = tl.dot(matrix, rows, state, input_precision="ieee")
    if last is not None:
        tl.store(state_pointers(last, chain, head, keys, values), state, mask=in_state)
