"""Comba's token-parallel (intra-chunk) backward: from the reverse scan's d_v_new and dS to the inputs' gradients.

There are two kernels, and a program of each takes one chunk and head:

    pairs   dv, the gradient of the raw pairs [64, 64] (see `chunk_intra.py`), and the pairs' terms of dbeta and dg
    keys    dq, dp and dk through the state and the raw pairs, back through the norms, and the rest of dbeta and dg
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..common.gate import load_beta
from ..common.inputs import DeltaInputs
from ..common.pairs import DIVISIBLE_BETA, beta_gradient, pair_gradients
from ..common.workspace import TILE, ChunkRecord, Workspace, load_rows, new_key_gradient, new_rows, sum_groups
from ..delta.family import ReverseScan
from ..utils.launch import launch
from ..utils.sequences import head_major_row, locate_chunk
from ..utils.tiles import Strided, load_tokens, strided, to_operand, token_pointers
from .gate import pair_decays_backward, state_decays_backward


def chunk_gradients(inputs: DeltaInputs, workspace: Workspace, do: Strided, reverse_scan: ReverseScan) -> list[Tensor]:
    terms, gates, record = workspace
    assert record is not None and inputs.p is not None
    chunks, heads, value_columns, key_columns = record.states.shape
    pipelined = record.states.element_size() == 2
    sizes = {"HV": heads, "V": inputs.v.shape[3], "VP": value_columns, "num_stages": 2 if pipelined else 1}
    d_v_new, d_states = reverse_scan()

    beta, dv = strided(inputs.beta), inputs.v.new_empty(inputs.v.shape)
    d_raw_pairs, partials = torch.empty_like(record.pairs), new_rows(inputs, 2, torch.float32)  # of dbeta and dg
    shared = (beta, do, strided(dv), record, d_raw_pairs, partials, *inputs.sequences.kernel_arguments)
    # With 168 registers, three programs share an SM. That is worth the few spills.
    launch(pairs_backward_comba_kernel, chunks * heads)(
        terms.ut_transform, d_v_new, gates, inputs.scale, *shared, **sizes, maxnreg=168 if pipelined else 255
    )
    del d_v_new  # the results take its memory

    dq, dk, dp = (new_key_gradient(inputs) for _ in "qkp")
    dg, d_beta = (x.new_empty(x.shape) for x in (inputs.g, inputs.beta))
    launch(keys_backward_kernel, chunks * heads)(
        *(strided(x) for x in (inputs.q, inputs.k, inputs.p, dq, dk, dp, dg, d_beta)),
        terms.decay,
        d_states,
        *shared,
        GROUP=heads // inputs.q.shape[2],
        K=inputs.q.shape[3],
        KP=key_columns,
        NORMALIZE=inputs.normalize,
        **sizes,
        num_warps=8 if key_columns > 128 else 4,
        maxnreg=255,
    )
    dq, dk, dp = (sum_groups(inputs, x) for x in (dq, dk, dp))
    inputs.sequences.zero_gaps(dq, dk, dv, dg, d_beta, dp)
    return [dq, dk, dv, dg, d_beta, dp]


@triton.jit(do_not_specialize=["sequences", "length"])
def pairs_backward_comba_kernel(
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
) -> None:
    operand: tl.constexpr = d_v_new.dtype.element_ty
    chunk_index, head = tl.program_id(0) // HV, tl.program_id(0) % HV
    batch, first, count = locate_chunk(chunk_index, cu_seqlens, sequences, length, TILE)
    if count <= 0:
        return
    row = head_major_row(head, batch, first, cu_seqlens, sequences, length)
    t = tl.arange(0, TILE)
    i, j = t[:, None], t[None, :]
    betas = load_beta(token_pointers(beta, batch, first + t, head), t < count, None)

    d_pairs, dv_dot_v_new = pair_gradients(
        ut_transform, d_v_new, do, dv, scale, record, batch, first, count, head, row, V, VP
    )
    earlier_betas = tl.where(j <= i, betas[None, :], betas[:, None])
    d_tile = to_operand(d_pairs * earlier_betas * load_rows(gates, row, i < count, TILE), operand)
    tl.store(d_raw_pairs + row * TILE + (i * TILE + j), d_tile, mask=i < count)

    uses = d_pairs * load_rows(record.pairs, row, i < count, TILE)
    tl.store(partials + (row + t) * 2, beta_gradient(uses, dv_dot_v_new, betas), mask=t < count)
    dg = pair_decays_backward(uses * earlier_betas, operand)
    tl.store(partials + (row + t) * 2 + 1, dg, mask=t < count)


@triton.jit
def load_three(first: tl.tensor, mask: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    return tl.load(first, mask, 0.0), tl.load(first + 1, mask, 0.0), tl.load(first + 2, mask, 0.0)


@triton.jit
def load_triangles(pairs: tl.tensor, row: tl.tensor, valid: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    tile, lower = load_rows(pairs, row, valid, TILE), tl.arange(0, TILE)[None, :] <= tl.arange(0, TILE)[:, None]
    return tl.where(lower, tile, 0.0).to(tile.dtype), tl.where(lower, 0.0, tile).to(tile.dtype)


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


@triton.jit(do_not_specialize=["sequences", "length"])
def keys_backward_kernel(
    q: Strided,
    k: Strided,
    p: Strided,
    dq_out: Strided,
    dk_out: Strided,
    dp_out: Strided,
    dg_out: Strided,
    d_beta_out: Strided,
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
) -> None:
    """One chunk and head. The norms need whole rows, so it takes all channels of one gradient, and then the next."""
    operand: tl.constexpr = d_states.dtype.element_ty
    tile, head = tl.program_id(0).to(tl.int64), tl.program_id(0) % HV
    batch, first, count = locate_chunk(tl.program_id(0) // HV, cu_seqlens, sequences, length, TILE)
    if count <= 0:
        return
    row = head_major_row(head, batch, first, cu_seqlens, sequences, length)
    t = tl.arange(0, TILE)
    i, channels = t[:, None], tl.arange(0, KP)[None, :]
    tokens, valid = first + i, i < count
    mask = valid & (channels < K)
    state, d_state = record.states + tile * (VP * KP), d_states + tile * (VP * KP)
    betas = load_beta(token_pointers(beta, batch, first + t, head), t < count, None)
    q_norm, k_norm, p_norm = load_three(record.norms + (row + t) * 6, t < count)
    q_factor, k_factor, p_factor = load_three(record.norms + (row + t) * 6 + 3, t < count)
    d_lower, d_upper = load_triangles(d_raw_pairs, row, valid)
    key = to_operand(load_tokens(k, batch, tokens, head // GROUP, channels, mask), operand)

    # Queries read the state.
    query = to_operand(load_tokens(q, batch, tokens, head // GROUP, channels, mask), operand)
    dq = times_state(token_pointers(do, batch, tokens, head), valid, state, V, VP, KP)
    dq *= q_factor[:, None]
    d_from_start = tl.sum(query * dq, 1)
    dq = tl.dot(d_lower, key, dq)
    store_key_gradient(token_pointers(dq_out, batch, tokens, head), dq, query, q_norm, mask, NORMALIZE)

    # So does p, to predict v. Each section computes the same valid token indices by a different expression.
    # Otherwise the compiler would keep their addresses live from one section to the next, and spill.
    tokens = first + tl.minimum(i, count - 1)
    read_key = to_operand(load_tokens(p, batch, tokens, head // GROUP, channels, mask), operand)
    dp = times_state(token_pointers(dv, batch, tokens, head), valid, state, V, VP, KP)
    dp *= p_factor[:, None]
    d_before = tl.sum(read_key * dp, 1)
    dp = tl.dot(d_upper.T, key, dp)
    store_key_gradient(token_pointers(dp_out, batch, tokens, head), dp, read_key, p_norm, mask, NORMALIZE)

    # Keys write to it.
    tokens = first + i % count
    key = to_operand(load_tokens(k, batch, tokens, head // GROUP, channels, mask), operand)
    dk = times_state(record.v_new + (row + i) * VP, valid, d_state, V, VP, KP) * k_factor[:, None]
    d_write = tl.sum(key * dk, 1)
    dk *= betas[:, None]
    if operand == tl.float32:  # kept until now, they would not fit in 99 KiB of shared memory beside the widest keys
        d_lower, d_upper = load_triangles(d_raw_pairs, row, valid)
    dk = tl.dot(d_lower.T, to_operand(load_tokens(q, batch, tokens, head // GROUP, channels, mask), operand), dk)
    dk = tl.dot(d_upper, to_operand(load_tokens(p, batch, tokens, head // GROUP, channels, mask), operand), dk)
    store_key_gradient(token_pointers(dk_out, batch, tokens, head), dk, key, k_norm, mask, NORMALIZE)

    # And it decays.
    kept = tl.zeros((TILE * TILE,), tl.float32)
    for offset in tl.range(0, VP * KP, TILE * TILE, loop_unroll_factor=2):
        elements = offset + tl.arange(0, TILE * TILE)
        kept += tl.load(state + elements).to(tl.float32) * tl.load(d_state + elements).to(tl.float32)
    dg = state_decays_backward(d_from_start, d_before, d_write * betas) + tl.sum(kept) * tl.load(decay + tile * KP)
    dg += tl.load(partials + (row + t) * 2 + 1, mask=t < count, other=0.0)
    d_beta = tl.load(partials + (row + t) * 2, mask=t < count, other=0.0)
    d_beta += tl.where(tl.abs(betas) >= DIVISIBLE_BETA, 0.0, d_write)
    tl.store(token_pointers(dg_out, batch, first + t, head), dg, mask=t < count)
    tl.store(token_pointers(d_beta_out, batch, first + t, head), d_beta, mask=t < count)
