"""Ranks that share a model's batch get, between them, the losses and the gradients of one process."""

import sys

import pytest
import torch

from helpers import sharded_models
from helpers.isolated import run
from helpers.support import ROOT
from helpers.tiny_models import TOLERANCE, assert_same_gradients

pytestmark = pytest.mark.usefixtures("own_mapping", "no_interpreter")


@pytest.mark.early
@pytest.mark.parametrize(
    ("count", "backend"), [(2, "gloo"), (4, "gloo"), pytest.param(2, "nccl", marks=pytest.mark.gpu)]
)
def test_real_processes_match_one(count, backend, tmp_path):
    run(sys.executable, "-m", sharded_models.__name__, str(count), backend, tmp_path, cwd=ROOT / "tests")
    saved, failures = [torch.load(tmp_path / f"{rank}.pt", "cpu") for rank in range(count)], []
    for number, step in enumerate(sharded_models.steps(count)):
        (losses, gradients), expected = saved[0]["found"][number], saved[number % count]["expected"][number]
        try:
            torch.testing.assert_close(losses, expected[0], rtol=TOLERANCE, atol=1e-6)
            assert_same_gradients(gradients, expected[1])
        except AssertionError as error:
            failures.append(f"{step}: {error}")
    assert not failures, "\n".join(failures)

    assert all(each["refusals"] == saved[0]["refusals"] for each in saved)
    assert {name: message.split(":")[0].split(",")[0] for name, message in saved[0]["refusals"].items()} == {
        "a shorter batch": "the ranks disagree on the length of their shards",
        "a batch that pads to the same length": "the ranks disagree on the batch's length or tokens",
        "other tokens": "the ranks disagree on the batch's length or tokens",
        "other documents": "the ranks disagree on the documents' lengths",
        "a length that torch shards unevenly": "the ranks disagree on the length of their shards",
    }
