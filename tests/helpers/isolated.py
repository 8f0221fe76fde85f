"""Copies of the project and fresh Python processes, for tests of what happens outside this checkout."""

import os
import re
import shutil
import subprocess
import sys
import textwrap

from helpers.support import DEVICE, ROOT

FOLDERS = [".github", "benchmarks", "docs", "examples", "tests", "tools", "torch-ext"]


def copy_project(destination):
    destination.mkdir()
    for path in ROOT.iterdir():
        if path.name in FOLDERS:
            shutil.copytree(path, destination / path.name, ignore=shutil.ignore_patterns("__pycache__", "*.egg-info"))
        elif path.is_file() and path.name != ".git":
            shutil.copy(path, destination)
    return destination


def run(*command, cwd, env=None):
    """Return what the command printed, or fail the test with it."""
    result = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def run_as_user(script, *, cwd, packages=None, **variables):
    """Run `script` with none of this process's Hub settings. It can use `DEVICE` and `check_chunk_kda`."""
    env = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "KERNELS_"))}
    del env["LOCAL_KERNELS"]
    env |= {"HF_HOME": str(cwd / "hf-home"), **variables}
    import_path = [str(folder) for folder in (packages, ROOT / "tests") if folder]
    prelude = f"import sys; sys.path[:0] = {import_path}\nDEVICE = {DEVICE!r}\n"
    prelude += "from helpers.smoke import check_chunk_kda\n"
    if DEVICE == "cpu":
        prelude += "from helpers import interpreter; interpreter.apply()\n"
    return run(sys.executable, "-c", prelude + textwrap.dedent(script), cwd=cwd, env=env)


def passed_with_gluon_emulated(file, marks="not thorough"):
    """How many of a file's tests pass, in a process of their own, since the emulation replaces Triton's modules."""
    options = ["-q", "-p", "no:cacheprovider", "--emulate-gluon", "-m", f"{marks} and not gpu"]
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    printed = run(sys.executable, "-m", "pytest", *options, file, cwd=ROOT, env=env)
    return int(re.search(r"(\d+) passed", printed)[1])
