"""A family's token-by-token form, for decoding: its two ops, the pool of states, and the plans."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..common import naive
from ..common.fused_recurrent import StepTensors, plan_steps
from ..common.inputs import DeltaInputs
from ..utils.checks import INDICES, check_rank, check_shape, check_tensor, check_writable
from ..utils.op import Op
from ..utils.plans import Plan, if_as_given, planned
from .arguments import check_initial_state
from .family import Family


class Recurrent:
    """`checked_inputs(tensors, options)` is the family's own check. It is not called once a call has a plan."""

    def __init__(self, family: Family, checked_inputs: Callable[[StepTensors, Any], DeltaInputs]) -> None:
        name = f"fused_recurrent_{family.name}"
        self.family, self.checked_inputs = family, checked_inputs
        self.find_plan = planned(name)(self.make_plan)
        self.op = Op(
            name, kernels=partial(run_kernel, family), reference=partial(run_reference, family), fake=new_results
        )
        self.in_place_op = Op(
            f"{name}_",
            kernels=partial(update_with_kernel, family),
            reference=partial(update_with_reference, family),
            fake=lambda inputs, pool, state_indices, accepted: inputs.v.new_empty(inputs.v.shape),
            mutates=["pool"],
            logged_as=name,
        )

    def __call__(
        self, tensors: StepTensors, options: Hashable, output_final_state: bool, inplace_final_state: bool | None
    ) -> tuple[Tensor, Tensor | None]:
        state, in_place = tensors.initial_state, is_in_place(tensors, inplace_final_state)
        if plan := self.find_plan(tensors, options, output_final_state, inplace_final_state):
            o, final_state = plan.run(tensors)
            if in_place and state is not None:
                torch.autograd.graph.increment_version(state)
            return o, state if in_place else final_state
        inputs = self.checked(tensors, options, inplace_final_state)
        if in_place:
            return self.in_place_op(inputs, state, tensors.state_indices, tensors.accepted), state
        o, final_state = self.op(inputs, state, bool(output_final_state))
        return o, final_state if output_final_state else None

    def make_plan(
        self, tensors: StepTensors, options: Hashable, output_final_state: bool, inplace_final_state: bool | None
    ) -> Plan | None:
        inputs = self.checked(tensors, options, inplace_final_state)
        plan, launched = plan_steps(
            self.family.gating,
            inputs,
            tensors.initial_state,
            tensors.state_indices,
            tensors.accepted,
            in_place=is_in_place(tensors, inplace_final_state),
            output_final_state=bool(output_final_state),
        )
        return if_as_given(tensors, plan, launched)

    def checked(self, tensors: StepTensors, options: Hashable, inplace_final_state: bool | None) -> DeltaInputs:
        inputs, state = self.checked_inputs(tensors, options), tensors.initial_state
        check_initial_state(inputs, state, inputs.sequences.total if tensors.state_indices is None else None)
        check_state_indices(inputs, tensors.state_indices, tensors.accepted)
        if is_in_place(tensors, inplace_final_state):
            if state is None:
                raise ValueError("ssm_state_indices and inplace_final_state need an initial_state to update, got None")
            if inplace_final_state is not None and not inplace_final_state:
                raise ValueError("with ssm_state_indices, inplace_final_state must be True or None, got False")
            check_writable("initial_state", state)
        return inputs


def is_in_place(tensors: StepTensors, inplace_final_state: bool | None) -> bool:
    return tensors.state_indices is not None or bool(inplace_final_state)


def run_kernel(
    family: Family, inputs: DeltaInputs, initial_state: Tensor | None, output_final_state: bool
) -> tuple[Tensor, Tensor]:
    plan, tensors = plan_steps(family.gating, inputs, initial_state, output_final_state=output_final_state)
    o, final_state = plan.run_in_op(tensors)
    return o, final_state if output_final_state else inputs.new_final_state(False)


def run_reference(
    family: Family, inputs: DeltaInputs, initial_state: Tensor | None, output_final_state: bool
) -> tuple[Tensor, Tensor]:
    o, final_state, _ = inputs.reference(family.step, initial_state, output_final_state)
    return o, final_state


def new_results(inputs: DeltaInputs, initial_state: Tensor | None, output_final_state: bool) -> tuple[Tensor, Tensor]:
    return inputs.v.new_empty(inputs.v.shape), inputs.new_final_state(output_final_state)


def update_with_kernel(
    family: Family, inputs: DeltaInputs, pool: Tensor, state_indices: Tensor | None, accepted: Tensor | None
) -> Tensor:
    plan, tensors = plan_steps(family.gating, inputs, pool, state_indices, accepted, in_place=True)
    o, _ = plan.run_in_op(tensors)
    return o


def update_with_reference(
    family: Family, inputs: DeltaInputs, pool: Tensor, state_indices: Tensor | None, accepted: Tensor | None
) -> Tensor:
    state_indices = torch.arange(len(pool)) if state_indices is None else state_indices
    sequences = inputs.sequences.ranges()
    o = naive.pooled(family.step, inputs.finished(), sequences, inputs.keys_first(pool), state_indices, accepted)
    return o.reshape(inputs.v.shape).to(inputs.v.dtype).contiguous()


def check_state_indices(inputs: DeltaInputs, state_indices: Tensor | None, accepted: Tensor | None) -> None:
    if state_indices is None:
        if accepted is not None:
            raise ValueError("num_accepted_tokens needs ssm_state_indices, got None")
        return
    count = inputs.sequences.total
    check_tensor("ssm_state_indices", state_indices, inputs.q.device, INDICES)
    check_rank("ssm_state_indices", state_indices, "[N] or [N, tokens]", 1, 2)
    check_shape("ssm_state_indices", state_indices, "[N] or [N, tokens]", (count, *state_indices.shape[1:]))
    needed = max(inputs.q.shape[1], 1) if inputs.cu_seqlens is None else 1
    if state_indices.ndim == 2 and state_indices.shape[1] < needed:
        raise ValueError(
            f"ssm_state_indices must have a column for each of {needed} tokens, got {state_indices.shape[1]}"
        )
    if accepted is not None:
        check_tensor("num_accepted_tokens", accepted, inputs.q.device, INDICES)
        check_shape("num_accepted_tokens", accepted, "[N]", (count,))
