"""KDA one token after another, for decoding: the interface."""

from functools import partial

from torch import Tensor

from ..common.fused_recurrent import StepTensors
from ..delta.options import Options, checked_step
from ..delta.recurrent import Recurrent
from .family import KDA

recurrent = Recurrent(KDA, partial(checked_step, KDA))


def fused_recurrent_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    lower_bound: float | None = None,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    *,
    ssm_state_indices: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    inplace_final_state: bool | None = None,
    transpose_state_layout: bool | None = None,
    safe_gate: bool = False,
    chunk_size: int = 64,
    cu_seqlens_cpu: Tensor | None = None,
    disable_recompute: bool = False,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Kimi Delta Attention for a few tokens a sequence, with no backward. The arguments are `chunk_kda`'s, and:

    Args:
        ssm_state_indices: makes `initial_state` a pool of any number of states, updated in place. With shape [N],
            sequence n reads and writes the state at index [n]. With [N, tokens], the state after its token t goes to
            index [n, t]. An index outside the pool is padding: no state is touched, and its token's output is zero.
            A sequence that would start from such an index gives zeros for all its tokens.
        num_accepted_tokens: [N], for speculative decoding. Sequence n starts from index [n, accepted − 1] rather than
            [n, 0]. Counts are clamped to the row.
        inplace_final_state: write the final states over `initial_state`. A pool is always updated in place.

    Returns:
        o [B, T, HV, V] in q's type, and the fp32 final states or None. In place, `initial_state` itself.
    """
    fused = (use_qk_l2norm_in_kernel, use_gate_in_kernel, lower_bound, use_beta_sigmoid_in_kernel, allow_neg_eigval)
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
