"""The gated norm: the interface and autograd."""

from typing import Any

import torch
from torch import Tensor

from ..._ops import add_op_namespace_prefix
from ..utils.checks import check_finite, check_range, check_shape, check_tensor
from ..utils.eager import eager_backward, with_autograd
from ..utils.launch import choose_kernels, runs_kernels
from ..utils.plans import Plans, call_key
from ..utils.reference import in_input_order, reference_gradients
from . import naive
from .kernels import normalize_backward, plan_normalize

ACTIVATIONS = ("swish", "silu", "sigmoid")
MAX_SIZE = 16384  # a row stays in registers
PLANS = Plans()
SCHEMA = "Tensor x, Tensor g, Tensor? weight, Tensor? bias, Tensor? residual, bool silu, float eps"


def rms_norm_gated(
    x: Tensor,
    g: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    activation: str = "swish",
    residual: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    eps: float = 1e-6,
) -> Any:
    """y = (s / sqrt(mean(s²) + eps) · weight + bias) · activation(g), with s = x + residual, over the last dimension.

    Args:
        x: [..., D], with D up to 16,384.
        g, residual: of x's shape.
        weight, bias: [D], or None.
        activation: "sigmoid", or "swish" ("silu" is the same).
        prenorm: also return s, in the residual's type. Without a residual that is x's, or fp32 with `residual_in_fp32`.

    Returns:
        y in x's shape and type, or with `prenorm` the pair (y, s).
    """
    tensors = (x, g, weight, bias, residual)
    key = call_key(tensors, (activation, prenorm, residual_in_fp32, eps))
    if key is not None and (plan := PLANS.get(key)):
        y, total = plan.run(tensors)
        return (y, total) if prenorm else y

    check_tensor("x", x, None)
    if x.ndim == 0:
        raise ValueError("x must have shape [..., D], got []")
    check_range("x's size D", x.shape[-1], 1, MAX_SIZE)
    for name, given in {"g": g, "weight": weight, "bias": bias, "residual": residual}.items():
        if given is not None or name == "g":
            check_tensor(name, given, x.device)
            layout, shape = ("[D]", x.shape[-1:]) if name in ("weight", "bias") else ("of x", x.shape)
            check_shape(name, given, layout, shape)  # type: ignore[arg-type]
    if activation not in ACTIVATIONS:
        raise ValueError(f"activation must be 'swish', 'silu' or 'sigmoid', got {activation!r}")
    eps = check_finite("eps", eps, signed=False)

    total_type = residual.dtype if residual is not None else torch.float32 if residual_in_fp32 else x.dtype
    arguments = (total_type if prenorm else None, x, g, weight, bias, residual, activation != "sigmoid", eps)
    y, total = call_norm(*arguments)
    if key is not None and key not in PLANS and runs_kernels(x):
        PLANS.remember(key, tensors, *plan_normalize(*arguments))
    return (y, total) if prenorm else y


def new_results(total_type: torch.dtype | None, x: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    """An op's results can't be None, so an unwanted sum is empty."""
    return x.new_empty(x.shape), x.new_empty(0 if total_type is None else x.shape, dtype=total_type)


def forward(total_type: torch.dtype | None, *arguments: Any) -> tuple[Tensor, Tensor]:
    if choose_kernels("rms_norm_gated", *arguments[:5]):
        plan, tensors = plan_normalize(total_type, *arguments)
        y, total = plan.run(tensors)
        return y, y.new_empty(0) if total is None else total
    (y, total), (exact_y, exact_total) = new_results(total_type, *arguments), naive.rms_norm_gated(*arguments)
    return y.copy_(exact_y), total if total_type is None else total.copy_(exact_total)


norm_op = torch.library.custom_op(
    add_op_namespace_prefix("rms_norm_gated"),
    forward,
    mutates_args=(),
    schema=f"(ScalarType? total_type, {SCHEMA}) -> (Tensor, Tensor)",
)
norm_op.register_fake(new_results)


def gradients(dy: Tensor, d_total: Tensor | None, *arguments: Any) -> list[Tensor]:
    """The gradients of the inputs that are not None."""
    if not runs_kernels(dy):
        tensors, options = arguments[:5], arguments[5:]
        return reference_gradients(lambda *leaves: naive.rms_norm_gated(*leaves + options), tensors, (dy, d_total))
    with torch.cuda.device_of(dy):
        return [dx for dx in normalize_backward(dy, d_total, *arguments) if dx is not None]


norm_backward_op = torch.library.custom_op(
    add_op_namespace_prefix("rms_norm_gated_backward"),
    gradients,
    mutates_args=(),
    schema=f"(Tensor dy, Tensor? d_total, {SCHEMA}) -> Tensor[]",
)
call_backward = eager_backward(norm_backward_op, gradients)


@norm_backward_op.register_fake
def _(dy: Tensor, d_total: Tensor | None, *arguments: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in arguments[:5] if x is not None]


def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.total_type, *tensors, ctx.silu, ctx.eps = inputs
    ctx.save_for_backward(*tensors)


def backward(ctx: Any, dy: Tensor, d_total: Tensor) -> tuple[Tensor | None, ...]:
    tensors = ctx.saved_tensors
    found = call_backward(dy, None if ctx.total_type is None else d_total, *tensors, ctx.silu, ctx.eps)
    return None, *in_input_order(found, tensors), None, None


call_norm = with_autograd(norm_op, forward, setup_context, backward)
