"""KDA over many tokens: the interfaces, and the op that also returns the states between chunks."""

from typing import Any

import torch
from torch import Tensor

from ..common.inputs import DeltaInputs
from ..cp.context import CPContext
from ..cp.exchange import Link
from ..delta import reference
from ..delta.chunk import call_chunk_op, define_chunk_op
from ..delta.forwards import start_recording
from ..delta.options import Options, checked_inputs
from ..delta.serving import Serving
from ..delta.stages import run_forward
from ..delta.summary import define_summary_op
from ..utils.op import Op
from .family import KDA

chunk_op, summary_op = define_chunk_op(KDA), define_summary_op(KDA)
serving = Serving(KDA)


def chunk_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    safe_gate: bool = False,
    lower_bound: float | None = None,
    disable_recompute: bool = False,
    return_intermediate_states: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    cp_context: CPContext | None = None,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    *,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    chunk_size: int = 64,
    transpose_state_layout: bool | None = None,
    ssm_state_indices: Tensor | None = None,
    state_positions: Tensor | None = None,
) -> tuple[Any, ...]:
    """Kimi Delta Attention for training and prefill. For each head and token, with a state S of shape [K, V]:

        S ← diag(exp(g)) S;   r = beta (v − Sᵀk);   S ← S + k rᵀ;   o = scale · Sᵀq

    Args:
        q, k: [B, T, H, K], with K from 16 to 256.
        v: [B, T, HV, V], with V from 16 to 256. HV is a multiple of H.
        g: [B, T, HV, K], the log gate, from 0 to −inf.
        beta: [B, T, HV].
        scale: K^−0.5 by default.
        initial_state: [N, HV, K, V], one for each sequence. Zero by default.
        output_final_state: whether to return the final states.
        use_qk_l2norm_in_kernel: scale q and k to unit length first.
        use_gate_in_kernel: g is raw. The log gate is −exp(A_log) softplus(g + dt_bias), or with a `lower_bound`,
            lower_bound · sigmoid(exp(A_log) (g + dt_bias)). A_log is [HV] and dt_bias [HV · K].
        use_beta_sigmoid_in_kernel: beta is a logit. With `allow_neg_eigval`, its sigmoid is doubled.
        return_intermediate_states: also return the state before every `chunk_size` (32 or 64) tokens of each
            sequence, as [B, chunks, HV, K, V] in q's type. It has no backward, and syncs if the input is packed.
        state_v_first: all states are [..., V, K]. `transpose_state_layout` is its old name.
        cu_seqlens: [N + 1] boundaries of the sequences packed into one row. Tokens outside them give zeros.
        cp_context: from `build_cp_context`. The tokens are then this rank's shard, and the context replaces
            `cu_seqlens`. States have a row for each sequence of the whole batch. Only the rank with a sequence's last
            token returns its final state, and only the rank with its first gets the initial state's gradient.
        ssm_state_indices: [N]. It makes `initial_state` a pool of any number of states, updated in place: sequence n
            reads and writes the state at index [n]. An index outside the pool is padding: no state is touched, and the
            sequence's results are zero. It has no backward, and takes no `cp_context`.
        state_positions: [M] tokens of the flattened batch, each a multiple of 64 from its sequence's start, in any
            order. Also return the state before each. That is zero for a negative position, and NaN for any other at
            which no chunk starts. It has no backward, and takes no `cp_context`.
        safe_gate, disable_recompute, cu_seqlens_cpu, use_graph, max_num_seqs: fla's tuning hints, ignored.

    Returns:
        o [B, T, HV, V] in q's type, and the fp32 final states or None. With `ssm_state_indices`, the pool itself.
        With `state_positions`, a third result: the fp32 states [M, HV, K, V].
    """
    fused = (use_qk_l2norm_in_kernel, use_gate_in_kernel, lower_bound, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    options = Options(scale, *fused, state_v_first, transpose_state_layout, chunk_size)
    inputs = checked_inputs(KDA, {"q": q, "k": k}, v, g, beta, A_log, dt_bias, cu_seqlens, options)
    if ssm_state_indices is not None or state_positions is not None:
        if return_intermediate_states:
            raise ValueError(
                "with ssm_state_indices or state_positions, return_intermediate_states must be False, got True"
            )
        return serving(inputs, initial_state, output_final_state, cp_context, ssm_state_indices, state_positions)
    if return_intermediate_states:
        return call_chunk_op(chunk_states_op, inputs, initial_state, output_final_state, cp_context, chunk_size)
    return call_chunk_op(chunk_op, inputs, initial_state, output_final_state, cp_context)[:2]


def kda_summary(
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
    lower_bound: float | None = None,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    state_v_first: bool = False,
    transpose_state_layout: bool | None = None,
    safe_gate: bool = False,
    chunk_size: int = 64,
    cu_seqlens_cpu: Tensor | None = None,
    disable_recompute: bool = False,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
) -> tuple[Tensor, Tensor]:
    """How each sequence acts on a state: S_out = transition @ S_in + offset. It has no backward.

    The arguments are `chunk_kda`'s. `scale` and `state_v_first` change nothing.

    Returns:
        transition [N, HV, K, K] and offset [N, HV, K, V], in fp32.
    """
    fused = (use_qk_l2norm_in_kernel, use_gate_in_kernel, lower_bound, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    options = Options(scale, *fused, state_v_first, transpose_state_layout, chunk_size)
    return summary_op(checked_inputs(KDA, {"k": k}, v, g, beta, A_log, dt_bias, cu_seqlens, options))


def states_with_reference(
    inputs: DeltaInputs, initial_state: Tensor | None, link: Link, output_final_state: bool, chunk: int
) -> tuple[Tensor, Tensor, Tensor]:
    if link.group is not None:
        initial_state, _ = reference.receive_state(KDA.step, inputs, initial_state, link)
    o, final_state, states = inputs.reference(KDA.step, initial_state, output_final_state, chunk)
    o = o if inputs.sequences.is_in_order() else o * torch.nan
    return o, final_state, o.new_empty(states.shape).copy_(states)


def states_with_kernels(
    inputs: DeltaInputs, initial_state: Tensor | None, link: Link, output_final_state: bool, chunk: int
) -> tuple[Tensor, Tensor, Tensor]:
    """o, the final states, and the state before each chunk."""
    (forward, states), sequences = start_recording(KDA, inputs, chunk), inputs.sequences
    o, final_state, _ = run_forward(KDA, forward, initial_state, output_final_state, link)
    states = states[:, :, : inputs.v.shape[3], : inputs.q.shape[3]]
    states = inputs.keys_first(
        (states if sequences.cu_seqlens is None else states[sequences.used_chunk_indices(chunk)]).mT
    )
    chunks = -(-sequences.length // chunk) if sequences.cu_seqlens is None else len(states)
    return o, final_state, o.new_empty(states.shape).copy_(states).unflatten(0, (sequences.batch, chunks))


def new_states(
    inputs: DeltaInputs, initial_state: Tensor | None, link: Link, output_final_state: bool, chunk: int
) -> tuple[Tensor, Tensor, Tensor]:
    batch, length = inputs.q.shape[:2]
    chunks: Any = (length + chunk - 1) // chunk
    if inputs.cu_seqlens is not None:
        chunks = torch.library.get_ctx().new_dynamic_size()
    states = inputs.v.new_empty(batch, *inputs.state_shape(chunks))
    return inputs.v.new_empty(inputs.v.shape), inputs.new_final_state(output_final_state), states


chunk_states_op = Op(
    "chunk_kda_states",
    kernels=states_with_kernels,
    reference=states_with_reference,
    fake=new_states,
    logged_as="chunk_kda",
)
