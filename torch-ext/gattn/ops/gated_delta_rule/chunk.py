"""The gated delta rule over many tokens: the interfaces."""

from typing import Any

from torch import Tensor

from ..cp.context import CPContext
from ..delta.chunk import call_chunk_op, define_chunk_op
from ..delta.options import Options, checked_inputs
from ..delta.serving import Serving
from ..delta.summary import define_summary_op
from .family import GATED_DELTA_RULE

chunk_op, summary_op = define_chunk_op(GATED_DELTA_RULE), define_summary_op(GATED_DELTA_RULE)
serving = Serving(GATED_DELTA_RULE)


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    cp_context: CPContext | None = None,
    *,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    chunk_size: int = 64,
    transpose_state_layout: bool | None = None,
    ssm_state_indices: Tensor | None = None,
    state_positions: Tensor | None = None,
) -> tuple[Any, ...]:
    """The gated delta rule for training and prefill. For each head and token, with a state S of shape [K, V]:

        S ← exp(g) S;   r = beta (v − Sᵀk);   S ← S + k rᵀ;   o = scale · Sᵀq

    Args:
        q, k: [B, T, H, K], with K from 16 to 256.
        v: [B, T, HV, V], with V from 16 to 256. HV is a multiple of H.
        g: [B, T, HV], the log gate, from 0 to −inf.
        beta: [B, T, HV].
        scale: K^−0.5 by default.
        initial_state: [N, HV, K, V], one for each sequence. Zero by default.
        output_final_state: whether to return the final states.
        use_qk_l2norm_in_kernel: scale q and k to unit length first.
        use_gate_in_kernel: g is raw. The log gate is −exp(A_log) softplus(g + dt_bias), with A_log and dt_bias [HV].
        use_beta_sigmoid_in_kernel: beta is a logit. With `allow_neg_eigval`, its sigmoid is doubled.
        state_v_first: all states are [..., V, K]. `transpose_state_layout` is its old name.
        cu_seqlens: [N + 1] boundaries of the sequences packed into one row. Tokens outside them give zeros.
        cp_context: from `build_cp_context`, as for `chunk_kda`.
        ssm_state_indices: [N]. It makes `initial_state` a pool, updated in place, as for `chunk_kda`. No backward.
        state_positions: [M] tokens. Also return the state before each, as for `chunk_kda`. No backward.
        cu_seqlens_cpu, chunk_indices, chunk_size: fla's tuning hints, ignored.

    Returns:
        o [B, T, HV, V] in q's type, and the fp32 final states or None. With `ssm_state_indices`, the pool itself.
        With `state_positions`, a third result: the fp32 states [M, HV, K, V].
    """
    fused = (use_qk_l2norm_in_kernel, use_gate_in_kernel, None, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    options = Options(scale, *fused, state_v_first, transpose_state_layout, chunk_size)
    inputs = checked_inputs(GATED_DELTA_RULE, {"q": q, "k": k}, v, g, beta, A_log, dt_bias, cu_seqlens, options)
    if ssm_state_indices is not None or state_positions is not None:
        return serving(inputs, initial_state, output_final_state, cp_context, ssm_state_indices, state_positions)
    return call_chunk_op(chunk_op, inputs, initial_state, output_final_state, cp_context)[:2]


def gated_delta_rule_summary(
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    scale: float | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    state_v_first: bool = False,
    transpose_state_layout: bool | None = None,
    chunk_size: int = 64,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """How each sequence acts on a state: S_out = transition @ S_in + offset. It has no backward.

    The arguments are `chunk_gated_delta_rule`'s. `scale` and `state_v_first` change nothing.

    Returns:
        transition [N, HV, K, K] and offset [N, HV, K, V], in fp32.
    """
    fused = (use_qk_l2norm_in_kernel, use_gate_in_kernel, None, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    options = Options(scale, *fused, state_v_first, transpose_state_layout, chunk_size)
    return summary_op(checked_inputs(GATED_DELTA_RULE, {"k": k}, v, g, beta, A_log, dt_bias, cu_seqlens, options))
