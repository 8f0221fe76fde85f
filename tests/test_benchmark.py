"""The parts of the benchmark that a wrong figure could come from. Nothing here is timed."""

import sys

import pytest
import torch

import oracle
from cases import assert_close, converted, kda_case
from support import ROOT

sys.path.insert(0, str(ROOT / "benchmarks"))


def test_its_reference_is_the_oracle():
    from exact import exact_kda

    case = converted(kda_case(length=150, heads=1, K=16, V=24), lambda x: x.double().requires_grad_())
    leaves = [case[name] for name in ("q", "k", "v", "g", "beta")]
    actual = exact_kda(*(x[0, :, 0] for x in leaves), case["initial_state"][0, 0])
    expected = oracle.kda(**case)[0][0, :, 0]
    found, wanted = ((o, *torch.autograd.grad(o.square().sum(), leaves)) for o in (actual, expected))
    for pair in zip(found, wanted, strict=True):
        assert_close(*pair, 1e-10)


@pytest.mark.parametrize("wrong", [1.02, torch.nan])
def test_a_wrong_result_stops_it(wrong):
    from op_rows import checked_error

    ones = torch.ones(3)
    with pytest.raises(AssertionError, match="gattn is wrong"):
        checked_error("gattn", [(ones, ones), (ones * wrong, ones)], 1e-2)


def test_tables_show_ratios_failures_and_gaps(tmp_path, monkeypatch):
    import tables

    rows = {"gattn": {"forward_ms": 0.5}, "fla": {"forward_ms": 1.25}, "cuDNN": {"failure": "..."}}
    monkeypatch.setattr(tables, "DOCUMENT", tmp_path / "page.md")
    tables.DOCUMENT.write_text("before\n<!-- results -->\nold\n<!-- /results -->\nafter\n")
    tables.write_document({"machine": "A card.", "rows": {"B1 T8192 H32, mixed": rows}})
    lines = tables.DOCUMENT.read_text().splitlines()
    assert lines[:3] + lines[-2:] == ["before", "<!-- results -->", "A card.", "<!-- /results -->", "after"]
    assert [cell.strip() for cell in lines[6].split("|")[1:-1]] == [
        "B1 T8192 H32, mixed",
        "0.500",
        "2.50×",
        "1.25",
        "failed",
        "",
    ]
