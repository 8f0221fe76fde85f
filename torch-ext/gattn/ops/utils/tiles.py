"""Addressing token-major tensors of any strides, and rounding tiles for the tensor cores."""

from typing import Any, NamedTuple, TypeAlias

import torch
import triton
import triton.language as tl

# A field of a record that is passed to kernels: a tensor on the host, and a pointer inside the kernel.
Buffer: TypeAlias = Any
LOG2_E = tl.constexpr(1.4426950408889634)


class Strided(NamedTuple):
    """A [B, T, H] or [B, T, H, D] tensor as a kernel takes it. D is dense."""

    data: Buffer
    batch_stride: int
    token_stride: int
    head_stride: int


class StridedState(NamedTuple):
    """States [N, H, K, V] of any strides as a kernel takes them."""

    data: Buffer
    sequence_stride: int
    head_stride: int
    key_stride: int
    value_stride: int


def power_of_two(size: int) -> int:
    """The next power of two from `size` on. Triton's tile sizes must be powers of two."""
    return 1 << (size - 1).bit_length()


def side(size: int) -> int:
    """The least size of a matmul tile that holds `size`: `tl.dot` needs 16 or more."""
    return max(power_of_two(size), 16)


def dense(x: torch.Tensor | None) -> torch.Tensor | None:
    return None if x is None else x.contiguous()


def strided_state(x: torch.Tensor) -> StridedState:
    return StridedState(x, *x.stride())


def strided(x: torch.Tensor) -> Strided:
    """Pass x [B, T, H] or [B, T, H, D] to a kernel. It is copied only if D is not dense."""
    strides = x.stride()
    if len(strides) == 4 and strides[3] != 1:
        x = x.contiguous()
        strides = x.stride()
    # Triton compiles a variant for each alignment of a stride, and with B = 1 the batch stride would vary with T.
    return Strided(x, strides[0] if x.shape[0] > 1 else 0, strides[1], strides[2])


def has_aligned_strides(x: torch.Tensor) -> bool:
    """The part of `is_aligned` that a compiler can trace."""
    batch, token, head, channel = x.stride()
    return channel != 1 or (token % 16 == 0 and head % 16 == 0 and (x.shape[0] <= 1 or batch % 16 == 0))


def is_aligned(x: torch.Tensor) -> bool:
    """Whether cp.async can load x [B, T, H, D] as `strided` passes it on."""
    return has_aligned_strides(x) and (x.data_ptr() % 16 == 0 or x.stride(3) != 1)


def with_constant_stride(x: torch.Tensor) -> Strided:
    """`strided` for x [B, T, H, D], with a kernel compiled for each token stride. That stride doesn't depend on T."""
    data, batch_stride, token_stride, head_stride = strided(x)
    return Strided(data, batch_stride, tl.constexpr(token_stride), head_stride)


@triton.jit
def token_pointers(x: Strided, batch: tl.tensor, tokens: tl.tensor, head: tl.tensor) -> tl.tensor:
    """&x[batch, tokens, head], in 64-bit arithmetic."""
    start = x.data + (batch.to(tl.int64) * x.batch_stride + head.to(tl.int64) * x.head_stride)
    return start + tl.cast(tokens, tl.int64) * x.token_stride


@triton.jit
def load_tokens(
    x: Strided, batch: tl.tensor, tokens: tl.tensor, head: tl.tensor, channels: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    return tl.load(token_pointers(x, batch, tokens, head) + channels, mask=mask, other=0.0)


@triton.jit
def state_pointers(x: StridedState, n: tl.tensor, head: tl.tensor, keys: tl.tensor, values: tl.tensor) -> tl.tensor:
    """&x[n, head, keys, values], in 64-bit arithmetic."""
    start = x.data + (n.to(tl.int64) * x.sequence_stride + head.to(tl.int64) * x.head_stride)
    return start + keys.to(tl.int64) * x.key_stride + values.to(tl.int64) * x.value_stride


@triton.jit
def ones_where(mask: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """mask.to(dtype), by a select: the conversion from an integer is many times slower."""
    return tl.where(mask, 1.0, 0.0).to(dtype)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    """In half the instructions of `tl.sigmoid`, whose exponential and division take care of subnormal numbers."""
    root = tl.rsqrt(1 + tl.exp2(x * -LOG2_E))
    return root * root


@triton.jit
def to_operand(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Round x to the nearest value that the tensor cores read exactly: a 16-bit float, or tf32 for fp32.

    The tensor cores themselves truncate fp32 to tf32, and that bias adds up along a chain of matmuls.
    """
    if dtype == tl.float32:
        x = x.to(tl.float32)
        rounded = ((x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)
        result = tl.where(x == x, rounded, x)  # the carry would turn a NaN into a zero
    else:
        result = x.to(dtype)
    return result


@triton.jit
def opaque(x: tl.tensor) -> tl.tensor:
    """x, as a sum of one term: an optimization barrier. It costs no instruction.

    Triton moves no matmul or layout conversion across it. A pipelined loop needs it around its last matmul if a loaded
    tile both feeds a matmul and is read into registers. For such a tile Triton allocates one buffer too few, so on
    Hopper the asynchronous wgmma would still be reading it when the next step's load overwrites it.
    """
    return tl.sum(tl.reshape(x, (x.shape[0], x.shape[1], 1)), 2)


@triton.jit
def in_registers(x: tl.tensor) -> tl.tensor:
    """A 16-bit x, which a wgmma then takes from registers. It costs no instruction, but the interpreter can't run it.

    That avoids a fence. From Triton 3.7 on, each wgmma that reads a newly loaded tile from shared memory gets one, to
    order the tile's write before the wgmma's read.
    """
    return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], x.dtype, is_pure=True, pack=2)


@triton.jit
def deinterleave(x: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    """[rows, WIDTH · n] as n tiles [rows, WIDTH], of which tile i has columns i, n + i, ... n is 1, 2, 4, ... or 64.

    If each thread holds runs of n adjacent columns, no data moves. A chain of FMAs over the tiles then replaces
    `tl.sum`, which from Triton 3.8 on is a tree: that takes half as many instructions again, and more registers.
    """
    tiles = (x,)
    for _ in tl.static_range(6):
        if tiles[0].shape[1] > WIDTH:
            evens, odds = (), ()
            for i in tl.static_range(len(tiles)):
                even, odd = tl.split(tl.reshape(tiles[i], (x.shape[0], tiles[i].shape[1] // 2, 2)))
                evens, odds = evens + (even,), odds + (odd,)
            tiles = evens + odds
    return tiles
