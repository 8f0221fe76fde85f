"""A delta-rule layer's fused decode step, up to its output projection, for up to 16 sequences of one token each.

    project_token   all input projections as one matmul: a program takes x [N, hidden] and 16 rows of the weights
    attend_token    the convolution, the gates, the delta rule and the gated norm: a program takes a token and key head

It serves KDA and the gated delta rule. An eager step is bound by the host. Op by op it takes a dozen launches, and each
costs more than its kernel.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..utils.plans import Plan, planned
from ..utils.tiles import power_of_two, sigmoid
from .fused_recurrent import finished_key
from .gate import log_gate

# The side of the matmul's output tile: the most tokens in a call, and the rows of a weight that one program takes.
SIDE = tl.constexpr(16)
MOST_STATE_ELEMENTS = 128 * 256  # one program holds a head's whole state, since the norm needs all its outputs
# What the input projections make. `forget` is the raw gate of the decay, and `gate` that of the norm.
FIELDS = ("q", "k", "v", "forget", "gate", "beta")
ONE_FIELD_EACH = tuple((name,) for name in FIELDS)


class LayerSpec(NamedTuple):
    """A layer's sizes and options."""

    fields: tuple[tuple[str, ...], ...]  # for each input projection, the FIELDS that its rows hold, in order
    interleaved: bool  # whether those rows go key head by key head, rather than field by field
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    gate_per_channel: bool
    lower_bound: float | None = None
    allow_neg_eigval: bool = False

    @property
    def widths(self) -> dict[str, int]:
        """Each field's columns for one key head and its group of value heads."""
        group, keys = self.value_heads // self.key_heads, self.key_size
        values, gates = group * self.value_size, group * keys if self.gate_per_channel else group
        return {"q": keys, "k": keys, "v": values, "forget": gates, "gate": values, "beta": group}


class HeadWeights(NamedTuple):
    """What `attend_token_kernel` reads. A gate of low rank has a projection [K, hidden], and then its `up` matrix."""

    forget_up: Tensor | None  # [the gate's width, K], as is the next
    gate_up: Tensor | None
    taps: Tensor  # [the channels of q, k and v, 1, W], followed by SiLU
    A_log: Tensor
    dt_bias: Tensor
    norm: Tensor


def layer_step(
    x: Tensor,
    projections: tuple[Tensor, ...],
    weights: HeadWeights,
    window: Tensor,
    state: Tensor,
    spec: LayerSpec,
    silu: bool,
    eps: float,
) -> Tensor | None:
    """The gated norm's output [N, 1, HV · V] for x [N, 1, hidden], or None if the call must go op by op.

    The convolution's `window` [N, channels, W] and the `state` [N, HV, K, V] are updated in place. `silu` and `eps` are
    the norm's.
    """
    if (plans := plan_step((x, window, state, *weights, *projections), spec, silu, eps)) is None:
        return None
    project, attend = plans
    (projected,) = project.run((x, *projections, *(None,) * (len(FIELDS) - len(projections))))
    torch.autograd.graph.increment_version((window, state))
    (y,) = attend.run((projected, window, state, *weights))
    return y


