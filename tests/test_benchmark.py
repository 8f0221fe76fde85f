"""The parts of the benchmark that a wrong figure could come from. Nothing here is timed."""

import sys

import pytest
import torch

import oracle
from cases import assert_close, converted, kda_case
from hc_cases import PARAMETERS, TOKEN_INPUTS, each_op, without_options
from support import ROOT

sys.path.insert(0, str(ROOT / "benchmarks"))


def test_its_reference_is_the_oracle():
    from kda.exact import exact_kda

    case = converted(kda_case(length=150, heads=1, K=16, V=24), lambda x: x.double().requires_grad_())
    leaves = [case[name] for name in ("q", "k", "v", "g", "beta")]
    actual = exact_kda(*(x[0, :, 0] for x in leaves), case["initial_state"][0, 0])
    expected = oracle.kda(**case)[0][0, :, 0]
    found, wanted = ((o, *torch.autograd.grad(o.square().sum(), leaves)) for o in (actual, expected))
    for pair in zip(found, wanted, strict=True):
        assert_close(*pair, 1e-10)


@pytest.mark.parametrize("wrong", [1.02, torch.nan])
def test_a_wrong_result_stops_it(wrong):
    from report import checked_error

    ones = torch.ones(3)
    with pytest.raises(AssertionError, match="gattn is wrong"):
        checked_error("gattn", [(ones, ones), (ones * wrong, ones)], 1e-2)


def test_tables_show_ratios_failures_and_gaps(tmp_path, monkeypatch):
    import report
    from kda import tables

    rows = {"gattn": {"forward_ms": 0.5}, "fla": {"forward_ms": 1.25}, "cuDNN": {"failure": "..."}}
    monkeypatch.setattr(report, "DOCUMENT", tmp_path / "page.md")
    report.DOCUMENT.write_text("before\n<!-- kda -->\nold\n<!-- /kda -->\nafter\n")
    report.write_document("kda", tables.markdown({"machine": "A card.", "rows": {"B1 T8192 H32, mixed": rows}}))
    lines = report.DOCUMENT.read_text().splitlines()
    assert lines[:3] + lines[-2:] == ["before", "<!-- kda -->", "A card.", "<!-- /kda -->", "after"]
    assert [cell.strip() for cell in lines[6].split("|")[1:-1]] == [
        "B1 T8192 H32, mixed",
        "0.500",
        "2.50×",
        "1.25",
        "failed",
        "",
    ]


@each_op
def test_its_hyper_connections_are_the_oracle(form):
    from hc import plain

    case = converted(without_options(form.case()), torch.Tensor.double)
    found = form.named(getattr(plain, form.op)(*(case[name] for name in TOKEN_INPUTS + PARAMETERS if name in case)))
    for name, expected in form.oracle(torch.float64, **case).items():
        assert_close(found[name], expected, 1e-10, name)


def test_hyper_connection_tables_show_the_lead_and_the_floor():
    from hc import tables

    rows = {"gattn": {"ms": 0.2}, "Eager": {"ms": 3.0}, "torch.compile": {"failure": "..."}, "Liger": {"ms": 0.5}}
    rate = 5 * 8192 * 4096 * 2 / 0.1e9  # TB/s at which pre's five passes take 0.1 ms
    lines = tables.markdown({"machine": "A card.", "copy_rate": rate, "rows": {"T8192 D4096, pre": rows}}).splitlines()
    cells = [cell.strip() for cell in lines[4].split("|")[1:-1]]
    assert cells == ["T8192 D4096, pre", "0.200", "2.50×", "3.00", "failed", "0.500", "", "50%"]
