"""Measure one contender on one case of the chunked op. Its results are checked against fp64 before it is timed."""

from functools import cache, partial

import torch
from torch import Tensor

from kda.contenders import Contender
from kda.exact import exact_scan
from kda.op_rows import errors, found_results, times_and_peaks
from kda.workloads import Inputs, leaf_names
from report import Row

from .workloads import COMBA, Case, chunk_inputs


def first_group(x: Tensor, case: Case) -> Tensor:
    """The last sequence's first key head, or that head's value heads: [T, heads, ...]."""
    return x[-1, :, : x.shape[2] // case.key_heads]


def expected_results(case: Case, inputs: Inputs, do: Tensor) -> tuple[Tensor, ...]:
    """`first_group` of the output and of the gradients."""
    leaves = [
        first_group(inputs[name], case).double().requires_grad_(not case.forward_only) for name in leaf_names(inputs)
    ]
    heads = [[x[:, h % x.shape[1]] for x in leaves] for h in range(case.value_heads // case.key_heads)]
    o = torch.stack([exact_scan(*head, normalize=case.normalize)[0] for head in heads], 1)
    return (o,) if case.forward_only else (o.detach(), *torch.autograd.grad(o, leaves, first_group(do, case).double()))


def inputs_and_do(case: Case, comba: bool) -> tuple[Inputs, Tensor]:
    inputs = chunk_inputs(case)
    return inputs | ({"p": inputs["k"].clone()} if comba else {}), inputs["v"].roll(1, 3)


@cache
def expected_of_case(case: Case, comba: bool) -> tuple[Tensor, ...]:
    return expected_results(case, *inputs_and_do(case, comba))


def chunk_row(contender: Contender, case: Case, compile_only: bool = False) -> Row:
    comba = contender.name == COMBA
    inputs, upstream = inputs_and_do(case, comba)
    prepared = contender.prepare(inputs)
    do = upstream if contender.has_backward and not case.forward_only else None
    found = found_results(prepared, do, partial(first_group, case=case))
    if compile_only:
        return {}
    row = errors("gattn" if comba else contender.name, prepared, found, expected_of_case(case, comba))
    return row | times_and_peaks(prepared, do)
