"""Comba one token after another, for decoding: the interface."""

from torch import Tensor

from ..common.fused_recurrent import StepTensors
from ..common.inputs import DeltaInputs
from ..delta.recurrent import Recurrent
from .arguments import checked_inputs, default_beta
from .family import COMBA


def checked(x: StepTensors, options: tuple[float | None, bool, bool]) -> DeltaInputs:
    return checked_inputs({"q": x.q, "k": x.k, "p": x.p}, x.v, x.g, x.beta, x.cu_seqlens, *options)


recurrent = Recurrent(COMBA, checked)


def fused_recurrent_comba(
    q: Tensor,
    k: Tensor,
    p: Tensor | None,
    v: Tensor,
    g: Tensor,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    *,
    state_v_first: bool = False,
    ssm_state_indices: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    inplace_final_state: bool | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Comba for a few tokens a sequence, with no backward. As in fla, p comes before v here.

    The arguments are `chunk_comba`'s, and those of `fused_recurrent_kda`'s pool of states.

    Returns:
        o [B, T, HV, V] in q's type, and the fp32 final states or None. In place, `initial_state` itself.
    """
    p, beta = k if p is None else p, default_beta(beta, g)
    options = (scale, use_qk_l2norm_in_kernel, state_v_first)
    tensors = StepTensors(
        q,
        k,
        v,
        g,
        beta,
        p,
        cu_seqlens=cu_seqlens,
        initial_state=initial_state,
        state_indices=ssm_state_indices,
        accepted=num_accepted_tokens,
    )
    return recurrent(tensors, options, output_final_state, inplace_final_state)
