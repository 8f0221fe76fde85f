"""The results as Markdown tables."""

from kda.tables import against_fla
from kda.workloads import COMBA_CASES, COMBA_DECODE_CASES
from report import Results, figure, measured, table

HEADER = ["gattn", "Against fla", "fla"]


def markdown(results: Results) -> str:
    def compared(case: str, measure: str) -> list[str]:
        return against_fla(results, case, measure, ("fla",))

    def both(case: str, measure: str, style: str = "#.3g") -> list[str]:
        return [figure(measured(results, case, name, measure), style) for name in ("gattn", "fla")]

    chunk, decode = ([case.name for case in cases] for cases in (COMBA_CASES, COMBA_DECODE_CASES))
    calls = [("graph replay", "replay_ms"), ("whole eager call", "eager_ms")]
    tables = [
        table(["Forward, ms", *HEADER], [[c, *compared(c, "forward_ms")] for c in chunk]),
        table(
            ["Forward + backward, ms", *HEADER, "MiB: gattn", "fla"],
            [[c, *compared(c, "training_ms"), *both(c, "training_mib")] for c in chunk],
        ),
        table(
            ["Relative error", "Output: gattn", "fla", "Worst gradient: gattn", "fla"],
            [[c, *both(c, "output_error", ".1e"), *both(c, "gradient_error", ".1e")] for c in chunk],
        ),
        table(
            ["Decode, ms", *HEADER], [[f"{c}, {way}", *compared(c, measure)] for way, measure in calls for c in decode]
        ),
    ]
    return "\n\n".join([results["machine"], *tables])
