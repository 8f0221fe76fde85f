"""The softmax's steps that the portable and the Hopper kernels share."""

import triton
import triton.language as tl

from ...utils.tiles import LOG2_E, Strided
from ..common.softmax import reciprocal
from .blocks import Tokens, block_places, statistics_of


@triton.jit
def add_scores(
    scores: tl.tensor, mask: tl.tensor, scale: tl.tensor, largest: tl.tensor, denominator: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """`add_logits` for unscaled scores. It takes the maximum before it scales, which needs a positive scale."""
    scores, scale = tl.where(mask, scores, -float("inf")), scale * LOG2_E
    previous, largest = largest, tl.maximum(largest, tl.max(scores, 1) * scale)
    weights, decay = tl.exp2(scores * scale - largest[:, None]), tl.exp2(previous - largest)
    return largest, denominator * decay + tl.sum(weights, 1), weights, decay


@triton.jit
def finish_softmax(
    largest: tl.tensor,
    denominator: tl.tensor,
    sink: tl.tensor,
    lse: tl.tensor,
    queries: Tokens,
    stride: tl.tensor,
    H: tl.constexpr,
) -> tl.tensor:
    """Store the keys' lse, and return the output's factor."""
    tl.store(statistics_of(lse, queries, stride, H), (largest + tl.log2(denominator)) / LOG2_E)
    if sink is not None:
        denominator += tl.exp2(tl.load(sink + queries.head).to(tl.float32) * LOG2_E - largest)
    return reciprocal(denominator)


@triton.jit
def row_dots(x: Strided, y: Strided, tokens: Tokens, columns: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """As many columns at a time as are given."""
    total = 0.0
    for first in tl.static_range(0, WIDTH, columns.shape[0]):
        x_places, mask = block_places(x, tokens, first + columns[None, :], WIDTH)
        y_places = block_places(y, tokens, first + columns[None, :], WIDTH)[0]
        total += tl.load(x_places, mask, 0.0).to(tl.float32) * tl.load(y_places, mask, 0.0).to(tl.float32)
    return tl.sum(total, 1)
