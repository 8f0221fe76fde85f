"""Launching a kernel: whether a call takes the kernels or the reference, and the log of that choice."""

import functools
import logging
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
import triton
import triton.language as tl

from .card import INTERPRETED, card_holding
from .releases import LAUNCH_OPTIONS

logger = logging.getLogger("gattn")

PRECOMPILING = ContextVar("precompiling", default=False)  # see precompile.py
# See replay.py. It gets a launch's compiled kernel, bound to its grid, and all the kernel's arguments in order.
LAUNCH_OBSERVER: ContextVar[Callable[..., None] | None] = ContextVar("launch_observer", default=None)
# For `self_check`: whether CPU tensors run the reference under the interpreter too, and where to list the paths taken.
FORCES_REFERENCE = ContextVar("forces_reference", default=False)
PATHS_TAKEN: ContextVar[list[str] | None] = ContextVar("paths_taken", default=None)


def launch(kernel: Any, *grid: int) -> Callable[..., Any]:
    """`kernel[grid]` with gattn's compiler options, which the call may override. While precompiling, it only compiles.

    No kernel is launched in any other way, and a test holds the source to that.
    """
    run = functools.partial(kernel.warmup, grid=grid) if PRECOMPILING.get() else kernel[grid]
    if (observe := LAUNCH_OBSERVER.get()) is None:
        return functools.partial(run, **LAUNCH_OPTIONS)

    def run_observed(*arguments: Any, **options: Any) -> Any:
        compiled = run(*arguments, **LAUNCH_OPTIONS | options)
        named = [options[name] for name in kernel.arg_names[len(arguments) :]]
        observe(compiled[(*grid, 1, 1)[:3]], (*arguments, *named))
        return compiled

    return run_observed


def runs_kernels(x: torch.Tensor) -> bool:
    """Whether a call on x runs the kernels rather than the PyTorch reference."""
    return x.is_cuda or (INTERPRETED and x.is_cpu and not FORCES_REFERENCE.get())


def choose_kernels(op: str, *inputs: torch.Tensor | None) -> bool:
    """`runs_kernels` for a call that is about to run. It logs the choice, and raises if the kernels would be wrong."""
    assert inputs[0] is not None
    if FORCES_REFERENCE.get():
        return False
    if INTERPRETED:
        if any(x is not None and x.dtype == torch.bfloat16 for x in inputs) and not interpreter_is_patched():
            raise TypeError(f"{op} got bfloat16, which Triton's interpreter computes wrongly: use float16 or float32")
        log_path(op, "the Triton kernels in the interpreter, because TRITON_INTERPRET=1")
    elif inputs[0].is_cuda:
        check_architecture(op, inputs[0], 80)
        log_path(op, "the Triton kernels")
    else:
        log_path(op, "the PyTorch reference, because the Triton kernels need CUDA tensors")
    return runs_kernels(inputs[0])


def check_fp8_support(subject: str, x: torch.Tensor) -> None:
    if INTERPRETED:
        if not interpreter_is_patched():
            raise TypeError(f"{subject} can't run in Triton's interpreter, which rounds to fp8 wrongly")
    elif x.is_cuda:
        check_architecture(subject, x, 89)


def check_architecture(subject: str, x: torch.Tensor, least: int) -> None:
    if (found := card_holding(x).capability) < least:
        raise ValueError(f"{subject} needs a GPU of compute capability {least / 10} or more, got {found / 10}")


def log_path(op: str, path: str) -> None:
    if (taken := PATHS_TAKEN.get()) is not None:
        taken.append(f"{op} runs {path}")
    log_once(op, path)


@functools.cache
def log_once(op: str, path: str) -> None:
    logger.info("%s runs %s", op, path)


@triton.jit
def square_kernel(x: tl.tensor) -> None:
    tl.store(x, tl.load(x) * tl.load(x))


@functools.cache
def interpreter_is_patched() -> bool:
    """As released, the interpreter multiplies the bits of bf16 numbers as integers. The tests and the demo patch it."""
    x = torch.tensor([3.0], dtype=torch.bfloat16, device="cpu")
    launch(square_kernel, 1)(x)
    return x.item() == 9
