"""How the kernels address tensors with a row for each query and head."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ...utils.tiles import Buffer


class Heads(NamedTuple):
    """[Q, H, WIDTH] with WIDTH dense, as a kernel takes it."""

    data: Buffer
    query_stride: int
    head_stride: int
    H: tl.constexpr
    WIDTH: tl.constexpr


def heads_of(x: Tensor) -> Heads:
    """x [Q, H, WIDTH] or [Q, H]. It is copied only if WIDTH is not dense."""
    width = x.shape[2] if x.ndim == 3 else 1
    x = x if width == 1 or x.stride(2) == 1 else x.contiguous()
    return Heads(x, x.stride(0), x.stride(1), tl.constexpr(x.shape[1]), tl.constexpr(width))


@triton.jit
def head_pointers(x: Heads, query: tl.tensor, heads: tl.tensor) -> tl.tensor:
    return x.data + query.to(tl.int64) * x.query_stride + heads.to(tl.int64) * x.head_stride


@triton.jit
def load_scalars(x: Heads, query: tl.tensor, heads: tl.tensor) -> tl.tensor:
    return tl.load(head_pointers(x, query, heads), mask=heads < x.H, other=0.0).to(tl.float32)


@triton.jit
def load_heads(
    x: Heads, query: tl.tensor, heads: tl.tensor, first: tl.tensor, COLUMNS: tl.constexpr, END: tl.constexpr
) -> tl.tensor:
    """x[query, heads, first : first + COLUMNS], with zeros past the last head and from column END on."""
    columns = first + tl.arange(0, COLUMNS)[None, :]
    mask = (heads < x.H)[:, None] & (columns < END)
    return tl.load(head_pointers(x, query, heads)[:, None] + columns, mask=mask, other=0.0)


@triton.jit
def store_heads(
    x: Heads, query: tl.tensor, heads: tl.tensor, first: tl.tensor, tile: tl.tensor, END: tl.constexpr
) -> None:
    columns = first + tl.arange(0, tile.shape[1])[None, :]
    mask = (heads < x.H)[:, None] & (columns < END)
    tl.store(head_pointers(x, query, heads)[:, None] + columns, tile.to(x.data.dtype.element_ty), mask=mask)
