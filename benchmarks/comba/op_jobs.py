"""The measurements of Comba's op tables."""

from functools import partial

from kda.contenders import FLA_INTERFACE, installed
from kda.op_rows import chunk_row
from kda.workloads import COMBA_CASES
from report import Jobs


def all_jobs() -> Jobs:
    contenders = [contender for contender in installed() if contender.name in FLA_INTERFACE]
    return {
        (case.name, each.name): partial(chunk_row, each, case, "mixed") for case in COMBA_CASES for each in contenders
    }
