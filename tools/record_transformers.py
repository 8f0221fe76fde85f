"""Record the fingerprints of the tested transformers releases: `python tools/record_transformers.py 5.26.0 5.27.1`.

Name them all, the newest last. pip installs each into a temporary folder.
"""

import argparse
import importlib
import json
import os
import subprocess
import sys
import tempfile
import textwrap
from collections import defaultdict
from pathlib import Path
from types import ModuleType

from kernels import get_local_kernel

from build import ROOT, build

RECORD = ROOT / "torch-ext" / "gattn" / "layers" / "agreement" / "tested.py"
HEADER = '''"""Written by tools/record_transformers.py.

For each model type, the fingerprints that the tested releases have: of its files, of each function that the layers
replace, and of each blind spot that such a function could have.
"""
'''


def installed_fingerprints(gattn: ModuleType) -> dict[str, set[str]]:
    agreement = importlib.import_module(f"{gattn.__name__}.layers.agreement")
    found = {}
    for model_type in sorted({rule.model_type for rule in gattn.layers.models.RULES}):
        twin = agreement.twin.build_twin(model_type, agreement.twin.default_config(model_type))
        functions = {
            function.__code__
            for module in twin.modules()
            for rule in gattn.layers.models.RULES
            if rule.names(module)
            for function in agreement.replaced.replaced_functions(module, rule)
        }
        nothing_ran = agreement.coverage.Coverage(functions)
        found[model_type] = {
            agreement.replaced.files_fingerprint(model_type),
            *map(agreement.source.function_fingerprint, functions),
            *(spot.fingerprint for code in functions for spot in agreement.blind_spots.blind_spots(code, nothing_ran)),
        }
    return found


def install(release: str, folder: str | Path) -> dict[str, str]:
    """Returns the environment in which that release is the one imported."""
    options = ["--quiet", "--no-deps", "--no-compile", "--target", str(folder)]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, f"transformers=={release}"], check=True)
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.getenv("PYTHONPATH")]))}


def record(releases: list[str]) -> None:
    merged: dict[str, set[str]] = defaultdict(set)
    for release in releases:
        with tempfile.TemporaryDirectory() as folder:
            printed = subprocess.check_output([sys.executable, __file__], env=install(release, folder))
        for model_type, fingerprints in json.loads(printed).items():
            merged[model_type] |= set(fingerprints)
    lines = [HEADER, f"RELEASES = {json.dumps(releases)}", "FINGERPRINTS = {"]
    for model_type, fingerprints in merged.items():
        rows = textwrap.wrap(" ".join(sorted(fingerprints)), 120, initial_indent=" " * 8, subsequent_indent=" " * 8)
        lines += [f'    "{model_type}": """', *rows, '    """,']
    RECORD.write_text("\n".join([*lines, "}", ""]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("releases", nargs="*", help="with none, print the installed release's fingerprints")
    if releases := parser.parse_args().releases:
        record(releases)
    else:
        with tempfile.TemporaryDirectory() as out:
            print(json.dumps(installed_fingerprints(get_local_kernel(build(Path(out)))), default=sorted))
