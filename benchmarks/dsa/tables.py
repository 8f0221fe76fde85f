"""The results as Markdown tables."""

from typing import Any

from report import Results, figure, measured, table

from .workloads import CASES, Case


def markdown(results: Results) -> str:
    def both(case: Case, measure: str) -> list[Any]:
        return [measured(results, case.name, name, measure) for name in ("gattn", case.peer or "")]

    def times(case: Case, unit: float) -> list[str]:
        ours, theirs = (time * unit if isinstance(time, float) else time for time in both(case, "ms"))
        lead = f"{theirs / ours:.2f}×" if isinstance(ours, float) and isinstance(theirs, float) else ""
        return [case.name, figure(ours), lead, case.peer or "", figure(theirs)]

    def rates(case: Case) -> list[str]:
        found = both(case, "ms")
        return [figure(case.flops / time / 1e9) if case.flops and isinstance(time, float) else "" for time in found]

    def memory_and_errors(case: Case) -> list[str]:
        return [case.name, *map(figure, both(case, "mib")), *(figure(error, ".1e") for error in both(case, "error"))]

    header = ["gattn", "Against the peer", "Peer", "Its time"]
    large, decode = ([case for case in CASES if (case.timed == "decode") == wanted] for wanted in (False, True))
    tables = [
        table(["ms", *header, "TFLOP/s: gattn", "peer"], [times(case, 1) + rates(case) for case in large]),
        table(["Graph replay, µs", *header], [times(case, 1000) for case in decode]),
        table(["Memory and error", "MiB: gattn", "peer", "Error: gattn", "peer"], list(map(memory_and_errors, CASES))),
    ]
    return "\n\n".join([results["machine"], *tables])
