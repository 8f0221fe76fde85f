"""Comba's arguments as `DeltaInputs`."""

from typing import Any

import torch
from torch import Tensor

from ..common.inputs import DeltaInputs
from ..delta.arguments import checked_tokens
from ..utils.checks import check_tensor
from .family import COMBA


def default_beta(beta: Tensor | None, g: Any) -> Tensor:
    if beta is not None:
        return beta
    check_tensor("g", g, None)
    return torch.ones_like(g)


def checked_inputs(
    keys: dict[str, Any],
    v: Tensor,
    g: Tensor,
    beta: Tensor | None,
    cu_seqlens: Tensor | None,
    scale: float | None,
    use_qk_l2norm_in_kernel: bool,
    state_v_first: bool,
) -> DeltaInputs:
    """`keys` is as for `checked_tokens`, and has p. As in fla, k stands in for a p of None, and 1 for a beta."""
    keys = {**keys, "p": keys["k"]} if keys["p"] is None else keys
    inputs = checked_tokens(COMBA, keys, v, g, default_beta(beta, g), cu_seqlens, scale)
    return inputs._replace(normalize=bool(use_qk_l2norm_in_kernel), values_first=bool(state_v_first))
