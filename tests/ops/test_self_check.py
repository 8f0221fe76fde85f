"""`gattn.self_check` and `python -m gattn` pass on the real kernels, and fail on planted ones."""

import contextvars
import importlib
import inspect
import math
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import triton

from helpers.support import DEVICE, IS_HOPPER, forget_plans, gattn, untested_triton, without_gluon

cases, compare = gattn.diagnostics.cases, gattn.diagnostics.compare


class Planted:
    """A kernel that runs, and then has one of its results spoilt."""

    def __init__(self, kernel, argument, spoil):
        self.kernel, self.position, self.spoil = kernel, kernel.arg_names.index(argument), spoil
        self.warmup = kernel.warmup  # for an op that precompiles

    def __getitem__(self, grid):
        def launch(*arguments, **options):
            self.kernel[grid](*arguments, **options)
            self.spoil(arguments[self.position])

        return launch


@pytest.fixture
def plant(monkeypatch):
    forget_plans()
    yield lambda module, name, *how: monkeypatch.setattr(module, name, Planted(getattr(module, name), *how))
    forget_plans()


def failures(report):
    return {outcome.name: outcome.failure for outcome in report.outcomes if not outcome.ok}


def command(tmp_path, *arguments, **variables):
    """`python -m gattn` in a new process, which has the interpreter as Triton ships it."""
    (tmp_path / "gattn").symlink_to(Path(gattn.__file__).parent)
    line = [sys.executable, "-m", "gattn", *arguments]
    return subprocess.run(line, cwd=tmp_path, env=os.environ | variables, capture_output=True, text=True)


@pytest.mark.early
def test_every_op_passes_and_is_printed(capsys):
    report = gattn.self_check()
    assert (report.ok, bool(report), failures(report)) == (True, True, {})
    printed = capsys.readouterr().out
    assert f"torch {torch.__version__}, Triton {triton.__version__}" in printed
    for outcome in report.outcomes:
        assert outcome.name in printed and f"outputs {outcome.output_error:.1e}" in printed
    assert "The backward runs " in printed and "Sparse attention's forward runs " in printed

    ops = {name for name in gattn.__all__ if ".ops." in getattr(getattr(gattn, name), "__module__", "")}
    ops = {name for name in ops if inspect.isfunction(getattr(gattn, name))} - {
        "build_cp_context",
        "is_batch_invariant",
        "set_batch_invariant",
    }
    assert ops <= {outcome.name.partition(",")[0] for outcome in report.outcomes}
    trained = {outcome.name.partition(",")[0] for outcome in report.outcomes if outcome.gradient_error}
    assert len(trained) == 14


@pytest.mark.parametrize(
    "spoil",
    [lambda x: x.mul_(1.02), lambda x: x.view(-1)[-1:].fill_(math.nan), lambda x: x.view(-1)[:1].fill_(math.inf)],
    ids=["2% off", "one NaN", "one inf"],
)
def test_a_wrong_forward_kernel_fails(spoil, plant, capsys):
    plant(gattn.ops.norm.kernels, "normalize_kernel", "y", spoil)
    draw = cases.Inputs(torch.bfloat16, has_fp8=True, interpreted=True)
    [case] = [each for each in cases.kda_cases(draw) if each.op is gattn.rms_norm_gated]
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(cases.FAMILIES, "kda", lambda draw: [case])
        report = gattn.self_check(["kda", "cp"])
    assert not report.ok and not report
    assert list(failures(report)) == ["rms_norm_gated"]
    assert "1 of 2 checks FAILED: rms_norm_gated" in capsys.readouterr().out


def test_a_wrong_backward_kernel_fails(plant):
    plant(gattn.ops.hc.mix, "mix_backward_kernel", "dy", lambda x: x.mul_(1.02))
    found = failures(gattn.self_check(["hc"]))
    assert list(found) == ["hc_post", "hc_post_pre"]
    assert all(failure.startswith("a gradient is wrong") for failure in found.values())


def test_a_wrong_gradient_of_gdns_fused_gate_fails_that_case_alone(plant):
    kernels = gattn.ops.common.scalar_gate.chunk_intra_bwd
    plant(kernels, "keys_backward_kernel", "d_A_log", lambda x: x is None or x.mul_(1.03))
    with without_gluon():
        assert list(failures(gattn.self_check(["gdn"]))) == ["chunk_gated_delta_rule, fused gate"]


