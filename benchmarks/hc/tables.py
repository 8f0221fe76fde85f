"""The results as Markdown tables."""

from functools import partial

from report import Results, figure, measured, table

from .contenders import CONTENDERS
from .workloads import CASES, Case


def markdown(results: Results) -> str:
    value, names = partial(measured, results), list(CONTENDERS)

    def times(case: Case, op: str, unit: float) -> list[str]:
        """gattn's time, its lead over the best peer, and the peers' times."""
        found = [value(f"{case.name}, {op}", name, "ms") for name in names]
        ours, *peers = (time * unit if isinstance(time, float) else time for time in found)
        best = min((time for time in peers if isinstance(time, float)), default=None)
        lead = f"{best / ours:.2f}×" if isinstance(ours, float) and best else ""
        return [figure(ours), lead, *map(figure, peers)]

    def share_of_floor(case: Case, op: str) -> str:
        floor = case.least_bytes(op) / results["copy_rate"] / 1e9
        ours = value(f"{case.name}, {op}", "gattn", "ms")
        return f"{floor / ours:.0%}" if isinstance(ours, float) else ""

    def each(label: str, op: str, measure: str, style: str = "#.3g") -> list[str]:
        return [label, *(figure(value(f"{CASES[0].name}, {op}", name, measure), style) for name in names)]

    header, rows = ["gattn", "Against the best peer", *names[1:]], [(case, op) for case in CASES for op in case.ops]
    large = [[f"{c.name}, {op}", *times(c, op, 1), share_of_floor(c, op)] for c, op in rows if not c.decodes]
    decode = [[f"{c.name}, {op}", *times(c, op, 1000)] for c, op in rows if c.decodes]
    others = [
        each("Training, MiB", "training", "mib"),
        each("Error of pre's `post` and `comb`", "pre", "gate_error", ".1e"),
        each("Error of post", "post", "error", ".1e"),
        each("Error of dx and d_fn", "training", "error", ".1e"),
    ]
    tables = [
        table(["ms", *header, "Floor ÷ gattn"], large),
        table(["Decode, graph replay, µs", *header], decode),
        table([CASES[0].name, *names], others),
    ]
    return "\n\n".join([results["machine"], *tables])
