"""Compiling an op's kernels in parallel, rather than each at its first launch.

Before a chain of kernels first runs, the same Python runs once with each `launch` only starting its compile.
"""

from collections.abc import Callable, Hashable
from concurrent.futures import Future
from contextvars import Context
from typing import Any, TypeVar

import triton

from .card import INTERPRETED
from .launch import PRECOMPILING
from .threads import NewThreads

Result = TypeVar("Result")

PRECOMPILED: set[Hashable] = set()


class Compilers(NewThreads):
    """After its kernel, each thread builds that kernel's launcher, for which Triton 3.6 runs the C compiler."""

    def submit(self, compile_kernel: Callable[..., Any], /, *_: Any, **__: Any) -> Future[Any]:
        def compile_both() -> Any:
            kernel = compile_kernel()
            triton.runtime.driver.active.launcher_cls(kernel.src, kernel.metadata)  # into the disk cache
            return kernel

        return super().submit(compile_both)


def run_precompiled(key: Hashable, chain: Callable[[], Result]) -> Result:
    """Run `chain`, which must write only to tensors that it makes, and precompile it first if `key` is new.

    `key` may be coarser than Triton's own. Kernels that it misses are compiled one by one.
    """

    def precompile() -> None:
        PRECOMPILING.set(True)
        with Compilers() as threads, triton.AsyncCompileMode(threads):
            chain()

    if not INTERPRETED and key not in PRECOMPILED:
        Context().run(precompile)  # which has no `AsyncCompileMode` of the caller's
        PRECOMPILED.add(key)
    return chain()
