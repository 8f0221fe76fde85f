"""What a layer keeps of the tokens that it has seen."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..ops.utils.checks import check_shape, check_tensor


class DeltaState(NamedTuple):
    """A row for each of N sequences. Zeros are the state before the first token."""

    recurrent: Tensor  # [N, HV, V, K] in fp32: the delta rule's state, values first
    conv: Tensor  # [N, 2 H K + HV V, W]: the last W inputs of q's, k's and v's convolutions. W is 0 without them


def check_state(
    state: Any, recurrent_shape: tuple[int, ...], conv_shape: tuple[int, ...], device: torch.device
) -> None:
    if not isinstance(state, DeltaState):
        raise TypeError(f"state must be a gattn.nn.DeltaState or None, got {type(state).__name__}")
    check_tensor("state.recurrent", state.recurrent, device)
    check_shape("state.recurrent", state.recurrent, "[N, HV, V, K]", recurrent_shape)
    check_tensor("state.conv", state.conv, device)
    check_shape("state.conv", state.conv, "[N, 2 H K + HV V, W]", conv_shape)
