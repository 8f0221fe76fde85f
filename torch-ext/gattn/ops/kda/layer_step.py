"""A KDA layer's fused decode step, up to its output projection, for up to 16 sequences of one token each.

    project_token   all input projections as one matmul: a program takes x [N, hidden] and 16 rows of the weights
    attend_token    the convolution, the gates, the delta rule and the gated norm: a program takes a token and a head

An eager step is bound by the host. Op by op it takes a dozen launches, and each costs more than its kernel.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..common.fused_recurrent import finished_key
from ..common.gate import log_gate
from ..utils.plans import Plan, planned
from ..utils.tiles import power_of_two, sigmoid

# The side of the matmul's output tile: the most tokens in a call, and the rows of a weight that one program takes.
SIDE = tl.constexpr(16)
HEAD_SIZES = (16, 32, 64, 128)  # one program holds a head's whole state, since the norm needs all its outputs


class LayerWeights(NamedTuple):
    """For H heads of size K, and D = H K. Each gate has one projection [D, hidden], or [K, hidden] and then [D, K]."""

    query: Tensor  # [D, hidden], as are the next two
    key: Tensor
    value: Tensor
    forget: Tensor
    gate: Tensor
    beta: Tensor  # [H, hidden]
    forget_up: Tensor | None
    gate_up: Tensor | None
    taps: Tensor  # [3 D, 1, W], followed by SiLU
    A_log: Tensor
    dt_bias: Tensor
    norm: Tensor

    @property
    def of_input(self) -> tuple[Tensor, ...]:
        """The matrices that multiply x, as `project_token_kernel` takes them."""
        return self.query, self.key, self.value, self.forget, self.gate, self.beta

    @property
    def of_heads(self) -> tuple[Tensor | None, ...]:
        """The rest, as `attend_token_kernel` takes them."""
        return self.forget_up, self.gate_up, self.taps, self.A_log, self.dt_bias, self.norm


def layer_step(
    x: Tensor, weights: LayerWeights, window: Tensor, state: Tensor, lower_bound: float | None, silu: bool, eps: float
) -> Tensor | None:
    """The gated norm's output [N, 1, D] for x [N, 1, hidden], or None if the call must go op by op.

    The convolution's `window` [N, 3 D, W] and the `state` [N, H, K, K] are updated in place. `silu` is for the norm.
    """
    if (plans := plan_step((x, window, state, *weights), lower_bound, silu, eps)) is None:
        return None
    project, attend = plans
    (projected,) = project.run((x, *weights.of_input))
    torch.autograd.graph.increment_version((window, state))
    (y,) = attend.run((projected, window, state, *weights.of_heads))
    return y


@planned("A KDA layer's decode step")
def plan_step(tensors: Any, lower_bound: float | None, silu: bool, eps: float) -> tuple[Plan, Plan] | None:
    """None for an unsupported call. It then goes op by op, and the ops raise any error."""
    x, window, state, *fields = tensors
    weights = LayerWeights(*fields)
    if state.ndim != 4 or window.ndim != 3 or not (lower_bound is None or -math.inf < lower_bound <= 0):
        return None
    (count, _, hidden), (heads, size), width = x.shape, state.shape[1:3], window.shape[2]
    channels, low_rank = heads * size, weights.forget_up is not None
    gate_rows = size if low_rank else channels
    up = (channels, size) if low_rank else None
    shapes = [(rows, hidden) for rows in (channels, channels, channels, gate_rows, gate_rows, heads)]
    expected = [(count, 3 * channels, width), (count, heads, size, size), *shapes, up, up, (3 * channels, 1, width)]
    matrices = (*weights.of_input, weights.forget_up, weights.gate_up)
    if (
        [None if each is None else each.shape for each in (window, state, *matrices, weights.taps)] != expected
        or (weights.A_log.numel(), weights.dt_bias.numel(), weights.norm.numel()) != (heads, channels, size)
        or not (0 < count <= SIDE.value and size in HEAD_SIZES and x.stride(2) == 1)
        or not all(
            each is None or (each.is_contiguous() and each.device == x.device) for each in (window, state, *weights)
        )
        or {each.dtype for each in (x, *matrices) if each is not None} not in ({torch.bfloat16}, {torch.float16})
    ):
        return None
    programs = -(-(3 * channels + 2 * gate_rows + heads) // SIDE.value)
    columns = programs * SIDE.value
    sizes = (x.stride(0), count, hidden, channels, gate_rows, heads, columns)
    options = (lower_bound, size**-0.5, eps, heads, size, gate_rows, columns, width, power_of_two(width), silu)
    return (
        Plan(project_token_kernel, programs, 2, [((count, columns), torch.float32)], sizes),
        Plan(attend_token_kernel, count * heads, max(size // 16, 2), [((count, 1, channels), x.dtype)], options),
    )


@triton.jit(do_not_specialize=["count"])
def project_token_kernel(
    x: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    forget: tl.tensor,
    gate: tl.tensor,
    beta: tl.tensor,
    projected: tl.tensor,
    x_stride: tl.tensor,
    count: tl.tensor,
    HIDDEN: tl.constexpr,
    D: tl.constexpr,
    GATE_ROWS: tl.constexpr,
    H: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """x times the six weights, as if they were stacked. All but the last have a multiple of 16 rows."""
    STEP: tl.constexpr = 128
    first = tl.program_id(0) * SIDE
    weight, skipped = query, 0
    later_weights = (key, value, forget, gate, beta)
    for index in tl.static_range(5):
        start = (index + 1) * D if index < 3 else 3 * D + (index - 2) * GATE_ROWS
        if first >= start:
            weight, skipped = later_weights[index], start
    tokens, rows = tl.arange(0, SIDE)[:, None], first + tl.arange(0, SIDE)
    x += tokens.to(tl.int64) * x_stride
    weight_rows = weight + (rows - skipped).to(tl.int64)[:, None] * HIDDEN
    in_weight = (rows < 3 * D + 2 * GATE_ROWS + H)[:, None]
    total = tl.zeros((SIDE, SIDE), tl.float32)
    for offset in tl.range(0, HIDDEN, STEP, num_stages=4):
        j = offset + tl.arange(0, STEP)[None, :]
        inputs = tl.load(x + j, mask=(tokens < count) & (j < HIDDEN), other=0.0)
        total = tl.dot(inputs, tl.load(weight_rows + j, mask=in_weight & (j < HIDDEN), other=0.0).T, total)
    tl.store(projected + tokens * COLUMNS + rows[None, :], total, mask=tokens < count)


@triton.jit
def convolve_token(
    projected: tl.tensor, window: tl.tensor, taps: tl.tensor, channels: tl.tensor, W: tl.constexpr, BW: tl.constexpr
) -> tl.tensor:
    w = tl.arange(0, BW)[None, :]
    place = channels[:, None] * W + w
    new = tl.load(projected + channels[:, None]).to(window.dtype.element_ty)
    moved = tl.where(w == W - 1, new, tl.load(window + place + 1, mask=w < W - 1, other=0.0))
    out = tl.sum(moved.to(tl.float32) * tl.load(taps + place, mask=w < W, other=0.0).to(tl.float32), 1)
    tl.debug_barrier()  # orders every thread's loads of the old window before the store that overwrites it
    tl.store(window + place, moved, mask=w < W)
    return out * sigmoid(out)


@triton.jit
def raw_gate(projected: tl.tensor, up: tl.tensor, channels: tl.tensor, K: tl.constexpr) -> tl.tensor:
    if up is None:
        raw = tl.load(projected + channels)
    else:
        j = tl.arange(0, K)[None, :]
        raw = tl.sum(tl.load(up + channels[:, None] * K + j).to(tl.float32) * tl.load(projected + j), 1)
    return raw


@triton.jit
def attend_token_kernel(
    projected: tl.tensor,
    window: tl.tensor,
    states: tl.tensor,
    forget_up: tl.tensor,
    gate_up: tl.tensor,
    taps: tl.tensor,
    A_log: tl.tensor,
    dt_bias: tl.tensor,
    norm: tl.tensor,
    y: tl.tensor,
    lower_bound: tl.tensor,
    scale: tl.tensor,
    eps: tl.tensor,
    H: tl.constexpr,
    K: tl.constexpr,
    GATE_ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    W: tl.constexpr,
    BW: tl.constexpr,
    SILU: tl.constexpr,
) -> None:
    """One token and head: the convolution, the gates, the delta rule and the gated norm."""
    D: tl.constexpr = H * K
    n, head, i = tl.program_id(0) // H, tl.program_id(0) % H, tl.arange(0, K)
    channels = head * K + i
    projected += n * COLUMNS
    window += n * (3 * D * W)
    states += tl.program_id(0) * (K * K) + i[:, None] * K + i[None, :]
    state = tl.load(states).to(tl.float32)
    forget = raw_gate(projected + 3 * D, forget_up, channels, K)
    gate = raw_gate(projected + 3 * D + GATE_ROWS, gate_up, channels, K)
    beta = sigmoid(tl.load(projected + 3 * D + 2 * GATE_ROWS + head))
    query = finished_key(convolve_token(projected, window, taps, channels, W, BW), True)
    key = finished_key(convolve_token(projected, window, taps, D + channels, W, BW), True)
    value = convolve_token(projected, window, taps, 2 * D + channels, W, BW)

    state *= tl.exp(log_gate(forget, i < K, A_log, dt_bias, lower_bound, head, i, K))[:, None]
    state += key[:, None] * (beta * (value - tl.sum(key[:, None] * state, 0)))[None, :]
    tl.store(states, state)
    out = scale * tl.sum(query[:, None] * state, 0)
    out *= tl.rsqrt(tl.sum(out * out) / K + eps) * tl.load(norm + i).to(tl.float32) * sigmoid(gate)
    tl.store(y + n * D + channels, out * gate if SILU else out)
