"""The results as Markdown tables."""

import statistics
from collections.abc import Sequence
from functools import partial

from report import Results, figure, measured, table

from .workloads import (
    BOUNDED_FLA,
    CHUNK_CASES,
    DECODE_CASES,
    FP16_CASE,
    GATES,
    LAYER_CASES,
    OTHER_SHAPES,
    SMALL_CASE,
    Case,
)

PEERS, TRAINING_PEERS = ("fla", "cuDNN", "FlashKDA"), ("fla", "cuDNN")
BEST_HEADER = ["gattn", "Against the best peer", "Against fla"]


def lead(results: Results, case: str, measure: str, peers: Sequence[str], name: str = "gattn") -> float | None:
    """The time of the fastest peer that ran, over that contender's."""
    ours, *theirs = (measured(results, case, each, measure) for each in (name, *peers))
    times = [time for time in theirs if isinstance(time, float)]
    return min(times) / ours if times and isinstance(ours, float) else None


def ratio(*leads: float | None) -> str:
    """Their geometric mean. With one missing there is none, since it would be over other cases than it seems."""
    known = [each for each in leads if each is not None]
    return f"{statistics.geometric_mean(known):.2f}×" if len(known) == len(leads) else ""


def figures(results: Results, case: str, measure: str, names: Sequence[str], style: str = "#.3g") -> list[str]:
    return [figure(measured(results, case, name, measure), style) for name in names]


def against_fla(results: Results, case: str, measure: str, peers: Sequence[str]) -> list[str]:
    ours, *theirs = figures(results, case, measure, ("gattn", *peers))
    return [ours, ratio(lead(results, case, measure, ("fla",))), *theirs]


def against_best(results: Results, case: str, measure: str, peers: Sequence[str]) -> list[str]:
    """The cells under `BEST_HEADER` and the peers."""
    ours, *rest = against_fla(results, case, measure, peers)
    return [ours, ratio(lead(results, case, measure, peers)), *rest]


def mean_ratios(results: Results, cases: Sequence[str], measure: str, peers: Sequence[str]) -> list[str]:
    """The same cells for the cases' geometric mean."""
    means = [ratio(*(lead(results, case, measure, among) for case in cases)) for among in (peers, ("fla",))]
    return ["", *means, *[""] * len(peers)]


def memory_table(results: Results, cases: Sequence[str], names: Sequence[str]) -> str:
    rows = [[case, *figures(results, case, "forward_mib", names)] for case in cases]
    return table(["Forward without gradients, MiB", *names], rows)


def training_memory_table(results: Results, cases: Sequence[str], names: Sequence[str]) -> str:
    rows = [[c, *figures(results, c, "kept_mib", names), *figures(results, c, "training_mib", names)] for c in cases]
    first, *others = names
    return table(["Training, MiB", f"Kept: {first}", *others, f"Peak: {first}", *others], rows)


def small_calls_table(results: Results) -> str:
    peers = (*TRAINING_PEERS, BOUNDED_FLA)
    rows = [
        [f"{label}, {way}", *against_best(results, f"{SMALL_CASE.name}, {case}", f"{part}{measure}", peers)]
        for part, label in (("forward", "Forward"), ("training", "Forward + backward"))
        for way, case, measure in (("GPU", "mixed", "_ms"), ("whole eager call", "eager", "_eager_ms"))
    ]
    return table([f"{SMALL_CASE.name}, ms", *BEST_HEADER, *peers], rows)


def other_shapes_table(results: Results, cases: Sequence[str]) -> str:
    pair = ("gattn", "fla")
    rows = [
        [case, *against_fla(results, case, "forward_ms", ("fla",))]
        + figures(results, case, "forward_mib", pair)
        + figures(results, case, "output_error", pair, ".1e")
        for case in cases
    ]
    header = ["Other shapes' forward, ms", "gattn", "Against fla", "fla", "MiB: gattn", "fla", "Error: gattn", "fla"]
    return table(header, rows)


