"""Every measurement of KDA."""

from functools import partial

from report import Jobs

from . import op_jobs
from .contenders import FLA_INTERFACE, installed
from .layer_rows import layer_row
from .model_rows import model_row
from .op_rows import decode_row
from .workloads import DECODE_CASES, LAYER_CASES


def all_jobs() -> Jobs:
    full = [contender.name for contender in installed() if contender.name in FLA_INTERFACE]
    jobs = op_jobs.all_jobs()
    jobs |= {(case.name, name): partial(decode_row, name, case) for case in DECODE_CASES for name in full}
    jobs |= {(case.name, name): partial(layer_row, name, case) for case in LAYER_CASES for name in full}
    return jobs | {("Model", name): partial(model_row, name) for name in [*full, "stock"]}
