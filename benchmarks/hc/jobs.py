"""Every measurement of the hyper-connections. Each result is checked against fp64 before it is timed."""

from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from report import GRADIENT_BOUND, OUTPUT_BOUND, Jobs, Row, checked_error
from timing import kernel_times, peak_memory, replay_time

from . import plain
from .contenders import CONTENDERS, installed, same_interface
from .workloads import CASES, WITH_GRADIENTS, Case, Inputs, hc_inputs

GATE_BOUND, FP32_BOUND = 1e-3, 2e-3


def all_jobs() -> Jobs:
    return {
        (f"{case.name}, {op}", name): partial(op_row, name, case, op)
        for case in CASES
        for op in case.ops
        for name in installed()
    }


def as_tuple(results: Any) -> tuple[Tensor, ...]:
    return (results,) if isinstance(results, Tensor) else tuple(results)


@lru_cache(maxsize=1)
def expected_results(case: Case, op: str) -> tuple[Tensor, ...]:
    exact = Inputs(*(x.double() for x in hc_inputs(case)))
    if op != "post_pre":
        return tuple(x.float() for x in as_tuple(same_interface(plain, exact)[op]()))
    mixed = plain.hc_post(*exact[:4])
    return tuple(x.float() for x in (mixed, *plain.hc_pre(mixed.to(case.dtype).double(), *exact[4:])))


def op_row(name: str, case: Case, op: str) -> Row:
    call = CONTENDERS[name][1](hc_inputs(case)).get(op)
    if call is None:
        return {}
    pairs = list(zip(as_tuple(call()), expected_results(case, op), strict=True))
    bound = GRADIENT_BOUND if op in WITH_GRADIENTS else OUTPUT_BOUND
    row: Row = {"error": checked_error(name, pairs, FP32_BOUND if case.dtype == torch.float32 else bound)}
    if "pre" in op:
        row["gate_error"] = checked_error(name, pairs[-3:-1], GATE_BOUND)
    del pairs
    if case.decodes:
        return row | {"ms": replay_time(call)}
    row["kernels"] = kernel_times(call)
    return row | {"ms": sum(row["kernels"].values()), "mib": peak_memory(call)[1]}
