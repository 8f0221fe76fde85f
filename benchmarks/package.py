"""The package under test."""

import sys
import tempfile
from functools import cache
from pathlib import Path
from types import ModuleType

ROOT = Path(__file__).resolve().parents[1]


@cache
def load_gattn(checkout: Path = ROOT) -> ModuleType:
    """A build of the checkout, loaded as users load it."""
    from kernels import get_local_kernel

    sys.path.insert(0, str(ROOT / "tools"))
    from build import build

    folder = tempfile.TemporaryDirectory(prefix="gattn-")
    package = get_local_kernel(build(Path(folder.name), checkout))
    vars(package)["_build_folder"] = folder  # Triton reads the sources for as long as the package lives
    return package
