"""`self_check`: run the cases in parallel, and print what each gave."""

import os
import platform
import textwrap
from collections.abc import Iterable
from contextvars import Context
from dataclasses import dataclass

import torch
import triton

from .._ops import add_op_namespace_prefix
from ..ops.utils import releases
from ..ops.utils.card import INTERPRETED, card_of
from ..ops.utils.launch import interpreter_is_patched
from ..ops.utils.threads import NewThreads
from .cases import FAMILIES, Case, Inputs
from .compare import Outcome, check_case


class NothingToCheck(RuntimeError):
    """No kernel can run here."""


@dataclass(repr=False)
class Report:
    outcomes: list[Outcome]

    @property
    def ok(self) -> bool:
        return all(outcome.ok for outcome in self.outcomes)

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        if failed := [outcome.name for outcome in self.outcomes if not outcome.ok]:
            return f"{len(failed)} of {len(self.outcomes)} checks FAILED: {'; '.join(failed)}"
        return f"All {len(self.outcomes)} checks passed"


def self_check(families: Iterable[str] | None = None) -> Report:
    """Run each op on the current GPU, forward and backward, against its PyTorch reference, and print the errors.

    From an empty compile cache it takes about a minute. It changes no setting and no random seed.

    Args:
        families: any of "kda", "gdn", "comba", "cp", "dsa" and "hc". By default, all.

    Returns:
        A report whose `ok` says whether every error was within the ops' promised bounds.

    Raises:
        RuntimeError: if there is no GPU, and TRITON_INTERPRET is not set.
    """
    chosen = checked_families(families)
    if not INTERPRETED and not torch.cuda.is_available():
        raise NothingToCheck("torch sees no CUDA GPU, so there is no kernel to check: CPU tensors run the reference")
    device = torch.device("cpu") if INTERPRETED else torch.device("cuda", torch.cuda.current_device())
    card_of(device.index)  # it refuses another maker's GPU
    print(describe_platform(device), flush=True)

    outcomes = []
    # Most of the time goes to the compiler, which runs in parallel. New threads also start with none of the caller's
    # modes, such as autocast or no_grad. The interpreter's state is global.
    with NewThreads(1 if INTERPRETED else min(len(os.sched_getaffinity(0)), 16)) as threads:
        cases = threads.submit(cases_for, chosen, device).result()
        for outcome in threads.map(lambda case: Context().run(check_case, case, device), cases):
            print(describe_outcome(outcome), flush=True)
            outcomes.append(outcome)
    print(report := Report(outcomes))
    return report


def checked_families(families: Iterable[str] | None) -> list[str]:
    if isinstance(families, str):
        raise TypeError(f"families is the string {families!r}, expected a list such as [{families!r}]")
    chosen = list(FAMILIES if families is None else dict.fromkeys(families))
    if not chosen or any(family not in FAMILIES for family in chosen):
        raise ValueError(f"families is {chosen}, expected one or more of {list(FAMILIES)}")
    return chosen


def cases_for(families: list[str], device: torch.device) -> list[Case]:
    if INTERPRETED:
        has_bf16 = has_fp8 = interpreter_is_patched()
    else:
        has_bf16, has_fp8 = True, card_of(device.index).capability >= 89
    dtype = torch.bfloat16 if has_bf16 else torch.float16
    return [case for family in families for case in FAMILIES[family](Inputs(dtype, has_fp8, INTERPRETED))]


def describe_platform(device: torch.device) -> str:
    card = "Triton's interpreter, on the CPU"
    if not INTERPRETED:
        major, minor = torch.cuda.get_device_capability(device)
        card = f"{torch.cuda.get_device_name(device)} (compute capability {major}.{minor}, CUDA {torch.version.cuda})"
    standing = "" if releases.release() in releases.TESTED_RELEASES else " (untested)"
    if standing and releases.is_trusted():
        standing = f" (untested, allowed by {releases.OPT_IN})"
    return (
        f"Build {add_op_namespace_prefix('').strip('_:')}, Python {platform.python_version()}, "
        f"torch {torch.__version__}, Triton {triton.__version__}{standing}\n"
        f"Relative errors against the PyTorch reference, on {card}:"
    )


def describe_outcome(outcome: Outcome) -> str:
    errors = {"outputs": outcome.output_error, "gradients": outcome.gradient_error}
    figures = "  ".join(f"{name} {error:.1e}" for name, error in errors.items() if error is not None)
    lines = [f"{'ok' if outcome.ok else 'FAILED':7}{outcome.name:50}{figures}".rstrip()]
    details = dict.fromkeys(outcome.paths or ["it runs the Triton kernels"] * outcome.ok)  # a cached plan logs none
    return "\n".join(lines + [textwrap.indent(text, " " * 9) for text in (*details, outcome.failure) if text])
