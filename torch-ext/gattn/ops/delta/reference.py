"""The PyTorch reference's gradients, and its context parallelism: what `stages` does, for CPU tensors."""

from typing import Any

import torch
from torch import Tensor

from ..common import naive
from ..common.inputs import DeltaInputs
from ..cp.exchange import Link, pass_gradient, pass_state
from ..utils.autograd import reference_gradients


def local_states(inputs: DeltaInputs, states: Tensor | None) -> Tensor:
    """A copy in fp32, or zeros, that a row from another rank can be written to."""
    copy = inputs.new_final_state(True)
    return copy.zero_() if states is None else copy.copy_(states)


def receive_state(
    step: naive.Step, inputs: DeltaInputs, initial_state: Tensor | None, link: Link
) -> tuple[Tensor, Tensor]:
    """The initial states with the one that arrives from the earlier ranks, and the transitions of the ranks crossed."""
    states = local_states(inputs, initial_state)
    keys_first = inputs.keys_first(states)
    transition, offset = naive.summaries(step, inputs.finished(), inputs.token_ranges()[-1:] or [range(0)])
    if link.ranks_after:
        offset += transition.double() @ keys_first[-1:].double()
    arriving, crossed = pass_state(link, torch.cat([transition, offset], 3))
    if arriving is not None:
        keys_first[:1] = arriving
    return states, crossed


def gradients(
    step: naive.Step, inputs: DeltaInputs, initial_state: Tensor | None, do: Tensor, d_final_state: Tensor | None
) -> list[Tensor]:
    def forward(initial_state: Tensor | None = None, **leaves: Any) -> tuple[Tensor, Tensor]:
        o, final_state, _ = inputs._replace(**leaves).reference(step, initial_state, True)
        return o, final_state

    return reference_gradients(forward, inputs.leaves(initial_state), (do, d_final_state))


def linked_gradients(
    step: naive.Step,
    inputs: DeltaInputs,
    states: Tensor,
    crossed: Tensor,
    do: Tensor,
    d_final_state: Tensor | None,
    link: Link,
) -> list[Tensor]:
    """`states` and `crossed` are those of `receive_state`."""
    d_final_state, offset = local_states(inputs, d_final_state), states.new_zeros(inputs.state_shape(1))
    if link.ranks_before:
        offset = gradients(step, inputs, states, do, d_final_state)[0][:1]
    arriving = pass_gradient(link, crossed, inputs.keys_first(offset))
    if arriving is not None:
        inputs.keys_first(d_final_state)[-1:] = arriving
    return gradients(step, inputs, states, do, d_final_state)
