"""Compiling an op's kernels side by side, rather than each when its turn comes.

Before a chain of kernels first runs, it is *rehearsed*: the same Python runs, and each launch only starts its compile.
"""

import functools
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from typing import Any, TypeVar

import triton

from .launch import INTERPRETED

Result = TypeVar("Result")

REHEARSING = ContextVar("rehearsing", default=False)
REHEARSED: set[Hashable] = set()


def launch(kernel: Any, programs: int) -> Callable[..., Any]:
    """`kernel[(programs,)]`, for a kernel that may be part of a rehearsal."""
    return functools.partial(kernel.warmup, grid=(programs,)) if REHEARSING.get() else kernel[(programs,)]


def run_rehearsed(variant: Hashable, chain: Callable[[], Result]) -> Result:
    """Run `chain`, which must write only to tensors that it makes, and rehearse it first if `variant` is new.

    `variant` may be coarser than Triton's own key. Kernels that it misses are compiled one by one.
    """

    def rehearse() -> None:
        REHEARSING.set(True)
        with ThreadPoolExecutor() as threads, triton.AsyncCompileMode(threads):
            chain()

    if not INTERPRETED and variant not in REHEARSED:
        copy_context().run(rehearse)
        REHEARSED.add(variant)
    return chain()
