"""A few tokens through a sigmoid router and SwiGLU experts, in three kernels of matrix-vector products.

    s = sigmoid(router x);   chosen = top-k of (s + bias);   w = scale · s[chosen], optionally over their sum
    y = shared + Σ w[e] · down[e] (silu(gate[e] x) · up[e] x)

In PyTorch that takes about 35 launches, and the host's time for them is several times the GPU's.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import silu

from ..utils.launch import launch
from ..utils.op import Op
from ..utils.replay import replayed
from ..utils.tiles import power_of_two

MOST_TOKENS = 8  # each reads its experts' weights anew
MOST_EXPERTS = 1024
COLUMNS = tl.constexpr(256)  # of a weight, in a step of a program
ROUTE_ROWS, GATE_UP_ROWS, DOWN_ROWS = tl.constexpr(1), tl.constexpr(4), tl.constexpr(2)  # and its rows
OPTIONS = {"num_warps": 1}  # so that no reduction needs a barrier


class ExpertsStep(NamedTuple):
    """All are contiguous."""

    x: Tensor  # [..., D]
    shared: Tensor  # the shared experts' output, in x's shape
    router: Tensor  # [E, D]
    bias: Tensor  # [E]
    gate_up: Tensor  # [E, 2 I, D]: the gate's rows, then those of the up projection
    down: Tensor  # [E, D, I]
    top_k: int
    normalize: bool
    scale: float


def new_results(step: ExpertsStep) -> list[Tensor]:
    return [step.x.new_empty(step.x.shape)]


def run_kernels(step: ExpertsStep) -> list[Tensor]:
    (experts, width, inner), x, top_k = step.down.shape, step.x, step.top_k
    tokens, results = x.numel() // width, new_results(step)
    scores, hidden = x.new_empty(tokens, experts, dtype=torch.float32), x.new_empty(tokens, top_k, inner)
    chosen = x.new_empty(tokens, top_k, dtype=torch.int32)
    launch(route_kernel, triton.cdiv(experts, ROUTE_ROWS.value), tokens)(
        x, step.router, scores, experts, width, **OPTIONS
    )
    routing = step.scale, step.normalize, experts, power_of_two(experts), top_k
    launch(gate_up_kernel, triton.cdiv(inner, GATE_UP_ROWS.value), top_k, tokens)(
        x, scores, step.bias, step.gate_up, hidden, chosen, *routing, width, inner, **OPTIONS
    )
    launch(down_kernel, triton.cdiv(width, DOWN_ROWS.value), tokens)(
        hidden, chosen, step.down, step.shared, results[0], top_k, width, inner, **OPTIONS
    )
    return results


def run_reference(step: ExpertsStep) -> list[Tensor]:
    x = step.x.flatten(0, -2).float()
    scores = (x @ step.router.float().T).sigmoid()
    chosen = (scores + step.bias).argsort(dim=1, descending=True, stable=True)[:, : step.top_k]
    weights = scores.gather(1, chosen)
    weights = step.scale * (weights / (weights.sum(1, keepdim=True) + 1e-20) if step.normalize else weights)
    y = step.shared.flatten(0, -2).to(torch.float32, copy=True)
    for token, experts in enumerate(chosen.tolist()):
        for expert, weight in zip(experts, weights[token], strict=True):
            gate, up = (step.gate_up[expert].float() @ x[token]).chunk(2)
            y[token] += step.down[expert].float() @ (weight * silu(gate) * up)
    return [y.view(step.x.shape).to(step.x.dtype)]


experts_step_op = Op(
    "experts_step", kernels=replayed(run_kernels), reference=run_reference, fake=new_results, eager=True
)


@triton.jit
def partial_products(weight: tl.tensor, rows: tl.tensor, x: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """[rows, COLUMNS], whose sum along a row is that row of the weight times x [WIDTH]."""
    total = tl.zeros((rows.shape[0], COLUMNS), tl.float32)
    for first in tl.range(0, WIDTH, COLUMNS, loop_unroll_factor=9):
        columns = first + tl.arange(0, COLUMNS)[None, :]
        tile = tl.load(weight + rows[:, None] * WIDTH + columns, columns < WIDTH, 0.0)
        total += tile.to(tl.float32) * tl.load(x + columns, columns < WIDTH, 0.0).to(tl.float32)
    return total


@triton.jit
def own_rows(COUNT: tl.constexpr, ROWS: tl.constexpr) -> tl.tensor:
    """Rows past the last repeat it, and so store its result again."""
    return tl.minimum(tl.program_id(0) * ROWS + tl.arange(0, ROWS), COUNT - 1)


@triton.jit
def route_kernel(x: tl.tensor, router: tl.tensor, scores: tl.tensor, E: tl.constexpr, D: tl.constexpr) -> None:
    token, experts = tl.program_id(1), own_rows(E, ROUTE_ROWS)
    tl.store(scores + token * E + experts, tl.sigmoid(tl.sum(partial_products(router, experts, x + token * D, D), 1)))


@triton.jit
def gate_up_kernel(
    x: tl.tensor,
    scores: tl.tensor,
    bias: tl.tensor,
    gate_up: tl.tensor,
    hidden: tl.tensor,
    chosen: tl.tensor,
    scale: tl.tensor,
    NORMALIZE: tl.constexpr,
    E: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    D: tl.constexpr,
    INNER: tl.constexpr,
) -> None:
    """A program takes some rows of one of a token's experts. Each finds the top k itself, which saves a launch."""
    place, token, experts = tl.program_id(1), tl.program_id(2), tl.arange(0, EXPERTS)
    score = tl.load(scores + token * E + experts, experts < E, 0.0)
    left = score + tl.load(bias + experts, experts < E, -float("inf")).to(tl.float32)
    expert, is_chosen = tl.zeros((), tl.int32), experts < 0
    for rank in tl.static_range(TOP_K):
        best = tl.minimum(tl.argmax(left, 0), E - 1)
        expert, is_chosen = tl.where(rank == place, best, expert), is_chosen | (experts == best)
        left = tl.where(is_chosen, -float("inf"), left)
    weight = scale * tl.load(scores + token * E + expert)
    if NORMALIZE:
        weight /= tl.sum(tl.where(is_chosen, score, 0.0)) + 1e-20

    rows, gate_up = own_rows(INNER, GATE_UP_ROWS), gate_up + expert.to(tl.int64) * (2 * INNER * D)
    gate = tl.sum(partial_products(gate_up, rows, x + token * D, D), 1)
    up = tl.sum(partial_products(gate_up, INNER + rows, x + token * D, D), 1)
    tl.store(hidden + (token * TOP_K + place) * INNER + rows, weight * gate * tl.sigmoid(gate) * up)
    tl.store(chosen + token * TOP_K + place, expert, tl.program_id(0) == 0)


@triton.jit
def down_kernel(
    hidden: tl.tensor,
    chosen: tl.tensor,
    down: tl.tensor,
    shared: tl.tensor,
    y: tl.tensor,
    TOP_K: tl.constexpr,
    D: tl.constexpr,
    INNER: tl.constexpr,
) -> None:
    token, rows, total = tl.program_id(1), own_rows(D, DOWN_ROWS), tl.zeros((DOWN_ROWS, COLUMNS), tl.float32)
    for place in tl.static_range(TOP_K):
        weight = down + tl.load(chosen + token * TOP_K + place).to(tl.int64) * (D * INNER)
        total += partial_products(weight, rows, hidden + (token * TOP_K + place) * INNER, INNER)
    tl.store(y + token * D + rows, tl.sum(total, 1) + tl.load(shared + token * D + rows).to(tl.float32))
