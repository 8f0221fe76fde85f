"""KDA's token-parallel (intra-chunk) forward: the terms of the WY form, from a chunk's q, k, g and beta.

A program takes one chunk and head: q, k and g [64, K], and beta [64]. It builds the pairs [64, 64] level by level (see
`levels.py`), solves for T, and writes the `ChunkTerms` that the scan reads (see `common/workspace.py`).

Like the backward's, this kernel is bound by latency, not bandwidth: it uses all 255 registers, so an SM holds only
eight warps.
"""

from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ..common.gate import finite_log2, inverse_lengths, load_beta, log_gate, with_resets
from ..common.inputs import DeltaInputs
from ..common.solve import NEAR_LEVELS, SUB_CHUNK, SUB_CHUNKS, level_span, repeat_blocks, separated_at, solve
from ..common.workspace import (
    TILE,
    ChunkRecord,
    ChunkTerms,
    CompactTerms,
    Workspace,
    new_compact_terms,
    padded_keys,
)
from ..utils.launch import launch
from ..utils.sequences import head_major_row, locate_chunk
from ..utils.tiles import Strided, ones_where, strided, to_operand, token_pointers, with_constant_stride
from .levels import decayed


def launch_prepare(
    kernel: Any,
    as_strided: Callable[[Tensor], Strided],
    inputs: DeltaInputs,
    results: tuple[Any, ...],
    chunk: int,
    resets: Tensor | None,
    **options: Any,
) -> None:
    sequences, heads = inputs.sequences, inputs.v.shape[2]
    launch(kernel, sequences.max_chunks(chunk) * heads)(
        *map(as_strided, (inputs.q, inputs.k, inputs.g)),
        strided(inputs.beta),
        *inputs.gate_arguments,
        inputs.scale,
        *results,
        *sequences.kernel_arguments,
        CHUNK=chunk,
        HV=heads,
        GROUP=heads // inputs.q.shape[2],
        K=inputs.q.shape[3],
        KP=padded_keys(inputs.q.shape[3]),
        NORMALIZE=inputs.normalize,
        SIGMOID_SCALE=inputs.beta_sigmoid_scale,
        resets=resets,
        **options,
    )


def prepare(inputs: DeltaInputs, workspace: Workspace, chunk: int, resets: Tensor | None) -> None:
    launch_prepare(prepare_kernel, strided, inputs, workspace, chunk, resets, num_stages=1)


def prepare_fused(inputs: DeltaInputs, chunk: int, resets: Tensor | None) -> CompactTerms:
    from .chunk_intra_sm90 import prepare_sm90_kernel

    terms = new_compact_terms(inputs, chunk)
    # With 128 registers, four programs share an SM. Without the norm, Triton 3.9 would spill.
    registers = 128 if inputs.normalize else 168
    launch_prepare(prepare_sm90_kernel, with_constant_stride, inputs, (terms,), chunk, resets, maxnreg=registers)
    return terms


@triton.jit
def add_near_pairs(pairs: tl.tensor, q: tl.tensor, k: tl.tensor, gate: tl.tensor) -> tl.tensor:
    """Add a tile of channels to the pairs' diagonal blocks. Tiles are [4, 16, ...]: a sub-chunk for each warp."""
    i, j = tl.arange(0, SUB_CHUNK)[None, :, None], tl.arange(0, SUB_CHUNK)[None, None, :]
    # Negated, both are operands of their own. Triton 3.8 would pass those that two MMAs share through shared memory.
    pairs = tl.where(i == j, tl.dot(-q, (-k).trans(0, 2, 1), pairs), pairs)
    for level in tl.static_range(NEAR_LEVELS):
        span = tl.broadcast_to(ones_where(level_span(i, j, level), tl.float16), pairs.shape)
        decay = tl.exp2(tl.dot(span, gate))
        keys = decayed(k, decay)
        pairs = tl.where(separated_at(j, i, level), tl.dot(decayed(q, decay), keys.trans(0, 2, 1), pairs), pairs)
        pairs = tl.where(separated_at(i, j, level), tl.dot(keys, keys.trans(0, 2, 1), pairs), pairs)
    return pairs


