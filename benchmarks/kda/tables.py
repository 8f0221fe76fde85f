"""The results as Markdown tables."""

import statistics
from collections.abc import Sequence
from functools import partial

from report import Results, figure, measured, table

from .workloads import CHUNK_CASES, DECODE_CASES, FP16_CASE, GATES, LAYER_CASES, OTHER_SHAPES, SMALL_CASE

PEERS = ("fla", "cuDNN", "FlashKDA")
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
        return figures(results, case, measure, ("gattn", *PEERS[:2]), style)

    by_gates = {gates: [f"{case.name}, {gates}" for case in CHUNK_CASES] for gates in GATES}
    fp16 = f"{FP16_CASE.name}, mixed"
    chunk = [*by_gates["mixed"], *by_gates["strong"], fp16]
    means = [[f"Geometric mean in bf16, {g}", *mean_ratios(results, by_gates[g], "forward_ms", PEERS)] for g in GATES]
    return [
        table(
            ["Forward, ms", *BEST_HEADER, *PEERS],
            [[c, *against_best(results, c, "forward_ms", PEERS)] for c in chunk] + means,
        ),
        table(
            ["Forward + backward, ms", "gattn", "Against fla", *PEERS[:2], "MiB: gattn", *PEERS[:2]],
            [[c, *against_fla(results, c, "training_ms", PEERS[:2]), *each(c, "training_mib")] for c in chunk],
        ),
        memory_table(results, [*by_gates["mixed"], fp16], ("gattn", *PEERS)),
        table(
            ["Relative error", "Output: gattn", *PEERS[:2], "Worst gradient: gattn", *PEERS[:2]],
            [[c, *each(c, "output_error", ".1e"), *each(c, "gradient_error", ".1e")] for c in chunk],
        ),
        other_shapes_table(results, [f"{case.name}, mixed" for case in OTHER_SHAPES]),
        kernel_table(results, chunk[0]),
    ]


def markdown(results: Results) -> str:
    value = partial(measured, results)
    small, (single, batched) = f"{SMALL_CASE.name}, mixed", (case.name for case in DECODE_CASES)
    calls = [
        (f"{SMALL_CASE.name} forward, GPU", small, "forward_ms"),
        (f"{SMALL_CASE.name} forward, whole eager call", small, "forward_eager_ms"),
        (f"{SMALL_CASE.name} forward + backward, GPU", small, "training_ms"),
        (f"{SMALL_CASE.name} forward + backward, whole eager call", small, "training_eager_ms"),
        *((f"{case}, graph replay", case, "replay_ms") for case in (single, batched)),
        *((f"{case}, whole eager call", case, "eager_ms") for case in (single, batched)),
    ]
    model = ("short_prefill_ms", "prefill_ms", "prefill_gib", "training_ms", "training_gib", "decode_ms")
    tables = [
        *op_tables(results),
        table(
            ["Small calls, ms", "gattn", "Against fla", *PEERS[:2]],
            [[label, *against_fla(results, case, measure, PEERS[:2])] for label, case, measure in calls],
        ),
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
    first_call = figure(value("First call", "gattn", "seconds"))
    return "\n\n".join(
        [results["machine"], *tables, f"The first forward + backward, from an empty compile cache: {first_call} s."]
    )
