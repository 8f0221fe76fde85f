"""The checks that the delta rules share."""

from typing import Any

import torch
from torch import Tensor

from ..common.inputs import DeltaInputs
from ..utils.checks import check_number, check_packing, check_range, check_rank, check_shape, check_tensor
from ..utils.invariance import is_batch_invariant
from .family import Family


def checked_tokens(
    family: Family,
    keys: dict[str, Any],
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    cu_seqlens: Tensor | None,
    scale: float | None,
) -> DeltaInputs:
    """The inputs with every option off. `keys` holds, by name: k, q unless this is a summary, and any p."""
    lead, tensors = "q" if "q" in keys else "k", {**keys, "v": v}
    check_tensor(lead, keys[lead], None)
    device = keys[lead].device
    for name, x in {**tensors, "g": g, "beta": beta}.items():
        check_tensor(name, x, device)
    tensors = in_one_type(tensors)
    q, v = tensors[lead], tensors["v"]

    check_rank(lead, q, "[B, T, H, K]", 4)
    check_rank("v", v, "[B, T, HV, V]", 4)
    (batch, length, heads, key_size), (_, _, value_heads, value_size) = q.shape, v.shape
    for name, x in keys.items():
        check_shape(name, x, "[B, T, H, K]", q.shape)
    check_shape("v", v, "[B, T, HV, V]", (batch, length, value_heads, value_size))
    if heads == 0 or value_heads == 0 or value_heads % heads:
        raise ValueError(f"v's heads must be a positive multiple of {lead}'s {heads}, got {value_heads}")
    if family.gating.per_channel:
        check_shape("g", g, "[B, T, HV, K]", (batch, length, value_heads, key_size))
    else:
        check_shape("g", g, "[B, T, HV]", (batch, length, value_heads))
    check_shape("beta", beta, "[B, T, HV]", (batch, length, value_heads))
    check_range(f"{lead}'s head size K", key_size, 16, 256)
    check_range("v's head size V", value_size, 16, 256)
    check_packing(cu_seqlens, lead, q)
    return DeltaInputs(
        q,
        tensors["k"],
        v,
        g,
        beta,
        tensors.get("p"),
        A_log=None,
        dt_bias=None,
        cu_seqlens=cu_seqlens,
        scale=key_size**-0.5 if scale is None else check_number("scale", scale),
        lower_bound=None,
        beta_sigmoid_scale=None,
        normalize=False,
        values_first=False,
        invariant=is_batch_invariant(),
    )


def in_one_type(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Autocast leaves some results, such as a normalisation's, in fp32. They take the others' type."""
    types, device = [x.dtype for x in tensors.values()], tensors["v"].device
    if len(set(types)) == 1:
        return tensors
    if not torch.is_autocast_enabled(device.type):
        raise TypeError(f"{listed(list(tensors))} must have one dtype, got {listed([str(each) for each in types])}")
    narrow = set(types) - {torch.float32}
    dtype = narrow.pop() if len(narrow) == 1 else torch.get_autocast_dtype(device.type)
    return {name: x.to(dtype) for name, x in tensors.items()}


def listed(words: list[str]) -> str:
    return f"{', '.join(words[:-1])} and {words[-1]}"


def check_initial_state(inputs: DeltaInputs, state: Any, count: int | None) -> None:
    """There must be `count` states, or for a pool any number."""
    if state is not None:
        layout = "[N, HV, V, K]" if inputs.values_first else "[N, HV, K, V]"
        check_tensor("initial_state", state, inputs.q.device)
        check_rank("initial_state", state, layout, 4)
        check_shape("initial_state", state, layout, inputs.state_shape(state.shape[0] if count is None else count))
