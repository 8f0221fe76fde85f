"""KDA over many tokens: the interface, the order of the stages, and autograd.

    forward     prepare  →  scan
    backward    scan_backward  →  pairs_backward  →  far_backward  →  near_backward

The ops take a few arguments of their own and then the fields of `KdaInputs`.
"""

from typing import Any

import torch
from torch import Tensor

from ..._ops import add_op_namespace_prefix
from ..common.scan import CHUNK, ChunkTerms, padded_keys, padded_values, scan, scan_backward
from ..utils.checks import refuse_context_parallelism
from ..utils.launch import choose_kernels, log_path, runs_kernels
from ..utils.reference import in_input_order, reference_gradients
from ..utils.rehearsal import run_rehearsed
from ..utils.tiles import strided, strided_state
from .arguments import SCHEMA, KdaInputs, check_initial_state, checked_inputs
from .chunk_intra import ChunkRecord, prepare
from .chunk_intra_bwd import far_backward, near_backward, pairs_backward

Workspace = tuple[ChunkTerms, Tensor, ChunkRecord | None]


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
    cp_context: Any = None,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    *,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    chunk_size: int = 64,
    transpose_state_layout: bool | None = None,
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
        safe_gate, disable_recompute, cu_seqlens_cpu, use_graph, max_num_seqs: fla's tuning hints, ignored.

    Returns:
        o [B, T, HV, V] in q's type, and the fp32 final states or None.
    """
    refuse_context_parallelism(cp_context)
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
    check_initial_state(inputs, initial_state)
    if return_intermediate_states:
        o, final_state, states = chunk_states_op(initial_state, bool(output_final_state), chunk_size, *inputs)
        return o, final_state if output_final_state else None, states
    training = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in leaves(inputs, initial_state))
    o, final_state = chunk_op(initial_state, bool(output_final_state), training, *inputs)[:2]
    return o, final_state if output_final_state else None


def leaves(inputs: KdaInputs, initial_state: Tensor | None) -> tuple[Tensor | None, ...]:
    """The inputs that have gradients, in the order of the op's arguments."""
    return initial_state, inputs.q, inputs.k, inputs.v, inputs.g, inputs.beta, inputs.A_log, inputs.dt_bias


def operand_type(inputs: KdaInputs) -> torch.dtype:
    """The type in which the kernels multiply and hand on their results. fp32 stands for tf32.

    bf16 is much the faster. But it is coarser than fp16 inputs, while fp16 itself lacks the range for states and
    gradients, and with few channels keys overlap so much that its rounding builds up past the promised error.
    """
    return torch.bfloat16 if inputs.q.dtype == torch.bfloat16 and inputs.q.shape[3] >= 64 else torch.float32


def new_workspace(inputs: KdaInputs, chunk: int, recorded: bool) -> Workspace:
    """The terms, the gates and, if asked, the record."""
    sequences, (heads, value_size), operand = inputs.sequences, inputs.v.shape[2:], operand_type(inputs)
    slots, keys, values = sequences.slots(chunk), padded_keys(inputs.q.shape[3]), padded_values(value_size)

    def rows(columns: int, dtype: torch.dtype = operand) -> Tensor:
        return inputs.q.new_empty(heads, sequences.tokens, columns, dtype=dtype)

    decay = inputs.q.new_empty(slots, heads, keys, dtype=torch.float32)
    terms = ChunkTerms(rows(keys), rows(keys), rows(keys), rows(CHUNK), rows(CHUNK), decay)
    record = None
    if recorded:
        states = inputs.q.new_empty(slots, heads, values, keys, dtype=operand)
        record = ChunkRecord(rows(CHUNK), rows(CHUNK), rows(2, torch.float32), rows(values), states)
    return terms, rows(keys, torch.float16), record


def run_kernels(
    inputs: KdaInputs, initial_state: Tensor | None, output_final_state: bool, chunk: int, workspace: Workspace
) -> tuple[Tensor, Tensor]:
    terms, gates, record = workspace
    if terms.queries.dtype == torch.float32:
        log_path("chunk_kda", "its products in tf32, because the faster bf16 needs bf16 inputs and K of 64 or more")
    o, final_state = inputs.v.new_empty(inputs.v.shape), inputs.new_final_state(output_final_state)
    with torch.cuda.device_of(o):
        prepare(inputs, terms, gates, record, chunk)
        scan(
            terms,
            inputs.v,
            o,
            strided_state(initial_state, inputs.values_first),
            strided_state(final_state if output_final_state else None, inputs.values_first),
            None if record is None else record.errors,
            None if record is None else record.states,
            inputs.sequences,
            inputs.q.shape[3],
            chunk,
        )
        inputs.sequences.zero_gaps(o)
    return o, final_state


