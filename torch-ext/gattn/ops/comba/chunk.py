"""Comba over many tokens: the interfaces."""

from typing import Any

from torch import Tensor

from ..cp.context import CPContext
from ..delta.chunk import call_chunk_op, define_chunk_op
from ..delta.serving import Serving
from ..delta.summary import define_summary_op
from .arguments import checked_inputs
from .family import COMBA

chunk_op, summary_op = define_chunk_op(COMBA), define_summary_op(COMBA)
serving = Serving(COMBA)


def chunk_comba(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    p: Tensor | None,
    g: Tensor,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    *,
    state_v_first: bool = False,
    cp_context: CPContext | None = None,
    ssm_state_indices: Tensor | None = None,
    state_positions: Tensor | None = None,
) -> tuple[Any, ...]:
    """Comba for training and prefill. For each head and token, with a state S of shape [K, V]:

        r = beta (v − Sᵀp);   S ← exp(g) S + k rᵀ;   o = scale · Sᵀq

    Args:
        q, k, p: [B, T, H, K], with K from 16 to 256. If p is None, k takes its place.
        v: [B, T, HV, V], with V from 16 to 256. HV is a multiple of H.
        g: [B, T, HV], the log gate, from 0 to −inf.
        beta: [B, T, HV]. 1 by default.
        scale: K^−0.5 by default.
        initial_state: [N, HV, K, V], one for each sequence. Zero by default.
        output_final_state: whether to return the final states.
        use_qk_l2norm_in_kernel: scale q, k and p to unit length first.
        cu_seqlens: [N + 1] boundaries of the sequences packed into one row. Tokens outside them give zeros.
        cu_seqlens_cpu: fla's tuning hint, ignored.
        state_v_first: all states are [..., V, K].
        cp_context: from `build_cp_context`, as for `chunk_kda`.
        ssm_state_indices: [N]. It makes `initial_state` a pool, updated in place, as for `chunk_kda`. No backward.
        state_positions: [M] tokens. Also return the state before each, as for `chunk_kda`. No backward.

    Returns:
        o [B, T, HV, V] in q's type, and the fp32 final states or None. With `ssm_state_indices`, the pool itself.
        With `state_positions`, a third result: the fp32 states [M, HV, K, V].
    """
    keys = {"q": q, "k": k, "p": p}
    inputs = checked_inputs(keys, v, g, beta, cu_seqlens, scale, use_qk_l2norm_in_kernel, state_v_first)
    if ssm_state_indices is not None or state_positions is not None:
        return serving(inputs, initial_state, output_final_state, cp_context, ssm_state_indices, state_positions)
    return call_chunk_op(chunk_op, inputs, initial_state, output_final_state, cp_context)[:2]


def comba_summary(
    k: Tensor,
    v: Tensor,
    p: Tensor | None,
    g: Tensor,
    beta: Tensor | None = None,
    *,
    scale: float | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    state_v_first: bool = False,
) -> tuple[Tensor, Tensor]:
    """How each sequence acts on a state: S_out = transition @ S_in + offset. It has no backward.

    The arguments are `chunk_comba`'s. `scale` and `state_v_first` change nothing.

    Returns:
        transition [N, HV, K, K] and offset [N, HV, K, V], in fp32.
    """
    return summary_op(checked_inputs({"k": k, "p": p}, v, g, beta, cu_seqlens, scale, use_qk_l2norm_in_kernel, False))
