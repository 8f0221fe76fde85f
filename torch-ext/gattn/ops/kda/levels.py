"""KDA's decays between the tokens of a chunk, on tensor cores, for any gate.

A pair is Σ_c x[i,c] k[j,c] exp(G[i,c] − G[j,c]), with x = q or k, and G the cumulative sum of the gates. A matmul needs
that exponential as a factor for i times one for j, and with one anchor for the whole chunk, one of them overflows. But
the level that separates j from i (see `common/solve.py`) does so at the middle m of one block, and there exp(G_i − G_m)
and exp(G_m − G_j) are both at most 1. So a level is one scaling and one masked matmul.

Each exponent is a plain sum of gates, computed as the matmul span g. The *span* is a 0/1 matrix [tokens, gates] that
marks the gates between each token and its anchor. Nothing cancels, in the exponents or in their gradient
spanᵀ d(exponent), and no pair's decay depends on a token after the pair.

Levels 0 to 3 are *near*: they stay inside a sub-chunk, as in the solve. Levels 4 and 5 are *far*.
"""

import triton
import triton.language as tl

from ..utils.tiles import to_operand

# Numbered after the six levels: the spans from the chunk's start to a token, and from a token to the chunk's end.
FROM_START = tl.constexpr(6)
TO_END = tl.constexpr(7)


@triton.jit
def decayed(x: tl.tensor, decay: tl.tensor) -> tl.tensor:
    return to_operand(x * decay.to(x.dtype), x.dtype)
