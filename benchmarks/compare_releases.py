"""Time every op under several releases of Triton, in turns on one GPU, against the first contender."""

import argparse
import json
import os
import random
import re
import statistics
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch

from package import ROOT
from releases.cases import CASES
from report import GRADIENT_BOUND, Results, checked_error, figure, table, write_document

# At its power limit a card's clock swings. Where a contender's rounds differ by this much, all take more rounds.
NOISY_SPREAD, NOISY_FACTOR = 0.06, 5


class Contender:
    def __init__(self, label: str, triton: str, checkout: str) -> None:
        paths = [str(Path(triton).resolve()), *filter(None, [os.environ.get("PYTHONPATH")])]
        self.label = label
        self.process = subprocess.Popen(
            [sys.executable, "-m", "releases.worker", Path(checkout).resolve()],
            cwd=ROOT / "benchmarks",
            env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def ask(self, *request: str) -> "Contender":
        print(json.dumps(request), file=self.process.stdin, flush=True)
        return self

    def answer(self) -> Any:
        if not (line := self.process.stdout.readline()):
            raise RuntimeError(f"{self.label} failed, with the error above")
        return json.loads(line)


def is_noisy(turns: dict[str, list[dict[str, float]]]) -> bool:
    totals = [[sum(times.values()) for times in kernels] for kernels in turns.values()]
    return any(max(each) > (1 + NOISY_SPREAD) * min(each) for each in totals)


def measure_case(contenders: list[Contender], name: str, rounds: int) -> Results:
    """For each part and contender: the median time, each kernel's time in that round, and all the rounds' times."""
    answers = {each: each.answer() for each in [each.ask("prepare", name) for each in contenders]}
    contenders = [each for each in contenders if answers[each] is not None]
    expected, *others = [answers[each] for each in contenders] or [{}]
    rows = {}
    for part in expected:
        for samples in others:
            pairs = [tuple(map(torch.tensor, pair)) for pair in zip(samples[part], expected[part], strict=True)]
            checked_error("gattn", pairs, GRADIENT_BOUND)
        turns: dict[str, list[dict[str, float]]] = {each.label: [] for each in contenders}
        for number in range(NOISY_FACTOR * rounds):
            if number == rounds and not is_noisy(turns):
                break
            # Heavy work lowers the card's clock for the next, so each round has another order.
            for each in random.Random(number).sample(contenders, len(contenders)):
                turns[each.label].append(each.ask("measure", part).answer())
        rows[f"{name}: {part}"] = {
            label: {"ms": ms, "kernels": kernels[totals.index(ms)], "rounds": totals}
            for label, kernels in turns.items()
            for totals in [[sum(times.values()) for times in kernels]]
            for ms in [statistics.median_low(totals)]
        }
    return rows


def baseline(row: Results) -> float:
    """The time of the first contender that has the op."""
    return next(iter(row.values()))["ms"]


def markdown(rows: Results) -> str:
    first, *others = max(rows.values(), key=len)
    lines = [
        [
            name,
            figure(baseline(row)),
            *(f"{row[label]['ms'] / baseline(row):.2f}" if label in row else "" for label in others),
        ]
        for name, row in rows.items()
    ]
    return table(["Time, as a multiple of the first's", f"{first}, ms", *others], lines)


def summary(rows: Results) -> str:
    """For each op and part, its first case's times, and the least and the greatest ratio over its cases."""
    first, *others = max(rows.values(), key=len)
    groups: dict[str, Results] = defaultdict(dict)
    for name, row in rows.items():
        case, _, part = name.rpartition(": ")
        op, _, label = case.partition(", ")
        groups[f"`{op}` {part}"][label] = row

    def first_case(cases: Results) -> list[str]:
        label, row = next(iter(cases.items()))
        return [label, *(figure(row.get(each, {}).get("ms")) for each in (first, others[-1]))]

    def span(cases: Results, label: str) -> str:
        ratios = [row[label]["ms"] / baseline(row) for row in cases.values() if label in row]
        return " to ".join(dict.fromkeys(f"{extreme(ratios):.2f}" for extreme in (min, max) if ratios))

    lines = [
        [name, *first_case(cases), str(len(cases)), *(span(cases, label) for label in others)]
        for name, cases in groups.items()
    ]
    times, ratios = [f"{label}, ms" for label in (first, others[-1])], [f"{label} ÷ {first}" for label in others]
    return table(["Op", "Its first case", *times, "Cases", *ratios], lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--contender",
        nargs=3,
        action="append",
        required=True,
        metavar=("LABEL", "TRITON", "CHECKOUT"),
        help="TRITON is a folder that `pip install --target` filled, and CHECKOUT one of this project",
    )
    parser.add_argument("--only", metavar="REGEX", default="", help="the cases whose name matches")
    parser.add_argument("--rounds", type=int, default=5, help="default: %(default)s")
    parser.add_argument("--json", type=Path, default=ROOT / "build" / "releases.json", help="default: %(default)s")
    parser.add_argument("--write-docs", action="store_true", help="rewrite the table in docs/benchmarks.md")
    options = parser.parse_args()
    for _, triton, checkout in options.contender:
        for path in (Path(triton, "triton"), Path(checkout, "torch-ext")):
            if not path.is_dir():
                parser.error(f"{path} is not a folder")
    if not (names := [name for name in CASES if re.search(options.only, name)]):
        parser.error(f"--only {options.only!r} matches no case")
    if not torch.cuda.is_available():
        parser.error("the benchmark needs a CUDA GPU, and torch sees none")

    contenders = [Contender(*arguments) for arguments in options.contender]
    results: Results = {"machines": {each.label: each.ask("describe").answer() for each in contenders}, "rows": {}}
    options.json.parent.mkdir(parents=True, exist_ok=True)
    for name in names:
        results["rows"] |= measure_case(contenders, name, options.rounds)
        options.json.write_text(json.dumps(results, indent=1))
    print(*(f"{label}: {machine}" for label, machine in results["machines"].items()), sep="\n")
    print(markdown(results["rows"]))
    if options.write_docs:
        write_document("releases", summary(results["rows"]))


if __name__ == "__main__":
    main()
