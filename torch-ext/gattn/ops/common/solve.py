"""The inverse of I − U for a strictly upper triangular U, by block substitution.

Halving a chunk again and again parts each pair of tokens at exactly one *level*: the highest bit in which their
numbers differ. If T inverts the diagonal blocks of 2^level tokens, then T + T U_level T inverts those of twice that
size. Unlike a Neumann series this stays accurate when keys repeat.
"""

import triton
import triton.language as tl

from ..utils.tiles import to_operand


@triton.jit
def parted_at(early: tl.tensor, late: tl.tensor, level: tl.tensor) -> tl.tensor:
    """Whether two tokens lie in the first and the second half of one block of 2 · 2^level tokens."""
    return ((early >> level) & 1 == 0) & ((early >> level) | 1 == late >> level)


@triton.jit
def merge_blocks(
    inverse: tl.tensor, upper: tl.tensor, i: tl.tensor, j: tl.tensor, FIRST: tl.constexpr, STOP: tl.constexpr
) -> tl.tensor:
    """Grow the inverted blocks from 2^FIRST to 2^STOP tokens. Of upper[i, j], only the entries of U are read."""
    for level in tl.static_range(FIRST, STOP):
        coupling = to_operand(tl.where(parted_at(i, j, level), upper, 0.0), inverse.dtype)
        if level == 0:
            inverse += coupling
        else:
            coupled = to_operand(tl.dot(inverse, coupling), inverse.dtype)
            inverse += to_operand(tl.dot(coupled, inverse), inverse.dtype)
    return inverse
