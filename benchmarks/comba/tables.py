"""The results as Markdown tables."""

from kda.tables import against_fla, decode_table, figures
from kda.workloads import COMBA_CASES, COMBA_DECODE_CASES
from report import Results, table

HEADER = ["gattn", "Against fla", "fla"]


def op_tables(results: Results) -> list[str]:
    def both(case: str, measure: str, style: str = "#.3g") -> list[str]:
        return figures(results, case, measure, ("gattn", "fla"), style)

    def times(title: str, part: str) -> str:
        rows = [[c, *against_fla(results, c, f"{part}_ms", ("fla",)), *both(c, f"{part}_mib")] for c in chunk]
        return table([title, *HEADER, "MiB: gattn", "fla"], rows)

    chunk = [case.name for case in COMBA_CASES]
    return [
        times("Forward, ms", "forward"),
        times("Forward + backward, ms", "training"),
        table(
            ["Relative error", "Output: gattn", "fla", "Worst gradient: gattn", "fla"],
            [[c, *both(c, "output_error", ".1e"), *both(c, "gradient_error", ".1e")] for c in chunk],
        ),
    ]


def markdown(results: Results) -> str:
    return "\n\n".join([results["machine"], *op_tables(results), decode_table(results, COMBA_DECODE_CASES)])
