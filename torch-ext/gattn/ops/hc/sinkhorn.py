"""Sinkhorn-Knopp normalisation of each token's n × n matrix, in registers, and its backward by recomputation.

Tiles are [tokens, BN, BN]. Rows and columns past N are padding and hold zeros, and `valid` masks them.
"""

import triton
import triton.language as tl


@triton.jit
def row_softmax(logits: tl.tensor, valid: tl.tensor) -> tl.tensor:
    row_max = tl.max(tl.where(valid, logits, -float("inf")), 2, keep_dims=True)
    weights = tl.where(valid, tl.exp(logits - row_max), 0.0)
    return tl.where(valid, weights / tl.sum(weights, 2, keep_dims=True), 0.0)


@triton.jit
def divisors(comb: tl.tensor, eps: tl.tensor, N: tl.constexpr, AXIS: tl.constexpr) -> tl.tensor:
    """[tokens, BN]: the sums along AXIS, plus eps. The padding gets 1, as eps may be 0."""
    return tl.sum(comb, AXIS) + tl.where(tl.arange(0, comb.shape[1])[None, :] < N, eps, 1.0)


@triton.jit
def sinkhorn(
    softmax: tl.tensor, valid: tl.tensor, eps: tl.tensor, iterations: tl.tensor, history: tl.tensor, N: tl.constexpr
) -> tl.tensor:
    """Normalise the columns, and then rows and columns in turn: 2 · iterations − 1 steps.

    If `history` is given, each step stores its divisors [tokens, BN] there. It points to the first step's tile.
    """
    size: tl.constexpr = softmax.shape[0] * softmax.shape[1]
    comb = normalise(tl.where(valid, softmax + eps, 0.0), eps, history, 0, N, 1)
    for step in tl.range(1, 2 * iterations - 1, 2):
        comb = normalise(comb, eps, history, step * size, N, 2)
        comb = normalise(comb, eps, history, (step + 1) * size, N, 1)
    return comb


@triton.jit
def normalise(
    comb: tl.tensor, eps: tl.tensor, history: tl.tensor, offset: tl.tensor, N: tl.constexpr, AXIS: tl.constexpr
) -> tl.tensor:
    sums = divisors(comb, eps, N, AXIS)
    if history is not None:
        tl.store(history + offset, sums)
    return comb * tl.expand_dims(1.0 / sums, AXIS)


@triton.jit
def undo_normalise(comb: tl.tensor, d_comb: tl.tensor, sums: tl.tensor, AXIS: tl.constexpr) -> tl.tuple:
    """From a step's output and its gradient, the step's input and its gradient."""
    sums = tl.expand_dims(sums, AXIS)
    return comb * sums, (d_comb - tl.sum(d_comb * comb, AXIS, keep_dims=True)) * (1.0 / sums)


@triton.jit
def sinkhorn_backward(
    logits: tl.tensor,
    d_comb: tl.tensor,
    valid: tl.tensor,
    eps: tl.tensor,
    iterations: tl.tensor,
    history: tl.tensor,
    N: tl.constexpr,
) -> tl.tensor:
    """The logits' gradient. The iterations are run again, and then undone one by one with their divisors."""
    size: tl.constexpr = logits.shape[0] * logits.shape[1]
    softmax = row_softmax(logits, valid)
    comb = sinkhorn(softmax, valid, eps, iterations, history, N)
    # Orders `sinkhorn`'s stores to `history` before the loads below: a thread may load divisors that another stored.
    tl.debug_barrier()
    for back in tl.range(1, iterations):
        step = 2 * (iterations - back)
        column_sums, row_sums = tl.load(history + step * size), tl.load(history + (step - 1) * size)
        comb, d_comb = undo_normalise(comb, d_comb, column_sums, 1)
        comb, d_comb = undo_normalise(comb, d_comb, row_sums, 2)
    _, d_softmax = undo_normalise(comb, d_comb, tl.load(history), 1)
    return softmax * (d_softmax - tl.sum(d_softmax * softmax, 2, keep_dims=True))
