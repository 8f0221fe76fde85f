"""The convolution over whole sequences: the interface and autograd."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..cp.context import CPContext, Run
from ..cp.exchange import pass_window
from ..cp.shard import Shard, pad_rows
from ..utils.autograd import Leaves, by_name, given, new_gradients, reference_gradients, save, saved
from ..utils.checks import check_packing, check_rank, check_shape, check_tensor
from ..utils.op import BackwardOp, Gradients, Op
from ..utils.sequences import Sequences
from . import naive
from .arguments import check_filter
from .kernels import convolve, convolve_backward


class ConvInputs(NamedTuple):
    x: Tensor  # [B, T, D]
    weight: Tensor
    bias: Tensor | None
    residual: Tensor | None
    initial_state: Tensor | None
    cu_seqlens: Tensor | None
    silu: bool

    @property
    def leaves(self) -> Leaves:
        return given(
            x=self.x, weight=self.weight, bias=self.bias, residual=self.residual, initial_state=self.initial_state
        )

    @property
    def operands(self) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None, Tensor | None, bool]:
        """What the launchers and the reference take before the sequences."""
        return self.x, self.weight, self.bias, self.residual, self.initial_state, self.silu

    @property
    def sequences(self) -> Sequences:
        return Sequences.of(self.x, self.cu_seqlens)


def causal_conv1d(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool | None = False,
    activation: str | None = None,
    backend: str | None = "triton",
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    cp_context: CPContext | None = None,
) -> tuple[Tensor, Tensor | None]:
    """y[t] = activation(bias + Σ_w weight[:, w] x[t − (W − 1) + w]) + residual[t], inside each sequence.

    Args:
        x: [B, T, D]. D may be grouped into heads, as [B, T, H, D / H].
        weight: [D, W], with W from 1 to 16. Required.
        bias: [D].
        residual: of x's shape.
        initial_state: [N, D, W], the W tokens before each sequence, oldest first. Zero by default.
        output_final_state: whether to return each sequence's last W tokens, in that form and x's type.
        activation: None, or "silu" ("swish" is the same).
        cu_seqlens: [N + 1] boundaries of the sequences packed into one row. Tokens outside them give zeros.
        cp_context: from `build_cp_context`, as for `chunk_kda`.
        backend, cu_seqlens_cpu, chunk_indices: fla's tuning hints, ignored.

    Returns:
        y in x's shape and type, and the final states or None.
    """
    check_tensor("x", x, None)
    check_rank("x", x, "[B, T, D] or [B, T, H, D / H]", 3, 4)
    check_filter(x, weight, bias, residual, activation)
    assert weight is not None
    shape, x, residual = x.shape, x.flatten(2), None if residual is None else residual.flatten(2)
    channels, width = x.shape[2], weight.shape[1]
    check_shape("weight", weight, "[D, W]", (channels, width))
    shard = None if cp_context is None else Shard(cp_context, "x", x, cu_seqlens)
    count = check_packing(cu_seqlens, "x", x) if shard is None else shard.documents
    if initial_state is not None:
        check_tensor("initial_state", initial_state, x.device)
        check_shape("initial_state", initial_state, "[N, D, W]", (count, channels, width))
    if backend not in (None, "triton", "cuda", "mix"):
        raise ValueError(f"backend must be None, 'triton', 'cuda' or 'mix', got {backend!r}")

    inputs = ConvInputs(x, weight, bias, residual, initial_state, cu_seqlens, silu=activation is not None)
    if shard is None:
        y, final_state = convolve_sequences(inputs, bool(output_final_state))
    else:
        tokens = {"x": x, "residual": residual}
        y, final_state = shard.scan(partial(convolve_run, inputs), tokens, initial_state, bool(output_final_state))
    return y if len(shape) == 3 else y.view(shape), final_state


def convolve_sequences(inputs: ConvInputs, output_final_state: bool) -> tuple[Tensor, Tensor | None]:
    x, before, y = inputs.x, inputs.initial_state, conv_op(inputs)
    if not output_final_state:
        return y, None
    before = x.new_zeros(inputs.sequences.total, *inputs.weight.shape) if before is None else before.to(x.dtype)
    return y, last_tokens(x, before, inputs.cu_seqlens)


def convolve_run(
    inputs: ConvInputs, run: Run, tokens: dict[str, Any], initial_state: Tensor | None, output_final_state: bool
) -> tuple[Tensor, Tensor | None]:
    """The W tokens before the run's first document may lie on earlier ranks. They are passed in fp32."""
    x = tokens["x"]
    before = (x.new_zeros(run.documents, *inputs.weight.shape) if initial_state is None else initial_state).float()
    if x.shape[1] > 0:  # or else no rank has tokens
        window = last_tokens(x, before[-1:], run.cu_seqlens[-2:])
        before = before + pad_rows(pass_window(window, x.shape[1], False, run.link), 0, run.documents - 1)
    inputs = inputs._replace(**tokens, initial_state=before, cu_seqlens=run.cu_seqlens)
    return convolve_sequences(inputs, output_final_state)


def last_tokens(x: Tensor, before: Tensor, cu_seqlens: Tensor | None) -> Tensor:
    """The last W tokens of each sequence, [N, D, W], reaching back into `before` for a short one."""
    length, width = x.shape[1], before.shape[2]
    if cu_seqlens is None or length == 0:
        new = min(length, width)
        state = before.new_empty(before.shape)
        state[:, :, : width - new] = before[:, :, new:]
        state[:, :, width - new :] = x[:, length - new :].mT
        return state
    bounds = cu_seqlens.long().clamp(0, length)
    tokens = bounds[1:, None] - torch.arange(width, 0, -1, device=x.device)  # [N, W]
    inside = (tokens - bounds[:-1, None])[:, None]  # each token's number in its sequence
    earlier = before.gather(2, (inside + width).clamp(0, width - 1).expand(before.shape))
    return torch.where(inside >= 0, x[0, tokens.clamp(min=0)].mT, earlier).contiguous()


def run_kernels(inputs: ConvInputs) -> Tensor:
    return convolve(*inputs.operands, inputs.sequences)


def run_reference(inputs: ConvInputs) -> Tensor:
    y = naive.causal_conv1d(*inputs.operands, inputs.sequences.ranges())
    return y if inputs.sequences.is_in_order() else y * torch.nan


def new_output(inputs: ConvInputs) -> Tensor:
    return inputs.x.new_empty(inputs.x.shape)


def run_backward_kernels(dy: Tensor, inputs: ConvInputs) -> list[Tensor]:
    return [dx for dx in convolve_backward(dy, *inputs.operands, inputs.sequences) if dx is not None]


def run_backward_reference(dy: Tensor, inputs: ConvInputs) -> list[Tensor]:
    return reference_gradients(lambda **leaves: [run_reference(inputs._replace(**leaves))], inputs.leaves, [dy])


def backward(ctx: Any, dy: Tensor) -> Gradients:
    (inputs,) = saved(ctx)
    return by_name(inputs.leaves, conv_backward_op(dy, inputs))


conv_op = Op("causal_conv1d", kernels=run_kernels, reference=run_reference, fake=new_output, eager=True)
conv_backward_op = BackwardOp(
    "causal_conv1d_backward",
    kernels=run_backward_kernels,
    reference=run_backward_reference,
    fake=lambda dy, inputs: new_gradients(inputs.leaves),
    eager=True,
)
conv_op.define_backward(lambda ctx, y, inputs: save(ctx, inputs), backward)
