"""Write build/torch-cuda as kernel-builder would, without Nix: `python tools/build.py`."""

import argparse
import json
import shutil
import tomllib
from pathlib import Path

from kernels._rust import Build, Digest, DigestAlgorithm, Metadata

from op_namespace import write_ops_module

ROOT = Path(__file__).resolve().parents[1]
KERNELS_MINVER = "0.14.0"  # what kernel-builder writes for a build like this one. `kernelize` needs a later one


def build(out: Path, root: Path = ROOT) -> Path:
    """Build the project at `root` into `out/torch-cuda`, replacing an earlier build, and return that folder."""
    Build.open(root)  # The official parser refuses a bad build.toml, but exposes few of its fields.
    config = tomllib.loads((root / "build.toml").read_text())
    general, archs = config["general"], config["torch-noarch"].get("cuda_capabilities")
    source = root / "torch-ext" / general["name"]
    if not (source / "__init__.py").is_file():
        raise FileNotFoundError(f"{source} is not a Python package: it has no __init__.py")

    variant = out / "torch-cuda"
    if variant.exists():
        shutil.rmtree(variant)
    for path in [*source.rglob("*.py"), *source.rglob("*.pyi")]:
        copy = variant / path.relative_to(source)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, copy)
    namespace = write_ops_module(variant, "cuda")

    metadata = {
        "name": general["name"],
        "id": namespace,
        "version": general["version"],
        "build-layout": "files",
        "kernels-minver": KERNELS_MINVER,
        "license": general["license"],
        "python-depends": general.get("python-depends", []),
        "kernel-depends": [],
        "backend": {"type": "cuda"} | ({} if archs is None else {"archs": archs}),
        "digest": {"algorithm": "sha256", "files": Digest.hash_variant(DigestAlgorithm.SHA256, variant).files},
    }
    (variant / "metadata.json").write_text(json.dumps(metadata, indent=2) + "\n")
    Metadata.read_from_file(variant / "metadata.json")  # Raises if `kernels` could not read it.
    return variant


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    print(build(ROOT / "build"))
