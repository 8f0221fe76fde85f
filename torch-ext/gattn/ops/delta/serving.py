"""A family's chunked form for servers: prefill from a pool of states, and the states before chosen tokens.

It has no backward. Documents are never joined here (see `joining.py`), since each has a state or positions of its own.
"""

from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..common.inputs import DeltaInputs
from ..common.states import StateIndices, locate_state
from ..common.workspace import CHUNK, TILE
from ..cp.exchange import ALONE
from ..utils.checks import INDICES, check_rank, check_shape, check_tensor, check_writable
from ..utils.launch import launch
from ..utils.op import Op
from ..utils.sequences import is_out_of_order, locate_chunk_in, sequence_of_chunk
from .arguments import check_initial_state
from .family import Family
from .forwards import start_forward
from .positions import fill_saved, mark_positions, new_saved_states
from .stages import run_forward

BLOCK = tl.constexpr(2048)  # elements of the output


class Serving:
    """The chunked call with `ssm_state_indices`, `state_positions` or both. The pool takes an op that mutates."""

    def __init__(self, family: Family) -> None:
        name = f"chunk_{family.name}"
        self.op = Op(
            f"{name}_at_positions",
            kernels=partial(run_kernels, family),
            reference=partial(run_reference, family),
            fake=new_results,
            eager=True,
            logged_as=name,
        )
        self.in_place_op = Op(
            f"{name}_",
            kernels=partial(update_with_kernels, family),
            reference=partial(update_with_reference, family),
            fake=lambda inputs, pool, state_indices, positions: new_results(inputs, pool, positions, False)[::2],
            mutates=["pool"],
            eager=True,
            logged_as=name,
        )

    def __call__(
        self,
        inputs: DeltaInputs,
        initial_state: Any,
        output_final_state: bool,
        cp_context: Any,
        state_indices: Any,
        positions: Any,
    ) -> tuple[Any, ...]:
        """o, the pool or the final states or None, and with `positions` the states before them."""
        check_arguments(inputs, initial_state, cp_context, state_indices, positions)
        if state_indices is None:
            o, final_state, saved = self.op(inputs, initial_state, positions, bool(output_final_state))
            return o, final_state if output_final_state else None, saved
        o, saved = self.in_place_op(inputs, initial_state, state_indices, positions)
        return (o, initial_state) if positions is None else (o, initial_state, saved)


def check_arguments(
    inputs: DeltaInputs, initial_state: Any, cp_context: Any, state_indices: Any, positions: Any
) -> None:
    if cp_context is not None:
        raise ValueError(
            f"with ssm_state_indices or state_positions, cp_context must be None, got {type(cp_context).__name__}"
        )
    count = inputs.sequences.total
    check_initial_state(inputs, initial_state, count if state_indices is None else None)
    if state_indices is not None:
        check_tensor("ssm_state_indices", state_indices, inputs.q.device, INDICES)
        check_shape("ssm_state_indices", state_indices, "[N]", (count,))
        if initial_state is None:
            raise ValueError("ssm_state_indices need an initial_state to update, got None")
        check_writable("initial_state", initial_state)
    if positions is not None:
        check_tensor("state_positions", positions, inputs.q.device, INDICES)
        check_rank("state_positions", positions, "[M]", 1)


def new_results(
    inputs: DeltaInputs, initial_state: Tensor | None, positions: Tensor | None, output_final_state: bool
) -> tuple[Tensor, Tensor, Tensor]:
    o = inputs.v.new_empty(inputs.v.shape)
    return o, inputs.new_final_state(output_final_state), new_saved_states(inputs, positions)


def run_kernels(
    family: Family, inputs: DeltaInputs, initial_state: Tensor | None, positions: Tensor, output_final_state: bool
) -> tuple[Tensor, Tensor, Tensor]:
    return run_stages(family, inputs, initial_state, None, positions, output_final_state)


