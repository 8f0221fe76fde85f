"""The arguments of the delta rules that have fla's fused options, KDA and the gated delta rule, as `DeltaInputs`."""

import math
import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..common.fused_recurrent import StepTensors
from ..common.inputs import DeltaInputs
from ..utils.checks import check_number, check_tensor
from .arguments import checked_tokens
from .family import Family


class Options(NamedTuple):
    """As the caller gave them."""

    scale: float | None
    use_qk_l2norm_in_kernel: bool
    use_gate_in_kernel: bool
    lower_bound: float | None
    use_beta_sigmoid_in_kernel: bool
    allow_neg_eigval: bool
    state_v_first: bool
    transpose_state_layout: bool | None
    chunk_size: int


def checked_inputs(
    family: Family,
    keys: dict[str, Any],
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    A_log: Tensor | None,
    dt_bias: Tensor | None,
    cu_seqlens: Tensor | None,
    options: Options,
) -> DeltaInputs:
    """`keys` is as for `checked_tokens`."""
    inputs, lower_bound = checked_tokens(family, keys, v, g, beta, cu_seqlens, options.scale), options.lower_bound
    if options.use_gate_in_kernel:
        if A_log is None and lower_bound is None:
            A_log = g.new_zeros(g.shape[2])  # a rate of 1
        A_log = flat_parameter("A_log", A_log, "HV", g.shape[2], g.device)
        symbol = "HV · K" if family.gating.per_channel else "HV"
        dt_bias = flat_parameter("dt_bias", dt_bias, symbol, math.prod(g.shape[2:]), g.device)
        if lower_bound is not None:
            lower_bound = check_number("lower_bound", lower_bound)
            if not -math.inf < lower_bound <= 0:
                raise ValueError(f"lower_bound must be finite and at most 0, got {lower_bound}")
        inputs = inputs._replace(A_log=A_log, dt_bias=dt_bias, lower_bound=lower_bound)
    elif (A_log is not None or dt_bias is not None) and not torch.compiler.is_compiling():
        warnings.warn("A_log and dt_bias have no effect without use_gate_in_kernel=True", stacklevel=3)
    if options.use_beta_sigmoid_in_kernel:
        inputs = inputs._replace(beta_sigmoid_scale=2.0 if options.allow_neg_eigval else 1.0)
    elif options.allow_neg_eigval:
        raise ValueError("allow_neg_eigval=True needs use_beta_sigmoid_in_kernel=True, got False")
    if options.state_v_first and options.transpose_state_layout is not None:
        raise ValueError("pass state_v_first or its old name transpose_state_layout, got both")
    if options.chunk_size not in family.chunk_sizes:
        raise ValueError(f"chunk_size must be {' or '.join(map(str, family.chunk_sizes))}, got {options.chunk_size}")
    values_first = bool(options.state_v_first or options.transpose_state_layout)
    return inputs._replace(normalize=bool(options.use_qk_l2norm_in_kernel), values_first=values_first)


def checked_step(family: Family, x: StepTensors, options: Options) -> DeltaInputs:
    return checked_inputs(family, {"q": x.q, "k": x.k}, x.v, x.g, x.beta, x.A_log, x.dt_bias, x.cu_seqlens, options)


def flat_parameter(name: str, x: Any, symbol: str, size: int, device: torch.device) -> Tensor | None:
    if x is None:
        return None
    check_tensor(name, x, device)
    if x.numel() != size:
        raise ValueError(f"{name} must have {symbol} = {size} elements, got shape {list(x.shape)}")
    return x if x.ndim == 1 else x.reshape(size)
