"""Every measurement of the gated delta rule."""

from functools import partial

from kda.contenders import FLA_INTERFACE, installed
from kda.op_rows import decode_row
from report import Jobs

from . import op_jobs
from .model_rows import block_kernels_row, model_row
from .workloads import BLOCK, DECODE_CASES, MODEL, MODEL_CONTENDERS


def all_jobs() -> Jobs:
    packages = tuple(contender.name for contender in installed() if contender.name in FLA_INTERFACE)
    jobs = op_jobs.all_jobs()
    jobs |= {(case.name, name): partial(decode_row, name, case) for case in DECODE_CASES for name in packages}
    names = tuple(name for name in MODEL_CONTENDERS if name.startswith(packages))
    jobs |= {
        (BLOCK, name): (partial(model_row, BLOCK, names, name), partial(block_kernels_row, name)) for name in names
    }
    return jobs | {(MODEL, name): partial(model_row, MODEL, names, name) for name in names}