def update_with_kernels(
    family: Family, inputs: DeltaInputs, pool: Tensor, state_indices: Tensor, positions: Tensor | None
) -> tuple[Tensor, Tensor]:
    sequences, indices = inputs.sequences, StateIndices(state_indices, state_indices.stride(0), pool.shape[0])
    o, _, saved = run_stages(family, inputs, pool, indices, positions, False)
    launch(zero_padding_kernel, sequences.max_chunks(CHUNK))(
        o, indices, *sequences.kernel_arguments, WIDTH=o.shape[2] * o.shape[3]
    )
    return o, saved


def run_stages(
    family: Family,
    inputs: DeltaInputs,
    initial_state: Tensor | None,
    indices: StateIndices | None,
    positions: Tensor | None,
    output_final_state: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    saves = None if positions is None or positions.shape[0] == 0 else mark_positions(inputs, positions, indices)
    forward = start_forward(family, inputs)
    o, final_state, _ = run_forward(family, forward, initial_state, output_final_state, ALONE, indices, saves)
    if saves is None:
        return o, final_state, new_saved_states(inputs, None)
    fill_saved(saves)
    return o, final_state, saves.states


def run_reference(
    family: Family,
    inputs: DeltaInputs,
    initial_state: Tensor | None,
    positions: Tensor | None,
    output_final_state: bool,
    padding: frozenset[int] = frozenset(),
) -> tuple[Tensor, Tensor, Tensor]:
    """`padding` has the numbers of the sequences that give zeros."""
    keep_every, ranges = None if positions is None else CHUNK, inputs.sequences.ranges()
    o, final_state, kept = inputs.reference(family.step, initial_state, output_final_state, keep_every)
    for n in padding:
        o.flatten(0, 1)[ranges[n].start : ranges[n].stop] = 0
    is_in_order, saved = inputs.sequences.is_in_order(), new_saved_states(inputs, positions)
    if positions is not None:
        starts = [(token, n) for n, tokens in enumerate(ranges) for token in tokens[::CHUNK]]
        before = {
            token: 0.0 if n in padding else state
            for (token, n), state in zip(starts, kept.flatten(0, 1), strict=True)
            if is_in_order
        }
        for row, position in enumerate(positions.tolist()):
            saved[row] = 0.0 if position < 0 else before.get(position, torch.nan)
    return o if is_in_order else o * torch.nan, final_state, saved


def update_with_reference(
    family: Family, inputs: DeltaInputs, pool: Tensor, state_indices: Tensor, positions: Tensor | None
) -> tuple[Tensor, Tensor]:
    rows = {n: row for n, row in enumerate(state_indices.tolist()) if 0 <= row < len(pool)}
    initial_state, ranges = inputs.new_final_state(True).zero_(), inputs.sequences.ranges()
    for n, row in rows.items():
        initial_state[n] = pool[row]
    padding = frozenset(range(len(ranges))).difference(rows)
    o, final_state, saved = run_reference(family, inputs, initial_state, positions, True, padding)
    for n, row in rows.items():
        if ranges[n]:
            pool[row] = final_state[n]
    return o, saved


@triton.jit(do_not_specialize=["sequences", "length"])
def zero_padding_kernel(
    o: tl.tensor,
    indices: StateIndices,
    cu_seqlens: tl.tensor,
    sequences: tl.tensor,
    length: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    """One chunk of the contiguous o [B, T, WIDTH], which is zeroed if its sequence is padding."""
    n = sequence_of_chunk(tl.program_id(0), cu_seqlens, sequences, length, TILE)
    batch, start, count = locate_chunk_in(n, tl.program_id(0), cu_seqlens, length, TILE)
    _, has_state = locate_state(indices, n)
    if has_state | (count <= 0):
        return
    if cu_seqlens is not None:
        count = tl.where(is_out_of_order(cu_seqlens, sequences, length), 0, count)  # then all of o stays NaN
    chunk = o + (batch.to(tl.int64) * length + start) * WIDTH
    for first in range(0, count * WIDTH, BLOCK):
        elements = first + tl.arange(0, BLOCK)
        tl.store(chunk + elements, 0.0, mask=elements < count * WIDTH)
