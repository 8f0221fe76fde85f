"""A family's token-by-token form, for decoding: its two ops, the pool of states, and the plans."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._ops import add_op_namespace_prefix
from ..common import naive
from ..common.fused_recurrent import plan_steps
from ..common.inputs import SCHEMA, DeltaInputs
from ..utils.checks import INDICES, check_rank, check_shape, check_tensor, check_writable
from ..utils.launch import choose_kernels, runs_kernels
from ..utils.plans import Plans, Tensors, call_key
from .arguments import check_initial_state

PLANS = Plans()


class RecurrentOps(NamedTuple):
    fresh: Any
    in_place: Any


def define_recurrent_ops(name: str, step: naive.Step) -> RecurrentOps:
    @torch.library.custom_op(
        add_op_namespace_prefix(name),
        mutates_args=(),
        schema=f"(Tensor? initial_state, bool output_final_state, {SCHEMA}) -> (Tensor, Tensor)",
    )
    def fresh(initial_state: Tensor | None, output_final_state: bool, *fields: Any) -> tuple[Tensor, Tensor]:
        inputs = DeltaInputs(*fields)
        if not choose_kernels(name, *inputs.floats, initial_state):
            return inputs.reference(step, initial_state, output_final_state)[:2]
        plan, tensors = plan_steps(inputs, initial_state, None, None, False, output_final_state)
        o, final_state = plan.run(tensors)
        return o, final_state if output_final_state else inputs.new_final_state(False)

    @fresh.register_fake
    def _(initial_state: Tensor | None, output_final_state: bool, *fields: Any) -> tuple[Tensor, Tensor]:
        inputs = DeltaInputs(*fields)
        return inputs.v.new_empty(inputs.v.shape), inputs.new_final_state(output_final_state)

    @torch.library.custom_op(
        add_op_namespace_prefix(f"{name}_"),
        mutates_args=("pool",),
        schema=f"(Tensor(a!) pool, Tensor? slots, Tensor? accepted, {SCHEMA}) -> Tensor",
    )
    def in_place(pool: Tensor, slots: Tensor | None, accepted: Tensor | None, *fields: Any) -> Tensor:
        inputs = DeltaInputs(*fields)
        if choose_kernels(name, *inputs.floats, pool):
            plan, tensors = plan_steps(inputs, pool, slots, accepted, True, False)
            return plan.run(tensors)[0]
        slots = torch.arange(len(pool)) if slots is None else slots
        o = naive.pooled(step, inputs.finished(), inputs.sequences.ranges(), inputs.keys_first(pool), slots, accepted)
        return o.reshape(inputs.v.shape).to(inputs.v.dtype).contiguous()

    @in_place.register_fake
    def _(pool: Tensor, slots: Tensor | None, accepted: Tensor | None, *fields: Any) -> Tensor:
        v = DeltaInputs(*fields).v
        return v.new_empty(v.shape)

    return RecurrentOps(fresh, in_place)


def call_recurrent_ops(
    ops: RecurrentOps,
    tensors: Tensors,
    options: Hashable,
    checked_inputs: Callable[[], DeltaInputs],
    output_final_state: bool,
    inplace_final_state: bool | None,
) -> tuple[Tensor, Tensor | None]:
    """`tensors` are those of `DeltaInputs`, then the states, the slots and the accepted counts, all as they came.

    `options` holds whatever else `checked_inputs` reads. It is called only if there is no plan yet.
    """
    initial_state, slots, accepted = tensors[-3:]
    key = call_key(tensors, (options, output_final_state, inplace_final_state))
    in_place = slots is not None or bool(inplace_final_state)
    if key is not None and (plan := PLANS.get(key)):
        o, final_state = plan.run(tensors)
        if in_place and initial_state is not None:
            torch.autograd.graph.increment_version(initial_state)
        return o, initial_state if in_place else final_state

    inputs = checked_inputs()
    check_initial_state(inputs, initial_state, inputs.sequences.total if slots is None else None)
    check_slots(inputs, slots, accepted)
    if not in_place:
        o, final_state = ops.fresh(initial_state, bool(output_final_state), *inputs)
    elif initial_state is None:
        raise ValueError("ssm_state_indices and inplace_final_state need an initial_state to update, got None")
    elif inplace_final_state is not None and not inplace_final_state:
        raise ValueError("with ssm_state_indices, inplace_final_state must be True or None, got False")
    else:
        check_writable("initial_state", initial_state)
        o, final_state = ops.in_place(initial_state, slots, accepted, *inputs), initial_state
    if key is not None and key not in PLANS and runs_kernels(inputs.q):
        launch = plan_steps(inputs, initial_state, slots, accepted, in_place, bool(output_final_state))
        PLANS.remember(key, tensors, *launch)
    return o, final_state if in_place or output_final_state else None


def check_slots(inputs: DeltaInputs, slots: Tensor | None, accepted: Tensor | None) -> None:
    if slots is None:
        if accepted is not None:
            raise ValueError("num_accepted_tokens needs ssm_state_indices, got None")
        return
    count = inputs.sequences.total
    check_tensor("ssm_state_indices", slots, inputs.q.device, INDICES)
    check_rank("ssm_state_indices", slots, "[N] or [N, tokens]", 1, 2)
    check_shape("ssm_state_indices", slots, "[N] or [N, tokens]", (count, *slots.shape[1:]))
    needed = max(inputs.q.shape[1], 1) if inputs.cu_seqlens is None else 1
    if slots.ndim == 2 and slots.shape[1] < needed:
        raise ValueError(f"ssm_state_indices must have a column for each of {needed} tokens, got {slots.shape[1]}")
    if accepted is not None:
        check_tensor("num_accepted_tokens", accepted, inputs.q.device, INDICES)
        check_shape("num_accepted_tokens", accepted, "[N]", (count,))
