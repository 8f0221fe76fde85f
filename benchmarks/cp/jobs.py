"""Every measurement of long contexts. Outputs are checked against fp64 before they are timed."""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor

from kda.contenders import delta_op
from kda.exact import exact_scan
from kda.op_rows import last_head
from kda.workloads import Case, Inputs, delta_inputs, leaf_names
from package import load_gattn
from report import OUTPUT_BOUND, Jobs, Row, checked_error
from timing import Call, kernel_times, peak_memory

from .workloads import FAMILIES, LENGTHS, RANKS, long_case, pretended_rank, slice_case


def gpu_time(call: Call) -> float:
    return sum(kernel_times(call, repeats=5).values())


def forward(case: Case, inputs: Inputs, **options: Any) -> Tensor:
    return delta_op("gattn", "chunk", case.family)(**inputs, use_qk_l2norm_in_kernel=True, **options)[0]


def output_error(case: Case, inputs: Inputs, o: Tensor, passes: int) -> float:
    """Against the last of several passes over the tokens."""
    tokens, state = [last_head(inputs[name], case) for name in leaf_names(inputs)], None
    for _ in range(passes):
        expected, state = exact_scan(*tokens, state=state)
    return checked_error("gattn", [(last_head(o, case), expected)], OUTPUT_BOUND)


def alone_row(case: Case, inputs: Inputs) -> Row:
    leaves = [x.requires_grad_() for x in inputs.values()]

    def train() -> object:
        return torch.autograd.grad(forward(case, inputs), leaves, inputs["v"].detach())

    with torch.no_grad():
        row = {"forward_ms": gpu_time(lambda: forward(case, inputs))}
        row["forward_mib"] = peak_memory(lambda: forward(case, inputs))[1]
    return row | {"training_ms": gpu_time(train), "training_mib": peak_memory(train)[1]}


def long_row(case: Case) -> Row:
    inputs = delta_inputs(case)
    return {"output_error": output_error(case, inputs, forward(case, inputs), passes=1)} | alone_row(case, inputs)


@contextlib.contextmanager
def as_rank(rank: int, ranks: int, case: Case) -> Iterator[Any]:
    """The context of a rank whose all-gather only copies its own summary to every place."""
    with pretended_rank(rank, ranks):
        yield load_gattn().build_cp_context(torch.tensor([0, ranks * case.lengths[0]], device="cuda"), None)


def rank_row(case: Case, ranks: int) -> Row:
    """Ranks wait for each other, so each direction is timed on its slowest: the one with the most to merge."""
    inputs = delta_inputs(case)
    with as_rank(ranks - 2, ranks, case) as context:
        call = partial(forward, case, inputs, cp_context=context)
        # Every earlier rank holds the same tokens. All but the nearest are forgotten, or this fails.
        row = {"output_error": output_error(case, inputs, call(), passes=2), "rank_forward_ms": gpu_time(call)}
        leaves = [x.requires_grad_() for x in inputs.values()]
        row["rank_training_ms"] = gpu_time(call)
    with as_rank(1, ranks, case) as context:
        with mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as gathers:
            o = forward(case, inputs, cp_context=context)
            backward = partial(torch.autograd.grad, o, leaves, inputs["v"].detach(), retain_graph=True)
            backward()
        row["forward_bytes"], row["backward_bytes"] = (each.args[1].nbytes for each in gathers.call_args_list)
        row["rank_training_ms"] += gpu_time(backward)
    del o, backward, gathers
    return row | alone_row(case, inputs)


def all_jobs() -> Jobs:
    long = [long_case(family, length) for family in FAMILIES for length in LENGTHS]
    shared = [(slice_case(family, ranks), ranks) for family in FAMILIES for ranks in RANKS]
    jobs: Jobs = {(case.name, "gattn"): partial(long_row, case) for case in long}
    return jobs | {(case.name, "gattn"): partial(rank_row, case, ranks) for case, ranks in shared}
