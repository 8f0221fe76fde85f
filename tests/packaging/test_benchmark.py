"""The parts of the benchmark that a wrong figure could come from. Nothing here is timed."""

import itertools
import json
import os
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from unittest import mock
from xml.etree import ElementTree

import pytest
import torch

from helpers import oracle
from helpers.cases import assert_close, converted, results
from helpers.delta_rules import GDN, RULES
from helpers.hc_cases import PARAMETERS, TOKEN_INPUTS, each_op, without_options
from helpers.support import ROOT

sys.path.insert(0, str(ROOT / "benchmarks"))


@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize("rule", RULES.values(), ids=RULES)
def test_its_reference_is_the_oracle(rule, normalize):
    from kda.exact import exact_scan
    from kda.workloads import leaf_names

    case = converted(
        rule.case(length=150, heads=1, K=16, V=24, use_qk_l2norm_in_kernel=normalize),
        lambda x: x.double().requires_grad_(),
    )
    leaves = [case[name] for name in leaf_names(case)]
    actual, state = exact_scan(*(x[0, :, 0] for x in leaves), state=case["initial_state"][0, 0], normalize=normalize)
    expected, expected_state = rule.oracle(**case)
    assert_close(state, expected_state[0, 0], 1e-10)
    found, wanted = ((o, *torch.autograd.grad(o.square().sum(), leaves)) for o in (actual, expected[0, :, 0]))
    for pair in zip(found, wanted, strict=True):
        assert_close(*pair, 1e-10)


@pytest.mark.parametrize("normalize", [True, False])
def test_it_checks_a_whole_group_of_value_heads(normalize):
    from gdn.op_rows import expected_results, first_group
    from gdn.workloads import Case

    case = converted(GDN.case(2, 70, 2, 3, K=16, V=24, use_qk_l2norm_in_kernel=normalize), torch.Tensor.double)
    shape = Case(2, 70, 2, 6, normalize=normalize)
    inputs = {name: case[name] for name in ("q", "k", "v", "g", "beta", "use_qk_l2norm_in_kernel")}
    wanted = results(GDN.oracle, inputs, upstream={"out": case["v"]})
    for found, expected in zip(expected_results(shape, inputs, case["v"]), wanted.values(), strict=True):
        assert_close(found, first_group(expected, shape), 1e-10)


