"""Check and time gattn and the installed peers (fla, cuDNN, FlashKDA) on one GPU, in one run."""

import argparse
import importlib.metadata
import json
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from tqdm import tqdm

from contenders import ROOT, installed
from model_rows import model_row
from op_rows import Row, chunk_row, decode_row, first_call_row
from tables import DOCUMENT, Results, markdown, write_document
from timing import kernel_times
from workloads import CHUNK_CASES, DECODE_CASES, FP16_CASE, GATES, SMALL_CASE

DISTRIBUTIONS = ("torch", "triton", "transformers", "fla-core", "nvidia-cudnn-frontend")


def all_jobs() -> dict[tuple[str, str], Callable[[], Row]]:
    """Each measurement, by its case and contender."""
    contenders = installed()
    full = [contender.name for contender in contenders if contender.name in ("gattn", "fla")]
    chunked = [(case, gates) for case in CHUNK_CASES for gates in GATES] + [(FP16_CASE, "mixed"), (SMALL_CASE, "mixed")]
    jobs: dict[tuple[str, str], Callable[[], Row]] = {("First call", "gattn"): first_call_row}
    for case, gates in chunked:
        jobs |= {(f"{case.name}, {gates}", each.name): partial(chunk_row, each, case, gates) for each in contenders}
    jobs |= {(case.name, name): partial(decode_row, name, case) for case in DECODE_CASES for name in full}
    return jobs | {("Model", name): partial(model_row, name) for name in [*full, "stock"]}


def describe_machine() -> str:
    source = torch.randn(2**28, device="cuda")
    rate = 2 * source.nbytes / sum(kernel_times(source.clone).values()) / 1e9
    found = {package.name.replace("_", "-"): None for package in importlib.metadata.distributions() if package.name}
    versions = [f"{name} {importlib.metadata.version(name)}" for name in DISTRIBUTIONS if name in found]
    return f"One {torch.cuda.get_device_name()} (it copies {rate:.2f} TB/s), {', '.join(versions)}."


def measure(jobs: dict[tuple[str, str], Callable[[], Row]], output: Path) -> Results:
    results: Results = {"machine": describe_machine(), "rows": {}}
    output.parent.mkdir(parents=True, exist_ok=True)
    for (case, name), job in (progress := tqdm(jobs.items(), unit="job")):
        progress.set_description(f"{case}: {name}")
        try:
            row = job()
        except Exception as error:
            if name == "gattn":
                raise
            progress.write(f"{name} failed on {case}: {error!r}")
            row = {"failure": repr(error)}
        results["rows"].setdefault(case, {})[name] = row
        output.write_text(json.dumps(results, indent=1))
        torch.cuda.empty_cache()
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", metavar="REGEX", default="", help="the jobs whose 'case: contender' matches")
    parser.add_argument("--json", type=Path, default=ROOT / "build" / "benchmark.json", help="default: %(default)s")
    parser.add_argument("--reuse", action="store_true", help="read the JSON file rather than measure")
    parser.add_argument("--write-docs", action="store_true", help=f"rewrite the tables of {DOCUMENT.name}")
    options = parser.parse_args()
    if options.only and options.write_docs:
        parser.error("--write-docs needs a whole run, but --only was given")

    if options.reuse:
        results = json.loads(options.json.read_text())
    else:
        if not torch.cuda.is_available():
            parser.error("the benchmark needs a CUDA GPU, and torch sees none")
        jobs = {key: job for key, job in all_jobs().items() if re.search(options.only, ": ".join(key))}
        if not jobs:
            parser.error(f"--only {options.only!r} matches no job")
        results = measure(jobs, options.json)
    print(markdown(results))
    if options.write_docs:
        write_document(results)


if __name__ == "__main__":
    main()
