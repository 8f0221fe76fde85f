"""All that differs between the releases of Triton, and which of them get the Hopper kernels."""

import os
import sys
import threading
from types import ModuleType

import triton
from triton.runtime import build

TESTED_RELEASES = ("3.6", "3.7", "3.8", "3.9")
OPT_IN = "GATTN_UNTESTED_TRITON"


def release() -> str:
    return ".".join(triton.__version__.split(".")[:2])


def is_trusted() -> bool:
    return release() in TESTED_RELEASES or os.environ.get(OPT_IN) == "1"


# The names of the Gluon builtins that were renamed. `sharing_sm90.py` looks them up.
ASYNC_LOAD = "async_copy_global_to_shared" if release() in ("3.6", "3.7") else "async_load"
REINTERPRET = "_reinterpret" if release() in ("3.6", "3.7", "3.8") else "reinterpret"

# The options of every launch. From 3.10 on, Triton fuses no multiply and add into an FMA unless asked to.
LAUNCH_OPTIONS = {"enable_fp_fusion": True}
# Options for a kernel bound by its loads' latency. From 3.8 on, ptxas otherwise issues them late, to save registers.
EARLY_LOADS = {} if release() in ("3.6", "3.7") else {"maxnreg": 168}
# Options for a kernel at its limit of registers, where the ptxas 13.4 of Triton 3.9 spills more than earlier ones.
FEWER_SPILLS = {} if release() in ("3.6", "3.7", "3.8") else {"ptx_options": "--register-usage-level=2"}
# Options for one that spills even so, until ptxas keeps its instructions in order.
IN_ORDER = {} if release() in ("3.6", "3.7", "3.8") else {"ptx_options": "-O1"}


def keep_launchers_apart() -> None:
    """Let threads load launchers at the same time, as `precompile.py` and `self_check` do.

    Triton 3.6 builds a C module for each kernel's signature, all under one name. To load one again, Python overwrites
    whichever module it last registered by that name. So a thread could take another kernel's launcher for its own.
    """
    load, lock = build._load_module_from_path, threading.Lock()

    def load_unregistered(name: str, path: str) -> ModuleType:
        with lock:
            module = load(name, path)
            sys.modules.pop(name, None)
        return module

    build._load_module_from_path = load_unregistered


if release() == "3.6":
    keep_launchers_apart()
