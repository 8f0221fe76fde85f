"""Every measurement of KDA."""

from functools import partial

from report import Jobs

from . import op_jobs
from .contenders import FLA_INTERFACE, installed
from .layer_rows import layer_row
from .model_rows import model_row
from .op_rows import chunk_row, decode_row, eager_row, first_call_row
from .workloads import DECODE_CASES, LAYER_CASES, SMALL_CASE


def all_jobs() -> Jobs:
    contenders = installed()
    full = [contender.name for contender in contenders if contender.name in FLA_INTERFACE]
    jobs: Jobs = {("First call", "gattn"): first_call_row, **op_jobs.all_jobs()}
    for each in contenders:
        small = partial(chunk_row, each, SMALL_CASE, "mixed"), partial(eager_row, each, SMALL_CASE)
        jobs[f"{SMALL_CASE.name}, mixed", each.name] = small
    jobs |= {(case.name, name): partial(decode_row, name, case) for case in DECODE_CASES for name in full}
    jobs |= {(case.name, name): partial(layer_row, name, case) for case in LAYER_CASES for name in full}
    return jobs | {("Model", name): partial(model_row, name) for name in [*full, "stock"]}
