"""Measure one contender on one case of the ops. Each result is checked against fp64 before it is timed."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from package import ROOT
from report import GRADIENT_BOUND, OUTPUT_BOUND, Row, checked_error
from timing import Call, before_profiling, kernel_times, peak_memory, replay_time, wall_time

from .contenders import Contender, delta_op
from .exact import exact_scan
from .workloads import CHUNK_CASES, HEAD_SIZE, Case, Inputs, delta_inputs, leaf_names


def last_head(x: Tensor, case: Case) -> Tensor:
    """The last head of the last sequence, [T, ...], whether x is batched or flat."""
    return x.reshape(case.batch * sum(case.lengths), case.heads, -1)[-case.lengths[-1] :, -1].squeeze(1)


@cache
def expected_results(case: Case, gates: str) -> tuple[Tensor, ...]:
    """`last_head` of the output, and of the gradients when v, rolled by a channel, is used as the output's."""
    inputs = delta_inputs(case, gates)
    leaves = [last_head(inputs[name], case).double().requires_grad_() for name in leaf_names(inputs)]
    o, _ = exact_scan(*leaves)
    return o.detach(), *torch.autograd.grad(o, leaves, leaves[2].detach().roll(1, 1))


def chunk_row(contender: Contender, case: Case, gates: str) -> Row:
    expected_o, *expected_gradients = expected_results(case, gates)
    inputs = delta_inputs(case, gates)
    leaves, forward, normalised_before = contender.prepare(inputs)
    with torch.no_grad():
        o = forward()
    row = {"output_error": checked_error(contender.name, [(last_head(o, case), expected_o)], OUTPUT_BOUND)}
    do = inputs["v"].roll(1, 3).view_as(o)
    del o
    if contender.has_backward:
        leaves = [x.requires_grad_() for x in leaves]
        gradients = [last_head(dx, case).clone() for dx in torch.autograd.grad(forward(), leaves, do)]
        pairs = list(zip(gradients, expected_gradients, strict=True))
        row["gradient_error"] = checked_error(contender.name, pairs[2 * normalised_before :], GRADIENT_BOUND)
    return row | timed_forward_and_training(forward, leaves if contender.has_backward else [], do)


def timed_forward_and_training(forward: Callable[[], Tensor], leaves: list[Tensor], do: Tensor) -> Row:
    """With no leaves, only the forward."""

    def times(part: str, call: Call) -> Row:
        kernels = kernel_times(call)
        return {f"{part}_kernels": kernels, f"{part}_ms": sum(kernels.values())}

    def train() -> tuple[Tensor, ...]:
        return torch.autograd.grad(forward(), leaves, do)

    with torch.no_grad():
        row = times("forward", forward)
    return row | times("training", train) | {"training_mib": peak_memory(train)[1]} if leaves else row


@before_profiling
def eager_row(contender: Contender, case: Case) -> Row:
    """`chunk_row` checks the same calls."""
    leaves, forward, _ = contender.prepare(delta_inputs(case))
    with torch.no_grad():
        row, do = {"forward_eager_ms": wall_time(forward, repeats=30)}, torch.ones_like(forward())
    if contender.has_backward:
        leaves = [x.requires_grad_() for x in leaves]
        row["training_eager_ms"] = wall_time(lambda: torch.autograd.grad(forward(), leaves, do), repeats=30)
    return row


@before_profiling
@torch.no_grad()
def decode_row(name: str, case: Case) -> Row:
    inputs: Inputs = delta_inputs(case)
    state = torch.randn(case.batch, case.heads, HEAD_SIZE, HEAD_SIZE, device="cuda")
    decode = delta_op(name, "fused_recurrent", case.family)

    def call() -> Tensor:
        return decode(**inputs, initial_state=state, output_final_state=True, use_qk_l2norm_in_kernel=True)[0]

    expected, _ = exact_scan(*(inputs[leaf][-1, :, -1] for leaf in leaf_names(inputs)), state=state[-1, -1])
    error = checked_error(name, [(call()[-1, :, -1], expected)], OUTPUT_BOUND)
    return {"output_error": error, "replay_ms": replay_time(call), "eager_ms": wall_time(call)}


def first_call_row() -> Row:
    """gattn's first forward and backward, in a new process with an empty compile cache."""
    with tempfile.TemporaryDirectory() as cache_folder:
        environment = os.environ | {"TRITON_CACHE_DIR": cache_folder}
        printed = subprocess.check_output([sys.executable, "-m", __name__], cwd=ROOT / "benchmarks", env=environment)
    return {"seconds": float(printed)}


if __name__ == "__main__":
    arguments = {name: x.requires_grad_() for name, x in delta_inputs(CHUNK_CASES[0]).items()}
    chunk_kda = delta_op("gattn", "chunk", "kda")
    start = time.perf_counter()
    chunk_kda(**arguments, use_qk_l2norm_in_kernel=True)[0].sum().backward()
    torch.cuda.synchronize()
    print(time.perf_counter() - start)
