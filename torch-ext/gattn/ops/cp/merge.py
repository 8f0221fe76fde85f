"""The merge: a serial scan over summaries, s ← transition s + offset. Its interface, op and kernel.

It gives the state at each boundary between segments or shards. A program takes one sequence, one head and a narrow tile
of the state's columns, and loops over that sequence's summaries. It runs in full fp32, unless the summaries were made
with bf16 matmuls.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..common.segments import Segments
from ..common.states import StateIndices, load_state
from ..utils.card import current_card
from ..utils.checks import check_range, check_rank, check_shape, check_tensor
from ..utils.hopper import gluon_for_hopper
from ..utils.launch import launch
from ..utils.op import Op
from ..utils.sequences import Sequences
from ..utils.stage import Stage, portable
from ..utils.tiles import StridedState, side, state_pointers, strided_state, to_operand
from .chain import count_chains, load_first_state, locate_chain, store_last_state, with_exact_diagonal

# The state's columns are independent, and a chain is serial: narrow tiles give the card more programs to run at once.
COLUMN_BLOCK = 16
INNER_BLOCK = 32

# A kernel, the transitions as it takes them, and its launch config.
MergeLaunch = tuple[Any, StridedState | Tensor, dict[str, Any]]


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
    entry for each chosen sequence, `first` is a pool. Unless `exact`, the matmuls may be in tf32, and the summaries
    must be contiguous.
    """
    heads, key_size, columns = passed.shape[1:]
    if exact or key_size > 128:
        kernel, matrices, config = in_triton(transitions, reverse, COLUMN_BLOCK, stages=None)
    else:
        assert transitions.is_contiguous() and (offsets is None or offsets.is_contiguous())
        kernel, matrices, config = TF32_MERGE.choose(transitions, passed, reverse)
    launch(kernel, count_chains(chosen, sequences, segments) * heads * triton.cdiv(columns, config["BV"]))(
        matrices,
        *(None if x is None else strided_state(x) for x in (offsets, first, passed, last)),
        indices,
        chosen.start,
        segments,
        *sequences.kernel_arguments,
        HV=heads,
        K=key_size,
        V=columns,
        KP=side(key_size),
        **config,
    )


def in_triton(transitions: Tensor, reverse: bool, block: int, stages: int | None) -> MergeLaunch:
    config = {"BK": min(side(transitions.shape[3]), INNER_BLOCK), "BV": block, "STAGES": stages, "REVERSE": reverse}
    return merge_kernel, strided_state(transitions.mT if reverse else transitions), config | {"num_warps": block // 4}


def tf32_block(passed: Tensor, blocks: tuple[int, ...]) -> int:
    """The narrowest column block that gives a sequence no more programs than SMs. Each loads whole transitions."""
    _, heads, _, columns = passed.shape
    return next((block for block in blocks if heads * columns <= block * current_card().multiprocessors), blocks[-1])


def tf32_in_triton(transitions: Tensor, passed: Tensor, reverse: bool) -> MergeLaunch:
    stages = current_card().first_fitting((227, 3), (99, 1))
    return in_triton(transitions, reverse, tf32_block(passed, (16, 32)), stages)


def tf32_in_gluon(transitions: Tensor, passed: Tensor, reverse: bool) -> MergeLaunch:
    from .merge_sm90 import merge_sm90_kernel

    block = tf32_block(passed, (8, 16, 32))
    config = {"BV": block, "STAGES": 3 if block < 32 else 2, "num_warps": side(passed.shape[2]) // 16}
    return merge_sm90_kernel, transitions, config


def unmet_gluon_need(transitions: Tensor, passed: Tensor, reverse: bool) -> str | None:
    if reverse:
        return "the forward direction, since a wgmma can't transpose tf32"
    key_size, columns = passed.shape[2:]
    return (
        None if key_size >= 64 and key_size % 16 == columns % 16 == 0 else "K from 64 on, and K and V multiples of 16"
    )


TF32_MERGE = Stage("The merge", gluon_for_hopper(tf32_in_gluon, unmet_gluon_need), portable(tf32_in_triton))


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
    """Sᵀ transitionᵀ, in tf32."""
    inner = tl.arange(0, state.shape[1])[:, None]
    matrix = load_state(transitions, row, head, keys, inner, (keys < K) & (inner < K))
    diagonal, rounded = load_state(transitions, row, head, keys, keys, keys < K), to_operand(state, tl.float32)
    return with_exact_diagonal(tl.dot(rounded, matrix), diagonal, state, rounded)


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
    chain, summarised = locate_chain(program, first_chosen, segments, cu_seqlens, sequences, length, HV, REVERSE)
    if not summarised:
        return
    keys, values = tl.arange(0, KP), value_tile * BV + tl.arange(0, BV)
    keys, values = keys[:, None], values[None, :]
    in_state = (keys < K) & (values < V)

    state = load_first_state(chain, first, offsets, indices, segments, keys, values, in_state)
    head, stop = chain.head, chain.steps - 1 if last is None else chain.steps
    # Loaded a step ahead by hand. Triton's pipeline would transpose it into shared memory, four bytes at a time.
    next_offset = load_state(offsets, chain.row, head, keys, values, in_state & (stop > 0))
    for step in tl.range(stop, num_stages=STAGES):
        row, offset = chain.row + chain.row_step * step, next_offset
        tl.store(state_pointers(passed, row, head, keys, values), state, mask=in_state)
        next_offset = load_state(offsets, row + chain.row_step, head, keys, values, in_state & (step + 1 < stop))
        if STAGES is None:
            tl.debug_barrier()  # orders that store before the loads of `passed`, which other threads do
            state = add_in_fp32(offset, transitions, passed, row, head, keys, values, K, V, BK)
        else:
            state = offset + times_transition(state.T, transitions, row, head, keys.T, K).T
    store_last_state(chain, state, passed, last, keys, values, in_state)
