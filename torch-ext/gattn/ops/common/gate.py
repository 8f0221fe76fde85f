"""Device functions for the fused options: the log decay g, beta and the L2 norms, from raw inputs."""

import triton
import triton.language as tl

from ..utils.tiles import LOG2_E, sigmoid
from . import naive

NORM_EPS, MAX_A_LOG = tl.constexpr(naive.NORM_EPS), tl.constexpr(naive.MAX_A_LOG)
# log(1 + s) / s for s from 0 to 1, to within 1e-7: its Chebyshev interpolant, from the highest power down.
LOG1P_RATIO = tl.constexpr(
    (0.0051261021, -0.029074065, 0.077516087, -0.13602248, 0.19076881, -0.24835399, 0.33318122, -0.49999445, 0.99999997)
)
LOG1P_DEGREE = tl.constexpr(len(LOG1P_RATIO.value) - 1)
# In base 2. It decays to 0 as −inf does, but fits fp16, and 0 times it is 0.
CLEARING_GATE = tl.constexpr(-1024.0)


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    """By a polynomial: log(1 + small) would round the weakest gates to zero, and long memories depend on them."""
    small, ratio = tl.exp2(tl.abs(x) * -LOG2_E), LOG1P_RATIO[0]
    for power in tl.static_range(1, LOG1P_DEGREE + 1):
        ratio = ratio * small + LOG1P_RATIO[power]
    return tl.maximum(x, 0.0) + ratio * small


@triton.jit
def gate_argument(
    raw: tl.tensor, A_log: tl.tensor, dt_bias: tl.tensor, head: tl.tensor, channels: tl.tensor, K: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """raw + dt_bias, and the head's rate exp(A_log)."""
    x = raw.to(tl.float32)
    if dt_bias is not None:
        x += tl.load(dt_bias + head * K + channels, mask=channels < K, other=0.0).to(tl.float32)
    rate = 1.0
    if A_log is not None:
        rate = tl.exp(tl.minimum(tl.load(A_log + head).to(tl.float32), MAX_A_LOG, propagate_nan=tl.PropagateNan.ALL))
    return x, rate


@triton.jit
def log_gate(
    raw: tl.tensor,
    mask: tl.tensor,
    A_log: tl.tensor,
    dt_bias: tl.tensor,
    lower_bound: tl.tensor,
    head: tl.tensor,
    channels: tl.tensor,
    K: tl.constexpr,
) -> tl.tensor:
    """The log gate in fp32: raw itself if A_log and lower_bound are None. Outside the mask raw is 0, and so is this."""
    x, rate = gate_argument(raw, A_log, dt_bias, head, channels, K)
    if lower_bound is not None:
        x = tl.where(mask, lower_bound * sigmoid(rate * x), 0.0)
    elif A_log is not None:
        x = tl.where(mask, -rate * softplus(x), 0.0)
    return x


@triton.jit
def log_gate_backward(
    d_gate: tl.tensor, x: tl.tensor, rate: tl.tensor, lower_bound: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The gradients of `gate_argument`'s x and, before its sum, of A_log."""
    if lower_bound is not None:
        small = tl.exp(-tl.abs(rate * x))
        dx = d_gate * lower_bound * (rate * small) / ((1 + small) * (1 + small))  # lower_bound · rate could overflow
        factor = x
        d_factor = dx
    else:
        dx = -rate * d_gate * sigmoid(x)
        factor = softplus(x)
        d_factor = -rate * d_gate
    return dx, d_factor * tl.where(d_factor == 0, 0.0, factor)  # an infinite x has no gradient


@triton.jit
def load_beta(pointers: tl.tensor, mask: tl.tensor, SIGMOID_SCALE: tl.constexpr) -> tl.tensor:
    beta = tl.load(pointers, mask=mask, other=0.0).to(tl.float32)
    if SIGMOID_SCALE is not None:
        beta = SIGMOID_SCALE * tl.sigmoid(beta)
    return beta


@triton.jit
def sigmoid_slope(logit: tl.tensor, SIGMOID_SCALE: tl.constexpr) -> tl.tensor:
    small = tl.exp(-tl.abs(logit))
    return SIGMOID_SCALE * small / ((1 + small) * (1 + small))


@triton.jit
def beta_backward(d_beta: tl.tensor, pointers: tl.tensor, mask: tl.tensor, SIGMOID_SCALE: tl.constexpr) -> tl.tensor:
    """The gradient of what `load_beta` loads."""
    if SIGMOID_SCALE is not None:
        d_beta *= sigmoid_slope(load_beta(pointers, mask, None), SIGMOID_SCALE)
    return d_beta


@triton.jit
def finite_log2(log_gate: tl.tensor) -> tl.tensor:
    """The log gate in base 2, and no lower than CLEARING_GATE."""
    return tl.maximum(log_gate * LOG2_E, CLEARING_GATE, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def with_resets(log2_gate: tl.tensor, resets: tl.tensor, tokens: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """The gate that clears the state, at the tokens that `resets` marks (see `delta/joining.py`)."""
    if resets is not None:
        log2_gate = tl.where(tl.load(resets + tokens, mask=mask, other=0) != 0, CLEARING_GATE, log2_gate)
    return log2_gate


@triton.jit
def inverse_lengths(squares: tl.tensor, NORMALIZE: tl.constexpr) -> tl.tensor:
    """1 / |x| from |x|², or 1 without NORMALIZE."""
    return tl.rsqrt(squares + NORM_EPS) if NORMALIZE else tl.full(squares.shape, 1.0, tl.float32)
