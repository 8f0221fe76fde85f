"""Every measurement of DSA. Each result is checked against fp64 before it is timed."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache, partial

import torch
from torch import Tensor

from report import Jobs, Row
from timing import Call, kernel_times, peak_memory, replay_time

from .checks import gradient_error, leaf_names, output_error
from .contenders import CONTENDERS, installed
from .workloads import CASES, INDEXER_TOPK, Case, Inputs, dsa_inputs

shared_inputs = lru_cache(maxsize=1)(dsa_inputs)


def all_jobs() -> Jobs:
    names = installed()
    return {(c.name, name): partial(op_row, name, c) for c in CASES for name in ("gattn", c.peer) if name in names}


@contextmanager
def deterministic_algorithms(enabled: bool) -> Iterator[None]:
    torch.use_deterministic_algorithms(enabled)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def checked_forward(name: str, case: Case, inputs: Inputs) -> tuple[Call, float]:
    forward = CONTENDERS[name][1](case, inputs)
    return forward, output_error(name, case, inputs, forward())


def checked_gradients(name: str, case: Case, inputs: Inputs) -> tuple[Call, float]:
    leaves = {leaf: inputs[leaf].detach().requires_grad_() for leaf in leaf_names(case, inputs)}
    forward, backward_alone = CONTENDERS[name][1](case, inputs | leaves), case.timed == "backward"
    with deterministic_algorithms(case.deterministic):
        output = forward()

    def gradients(d_out: Tensor) -> tuple[Tensor, ...]:
        with deterministic_algorithms(case.deterministic):
            result = output if backward_alone else forward()
            return torch.autograd.grad(result, list(leaves.values()), d_out, retain_graph=backward_alone)

    torch.manual_seed(1)
    d_out = torch.randn_like(output)
    return partial(gradients, d_out), gradient_error(name, case, inputs, gradients, d_out)


def op_row(name: str, case: Case) -> Row:
    call, error = (checked_gradients if case.has_gradients else checked_forward)(name, case, shared_inputs(case))
    if case.timed == "decode":
        takes_milliseconds = case.op == INDEXER_TOPK and case.queries > 1
        return {"error": error, "ms": replay_time(call, repeats=2 if takes_milliseconds else 20)}
    kernels = kernel_times(call)
    return {"error": error, "kernels": kernels, "ms": sum(kernels.values()), "mib": peak_memory(call)[1]}