def lay_out(spec: LayerSpec, low_rank: set[str]) -> tuple[list[int], list[int], dict[str, tuple[int, int]]]:
    """The projections' rows, their columns in the matmul's result, and each field's first column and key-head stride.

    The second list ends with the result's width. Each projection begins a tile.
    """
    heights, starts, places = [], [0], {}
    for names in spec.fields:
        widths, column = [spec.widths[name] for name in names], starts[-1]
        for name, width in zip(names, widths, strict=True):
            places[name] = (column, sum(widths) if spec.interleaved else width)
            column += width if spec.interleaved else width * spec.key_heads
        heights.append(spec.key_size if low_rank.issuperset(names) else sum(widths) * spec.key_heads)
        starts.append(starts[-1] + -(-heights[-1] // SIDE.value) * SIDE.value)
    return heights, starts, places


@planned("A delta-rule layer's decode step")
def plan_step(tensors: Any, spec: LayerSpec, silu: bool, eps: float) -> tuple[Plan, Plan] | None:
    """None for an unsupported call. It then goes op by op, and the ops raise any error."""
    x, window, state, *others = tensors
    weights, projections = HeadWeights(*others[: len(HeadWeights._fields)]), others[len(HeadWeights._fields) :]
    (count, _, hidden), key_size, value_size, heads = x.shape, spec.key_size, spec.value_size, spec.value_heads
    key_block, value_block = power_of_two(key_size), power_of_two(value_size)
    if (
        window.ndim != 3
        or heads % spec.key_heads
        or not (spec.lower_bound is None or -math.inf < spec.lower_bound <= 0)
        or not (0 < count <= SIDE.value and key_block * value_block <= MOST_STATE_ELEMENTS and x.stride(2) == 1)
    ):
        return None
    sizes, width = {name: size * spec.key_heads for name, size in spec.widths.items()}, window.shape[2]
    ups = {name: up for name, up in (("forget", weights.forget_up), ("gate", weights.gate_up)) if up is not None}
    heights, starts, places = lay_out(spec, set(ups))
    channels, matrices = sizes["q"] + sizes["k"] + sizes["v"], (*projections, *ups.values())
    expected = [(count, channels, width), (count, heads, key_size, value_size), (channels, 1, width)]
    expected += [(height, hidden) for height in heights] + [(sizes[name], key_size) for name in ups]
    if (
        [each.shape for each in (window, state, weights.taps, *matrices)] != expected
        or (weights.A_log.numel(), weights.dt_bias.numel(), weights.norm.numel())
        != (heads, sizes["forget"], value_size)
        or not all(each is None or (each.is_contiguous() and each.device == x.device) for each in tensors[1:])
        or {each.dtype for each in (x, *matrices)} not in ({torch.bfloat16}, {torch.float16})
    ):
        return None
    columns = starts.pop()
    project = (tuple(heights), tuple(starts), x.stride(0), count, hidden, columns)
    attend = (
        *zip(*(places[name] for name in FIELDS), strict=True),
        *(spec.lower_bound, key_size**-0.5, eps, spec.key_heads, heads // spec.key_heads, key_size, value_size),
        *(key_block, value_block, columns, width, power_of_two(width), spec.gate_per_channel),
        *(2.0 if spec.allow_neg_eigval else 1.0, silu),
    )
    warps = max(key_block * value_block // 2048, 2)  # 64 elements of the state for each thread
    return (
        Plan(project_token_kernel, columns // SIDE.value, 2, [((count, columns), torch.float32)], project),
        Plan(attend_token_kernel, count * spec.key_heads, warps, [((count, 1, sizes["v"]), x.dtype)], attend),
    )


@triton.jit(do_not_specialize=["count"])
def project_token_kernel(
    x: tl.tensor,
    weight_0: tl.tensor,
    weight_1: tl.tensor,  # this and the next four are None past the layer's last projection
    weight_2: tl.tensor,
    weight_3: tl.tensor,
    weight_4: tl.tensor,
    weight_5: tl.tensor,
    projected: tl.tensor,
    heights: tl.tuple,
    starts: tl.tuple,
    x_stride: tl.tensor,
    count: tl.tensor,
    HIDDEN: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """x times the weights, as if they were stacked, each padded to a multiple of 16 rows."""
    STEP: tl.constexpr = 128
    first = tl.program_id(0) * SIDE
    weight, start, height = weight_0, 0, heights[0]
    for index in tl.static_range(1, len(heights)):
        if first >= starts[index]:
            weight = (weight_0, weight_1, weight_2, weight_3, weight_4, weight_5)[index]
            start, height = starts[index], heights[index]
    tokens, columns = tl.arange(0, SIDE)[:, None], first + tl.arange(0, SIDE)
    x += tokens.to(tl.int64) * x_stride
    rows = (columns - start)[:, None]
    weight_rows = weight + rows.to(tl.int64) * HIDDEN
    total = tl.zeros((SIDE, SIDE), tl.float32)
    for offset in tl.range(0, HIDDEN, STEP, num_stages=4):
        j = offset + tl.arange(0, STEP)[None, :]
        inputs = tl.load(x + j, mask=(tokens < count) & (j < HIDDEN), other=0.0)
        total = tl.dot(inputs, tl.load(weight_rows + j, mask=(rows < height) & (j < HIDDEN), other=0.0).T, total)
    tl.store(projected + tokens * COLUMNS + columns[None, :], total, mask=tokens < count)


@triton.jit
def convolve_token(
    projected: tl.tensor,
    window: tl.tensor,
    taps: tl.tensor,
    first_channel: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    W: tl.constexpr,
    BW: tl.constexpr,
) -> tl.tensor:
    """One head's SIZE channels, padded with zeros."""
    i, w = tl.arange(0, BLOCK)[:, None], tl.arange(0, BW)[None, :]
    place, mask = (first_channel + i) * W + w, (i < SIZE) & (w < W)
    new = tl.load(projected + i, mask=i < SIZE, other=0.0).to(window.dtype.element_ty)
    moved = tl.where(w == W - 1, new, tl.load(window + place + 1, mask=mask & (w < W - 1), other=0.0))
    out = tl.sum(moved.to(tl.float32) * tl.load(taps + place, mask=mask, other=0.0).to(tl.float32), 1)
    tl.debug_barrier()  # orders every thread's loads of the old window before the store that overwrites it
    tl.store(window + place, moved, mask=mask)
    return out * sigmoid(out)


@triton.jit
def raw_gate(
    field: tl.tensor,
    stride: tl.tensor,
    up: tl.tensor,
    head: tl.tensor,
    i: tl.tensor,
    SIZE: tl.constexpr,
    GROUP: tl.constexpr,
    K: tl.constexpr,
    BK: tl.constexpr,
) -> tl.tensor:
    """Channels i of a value head's SIZE, padded with zeros."""
    if up is None:
        raw = tl.load(field + head // GROUP * stride + head % GROUP * SIZE + i, mask=i < SIZE, other=0.0)
    else:
        j = tl.arange(0, BK)[None, :]
        rows = tl.load(up + (head * SIZE + i)[:, None] * K + j, mask=(i < SIZE)[:, None] & (j < K), other=0.0)
        raw = tl.sum(rows.to(tl.float32) * tl.load(field + j, mask=j < K, other=0.0), 1)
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
    starts: tl.tuple,  # of the FIELDS, as are the strides
    strides: tl.tuple,
    lower_bound: tl.tensor,
    scale: tl.tensor,
    eps: tl.tensor,
    H: tl.constexpr,
    GROUP: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    BK: tl.constexpr,
    BV: tl.constexpr,
    COLUMNS: tl.constexpr,
    W: tl.constexpr,
    BW: tl.constexpr,
    GATE_PER_CHANNEL: tl.constexpr,
    BETA_SCALE: tl.constexpr,
    SILU: tl.constexpr,
) -> None:
    """One token and key head. It takes the group's value heads in turn, since they share the windows of q and k."""
    GATES: tl.constexpr = K if GATE_PER_CHANNEL else 1
    n, key_head, keys, values = tl.program_id(0) // H, tl.program_id(0) % H, tl.arange(0, BK), tl.arange(0, BV)
    gates, in_state = keys if GATE_PER_CHANNEL else tl.arange(0, 1), (keys < K)[:, None] & (values < V)[None, :]
    q_start, k_start, v_start, forget_start, gate_start, beta_start = starts
    q_stride, k_stride, v_stride, forget_stride, gate_stride, beta_stride = strides
    projected += n * COLUMNS
    window += n * (H * (2 * K + GROUP * V) * W)
    query = convolve_token(projected + q_start + key_head * q_stride, window, taps, key_head * K, K, BK, W, BW)
    key = convolve_token(projected + k_start + key_head * k_stride, window, taps, (H + key_head) * K, K, BK, W, BW)
    query, key = finished_key(query, True), finished_key(key, True)

    for member in tl.range(GROUP, num_stages=1):
        head, row = key_head * GROUP + member, tl.program_id(0) * GROUP + member
        own_state = states + row * (K * V) + keys[:, None] * V + values[None, :]
        state = tl.load(own_state, mask=in_state, other=0.0).to(tl.float32)
        forget = raw_gate(projected + forget_start, forget_stride, forget_up, head, gates, GATES, GROUP, K, BK)
        gate = raw_gate(projected + gate_start, gate_stride, gate_up, head, values, V, GROUP, K, BK)
        beta = BETA_SCALE * sigmoid(tl.load(projected + beta_start + key_head * beta_stride + member))
        new_value = projected + v_start + key_head * v_stride + member * V
        value = convolve_token(new_value, window, taps, 2 * H * K + head * V, V, BV, W, BW)

        state *= tl.exp(log_gate(forget, gates < GATES, A_log, dt_bias, lower_bound, head, gates, GATES))[:, None]
        state += key[:, None] * (beta * (value - tl.sum(key[:, None] * state, 0)))[None, :]
        tl.store(own_state, state, mask=in_state)
        out = scale * tl.sum(query[:, None] * state, 0)
        weight = tl.load(norm + values, mask=values < V, other=0.0).to(tl.float32)
        out *= tl.rsqrt(tl.sum(out * out) / V + eps) * weight * sigmoid(gate)
        tl.store(y + row * V + values, out * gate if SILU else out, mask=values < V)