class OnTheCPU(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return function(*args, **{name: "cpu" if name == "device" else x for name, x in (kwargs or {}).items()})


@pytest.fixture
def untimed(monkeypatch):
    """Op jobs on the CPU, with oracles in place of the packages. Every call takes 1 ms and 2 MiB."""
    import gdn.contenders
    import kda.contenders
    import kda.op_rows

    def oracle_of(name, form, family):
        (rule,) = (rule for rule in RULES.values() if rule.oracle.__name__.endswith(family))
        return lambda **inputs: rule.oracle(**converted(inputs, torch.Tensor.double))

    def packed(q, k, v, alpha, beta, cu_seqlens, max_seqlen, **options):
        """FlashInfer's signature, and its workspace."""
        assert alpha.dtype == beta.dtype == torch.float32 and max_seqlen == cu_seqlens.diff().max()
        workspaces["this case's"] = torch.empty(2**20, dtype=torch.uint8)
        tokens = {"q": q, "k": k, "v": v, "g": alpha.log(), "beta": beta}
        return gated(**{name: x[None] for name, x in tokens.items()}, cu_seqlens=cu_seqlens, **options)[0][0]

    gated, workspaces = oracle_of("", "chunk", "gated_delta_rule"), {"an earlier case's": torch.empty(2**20)}
    monkeypatch.setitem(sys.modules, "flash_qla", SimpleNamespace(chunk_gated_delta_rule=gated))
    monkeypatch.setitem(sys.modules, "flashinfer.gdn_prefill", SimpleNamespace(chunk_gated_delta_rule=packed))
    monkeypatch.setitem(sys.modules, "flashinfer.utils", SimpleNamespace(_cache_buf=workspaces))
    for module in (gdn.contenders, kda.contenders):
        monkeypatch.setattr(module, "delta_op", oracle_of)
    monkeypatch.setattr(kda.op_rows, "kernel_times", lambda call: (call(), {"a kernel": 1.0})[1])
    monkeypatch.setattr(kda.op_rows, "peak_memory", lambda call: (9.0, 2.0))
    monkeypatch.setattr(kda.op_rows, "kept_memory", lambda forward, inputs: 1.0)
    with OnTheCPU():
        yield


@pytest.mark.parametrize("in_op", [False, True])
@pytest.mark.parametrize("name", ["gattn", "FlashInfer", "FlashQLA", "gattn's Comba"])
def test_each_contender_is_given_the_same_gated_delta_rule(name, in_op, untimed):
    from gdn import contenders, op_rows, workloads

    (contender,) = (each for each in contenders.CONTENDERS if each.name == name)
    case = workloads.Case(2, 20, 2, 4, 16, 24, normalize=in_op, forward_only=in_op)
    row = op_rows.chunk_row(contender, case)
    assert row["output_error"] < 1e-5 and row["forward_mib"] == (3 if name == "FlashInfer" else 2)
    trained = name != "FlashInfer" and not in_op
    assert ("training_ms" in row) == trained and (not trained or row["gradient_error"] < 4e-3)
    assert op_rows.chunk_row(contender, case, compile_only=True) == {}


@pytest.mark.parametrize(
    "shape", [{}, {"family": "comba"}, {"normalize": False, "forward_only": True}, {"forward_only": True}], ids=str
)
def test_kda_is_checked_on_each_kind_of_case(shape, untimed):
    from kda import contenders, op_rows, workloads

    case = workloads.Case("Small", 1, (9, 20), 2, head_size=24, **shape)
    row = op_rows.chunk_row(contenders.CONTENDERS[0], case, "mixed")
    assert row["output_error"] < 1e-10 and ("training_ms" in row) != case.forward_only


@pytest.mark.gpu
def test_kept_memory_counts_saved_inputs_and_intermediates_once():
    from timing import kept_memory

    x, y, unsaved = (torch.ones(2**18, device="cuda", requires_grad=True) for _ in range(3))  # 1 MiB each
    assert kept_memory(lambda: (x * y) * x + unsaved, [x, y, unsaved]) == 3


def test_fla_keeps_its_calls_to_itself():
    import kda.contenders  # noqa: F401

    assert os.environ["FLA_FLASH_KDA"] == os.environ["FLA_FLASH_QLA"] == "0"


def table_cells(markdown):
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in markdown.splitlines()]


def test_the_gated_delta_rule_is_held_to_each_cases_best_peer():
    from gdn import tables

    def forward_table(times):
        rows = {case: {name: {"forward_ms": ms} for name, ms in row.items()} for case, row in times.items()}
        rows["b"]["FlashInfer"] = {"failure": "..."}
        return table_cells(tables.forward_table({"rows": rows}, "", ["a", "b"]))[2:]

    times = {
        "a": {"gattn": 1.0, "fla": 3.0, "FlashInfer": 0.5, "FlashQLA": 2.0, "gattn's Comba": 0.25},
        "b": {"gattn": 1.0, "fla": 12.0, "FlashQLA": 8.0, "gattn's Comba": 1.0},
    }
    assert forward_table(times) == [
        ["a", "1.00", "0.50×", "3.00×", "3.00", "0.500", "2.00", "0.250", "2.00×"],
        ["b", "1.00", "8.00×", "12.00×", "12.0", "failed", "8.00", "1.00", "8.00×"],
        ["Geometric mean", "", "2.00×", "6.00×", "", "", "", "", "4.00×"],
    ]
    assert forward_table(times | {"b": {"gattn": 1.0}})[-1] == ["Geometric mean", *[""] * 8]


def test_the_kernel_table_has_those_that_training_does_not_run():
    from kda.tables import kernel_table

    row = {"forward_kernels": {"fused": 1.0}, "training_kernels": {"scan": 2.0}}
    found = table_cells(kernel_table({"rows": {"a": {"gattn": row}}}, "a"))[2:]
    assert found == [["`fused`", "1.000", ""], ["`scan`", "", "2.000"]]


