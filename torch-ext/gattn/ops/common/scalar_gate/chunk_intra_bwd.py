"""The token-parallel (intra-chunk) backward: from the reverse scan's d_v_new and dS to the inputs' gradients.

pairs   a chunk and value head: dv, the gradient of the raw pairs [64, 64] (see `chunk_intra.py`), and the pairs'
        terms of dbeta and dg
keys    a chunk and key head: dq, dp and dk through the state and the raw pairs, summed over the head's group of
        value heads in registers and taken back through the norms; then the rest of dbeta and dg
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...utils.launch import launch
from ...utils.sequences import head_major_row, locate_chunk
from ...utils.sums import add_up
from ...utils.tiles import Strided, load_tokens, strided, to_operand, token_pointers
from ..gate import beta_backward, gate_argument, load_beta, log_gate_backward
from ..inputs import DeltaInputs, Gating
from ..pairs import DIVISIBLE_BETA, beta_gradient, pair_gradients
from ..workspace import TILE, ChunkRecord, ReverseScan, Workspace, load_rows, new_rows
from .chunk_intra import NORM_COLUMNS
from .decays import pair_decays_backward, state_decays_backward

# The columns of `partials` [HV, tokens, 6]. A token meets the state in three *roles*: its query reads it, its key
# writes to it, and its read key reads it. Each has a column for the gradient of its decay's exponent, and the columns
# `role` and 3 + `role` of the record's norms. Then come the pairs' terms of dbeta and dg, and the gradient of the
# chunk's whole decay.
QUERY, WRITE, READ, PAIRS_BETA, PAIRS_GATE, DECAY, PARTIALS = map(tl.constexpr, range(7))


def chunk_gradients(
    gating: Gating, inputs: DeltaInputs, workspace: Workspace, do: Strided, reverse_scan: ReverseScan
) -> list[Tensor]:
    terms, gates, record = workspace
    assert record is not None
    (chunks, heads, value_columns, key_columns), key_heads = record.states.shape, inputs.q.shape[2]
    pipelined = record.states.element_size() == 2
    constants = {
        "HV": heads,
        "V": inputs.v.shape[3],
        "VP": value_columns,
        "SIGMOID_SCALE": inputs.beta_sigmoid_scale,
        "READS_BEFORE_DECAY": gating.reads_before_decay,
    }
    d_v_new, d_states = reverse_scan()

    beta, dv = strided(inputs.beta), inputs.v.new_empty(inputs.v.shape)
    d_raw_pairs, partials = torch.empty_like(record.pairs), new_rows(inputs, PARTIALS.value, torch.float32)
    shared = (beta, do, strided(dv), record, d_raw_pairs, partials, *inputs.sequences.kernel_arguments)
    # With 168 registers, three programs share an SM. That is worth the few spills.
    launch(pairs_backward_scalar_gate_kernel, chunks * heads)(
        terms.ut_transform,
        d_v_new,
        gates,
        inputs.scale,
        *shared,
        **constants,
        num_stages=2 if pipelined else 1,
        maxnreg=168 if pipelined else 255,
    )
    del d_v_new  # the results take its memory

    q, k, p, g = inputs.q, inputs.k, inputs.p, inputs.g
    dq, dk, dp, dg, d_beta = (None if x is None else x.new_empty(x.shape) for x in (q, k, p, g, inputs.beta))
    # Each chunk writes its own sums for A_log and for dt_bias: no atomics.
    sums = g.new_zeros(2, chunks, heads, dtype=torch.float32).unbind() if inputs.fuses_gate else (None, None)
    launch(keys_backward_kernel, chunks * key_heads)(
        *(None if x is None else strided(x) for x in (q, k, p, g if inputs.fuses_gate else None)),
        *inputs.gate_arguments[:2],
        *(None if x is None else strided(x) for x in (dq, dk, dp, dg, d_beta)),
        *sums,
        terms.decay,
        d_states,
        *shared,
        GROUP=heads // key_heads,
        K=q.shape[3],
        KP=key_columns,
        NORMALIZE=inputs.normalize,
        **constants,
        num_stages=(3 if key_columns <= 128 else 2) if pipelined else 1,
        num_warps=8 if key_columns > 128 else 4,
        maxnreg=255,
    )
    of_tokens = [x for x in (dq, dk, dv, dg, d_beta, dp) if x is not None]
    inputs.sequences.zero_gaps(*of_tokens)
    parameters = zip(sums, (inputs.A_log, inputs.dt_bias), strict=True)
    return [*of_tokens, *(add_up(total, x) for total, x in parameters if total is not None and x is not None)]


@triton.jit(do_not_specialize=["sequences", "length"])
def pairs_backward_scalar_gate_kernel(
    ut_transform: tl.tensor,
    d_v_new: tl.tensor,
    gates: tl.tensor,
    scale: tl.tensor,
    beta: Strided,
    do: Strided,
    dv: Strided,
    record: ChunkRecord,
    d_raw_pairs: tl.tensor,
    partials: tl.tensor,
    cu_seqlens: tl.tensor,
    sequences: tl.tensor,
    length: tl.tensor,
    HV: tl.constexpr,
    V: tl.constexpr,
    VP: tl.constexpr,
    SIGMOID_SCALE: tl.constexpr,
    READS_BEFORE_DECAY: tl.constexpr,
) -> None:
    operand: tl.constexpr = d_v_new.dtype.element_ty
    chunk_index, head = tl.program_id(0) // HV, tl.program_id(0) % HV
    batch, first, count = locate_chunk(chunk_index, cu_seqlens, sequences, length, TILE)
    if count <= 0:
        return
    row = head_major_row(head, batch, first, cu_seqlens, sequences, length)
    t = tl.arange(0, TILE)
    i, j = t[:, None], t[None, :]
    betas = load_beta(token_pointers(beta, batch, first + t, head), t < count, SIGMOID_SCALE)

    d_pairs, dv_dot_v_new = pair_gradients(
        ut_transform, d_v_new, do, dv, scale, record, batch, first, count, head, row, V, VP
    )
    earlier_betas = tl.where(j <= i, betas[None, :], betas[:, None])
    d_tile = to_operand(d_pairs * earlier_betas * load_rows(gates, row, i < count, TILE), operand)
    tl.store(d_raw_pairs + row * TILE + (i * TILE + j), d_tile, mask=i < count)

    uses = d_pairs * load_rows(record.pairs, row, i < count, TILE)
    tl.store(partials + (row + t) * PARTIALS + PAIRS_BETA, beta_gradient(uses, dv_dot_v_new, betas), mask=t < count)
    dg = pair_decays_backward(uses * earlier_betas, operand, READS_BEFORE_DECAY)
    tl.store(partials + (row + t) * PARTIALS + PAIRS_GATE, dg, mask=t < count)


class Group(NamedTuple):
    """One chunk of the value heads that share a key head. The last three fields are the first head's."""

    batch: tl.tensor
    count: tl.tensor  # of its tokens
    size: tl.tensor  # its value heads
    rows_per_head: tl.tensor
    head: tl.tensor
    row: tl.tensor  # in the workspace
    tile: tl.tensor  # among the states


