"""Measure one contender on one case of the ops. Each result is checked against fp64 before it is timed."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import cache, partial

import torch
from torch import Tensor

from package import ROOT
from report import GRADIENT_BOUND, OUTPUT_BOUND, Row, checked_error
from timing import Call, before_profiling, kept_memory, kernel_times, peak_memory, replay_time, wall_time

from .contenders import Contender, Prepared, delta_op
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
    with torch.set_grad_enabled(not case.forward_only):
        o, _ = exact_scan(*leaves, normalize=case.normalize)
    return (o,) if case.forward_only else (o.detach(), *torch.autograd.grad(o, leaves, leaves[2].detach().roll(1, 1)))


def chunk_row(contender: Contender, case: Case, gates: str, compile_only: bool = False) -> Row:
    inputs = delta_inputs(case, gates)
    prepared = contender.prepare(inputs)
    do = inputs["v"].roll(1, 3) if contender.has_backward and not case.forward_only else None
    found = found_results(prepared, do, partial(last_head, case=case))
    if compile_only:
        return {}
    return errors(contender.name, prepared, found, expected_results(case, gates)) | times_and_peaks(prepared, do)


def gradients(prepared: Prepared, do: Tensor) -> tuple[Tensor, ...]:
    o = prepared.call()
    return torch.autograd.grad(o, prepared.leaves, do.view_as(o))


def found_results(prepared: Prepared, do: Tensor | None, part: Callable[[Tensor], Tensor]) -> list[Tensor]:
    """`part` of the output without gradients, which may take other kernels than training. Given do, of those too."""
    with torch.no_grad():
        found = [part(prepared.call()).clone()]
    if do is None:
        return found
    for leaf in prepared.leaves:
        leaf.requires_grad_()
    return found + [part(dx).clone() for dx in gradients(prepared, do)]


def errors(name: str, prepared: Prepared, found: Sequence[Tensor], expected: Sequence[Tensor]) -> Row:
    row = {"output_error": checked_error(name, [(found[0], expected[0])], OUTPUT_BOUND)}
    if len(found) > 1:
        pairs = list(zip(found[1:], expected[1:], strict=True))
        row["gradient_error"] = checked_error(name, pairs[2 * prepared.normalised_before :], GRADIENT_BOUND)
    return row


def times_and_peaks(prepared: Prepared, do: Tensor | None) -> Row:
    """Of the forward without gradients and, given do, of training."""

    def measures(part: str, call: Call) -> Row:
        kernels = kernel_times(call)
        mib = peak_memory(call)[1] + prepared.kept_bytes() / 2**20
        return {f"{part}_kernels": kernels, f"{part}_ms": sum(kernels.values()), f"{part}_mib": mib}

    with torch.no_grad():
        row = measures("forward", prepared.call)
    if do is None:
        return row
    row |= measures("training", partial(gradients, prepared, do))
    return row | {"kept_mib": kept_memory(prepared.call, prepared.leaves)}


@before_profiling
def eager_row(contender: Contender, case: Case, compile_only: bool = False) -> Row:
    """`chunk_row` checks and compiles the same calls."""
    if compile_only:
        return {}
    leaves, forward, *_ = contender.prepare(delta_inputs(case))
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


def first_call_row(compile_only: bool = False) -> Row:
    """gattn's first forward and backward, in a new process with an empty compile cache."""
    if compile_only:
        return {}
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