def run_backward_kernels(
    inputs: KdaInputs, initial_state: Tensor | None, kept: list[Tensor], do: Tensor, d_final_state: Tensor | None
) -> list[Tensor]:
    count = len(ChunkTerms._fields)
    terms, gates, record = ChunkTerms(*kept[:count]), kept[count], ChunkRecord(*kept[count + 1 :])
    d_out, sequences = strided(do), inputs.sequences
    d_initial_state = None if initial_state is None else initial_state.new_empty(initial_state.shape)
    d_last, d_first = (strided_state(x, inputs.values_first) for x in (d_final_state, d_initial_state))
    d_errors, d_states = scan_backward(terms, d_out, d_last, d_first, sequences, inputs.q.shape[3])
    dv, partials = pairs_backward(inputs, terms, record, d_out, d_errors)
    far_backward(inputs, terms, gates, record, d_out, dv, d_states, partials)
    del d_errors, d_states  # the results take their memory
    dq, dk, dg, d_beta, *d_parameters = near_backward(inputs, gates, record, partials)
    sequences.zero_gaps(dq, dk, dv, dg, d_beta)
    return [x for x in (d_initial_state, dq, dk, dv, dg, d_beta, *d_parameters) if x is not None]


@torch.library.custom_op(
    add_op_namespace_prefix("chunk_kda"),
    mutates_args=(),
    schema=f"(Tensor? initial_state, bool output_final_state, bool training, {SCHEMA}) -> Tensor[]",
)
def chunk_op(initial_state: Tensor | None, output_final_state: bool, training: bool, *fields: Any) -> list[Tensor]:
    """o, the final states and, in training, the workspace."""
    inputs = KdaInputs(*fields)
    if not choose_kernels("chunk_kda", *leaves(inputs, initial_state)[1:], initial_state):
        return list(inputs.reference(initial_state, output_final_state)[:2])
    workspace = new_workspace(inputs, CHUNK, training)
    return [*run_kernels(inputs, initial_state, output_final_state, CHUNK, workspace), *kept_tensors(workspace)]


def kept_tensors(workspace: Workspace) -> list[Tensor]:
    terms, gates, record = workspace
    return [] if record is None else [*terms, gates, *record]


@chunk_op.register_fake
def _(initial_state: Tensor | None, output_final_state: bool, training: bool, *fields: Any) -> list[Tensor]:
    inputs = KdaInputs(*fields)
    kept = kept_tensors(new_workspace(inputs, CHUNK, training)) if runs_kernels(inputs.q) else []
    return [inputs.v.new_empty(inputs.v.shape), inputs.new_final_state(output_final_state), *kept]


@torch.library.custom_op(
    add_op_namespace_prefix("chunk_kda_backward"),
    mutates_args=(),
    schema=f"(Tensor do, Tensor? d_final_state, Tensor[] kept, Tensor? initial_state, {SCHEMA}) -> Tensor[]",
)
def chunk_backward_op(
    do: Tensor, d_final_state: Tensor | None, kept: list[Tensor], initial_state: Tensor | None, *fields: Any
) -> list[Tensor]:
    """The gradients of the `leaves` that are not None."""
    inputs = KdaInputs(*fields)
    if not runs_kernels(do):

        def forward(state: Tensor | None, *tensors: Any) -> tuple[Tensor, ...]:
            return KdaInputs(*tensors, *fields[len(tensors) :]).reference(state, True)[:2]

        return reference_gradients(forward, leaves(inputs, initial_state), (do, d_final_state))

    if not kept:  # the forward was traced for inference
        workspace = new_workspace(inputs, CHUNK, recorded=True)
        run_kernels(inputs, initial_state, False, CHUNK, workspace)
        kept = kept_tensors(workspace)
    types = [None if x is None else x.dtype for x in (*leaves(inputs, initial_state), inputs.cu_seqlens, d_final_state)]
    options = (inputs.lower_bound is None, inputs.beta_sigmoid_scale, inputs.normalize, inputs.values_first)
    variant = (do.device, inputs.q.shape[2:], do.shape[2:], *types, *options)
    with torch.cuda.device_of(do):
        return run_rehearsed(variant, lambda: run_backward_kernels(inputs, initial_state, kept, do, d_final_state))


