"""The online softmax of FlashAttention, in base 2.

For each head, `largest` is the running row maximum m, and `denominator` is the running row sum l = Σ exp2(logit − m).
"""

import triton
import triton.language as tl

from ...utils.tiles import LOG2_E

# A finite start for the running maximum, so that a step with no key subtracts no infinities.
NO_LOGIT = tl.constexpr(-3e38)


@triton.jit
def softmax_step(
    logits: tl.tensor, rows: tl.tensor, largest: tl.tensor, denominator: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """`add_logits`, with the logits of missing keys (row −1) masked to −inf."""
    return add_logits(tl.where((rows >= 0)[None, :], logits, -float("inf")), largest, denominator)


@triton.jit
def add_logits(
    logits: tl.tensor, largest: tl.tensor, denominator: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Update each head's running maximum and sum with logits [heads, keys].

    Returns those two, these keys' unnormalised probabilities, and the factor that rescales what was accumulated so far.
    """
    previous, largest = largest, tl.maximum(largest, tl.max(logits, 1))
    terms, decay = tl.exp2(logits - largest[:, None]), tl.exp2(previous - largest)
    return largest, denominator * decay + tl.sum(terms, 1), terms, decay


@triton.jit
def add_sink(sink: tl.tensor, heads: tl.tensor, mask: tl.tensor, largest: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The running maximum and sum before the first key: those of the sink, if any. `largest` comes in as NO_LOGIT."""
    denominator = largest - largest
    if sink is not None:
        sinks = tl.load(sink + heads, mask=mask, other=-float("inf")).to(tl.float32) * LOG2_E
        largest = tl.minimum(tl.maximum(largest, sinks), -NO_LOGIT)  # an infinite sink leaves the keys no weight
        denominator = tl.exp2(sinks - largest)
    return largest, denominator


@triton.jit
def reciprocal(denominator: tl.tensor) -> tl.tensor:
    """1 / denominator, or zero for a query with no key."""
    return tl.where(denominator == 0, 0.0, 1 / denominator)


@triton.jit
def store_lse(
    lse: tl.tensor, row: tl.tensor, heads: tl.tensor, H: tl.constexpr, reference: tl.tensor, denominator: tl.tensor
) -> None:
    """Store the natural log-sum-exp in one row of lse [rows, H]. `denominator` is Σ exp2(logit − reference)."""
    tl.store(lse + row.to(tl.int64) * H + heads, (reference + tl.log2(denominator)) / LOG2_E, mask=heads < H)
