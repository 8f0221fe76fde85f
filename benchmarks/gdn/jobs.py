"""Every measurement of the gated delta rule."""

from functools import partial

from kda.contenders import FLA_INTERFACE, installed
from kda.op_rows import decode_row
from report import Jobs

from .model_rows import block_kernels_row, model_row
from .op_rows import chunk_row
from .workloads import BLOCK, CHUNK_CASES, DECODE_CASES, MODEL, MODEL_CONTENDERS, OP_CONTENDERS


def all_jobs() -> Jobs:
    packages = tuple(contender.name for contender in installed() if contender.name in FLA_INTERFACE)
    jobs: Jobs = {(case.name, name): partial(chunk_row, name, case) for case in CHUNK_CASES for name in OP_CONTENDERS}
    jobs |= {(case.name, name): partial(decode_row, name, case) for case in DECODE_CASES for name in FLA_INTERFACE}
    names = tuple(name for name in MODEL_CONTENDERS if name.startswith(packages))
    jobs |= {
        (BLOCK, name): (partial(model_row, BLOCK, names, name), partial(block_kernels_row, name)) for name in names
    }
    jobs |= {(MODEL, name): partial(model_row, MODEL, names, name) for name in names}
    return {(case, name): job for (case, name), job in jobs.items() if name.startswith(packages)}