def kernel_table(results: Results, case: str) -> str:
    parts = [measured(results, case, "gattn", f"{part}_kernels") or {} for part in ("forward", "training")]
    return table(
        [f"gattn's kernels at {case}, ms", "Forward", "Forward + backward"],
        [[f"`{name}`", *(figure(part.get(name), ".3f") for part in parts)] for name in parts[0] | parts[1]],
    )


def decode_table(results: Results, cases: Sequence[Case]) -> str:
    rows = [
        [f"{case.name}, {way}", *against_fla(results, case.name, measure, ("fla",))]
        for way, measure in [("graph replay", "replay_ms"), ("whole eager call", "eager_ms")]
        for case in cases
    ]
    return table(["Decode, ms", "gattn", "Against fla", "fla"], rows)


def layer_table(results: Results) -> str:
    rows = []
    for case in LAYER_CASES:
        for part, label in (("forward", "forward"), ("training", "forward + backward")):
            if isinstance(time := measured(results, case.name, "gattn", f"{part}_ms"), float):
                share = case.least_bytes(part) / results["copy_rate"] / 1e9 / time
                rows.append(
                    [f"{case.name}, {label}", *against_fla(results, case.name, f"{part}_ms", ("fla",)), f"{share:.0%}"]
                )
    return table(["Around KDA, ms", "gattn", "Against fla", "fla", "Floor ÷ gattn"], rows)


def op_tables(results: Results) -> list[str]:
    def each(case: str, measure: str, style: str = "#.3g") -> list[str]:
        return figures(results, case, measure, ("gattn", *TRAINING_PEERS), style)

    by_gates = {gates: [f"{case.name}, {gates}" for case in CHUNK_CASES] for gates in GATES}
    fp16 = f"{FP16_CASE.name}, mixed"
    chunk = [*by_gates["mixed"], *by_gates["strong"], fp16]

    def times(title: str, measure: str, peers: Sequence[str]) -> str:
        rows = [[case, *against_best(results, case, measure, peers)] for case in chunk]
        means = [[f"Geometric mean in bf16, {g}", *mean_ratios(results, by_gates[g], measure, peers)] for g in GATES]
        return table([title, *BEST_HEADER, *peers], rows + means)

    first_call = figure(measured(results, "First call", "gattn", "seconds"))
    return [
        times("Forward, ms", "forward_ms", (*PEERS, BOUNDED_FLA)),
        times("Forward + backward, ms", "training_ms", (*TRAINING_PEERS, BOUNDED_FLA)),
        training_memory_table(results, [*by_gates["mixed"], fp16], ("gattn", *TRAINING_PEERS)),
        memory_table(results, [*by_gates["mixed"], fp16], ("gattn", *PEERS)),
        table(
            ["Relative error", "Output: gattn", *TRAINING_PEERS, "Worst gradient: gattn", *TRAINING_PEERS],
            [[c, *each(c, "output_error", ".1e"), *each(c, "gradient_error", ".1e")] for c in chunk],
        ),
        other_shapes_table(results, [f"{case.name}, mixed" for case in OTHER_SHAPES]),
        kernel_table(results, chunk[0]),
        small_calls_table(results),
        f"The first forward + backward, from an empty compile cache: {first_call} s.",
    ]


def markdown(results: Results) -> str:
    value = partial(measured, results)
    model = ("short_prefill_ms", "prefill_ms", "prefill_gib", "training_ms", "training_gib", "decode_ms")
    tables = [
        *op_tables(results),
        decode_table(results, DECODE_CASES),
        layer_table(results),
        table(
            [
                "Kimi Linear",
                "8,192 tokens, ms",
                "32,768 tokens, ms",
                "GiB",
                "Training on 8,192, ms",
                "GiB",
                "Decode step, ms",
            ],
            [[name, *(figure(value("Model", name, part)) for part in model)] for name in ("stock", "fla", "gattn")],
        ),
    ]
    return "\n\n".join([results["machine"], *tables])