@triton.jit
def add_far_pairs(pairs: tl.tensor, q: tl.tensor, k: tl.tensor, gate: tl.tensor, LEVEL: tl.constexpr) -> tl.tensor:
    """Add a tile of channels to one level's pairs; other entries get garbage. One matmul fills both triangles."""
    i, j = tl.arange(0, TILE)[:, None], tl.arange(0, TILE)[None, :]
    decay = tl.exp2(tl.dot(ones_where(level_span(i, j, LEVEL), tl.float16), gate))
    rows = tl.where(i & (1 << LEVEL) != 0, q, k)
    return tl.dot(decayed(rows, decay), decayed(k, decay).T, pairs)


@triton.jit
def diagonal(blocks: tl.tensor) -> tl.tensor:
    """[64] from the diagonal blocks [4, 16, 16]."""
    own = tl.arange(0, SUB_CHUNK)[None, :, None] == tl.arange(0, SUB_CHUNK)[None, None, :]
    return tl.sum(tl.where(own, blocks, 0.0), 2).reshape(TILE)


@triton.jit(do_not_specialize=["sequences", "length"])
def prepare_kernel(
    q: Strided,
    k: Strided,
    g: Strided,
    beta: Strided,
    A_log: tl.tensor,
    dt_bias: tl.tensor,
    lower_bound: tl.tensor,
    scale: tl.tensor,
    terms: ChunkTerms,
    gates: tl.tensor,
    record: ChunkRecord,
    cu_seqlens: tl.tensor,
    sequences: tl.tensor,
    length: tl.tensor,
    CHUNK: tl.constexpr,
    HV: tl.constexpr,
    GROUP: tl.constexpr,
    K: tl.constexpr,
    KP: tl.constexpr,
    NORMALIZE: tl.constexpr,
    SIGMOID_SCALE: tl.constexpr,
    resets: tl.tensor,
) -> None:
    """Three passes over the channels, since a single pass would spill. The later two hit in the L2 cache."""
    operand: tl.constexpr = terms.queries.dtype.element_ty
    pair_type: tl.constexpr = tl.float16 if q.data.dtype.element_ty == tl.float16 else operand  # decays only shrink it
    # Unit keys keep the triangular solve inside fp16's range. Others take tf32, which has the same precision.
    solve_type: tl.constexpr = tl.float16 if NORMALIZE else tl.float32
    chunk_index, head = tl.program_id(0) // HV, tl.program_id(0) % HV
    batch, first, count = locate_chunk(chunk_index, cu_seqlens, sequences, length, CHUNK)
    if count <= 0:
        return
    row = head_major_row(head, batch, first, cu_seqlens, sequences, length)
    t = tl.arange(0, TILE)
    i, j = t[:, None], t[None, :]
    valid = i < count
    q_rows = token_pointers(q, batch, first + i, head // GROUP)
    k_rows = token_pointers(k, batch, first + i, head // GROUP)
    g_rows = token_pointers(g, batch, first + i, head)
    betas = load_beta(token_pointers(beta, batch, first + t, head), t < count, SIGMOID_SCALE)

    # The gates, the near pairs and the lengths. q and k stay raw, which rounds nothing; their norms scale the results.
    near = tl.zeros((SUB_CHUNKS, SUB_CHUNK, SUB_CHUNK), tl.float32)
    q_gram, k_gram = near, near
    for offset in tl.range(0, KP, TILE, num_stages=2):
        channels = offset + j
        mask = valid & (channels < K)
        raw = tl.load(g_rows + channels, mask=mask, other=0.0)
        gate = finite_log2(log_gate(raw, mask, A_log, dt_bias, lower_bound, head, channels, K))
        gate = with_resets(gate, resets, first + i, valid)
        query = to_operand(tl.load(q_rows + channels, mask=mask, other=0.0), pair_type)
        query = query.reshape(SUB_CHUNKS, SUB_CHUNK, TILE)
        key = to_operand(tl.load(k_rows + channels, mask=mask, other=0.0), pair_type)
        key = key.reshape(SUB_CHUNKS, SUB_CHUNK, TILE)
        # Summed in fp32, because a long memory multiplies thousands of these.
        tl.store(terms.decay + tl.program_id(0).to(tl.int64) * KP + offset + t, tl.exp2(tl.sum(gate, 0)))
        gate = gate.to(tl.float16)
        tl.store(gates + row * KP + (i * KP + channels), gate, mask=valid)
        if NORMALIZE:
            q_gram = tl.dot(query, query.trans(0, 2, 1), q_gram)
            k_gram = tl.dot(key, key.trans(0, 2, 1), k_gram)
        near = add_near_pairs(near, query, key, gate.reshape(SUB_CHUNKS, SUB_CHUNK, TILE))
    q_norm, k_norm = inverse_lengths(diagonal(q_gram), NORMALIZE), inverse_lengths(diagonal(k_gram), NORMALIZE)
    tl.debug_barrier()  # orders the stores of `gates` before the next two passes, where other threads load them

    # The far pairs, the scores and the solve.
    level4, level5 = tl.zeros((TILE, TILE), tl.float32), tl.zeros((TILE, TILE), tl.float32)
    for offset in range(0, KP, TILE):
        channels = offset + j
        mask = valid & (channels < K)
        query = to_operand(tl.load(q_rows + channels, mask=mask, other=0.0), pair_type)
        key = to_operand(tl.load(k_rows + channels, mask=mask, other=0.0), pair_type)
        gate = tl.load(gates + row * KP + (i * KP + channels), mask=valid, other=0.0)
        level4 = add_far_pairs(level4, query, key, gate, 4)
        level5 = add_far_pairs(level5, query, key, gate, 5)
    pairs = tl.where(i >> 4 == j >> 4, repeat_blocks(near), tl.where(i >> 5 == j >> 5, level4, level5))
    pairs *= k_norm[None, :]
    square = row * TILE + (i * TILE + j)
    scores = tl.where(j <= i, pairs * (scale * q_norm)[:, None] * betas[None, :], 0.0)
    tl.store(terms.scores + square, to_operand(scores, operand), mask=valid)
    if record is not None:
        tl.store(record.pairs + square, pairs * tl.where(j <= i, q_norm[:, None], k_norm[:, None]), mask=valid)
        tl.store(record.norms + (row + t) * 2, q_norm, mask=t < count)
        tl.store(record.norms + (row + t) * 2 + 1, k_norm, mask=t < count)
    write = betas * k_norm
    near *= -write.reshape(SUB_CHUNKS, SUB_CHUNK, 1) * k_norm.reshape(SUB_CHUNKS, 1, SUB_CHUNK)
    ut_transform = solve(near, pairs * -write[:, None], solve_type)
    rounded = to_operand(ut_transform, operand)
    tl.store(terms.ut_transform + square, rounded, mask=valid)
    # With a repeated key, T takes small differences of nearly equal rows. bf16's 8 bits are too few for that.
    remainder = (ut_transform - rounded.to(solve_type)).to(operand)
    if record is not None:
        tl.store(record.remainder + square, remainder, mask=valid)

    # The queries, w and the decayed keys. The keys in w are rounded at the queries' scale, so that where q = k both
    # round alike, and their terms in the state's gradient still cancel.
    key_scale = tl.where(tl.abs(scale) > 1e-6, scale, 1.0)
    start_span, end_span = ones_where(j <= i, tl.float16), ones_where(j > i, tl.float16)
    for offset in range(0, KP, TILE):
        channels = offset + j
        mask = valid & (channels < K)
        query, key = tl.load(q_rows + channels, mask=mask, other=0.0), tl.load(k_rows + channels, mask=mask, other=0.0)
        place = row * KP + (i * KP + channels)
        gate = tl.load(gates + place, mask=valid, other=0.0)
        from_start = tl.exp2(tl.dot(start_span, gate))
        queries = to_operand(query * from_start * (scale * q_norm[:, None]), operand)
        keys = to_operand(key * from_start * (key_scale * k_norm[:, None]), operand)
        w = tl.dot(rounded.T, keys)
        w = tl.dot(remainder.T, keys, w) * (-1 / key_scale)
        decayed_keys = to_operand(key * tl.exp2(tl.dot(end_span, gate)) * write[:, None], operand)
        tl.store(terms.queries + place, queries, mask=valid)
        tl.store(terms.w + place, to_operand(w, operand), mask=valid)
        tl.store(terms.decayed_keys + place, decayed_keys, mask=valid)
