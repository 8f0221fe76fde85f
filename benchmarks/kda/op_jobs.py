"""The measurements of KDA's op tables."""

from functools import partial

from report import Jobs

from .contenders import FLA_INTERFACE, installed
from .op_rows import chunk_row, eager_row, first_call_row
from .workloads import CHUNK_CASES, FP16_CASE, OTHER_SHAPES, SMALL_CASE


def all_jobs() -> Jobs:
    """Strong gates come last, since they compile nothing new."""
    cases = {"mixed": (*CHUNK_CASES, FP16_CASE, SMALL_CASE, *OTHER_SHAPES), "strong": CHUNK_CASES}
    jobs: Jobs = {("First call", "gattn"): first_call_row}
    jobs |= {(f"{SMALL_CASE.name}, eager", each.name): partial(eager_row, each, SMALL_CASE) for each in installed()}
    return jobs | {
        (f"{case.name}, {gates}", each.name): partial(chunk_row, each, case, gates)
        for gates in cases
        for case in cases[gates]
        for each in installed()
        if case not in OTHER_SHAPES or each.name in FLA_INTERFACE
    }
