"""`mix.py`'s residual mix fused with `project.py`'s split-K matmul, which takes the new streams from registers.

A program takes a tile of tokens and one split of the columns, and loops over tiles of 32 columns. It writes the new
streams [T, n, D], and the partial sums [T, splits, mixes' width].

A thread loads 8 adjacent columns from each of two rows of a tile, while an MMA's A fragment has other rows and columns.
But a matmul does not depend on the order of its K axis, and reordering A's rows only reorders the result's. So the tile
is *relabelled* into the fragment's order, which moves no data. fn's columns are permuted to match, and the result's
rows are relabelled back. That spares each tile a layout conversion through shared memory, with its barrier and fence.

Of the hyper-connection kernels, this one is furthest from the card's copy bandwidth. To reuse a tile of fn for 128
tokens it reads 64 bytes of each row at a time, whereas DRAM needs runs of 256: a plain copy in that pattern is as slow.
On Hopper an L2 prefetch recovers some of the loss. Wider tiles don't fit in the registers, and the other loop order,
which holds a tile of fn and loops over the tokens, is slower.

Check it for register spills after any change: with a few hundred bytes of them it takes 1.5 times as long.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..utils.card import INTERPRETED, current_card
from ..utils.hopper import safe_stages
from ..utils.launch import launch
from ..utils.releases import EARLY_LOADS
from ..utils.tiles import dense, opaque
from .matmul import add_halves, dot_halves, halves, stack_halves
from .mix import load_factors, load_sources, mix, mixed_stream
from .project import load_fn, project, store_partial_sums
from .streams import (
    FEW_TOKENS,
    Streams,
    count_splits,
    fold_rows,
    mixes_width,
    stream_pointers,
    streams_of,
    tuned_for,
)

# Up to this many tokens the new streams stay in the L2 cache, where an unfused `project` finds them.
CACHED_TOKENS = 1024
INLINE_PTX = tl.constexpr(not INTERPRETED)


def mix_and_project(y: Tensor, x: Tensor, post: Tensor, comb: Tensor | None, fn: Tensor) -> tuple[Tensor, Tensor]:
    """The results of `mix`, and of `project` on them."""
    (n, width), columns = x.shape[-2:], mixes_width(len(fn))
    tokens = x.shape[:-2].numel()
    fits_registers = n <= 4 and x.itemsize == y.itemsize == 2
    if not fits_registers or FEW_TOKENS < tuned_for(tokens) <= CACHED_TOKENS:
        out = mix(y, x, post, comb)
        return out, project(streams_of(out), fn)

    few, hopper = tuned_for(tokens) <= FEW_TOKENS, current_card().mma == "wgmma"
    if few:
        block_tokens, warps, stages, programs_per_sm = 16, 4, 1, 4
    elif hopper:
        block_tokens, warps, stages, programs_per_sm = 128, 8, 4, 1
    else:
        block_tokens, warps, stages, programs_per_sm = 64, 4, 3, 2
    token_tiles, column_tiles = -(-tokens // block_tokens), -(-width // 32)
    # The splits come in groups of four, for the prefetch.
    split_groups = count_splits(
        -(-tuned_for(tokens) // block_tokens) * 4,
        -(-column_tiles // 4),
        wave_size=programs_per_sm * current_card().multiprocessors,
        overhead=2,
        most=32 if few else 8,
    )
    splits = min(4 * split_groups, column_tiles)
    sizes = {"N": n, "D": width, "R": len(fn), "BR": columns}
    operands = None
    if not few:  # preparing fn's operands is worth a launch once many token tiles read each of them
        operands = fn.new_empty((column_tiles, n, 2 * columns, 32), dtype=torch.bfloat16)
        launch(fn_operands_kernel, column_tiles * n)(fn.contiguous(), operands, **sizes)
    out, partial_sums = x.new_empty(x.shape), x.new_empty((tokens, splits, columns), dtype=torch.float32)
    launch(mix_project_kernel, token_tiles * splits)(
        streams_of(y.unsqueeze(-2)),
        streams_of(x),
        dense(post),
        dense(comb),
        fn.contiguous() if few else None,
        operands,
        out,
        partial_sums,
        tokens,
        splits,
        **sizes,
        BT=block_tokens,
        STAGES=safe_stages(stages),
        PREFETCH=hopper and not few,
        num_warps=warps,
        **(EARLY_LOADS if few else {}),
    )
    return out, partial_sums


@triton.jit
def operand_columns(x: tl.tensor) -> tl.tensor:
    """Relabel [rows, 32] for the MMA: column 8 · thread + 2 · pair + e becomes column 8 · pair + 2 · thread + e."""
    return tl.reshape(tl.permute(tl.reshape(x, (x.shape[0], 4, 4, 2)), (0, 2, 1, 3)), x.shape)


@triton.jit
def transpose_eights(x: tl.tensor, OUTER: tl.constexpr) -> tl.tensor:
    """Relabel the rows: view the groups of 8 rows as a matrix [OUTER, any], and transpose that."""
    groups = tl.reshape(x, (OUTER, x.shape[0] // (8 * OUTER), 8, x.shape[1]))
    return tl.reshape(tl.permute(groups, (1, 0, 2, 3)), x.shape)


@triton.jit
def fn_operand(
    fn: tl.tensor,
    column_tile: tl.tensor,
    stream: tl.tensor,
    N: tl.constexpr,
    D: tl.constexpr,
    R: tl.constexpr,
    BR: tl.constexpr,
) -> tl.tensor:
    """[2 BR, 32]: the stacked bf16 halves of one column tile of fn, with its columns in the MMA's order."""
    return stack_halves(
        operand_columns(load_fn(fn, tl.arange(0, BR), stream, column_tile * 32 + tl.arange(0, 32)[None, :], N, D, R))
    )


