"""The collapse, collapsed [T, D] = Σ_i pre[i] x[i], and the gradient of `pre` [T, n].

`collapse_kernel` also ends the split-K matmul of `project.py`: it adds the splits in a fixed order, and turns the sums
into the gates. Most of its programs take one token and a tile of columns. In the backward a program takes one token.

The collapse is a second pass over the streams because `pre` depends on the whole token. An SM can hold only a few
whole tokens on chip, and for so few, reading fn costs more than reading the tokens again.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..utils.launch import launch
from ..utils.tiles import dense, power_of_two
from .arguments import Options, Weights
from .gates import comb_cells, comb_from_logits, load_affine, normalised, sum_splits
from .streams import FEW_TOKENS, Streams, fold_rows, load_streams, tuned_for


def collapse(
    x: Streams,
    partial_sums: Tensor,
    weights: Weights,
    options: Options,
    mixes: Tensor,
    collapsed: Tensor,
    post: Tensor | None = None,
    comb: Tensor | None = None,
) -> None:
    """From `project`'s partial sums, write `mixes`, `collapsed`, and `post` and `comb` if they are given."""
    (tokens, n, width), (_, splits, columns) = x.data.shape, partial_sums.shape
    if tuned_for(tokens) <= FEW_TOKENS:
        block_tokens, block_splits, block_columns, warps = 1, min(4096 // columns, 128), 1024, 4
    elif splits > 8:
        block_tokens, block_splits, block_columns, warps = 4, 8, (2048 if n <= 4 else 1024), 2
    else:
        block_tokens, block_splits, block_columns, warps = min(512 // columns, 16), 4, 1024, 2
    launch(collapse_kernel, -(-tokens // block_tokens) + tokens * -(-width // block_columns))(
        x,
        partial_sums,
        dense(weights.scale),
        dense(weights.base),
        options,
        mixes,
        collapsed,
        post,
        comb,
        tokens,
        splits,
        N=n,
        D=width,
        R=len(weights.fn),
        MIXES=columns,
        BT=block_tokens,
        BN=power_of_two(n),
        BD=block_columns,
        BS=block_splits,
        SPACING=max(block_tokens // 4, 1),
        num_warps=warps,
    )


@triton.jit(do_not_specialize=["T", "splits"])
def collapse_kernel(
    x: Streams,
    partial_sums: tl.tensor,
    scale: tl.tensor,
    base: tl.tensor,
    settings: Options,
    mixes: tl.tensor,
    collapsed: tl.tensor,
    post: tl.tensor,
    comb: tl.tensor,
    T: tl.tensor,
    splits: tl.tensor,
    N: tl.constexpr,
    D: tl.constexpr,
    R: tl.constexpr,
    MIXES: tl.constexpr,
    BT: tl.constexpr,
    BN: tl.constexpr,
    BD: tl.constexpr,
    BS: tl.constexpr,
    SPACING: tl.constexpr,
) -> None:
    """Most programs collapse BD columns of one token. The others, the gate programs, take BT tokens each.

    A gate program writes `mixes`, `post` and `comb`. They stand at the start of the grid, one in every SPACING. No
    program waits for them, so Sinkhorn's arithmetic overlaps the others' memory traffic. BS splits are added a step.
    """
    column_tiles: tl.constexpr = (D + BD - 1) // BD
    program, gate_programs = tl.program_id(0), tl.cdiv(T, BT)
    rows = tl.arange(0, MIXES)[None, :]
    written = rows < (R + 4) // 4 * 4  # up to the norm's column, in whole vectors
    scales, bases = load_affine(scale, base, rows, rows < R, N)
    if program % SPACING == 0 and program // SPACING < gate_programs:
        tokens = (program // SPACING).to(tl.int64) * BT + tl.arange(0, BT)[:, None]
        mask, sums = tokens < T, partial_sums + tokens * splits * MIXES
        z, inverse_norm = normalised(
            sum_splits(sums, rows, mask & written, splits, MIXES, BS), settings.norm_eps, R, N * D
        )
        tl.store(mixes + tokens * MIXES + rows, z, mask=mask)
        if post is not None:
            gates = settings.post_scale * tl.sigmoid(z * scales + bases) + settings.post_eps
            tl.store(post + tokens * N + rows - N, gates, mask=mask & (rows >= N) & (rows < 2 * N))
        if comb is not None:
            cells, valid = comb_cells(N, BN)
            cell_scale, cell_bases = load_affine(scale, base, 2 * N + cells, valid, N)
            z_cells = sum_splits(sums, 2 * N + cells, mask & valid, splits, MIXES, BS) * inverse_norm
            result = comb_from_logits(z_cells * cell_scale + cell_bases, valid, settings, N, BN)
            tl.store(comb + tokens * (N * N) + cells, result, mask=mask & valid)
    else:
        # From the last token down: what the first pass touched last is still in the L2 cache.
        tile = T * column_tiles - 1 - (program - tl.minimum(tl.cdiv(program, SPACING), gate_programs))
        token, columns = (tile // column_tiles).to(tl.int64), tile % column_tiles * BD + tl.arange(0, BD)
        values = ()
        for i in tl.static_range(N):
            values += (load_streams(x, token, i, columns, True, D),)
        own = partial_sums + tl.full((1, 1), token * splits * MIXES, tl.int64)
        own_z = normalised(sum_splits(own, rows, written, splits, MIXES, BS), settings.norm_eps, R, N * D)[0]
        pre = tl.sigmoid(own_z * scales + bases) + settings.eps
        total = tl.zeros((BD,), tl.float32)
        for i in tl.static_range(N):
            total += tl.sum(tl.where(rows == i, pre, 0.0)) * values[i]
        tl.store(collapsed + token * D + columns, total, mask=columns < D)


def collapse_backward(x: Streams, d_collapsed: Streams) -> Tensor:
    """d_pre [T, n]. The collapse's term of dx is added in `project_backward`, which writes dx."""
    tokens, n, width = x.data.shape
    d_pre = x.data.new_empty((tokens, n), dtype=torch.float32)
    launch(collapse_backward_kernel, tokens)(
        x, d_collapsed, d_pre, N=n, D=width, BN=power_of_two(n), BD=512, num_warps=1
    )
    return d_pre


@triton.jit
def collapse_backward_kernel(
    x: Streams,
    d_collapsed: Streams,
    d_pre: tl.tensor,
    N: tl.constexpr,
    D: tl.constexpr,
    BN: tl.constexpr,
    BD: tl.constexpr,
) -> None:
    token, streams = tl.program_id(0).to(tl.int64), tl.arange(0, BN)[:, None]
    sums = tl.zeros((BN, 32), tl.float32)
    for start in tl.range(0, D, BD):
        columns = start + tl.arange(0, BD)[None, :]
        values = load_streams(x, token, streams, columns, streams < N, D).to(tl.float32)
        sums += fold_rows(values * load_streams(d_collapsed, token, 0, columns, True, D), 32)
    tl.store(d_pre + token * N + streams, tl.sum(sums, 1, keep_dims=True), mask=streams < N)
