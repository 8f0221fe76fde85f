"""`hc_head`: `hc_pre` with no gates to return, and its `out=` variant."""

from torch import Tensor

from ..utils.checks import check_shape, check_tensor, check_writable
from ..utils.op import Op, needs_gradients
from . import naive
from .arguments import Options, Weights, check_streams, check_weights, checked_options
from .pre import define_pre_op, new_results, run_kernels, run_kernels_into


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
    weights = Weights(fn, scale, base)
    if out is None:
        _, collapsed = head_op(x, weights, options)
        return collapsed

    check_tensor("out", out, x.device, (x.dtype,))
    check_shape("out", out, "[..., D]", (*x.shape[:-2], x.shape[-1]))
    check_writable("out", out)
    for name, tensor in (("x", x), ("fn", fn), ("scale", scale), ("base", base), ("out", out)):
        if needs_gradients(tensor):
            raise ValueError(f"out is for inference, but {name} requires a gradient: use torch.no_grad(), or no out")
    head_into_op(out, x, weights, options)
    return out


def write_with_kernels(out: Tensor, x: Tensor, weights: Weights, options: Options) -> None:
    read = [tensor.untyped_storage().data_ptr() for tensor in (x, *weights)]
    # The kernel writes dense rows, and some programs write while others still read the inputs.
    if out.is_contiguous() and out.untyped_storage().data_ptr() not in read:
        run_kernels_into(new_results(x, weights.fn, out), x, weights, options)
    else:
        _, collapsed = run_kernels(x, weights, options)
        out.copy_(collapsed)


def write_with_reference(out: Tensor, x: Tensor, weights: Weights, options: Options) -> None:
    (collapsed,) = naive.pre(x, weights, options)
    out.copy_(collapsed)


head_op = define_pre_op("hc_head")
head_into_op = Op(
    "hc_head_into",
    kernels=write_with_kernels,
    reference=write_with_reference,
    fake=lambda out, x, weights, options: None,
    mutates=["out"],
    logged_as="hc_head",
    eager=True,
)