@triton.jit
def operand_pointers(
    operands: tl.tensor, column_tile: tl.tensor, stream: tl.tensor, N: tl.constexpr, BR: tl.constexpr
) -> tl.tensor:
    cells = tl.arange(0, 2 * BR)[:, None] * 32 + tl.arange(0, 32)[None, :]
    return operands + (column_tile * (N * 64 * BR) + cells) + stream * (64 * BR)


@triton.jit
def fn_operands_kernel(
    fn: tl.tensor, operands: tl.tensor, N: tl.constexpr, D: tl.constexpr, R: tl.constexpr, BR: tl.constexpr
) -> None:
    """A program writes the `fn_operand` of one column tile and stream."""
    column_tile, stream = tl.program_id(0) // N, tl.program_id(0) % N
    tl.store(operand_pointers(operands, column_tile, stream, N, BR), fn_operand(fn, column_tile, stream, N, D, R, BR))


@triton.jit
def prefetch_l2(
    y: Streams, x: Streams, tokens: tl.tensor, column: tl.tensor, mask: tl.tensor, N: tl.constexpr, D: tl.constexpr
) -> None:
    """Ask Hopper to bring 256 bytes of each source, from `column` on, into the L2 cache."""
    if INLINE_PTX:
        streams = tl.arange(0, 8)[None, :]
        from_x = stream_pointers(x, tokens, streams, column).to(tl.int64)
        address = tl.where(streams < N, from_x, stream_pointers(y, tokens, 0, column).to(tl.int64))
        wanted = mask & (streams <= N) & (column + 128 <= D) & (address % 16 == 0)
        code: tl.constexpr = "{ .reg .pred p; setp.ne.s32 p, $2, 0; @p cp.async.bulk.prefetch.L2.global [$1], 256; }"
        tl.inline_asm_elementwise(code, "=r,l,r", [address, wanted.to(tl.int32)], tl.int32, is_pure=False, pack=1)


@triton.jit
def widened(x: tl.tensor) -> tl.tensor:
    """x in fp32. With a plain cast the compiler would round to bf16 singly, not in pairs, and run out of registers."""
    if INLINE_PTX and x.dtype == tl.bfloat16:
        code: tl.constexpr = "{ .reg .b32 pair; mov.b32 pair, $2; shl.b32 $0, pair, 16; and.b32 $1, pair, 0xffff0000; }"
        wide = tl.inline_asm_elementwise(code, "=r,=r,r", [x], tl.float32, is_pure=True, pack=2)
    else:
        wide = x.to(tl.float32)
    return wide


@triton.jit(do_not_specialize=["T", "splits"])
def mix_project_kernel(
    y: Streams,
    x: Streams,
    post: tl.tensor,
    comb: tl.tensor,
    fn: tl.tensor,
    operands: tl.tensor,
    out: tl.tensor,
    partial_sums: tl.tensor,
    T: tl.tensor,
    splits: tl.tensor,
    N: tl.constexpr,
    D: tl.constexpr,
    R: tl.constexpr,
    BR: tl.constexpr,
    BT: tl.constexpr,
    STAGES: tl.constexpr,
    PREFETCH: tl.constexpr,
) -> None:
    """It takes either fn or the operands that `fn_operands_kernel` made of it."""
    split, first_token = tl.program_id(0) % splits, (tl.program_id(0) // splits).to(tl.int64) * BT
    tokens = first_token + tl.arange(0, BT)[:, None]
    mask = tokens < T
    factors = load_factors(post, comb, tokens, mask, N)
    acc, squares = tl.zeros((BT, 2 * BR), tl.float32), tl.zeros((BT, 4), tl.float32)
    for column_tile in tl.range(split, tl.cdiv(D, 32), splits, num_stages=STAGES):
        if PREFETCH:
            # Four programs have adjacent column tiles, 256 bytes of a row in all. Each prefetches those 256 bytes for a
            # quarter of the tokens, just before the pipelined loads ask for them.
            quarter = first_token + split % 4 * (BT // 4) + tl.arange(0, BT // 4)[:, None]
            prefetch_l2(y, x, quarter, (column_tile - split % 4 + (STAGES - 1) * splits) * 32, quarter < T, N, D)
        columns = column_tile * 32 + tl.arange(0, 32)[None, :]
        sources = load_sources(y, x, tokens, columns, mask, N, D)
        for i in tl.static_range(N):
            if operands is None:
                weights = fn_operand(fn, column_tile, i, N, D, R, BR)
            else:
                valid = tl.arange(0, 2 * BR)[:, None] < (R + 7) // 8 * 16
                weights = tl.load(operand_pointers(operands, column_tile, i, N, BR), mask=valid, other=0.0)
            stream = mixed_stream(sources, factors, i).to(out.dtype.element_ty)
            tl.store(out + tokens * (N * D) + columns + i * D, stream, mask=mask & (columns < D))
            squares += fold_rows(widened(stream) * widened(stream), 4)
            # Without `opaque`, Triton would compute the mix a second time, in the operand's layout.
            operand = transpose_eights(operand_columns(opaque(stream)), 2)
            acc = dot_halves(halves(operand), (tl.trans(weights),), acc)
    acc = transpose_eights(tl.trans(add_halves(tl.trans(acc))), BT // 16)
    store_partial_sums(partial_sums + (tokens * splits + split) * BR, tl.arange(0, BR), acc, squares, mask, R, BR)
