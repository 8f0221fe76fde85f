"""The gated delta rule one token after another, for decoding: the interface."""

from functools import partial

from torch import Tensor

from ..common.fused_recurrent import StepTensors
from ..delta.options import Options, checked_step
from ..delta.recurrent import Recurrent
from ..utils.checks import check_tensor
from .family import GATED_DELTA_RULE

recurrent = Recurrent(GATED_DELTA_RULE, partial(checked_step, GATED_DELTA_RULE))


def fused_recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    gk: None = None,
    gv: None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    *,
    ssm_state_indices: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    inplace_final_state: bool | None = None,
    transpose_state_layout: bool | None = None,
    chunk_size: int = 64,
    cu_seqlens_cpu: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The gated delta rule for a few tokens a sequence, with no backward.

    The arguments are `chunk_gated_delta_rule`'s, and those of `fused_recurrent_kda`'s pool of states. As in fla, g is 0
    and beta is 1 by default. fla's gates for each channel, `gk` and `gv`, must be None.

    Returns:
        o [B, T, HV, V] in q's type, and the fp32 final states or None. In place, `initial_state` itself.
    """
    if gk is not None:
        raise ValueError(
            "gk must be None: pass beta by name, and a gate for each key channel as g to fused_recurrent_kda"
        )
    if gv is not None:
        raise ValueError("gv must be None, got a gate for each value channel, which no delta rule here has")
    if g is None and use_gate_in_kernel:
        raise ValueError("use_gate_in_kernel=True needs the raw gate g, got None")
    if g is None or beta is None:
        check_tensor("v", v, None)
        g, beta = v.new_zeros(v.shape[:3]) if g is None else g, v.new_ones(v.shape[:3]) if beta is None else beta
    fused = (use_qk_l2norm_in_kernel, use_gate_in_kernel, None, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    options = Options(scale, *fused, state_v_first, transpose_state_layout, chunk_size)
    tensors = StepTensors(
        q,
        k,
        v,
        g,
        beta,
        A_log=A_log,
        dt_bias=dt_bias,
        cu_seqlens=cu_seqlens,
        initial_state=initial_state,
        state_indices=ssm_state_indices,
        accepted=num_accepted_tokens,
    )
    return recurrent(tensors, options, output_final_state, inplace_final_state)
