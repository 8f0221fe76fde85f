"""How the kernels address residual streams of any strides, and the choice of the split-K factor."""

import functools
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..utils.invariance import is_batch_invariant
from ..utils.tiles import Buffer, power_of_two

# Up to this many tokens a call is bound by latency, not bandwidth, so each token is spread over many programs.
FEW_TOKENS = 64
INVARIANT_TOKENS = 4096  # under batch invariance, every call is tiled and split as one of this many


class Streams(NamedTuple):
    """[T, n, D] with D dense, as a kernel takes it. A block's input or output is one stream."""

    data: Buffer
    token_stride: int
    stream_stride: int | tl.constexpr  # a constant where it is D, so that the streams share one pointer's registers


def streams_of(x: Tensor) -> Streams:
    """x [..., n, D]. It is copied only if D is not dense, or the leading dimensions can't be viewed as one."""
    x = x.reshape(-1, *x.shape[-2:])
    x = x if x.stride(2) == 1 else x.contiguous()
    _, n, width = x.shape
    return Streams(x, x.stride(0), tl.constexpr(width) if n == 1 or x.stride(1) == width else x.stride(1))


def tuned_for(tokens: int) -> int:
    """The number of tokens that chooses the order of a forward's sums."""
    return INVARIANT_TOKENS if is_batch_invariant() else tokens


def mixes_width(rows: int) -> int:
    """The columns of `mixes`: one for each row of fn, then one for the norm, then padding that nothing reads."""
    return max(power_of_two(rows + 1), 8)


@functools.lru_cache(maxsize=1024)
def count_splits(work_tiles: int, steps: int, *, wave_size: int, overhead: int, least: int = 1, most: int) -> int:
    """The split-K factor with the least time, counted as waves × loop steps of a program.

    Each work tile has `steps` loop steps, which its splits divide among them. A wave is the `wave_size` programs that
    are resident on the card at once. A program's prologue and epilogue cost as much as `overhead` steps.
    """
    choices = range(min(least, max(steps, 1)), min(most, max(steps, 1)) + 1)
    return min(choices, key=lambda splits: -(-work_tiles * splits // wave_size) * (-(-steps // splits) + overhead))


@triton.jit
def stream_pointers(x: Streams, tokens: tl.tensor, streams: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """&x[tokens, streams, columns], for 64-bit tokens."""
    return x.data + tokens * x.token_stride + columns + tl.cast(streams, tl.int64) * x.stream_stride


@triton.jit
def load_streams(
    x: Streams, tokens: tl.tensor, streams: tl.tensor, columns: tl.tensor, mask: tl.tensor, D: tl.constexpr
) -> tl.tensor:
    return tl.load(stream_pointers(x, tokens, streams, columns), mask=mask & (columns < D), other=0.0)


@triton.jit
def fold_rows(x: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Sum adjacent columns until WIDTH are left. If WIDTH threads hold a row, that takes no warp shuffle."""
    return tl.sum(tl.reshape(x, (x.shape[0], WIDTH, x.shape[1] // WIDTH)), 2)
