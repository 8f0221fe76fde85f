"""Fill the compilers' disk caches from several processes at once, before anything is timed."""

import itertools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch._inductor import config as inductor

from report import Row

WORKER_OPTION = "--worker"


def run_workers(count: int) -> None:
    """Each repeats this process's whole command line, so that it runs under the same wrapper, if any."""
    # The workers share the GPU, so what their autotuners choose must not reach the timed run.
    environment = os.environ | {"FLA_CACHE_RESULTS": "0", "TRITON_CACHE_AUTOTUNING": "0", "OMP_NUM_THREADS": "1"}
    start = time.perf_counter()
    with tempfile.TemporaryDirectory() as claims:
        command = [sys.executable, *sys.orig_argv[1:], WORKER_OPTION, claims]
        for worker in [subprocess.Popen(command, env=environment) for _ in range(count)]:
            worker.wait()  # whatever it failed at fails again when it is timed, and is reported there
    print(f"Compiled in {time.perf_counter() - start:.0f} s", file=sys.stderr)


def work(families: dict[str, dict[tuple[str, str], Callable[..., Row]]], claims: Path) -> None:
    """Run each op job that no other worker has claimed. Families take turns, since their first jobs compile most."""
    queues = [
        [(f"{family}, {case}: {name}", job) for (case, name), job in jobs.items()] for family, jobs in families.items()
    ]
    for index, (label, job) in enumerate(filter(None, itertools.chain(*itertools.zip_longest(*queues)))):
        try:
            (claims / str(index)).touch(exist_ok=False)
        except FileExistsError:
            continue
        try:
            with inductor.patch(autotune_local_cache=False):  # as for fla's. FlashQLA's norm is torch.compile's
                job(compile_only=True)
        except Exception as error:
            print(f"While compiling {label}: {error!r}", file=sys.stderr)
        torch.cuda.synchronize()  # a worker whose context is broken ends here, and leaves the rest to the others
        torch.cuda.empty_cache()
