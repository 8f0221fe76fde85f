"""The measurements of the gated delta rule's op tables."""

from functools import partial

from kda.contenders import FLA_INTERFACE, installed
from report import Jobs

from .contenders import CONTENDERS
from .op_rows import chunk_row
from .workloads import CHUNK_CASES, NORMALIZING_CASES, OTHER_SHAPES


def all_jobs() -> Jobs:
    return {
        (case.name, each.name): partial(chunk_row, each, case)
        for case in (*CHUNK_CASES, *OTHER_SHAPES, *NORMALIZING_CASES)
        for each in installed(CONTENDERS)
        if case not in OTHER_SHAPES or each.name in FLA_INTERFACE
    }
