"""The package under test, built from the current source and loaded by the `kernels` library, and its device."""

import atexit
import contextlib
import gc
import os
import shutil
import sys
import tempfile
import tomllib
from pathlib import Path
from unittest import mock

import torch

ROOT = Path(__file__).resolve().parents[2]
BUILD_CONFIG = tomllib.loads((ROOT / "build.toml").read_text())["general"]
REPO_ID = BUILD_CONFIG["hub"]["repo-id"]
VERSION = BUILD_CONFIG["version"]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def start_interpreter():
    # Triton reads this as it is imported. A process that compiles for a GPU it lacks sets it to 0 beforehand.
    if os.environ.setdefault("TRITON_INTERPRET", "1") == "1":
        from helpers import interpreter

        interpreter.apply()


def build_current_source():
    """Build into a folder of this process's own, so that test runs at the same time don't disturb each other.

    Triton's compile cache is keyed on a kernel's text and line number, not its path, so it stays warm.
    """
    sys.path.insert(0, str(ROOT / "tools"))
    from build import build

    out = Path(tempfile.mkdtemp(prefix="gattn-"))
    atexit.register(shutil.rmtree, out, ignore_errors=True)
    # Name the variant itself: a CPU-only torch would not pick `torch-cuda` from its parent.
    os.environ["LOCAL_KERNELS"] = f"{REPO_ID}={build(out)}"


def load_package():
    from kernels import get_kernel

    return get_kernel(REPO_ID, version=VERSION, trust_remote_code=True)


def forget_plans():
    """Clear the cached plans, so that each op's next call runs its checks, whatever earlier tests left."""
    gattn.ops.utils.plans.PLANS.clear()


def pretend_to_be(capability, monkeypatch):
    """The launches get that card's configs, whatever runs them."""
    monkeypatch.setattr(gattn.ops.utils.card, "card_of", lambda device: CARDS[capability])
    forget_plans()


@contextlib.contextmanager
def with_plans_of_its_own():
    """For a patch that changes what an op launches."""
    with mock.patch.dict(gattn.ops.utils.plans.PLANS, clear=True):
        yield


@contextlib.contextmanager
def without_gluon():
    """A context in which Hopper runs the portable kernels, with its own tilings."""
    reason = mock.patch.object(gattn.ops.utils.hopper, "why_card_lacks_gluon", lambda: "a test asks for it")
    with reason, with_plans_of_its_own():
        yield


@contextlib.contextmanager
def untested_triton(opt_in=""):
    """The installed Triton under a version that does not exist."""
    import triton  # not before the interpreter has been chosen

    gattn.ops.utils.hopper.warn_of_untested_release.cache_clear()
    version = mock.patch.object(triton, "__version__", "3.99.0")
    with version, mock.patch.dict(os.environ, GATTN_UNTESTED_TRITON=opt_in), with_plans_of_its_own():
        yield


if DEVICE == "cpu":
    gc.set_threshold(50_000)  # imports and the interpreter make many objects. On a GPU, garbage would hold its memory
    start_interpreter()
# kernel-builder runs the tests without tools/, and points LOCAL_KERNELS at its own build.
if (ROOT / "tools").is_dir():
    build_current_source()
gattn = load_package()
Card = gattn.ops.utils.card.Card
# A T4, an A100, an A10, an L40, an H100, a B200 and an RTX 5090.
CARDS = {
    card.capability: card
    for card in map(
        Card._make,
        [(75, 64, 40), (80, 163, 108), (86, 99, 72), (89, 99, 142), (90, 227, 132), (100, 227, 148), (120, 99, 170)],
    )
}
IS_HOPPER = DEVICE == "cuda" and torch.cuda.get_device_capability()[0] == 9