@chunk_backward_op.register_fake
def _(
    do: Tensor, d_final_state: Tensor | None, kept: list[Tensor], initial_state: Tensor | None, *fields: Any
) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in leaves(KdaInputs(*fields), initial_state) if x is not None]


def shape_only(x: Tensor) -> Tensor:
    return x.new_empty(()).expand(x.shape)


def setup_context(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    initial_state, ctx.output_final_state, _, *fields = inputs
    tensor_count = KdaInputs._fields.index("scale")
    ctx.options, ctx.kept_count = fields[tensor_count:], len(output) - 2
    saved = KdaInputs(*fields)
    if ctx.kept_count:  # then the backward reads only the shapes and types of these
        saved = saved._replace(v=shape_only(saved.v), g=saved.g if saved.fuses_gate else shape_only(saved.g))
        initial_state = None if initial_state is None else shape_only(initial_state)
    ctx.save_for_backward(*output[2:], initial_state, *saved[:tensor_count])
    ctx.mark_non_differentiable(*output[2:])
    ctx.set_materialize_grads(False)


def backward(ctx: Any, d_outputs: list[Tensor | None]) -> tuple[Tensor | None, ...]:
    saved = ctx.saved_tensors
    kept, (initial_state, *tensors) = list(saved[: ctx.kept_count]), saved[ctx.kept_count :]
    inputs = KdaInputs(*tensors, *ctx.options)
    do = torch.zeros_like(inputs.v) if d_outputs[0] is None else d_outputs[0]
    d_final_state = d_outputs[1] if ctx.output_final_state else None
    gradients = chunk_backward_op(do, d_final_state, kept, initial_state, *inputs)
    d_initial_state, *d_tensors = in_input_order(gradients, leaves(inputs, initial_state))
    return d_initial_state, None, None, *d_tensors, *[None] * (len(inputs) - len(d_tensors))


chunk_op.register_autograd(backward, setup_context=setup_context)


@torch.library.custom_op(
    add_op_namespace_prefix("chunk_kda_states"),
    mutates_args=(),
    schema=f"(Tensor? initial_state, bool output_final_state, int chunk, {SCHEMA}) -> (Tensor, Tensor, Tensor)",
)
def chunk_states_op(
    initial_state: Tensor | None, output_final_state: bool, chunk: int, *fields: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """o, the final states, and the state before each chunk."""
    inputs = KdaInputs(*fields)
    sequences = inputs.sequences
    if choose_kernels("chunk_kda", *leaves(inputs, initial_state)[1:], initial_state):
        _, _, record = workspace = new_workspace(inputs, chunk, recorded=True)
        assert record is not None
        o, final_state = run_kernels(inputs, initial_state, output_final_state, chunk, workspace)
        states = record.states if sequences.cu_seqlens is None else record.states[sequences.used_slots(chunk)]
        states = inputs.keys_first(states[:, :, : inputs.v.shape[3], : inputs.q.shape[3]].mT)
    else:
        o, final_state, states = inputs.reference(initial_state, output_final_state, chunk)
    chunks = -(-sequences.length // chunk) if sequences.cu_seqlens is None else len(states)
    return o, final_state, o.new_empty(states.shape).copy_(states).unflatten(0, (sequences.batch, chunks))


@chunk_states_op.register_fake
def _(initial_state: Tensor | None, output_final_state: bool, chunk: int, *fields: Any) -> tuple[Tensor, ...]:
    inputs = KdaInputs(*fields)
    batch, length = inputs.q.shape[:2]
    chunks: Any = (length + chunk - 1) // chunk
    if inputs.cu_seqlens is not None:
        chunks = torch.library.get_ctx().new_dynamic_size()
    states = inputs.v.new_empty(batch, *inputs.state_shape(chunks))
    return inputs.v.new_empty(inputs.v.shape), inputs.new_final_state(output_final_state), states
