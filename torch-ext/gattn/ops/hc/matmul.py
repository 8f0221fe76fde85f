"""Matmuls of near-fp32 accuracy on the bf16 tensor cores, by the method known as bf16x3.

An operand that is not bf16 is written as the sum of a high and a low bf16 half, which have fp32's range and keep 16
bits. fn needs this: rounded to bf16, it would put the gates more than 1e-3 off.
"""

import triton
import triton.language as tl

from ..utils.card import INTERPRETED

# As Triton ships it, the interpreter multiplies the bits of bf16 numbers as integers. fp32 holds the same values.
OPERAND = tl.constexpr(tl.float32 if INTERPRETED else tl.bfloat16)


@triton.jit
def halves(x: tl.tensor) -> tl.tuple:
    """x as a sum of bf16 terms: itself, or a high and a low half."""
    if x.dtype == tl.bfloat16:
        terms = (x,)
    else:
        high = x.to(tl.float32).to(tl.bfloat16)
        terms = (high, (x.to(tl.float32) - high.to(tl.float32)).to(tl.bfloat16))
    return terms


@triton.jit
def dot_halves(a: tl.tuple, b: tl.tuple, total: tl.tensor) -> tl.tensor:
    """total + a @ b, for operands from `halves`. The low × low term is left out."""
    for i in tl.static_range(len(a)):
        for j in tl.static_range(len(b)):
            if i + j < 2:
                total = tl.dot(a[i].to(OPERAND), b[j].to(OPERAND), total)
    return total


@triton.jit
def stack_halves(x: tl.tensor) -> tl.tensor:
    """[2R, K] from [R, K]: eight rows' high halves, then their low halves, and so on. One matmul takes both.

    In an MMA's operand or accumulator a thread holds rows r and r + 8, so this and `add_halves` stay in registers.
    """
    high, low = halves(x.to(tl.float32))
    return stack(high, low)


@triton.jit
def stack(high: tl.tensor, low: tl.tensor) -> tl.tensor:
    pairs = tl.reshape(tl.join(high, low), (high.shape[0] // 8, 8, high.shape[1], 2))
    return tl.reshape(tl.permute(pairs, (0, 3, 1, 2)), (2 * high.shape[0], high.shape[1]))


@triton.jit
def dot_stacked_halves(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """`stack_halves(a)` @ b, without the low × low term.

    Zeroing that term gives each matmul an A operand of its own. Triton 3.8 would pass one that two matmuls use through
    shared memory.
    """
    high, low = halves(a.to(tl.float32))
    terms, total = halves(b), tl.zeros((2 * a.shape[0], b.shape[1]), tl.float32)
    for i in tl.static_range(len(terms)):
        total = dot_halves((stack(high, low if i == 0 else tl.zeros_like(low)),), (terms[i],), total)
    return total


@triton.jit
def add_halves(x: tl.tensor) -> tl.tensor:
    """[R, T] from the result [2R, T] of a matmul with stacked halves."""
    return tl.reshape(tl.sum(tl.reshape(x, (x.shape[0] // 16, 2, 8, x.shape[1])), 1), (x.shape[0] // 2, x.shape[1]))
