"""From the projection's split-K partial sums to the gates `pre`, `post` and `comb`, and the backward of that.

`mixes` [T, MIXES] is the projection after the RMS norm, and is saved for the backward. Its first R columns hold
rms_norm(x) @ fnᵀ, and column R holds the norm's reciprocal (rstd).

The forward's functions run inside `collapse_kernel`. A program of `gates_backward_kernel` takes a tile of tokens, and
recomputes their Sinkhorn iterations.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..utils.launch import launch
from ..utils.tiles import dense, power_of_two, side
from .arguments import Options, Weights
from .matmul import halves
from .sinkhorn import row_softmax, sinkhorn, sinkhorn_backward
from .streams import Streams


@triton.jit
def sum_splits(
    rows: tl.tensor, columns: tl.tensor, mask: tl.tensor, splits: tl.tensor, MIXES: tl.constexpr, BS: tl.constexpr
) -> tl.tensor:
    """[tokens, columns], where rows [tokens, 1] points to each token's partial sums [splits, MIXES].

    For one token, the splits are spread over the threads. For several, each thread adds all splits of its elements.
    Given a tile [tokens, splits, columns], Triton 3.9 would spread the splits over threads that all repeat Sinkhorn.
    """
    if rows.shape[0] == 1:
        sums = tl.zeros((1, BS, columns.shape[1]), tl.float32)
        for start in tl.range(0, splits, BS):
            split = start + tl.arange(0, BS)[None, :, None]
            pointers = (rows + columns)[:, None, :] + split * MIXES
            sums += tl.load(pointers, mask=mask[:, None, :] & (split < splits), other=0.0)
        total = tl.sum(sums, 1)
    else:
        total = tl.zeros((rows.shape[0], columns.shape[1]), tl.float32)
        for start in tl.range(0, splits, BS):
            for offset in tl.static_range(BS):
                total += tl.load(rows + columns + (start + offset) * MIXES, mask & (start + offset < splits), 0.0)
    return total


@triton.jit
def normalised(sums: tl.tensor, norm_eps: tl.tensor, R: tl.constexpr, SIZE: tl.constexpr) -> tl.tuple:
    """The mixes and the rstd, from the summed splits. A token has SIZE = n · D elements."""
    at_norm = tl.arange(0, sums.shape[1])[None, :] == R
    inverse_norm = tl.rsqrt(tl.sum(tl.where(at_norm, sums, 0.0), 1, keep_dims=True) / SIZE + norm_eps)
    return tl.where(at_norm, 1.0, sums) * inverse_norm, inverse_norm


@triton.jit
def load_affine(scale: tl.tensor, base: tl.tensor, rows: tl.tensor, mask: tl.tensor, N: tl.constexpr) -> tl.tuple:
    """The scale and the base of the given rows of fn."""
    scales = tl.load(scale + tl.minimum(rows // N, 2), mask=mask, other=0.0)
    return scales.to(tl.float32), tl.load(base + rows, mask=mask, other=0.0).to(tl.float32)


@triton.jit
def comb_cells(N: tl.constexpr, BN: tl.constexpr) -> tl.tuple:
    """For a flat tile [1, BN · BN]: each cell's offset in a dense n × n matrix, and a mask that hides the padding."""
    cells = tl.arange(0, BN * BN)[None, :]
    return cells // BN * N + cells % BN, (cells // BN < N) & (cells % BN < N)


@triton.jit
def as_matrices(x: tl.tensor, BN: tl.constexpr) -> tl.tensor:
    return tl.reshape(x, (x.shape[0], BN, BN))


@triton.jit
def comb_from_logits(
    logits: tl.tensor, valid: tl.tensor, settings: Options, N: tl.constexpr, BN: tl.constexpr
) -> tl.tensor:
    """comb from its logits, both in flat tiles."""
    valid = as_matrices(valid, BN)
    softmax = row_softmax(as_matrices(logits, BN), valid)
    return tl.reshape(sinkhorn(softmax, valid, settings.eps, settings.sinkhorn_iters, None, N), logits.shape)


