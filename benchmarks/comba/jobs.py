"""Every measurement of Comba."""

from functools import partial

from kda.contenders import FLA_INTERFACE, installed
from kda.op_rows import decode_row
from kda.workloads import COMBA_DECODE_CASES
from report import Jobs

from . import op_jobs


def all_jobs() -> Jobs:
    contenders = [contender for contender in installed() if contender.name in FLA_INTERFACE]
    return op_jobs.all_jobs() | {
        (case.name, each.name): partial(decode_row, each.name, case)
        for case in COMBA_DECODE_CASES
        for each in contenders
    }
