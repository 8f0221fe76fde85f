"""The forward and backward kernels of the causal depthwise convolution, for x [B, T, D] and a filter [D, W].

A program takes a tile of BT tokens of one sequence and BD channels. It loops over the tokens with the last W − 1 in
registers, so it loads each once. In the backward it also writes its partial sums of the filter's and bias's gradients.

A *window* is a tuple of rows, oldest first. Tokens are loaded a *group* at a time, ahead of their use, because the
compiler moves no load above a store.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..utils.launch import launch
from ..utils.sequences import Sequences, locate_chunk_in, locate_sequence, sequence_of_chunk
from ..utils.sums import add_up
from ..utils.tiles import Strided, dense, load_tokens, sigmoid, token_pointers

# The forward's tile is one group. Short tiles are fastest, but a packed one must pay for the search for its sequence.
DENSE_BT, PACKED_BT = 8, 16
FORWARD = {"BD": 512, "num_warps": 4}
# With W = 4 the loop runs 3 tokens past its tile, and 125 + 3 is a whole number of groups.
BACKWARD = {"BT": 125, "BD": 512, "STAGES": 4, "num_warps": 4}


def one_head(x: Tensor | None) -> Strided | None:
    """`strided(x[:, :, None])` without the view, which would cost the host several microseconds."""
    if x is None:
        return None
    x = x if x.stride(2) == 1 else x.contiguous()
    batch, _, channels = x.shape
    return Strided(x, x.stride(0) if batch > 1 else 0, x.stride(1), channels)


def convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    initial_state: Tensor | None,
    silu: bool,
    sequences: Sequences,
) -> Tensor:
    y = x.new_empty(x.shape)
    channels, width = weight.shape
    if y.numel():
        tile_tokens = DENSE_BT if sequences.cu_seqlens is None else PACKED_BT
        launch(convolve_kernel, sequences.max_chunks(tile_tokens) * -(-channels // FORWARD["BD"]))(
            one_head(x),
            dense(weight),
            dense(bias),
            dense(initial_state),
            one_head(residual),
            y,
            *sequences.kernel_arguments,
            D=channels,
            W=width,
            SILU=silu,
            BT=tile_tokens,
            **FORWARD,
        )
        sequences.zero_gaps(y)
    return y


def convolve_backward(
    dy: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    initial_state: Tensor | None,
    silu: bool,
    sequences: Sequences,
) -> list[Tensor | None]:
    """The gradients of x, weight, bias, residual and initial_state."""
    channels, width = weight.shape
    token_tiles = sequences.max_chunks(BACKWARD["BT"]) if x.numel() else 0
    dx = x.new_empty(x.shape)
    d_initial_state = None if initial_state is None else initial_state.new_zeros(initial_state.shape)
    d_residual = None if residual is None else residual.new_empty(residual.shape).copy_(dy)
    weight_sums = x.new_empty(token_tiles, width, channels, dtype=torch.float32)
    bias_sums = None if bias is None else x.new_empty(token_tiles, channels, dtype=torch.float32)
    if x.numel():
        launch(convolve_backward_kernel, token_tiles * -(-channels // BACKWARD["BD"]))(
            one_head(x),
            dense(weight),
            dense(bias),
            dense(initial_state),
            one_head(dy),
            dx,
            d_initial_state,
            weight_sums,
            bias_sums,
            *sequences.kernel_arguments,
            D=channels,
            W=width,
            SILU=silu,
            GROUP=min(32 // width, 4),  # a wide filter leaves fewer registers
            maxnreg=128 if width <= 4 else None,  # four programs on an SM
            **BACKWARD,
        )
        sequences.zero_gaps(*(d for d in (dx, d_residual) if d is not None))
    d_bias = None if bias is None or bias_sums is None else add_up(bias_sums, bias)
    return [dx, add_up(weight_sums, weight), d_bias, d_residual, d_initial_state]


@triton.jit
def load_filter(
    weight: tl.tensor, bias: tl.tensor, channels: tl.tensor, D: tl.constexpr, W: tl.constexpr
) -> tuple[tl.tuple, tl.tensor]:
    taps = ()
    for w in tl.static_range(W):
        taps += (tl.load(weight + channels * W + w, mask=channels < D, other=0.0).to(tl.float32),)
    offset = tl.zeros(channels.shape, tl.float32)
    if bias is not None:
        offset = tl.load(bias + channels, mask=channels < D, other=0.0).to(tl.float32)
    return taps, offset


@triton.jit
def within(channels: tl.tensor, D: tl.constexpr) -> tl.tensor:
    """channels < D, as a constant where D is a whole number of tiles."""
    return channels < D if D % channels.numel.value else tl.full(channels.shape, True, tl.int1)


@triton.jit
def load_group(
    x: Strided,
    batch: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    channels: tl.tensor,
    D: tl.constexpr,
    GROUP: tl.constexpr,
) -> tl.tuple:
    """GROUP rows from token `first` on, zero from token `end` on."""
    rows, pointer = (), token_pointers(x, batch, first, batch * 0)
    for index in tl.static_range(GROUP):
        rows += (tl.load(pointer + channels, mask=within(channels, D) & (index < end - first), other=0.0),)
        pointer += x.token_stride
    return rows


@triton.jit
def load_history(
    x: Strided,
    initial_state: tl.tensor,
    n: tl.tensor,
    batch: tl.tensor,
    start: tl.tensor,
    first: tl.tensor,
    mask: tl.tensor,
    channels: tl.tensor,
    D: tl.constexpr,
    W: tl.constexpr,
) -> tl.tuple:
    """A window that ends before token `first` of the sequence that begins at `start`. Its oldest row is not used."""
    window = (tl.zeros(channels.shape, tl.float32),)
    for w in tl.static_range(1, W):
        token = first - W + w
        row = load_tokens(x, batch, token, batch * 0, channels, mask & (token >= start)).to(tl.float32)
        if initial_state is not None:
            earlier = initial_state + (n.to(tl.int64) * D + channels) * W + (token - start + W)
            row += tl.load(earlier, mask=mask & (token < start), other=0.0).to(tl.float32)
        window += (row,)
    return window


@triton.jit
def slide(window: tl.tuple, row: tl.tensor) -> tl.tuple:
    moved = ()
    for w in tl.static_range(1, len(window)):
        moved += (window[w],)
    return moved + (row,)


@triton.jit
def apply_filter(window: tl.tuple, taps: tl.tuple, total: tl.tensor) -> tl.tensor:
    for w in tl.static_range(len(taps)):
        total += taps[w] * window[w]
    return total


@triton.jit(do_not_specialize=["sequences", "length"])
def convolve_kernel(
    x: Strided,
    weight: tl.tensor,
    bias: tl.tensor,
    initial_state: tl.tensor,
    residual: Strided,
    y: tl.tensor,
    cu_seqlens: tl.tensor,
    sequences: tl.tensor,
    length: tl.tensor,
    D: tl.constexpr,
    W: tl.constexpr,
    SILU: tl.constexpr,
    BT: tl.constexpr,
    BD: tl.constexpr,
) -> None:
    channel_tiles: tl.constexpr = (D + BD - 1) // BD
    token_tile, channels = tl.program_id(0) // channel_tiles, tl.program_id(0) % channel_tiles * BD + tl.arange(0, BD)
    n = sequence_of_chunk(token_tile, cu_seqlens, sequences, length, BT)
    start = locate_sequence(n, cu_seqlens, length, BT)[1]
    batch, first, count = locate_chunk_in(n, token_tile, cu_seqlens, length, BT)
    taps, offset = load_filter(weight, bias, channels, D, W)
    window = load_history(x, initial_state, n, batch, start, first, (channels < D) & (count > 0), channels, D, W)
    rows = load_group(x, batch, first, first + count, channels, D, BT)
    if residual is not None:
        skips = load_group(residual, batch, first, first + count, channels, D, BT)

    y_rows = y + (batch.to(tl.int64) * length + first) * D + channels
    for index in tl.static_range(BT):
        window = slide(window, rows[index].to(tl.float32))
        out = apply_filter(window, taps, offset)
        if SILU:
            out *= sigmoid(out)
        if residual is not None:
            out += skips[index].to(tl.float32)
        tl.store(y_rows + index * D, out, mask=within(channels, D) & (index < count))


@triton.jit(do_not_specialize=["sequences", "length"])
def convolve_backward_kernel(
    x: Strided,
    weight: tl.tensor,
    bias: tl.tensor,
    initial_state: tl.tensor,
    dy: Strided,
    dx: tl.tensor,
    d_initial_state: tl.tensor,
    weight_sums: tl.tensor,
    bias_sums: tl.tensor,
    cu_seqlens: tl.tensor,
    sequences: tl.tensor,
    length: tl.tensor,
    D: tl.constexpr,
    W: tl.constexpr,
    SILU: tl.constexpr,
    BT: tl.constexpr,
    GROUP: tl.constexpr,
    BD: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """dx[t] needs dy up to t + W − 1, so dx trails the loop by W − 1 tokens, and the loop runs past its tile."""
    channel_tiles: tl.constexpr = (D + BD - 1) // BD
    token_tile, channels = tl.program_id(0) // channel_tiles, tl.program_id(0) % channel_tiles * BD + tl.arange(0, BD)
    n = sequence_of_chunk(token_tile, cu_seqlens, sequences, length, BT)
    _, start, tokens, _ = locate_sequence(n, cu_seqlens, length, BT)
    batch, first, count = locate_chunk_in(n, token_tile, cu_seqlens, length, BT)
    end = first + count
    stop = tl.where(count > 0, end + W - 1, first)
    readable = tl.minimum(stop, start + tokens)
    taps, offset = load_filter(weight, bias, channels, D, W)
    window = load_history(x, initial_state, n, batch, start, first, (channels < D) & (count > 0), channels, D, W)

    d_offset = tl.zeros((BD,), tl.float32)
    d_window, d_taps, reversed_taps = (), (), ()
    for w in tl.static_range(W):
        d_window += (d_offset,)
        d_taps += (d_offset,)
        reversed_taps += (taps[W - 1 - w],)

    for token in tl.range(first, stop, GROUP, num_stages=STAGES):
        dx_rows = dx + (batch.to(tl.int64) * length + token - (W - 1)) * D + channels
        rows = load_group(x, batch, token, readable, channels, D, GROUP)
        d_rows = load_group(dy, batch, token, readable, channels, D, GROUP)
        for index in tl.static_range(GROUP):
            window = slide(window, rows[index].to(tl.float32))
            d_out = d_rows[index].to(tl.float32)
            if SILU:
                out = apply_filter(window, taps, offset)
                gate = sigmoid(out)
                d_out *= gate
                d_out += d_out * (out - out * gate)  # silu' = gate (1 + out (1 − gate))
            d_window = slide(d_window, d_out)

            d_own = tl.where(token + index < end, d_out, 0.0)
            if bias is not None:
                d_offset += d_own
            updated = ()
            for w in tl.static_range(W):
                updated += (d_taps[w] + d_own * window[w],)
            d_taps = updated

            done = token + index - (W - 1)
            d_in = apply_filter(d_window, reversed_taps, tl.zeros((BD,), tl.float32))
            tl.store(dx_rows + index * D, d_in, mask=within(channels, D) & (done >= first) & (done < end))
            if d_initial_state is not None:
                earlier = d_initial_state + (n.to(tl.int64) * D + channels) * W + (done - start + W)
                tl.store(earlier, d_in, mask=(channels < D) & (done < start))

    for w in tl.static_range(W):
        tl.store(weight_sums + (token_tile.to(tl.int64) * W + w) * D + channels, d_taps[w], mask=channels < D)
    if bias is not None:
        tl.store(bias_sums + token_tile.to(tl.int64) * D + channels, d_offset, mask=channels < D)
