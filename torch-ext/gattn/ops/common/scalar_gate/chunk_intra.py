"""The token-parallel (intra-chunk) forward: the terms of the WY form, from a chunk's q, k, p, g and beta.

A program takes one chunk and value head: q, k and the read keys p [64, K], and g and beta [64]. It builds the pairs
[64, 64], solves for T, and writes the `ChunkTerms` that the scan reads (see `common/workspace.py`).

A head has one gate, so the decays and the norms can scale the results of the matmuls q kᵀ and k pᵀ, the *raw pairs*.
It needs none of KDA's levels, and q, k and p enter those matmuls unrounded.
"""

import triton
import triton.language as tl
from torch import Tensor

from ...utils.launch import launch
from ...utils.sequences import head_major_row, locate_chunk
from ...utils.tiles import Strided, strided, to_operand, token_pointers
from ..gate import inverse_lengths, load_beta, log_gate
from ..inputs import DeltaInputs, Gating
from ..solve import diagonal_blocks, solve
from ..workspace import TILE, ChunkRecord, ChunkTerms, Workspace, new_rows
from .decays import running_sums, split_exponent

NORM_COLUMNS = tl.constexpr(6)  # the norms of q, k and p, then the factors with which each meets the state


def new_gates(inputs: DeltaInputs) -> Tensor:
    """[HV, tokens, 64]: the factors that turn a chunk's raw pairs into its pairs, which are decays times norms."""
    return new_rows(inputs, TILE.value)


def prepare(gating: Gating, inputs: DeltaInputs, workspace: Workspace, chunk: int, resets: Tensor | None) -> None:
    sequences, (heads, _, key_columns) = inputs.sequences, workspace.terms.queries.shape
    launch(prepare_scalar_gate_kernel, sequences.max_chunks(chunk) * heads)(
        *(None if x is None else strided(x) for x in (inputs.q, inputs.k, inputs.p, inputs.g, inputs.beta)),
        *inputs.gate_arguments[:2],
        inputs.scale,
        *workspace,
        *sequences.kernel_arguments,
        CHUNK=chunk,
        HV=heads,
        GROUP=heads // inputs.q.shape[2],
        K=inputs.q.shape[3],
        KP=key_columns,
        NORMALIZE=inputs.normalize,
        SIGMOID_SCALE=inputs.beta_sigmoid_scale,
        READS_BEFORE_DECAY=gating.reads_before_decay,
        resets=resets,
        num_stages=1,
        # Three programs on an SM, where that takes few spills.
        maxnreg=168 if inputs.p is None and workspace.terms.queries.element_size() == 2 else None,
    )


