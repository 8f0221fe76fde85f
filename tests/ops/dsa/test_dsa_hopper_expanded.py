"""The expanded form's dense kernels in Gluon, on Hopper or with `--emulate-gluon`."""

import logging

import pytest
import torch

from helpers.cases import between_nans, check, converted, misaligned
from helpers.expanded_cases import WIDTHS, exact_attention, expanded_attention, expanded_case
from helpers.support import gattn, without_gluon

GLUON = "the Gluon kernel for Hopper"

pytestmark = pytest.mark.skipif(not gattn.ops.utils.hopper.has_gluon(), reason="needs Hopper, or --emulate-gluon")
indices_and_ranges = pytest.mark.parametrize("topk", [40, None], ids=["indices", "ranges"])


def case_of(name="deepseek_v32", **options):
    return expanded_case(**{"B": 1, "S": 70, "N": 90, "H": 3, "widths": WIDTHS[name], "sink": True} | options)


@pytest.fixture
def check_on(caplog):
    def run(path, case):
        gattn.ops.utils.launch.log_once.cache_clear()
        with caplog.at_level(logging.INFO, "gattn"):
            found = check(expanded_attention, exact_attention, case)
        assert f"The dense attention runs {path}" in caplog.text
        assert f"The dense attention's backward runs {path}" in caplog.text
        return found

    return run


@indices_and_ranges
@pytest.mark.parametrize("name", [name for name in WIDTHS if name != "odd"])
def test_every_models_widths(name, topk, check_on):
    check_on(GLUON, case_of(name, topk=topk))


@indices_and_ranges
def test_more_steps_than_two_turns_of_the_ring(topk, check_on):
    found = check_on(GLUON, case_of("axk2", B=2, S=530, N=590, H=2, topk=topk, dtype=torch.float16))
    assert not found["out"][:, 2].any() and not found["dq"][:, 2].any()  # that query has no key


@indices_and_ranges
def test_fp16_between_nans(topk, check_on):
    check_on(GLUON, converted(case_of(topk=topk, dtype=torch.float16, sink=False), between_nans))


def test_tiles_with_no_step(check_on):
    case = case_of(S=300, N=300, topk=None)
    found = check_on(GLUON, case | {"ends": case["ends"].where(case["ends"] < 100, 0)})
    assert not found["out"][:, 100:].any() and not found["dkv"][:, 100:].any()


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: case_of("odd"), "widths that are multiples of 64"),
        (lambda: case_of("axk2", dtype=torch.float32), "a 16-bit type"),
        (lambda: converted(case_of("axk2"), misaligned), "inputs aligned"),
    ],
)
def test_other_calls_take_the_portable_kernels(make, reason):
    configs, case = gattn.ops.dsa.expanded.configs, make()
    assert reason in configs.unmet_gluon_need(gattn.ops.dsa.common.arguments.Expanded(**case))


@pytest.mark.gpu
@indices_and_ranges
@pytest.mark.parametrize("name", ["deepseek_v32", "glm_moe_dsa"])
def test_the_portable_kernels_at_the_same_sizes(name, topk, check_on):
    with without_gluon():
        check_on("the portable kernel", case_of(name, B=2, S=700, N=777, H=3, topk=topk))
