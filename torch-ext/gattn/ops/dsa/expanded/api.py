"""The op, its reference and its autograd. Only the layers call it, so it checks nothing.

Its results are out [B, S, H, V] and the log-sum-exp of the keys' logits, without the sink: fp32 [B, H, S or more].
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...utils.autograd import Leaves, as_allocated, by_name, given, new_gradients, reference_gradients, save, saved
from ...utils.op import BackwardOp, Gradients, Op
from .. import naive
from ..common.arguments import Expanded
from ..common.slabs import even_slabs
from .blocks import sizes_of
from .bwd import attend_backward
from .fwd import attend
from .visible import padded

MAX_WIDTH = 256  # of a key, and of a value
REFERENCE_SLAB_BYTES = 2**28


def new_results(x: Expanded) -> tuple[Tensor, Tensor]:
    rows, length, heads, _ = x.q.shape
    lse = x.q.new_zeros(rows, heads, padded(length), dtype=torch.float32)
    return x.q.new_empty(rows, length, heads, sizes_of(x.q, x.kv, x.k_rope).V), lse


def run_kernels(x: Expanded) -> tuple[Tensor, Tensor]:
    out, lse = new_results(x)
    attend(x, out, lse)
    return out, lse


def run_reference(x: Expanded) -> Any:
    rows, length, heads, _ = x.q.shape
    results = []
    for slab in even_slabs(length, 4 * rows * heads * x.kv.shape[1], REFERENCE_SLAB_BYTES):
        indices, starts, ends = (None if each is None else each[:, slab] for each in (x.indices, x.starts, x.ends))
        results.append(naive.expanded_attention(x.q[:, slab], x.kv, x.k_rope, x.sink, indices, starts, ends, x.scale))
    outs, lses = zip(*results, strict=True)
    return torch.cat(outs, 1).contiguous(), pad(torch.cat(lses, 2), (0, padded(length) - length))


def with_sink(lse: Tensor, sink: Tensor | None) -> Tensor:
    return lse if sink is None else lse.logaddexp(sink.float()[:, None])


def leaves_of(x: Expanded) -> Leaves:
    return given(q=x.q, kv=x.kv, k_rope=x.k_rope, sink=x.sink)


def run_backward_kernels(d_out: Tensor, out: Tensor, lse: Tensor, x: Expanded) -> list[Tensor]:
    lse, length = with_sink(as_allocated(lse), x.sink), x.q.shape[1]
    gradients, delta = attend_backward(x, as_allocated(out), lse, d_out)
    if x.sink is not None:
        # The sink has no value, so its dS is −P · delta. If the lse is infinite, so is the sink, and that is zero.
        probability = (x.sink[:, None] - lse).exp().masked_fill(lse.isinf(), 0)
        gradients.append(-(probability * delta)[..., :length].sum((0, 2)).to(x.sink.dtype))
    return gradients


def run_backward_reference(d_out: Tensor, out: Tensor, lse: Tensor, x: Expanded) -> list[Tensor]:
    return reference_gradients(lambda **leaves: run_reference(x._replace(**leaves)), leaves_of(x), [d_out, None])


def prepare_backward(ctx: Any, results: tuple[Tensor, Tensor], x: Expanded) -> None:
    save(ctx, *results, x)
    ctx.mark_non_differentiable(results[1])
    ctx.set_materialize_grads(False)


def backward(ctx: Any, d_out: Tensor | None, d_lse: None) -> Gradients:
    out, lse, x = saved(ctx)
    return {} if d_out is None else by_name(leaves_of(x), expanded_backward_op(d_out, out, lse, x))


expanded_op = Op("expanded_attention", kernels=run_kernels, reference=run_reference, fake=new_results, eager=True)
expanded_backward_op = BackwardOp(
    "expanded_attention_backward",
    kernels=run_backward_kernels,
    reference=run_backward_reference,
    fake=lambda d_out, out, lse, x: new_gradients(leaves_of(x)),
    eager=True,
)
expanded_op.define_backward(prepare_backward, backward)