@triton.jit
def load_triangles(pairs: tl.tensor, group: Group, GROUP: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The group's heads have the same raw pairs, so their gradients add up before the matmuls."""
    i, j = tl.arange(0, TILE)[:, None], tl.arange(0, TILE)[None, :]
    tile = load_rows(pairs, group.row, i < group.count, TILE)
    if GROUP > 1:
        total = tile.to(tl.float32)
        for member in tl.range(1, GROUP, num_stages=1):
            total += load_rows(pairs, group.row + member * group.rows_per_head, i < group.count, TILE)
        tile = to_operand(total, tile.dtype)
    return tl.where(j <= i, tile, 0.0).to(tile.dtype), tl.where(j <= i, 0.0, tile).to(tile.dtype)


@triton.jit
def times_state(
    rows: tl.tensor, valid: tl.tensor, state: tl.tensor, V: tl.constexpr, VP: tl.constexpr, KP: tl.constexpr
) -> tl.tensor:
    """x Sᵀ [64, KP], from pointers to the rows of x [64, V] and to Sᵀ [VP, KP]."""
    total = tl.zeros((TILE, KP), tl.float32)
    for offset in range(0, VP, TILE):
        values = offset + tl.arange(0, TILE)
        x = tl.load(rows + values[None, :], mask=valid & (values < V)[None, :], other=0.0)
        tile = tl.load(state + (values[:, None] * KP + tl.arange(0, KP)[None, :]))
        total = tl.dot(to_operand(x, tile.dtype), tile, total)
    return total


@triton.jit
def store_key_gradient(
    rows: tl.tensor, dx: tl.tensor, x: tl.tensor, norm: tl.tensor, mask: tl.tensor, NORMALIZE: tl.constexpr
) -> None:
    """dx is the gradient of the raw x with its norm held fixed."""
    if NORMALIZE:
        dx -= x * (tl.sum(x * dx, 1) * norm * norm)[:, None]
    tl.store(rows + tl.arange(0, dx.shape[1])[None, :], dx, mask=mask)


@triton.jit
def inner_product(x: tl.tensor, y: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    STEP: tl.constexpr = 1024
    total = tl.zeros((STEP,), tl.float32)
    for offset in tl.range(0, SIZE, STEP, loop_unroll_factor=8):
        elements = offset + tl.arange(0, STEP)
        total += tl.load(x + elements).to(tl.float32) * tl.load(y + elements).to(tl.float32)
    return tl.sum(total)


@triton.jit
def add_state_terms(
    dx: tl.tensor,
    x: tl.tensor,
    paired: Strided,
    tokens: tl.tensor,
    states: tl.tensor,
    beta: Strided,
    record: ChunkRecord,
    partials: tl.tensor,
    group: Group,
    first: tl.tensor,
    ROLE: tl.constexpr,
    V: tl.constexpr,
    VP: tl.constexpr,
    SIGMOID_SCALE: tl.constexpr,
) -> tl.tensor:
    """dx plus the group's gradients of x [64, KP] in one role: do Sᵀ, v_new dSᵀ or dv Sᵀ, times the role's factor.

    `paired` is do or dv, or None for v_new. It also writes each head's partial for the role.
    """
    KP: tl.constexpr = x.shape[1]
    t = tl.arange(0, TILE)
    for member in tl.range(group.size, num_stages=1, disable_licm=True):  # hoisted, x would wait in fp32, and spill
        head, row = group.head + member, group.row + member * group.rows_per_head
        factor = tl.load(record.norms + (row + t) * NORM_COLUMNS + 3 + ROLE, mask=t < group.count, other=0.0)
        if ROLE == WRITE:
            rows = record.v_new + (row + t[:, None]) * VP
            betas = load_beta(token_pointers(beta, group.batch, first + t, head), t < group.count, SIGMOID_SCALE)
        else:
            rows = token_pointers(paired, group.batch, tokens, head)
        state = states + (group.tile + member) * (VP * KP)
        term = times_state(rows, t[:, None] < group.count, state, V, VP, KP)
        tl.store(partials + (row + t) * PARTIALS + ROLE, tl.sum(x * term, 1) * factor, mask=t < group.count)
        if ROLE == WRITE:
            factor *= betas
        dx += term * factor[:, None]
        if ROLE == WRITE:  # while dS is in the L2 cache
            kept = inner_product(record.states + (group.tile + member) * (VP * KP), state, VP * KP)
            tl.store(partials + (row + t) * PARTIALS + DECAY, kept, mask=t < group.count)
    return dx


@triton.jit
def load_column(rows: tl.tensor, COLUMN: tl.constexpr, mask: tl.tensor) -> tl.tensor:
    return tl.load(rows + COLUMN, mask=mask, other=0.0)


@triton.jit(do_not_specialize=["sequences", "length"])
def keys_backward_kernel(
    q: Strided,
    k: Strided,
    p: Strided,  # None if the state is read through k
    raw_gate: Strided,  # None unless the gate is fused
    A_log: tl.tensor,
    dt_bias: tl.tensor,
    dq_out: Strided,
    dk_out: Strided,
    dp_out: Strided,
    dg_out: Strided,
    d_beta_out: Strided,
    d_A_log: tl.tensor,
    d_dt_bias: tl.tensor,
    decay: tl.tensor,
    d_states: tl.tensor,
    beta: Strided,
    do: Strided,
    dv: Strided,
    record: ChunkRecord,
    d_raw_pairs: tl.tensor,
    partials: tl.tensor,
    cu_seqlens: tl.tensor,
    sequences: tl.tensor,
    length: tl.tensor,
    HV: tl.constexpr,
    V: tl.constexpr,
    VP: tl.constexpr,
    GROUP: tl.constexpr,
    K: tl.constexpr,
    KP: tl.constexpr,
    NORMALIZE: tl.constexpr,
    SIGMOID_SCALE: tl.constexpr,
    READS_BEFORE_DECAY: tl.constexpr,
) -> None:
    """The norms need whole rows, so it takes all channels of one gradient, and then the next."""
    operand: tl.constexpr = d_states.dtype.element_ty
    # Whether dk starts from its pairs, whose operands then need not outlive its loops. In fp32 that would take more
    # than 99 KiB of shared memory.
    PAIRS_FIRST: tl.constexpr = p is None and operand != tl.float32
    chunk_index, key_head = tl.program_id(0) // (HV // GROUP), tl.program_id(0) % (HV // GROUP)
    batch, first, count = locate_chunk(chunk_index, cu_seqlens, sequences, length, TILE)
    if count <= 0:
        return
    row = head_major_row(key_head * GROUP, batch, first, cu_seqlens, sequences, length)
    rows_per_head = head_major_row(key_head * GROUP + 1, batch, first, cu_seqlens, sequences, length) - row
    # Comba's loops over one head must stay loops. Otherwise Triton 3.9 overlaps their registers, and spills.
    size = tl.minimum(count, 1) if GROUP == 1 and p is not None else GROUP
    group = Group(batch, count, size, rows_per_head, key_head * GROUP, row, tl.program_id(0).to(tl.int64) * GROUP)
    t = tl.arange(0, TILE)
    i, channels = t[:, None], tl.arange(0, KP)[None, :]
    tokens, mask = first + i, (i < count) & (channels < K)
    norms, zeros = record.norms + (row + t) * NORM_COLUMNS, tl.zeros((TILE, KP), tl.float32)
    q_norm, k_norm = load_column(norms, QUERY, t < count), load_column(norms, WRITE, t < count)
    if p is not None:  # each rule loads these where it measures faster
        d_lower, d_upper = load_triangles(d_raw_pairs, group, GROUP)
        key = to_operand(load_tokens(k, batch, tokens, key_head, channels, mask), operand)

    # Queries read the state.
    query = to_operand(load_tokens(q, batch, tokens, key_head, channels, mask), operand)
    dq = add_state_terms(
        zeros, query, do, tokens, record.states, None, record, partials, group, first, QUERY, V, VP, None
    )
    if p is None:
        d_lower, d_upper = load_triangles(d_raw_pairs, group, GROUP)
        key = to_operand(load_tokens(k, batch, tokens, key_head, channels, mask), operand)
    dq = tl.dot(d_lower, key, dq)
    store_key_gradient(token_pointers(dq_out, batch, tokens, key_head), dq, query, q_norm, mask, NORMALIZE)

    # So do the read keys, to predict v. Each section computes the same valid token indices by a different expression.
    # Otherwise the compiler would keep their addresses live from one section to the next, and spill.
    tokens = first + tl.minimum(i, count - 1)
    read_key = to_operand(load_tokens(k if p is None else p, batch, tokens, key_head, channels, mask), operand)
    dp = zeros
    if PAIRS_FIRST:
        dp = tl.dot(d_upper.T, key, tl.dot(d_upper, key, tl.dot(d_lower.T, query)))
    dp = add_state_terms(
        dp, read_key, dv, tokens, record.states, None, record, partials, group, first, READ, V, VP, None
    )
    if p is None:  # then dp is a part of dk
        dk, key = dp, read_key
    else:
        dp, p_norm = tl.dot(d_upper.T, key, dp), load_column(norms, READ, t < count)
        store_key_gradient(token_pointers(dp_out, batch, tokens, key_head), dp, read_key, p_norm, mask, NORMALIZE)
        tokens = first + i % count
        dk, key = zeros, to_operand(load_tokens(k, batch, tokens, key_head, channels, mask), operand)

    # Keys write to it.
    dk = add_state_terms(
        dk, key, None, None, d_states, beta, record, partials, group, first, WRITE, V, VP, SIGMOID_SCALE
    )
    tokens = first + i % count
    if not PAIRS_FIRST:
        if operand == tl.float32:  # kept until now, they would not fit in 99 KiB of shared memory beside wide keys
            d_lower, d_upper = load_triangles(d_raw_pairs, group, GROUP)
        dk = tl.dot(d_lower.T, to_operand(load_tokens(q, batch, tokens, key_head, channels, mask), operand), dk)
        if p is None:
            dk = tl.dot(d_upper.T, key, tl.dot(d_upper, key, dk))
        else:
            dk = tl.dot(d_upper, to_operand(load_tokens(p, batch, tokens, key_head, channels, mask), operand), dk)
    store_key_gradient(token_pointers(dk_out, batch, tokens, key_head), dk, key, k_norm, mask, NORMALIZE)

    # Each head's dg and dbeta, from its partials.
    tl.debug_barrier()  # orders the partials' stores above before their loads below, which other threads make
    for member in tl.range(GROUP, num_stages=1):
        head, tile = group.head + member, group.tile + member
        own = partials + (row + member * rows_per_head + t) * PARTIALS
        betas = token_pointers(beta, batch, first + t, head)
        strength = load_beta(betas, t < count, SIGMOID_SCALE)
        d_query, d_read = load_column(own, QUERY, t < count), load_column(own, READ, t < count)
        d_write, d_beta = load_column(own, WRITE, t < count), load_column(own, PAIRS_BETA, t < count)
        dg = load_column(own, PAIRS_GATE, t < count) + load_column(own, DECAY, t < count) * tl.load(decay + tile * KP)
        dg += state_decays_backward(d_query, d_read, d_write * strength, READS_BEFORE_DECAY)
        if raw_gate is not None:
            raw = tl.load(token_pointers(raw_gate, batch, first + t, head), mask=t < count, other=0.0)
            x, rate = gate_argument(raw, A_log, dt_bias, head, 0, 1)
            dg, d_log_rate = log_gate_backward(tl.where(t < count, dg, 0.0), x, rate, None)
            tl.store(d_A_log + tile, tl.sum(d_log_rate))
            tl.store(d_dt_bias + tile, tl.sum(dg))
        tl.store(token_pointers(dg_out, batch, first + t, head), dg, mask=t < count)
        d_beta += tl.where(tl.abs(strength) >= DIVISIBLE_BETA, 0.0, d_write)
        d_beta = beta_backward(d_beta, betas, t < count, SIGMOID_SCALE)
        tl.store(token_pointers(d_beta_out, batch, first + t, head), d_beta, mask=t < count)
