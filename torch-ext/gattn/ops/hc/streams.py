"""How the kernels address streams of any strides, and how their work is cut up."""

import functools
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..utils.tiles import Buffer, power_of_two

# Up to here a call is bound by latency rather than memory, and its launches spread each token over many programs.
FEW_TOKENS = 64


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


def mixes_width(rows: int) -> int:
    """Columns for a token's product with each row of fn, then one for its norm, then padding that nothing reads."""
    return max(power_of_two(rows + 1), 8)


@functools.lru_cache(maxsize=1024)
def count_splits(work_tiles: int, steps: int, *, wave_size: int, overhead: int, least: int = 1, most: int) -> int:
    """Among how many programs to share the steps of each job, so that all end soonest.

    The card runs `slots` programs at once, and a program's start and end cost as much as `overhead` steps.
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
    """Sum neighbours until WIDTH columns are left. With one for each thread in a row, that takes no shuffle."""
    return tl.sum(tl.reshape(x, (x.shape[0], WIDTH, x.shape[1] // WIDTH)), 2)