@pytest.mark.parametrize("family", ["kda", "gdn", "comba"])
def test_a_run_of_the_ops_keeps_the_other_tables_under_their_own_machine(family, tmp_path, monkeypatch):
    import compare
    import report

    monkeypatch.setattr(report, "DOCUMENT", Path(shutil.copy(report.DOCUMENT, tmp_path)))
    monkeypatch.setattr(compare.headlines, "write_pages", lambda: None)

    def written(machine, ms, only_ops):
        rows = {case: {"gattn": {"forward_ms": ms, "replay_ms": ms}} for case, _ in compare.matching_jobs(family, "")}
        compare.show({family: results_of(rows) | {"machine": machine, "only_ops": only_ops}}, write_docs=True)
        return report.between_marks(family).findall(report.DOCUMENT.read_text())[0]

    whole = written("The first card.", 1.25, False)
    for machine, ms in [("The second card.", 2.25), ("The third card.", 3.25)]:
        new, old = written(machine, ms, True).split(f"{report.EARLIER}The first card.")
        assert new.startswith(machine) and "1.25" not in new and "Decode" not in new and "1.25" in old
        assert new.rstrip().replace(machine, "The first card.").replace(str(ms), "1.25") + old == whole
    assert written("The first card.", 1.25, False) == whole


def test_workers_share_out_the_jobs_and_outlive_a_failure(tmp_path, monkeypatch, capsys):
    import precompile

    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    done = []

    def job(index):
        return lambda compile_only: done.append((index, compile_only)) or 1 / index

    families = {"a": {(str(i), "peer"): job(i) for i in (0, 1, 2)}, "b": {("3", "peer"): job(3)}}
    for _ in range(2):
        precompile.work(families, tmp_path)
    assert done == [(0, True), (3, True), (1, True), (2, True)] and "a, 0: peer" in capsys.readouterr().err


def test_qwen_tables_give_each_peers_ratio():
    from gdn import tables
    from gdn.workloads import MODEL

    row = {"gattn": {"training_ms": 100.0, "training_gib": 2.0}, "fla installed": {"training_ms": 150.0}}
    lines = tables.markdown({"machine": "A card.", "rows": {MODEL: row | {"fla throughout": {"failure": "..."}}}})
    cells = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines.splitlines()]
    assert ["Training on 8,192", "100", "150 (1.50×)", "failed", "2.00", "", "failed"] in cells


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
    rows["fla, g ≥ −5"] = {"forward_ms": 1.0}
    monkeypatch.setattr(report, "DOCUMENT", tmp_path / "page.md")
    report.DOCUMENT.write_text("before\n<!-- kda -->\nold\n<!-- /kda -->\nafter\n")
    report.write_document("kda", tables.markdown({"machine": "A card.", "rows": {"B1 T8192 H32, mixed": rows}}))
    lines = report.DOCUMENT.read_text().splitlines()
    assert lines[:3] + lines[-2:] == ["before", "<!-- kda -->", "A card.", "<!-- /kda -->", "after"]
    assert [cell.strip() for cell in lines[6].split("|")[1:-1]] == [
        "B1 T8192 H32, mixed",
        "0.500",
        "2.00×",
        "2.50×",
        "1.25",
        "failed",
        "",
        "1.00",
    ]


def test_the_projection_charges_a_rank_for_what_it_receives():
    from cp import tables

    row = {"forward_ms": 1.0, "rank_forward_ms": 1.5, "training_ms": 4.0, "rank_training_ms": 5.0}
    row |= {"forward_bytes": 4 * 2**20, "backward_bytes": 2 * 2**20}
    lines = tables.markdown({"machine": "A card.", "rows": {"KDA, 64 ranks": {"gattn": row}}}).splitlines()
    cells = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]
    # 378 MiB take 0.99 ms at 400 GB/s and 7.93 ms at 50, so 256 ms become 5.99 and 12.93.
    assert ["KDA, 64 ranks, forward + backward", "4.00", "5.00", "6", "378", "42.7×", "19.8×"] in cells


@each_op
def test_its_hyper_connections_are_the_oracle(form):
    from hc import plain

    case = converted(without_options(form.case()), torch.Tensor.double)
    found = form.named(getattr(plain, form.op)(*(case[name] for name in TOKEN_INPUTS + PARAMETERS if name in case)))
    for name, expected in form.oracle(torch.float64, **case).items():
        assert_close(found[name], expected, 1e-10, name)


