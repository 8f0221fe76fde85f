"""The comparison of speed between releases of Triton and of gattn. Nothing here is timed."""

import sys

import pytest

from helpers.support import ROOT, gattn

sys.path.insert(0, str(ROOT / "benchmarks"))


class ScriptedContender:
    """In place of a process on a GPU. It gives each of `times` in turn."""

    def __init__(self, label, times, result=1.0):
        self.label, self.times, self.result = label, iter(times), result

    def ask(self, method, argument):
        prepared = self.result and {"forward": [[self.result]]}  # None for an op that it lacks
        self.reply = prepared if method == "prepare" else {"a": next(self.times), "b": 1.0}
        return self

    def answer(self):
        return self.reply


def test_releases_are_compared_by_their_medians():
    from compare_releases import measure_case, summary

    rows = {}
    for name, times in {"hc_pre, noisy": [9.0, 7.0, 0.1] + [1.2] * 12, "hc_pre, steady": [0.8, 0.81, 0.79]}.items():
        rows |= measure_case([ScriptedContender("old", [1.0] * 15), ScriptedContender("new", times)], name, 3)
    assert [len(row["old"]["rounds"]) for row in rows.values()] == [15, 3]
    cells = [cell.strip() for cell in summary(rows).splitlines()[-1].split("|")[1:-1]]
    assert cells == ["`hc_pre` forward", "noisy", "2.00", "2.20", "2", "0.90 to 1.10"]


def test_a_new_op_is_compared_with_the_first_contender_that_has_it():
    from compare_releases import measure_case, summary

    rows = {}
    for name, result in {"new_op, a": None, "old_op, a": 1.0}.items():
        contenders = [
            ScriptedContender("old", [1.0], result),
            ScriptedContender("b", [3.0]),
            ScriptedContender("c", [5.0]),
        ]
        rows |= measure_case(contenders, name, 1)
    cells = [[cell.strip() for cell in line.split("|")[1:-1]] for line in summary(rows).splitlines()[2:]]
    assert cells == [
        ["`new_op` forward", "a", "", "6.00", "1", "1.00", "1.50"],
        ["`old_op` forward", "a", "2.00", "6.00", "1", "2.00", "3.00"],
    ]


def test_a_release_with_other_results_stops_the_comparison():
    from compare_releases import measure_case

    with pytest.raises(AssertionError, match="gattn is wrong"):
        measure_case([ScriptedContender("old", []), ScriptedContender("new", [], result=1.02)], "hc_pre, short", 3)


def test_releases_are_compared_on_every_op():
    from releases.cases import CASES

    ops = {name for family in gattn.ops.__all__ for name in getattr(gattn.ops, family).__all__}
    assert {case.op for case in CASES.values()} == ops - {"CPContext", "build_cp_context"}
