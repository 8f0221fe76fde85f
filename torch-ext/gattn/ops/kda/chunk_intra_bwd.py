"""KDA's token-parallel (intra-chunk) backward: from the reverse scan's d_v_new and dS to dq, dk, dv, dg and dbeta.

There are three kernels, each with one head for a program. `levels.py` explains the levels.

    pairs   a chunk: dv, the gradient of the pairs (see `ChunkRecord`), and their term of dbeta
    far     a chunk and 64 key channels: dq, dk and dg through the state, and through levels 4 and 5
    near    a sub-chunk and all channels: adds levels 0 to 3, then goes back through the norms and the gates

Until the last step, dq and dk are those of the raw q and k with their norms held fixed.

These are the portable kernels; `fused/backward/` has Hopper's. They are bound by latency, not bandwidth: they use all
255 registers, so an SM holds only eight warps. Fusing them would spill, and `far` already spills a little.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..common.gate import beta_backward, gate_argument, load_beta, log_gate_backward
from ..common.inputs import DeltaInputs
from ..common.pairs import DIVISIBLE_BETA, beta_gradient, pair_gradients
from ..common.solve import NEAR_LEVELS, SUB_CHUNK, SUB_CHUNKS, level_span, separated_at
from ..common.workspace import CHUNK, TILE, ChunkRecord, ChunkTerms, ReverseScan, Workspace, load_rows
from ..utils.hopper import safe_stages
from ..utils.launch import launch
from ..utils.sequences import head_major_row, locate_chunk
from ..utils.sums import add_up
from ..utils.tiles import Buffer, Strided, load_tokens, ones_where, opaque, strided, to_operand, token_pointers
from .levels import FROM_START, TO_END, decayed


class Partials(NamedTuple):
    """What one kernel hands to the next."""

    pairs: Buffer  # [HV, tokens, 64]
    q: Buffer  # [HV, tokens, KP]
    k: Buffer  # [HV, tokens, KP]
    g: Buffer  # [HV, tokens, KP]
    beta: Buffer  # [HV, tokens, 1 + KP / 64], fp32: from the pairs, then from each tile of channels


def chunk_gradients(inputs: DeltaInputs, workspace: Workspace, do: Strided, reverse_scan: ReverseScan) -> list[Tensor]:
    terms, gates, record = workspace
    assert record is not None
    d_v_new, d_states = reverse_scan()
    dv, partials = pairs_backward(inputs, terms, record, do, d_v_new)
    far_backward(inputs, terms, gates, record, do, dv, d_states, partials)
    del d_v_new, d_states  # the results take their memory
    dq, dk, dg, d_beta, *d_parameters = near_backward(inputs, gates, record, partials)
    inputs.sequences.zero_gaps(dq, dk, dv, dg, d_beta)
    return [dq, dk, dv, dg, d_beta, *d_parameters]


def sizes(inputs: DeltaInputs, record: ChunkRecord, *names: str) -> dict[str, Any]:
    """The compile-time arguments that every kernel here takes, and the named ones."""
    _, heads, value_columns, key_columns = record.states.shape
    optional = {
        "GROUP": heads // inputs.q.shape[2],
        "K": inputs.q.shape[3],
        "V": inputs.v.shape[3],
        "VP": value_columns,
    }
    shared = {"HV": heads, "KP": key_columns, "SIGMOID_SCALE": inputs.beta_sigmoid_scale}
    return shared | {name: optional[name] for name in names}


def pipeline_stages(record: ChunkRecord) -> int:
    return 2 if record.states.element_size() == 2 else 1


def pairs_backward(
    inputs: DeltaInputs, terms: ChunkTerms, record: ChunkRecord, do: Strided, d_v_new: Tensor
) -> tuple[Tensor, Partials]:
    """dv, and the partials with their pairs and beta's first column written."""
    heads, tokens, key_columns = terms.queries.shape
    dv = inputs.v.new_empty(inputs.v.shape)
    partials = Partials(
        torch.empty_like(record.pairs),
        torch.empty_like(terms.queries),
        torch.empty_like(terms.queries),
        torch.empty_like(terms.queries),
        dv.new_empty(heads, tokens, 1 + key_columns // CHUNK, dtype=torch.float32),
    )
    launch(pairs_backward_kernel, len(terms.decay) * heads)(
        terms.ut_transform,
        d_v_new,
        strided(inputs.beta),
        do,
        strided(dv),
        inputs.scale,
        record,
        partials,
        *inputs.sequences.kernel_arguments,
        **sizes(inputs, record, "V", "VP"),
        num_stages=pipeline_stages(record),
    )
    return dv, partials


def far_backward(
    inputs: DeltaInputs,
    terms: ChunkTerms,
    gates: Tensor,
    record: ChunkRecord,
    do: Strided,
    dv: Tensor,
    d_states: Tensor,
    partials: Partials,
) -> None:
    """Write the rest of the partials."""
    spans = [gates.new_empty(8, CHUNK, CHUNK, dtype=dtype) for dtype in (gates.dtype, d_states.dtype)]
    launch(spans_kernel, 8)(*spans)
    launch(far_backward_kernel, terms.decay.numel() // CHUNK)(
        strided(inputs.q),
        strided(inputs.k),
        gates,
        terms.decay,
        d_states,
        *spans,
        strided(inputs.beta),
        do,
        strided(dv),
        inputs.scale,
        record,
        partials,
        *inputs.sequences.kernel_arguments,
        **sizes(inputs, record, "GROUP", "K", "V", "VP"),
        num_stages=safe_stages(pipeline_stages(record)),
    )


def new_key_gradient(inputs: DeltaInputs) -> Tensor:
    """For q or k. Each value head writes its own, so that no atomics are needed."""
    (batch, length, heads, key_size), value_heads = inputs.q.shape, inputs.v.shape[2]
    dtype = inputs.q.dtype if heads == value_heads else torch.float32
    return inputs.q.new_empty(batch, length, value_heads, key_size, dtype=dtype)


def sum_groups(inputs: DeltaInputs, gradient: Tensor) -> Tensor:
    """A `new_key_gradient` in q's shape and type."""
    heads = inputs.q.shape[2]
    return gradient if gradient.shape[2] == heads else gradient.unflatten(2, (heads, -1)).sum(3).to(inputs.q.dtype)


def near_backward(inputs: DeltaInputs, gates: Tensor, record: ChunkRecord, partials: Partials) -> list[Tensor]:
    """The gradients of q, k, g and beta, then those of A_log and dt_bias where they are given."""
    chunks, heads, _, key_columns = record.states.shape
    sub_chunks, dq, dk = chunks * SUB_CHUNKS.value, new_key_gradient(inputs), new_key_gradient(inputs)
    dg, d_beta = (x.new_empty(x.shape) for x in (inputs.g, inputs.beta))
    parameters = (inputs.A_log, inputs.dt_bias)  # each sub-chunk writes its own sums for them: no atomics
    sums = [None if x is None else x.new_zeros(sub_chunks, len(x), dtype=torch.float32) for x in parameters]
    launch(near_backward_kernel, sub_chunks * heads)(
        strided(inputs.q),
        strided(inputs.k),
        strided(inputs.g) if inputs.fuses_gate else None,
        strided(inputs.beta),
        *inputs.gate_arguments,
        gates,
        record.norms if inputs.normalize else None,
        partials,
        *(strided(x) for x in (dq, dk, dg, d_beta)),
        *sums,
        *inputs.sequences.kernel_arguments,
        **sizes(inputs, record, "GROUP", "K"),
        num_warps=key_columns // 64,
        num_stages=1,
    )
    dq, dk = sum_groups(inputs, dq), sum_groups(inputs, dk)
    given = [(total, x) for total, x in zip(sums, parameters, strict=True) if total is not None and x is not None]
    return [dq, dk, dg, d_beta, *(add_up(total, x) for total, x in given)]


@triton.jit
def mix(matrix: tl.tensor, x: tl.tensor, total: tl.tensor, TOKENS_LAST: tl.constexpr) -> tl.tensor:
    """total + matrix x, for x [tokens, channels] or, transposed throughout, [channels, tokens]."""
    return tl.dot(x, matrix.T, total) if TOKENS_LAST else tl.dot(matrix, x, total)


@triton.jit
def add_level_gradients(
    dq: tl.tensor,
    dk: tl.tensor,
    dg: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    gate: tl.tensor,
    d_pairs: tl.tensor,
    gate_span: tl.tensor,
    operand_span: tl.tensor,
    level: tl.tensor,
    TOKENS_LAST: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Go back through one level. Its span comes twice, in the gate's type and in that of the other operands."""
    operand: tl.constexpr = d_pairs.dtype
    i, j = tl.arange(0, d_pairs.shape[0])[:, None], tl.arange(0, d_pairs.shape[0])[None, :]
    decay = tl.exp2(mix(gate_span, gate, None, TOKENS_LAST))
    queries, keys = decayed(q, decay), decayed(k, decay)
    d_lower = tl.where(separated_at(j, i, level), d_pairs, 0.0).to(operand)
    d_queries = mix(d_lower, keys, None, TOKENS_LAST)
    dq += decay * d_queries
    d_exponent = queries * d_queries.to(operand)
    d_keys = mix(d_lower.T, queries, None, TOKENS_LAST)
    d_upper = tl.where(separated_at(i, j, level), d_pairs, 0.0).to(operand)
    d_keys = mix(d_upper, keys, d_keys, TOKENS_LAST)
    d_keys = mix(d_upper.T, keys, d_keys, TOKENS_LAST)
    dk += decay * d_keys
    d_exponent = to_operand(d_exponent + keys * d_keys.to(operand), operand)
    return dq, dk, mix(operand_span.T, d_exponent, dg, TOKENS_LAST)


@triton.jit
def load_norms(norms: tl.tensor, rows: tl.tensor, mask: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return tl.load(norms + rows * 2, mask=mask, other=0.0), tl.load(norms + rows * 2 + 1, mask=mask, other=0.0)


@triton.jit(do_not_specialize=["sequences", "length"])
def pairs_backward_kernel(
    ut_transform: tl.tensor,
    d_v_new: tl.tensor,
    beta: Strided,
    do: Strided,
    dv: Strided,
    scale: tl.tensor,
    record: ChunkRecord,
    partials: Partials,
    cu_seqlens: tl.tensor,
    sequences: tl.tensor,
    length: tl.tensor,
    HV: tl.constexpr,
    KP: tl.constexpr,
    SIGMOID_SCALE: tl.constexpr,
    V: tl.constexpr,
    VP: tl.constexpr,
) -> None:
    chunk_index, head = tl.program_id(0) // HV, tl.program_id(0) % HV
    batch, first, count = locate_chunk(chunk_index, cu_seqlens, sequences, length, TILE)
    if count <= 0:
        return
    row = head_major_row(head, batch, first, cu_seqlens, sequences, length)
    t = tl.arange(0, TILE)
    i, j = t[:, None], t[None, :]
    betas = load_beta(token_pointers(beta, batch, first + t, head), t < count, SIGMOID_SCALE)
    q_norm, k_norm = load_norms(record.norms, row + t, t < count)

    d_pairs, dv_dot_v_new = pair_gradients(
        ut_transform, d_v_new, do, dv, scale, record, batch, first, count, head, row, V, VP
    )
    write = betas * k_norm
    factors = tl.where(j <= i, q_norm[:, None] * write[None, :], write[:, None] * k_norm[None, :])
    d_raw_pairs = to_operand(d_pairs * factors, partials.pairs.dtype.element_ty)
    tl.store(partials.pairs + row * TILE + (i * TILE + j), d_raw_pairs, mask=i < count)

    d_beta = beta_gradient(d_pairs * load_rows(record.pairs, row, i < count, TILE), dv_dot_v_new, betas)
    tl.store(partials.beta + (row + t) * (1 + KP // TILE), d_beta, mask=t < count)


@triton.jit
def spans_kernel(gate_spans: tl.tensor, operand_spans: tl.tensor) -> None:
    """Write the 64 × 64 spans. The far kernel uses eight, and loads them faster than it would compute them."""
    index = tl.program_id(0)
    i, j = tl.arange(0, TILE)[:, None], tl.arange(0, TILE)[None, :]
    span = tl.where(index < FROM_START, level_span(i, j, index), (j <= i) == (index == FROM_START))
    tl.store(gate_spans + (index * TILE + i) * TILE + j, ones_where(span, tl.float32))
    tl.store(operand_spans + (index * TILE + i) * TILE + j, ones_where(span, tl.float32))


@triton.jit
def load_span(spans: tl.tensor, index: tl.tensor) -> tl.tensor:
    return tl.load(spans + index * TILE * TILE + (tl.arange(0, TILE)[:, None] * TILE + tl.arange(0, TILE)[None, :]))


@triton.jit(do_not_specialize=["sequences", "length"])
def far_backward_kernel(
    q: Strided,
    k: Strided,
    gates: tl.tensor,
    decay: tl.tensor,
    d_states: tl.tensor,
    gate_spans: tl.tensor,
    operand_spans: tl.tensor,
    beta: Strided,
    do: Strided,
    dv: Strided,
    scale: tl.tensor,
    record: ChunkRecord,
    partials: Partials,
    cu_seqlens: tl.tensor,
    sequences: tl.tensor,
    length: tl.tensor,
    HV: tl.constexpr,
    KP: tl.constexpr,
    SIGMOID_SCALE: tl.constexpr,
    GROUP: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    VP: tl.constexpr,
) -> None:
    operand: tl.constexpr = d_states.dtype.element_ty
    tile, key_tile = tl.program_id(0) // (KP // TILE), tl.program_id(0) % (KP // TILE)
    head = tile % HV
    batch, first, count = locate_chunk(tile // HV, cu_seqlens, sequences, length, TILE)
    if count <= 0:
        return
    row = head_major_row(head, batch, first, cu_seqlens, sequences, length)
    t = tl.arange(0, TILE)
    i, channels = t[:, None], key_tile * TILE + t[None, :]
    valid = i < count
    place = row * KP + (i * KP + channels)
    query = to_operand(load_tokens(q, batch, first + i, head // GROUP, channels, valid & (channels < K)), operand)
    key = to_operand(load_tokens(k, batch, first + i, head // GROUP, channels, valid & (channels < K)), operand)
    gate = tl.load(gates + place, mask=valid, other=0.0)
    betas = load_beta(token_pointers(beta, batch, first + i, head), valid, SIGMOID_SCALE)
    q_norm, k_norm = load_norms(record.norms, row + i, valid)

    # Four gradients come through the state: queries read it, keys read it, keys write to it, and it decays.
    d_query = tl.zeros((TILE, TILE), tl.float32)
    d_read, d_write, d_decay = d_query, d_query, tl.zeros((TILE,), tl.float32)
    for offset in range(0, VP, TILE):
        values = offset + t[None, :]
        d_out = to_operand(load_tokens(do, batch, first + i, head, values, valid & (values < V)), operand)
        d_value = to_operand(load_tokens(dv, batch, first + i, head, values, valid & (values < V)), operand)
        v_new_tile = tl.load(record.v_new + row * VP + (i * VP + values), mask=valid, other=0.0)
        in_state = tile.to(tl.int64) * (VP * KP) + ((offset + i) * KP + channels)
        state, d_state = tl.load(record.states + in_state), tl.load(d_states + in_state)
        d_query = tl.dot(d_out, state, d_query)
        d_read = tl.dot(d_value, state, d_read)
        # The threads also read the states' tiles. Without `opaque`, this wgmma would race with the next step's loads.
        d_write = opaque(tl.dot(v_new_tile, d_state, d_write))
        d_decay += tl.sum(state.to(tl.float32) * d_state.to(tl.float32), 0)
    d_decay *= tl.load(decay + tile.to(tl.int64) * KP + key_tile * TILE + t)

    d_write *= tl.exp2(tl.dot(load_span(gate_spans, TO_END), gate)) * k_norm
    d_beta = tl.where(tl.abs(betas) >= DIVISIBLE_BETA, 0.0, tl.sum(key * d_write, 1, keep_dims=True))
    d_write *= betas
    from_start = tl.exp2(tl.dot(load_span(gate_spans, FROM_START), gate))
    dq, d_read = d_query * from_start * (scale * q_norm), d_read * from_start * k_norm
    dk = d_write - d_read
    d_to_end, d_from_start = to_operand(key * d_write, operand), to_operand(query * dq - key * d_read, operand)
    dg = tl.dot(load_span(operand_spans, TO_END).T, d_to_end, tl.broadcast_to(d_decay[None, :], (TILE, TILE)))
    dg = tl.dot(load_span(operand_spans, FROM_START).T, d_from_start, dg)

    # No loop-invariant code motion: the values that LLVM would hoist out of the loop would spill.
    for level in tl.range(NEAR_LEVELS, 6, num_stages=1, disable_licm=True):
        d_pairs = load_rows(partials.pairs, row, valid, TILE)
        gate_span, operand_span = load_span(gate_spans, level), load_span(operand_spans, level)
        dq, dk, dg = add_level_gradients(dq, dk, dg, query, key, gate, d_pairs, gate_span, operand_span, level, False)

    tl.store(partials.beta + (row + i) * (1 + KP // TILE) + 1 + key_tile, d_beta, mask=valid)
    tl.store(partials.q + place, dq, mask=valid)
    tl.store(partials.k + place, dk, mask=valid)
    tl.store(partials.g + place, dg, mask=valid)


@triton.jit(do_not_specialize=["sequences", "length"])
def near_backward_kernel(
    q: Strided,
    k: Strided,
    raw_gate: Strided,
    beta: Strided,
    A_log: tl.tensor,
    dt_bias: tl.tensor,
    lower_bound: tl.tensor,
    gates: tl.tensor,
    norms: tl.tensor,
    partials: Partials,
    dq_out: Strided,
    dk_out: Strided,
    dg_out: Strided,
    d_beta_out: Strided,
    d_A_log: tl.tensor,
    d_dt_bias: tl.tensor,
    cu_seqlens: tl.tensor,
    sequences: tl.tensor,
    length: tl.tensor,
    HV: tl.constexpr,
    KP: tl.constexpr,
    SIGMOID_SCALE: tl.constexpr,
    GROUP: tl.constexpr,
    K: tl.constexpr,
) -> None:
    """Tiles are [channels, tokens]. They are then left operands, and only the 16 × 16 matrices change layout."""
    operand: tl.constexpr = partials.pairs.dtype.element_ty
    sub_chunk, head = tl.program_id(0) // HV, tl.program_id(0) % HV
    batch, first, count = locate_chunk(sub_chunk // SUB_CHUNKS, cu_seqlens, sequences, length, TILE)
    skipped = sub_chunk % SUB_CHUNKS * SUB_CHUNK
    first, count = first + skipped, count - skipped
    if count <= 0:
        return
    row = head_major_row(head, batch, first, cu_seqlens, sequences, length)
    t = tl.arange(0, SUB_CHUNK)
    i, j, channels = t[:, None], t[None, :], tl.arange(0, KP)[:, None]
    valid = j < count
    mask = valid & (channels < K)

    diagonal_block = partials.pairs + row * TILE + skipped
    d_own = tl.load(diagonal_block + j * (TILE + 1), mask=valid, other=0.0).to(tl.float32)
    d_pairs = tl.load(diagonal_block + (i * TILE + j), mask=i < count, other=0.0)
    d_beta = tl.zeros((SUB_CHUNK,), tl.float32)
    for column in tl.static_range(1 + KP // TILE):
        d_beta += tl.load(partials.beta + (row + t) * (1 + KP // TILE) + column, mask=t < count, other=0.0)
    d_beta = beta_backward(d_beta, token_pointers(beta, batch, first + t, head), t < count, SIGMOID_SCALE)
    if norms is not None:
        q_norm, k_norm = load_norms(norms, row + j, valid)
    query = to_operand(load_tokens(q, batch, first + j, head // GROUP, channels, mask), operand)
    key = to_operand(load_tokens(k, batch, first + j, head // GROUP, channels, mask), operand)
    place = row * KP + (j * KP + channels)
    dq = tl.load(partials.q + place, mask=valid, other=0.0).to(tl.float32)
    dk = tl.load(partials.k + place, mask=valid, other=0.0).to(tl.float32)
    dg = tl.load(partials.g + place, mask=valid, other=0.0).to(tl.float32)
    gate = tl.load(gates + place, mask=valid, other=0.0)
    tl.store(token_pointers(d_beta_out, batch, first + t, head), d_beta, mask=t < count)

    for level in range(NEAR_LEVELS):
        span = level_span(i, j, level)
        gate_span, operand_span = ones_where(span, tl.float16), ones_where(span, operand)
        dq, dk, dg = add_level_gradients(dq, dk, dg, query, key, gate, d_pairs, gate_span, operand_span, level, True)
    dq += d_own * key
    dk += d_own * query

    if norms is not None:
        dq -= query * (tl.sum(query * dq, 0)[None, :] * q_norm * q_norm)
        dk -= key * (tl.sum(key * dk, 0)[None, :] * k_norm * k_norm)
    tl.store(token_pointers(dq_out, batch, first + j, head) + channels, dq, mask=mask)
    tl.store(token_pointers(dk_out, batch, first + j, head) + channels, dk, mask=mask)
    if raw_gate is not None:
        raw = load_tokens(raw_gate, batch, first + j, head, channels, mask)
        x, rate = gate_argument(raw, A_log, dt_bias, head, channels, K)
        dg, d_log_rate = log_gate_backward(tl.where(mask, dg, 0.0), x, rate, lower_bound)
        if A_log is not None:
            tl.store(d_A_log + tl.program_id(0), tl.sum(d_log_rate))
        if dt_bias is not None:
            sums = d_dt_bias + tl.program_id(0).to(tl.int64) * K + channels
            tl.store(sums, tl.sum(dg, 1, keep_dims=True), mask=channels < K)
    tl.store(token_pointers(dg_out, batch, first + j, head) + channels, dg, mask=mask)
