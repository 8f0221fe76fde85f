"""Compiling an op's kernels side by side, rather than each when its turn comes.

Before a chain of kernels first runs, it is *rehearsed*: the same Python runs, and each launch only starts its compile.
"""

from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import TypeVar

import triton

from .launch import INTERPRETED, REHEARSING

Result = TypeVar("Result")

REHEARSED: set[Hashable] = set()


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
