"""KDA one token after another, for decoding: the interface, the ops and the kernel."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..._ops import add_op_namespace_prefix
from ..common.scan import load_state
from ..utils.checks import INDICES, check_rank, check_shape, check_tensor, check_writable
from ..utils.launch import choose_kernels
from ..utils.sequences import locate_sequence
from ..utils.tiles import Strided, StridedState, load_tokens, state_pointers, strided, strided_state, token_pointers
from . import naive
from .arguments import SCHEMA, KdaInputs, check_initial_state, checked_inputs
from .chunk_intra import NORM_EPS
from .gate import load_beta, log_gate

CFG = [32, 4]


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
    pooled = ssm_state_indices is not None
    check_initial_state(inputs, initial_state, pooled)
    check_slots(inputs, ssm_state_indices, num_accepted_tokens)
    if not (pooled or inplace_final_state):
        o, final_state = recurrent_op(initial_state, bool(output_final_state), *inputs)
        return o, final_state if output_final_state else None
    if initial_state is None:
        raise ValueError("ssm_state_indices and inplace_final_state need an initial_state to update, got None")
    if inplace_final_state is not None and not inplace_final_state:
        raise ValueError("with ssm_state_indices, inplace_final_state must be True or None, got False")
    check_writable("initial_state", initial_state)
    return recurrent_in_place_op(initial_state, ssm_state_indices, num_accepted_tokens, *inputs), initial_state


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
    final_state = inputs.new_final_state(output_final_state)
    return run_kernel(inputs, initial_state, final_state if output_final_state else None), final_state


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
        return run_kernel(inputs, pool, pool, slots, accepted)
    slots = torch.arange(len(pool)) if slots is None else slots
    o = naive.pooled_kda(inputs.finished(), inputs.sequences.ranges(), inputs.keys_first(pool), slots, accepted)
    return o.reshape(inputs.v.shape).to(inputs.v.dtype).contiguous()


@recurrent_in_place_op.register_fake
def _(pool: Tensor, slots: Tensor | None, accepted: Tensor | None, *fields: Any) -> Tensor:
    v = KdaInputs(*fields).v
    return v.new_empty(v.shape)


def run_kernel(
    inputs: KdaInputs,
    initial_state: Tensor | None,
    final_state: Tensor | None,
    slots: Tensor | None = None,
    accepted: Tensor | None = None,
) -> Tensor:
    sequences, (_, _, heads, key_size), (_, _, value_heads, value_size) = (
        inputs.sequences,
        inputs.q.shape,
        inputs.v.shape,
    )
    # Packed input may leave tokens uncovered. At decoding sizes a fill is as cheap as zeroing only those.
    o = inputs.v.new_empty(inputs.v.shape) if sequences.cu_seqlens is None else inputs.v.new_zeros(inputs.v.shape)
    block = CFG[0]
    with torch.cuda.device_of(o):
        recurrent_kernel[(sequences.total * value_heads * -(-value_size // block),)](
            strided(inputs.q),
            strided(inputs.k),
            strided(inputs.v),
            strided(inputs.g),
            strided(inputs.beta),
            *inputs.gate_arguments,
            inputs.scale,
            o,
            strided_state(initial_state, inputs.values_first),
            strided_state(final_state, inputs.values_first),
            None if slots is None else slots.contiguous(),
            None if accepted is None else accepted.contiguous(),
            slots.shape[1] if slots is not None and slots.ndim == 2 else None,
            0 if initial_state is None else initial_state.shape[0],
            sequences.cu_seqlens,
            sequences.length,
            HV=value_heads,
            GROUP=value_heads // heads,
            K=key_size,
            V=value_size,
            BK=1 << (key_size - 1).bit_length(),
            BV=block,
            NORMALIZE=inputs.normalize,
            SIGMOID_SCALE=inputs.beta_sigmoid_scale,
            num_warps=CFG[1],
        )
    return o


@triton.jit(do_not_specialize=["slots_per_row", "pool_size", "length"])
def recurrent_kernel(
    q: Strided,
    k: Strided,
    v: Strided,
    g: Strided,
    beta: Strided,
    A_log: tl.tensor,
    dt_bias: tl.tensor,
    lower_bound: tl.tensor,
    scale: tl.tensor,
    o: tl.tensor,
    initial_state: StridedState,
    final_state: StridedState,
    slots: tl.tensor,
    accepted: tl.tensor,
    slots_per_row: tl.tensor,  # None unless each token has its own slot
    pool_size: tl.tensor,
    cu_seqlens: tl.tensor,
    length: tl.tensor,
    HV: tl.constexpr,
    GROUP: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    BK: tl.constexpr,
    BV: tl.constexpr,
    NORMALIZE: tl.constexpr,
    SIGMOID_SCALE: tl.constexpr,
) -> None:
    """One sequence and head, and BV of its value channels."""
    parts: tl.constexpr = (V + BV - 1) // BV
    program, part = tl.program_id(0) // parts, tl.program_id(0) % parts
    n, head = program // HV, program % HV
    batch, start, count, _ = locate_sequence(n, cu_seqlens, length, 1)
    keys, values = tl.arange(0, BK)[:, None], part * BV + tl.arange(0, BV)[None, :]
    in_state = (keys < K) & (values < V)

    source, live = n, n >= 0
    if slots is not None:
        own_slots = slots + n.to(tl.int64) * (1 if slots_per_row is None else slots_per_row)
        column = 0
        if accepted is not None and slots_per_row is not None:
            column = tl.minimum(tl.maximum(tl.load(accepted + n), 1), slots_per_row) - 1
        source = tl.load(own_slots + column)
        live = (source >= 0) & (source < pool_size)
    state = load_state(initial_state, source, head, keys, values, in_state & live)

    for index in tl.range(count, num_stages=1):
        token = start + index
        query = load_tokens(q, batch, token, head // GROUP, keys, keys < K).to(tl.float32)
        key = load_tokens(k, batch, token, head // GROUP, keys, keys < K).to(tl.float32)
        value = load_tokens(v, batch, token, head, values, values < V).to(tl.float32)
        raw = load_tokens(g, batch, token, head, keys, keys < K)
        strength = load_beta(token_pointers(beta, batch, token, head), True, SIGMOID_SCALE)
        if NORMALIZE:
            query *= tl.rsqrt(tl.sum(query * query) + NORM_EPS)
            key *= tl.rsqrt(tl.sum(key * key) + NORM_EPS)
        state *= tl.exp(log_gate(raw, keys < K, A_log, dt_bias, lower_bound, head, keys, K))
        state += key * (strength * (value - tl.sum(key * state, 0, keep_dims=True)))
        out = scale * tl.sum(query * state, 0, keep_dims=True)

        kept = live
        if slots_per_row is not None:
            target = tl.load(own_slots + index, mask=index < slots_per_row, other=-1)
            kept = live & (target >= 0) & (target < pool_size)
            tl.store(state_pointers(final_state, target, head, keys, values), state, mask=in_state & kept)
        row = (batch.to(tl.int64) * length + token) * HV + head
        tl.store(o + row * V + values, tl.where(kept, out, 0.0), mask=values < V)

    if final_state is not None and slots_per_row is None:
        tl.store(state_pointers(final_state, source, head, keys, values), state, mask=in_state & live)
