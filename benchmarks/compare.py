"""Check and time gattn and the installed peers on one GPU, in one run."""

import argparse
import gc
import importlib
import importlib.metadata
import importlib.util
import json
import re
from pathlib import Path

import torch
from tqdm import tqdm

import headlines
import overview
import precompile
from package import ROOT
from report import DOCUMENT, Job, Jobs, Results, with_earlier_tables, write_document
from timing import WALL_CLOCK_JOBS, kernel_times

# Each family's folder has jobs.py and tables.py. These are the distributions whose versions its results state.
FAMILIES = {
    "kda": ("transformers", "fla-core", "nvidia-cudnn-frontend"),
    "gdn": ("transformers", "fla-core", "flashinfer-python", "flash-qla"),
    "comba": ("fla-core",),
    "cp": (),
    "hc": ("liger-kernel", "flag-gems", "tile-kernels", "sgl-deep-gemm"),
    "models": ("transformers",),
    # Last: the inputs that it keeps would count in a model's peak memory.
    "dsa": ("sgl-deep-gemm", "flash-mla", "nvidia-cudnn-frontend", "nvidia-cutlass-dsl"),
}
OP_FAMILIES = ("kda", "gdn", "comba")  # these also have op_jobs.py and `tables.op_tables`: the part that --ops runs


def describe_machine(family: str) -> Results:
    source = torch.randn(2**28, device="cuda")
    rate = 2 * source.nbytes / sum(kernel_times(source.clone).values()) / 1e9
    matrix = source[: 8192**2].view(8192, 8192).bfloat16()
    product_rate = 2 * len(matrix) ** 3 / sum(kernel_times(lambda: matrix @ matrix.T).values()) / 1e9
    found = {package.name.replace("_", "-"): None for package in importlib.metadata.distributions() if package.name}
    names = [name for name in ("torch", "triton", *FAMILIES[family]) if name in found]
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in names)
    rates = f"it copies {rate:.2f} TB/s, and multiplies bf16 at {product_rate:.0f} TFLOP/s"
    machine = f"One {torch.cuda.get_device_name()} ({rates}), {versions}."
    return {"machine": machine, "copy_rate": rate, "product_rate": product_rate}


def in_order(jobs: dict[str, Jobs]) -> list[tuple[str, str, str, Job]]:
    """Each job, after its family, case and contender. Those that take wall times come first."""
    queue = [
        (family, *key, job)
        for family in jobs
        for key, row_jobs in jobs[family].items()
        for job in (row_jobs if isinstance(row_jobs, tuple) else (row_jobs,))
    ]
    return sorted(queue, key=lambda entry: getattr(entry[3], "func", entry[3]) not in WALL_CLOCK_JOBS)


def measure(jobs: dict[str, Jobs], output: Path, only_ops: bool) -> dict[str, Results]:
    results: dict[str, Results] = {family: {"rows": {}, "only_ops": only_ops} for family in jobs}
    output.parent.mkdir(parents=True, exist_ok=True)
    for family, case, name, job in (progress := tqdm(in_order(jobs), unit="job")):
        progress.set_description(f"{case}: {name}")
        try:
            row = job()
        except Exception as error:
            if name == "gattn":
                raise
            progress.write(f"{name} failed on {case}: {error!r}")
            row = {"failure": repr(error)}
        results[family]["rows"].setdefault(case, {}).setdefault(name, {}).update(row)
        output.write_text(json.dumps(results, indent=1))
        gc.collect()  # a kernelized model refers to itself, and would count in the next job's peak
        if only_ops:
            gc.freeze()  # what is left is the peers' modules, and searching them again takes longer than a job
        torch.cuda.empty_cache()
    for family in jobs:
        results[family] |= describe_machine(family)
    output.write_text(json.dumps(results, indent=1))
    return results


def matching_jobs(family: str, pattern: str, only_ops: bool = False) -> Jobs:
    jobs = importlib.import_module(f"{family}.op_jobs" if only_ops else f"{family}.jobs").all_jobs()
    return {key: job for key, job in jobs.items() if re.search(pattern, ": ".join(key))}


def show(results: dict[str, Results], write_docs: bool) -> None:
    for family, found in results.items():
        tables, only_ops = importlib.import_module(f"{family}.tables"), found.get("only_ops")
        markdown = "\n\n".join([found["machine"], *tables.op_tables(found)]) if only_ops else tables.markdown(found)
        print(markdown, end="\n\n")
        if write_docs:
            write_document(family, with_earlier_tables(family, markdown) if only_ops else markdown)
    if write_docs:
        headlines.write_pages()
        whole = {family: found for family, found in results.items() if not found.get("only_ops")}
        if "models" in whole:
            importlib.import_module("models.tables").draw(whole["models"])
        if missing := [family for family in overview.OPS if family not in whole]:
            needs = f"it also needs {', '.join(missing)}, run without --ops"
            print(f"{overview.PLOT.name} was not drawn: {needs}. --reuse joins several runs.")
        else:
            overview.draw(whole)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--family", choices=FAMILIES, help="default: all")
    parser.add_argument("--only", metavar="REGEX", default="", help="the jobs whose 'case: contender' matches")
    parser.add_argument("--ops", action="store_true", help=f"only the chunked ops' tables of {', '.join(OP_FAMILIES)}")
    parser.add_argument("--workers", type=int, default=0, metavar="N", help="first compile those ops in N processes")
    parser.add_argument(precompile.WORKER_OPTION, type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--json", type=Path, default=ROOT / "build" / "benchmark.json", help="default: %(default)s")
    parser.add_argument("--reuse", nargs="*", type=Path, metavar="JSON", help="measure nothing: read these, or --json")
    parser.add_argument(
        "--write-docs",
        action="store_true",
        help=f"rewrite {DOCUMENT.name}'s tables, the headline figures and the plots",
    )
    options = parser.parse_args()
    if options.only and options.write_docs:
        parser.error("--write-docs needs a family's whole run, but --only was given")
    if options.write_docs and not options.ops and not importlib.util.find_spec("matplotlib"):
        parser.error("--write-docs draws the plots, which needs `pip install matplotlib`")
    if options.ops and options.family not in (None, *OP_FAMILIES):
        parser.error(f"--ops is for {', '.join(OP_FAMILIES)}, but --family is {options.family}")

    families = [options.family] if options.family else list(OP_FAMILIES if options.ops else FAMILIES)
    if options.worker:
        op_jobs = {family: matching_jobs(family, options.only, True) for family in families if family in OP_FAMILIES}
        precompile.work(op_jobs, options.worker)
        return
    if options.reuse is not None:
        results = {}
        for path in options.reuse or [options.json]:
            if not path.is_file():
                parser.error(f"--reuse needs an earlier run's results, and {path} does not exist")
            results |= json.loads(path.read_text())
        if unfinished := [family for family in families if family in results and "machine" not in results[family]]:
            parser.error(f"the run of {', '.join(unfinished)} was cut short")
    else:
        if not torch.cuda.is_available():
            parser.error("the benchmark needs a CUDA GPU, and torch sees none")
        jobs = {family: found for family in families if (found := matching_jobs(family, options.only, options.ops))}
        if not jobs:
            parser.error(f"--only {options.only!r} matches no job")
        if options.workers:
            precompile.run_workers(options.workers)
        results = measure(jobs, options.json, options.ops)
    show({family: results[family] for family in families if family in results}, options.write_docs)


if __name__ == "__main__":
    main()