@triton.jit
def add_squares(squares: tl.tensor, x: tl.tensor) -> tl.tensor:
    """Each token has eight partial sums, one for each thread that loads a part of it."""
    x = x.to(tl.float32).reshape(TILE, 8, TILE // 8)
    return squares + tl.sum(x * x, 2)


@triton.jit
def laid_out_as(x: tl.tensor, accumulator: tl.tensor) -> tl.tensor:
    """x broadcast to an accumulator's shape and layout. Otherwise Triton builds it in another layout and converts."""
    return tl.where(tl.arange(0, TILE)[:, None] >= 0, x, accumulator)


@triton.jit(do_not_specialize=["sequences", "length"])
def prepare_scalar_gate_kernel(
    q: Strided,
    k: Strided,
    p: Strided,  # None if the state is read through k
    g: Strided,
    beta: Strided,
    A_log: tl.tensor,
    dt_bias: tl.tensor,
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
    READS_BEFORE_DECAY: tl.constexpr,
    resets: tl.tensor,
) -> None:
    """Two passes over the channels. The second hits in the L2 cache."""
    operand: tl.constexpr = terms.queries.dtype.element_ty
    pair_type: tl.constexpr = tl.float16 if q.data.dtype.element_ty == tl.float16 else operand
    # Unit keys keep the triangular solve inside fp16's range. Others take tf32, which has the same precision.
    solve_type: tl.constexpr = tl.float16 if NORMALIZE else tl.float32
    UNROLL: tl.constexpr = 2 if operand == tl.bfloat16 else 1  # more loads in flight, as far as registers allow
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
    p_rows = k_rows if p is None else token_pointers(p, batch, first + i, head // GROUP)
    betas = load_beta(token_pointers(beta, batch, first + t, head), t < count, SIGMOID_SCALE)
    raw_gate = tl.load(token_pointers(g, batch, first + t, head), mask=t < count, other=0.0)

    lower, upper = tl.zeros((TILE, TILE), tl.float32), tl.zeros((TILE, TILE), tl.float32)
    q_squares = tl.zeros((TILE, 8), tl.float32)
    k_squares, p_squares = q_squares, q_squares
    for offset in tl.range(0, KP, TILE, loop_unroll_factor=UNROLL):
        channels = offset + j
        mask = valid & (channels < K)
        query = to_operand(tl.load(q_rows + channels, mask=mask, other=0.0), pair_type)
        key = to_operand(tl.load(k_rows + channels, mask=mask, other=0.0), pair_type)
        read_key = key if p is None else to_operand(tl.load(p_rows + channels, mask=mask, other=0.0), pair_type)
        lower, upper = tl.dot(query, key.T, lower), tl.dot(key, read_key.T, upper)
        if NORMALIZE:
            q_squares = add_squares(q_squares, query)
            k_squares = add_squares(k_squares, key)
            if p is not None:
                p_squares = add_squares(p_squares, read_key)
    q_norm, k_norm = inverse_lengths(tl.sum(q_squares, 1), NORMALIZE), inverse_lengths(tl.sum(k_squares, 1), NORMALIZE)
    p_norm = k_norm if p is None else inverse_lengths(tl.sum(p_squares, 1), NORMALIZE)

    gate = log_gate(raw_gate, t < count, A_log, dt_bias, None, head, 0, 1)
    inclusive, at_read, whole = running_sums(gate, resets, first + t, t < count, READS_BEFORE_DECAY)
    tl.store(terms.decay + tl.program_id(0).to(tl.int64) * KP + tl.arange(0, KP), tl.exp2(whole.to(tl.float32)))
    through, through_factor = split_exponent(inclusive)
    before, before_factor = split_exponent(at_read)
    q_factor, k_factor, p_factor = q_norm * through_factor, k_norm / through_factor, p_norm * before_factor
    raw_pairs = tl.where(j <= i, lower, upper)
    own = laid_out_as(through[:, None], raw_pairs)
    factors = tl.exp2(tl.where(j <= i, own - through[None, :], before[None, :] - own))
    factors *= tl.where(j <= i, laid_out_as(q_factor[:, None], raw_pairs), k_factor[:, None])
    factors *= tl.where(j <= i, laid_out_as(k_factor[None, :], raw_pairs), p_factor[None, :])
    pairs = raw_pairs * factors
    # The same for each token's q, p and k against the state.
    q_factor, p_factor = scale * q_factor * tl.exp2(through), -p_factor * tl.exp2(before)
    k_factor = k_norm * tl.exp2((whole - inclusive).to(tl.float32))

    square = row * TILE + (i * TILE + j)
    scores = tl.where(j <= i, pairs * (scale * betas)[None, :], 0.0)
    tl.store(terms.scores + square, to_operand(scores, operand), mask=valid)
    if record is not None:
        tl.store(gates + square, factors, mask=valid)
        tl.store(record.pairs + square, pairs, mask=valid)
        columns = (q_norm, k_norm, p_norm, q_factor, k_factor, p_factor)
        for column in tl.static_range(NORM_COLUMNS):
            tl.store(record.norms + (row + t) * NORM_COLUMNS + column, columns[column], mask=t < count)
    system = pairs * -betas[:, None]
    ut_transform = solve(diagonal_blocks(system), system, solve_type).to(tl.float32)
    rounded = to_operand(ut_transform, operand)
    tl.store(terms.ut_transform + square, rounded, mask=valid)
    if record is not None:
        tl.store(record.remainder + square, ut_transform - rounded, mask=valid)
    # With a repeated key, w is a small difference of nearly equal rows. bf16's 8 bits are too few for its weights.
    weights = ut_transform * p_factor[:, None]
    high = to_operand(weights, operand)
    low = (weights - high).to(operand)

    for offset in tl.range(0, KP, TILE, loop_unroll_factor=UNROLL):
        channels = offset + j
        mask = valid & (channels < K)
        query, key = tl.load(q_rows + channels, mask=mask, other=0.0), tl.load(k_rows + channels, mask=mask, other=0.0)
        read_key = to_operand(key if p is None else tl.load(p_rows + channels, mask=mask, other=0.0), operand)
        place = row * KP + (i * KP + channels)
        tl.store(terms.queries + place, to_operand(query * q_factor[:, None], operand), mask=valid)
        tl.store(terms.decayed_keys + place, to_operand(key * (betas * k_factor)[:, None], operand), mask=valid)
        w = tl.dot(low.T, read_key, tl.dot(high.T, read_key))
        tl.store(terms.w + place, to_operand(w, operand), mask=valid)
