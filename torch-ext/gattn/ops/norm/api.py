"""The RMS norm, with a gate and without: the interfaces and autograd."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..utils.autograd import Leaves, by_name, given, new_gradients, reference_gradients, save, saved
from ..utils.checks import check_finite, check_range, check_shape, check_tensor
from ..utils.op import BackwardOp, Gradients, Op
from ..utils.plans import Plan, if_as_given, planned
from . import naive
from .kernels import normalize_backward, plan_normalize

ACTIVATIONS = ("swish", "silu", "sigmoid")
MAX_SIZE = 16384  # a row stays in registers


class NormInputs(NamedTuple):
    x: Tensor
    g: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    residual: Tensor | None
    silu: bool
    eps: float
    zero_centered: bool = False  # whether the norm is scaled by 1 + weight

    @property
    def leaves(self) -> Leaves:
        return given(x=self.x, g=self.g, weight=self.weight, bias=self.bias, residual=self.residual)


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
    tensors, options = (x, g, weight, bias, residual), (activation, prenorm, residual_in_fp32, eps)
    plan = plan_call(tensors, *options)
    y, total = plan.run(tensors) if plan else norm_op(*checked_arguments(tensors, *options))
    return (y, total) if prenorm else y


@planned("rms_norm_gated")
def plan_call(tensors: Any, *options: Any) -> Plan | None:
    total_type, inputs = checked_arguments(tensors, *options)
    return if_as_given(tensors, *plan_normalize(total_type, *inputs))


def rms_norm(x: Tensor, weight: Tensor, eps: float, zero_centered: bool) -> Tensor:
    """For the layers: x / sqrt(mean(x²) + eps) · weight in x's type, or with `zero_centered` · (1 + weight)."""
    tensors = (x, None, weight, None, None)
    plan = plan_ungated_call(tensors, eps, zero_centered)
    return plan.run(tensors)[0] if plan else norm_op(None, checked_inputs(tensors, eps, zero_centered=zero_centered))[0]


@planned("rms_norm_gated")
def plan_ungated_call(tensors: Any, eps: float, zero_centered: bool) -> Plan | None:
    return if_as_given(tensors, *plan_normalize(None, *checked_inputs(tensors, eps, zero_centered=zero_centered)))


def checked_arguments(
    tensors: Any, activation: str, prenorm: bool, residual_in_fp32: bool, eps: float
) -> tuple[torch.dtype | None, NormInputs]:
    """The type of x + residual, or None if that is not returned, and the inputs."""
    if activation not in ACTIVATIONS:
        raise ValueError(f"activation must be 'swish', 'silu' or 'sigmoid', got {activation!r}")
    inputs = checked_inputs(tensors, eps, silu=activation != "sigmoid")
    if inputs.g is None:
        raise TypeError("g must be a tensor, got NoneType")
    x, residual = inputs.x, inputs.residual
    total_type = residual.dtype if residual is not None else torch.float32 if residual_in_fp32 else x.dtype
    return total_type if prenorm else None, inputs


def checked_inputs(tensors: Any, eps: float, silu: bool = False, zero_centered: bool = False) -> NormInputs:
    x, g, weight, bias, residual = tensors
    check_tensor("x", x, None)
    if x.ndim == 0:
        raise ValueError("x must have shape [..., D], got []")
    check_range("x's size D", x.shape[-1], 1, MAX_SIZE)
    for name, tensor in {"g": g, "weight": weight, "bias": bias, "residual": residual}.items():
        if tensor is not None:
            check_tensor(name, tensor, x.device)
            layout, shape = ("[D]", x.shape[-1:]) if name in ("weight", "bias") else ("of x", x.shape)
            check_shape(name, tensor, layout, shape)
    return NormInputs(x, g, weight, bias, residual, silu, check_finite("eps", eps, signed=False), zero_centered)


def new_results(total_type: torch.dtype | None, inputs: NormInputs) -> tuple[Tensor, Tensor]:
    """An op's results can't be None, so an unwanted sum is empty."""
    x = inputs.x
    return x.new_empty(x.shape), x.new_empty(0 if total_type is None else x.shape, dtype=total_type)


def run_kernel(total_type: torch.dtype | None, inputs: NormInputs) -> tuple[Tensor, Tensor]:
    plan, tensors = plan_normalize(total_type, *inputs)
    y, total = plan.run_in_op(tensors)
    return y, y.new_empty(0) if total is None else total


def run_reference(total_type: torch.dtype | None, inputs: NormInputs) -> tuple[Tensor, Tensor]:
    (y, total), (exact_y, exact_total) = new_results(total_type, inputs), naive.rms_norm_gated(*inputs)
    return y.copy_(exact_y), total if total_type is None else total.copy_(exact_total)


def run_backward_kernels(dy: Tensor, d_total: Tensor | None, inputs: NormInputs) -> list[Tensor]:
    return [dx for dx in normalize_backward(dy, d_total, *inputs) if dx is not None]


def run_backward_reference(dy: Tensor, d_total: Tensor | None, inputs: NormInputs) -> list[Tensor]:
    return reference_gradients(
        lambda **leaves: naive.rms_norm_gated(*inputs._replace(**leaves)), inputs.leaves, [dy, d_total]
    )


def prepare_backward(ctx: Any, results: Any, total_type: torch.dtype | None, inputs: NormInputs) -> None:
    save(ctx, total_type is not None, inputs)


def backward(ctx: Any, dy: Tensor, d_total: Tensor) -> Gradients:
    has_total, inputs = saved(ctx)
    if inputs.g is None and torch.is_grad_enabled():  # the norms that the layers replace have a second derivative
        leaves: dict[str, Any] = {name: x.view_as(x) for name, x in inputs.leaves.items() if x.requires_grad}
        y = naive.rms_norm_gated(*inputs._replace(**leaves))[0]
        return by_name(leaves, torch.autograd.grad(y, list(leaves.values()), dy.float(), create_graph=True))
    return by_name(inputs.leaves, norm_backward_op(dy, d_total if has_total else None, inputs))


norm_op = Op("rms_norm_gated", kernels=run_kernel, reference=run_reference, fake=new_results, eager=True)
norm_backward_op = BackwardOp(
    "rms_norm_gated_backward",
    kernels=run_backward_kernels,
    reference=run_backward_reference,
    fake=lambda dy, d_total, inputs: new_gradients(inputs.leaves),
    eager=True,
)
norm_op.define_backward(prepare_backward, backward)