def test_the_backward_of_post_is_timed_without_its_forward():
    from hc import contenders, plain, workloads

    y, x, post, comb = (torch.randn(3, *shape, dtype=torch.float64) for shape in [(8,), (4, 8), (4,), (4, 4)])
    forward = mock.Mock(wraps=plain.hc_post)
    call = contenders.post_backward(forward, workloads.Inputs(y, x, post, comb, None, None, None))
    for _ in range(2):
        assert_close(call()[1], comb @ x.roll(1, 2), 1e-10)
    assert forward.call_count == 1


def test_hyper_connection_tables_show_the_lead_and_the_floor():
    from hc import tables

    rows = {"gattn": {"ms": 0.2}, "Eager": {"ms": 3.0}, "torch.compile": {"failure": "..."}, "Liger": {"ms": 0.5}}
    rate = 5 * 8192 * 4096 * 2 / 0.1e9  # TB/s at which pre's five passes take 0.1 ms
    lines = tables.markdown({"machine": "A card.", "copy_rate": rate, "rows": {"T8192 D4096, pre": rows}}).splitlines()
    cells = [cell.strip() for cell in lines[4].split("|")[1:-1]]
    assert cells == ["T8192 D4096, pre", "0.200", "2.50×", "3.00", "failed", "0.500", "", "", "50%"]


def small_dsa_case(name):
    """A case of the benchmark at a small size, with its inputs, and the same in fp64."""
    from dsa.workloads import CASES, dsa_inputs

    (case,) = (case for case in CASES if case.name == name)
    sizes = {"queries": 40, "keys": 128, "topk": 16, "index_heads": 2, "heads": 3, "width": 24, "value_dim": 16}
    case = case._replace(**sizes, window=case.window // 16)
    inputs = dsa_inputs(case, "cpu")
    floats = {name: x.double() for name, x in inputs.items() if torch.is_tensor(x) and x.is_floating_point()}
    return case, inputs, inputs | floats


@pytest.mark.parametrize(
    "name", ["Indexer fp8 H64", "Attention V4", "Decode Q64 paged, attention", "Loss forward", "Loss forward, no lse"]
)
def test_its_dsa_is_the_oracle(name):
    from dsa import plain

    case, _, exact = small_dsa_case(name)
    torch.testing.assert_close(getattr(plain, case.op)(**exact), getattr(oracle, case.op)(**exact), rtol=0, atol=1e-10)


def test_its_paged_indexer_selects_the_oracles_best():
    from dsa import plain

    _, _, exact = small_dsa_case("Decode Q64 paged, indexer_topk fp8")
    topk = exact.pop("topk")
    logits = oracle.indexer_logits(**exact)
    chosen = logits.gather(1, plain.indexer_topk(topk, **exact))  # by score, since torch.topk breaks ties in any way
    assert torch.equal(chosen.sort(descending=True).values, logits.topk(topk).values)


def test_dsa_topk_indices_are_distinct_and_before_the_window():
    _, inputs, _ = small_dsa_case("Attention V4")
    ascending = inputs["indices"].sort().values
    assert (ascending.diff() > 0).all() and (ascending >= 0).all() and (ascending < inputs["starts"][:, None]).all()
    assert not torch.equal(ascending, inputs["indices"])
    assert inputs["starts"].tolist() == list(range(81, 121)) and inputs["ends"].tolist() == list(range(89, 129))


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("Indexer fp8 H64", lambda row: row.mul_(1.1)),
        ("Indexer bf16 H64", lambda row: row[-1].zero_()),  # outside the range
        ("Indexer bf16 H64", lambda row: row[0].fill_(-torch.inf)),
        ("Top-k of fp32", lambda row: row[0].copy_(row[1])),
        ("indexer_topk fp8", lambda row: row[0].copy_(row[1])),
        ("indexer_topk fp8", lambda row: row[0].fill_(-1)),
        ("indexer_topk fp8", lambda row: row[0].fill_(127)),  # outside the range
        ("Decode Q64 paged, indexer_topk fp8", lambda row: row[0].fill_(min({*range(17)} - {*row.tolist()}))),
        ("Decode Q64 paged, attention", lambda row: row.mul_(1.1)),
        ("Attention V4", lambda row: row[0, 0].fill_(torch.nan)),
        ("Loss forward", lambda row: row.mul_(1.1)),
    ],
)
def test_one_wrong_query_stops_dsa(name, spoil):
    from dsa import checks, plain

    case, inputs, exact = small_dsa_case(name)
    output = getattr(plain, case.op)(**exact)
    assert checks.output_error("gattn", case, inputs, output) < 1e-10
    spoil(output[0])
    with pytest.raises(AssertionError, match="gattn is wrong"):
        checks.output_error("gattn", case, inputs, output)


