"""What every family's results share: their check, and their place in docs/benchmarks.md."""

import argparse
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from tabulate import tabulate
from torch import Tensor

from package import ROOT

DOCUMENT = ROOT / "docs" / "benchmarks.md"
# gattn's promised relative errors. A peer's are reported, and it is timed whatever they are.
OUTPUT_BOUND, GRADIENT_BOUND = 6e-3, 1e-2
EARLIER = "**The rest is from an earlier run, and may be of older kernels than the tables above.** "

Row = dict[str, Any]
Results = dict[str, Any]
Job = Callable[[], Row]
Jobs = dict[tuple[str, str], Job | tuple[Job, ...]]  # what fills each row, by its case and contender


def checked_error(name: str, pairs: list[tuple[Tensor, Tensor]], bound: float) -> float:
    error = torch.stack([(actual - expected).norm() / expected.norm() for actual, expected in pairs]).max().item()
    return checked(name, error, bound)


def checked(name: str, error: float, bound: float) -> float:
    if name == "gattn" and not error <= bound:
        raise AssertionError(f"gattn is wrong: a relative error of {error:.1e}, and the promise is {bound}")
    return error


def measured(results: Results, case: str, name: str, measure: str) -> Any:
    row = results["rows"].get(case, {}).get(name, {})
    return "failed" if "failure" in row else row.get(measure)


def figure(value: Any, style: str = "#.3g") -> str:
    if value is None or isinstance(value, str):
        return value or ""
    return f"{value:,.0f}" if value >= 99.95 else format(value, style)


def table(header: list[str], rows: list[list[str]]) -> str:
    return tabulate(rows, header, tablefmt="github", disable_numparse=True)


def between_marks(mark: str) -> re.Pattern[str]:
    return re.compile(rf"(?<=<!-- {mark} -->\n).*(?=\n<!-- /{mark} -->)", re.DOTALL)


def write_document(mark: str, markdown: str, page: Path | None = None) -> None:
    """Replace what stands between two comments with that mark, by default in docs/benchmarks.md."""
    page = page or DOCUMENT
    page.write_text(between_marks(mark).sub(lambda _: markdown, page.read_text()))


def run_command(description: str, mark: str, measure: Callable[[], list[str]]) -> None:
    """The command line of a benchmark whose tables stand at one mark."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--write-docs", action="store_true", help="rewrite the tables in docs/benchmarks.md")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("the benchmark needs a CUDA GPU, and torch sees none")
    text = "\n\n".join([f"One {torch.cuda.get_device_name()}, torch {torch.__version__}.", *measure()])
    print(text)
    if options.write_docs:
        write_document(mark, text)


def with_earlier_tables(mark: str, markdown: str) -> str:
    """Some of a family's tables, and then its others as the document has them, under the machine of their own run."""

    def title(paragraph: str) -> str:
        """A table's first cell, or a sentence up to its figure."""
        return re.split(r"[|:]", paragraph.removeprefix("|"))[0].strip()

    (section,) = between_marks(mark).findall(DOCUMENT.read_text())
    if EARLIER in section:
        return f"{markdown}\n\n{section[section.index(EARLIER) :]}"
    machine, *paragraphs = section.split("\n\n")
    new = {title(paragraph) for paragraph in markdown.split("\n\n")}
    return "\n\n".join([markdown, EARLIER + machine, *(old for old in paragraphs if title(old) not in new)])


def save_plot(plot: Any, path: Path) -> None:
    """Text stays text, and the same figures give the same bytes."""
    from matplotlib import pyplot

    with pyplot.rc_context({"svg.fonttype": "none", "svg.hashsalt": "gattn"}):
        plot.savefig(path, metadata={"Date": None, "Creator": None})
    pyplot.close(plot)
