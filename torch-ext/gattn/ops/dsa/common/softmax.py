"""The online softmax's step, in base 2."""

import triton
import triton.language as tl

from ...utils.tiles import LOG2_E

# A finite start for the running maximum, so that a step with no key subtracts no infinities.
NO_LOGIT = tl.constexpr(-3e38)


@triton.jit
def softmax_step(
    logits: tl.tensor, rows: tl.tensor, largest: tl.tensor, denominator: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """`add_logits`, without those of the missing rows."""
    return add_logits(tl.where((rows >= 0)[None, :], logits, -float("inf")), largest, denominator)


@triton.jit
def add_logits(
    logits: tl.tensor, largest: tl.tensor, denominator: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Take logits [heads, keys] into each head's running maximum and Σ exp2(logit − maximum).

    It returns those two, then these keys' terms, and the factor by which the earlier terms shrank.
    """
    previous, largest = largest, tl.maximum(largest, tl.max(logits, 1))
    terms, decay = tl.exp2(logits - largest[:, None]), tl.exp2(previous - largest)
    return largest, denominator * decay + tl.sum(terms, 1), terms, decay


@triton.jit
def add_sink(sink: tl.tensor, heads: tl.tensor, mask: tl.tensor, largest: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The maximum and the sum before the first key. `largest` is filled with NO_LOGIT."""
    denominator = largest - largest
    if sink is not None:
        sinks = tl.load(sink + heads, mask=mask, other=-float("inf")).to(tl.float32) * LOG2_E
        largest = tl.minimum(tl.maximum(largest, sinks), -NO_LOGIT)  # an infinite sink leaves the keys no weight
        denominator = tl.exp2(sinks - largest)
    return largest, denominator


@triton.jit
def reciprocal(denominator: tl.tensor) -> tl.tensor:
    """Zero for a query with no key."""
    return tl.where(denominator == 0, 0.0, 1 / denominator)


@triton.jit
def store_lse(
    lse: tl.tensor, row: tl.tensor, heads: tl.tensor, H: tl.constexpr, reference: tl.tensor, denominator: tl.tensor
) -> None:
    """From Σ exp2(logit − reference), to one row of [rows, H]."""
    tl.store(lse + row.to(tl.int64) * H + heads, (reference + tl.log2(denominator)) / LOG2_E, mask=heads < H)