@pytest.mark.parametrize("wrong", range(3))
@pytest.mark.parametrize("name", ["Backward V4", "Loss forward + backward"])
def test_each_wrong_gradient_stops_dsa(name, wrong):
    from dsa import checks, plain

    case, inputs, exact = small_dsa_case(name)
    leaves = [exact[leaf].requires_grad_() for leaf in checks.leaf_names(case, inputs)]
    output = getattr(plain, case.op)(**exact)

    def error(factor):
        def gradients(d_out):
            found = list(torch.autograd.grad(output, leaves, d_out, retain_graph=True))
            found[wrong] = found[wrong] * factor
            return found

        return checks.gradient_error("gattn", case, inputs, gradients, torch.randn_like(output))

    assert error(1) < 1e-10
    with pytest.raises(AssertionError, match="gattn is wrong"):
        error(1.02)


def test_dsa_tables_show_the_lead_and_the_rates():
    from dsa import tables

    rows = {
        "Indexer fp8 H64": {"gattn": {"ms": 2.0}, "DeepGEMM": {"ms": 2.13}},
        "Attention H128": {"gattn": {"ms": 8.04}, "FlashMLA": {"ms": 4.02}},
        "Backward H128": {"gattn": {"ms": 50.0}},
        "Decode Q1, attention": {"gattn": {"ms": 0.01}, "torch.compile": {"failure": "..."}},
    }
    lines = tables.markdown({"machine": "A card.", "rows": rows}).splitlines()
    cells = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]
    assert ["Indexer fp8 H64", "2.00", "1.06×", "DeepGEMM", "2.13", "1,031", "968"] in cells
    assert ["Attention H128", "8.04", "0.50×", "FlashMLA", "4.02", "291", "581"] in cells
    assert ["Backward H128", "50.0", "", "cuDNN", "", "118", ""] in cells
    assert ["Decode Q1, attention", "10.0", "", "torch.compile", "failed"] in cells


def test_model_tables_give_a_ratio_only_where_both_ran():
    from models import tables

    rows = {
        "deepseek_v32, prefill, 8,192": {"gattn": {"ms": 30.0, "gib": 5.0}, "stock": {"ms": 90.0, "gib": 52.0}},
        "deepseek_v32, prefill, 16,384": {"gattn": {"ms": 70.0, "gib": 7.0}, "stock": {"ms": "out of memory"}},
    }
    lines = tables.markdown({"machine": "A card.", "rows": rows}).splitlines()
    cells = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]
    assert ["deepseek_v32, prefill, 8,192", "30.0", "90.0", "3.00×", "5.00", "52.0", "10.40×"] in cells
    assert ["deepseek_v32, prefill, 16,384", "70.0", "out of memory", "", "7.00", "", ""] in cells


def test_wall_times_are_taken_before_the_profiler_runs():
    import compare

    queue = compare.in_order({family: compare.matching_jobs(family, "gattn") for family in ("comba", "kda", "models")})
    names = [getattr(job, "func", job).__name__ for *_, job in queue]
    first = list(itertools.takewhile({"model_row", "decode_row", "eager_row"}.__contains__, names))
    assert len(set(first)) == 3 and not set(first) & set(names[len(first) :])


def results_of(rows):
    """On a card of round rates."""
    return {"machine": "One NVIDIA card (made up).", "copy_rate": 4.0, "product_rate": 800.0, "rows": rows}


def every_job_timed(family):
    import compare

    times = dict.fromkeys(("ms", "forward_ms", "training_ms", "replay_ms"), 1.5)
    return results_of({case: {"gattn": times} for case, _ in compare.matching_jobs(family, "gattn")})


def overview_of(family, rows):
    import overview

    return overview.read_family(family, results_of(rows))


