"""Measure one contender on one case of the chunked op. Its results are checked against fp64 before it is timed."""

import torch
from torch import Tensor

from kda.contenders import delta_op
from kda.exact import exact_scan
from kda.op_rows import timed_forward_and_training
from kda.workloads import Inputs
from report import GRADIENT_BOUND, OUTPUT_BOUND, Row, checked_error

from .workloads import FAMILY, Case, chunk_inputs


def first_group(x: Tensor, case: Case) -> Tensor:
    """The last sequence's first key head, or that head's value heads: [T, heads, ...]."""
    return x[-1, :, : x.shape[2] // case.key_heads]


def expected_results(case: Case, inputs: Inputs, do: Tensor) -> tuple[Tensor, ...]:
    """`first_group` of the output and of the gradients."""
    leaves = [first_group(x.detach(), case).double().requires_grad_() for x in inputs.values()]
    heads = range(case.value_heads // case.key_heads)
    o = torch.stack([exact_scan(*(x[:, h % x.shape[1]] for x in leaves), normalize=False)[0] for h in heads], 1)
    return o.detach(), *torch.autograd.grad(o, leaves, first_group(do, case).double())


def chunk_row(name: str, case: Case) -> Row:
    inputs, owner = chunk_inputs(case), name.removesuffix("'s Comba")
    if name != owner:
        inputs["p"] = inputs["k"].clone()
    op, do = delta_op(owner, "chunk", FAMILY if name == owner else "comba"), inputs["v"].roll(1, 3)
    leaves = [x.requires_grad_() for x in inputs.values()]

    def forward() -> Tensor:
        return op(**inputs)[0]

    found = [
        first_group(x, case).clone() for o in [forward()] for x in (o.detach(), *torch.autograd.grad(o, leaves, do))
    ]
    outputs, *gradients = zip(found, expected_results(case, inputs, do), strict=True)
    row = {"output_error": checked_error(owner, [outputs], OUTPUT_BOUND)}
    row["gradient_error"] = checked_error(owner, gradients, GRADIENT_BOUND)
    return row | timed_forward_and_training(forward, leaves, do)
