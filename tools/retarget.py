"""Change the Hub repo id in build.toml, the docs and the code: `python3 tools/retarget.py OWNER/NAME`."""

import argparse
import re
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PROJECT_FILES = [
    "*.md",
    "*.toml",
    ".github/**/*.yml",
    "benchmarks/**/*.py",
    "docs/**/*.md",
    "examples/**/*.py",
    "tests/**/*.py",
    "torch-ext/**/*.py",
]
# The Hub allows single "-" and "." inside an owner or a name, and neither at its ends.
NAME = r"\w+([.-]\w+)*"


def retarget(new_id: str) -> list[Path]:
    """Replace the repo id that build.toml holds by `new_id`, and return the files that changed."""
    old_id = tomllib.loads((ROOT / "build.toml").read_text())["general"]["hub"]["repo-id"]
    whole_id = re.compile(rf"(?<![\w.-]){re.escape(old_id)}(?![\w-])".encode())
    changed = []
    for path in sorted(path for pattern in PROJECT_FILES for path in ROOT.glob(pattern)):
        before = path.read_bytes()
        after = whole_id.sub(new_id.encode(), before)
        if after != before:
            path.write_bytes(after)
            changed.append(path)
    return changed


def repo_id(text: str) -> str:
    if not re.fullmatch(f"{NAME}/{NAME}", text, re.ASCII):
        raise argparse.ArgumentTypeError(f"expected OWNER/NAME, of letters, digits, '_', '-' and '.', but got {text!r}")
    return text


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("repo_id", type=repo_id, metavar="OWNER/NAME")
    for path in retarget(parser.parse_args().repo_id):
        print(path.relative_to(ROOT))