def gates_backward(
    x: Streams,
    mixes: Tensor,
    weights: Weights,
    options: Options,
    d_pre: Tensor,
    d_post: Tensor | None = None,
    d_comb: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """d_projection [T, terms, padded rows], the factors [T, n + 1], and the gradients of scale and base.

    d_projection is the gradient of x @ fnᵀ, as a sum of one or two bf16 terms (see `halves`). With the factors,
    dx[i] = (d_projection @ fn)[i] + factors[i] d_collapsed + factors[n] x[i], and d_fn = d_projectionᵀ @ x.
    """
    (tokens, n, width), rows, gate_count = x.data.shape, len(weights.fn), len(weights.scale)
    block_tokens = 32 if n <= 4 else 8
    programs = -(-tokens // block_tokens)
    # bf16 streams get gradients of bf16's accuracy, for a third of the matmuls.
    terms = 1 if x.data.dtype == torch.bfloat16 else 2
    d_projection = mixes.new_empty((tokens, terms, side(rows)), dtype=torch.bfloat16)
    factors, d_affine = mixes.new_empty(tokens, n + 1), mixes.new_empty(rows + gate_count, programs)
    steps = 2 * options.sinkhorn_iters
    history = None if d_comb is None else mixes.new_empty(programs, steps, block_tokens, power_of_two(n))
    launch(gates_backward_kernel, programs)(
        mixes,
        dense(weights.scale),
        dense(weights.base),
        options,
        d_pre,
        dense(d_post),
        dense(d_comb),
        history,
        d_projection,
        factors,
        d_affine,
        tokens,
        N=n,
        D=width,
        R=rows,
        MIXES=mixes.shape[-1],
        TERMS=terms,
        BT=block_tokens,
        BN=power_of_two(n),
        BR=d_projection.shape[2],
        num_warps=4,
    )
    d_base, d_scale = d_affine.sum(1).split([rows, gate_count])
    return d_projection, factors, d_scale.to(weights.scale.dtype, copy=True), d_base.to(weights.base.dtype, copy=True)


@triton.jit
def store_terms(pointers: tl.tensor, x: tl.tensor, mask: tl.tensor, TERMS: tl.constexpr, BR: tl.constexpr) -> None:
    for term in tl.static_range(TERMS):
        tl.store(pointers + term * BR, halves(x)[term], mask=mask)


@triton.jit(do_not_specialize=["T"])
def gates_backward_kernel(
    mixes: tl.tensor,
    scale: tl.tensor,
    base: tl.tensor,
    settings: Options,
    d_pre: tl.tensor,
    d_post: tl.tensor,
    d_comb: tl.tensor,
    history: tl.tensor,
    d_projection: tl.tensor,
    factors: tl.tensor,
    d_affine: tl.tensor,
    T: tl.tensor,
    N: tl.constexpr,
    D: tl.constexpr,
    R: tl.constexpr,
    MIXES: tl.constexpr,
    TERMS: tl.constexpr,
    BT: tl.constexpr,
    BN: tl.constexpr,
    BR: tl.constexpr,
) -> None:
    """d_affine [R + scales, programs] gets this program's partial sums of d_base, and then of d_scale."""
    program, programs = tl.program_id(0).to(tl.int64), tl.num_programs(0).to(tl.int64)
    tokens, rows = program * BT + tl.arange(0, BT)[:, None], tl.arange(0, BR)[None, :]
    mask, d_rows = tokens < T, d_projection + tokens * (TERMS * BR)
    inverse_norm = tl.load(mixes + tokens * MIXES + R, mask=mask, other=0.0)

    gated = (rows < R) & (rows < 2 * N)
    z = tl.load(mixes + tokens * MIXES + rows, mask=mask & gated, other=0.0)
    scales, bases = load_affine(scale, base, rows, gated, N)
    logits = z * scales + bases
    d_gates = tl.load(d_pre + tokens * N + rows, mask=mask & (rows < N), other=0.0)
    if d_post is not None:
        in_post = mask & gated & (rows >= N)
        d_gates += settings.post_scale * tl.load(d_post + tokens * N + rows - N, mask=in_post, other=0.0)
    d_logits = d_gates * tl.sigmoid(logits) * tl.sigmoid(-logits)  # 1 − sigmoid would cancel
    store_terms(d_rows + rows, d_logits * scales * inverse_norm, mask & (gated | (rows >= R)), TERMS, BR)
    tl.store(d_affine + rows * programs + program, tl.sum(d_logits, 0, keep_dims=True), mask=gated)
    for gate in tl.static_range(1 if d_post is None else 2):
        tl.store(d_affine + (R + gate) * programs + program, tl.sum(tl.where(rows // N == gate, d_logits * z, 0.0)))
    along_z = tl.sum(d_logits * scales * z, 1, keep_dims=True)

    if d_comb is not None:
        cells, valid = comb_cells(N, BN)
        z_cells = tl.load(mixes + tokens * MIXES + 2 * N + cells, mask=mask & valid, other=0.0)
        cell_scale, cell_bases = load_affine(scale, base, 2 * N + cells, valid, N)
        d_cells = tl.load(d_comb + tokens * (N * N) + cells, mask=mask & valid, other=0.0)
        first_step = program * 2 * settings.sinkhorn_iters * BT + tl.arange(0, BT)[:, None]
        d_cells = sinkhorn_backward(
            as_matrices(z_cells * cell_scale + cell_bases, BN),
            as_matrices(d_cells, BN),
            as_matrices(valid, BN),
            settings.eps,
            settings.sinkhorn_iters,
            history + first_step * BN + tl.arange(0, BN)[None, :],
            N,
        )
        d_cells = tl.where(mask & valid, tl.reshape(d_cells, (BT, BN * BN)), 0.0)
        store_terms(d_rows + 2 * N + cells, d_cells * cell_scale * inverse_norm, mask & valid, TERMS, BR)
        tl.store(d_affine + (2 * N + cells) * programs + program, tl.sum(d_cells, 0, keep_dims=True), mask=valid)
        tl.store(d_affine + (R + 2) * programs + program, tl.sum(d_cells * z_cells))
        along_z += tl.sum(d_cells * cell_scale * z_cells, 1, keep_dims=True)

    # z = inverse_norm · projection, and d inverse_norm / dx = −inverse_norm³ x / (n D).
    through_norm = -along_z * inverse_norm * (inverse_norm / (N * D))
    values = tl.where(rows < N, tl.sigmoid(logits) + settings.eps, through_norm)
    tl.store(factors + tokens * (N + 1) + rows, values, mask=mask & (rows <= N))
