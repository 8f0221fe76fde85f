"""The results as Markdown tables."""

from kda.tables import against_fla, kernel_table
from report import Results, figure, measured, table

from .workloads import BLOCK, CHUNK_CASES, CONTEXT, DECODE_CASES, MODEL, MODEL_CONTENDERS, OP_CONTENDERS, TOKENS

PEERS = ("fla", "gattn's Comba")
HEADER = ["gattn", "Against fla", *PEERS]


def model_table(results: Results, case: str, steps: dict[str, str]) -> str:
    rows = []
    for part, label in steps.items():
        ours, *theirs = (measured(results, case, name, f"{part}_ms") for name in MODEL_CONTENDERS)
        timed = [isinstance(ours, float) and isinstance(time, float) for time in theirs]
        times = [
            f"{figure(time)} ({time / ours:.2f}×)" if ran else figure(time)
            for time, ran in zip(theirs, timed, strict=True)
        ]
        peaks = [figure(measured(results, case, name, f"{part}_gib")) for name in MODEL_CONTENDERS]
        rows.append([label, figure(ours), *times, *peaks])
    errors = [figure(measured(results, case, name, "error"), ".1e") for name in MODEL_CONTENDERS]
    header = [f"{case}, ms", *MODEL_CONTENDERS, "GiB: gattn", *MODEL_CONTENDERS[1:]]
    return table(header, [*rows, ["Error against fp32", *errors, "", "", ""]])


def markdown(results: Results) -> str:
    def each(case: str, measure: str, names: tuple[str, ...], style: str = "#.3g") -> list[str]:
        return [figure(measured(results, case, name, measure), style) for name in names]

    chunk, pair = [case.name for case in CHUNK_CASES], ("gattn", "fla")
    calls = [("graph replay", "replay_ms"), ("whole eager call", "eager_ms")]
    steps = {"prefill": f"Prefill of {TOKENS:,}", "training": f"Training on {TOKENS:,}"}
    tables = [
        table(["Forward, ms", *HEADER], [[c, *against_fla(results, c, "forward_ms", PEERS)] for c in chunk]),
        table(
            ["Forward + backward, ms", *HEADER, "MiB: gattn", *OP_CONTENDERS[1:]],
            [
                [c, *against_fla(results, c, "training_ms", PEERS), *each(c, "training_mib", OP_CONTENDERS)]
                for c in chunk
            ],
        ),
        table(
            ["Relative error", "Output: gattn", "fla", "Worst gradient: gattn", "fla"],
            [[c, *each(c, "output_error", pair, ".1e"), *each(c, "gradient_error", pair, ".1e")] for c in chunk],
        ),
        table(
            ["Decode, ms", *HEADER[:3]],
            [
                [f"{case.name}, {way}", *against_fla(results, case.name, measure, ("fla",))]
                for way, measure in calls
                for case in DECODE_CASES
            ],
        ),
        model_table(results, BLOCK, steps | {f"{part}_gpu": f"{label}, GPU time" for part, label in steps.items()}),
        model_table(results, MODEL, steps | {"decode": f"Eager decode step at {CONTEXT:,}"}),
        kernel_table(results, chunk[3]),
    ]
    return "\n\n".join([results["machine"], *tables])