@pytest.mark.parametrize("family", ["dsa", "gdn", "comba", "kda", "hc"])
def test_the_overview_finds_each_of_its_ops_among_the_jobs(family):
    import overview

    found = overview.read_family(family, every_job_timed(family))
    assert [row.label for row in found] == [op.label for op in overview.OPS[family]]
    assert all(row.gattn == 1.5 and row.peer is None and row.floor > 0 for row in found)


def test_the_overview_marks_a_peer_that_is_not_the_fastest_known():
    row = {"gattn": {"ms": 1.0}, "peer": {"ms": 2.0}}
    found = overview_of(
        "dsa", {"Indexer fp8 H64": row, "Top-k of fp32": row, "indexer_topk fp8": {"gattn": {"ms": 1.0}}}
    )
    assert [times.captions[1] for times in found] == ["2.00 peer", "2.00 peer †", "no peer in this run †"]


def test_the_overview_takes_the_fastest_peer_that_ran():
    row = {"gattn": {"training_ms": 2.0}, "fla": {"training_ms": 5.0}, "FlashKDA": {"training_mib": 1.0}}
    for cudnn, peer in [({"training_ms": 1.25}, (1.25, "cuDNN")), ({"failure": "..."}, (5, "fla"))]:
        (found,) = overview_of("kda", {"B1 T8192 H32, mixed": row | {"cuDNN": cudnn}})
        assert (found.gattn, found.peer) == (2, peer)


def test_gattns_own_comba_is_no_peer_in_the_overview():
    row = {name: {"forward_ms": ms} for name, ms in [("gattn", 1.0), ("gattn's Comba", 1.5), ("FlashInfer", 2.0)]}
    assert [found.peer for found in overview_of("gdn", {"B1 T8192 H32": row})] == [(2, "FlashInfer")]


@pytest.mark.parametrize(
    ("family", "case", "measure", "floor"),
    [
        ("kda", "B1 T8192 H32, mixed", "forward_ms", 0.101),  # 403 MB
        ("kda", "Decode B128 H32", "replay_ms", 0.136),  # 537 MB of states, and 6 of the rest
        ("gdn", "B1 T8192 H32", "forward_ms", 0.0675),  # 270 MB
        ("hc", "T8192 D4096, post", "ms", 0.151),  # 604 MB
        ("dsa", "Top-k of fp32", "ms", 0.143),  # 570 MB
        ("dsa", "Attention H128", "ms", 2.92),  # 2.34 TFLOP
        ("dsa", "Indexer fp8 H64", "ms", 1.29),  # 2.06 TFLOP, at twice the rate
    ],
)
def test_the_floor_is_the_longer_of_the_copies_and_the_matmuls(family, case, measure, floor):
    (found,) = overview_of(family, {case: {"gattn": {measure: 1.0}}})
    assert found.floor == pytest.approx(floor, rel=5e-3)


@pytest.mark.skipif(not find_spec("matplotlib"), reason="needs matplotlib")
def test_write_docs_draws_the_overview_only_from_all_its_families(tmp_path, monkeypatch, capsys):
    import compare
    import overview
    import report

    monkeypatch.setattr(report, "DOCUMENT", Path(shutil.copy(report.DOCUMENT, tmp_path)))
    monkeypatch.setattr(overview, "PLOT", tmp_path / "overview.svg")
    monkeypatch.setattr(
        compare.headlines, "PAGES", [Path(shutil.copy(page, tmp_path)) for page in compare.headlines.PAGES]
    )
    files = [tmp_path / f"{family}.json" for family in overview.OPS]
    for path in files:
        path.write_text(json.dumps({path.stem: every_job_timed(path.stem)}))

    def write_docs(paths):
        monkeypatch.setattr(sys, "argv", ["compare.py", "--write-docs", "--reuse", *map(str, paths)])
        compare.main()

    write_docs(files[1:])
    assert not overview.PLOT.exists() and f"it also needs {files[0].stem}" in capsys.readouterr().out
    write_docs(files)
    texts = [element.text for element in ElementTree.parse(overview.PLOT).findall(".//{*}text")]
    assert texts.count("1.50") == sum(map(len, overview.OPS.values())) and "KDA, on one card" in texts
