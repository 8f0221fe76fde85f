"""KDA one token after another, for decoding: the interface and the ops."""

from typing import Any

import torch
from torch import Tensor

from ..._ops import add_op_namespace_prefix
from ..utils.checks import INDICES, check_rank, check_shape, check_tensor, check_writable
from ..utils.launch import choose_kernels, runs_kernels
from ..utils.plans import Plans, call_key
from . import naive
from .arguments import SCHEMA, KdaInputs, check_initial_state, checked_inputs
from .steps import plan_steps

PLANS = Plans()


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
            sequence n reads and writes one slot. With [N, tokens], the state after its token t goes to slot [n, t].
            A slot outside the pool is padding: it touches no state and its output is zero. So is the whole output
            of a sequence that would read such a slot.
        num_accepted_tokens: [N], for speculative decoding. Sequence n starts from slot [n, accepted − 1] rather than
            [n, 0]. Counts are clamped to the row.
        inplace_final_state: write the final states over `initial_state`. A pool always is.

    Returns:
        o [B, T, HV, V] in q's type, and the fp32 final states or None. In place, `initial_state` itself.
    """
    tensors = (q, k, v, g, beta, A_log, dt_bias, cu_seqlens, initial_state, ssm_state_indices, num_accepted_tokens)
    fused = (use_qk_l2norm_in_kernel, use_gate_in_kernel, use_beta_sigmoid_in_kernel, allow_neg_eigval, lower_bound)
    states = (output_final_state, inplace_final_state, state_v_first, transpose_state_layout)
    key = call_key(tensors, (scale, fused, states, chunk_size))
    in_place = ssm_state_indices is not None or bool(inplace_final_state)
    if key is not None and (plan := PLANS.get(key)):
        o, final_state = plan.run(tensors)
        if in_place and initial_state is not None:
            torch.autograd.graph.increment_version(initial_state)
        return o, initial_state if in_place else final_state

    inputs = checked_inputs(
        q,
        k,
        v,
        g,
        beta,
        A_log=A_log,
        dt_bias=dt_bias,
        cu_seqlens=cu_seqlens,
        scale=scale,
        lower_bound=lower_bound,
        use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
        use_gate_in_kernel=use_gate_in_kernel,
        use_beta_sigmoid_in_kernel=use_beta_sigmoid_in_kernel,
        allow_neg_eigval=allow_neg_eigval,
        state_v_first=state_v_first,
        transpose_state_layout=transpose_state_layout,
        chunk_size=chunk_size,
    )
    check_initial_state(inputs, initial_state, pooled=ssm_state_indices is not None)
    check_slots(inputs, ssm_state_indices, num_accepted_tokens)
    if not in_place:
        o, final_state = recurrent_op(initial_state, bool(output_final_state), *inputs)
    elif initial_state is None:
        raise ValueError("ssm_state_indices and inplace_final_state need an initial_state to update, got None")
    elif inplace_final_state is not None and not inplace_final_state:
        raise ValueError("with ssm_state_indices, inplace_final_state must be True or None, got False")
    else:
        check_writable("initial_state", initial_state)
        o = recurrent_in_place_op(initial_state, ssm_state_indices, num_accepted_tokens, *inputs)
        final_state = initial_state
    if key is not None and key not in PLANS and runs_kernels(q):
        PLANS.remember(key, tensors, *plan_steps(inputs, *tensors[-3:], in_place, bool(output_final_state)))
    return o, final_state if in_place or output_final_state else None


def check_slots(inputs: KdaInputs, slots: Tensor | None, accepted: Tensor | None) -> None:
    if slots is None:
        if accepted is not None:
            raise ValueError("num_accepted_tokens needs ssm_state_indices, got None")
        return
    count = inputs.sequences.total
    check_tensor("ssm_state_indices", slots, inputs.q.device, INDICES)
    check_rank("ssm_state_indices", slots, "[N] or [N, tokens]", 1, 2)
    check_shape("ssm_state_indices", slots, "[N] or [N, tokens]", (count, *slots.shape[1:]))
    needed = max(inputs.q.shape[1], 1) if inputs.cu_seqlens is None else 1
    if slots.ndim == 2 and slots.shape[1] < needed:
        raise ValueError(f"ssm_state_indices must have a column for each of {needed} tokens, got {slots.shape[1]}")
    if accepted is not None:
        check_tensor("num_accepted_tokens", accepted, inputs.q.device, INDICES)
        check_shape("num_accepted_tokens", accepted, "[N]", (count,))


@torch.library.custom_op(
    add_op_namespace_prefix("fused_recurrent_kda"),
    mutates_args=(),
    schema=f"(Tensor? initial_state, bool output_final_state, {SCHEMA}) -> (Tensor, Tensor)",
)
def recurrent_op(initial_state: Tensor | None, output_final_state: bool, *fields: Any) -> tuple[Tensor, Tensor]:
    inputs = KdaInputs(*fields)
    if not choose_kernels("fused_recurrent_kda", *inputs[:7], initial_state):
        return inputs.reference(initial_state, output_final_state)[:2]
    plan, tensors = plan_steps(inputs, initial_state, None, None, False, output_final_state)
    o, final_state = plan.run(tensors)
    return o, final_state if output_final_state else inputs.new_final_state(False)


@recurrent_op.register_fake
def _(initial_state: Tensor | None, output_final_state: bool, *fields: Any) -> tuple[Tensor, Tensor]:
    inputs = KdaInputs(*fields)
    return inputs.v.new_empty(inputs.v.shape), inputs.new_final_state(output_final_state)


@torch.library.custom_op(
    add_op_namespace_prefix("fused_recurrent_kda_"),
    mutates_args=("pool",),
    schema=f"(Tensor(a!) pool, Tensor? slots, Tensor? accepted, {SCHEMA}) -> Tensor",
)
def recurrent_in_place_op(pool: Tensor, slots: Tensor | None, accepted: Tensor | None, *fields: Any) -> Tensor:
    inputs = KdaInputs(*fields)
    if choose_kernels("fused_recurrent_kda", *inputs[:7], pool):
        plan, tensors = plan_steps(inputs, pool, slots, accepted, True, False)
        return plan.run(tensors)[0]
    slots = torch.arange(len(pool)) if slots is None else slots
    o = naive.pooled_kda(inputs.finished(), inputs.sequences.ranges(), inputs.keys_first(pool), slots, accepted)
    return o.reshape(inputs.v.shape).to(inputs.v.dtype).contiguous()


@recurrent_in_place_op.register_fake
def _(pool: Tensor, slots: Tensor | None, accepted: Tensor | None, *fields: Any) -> Tensor:
    v = KdaInputs(*fields).v
    return v.new_empty(v.shape)
