"""`hc_post`: the interface and autograd."""

from torch import Tensor

from ..utils.autograd import Leaves, by_name, given, new_gradients, reference_gradients, save, saved
from ..utils.op import BackwardOp, Op
from ..utils.replay import replayed_tensor
from . import naive
from .arguments import Mix, check_mix
from .mix import computed_gradients, mix, mix_backward


def hc_post(y: Tensor, x: Tensor, post: Tensor, comb: Tensor | None) -> Tensor:
    """Mix the residual streams and add a block's output to them: out[i] = post[i] y + Σ_j comb[j, i] x[j].

    Args:
        y: [..., D], the block's output.
        x: [..., n, D], the streams that `hc_pre` got.
        post: [..., n].
        comb: [..., n, n], or None for the identity.

    Returns:
        The next streams, in x's shape and type.
    """
    check_mix(y, x, post, comb)
    return post_op(Mix(y, x, post, comb))


def run_kernel(inputs: Mix) -> Tensor:
    return mix(*inputs)


def run_backward_kernel(d_out: Tensor, inputs: Mix) -> list[Tensor]:
    return [dx for dx in mix_backward(d_out, *inputs) if dx is not None]


def run_backward_reference(d_out: Tensor, inputs: Mix) -> list[Tensor]:
    return reference_gradients(lambda **leaves: [naive.post(*inputs._replace(**leaves))], leaves_of(inputs), [d_out])


def leaves_of(inputs: Mix) -> Leaves:
    return given(**dict(zip(Mix._fields, computed_gradients(*inputs), strict=True)))


def post_gradients(d_out: Tensor, inputs: Mix) -> dict[str, Tensor]:
    """Without a comb, x's gradient is `d_out` itself."""
    return {"x": d_out} | by_name(leaves_of(inputs), post_backward_op(d_out, inputs))


post_op = Op(
    "hc_post",
    kernels=replayed_tensor(run_kernel),
    reference=lambda inputs: naive.post(*inputs),
    fake=lambda inputs: inputs.x.new_empty(inputs.x.shape),
    eager=True,
)
post_backward_op = BackwardOp(
    "hc_post_backward",
    kernels=run_backward_kernel,
    reference=run_backward_reference,
    fake=lambda d_out, inputs: new_gradients(leaves_of(inputs)),
    eager=True,
)
post_op.define_backward(
    lambda ctx, out, inputs: save(ctx, inputs), lambda ctx, d_out: post_gradients(d_out, *saved(ctx))
)
