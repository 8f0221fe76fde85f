"""The results as Markdown tables."""

from kda.tables import (
    BEST_HEADER,
    against_best,
    decode_table,
    figures,
    kernel_table,
    lead,
    mean_ratios,
    memory_table,
    other_shapes_table,
    ratio,
    training_memory_table,
)
from report import Results, figure, measured, table

from .workloads import (
    BLOCK,
    CHUNK_CASES,
    COMBA,
    CONTEXT,
    DECODE_CASES,
    MODEL,
    MODEL_CONTENDERS,
    NORMALIZING_CASES,
    OTHER_SHAPES,
    TOKENS,
)

PEERS, TRAINING_PEERS = ("fla", "FlashInfer", "FlashQLA"), ("fla", "FlashQLA")
MEAN = "Geometric mean"


def forward_table(results: Results, title: str, cases: list[str]) -> str:
    leads = [lead(results, case, "forward_ms", PEERS, COMBA) for case in cases]
    rows = [
        [c, *against_best(results, c, "forward_ms", PEERS), *figures(results, c, "forward_ms", [COMBA]), ratio(comba)]
        for c, comba in zip(cases, leads, strict=True)
    ]
    mean = [MEAN, *mean_ratios(results, cases, "forward_ms", PEERS), "", ratio(*leads)]
    return table([title, *BEST_HEADER, *PEERS, COMBA, "Against the best peer"], [*rows, mean])


def training_table(results: Results, cases: list[str]) -> str:
    rows = [
        [c, *against_best(results, c, "training_ms", TRAINING_PEERS), *figures(results, c, "training_ms", [COMBA])]
        for c in cases
    ]
    mean = [MEAN, *mean_ratios(results, cases, "training_ms", TRAINING_PEERS), ""]
    return table(["Forward + backward, ms", *BEST_HEADER, *TRAINING_PEERS, COMBA], [*rows, mean])


def error_table(results: Results, cases: list[str]) -> str:
    rows = [
        [case, *figures(results, case, "output_error", ("gattn", *PEERS), ".1e")]
        + figures(results, case, "gradient_error", ("gattn", *TRAINING_PEERS), ".1e")
        for case in cases
    ]
    return table(["Relative error", "Output: gattn", *PEERS, "Worst gradient: gattn", *TRAINING_PEERS], rows)


def op_tables(results: Results) -> list[str]:
    chunk, normalizing, others = (
        [case.name for case in cases] for cases in (CHUNK_CASES, NORMALIZING_CASES, OTHER_SHAPES)
    )
    return [
        forward_table(results, "Forward, ms", chunk),
        forward_table(results, "Forward with the norm of q and k, ms", normalizing),
        training_table(results, chunk),
        training_memory_table(results, chunk, ("gattn", *TRAINING_PEERS, COMBA)),
        memory_table(results, chunk + normalizing, ("gattn", *PEERS, COMBA)),
        error_table(results, chunk + normalizing),
        other_shapes_table(results, others),
        kernel_table(results, chunk[3]),
    ]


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
    steps = {"prefill": f"Prefill of {TOKENS:,}", "training": f"Training on {TOKENS:,}"}
    tables = [
        *op_tables(results),
        decode_table(results, DECODE_CASES),
        model_table(results, BLOCK, steps | {f"{part}_gpu": f"{label}, GPU time" for part, label in steps.items()}),
        model_table(results, MODEL, steps | {"decode": f"Eager decode step at {CONTEXT:,}"}),
    ]
    return "\n\n".join([results["machine"], *tables])