@pytest.mark.skipif(not IS_HOPPER, reason="needs Hopper")
def test_a_wrong_gradient_of_the_fused_backward_fails(plant):
    kernels = importlib.import_module(".gradients_sm90", gattn.ops.fused.backward.__name__)
    plant(kernels, "fused_gradients_kernel", "results", lambda x: x.d_A_log is None or x.d_A_log.mul_(1.03))
    assert list(failures(gattn.self_check(["gdn"]))) == ["chunk_gated_delta_rule, fused gate"]


def test_a_kernel_that_raises_fails_and_the_rest_still_run(plant, capsys):
    plant(gattn.ops.cp.merge, "merge_kernel", "transitions", lambda _: 1 / 0)
    report = gattn.self_check(["cp", "comba"])
    assert list(failures(report)) == ["merge_summaries"] and len(report.outcomes) == 4
    assert "ZeroDivisionError: division by zero" in capsys.readouterr().out


def test_the_reference_is_never_a_planned_kernel(plant):
    """In fp32 under the interpreter, both calls have the same shapes, types and device."""
    plant(gattn.ops.norm.kernels, "normalize_kernel", "y", torch.Tensor.neg_)
    arguments = {"x": torch.randn(4, 32), "g": torch.randn(4, 32), "weight": None, "bias": None}
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(cases.FAMILIES, "kda", lambda draw: [cases.Case(gattn.rms_norm_gated, "", arguments)])
        assert gattn.self_check(["kda"]).outcomes[0].output_error == pytest.approx(2)


@pytest.mark.parametrize(
    ("found", "expected", "error"),
    [
        ([3.0, 4.5], [3.0, 4.0], 0.1),
        ([3.0, 4.5, -math.inf], [3.0, 4.0, -math.inf], 0.1),
        ([3.0, 4.0, 0.0], [3.0, 4.0, -math.inf], math.inf),
        ([3.0, 3.0], [3.0], math.inf),
        ([*range(9999), 10000], [*range(10000)], math.inf),
    ],
    ids=["finite", "masked", "mask missing", "shape", "one index"],
)
def test_the_error(found, expected, error):
    assert compare.relative_error(torch.tensor(found), torch.tensor(expected)) == pytest.approx(error)


@pytest.mark.parametrize(("dtype", "ok"), [(torch.float32, False), (torch.float16, True)])
def test_the_bound_goes_by_the_floating_inputs(dtype, ok):
    arguments = {"x": torch.ones(3, dtype=dtype), "indices": torch.arange(3)}
    case = gattn.diagnostics.cases.Case(lambda x, indices: 1.004 * x, "", arguments, reference=lambda x, indices: x)
    assert contextvars.Context().run(gattn.diagnostics.compare.check_case, case, torch.device(DEVICE)).ok == ok


def test_the_callers_modes_and_seed_do_not_matter():
    seed = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast(DEVICE), torch.device("meta"):
        report = gattn.self_check(["comba"])
    assert report.ok and report.outcomes[0].gradient_error > 0
    assert torch.equal(torch.get_rng_state(), seed)


@pytest.mark.parametrize(
    ("opt_in", "text"), [("", "(untested)"), ("1", "(untested, allowed by GATTN_UNTESTED_TRITON)")]
)
def test_it_says_when_triton_is_untested(opt_in, text, capsys):
    with untested_triton(opt_in):
        gattn.self_check(["cp"])
    assert f"Triton 3.99.0 {text}" in capsys.readouterr().out


@pytest.mark.parametrize(("families", "error"), [("kda", TypeError), ([], ValueError), (["kda", "mla"], ValueError)])
def test_bad_families(families, error, capsys):
    with pytest.raises(error, match="^families is"):
        gattn.self_check(families)
    assert capsys.readouterr().out == ""


@pytest.mark.early
def test_the_command_passes(tmp_path):
    result = command(tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.endswith("checks passed\n")


def test_the_command_fails_on_a_wrong_kernel(plant, monkeypatch):
    plant(gattn.ops.hc.mix, "mix_kernel", "out", torch.Tensor.zero_)
    monkeypatch.setattr(sys, "argv", ["gattn", "hc"])
    assert __import__(f"{gattn.__name__}.__main__", fromlist=["main"]).main() == 1


def test_with_no_gpu_and_no_interpreter_there_is_nothing_to_check(tmp_path, monkeypatch):
    result = command(tmp_path, TRITON_INTERPRET="0", CUDA_VISIBLE_DEVICES="")
    assert (result.returncode, result.stdout) == (2, "")
    assert "torch sees no CUDA GPU" in result.stderr and "Traceback" not in result.stderr
    monkeypatch.setattr(gattn.diagnostics.run, "INTERPRETED", False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(RuntimeError, match="^torch sees no CUDA GPU"):
        gattn.self_check()
