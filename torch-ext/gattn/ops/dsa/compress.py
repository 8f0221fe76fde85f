"""A decode step of DeepSeek V4's compressors, in one kernel. For the layers.

The cache's *tail* [B, G · rate, 2 · G · D] holds the values and then the gates of the unfinished group of tokens. With
overlap G is 2: the group before it comes first, and gives the first D of each token's 2 D columns to the key. A step
adds its token, pools the tail by a softmax of the gates, and moves the tail on if the group is now complete.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..utils.launch import launch
from ..utils.op import Op
from ..utils.replay import replayed
from ..utils.tiles import power_of_two

ELEMENTS = 4096  # of a program's tile


class Step(NamedTuple):
    """All are contiguous."""

    values: Tensor  # [B, 1, G · D], as is the next
    gates: Tensor
    bias: Tensor  # [rate, G · D], for the gates
    tail: Tensor
    counts: Tensor  # [2 B]: for each row, the real tokens before this one and with it


def new_results(x: Step) -> list[Tensor]:
    """The key [B, 1, D], the position of its group's first token [B, 1], and the next tail."""
    rows, width = x.values.shape[0], x.values.shape[2] * x.bias.shape[0] // x.tail.shape[1]
    return [x.values.new_empty(rows, 1, width), x.counts.new_empty(rows, 1), x.tail.new_empty(x.tail.shape)]


def run_kernel(x: Step) -> list[Tensor]:
    results, rate, tokens = new_results(x), x.bias.shape[0], x.tail.shape[1]
    rows, _, width = results[0].shape
    columns = min(power_of_two(width), max(ELEMENTS // power_of_two(tokens), 16))
    launch(compress_step_kernel, rows * triton.cdiv(width, columns))(
        *x, *results, rate, tokens // rate, width, power_of_two(tokens), columns
    )
    return results


def run_reference(x: Step) -> list[Tensor]:
    (rate, span), tokens, (before, count) = x.bias.shape, x.tail.shape[1], x.counts.view(-1, 1, 2).split(1, 2)
    token, first, width = torch.arange(tokens)[:, None], before // rate * rate, span * rate // tokens
    is_new = (token == tokens - rate + before - first) & (count > before)
    tail = torch.cat([x.values, x.gates], 2).where(is_new, x.tail)
    values, gates = tail.float().chunk(2, 2)
    gates = gates + x.bias.float().repeat(tokens // rate, 1)
    is_earlier = token < tokens - rate
    values, gates = (y[..., :width].where(is_earlier, y[..., -width:]) for y in (values, gates))
    key = (values * gates.masked_fill(is_earlier & (first == 0), -torch.inf).softmax(1)).sum(1, keepdim=True)
    moved = torch.nn.functional.pad(tail[:, rate:], (0, 0, 0, rate))
    return [key.to(x.values.dtype), first[:, 0], moved.where(count == first + rate, tail)]


compress_step_op = Op(
    "compress_step", kernels=replayed(run_kernel), reference=run_reference, fake=new_results, eager=True
)


@triton.jit
def compress_step_kernel(
    values: tl.tensor,
    gates: tl.tensor,
    bias: tl.tensor,
    tail: tl.tensor,
    counts: tl.tensor,
    keys: tl.tensor,
    positions: tl.tensor,
    next_tail: tl.tensor,
    RATE: tl.constexpr,
    G: tl.constexpr,
    D: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A program takes a row of the batch, and a tile of the key's columns."""
    row, column_tile = (tl.program_id(0) // tl.cdiv(D, COLUMNS)).to(tl.int64), tl.program_id(0) % tl.cdiv(D, COLUMNS)
    token, columns = tl.arange(0, TOKENS)[:, None], column_tile * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    before, count = tl.load(counts + 2 * row), tl.load(counts + 2 * row + 1)
    first, exists = before // RATE * RATE, (token < G * RATE) & (columns < D)
    is_new, is_complete = (token == (G - 1) * RATE + before - first) & (count > before), count == first + RATE
    # The group that leaves the tail gives its place, at the other end, to zeros.
    next_token = tl.where(is_complete, (token + (G - 1) * RATE) % (G * RATE), token)
    pooled, logits = tl.zeros((TOKENS, COLUMNS), tl.float32), tl.full((TOKENS, COLUMNS), -float("inf"), tl.float32)
    for part in tl.static_range(2 * G):
        own = part % G * D + columns
        new = tl.load((values if part < G else gates) + row * (G * D) + own, columns < D)
        start = row * (G * RATE * 2 * G * D) + part * D + columns
        tile = tl.where(is_new, new, tl.load(tail + start + token * (2 * G * D), exists, 0.0))
        tl.store(
            next_tail + start + next_token * (2 * G * D), tl.where(is_complete & (token < RATE), 0.0, tile), exists
        )
        is_pooled = (token // RATE == part % G) & ((first > 0) | (part % G == G - 1))
        if part < G:
            pooled = tl.where(is_pooled, tile.to(tl.float32), pooled)
        else:
            offsets = tl.load(bias + token % RATE * (G * D) + own, exists, 0.0).to(tl.float32)
            logits = tl.where(is_pooled, tile.to(tl.float32) + offsets, logits)
    weights = tl.exp(logits - tl.max(logits, 0, keep_dims=True))
    key = tl.sum(pooled * weights, 0, keep_dims=True) / tl.sum(weights, 0, keep_dims=True)
    tl.store(keys + row * D + columns, key, columns < D)
    tl.store(positions + row, first, column_tile == 0)
