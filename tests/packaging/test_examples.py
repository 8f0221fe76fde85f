"""The examples that import an installed gattn, run as a user runs them. With no GPU they get the reference."""

import os
import re
import sys
from pathlib import Path

import pytest

from helpers.isolated import run
from helpers.support import DEVICE, ROOT, gattn


@pytest.fixture
def run_python(tmp_path):
    (tmp_path / "gattn").symlink_to(Path(gattn.__file__).parent)
    import_path = os.pathsep.join([str(tmp_path), *filter(None, [os.environ.get("PYTHONPATH")])])
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": import_path, "GLOO_SOCKET_IFNAME": "lo"}
    return lambda *arguments: run(sys.executable, *arguments, cwd=tmp_path, env=environment)


def test_comba_solves_associative_recall(run_python):
    printed = run_python(ROOT / "examples" / "associative_recall.py")
    assert float(re.search(r"Solved. Token by token: (\S+)%", printed)[1]) >= 98.5


@pytest.mark.thorough
def test_context_parallel_step(run_python):
    ranks = "1" if DEVICE == "cuda" else "2"  # NCCL takes one rank for each card
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", ranks]
    printed = run_python(*launcher, ROOT / "examples" / "context_parallel.py")
    errors = re.search(r"output: (\S+), of the gradients: (\S+)", printed).groups()
    assert max(map(float, errors)) < (6e-3 if DEVICE == "cuda" else 1e-5)


@pytest.mark.thorough
def test_context_parallel_step_asks_for_torchrun(run_python):
    with pytest.raises(AssertionError, match="error: start it with torchrun"):
        run_python(ROOT / "examples" / "context_parallel.py")
