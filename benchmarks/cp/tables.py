"""The results as Markdown tables, with the projection to several GPUs."""

from report import Results, Row, figure, table

from .workloads import FAMILIES, LENGTHS, RANKS, long_case, slice_case

LINK_RATES = (400, 50)  # GB/s that a rank is assumed to receive
MEASURES = ("forward_ms", "forward_mib", "training_ms", "training_mib")


def projection(row: Row, ranks: int, part: str) -> list[str]:
    """A rank receives what each other sends, and nothing overlaps that. One GPU would take `ranks` shards alone."""
    alone, linked = row[f"{part}_ms"], row[f"rank_{part}_ms"]
    sent = row["forward_bytes"] + (row["backward_bytes"] if part == "training" else 0)
    received = (ranks - 1) * sent
    speed_ups = (ranks * alone / (linked + received / rate / 1e6) for rate in LINK_RATES)
    sizes = (f"{size / 2**20:,.0f}" for size in (sent, received))
    return [figure(alone), figure(linked), *sizes, *(f"{speed_up:.1f}×" for speed_up in speed_ups)]


def markdown(results: Results) -> str:
    rows = {case: contenders["gattn"] for case, contenders in results["rows"].items()}
    long, shared = [], []
    for family, name in FAMILIES.items():
        cases = [case for length in LENGTHS if (case := long_case(family, length).name) in rows]
        long += [[c, *(figure(rows[c][m]) for m in MEASURES), figure(rows[c]["output_error"], ".1e")] for c in cases]
        if len(cases) == 2:
            long.append([f"{name}, ratio", *(f"{rows[cases[1]][m] / rows[cases[0]][m]:.2f}×" for m in MEASURES), ""])
        for part, label in (("forward", "forward"), ("training", "forward + backward")):
            measured = [(case, ranks) for ranks in RANKS if (case := slice_case(family, ranks).name) in rows]
            shared += [[f"{case}, {label}", *projection(rows[case], ranks, part)] for case, ranks in measured]
    projected = [f"Projected speed-up at {rate} GB/s" for rate in LINK_RATES]
    tables = [
        table(["One GPU", "Forward, ms", "MiB", "Forward + backward, ms", "MiB", "Output's error"], long),
        table(["One rank", "Its shard alone, ms", "As a rank, ms", "MiB sent", "MiB received", *projected], shared),
    ]
    return "\n\n".join([results["machine"], *tables])
