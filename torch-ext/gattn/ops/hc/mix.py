"""The residual mix, out[i] = post[i] y + Σ_j comb[j, i] x[j], and its backward. Each is one pass over the streams.

x and out are [T, n, D], y is [T, D], post [T, n] and comb [T, n, n]. Each output stream is a weighted sum of the
*sources*, which are y and then each x[j], and needs no tensor cores.

A forward program takes one token and a tile of columns. A backward program takes one token and loops over its column
tiles, since the gradients of post and comb are sums over D.
"""

import triton
import triton.language as tl
from torch import Tensor

from ..utils.launch import launch
from ..utils.tiles import deinterleave, dense, power_of_two
from .streams import FEW_TOKENS, Streams, fold_rows, load_streams, streams_of


def mix(y: Tensor, x: Tensor, post: Tensor, comb: Tensor | None) -> Tensor:
    out, streams = x.new_empty(x.shape), streams_of(x)
    tokens, n, width = streams.data.shape
    block_columns, warps = (256, 4) if tokens <= FEW_TOKENS else (512, 2)
    launch(mix_kernel, tokens * -(-width // block_columns))(
        streams_of(y.unsqueeze(-2)), streams, dense(post), dense(comb), out, n, width, block_columns, num_warps=warps
    )
    return out


@triton.jit
def load_factors(post: tl.tensor, comb: tl.tensor, tokens: tl.tensor, mask: tl.tensor, N: tl.constexpr) -> tl.tuple:
    """For each output stream, the factor of each source. Without a comb, only y's."""
    factors = ()
    for i in tl.static_range(N):
        row = (tl.load(post + tokens * N + i, mask=mask, other=0.0).to(tl.float32),)
        if comb is not None:
            for j in tl.static_range(N):
                row += (tl.load(comb + (tokens * N + j) * N + i, mask=mask, other=0.0).to(tl.float32),)
        factors += (row,)
    return factors


@triton.jit
def load_sources(
    y: Streams, x: Streams, tokens: tl.tensor, columns: tl.tensor, mask: tl.tensor, N: tl.constexpr, D: tl.constexpr
) -> tl.tuple:
    sources = (load_streams(y, tokens, 0, columns, mask, D).to(tl.float32),)
    for j in tl.static_range(N):
        sources += (load_streams(x, tokens, j, columns, mask, D).to(tl.float32),)
    return sources


@triton.jit
def mixed_stream(sources: tl.tuple, factors: tl.tuple, STREAM: tl.constexpr) -> tl.tensor:
    if len(factors[STREAM]) == 1:
        out = tl.fma(factors[STREAM][0], sources[0], sources[STREAM + 1])
    else:
        out = factors[STREAM][0] * sources[0]
        for s in tl.static_range(1, len(sources)):
            out = tl.fma(factors[STREAM][s], sources[s], out)
    return out


@triton.jit
def mix_kernel(
    y: Streams,
    x: Streams,
    post: tl.tensor,
    comb: tl.tensor,
    out: tl.tensor,
    N: tl.constexpr,
    D: tl.constexpr,
    BD: tl.constexpr,
) -> None:
    column_tiles: tl.constexpr = (D + BD - 1) // BD
    token = (tl.program_id(0) // column_tiles).to(tl.int64)
    columns = tl.program_id(0) % column_tiles * BD + tl.arange(0, BD)
    sources = load_sources(y, x, token, columns, True, N, D)
    factors = load_factors(post, comb, token, True, N)
    for i in tl.static_range(N):
        tl.store(out + (token * N + i) * D + columns, mixed_stream(sources, factors, i), mask=columns < D)


def computed_gradients(y: Tensor, x: Tensor, post: Tensor, comb: Tensor | None) -> tuple[Tensor | None, ...]:
    """The inputs that `mix_backward` gives a gradient. Without a comb, x's is the output's, and needs no copy."""
    return y, None if comb is None else x, post, comb


def mix_backward(d_out: Tensor, y: Tensor, x: Tensor, post: Tensor, comb: Tensor | None) -> list[Tensor | None]:
    """The gradients of y, x, post and comb. Without a comb, x is not read and its gradient is None."""
    gradients = [None if z is None else z.new_empty(z.shape) for z in computed_gradients(y, x, post, comb)]
    d_streams = streams_of(d_out)
    tokens, n, width = d_streams.data.shape
    block_columns, warps = (1024, 4) if n <= 4 else (512, 2)
    launch(mix_backward_kernel, tokens)(
        d_streams,
        streams_of(y.unsqueeze(-2)),
        None if comb is None else streams_of(x),
        dense(post),
        dense(comb),
        *gradients,
        N=n,
        D=width,
        BN=power_of_two(n),
        BD=block_columns,
        THREADS=32 * warps,
        num_warps=warps,
    )
    return gradients


@triton.jit
def add_row_dots(sums: tl.tensor, rows: tl.tensor, row: tl.tensor, ADJACENT_COLUMNS: tl.constexpr) -> tl.tensor:
    """Add each thread's part of the dot products of `rows` with `row` to sums [rows, threads]."""
    if ADJACENT_COLUMNS:
        left, right = deinterleave(rows, sums.shape[1]), deinterleave(tl.broadcast_to(row, rows.shape), sums.shape[1])
        for i in tl.static_range(len(left)):
            sums = tl.fma(left[i], right[i], sums)
    else:
        sums += fold_rows(rows * row, sums.shape[1])
    return sums


@triton.jit
def mix_backward_kernel(
    d_out: Streams,
    y: Streams,
    x: Streams,
    post: tl.tensor,
    comb: tl.tensor,
    dy: tl.tensor,
    dx: tl.tensor,
    d_post: tl.tensor,
    d_comb: tl.tensor,
    N: tl.constexpr,
    D: tl.constexpr,
    BN: tl.constexpr,
    BD: tl.constexpr,
    THREADS: tl.constexpr,
) -> None:
    """For a source s with the factors f: ds = Σ_i f[i] d_out[i], and df[i] = s · d_out[i]."""
    token, streams = tl.program_id(0).to(tl.int64), tl.arange(0, BN)[:, None]
    count: tl.constexpr = 1 if comb is None else N + 1
    # Whether a thread's columns of a tile are one 16-byte load, and so adjacent.
    ADJACENT_COLUMNS: tl.constexpr = d_out.data.dtype.element_ty.primitive_bitwidth == 16 and D % 16 == 0
    factors, sums = (), ()
    for s in tl.static_range(count):
        row = post + token * N if s == 0 else comb + (token * N + s - 1) * N
        factors += (tl.load(row + streams, mask=streams < N, other=0.0).to(tl.float32),)
        sums += (tl.zeros((BN, THREADS), tl.float32),)

    for start in tl.range(0, D, BD):
        columns = start + tl.arange(0, BD)[None, :]
        gradient = load_streams(d_out, token, streams, columns, streams < N, D).to(tl.float32)
        sources, new_sums = load_sources(y, x, token, columns, True, count - 1, D), ()
        for s in tl.static_range(count):
            new_sums += (add_row_dots(sums[s], gradient, sources[s], ADJACENT_COLUMNS),)
        sums = new_sums
        for s in tl.static_range(count):
            target = dy + token * D if s == 0 else dx + (token * N + s - 1) * D
            tl.store(target + columns, tl.sum(factors[s] * gradient, 0, keep_dims=True), mask=columns < D)

    for s in tl.static_range(count):
        row = d_post + token * N if s == 0 else d_comb + (token * N + s - 1) * N
        tl.store(row + streams, tl.sum(sums[s], 1, keep_dims=True), mask=streams < N)
