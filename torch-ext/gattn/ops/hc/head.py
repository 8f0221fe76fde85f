"""`hc_head`: `hc_pre` with no gates to return, and a form that writes into the caller's tensor."""

from typing import Any

import torch
from torch import Tensor

from ..._ops import add_op_namespace_prefix
from ..utils.checks import check_shape, check_tensor, check_writable
from ..utils.eager import needs_gradients
from ..utils.launch import choose_kernels
from . import naive
from .arguments import GATE_SCHEMA, check_streams, check_weights, checked_options, gate_arguments
from .pre import new_results, pre_op, run_kernels


def hc_head(
    x: Tensor,
    fn: Tensor,
    scale: Tensor,
    base: Tensor,
    *,
    norm_eps: float = 1e-6,
    eps: float = 1e-6,
    out: Tensor | None = None,
) -> Tensor:
    """The last collapse of n residual streams: Σ_i (sigmoid(z[i]) + eps) x[i], with z as in `hc_pre`.

    Args:
        x: [..., n, D], with n from 2 to 8.
        fn: [n, n·D].
        scale: [1].
        base: [n].
        norm_eps: added to the mean square.
        out: where to write the result, for inference.

    Returns:
        [..., D] in x's type.
    """
    check_streams(x)
    check_weights(x, fn, scale, base, head=True)
    options = checked_options(norm_eps, eps, sinkhorn_iters=1, post_scale=0.0, post_eps=0.0)
    if out is None:
        return pre_op(x, fn, scale, base, *options)[1]

    check_tensor("out", out, x.device, (x.dtype,))
    check_shape("out", out, "[..., D]", (*x.shape[:-2], x.shape[-1]))
    check_writable("out", out)
    for name, tensor in (("x", x), ("fn", fn), ("scale", scale), ("base", base), ("out", out)):
        if needs_gradients(tensor):
            raise ValueError(f"out is for inference, but {name} requires a gradient: use torch.no_grad(), or no out")
    head_into_op(out, x, fn, scale, base, *options)
    return out


@torch.library.custom_op(
    add_op_namespace_prefix("hc_head_into"),
    mutates_args=("out",),
    schema=f"(Tensor(a!) out, Tensor x, {GATE_SCHEMA}) -> ()",
)
def head_into_op(out: Tensor, x: Tensor, *arguments: Any) -> None:
    weights, options = gate_arguments(arguments)
    read = [tensor.untyped_storage().data_ptr() for tensor in (x, *weights)]
    if not choose_kernels("hc_head", x, *weights):
        out.copy_(naive.pre(x, weights, options)[0])
    # The kernel writes dense rows, and some programs write while others still read the inputs.
    elif out.is_contiguous() and out.untyped_storage().data_ptr() not in read:
        run_kernels(x, weights, options, new_results(x, weights.fn, out))
    else:
        out.copy_(run_kernels(x, weights, options, new_results(x, weights.fn))[1])
