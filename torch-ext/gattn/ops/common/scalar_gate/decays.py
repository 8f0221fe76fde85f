"""Device functions for scalar gates: their cumulative sums over a chunk, and the backward of the decays.

A query sees its own token's gate, so it takes the *inclusive* sum G. The read key p takes G', which is G in the gated
delta rule. In Comba, which reads before the decay, it is the *exclusive* sum G − g. With j the earlier token:

    q_i · k_j decays by exp(G_i − G_j)      q_i reads the chunk's first state with exp(G_i)
    p_i · k_j decays by exp(G'_i − G_j)     p_i reads it with exp(G'_i), and k_j writes the last with exp(G_63 − G_j)

A weak gate after a strong one would be lost in an fp32 sum, so the sums are taken in fp64. The gradient needs no such
care: a gate's is the sum over the exponents that include it, and nothing cancels.
"""

import triton
import triton.language as tl

from ...utils.tiles import ones_where, to_operand
from ..gate import finite_log2, with_resets
from ..workspace import TILE


@triton.jit
def running_sums(
    log_gate: tl.tensor, resets: tl.tensor, tokens: tl.tensor, mask: tl.tensor, READS_BEFORE_DECAY: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """G, G' and G_63 in base 2. A reset acts before its token's p reads the state, so it is in both sums."""
    gate = finite_log2(log_gate).to(tl.float64)
    steps = gate if resets is None else gate + with_resets(tl.zeros(gate.shape, tl.float32), resets, tokens, mask)
    inclusive = tl.cumsum(steps, 0)
    return inclusive, inclusive - gate if READS_BEFORE_DECAY else inclusive, tl.sum(steps)


@triton.jit
def split_exponent(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """fp32 high and factor, with 2^x = 2^high · factor. The factor is within 0.3% of 1."""
    high = x.to(tl.float32)
    return high, tl.exp2((x - high).to(tl.float32))


@triton.jit
def pair_decays_backward(d_exponents: tl.tensor, operand: tl.constexpr, READS_BEFORE_DECAY: tl.constexpr) -> tl.tensor:
    """The gradient of each natural-log gate, from that of the exponents of the pairs [64, 64]."""
    i, j = tl.arange(0, TILE)[:, None], tl.arange(0, TILE)[None, :]
    later, rounded = ones_where(i > j, operand), to_operand(d_exponents, operand)
    of_reads = tl.dot(rounded, later) if READS_BEFORE_DECAY else tl.dot(rounded, later, d_exponents)
    return tl.sum(tl.where(j <= i, tl.dot(rounded, later.T), of_reads), 0)


@triton.jit
def state_decays_backward(
    d_query: tl.tensor, d_read: tl.tensor, d_write: tl.tensor, READS_BEFORE_DECAY: tl.constexpr
) -> tl.tensor:
    """The same from the exponents with which each token's q and p read the state, and its k writes to it."""
    i, j = tl.arange(0, TILE)[:, None], tl.arange(0, TILE)[None, :]
    from_start = (d_query + d_read)[:, None]
    if READS_BEFORE_DECAY:
        from_start = tl.where(j < i, from_start, d_query[:, None])
    return tl.sum(tl.where(j <= i, from_start, d_write[:, None]), 0)
