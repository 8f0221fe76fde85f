"""gattn and the installed peers, each behind one interface.

A contender turns a case's inputs into its own, outside the timed region, and returns its forward call.
"""

import importlib.util
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from package import load_gattn

from . import plain
from .workloads import LEAVES, LOSS, PAGE, Case, Inputs

Forward = Callable[[], Tensor]


def same_interface(ops: Any, case: Case, inputs: Inputs) -> Forward:
    return partial(getattr(ops, case.op), **inputs)


def compiled(case: Case, inputs: Inputs) -> Forward:
    torch.compiler.reset()  # each case gets code for its own shapes
    return partial(torch.compile(getattr(plain, case.op), fullgraph=True, dynamic=False), **inputs)


def deep_gemm(case: Case, inputs: Inputs) -> Forward:
    """Without `clean_logits` it leaves the columns outside a range unwritten."""
    from deep_gemm import fp8_mqa_logits

    q, k, k_scale, *others = (inputs[name] for name in ("q", "k", "k_scale", "weights", "starts", "ends"))
    return partial(fp8_mqa_logits, q, (k, k_scale), *others, clean_logits=True)


def deep_gemm_topk(case: Case, inputs: Inputs) -> Forward:
    logits = deep_gemm(case, inputs)
    return lambda: plain.topk_indices(logits(), case.topk)


def with_window(case: Case, inputs: Inputs) -> Tensor:
    """For a peer that takes a window as more indices. Making those is not charged to it."""
    indices = inputs["indices"]
    if not case.window:
        return indices
    return torch.cat([indices, inputs["starts"][:, None] + torch.arange(case.window).to(indices)], 1)


def flash_mla(case: Case, inputs: Inputs) -> Forward:
    """It takes heads in multiples of 64."""
    from flash_mla import flash_mla_sparse_fwd, flash_mla_with_kvcache, get_mla_metadata

    q, picks = torch.nn.functional.pad(inputs["q"], (0, 0, 0, -case.heads % 64)), with_window(case, inputs)
    if case.fp8:  # its first call makes a schedule, which the timed ones reuse
        cache = inputs["kv"].unflatten(0, (-1, PAGE, 1))
        decode = partial(flash_mla_with_kvcache, q[:, None], cache, None, None, case.value_dim, *get_mla_metadata())
        return lambda: decode(is_fp8_kvcache=True, indices=picks[:, None])[0][:, 0, : case.heads]
    arguments = (q, inputs["kv"][:, None], picks[:, None], case.width**-0.5, case.value_dim, inputs.get("sink"))
    return lambda: flash_mla_sparse_fwd(*arguments)[0][:, : case.heads]


def cudnn_backward(case: Case, inputs: Inputs) -> Forward:
    """Only its backward is timed, so gattn gives it the output, and the lse that it wants: one without the sink."""
    from cudnn import DSA

    indices, sink = with_window(case, inputs), inputs.get("sink")
    logits_of_sink = torch.full((case.heads,), -torch.inf, device=indices.device) if sink is None else sink.detach()
    with torch.no_grad():
        out = load_gattn().sparse_attention(**inputs)
        _, lse = load_gattn().sparse_attention(**inputs | {"sink": None}, return_lse=True)

    class Attention(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *leaves: Tensor | None) -> Tensor:
            return out.clone()

        @staticmethod
        def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
            tensors = inputs["q"].detach(), inputs["kv"].detach(), out, d_out, lse, logits_of_sink, indices
            found = DSA.sparse_attention_backward_wrapper(*tensors, softmax_scale=case.width**-0.5)
            return found["dq"], found["dkv"], None if sink is None else found["d_sink"]

    return partial(Attention.apply, inputs["q"], inputs["kv"], sink)


@torch.compile
def divergence(target: Tensor, predicted: Tensor) -> Tensor:
    return (target.xlogy(target) - target.xlogy(predicted)).sum(2)[0]


def cudnn_loss(case: Case, inputs: Inputs) -> Forward:
    """It takes bf16 weights, and one gradient for the mean loss. So a query's gradient goes into its weights."""
    from cudnn import DSA

    q, kv, lse, indices = (inputs[name][None] for name in ("q", "kv", "lse", "indices"))
    index_q, index_k, weights = (inputs[name].detach()[None] for name in LEAVES[LOSS])
    rounded, one = weights.bfloat16(), weights.new_ones(1)

    class Loss(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *leaves: Tensor) -> Tensor:
            ctx.target = DSA.sparse_attn_score_recompute_wrapper(q, kv, lse, indices, case.width**-0.5)["target"]
            ctx.predicted = DSA.sparse_indexer_score_recompute_wrapper(index_q, index_k, rounded, indices)["predict"]
            return divergence(ctx.target, ctx.predicted)

        @staticmethod
        def backward(ctx: Any, d_loss: Tensor) -> tuple[Tensor, ...]:
            tensors = index_q, (weights * d_loss[:, None]).bfloat16(), index_k, ctx.target, ctx.predicted, indices, one
            found = DSA.indexer_backward_wrapper(*tensors, loss_coeff=float(case.queries))
            return found["d_index_q"][0], found["d_index_k"][0], found["d_weights"][0] * d_loss[:, None]

    return partial(Loss.apply, *(inputs[name] for name in LEAVES[LOSS]))


# Each one's package, and its call.
CONTENDERS: dict[str, tuple[str, Callable[[Case, Inputs], Forward]]] = {
    "gattn": ("kernels", lambda case, inputs: same_interface(load_gattn(), case, inputs)),
    "torch.topk": ("torch", partial(same_interface, plain)),
    "torch.compile": ("torch", compiled),
    "DeepGEMM": ("deep_gemm", deep_gemm),
    "DeepGEMM + torch.topk": ("deep_gemm", deep_gemm_topk),
    "FlashMLA": ("flash_mla", flash_mla),
    "cuDNN": ("cudnn", lambda case, inputs: (cudnn_loss if case.op == LOSS else cudnn_backward)(case, inputs)),
}


def installed() -> list[str]:
    return [name for name, (package, _) in CONTENDERS.items() if importlib.util.find_spec(package)]
