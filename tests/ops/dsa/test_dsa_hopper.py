"""Sparse attention's Gluon kernels for Hopper: when they are chosen, and their results."""

import logging
import random

import pytest
import torch

from helpers.cases import assert_same_bits, between_nans, converted, misaligned, results
from helpers.dsa_cases import (
    ATTENTION,
    FEW,
    FP8_ATTENTION,
    LATENT,
    LOSS,
    MANY,
    check_dsa,
    integers,
    with_nan_in_unused_keys,
)
from helpers.isolated import passed_with_gluon_emulated
from helpers.support import DEVICE, IS_HOPPER, gattn, without_gluon

dsa, launch = gattn.ops.dsa, gattn.ops.utils.launch
on_hopper = pytest.mark.skipif(not IS_HOPPER, reason="needs a Hopper GPU")
each_kernel = pytest.mark.parametrize("H", [16, 128])


def case_of(Q, H, **options):
    return ATTENTION.case(Q, **{"N": 1024, "topk": 512, "H": H, "sink": True} | LATENT | options)


@pytest.fixture
def check(caplog):
    """`check_dsa` of the forward, on the path that is named."""

    def run(case, path="the Gluon kernel for Hopper"):
        launch.log_once.cache_clear()
        caplog.clear()
        with caplog.at_level(logging.INFO, "gattn"):
            found = check_dsa(ATTENTION, case, backward=False)
        assert f"Sparse attention's forward runs {path}" in caplog.text
        return found

    return run


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: case_of(2, 3), None),
        (lambda: case_of(2, 3, D=320, R=64, value_dim=256, dtype=torch.float16, page=16), None),
        (lambda: case_of(2, 3, D=512), None),
        (lambda: FP8_ATTENTION.case(1, D=512), None),
        (lambda: case_of(2, 3, value_dim=576), "values of 256 or 512"),
        (lambda: case_of(2, 3, D=544), "values of 256 or 512"),
        (lambda: case_of(2, 3, R=128), "values of 256 or 512"),
        (lambda: case_of(2, 3, dtype=torch.float32), "one 16-bit type"),
        (lambda: FP8_ATTENTION.case(2, dtype=torch.float16), "one 16-bit type"),
        (lambda: case_of(2, 3, scale=0.0), "a positive scale"),
        (lambda: converted(case_of(2, 3), misaligned), "aligned to 16 bytes"),
        (lambda: FP8_ATTENTION.case(2, D=512, page=3), "aligned to 16 bytes"),
    ],
)
def test_which_calls_they_take(make, reason):
    case = make()
    q, keys = dsa.common.heads.heads_of(case["q"]), dsa.common.keys.keys_of(case["kv"], case.get("k_rope"))
    found = dsa.attention.hopper.unmet_need(q, keys, case.get("scale", 0.1), case["value_dim"])
    assert found is None if reason is None else reason in found


@pytest.mark.skipif(DEVICE == "cuda", reason="needs the interpreter")
def test_the_backward_with_gluon_emulated():
    assert passed_with_gluon_emulated("tests/ops/dsa/test_dsa_hopper_backward.py") >= 19


@pytest.mark.skipif(DEVICE == "cuda", reason="needs the interpreter")
def test_the_dense_kernels_with_gluon_emulated():
    assert passed_with_gluon_emulated("tests/ops/dsa/test_dsa_hopper_expanded.py") >= 12


