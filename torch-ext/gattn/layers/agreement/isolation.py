"""Run the probe so that the caller's settings don't reach it, and it leaves no trace."""

import logging
import threading
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, TypeVar

import torch

from ...ops.utils.launch import FORCES_REFERENCE
from ...ops.utils.threads import NewThreads

Result = TypeVar("Result")

ONE_AT_A_TIME = threading.Lock()  # or a probe would put back the settings of another
THREAD_NAME = "gattn-probe"


def isolated(function: Callable[[], Result]) -> Result:
    """A new thread has none of the caller's default device, autocast, grad mode, dispatch modes or kernel mappings.

    The rest belongs to the process, and is put back afterwards.
    """
    from unittest.mock import patch  # it takes a while to import

    def in_new_thread() -> Result:
        torch.set_num_threads(1)  # on a busy machine, tiny ops on several threads take tens of times as long
        FORCES_REFERENCE.set(True)  # under TRITON_INTERPRET=1 too
        return function()

    with ONE_AT_A_TIME, ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        stack.enter_context(torch.random.fork_rng(devices=[]))
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        # Under `set_float32_matmul_precision("medium")`, oneDNN would multiply in bf16.
        stack.callback(setattr, torch.backends.mkldnn, "enabled", torch.backends.mkldnn.enabled)
        torch.backends.mkldnn.enabled = False  # type: ignore[assignment]

        stack.enter_context(warnings.catch_warnings(action="ignore"))
        # transformers adds `warning_once`. What it logs only once is kept for the user's own calls.
        for method in ("handle", "warning_once"):
            stack.enter_context(patch.object(logging.Logger, method, _muted(getattr(logging.Logger, method))))
        return stack.enter_context(NewThreads(name=THREAD_NAME)).submit(in_new_thread).result()


def _muted(method: Callable[..., None]) -> Callable[..., None]:
    def in_other_threads(*args: Any, **kwargs: Any) -> None:
        if not threading.current_thread().name.startswith(THREAD_NAME):
            method(*args, **kwargs)

    return in_other_threads