@on_hopper
@pytest.mark.parametrize(
    "sizes",
    [{"H": 128, "R": 64}, {"H": 65}, {"H": 96, "D": 512, "dtype": torch.float16}, {"H": 128, "D": 320, "R": 64}],
    ids=["deepseek_v32", "65 heads", "no rest in fp16", "narrow keys"],
)
def test_the_losss_target(sizes, caplog):
    """Lists from no key to nine steps, and more of them than programs."""
    case = LOSS.case(**{"Q": 400, "N": 1024, "topk": 530, "D": 576, "lse": True} | sizes)
    lengths = torch.randint(-60, 531, (400, 1), generator=torch.Generator().manual_seed(0)).to(DEVICE)
    case["indices"] = case["indices"].where(integers(range(530)) < lengths, -1)
    launch.log_once.cache_clear()
    with caplog.at_level(logging.INFO, "gattn"):
        found = check_dsa(LOSS, case, backward=False)
    assert "The loss's target runs the Gluon kernel for Hopper" in caplog.text
    for _ in range(10):
        assert_same_bits(results(LOSS, case, backward=False), found)


@on_hopper
@each_kernel
def test_the_portable_kernel_at_the_same_sizes(H, check):
    with without_gluon():
        check(case_of(MANY, H), "the portable kernel")


@on_hopper
@each_kernel
def test_a_persistent_program_takes_work_tiles_of_every_length(H, check):
    """From no key to nine steps, so that work tiles begin at every stage and phase of the pipeline."""
    case = case_of(1000, H)
    lengths = torch.randint(-60, 513, (1000, 1), generator=torch.Generator().manual_seed(0)).to(DEVICE)
    case["indices"] = case["indices"].where(integers(range(512)) < lengths, -1)
    found = check(case)
    for _ in range(20):
        assert_same_bits(results(ATTENTION, case, backward=False), found)


@on_hopper
@each_kernel
@pytest.mark.parametrize("Q", [FEW, 300])
@pytest.mark.parametrize("rise", [-300, 5, 30, 300, 1e12])
def test_logits_that_rise_or_fall_along_the_keys(H, Q, rise, check):
    """Within the threshold of the lazy rescaling, just past it at some steps, and far past it at each."""
    case = case_of(Q, H, indices=integers(range(512)).repeat(Q, 1))
    case["kv"][:512, 0], case["q"][:, ::3, 0] = integers(range(512)) // 4 / 128, rise * 576**0.5
    if rise == 1e12:  # fp32 leaves only ties, and one key breaks them
        case["kv"][511, 0] = 2
    check(case)


@on_hopper
@each_kernel
@pytest.mark.parametrize("Q", [FEW, 300])
def test_what_is_not_attended_may_hold_nan(H, Q, check):
    clean, poisoned = with_nan_in_unused_keys(case_of(Q, H))
    clean["indices"][1] = poisoned["indices"][1] = -1
    poisoned = converted(poisoned, between_nans)
    poisoned["q"][1] = torch.nan
    assert_same_bits(results(ATTENTION, poisoned, backward=False), check(clean))


@on_hopper
@each_kernel
def test_no_queries_indices_or_keys(H, check):
    case = case_of(FEW, H)
    check(case | {"indices": case["indices"][:, :0]})
    check(case | {"kv": case["kv"][:0]})
    check(case | {"q": case["q"][:0], "indices": case["indices"][:0]})


@on_hopper
@pytest.mark.parametrize("seed", range(24))
def test_random_calls(seed, check):
    choose = random.Random(seed)
    value_dim, rest = choose.choice([256, 512, 512]), choose.choice([0, 64])
    sizes = {"D": value_dim + rest, "R": choose.choice([0, rest]), "value_dim": value_dim, "seed": seed}
    keys = {"N": 1280, "page": choose.choice([None, 5, 64]), "topk": choose.choice([1, 63, 129, 700])}
    options = {"window": choose.choice([0, 130]), "sink": choose.random() < 0.5}
    options["dtype"] = choose.choice([torch.bfloat16, torch.float16])
    case = case_of(choose.choice([2, 9, 70, 400]), choose.choice([1, 16, 20, 33, 64, 100]), **sizes, **keys, **options)
    case["q"] = case["q"].transpose(0, 1).contiguous().transpose(0, 1) if choose.random() < 0.5 else case["q"]
    case["indices"] = choose.choice(
        [case["indices"], case["indices"].long(), None if options["window"] else case["indices"]]
    )
    check(case)
