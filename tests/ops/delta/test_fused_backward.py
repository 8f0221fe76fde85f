"""The fused backward, on Hopper or with `--emulate-gluon`. test_fused.py has its segments, beside the forward's."""

import pytest
import torch

from helpers.cases import (
    BOUNDS,
    assert_close,
    assert_same_bits,
    converted,
    misaligned,
    relative_error,
    remembering,
    results,
    shifted,
)
from helpers.delta_calls import FUSED, GDN_FUSED
from helpers.delta_rules import COMBA, GDN, KDA, each_rule
from helpers.support import DEVICE, IS_HOPPER, gattn, without_gluon

launches = gattn.ops.fused.backward.launches
ON_GPU = DEVICE == "cuda"
GRADIENT_BOUND = BOUNDS[torch.bfloat16][1]
NO_STATES = {"initial_state": None, "output_final_state": False}
thorough = pytest.mark.thorough


@pytest.fixture(autouse=True)
def takes_the_fused_backward(request, monkeypatch):
    if not (IS_HOPPER or request.config.option.emulate_gluon):
        pytest.skip("needs a Hopper GPU, or --emulate-gluon")
    calls, gradients = [], launches.FusedBackward.gradients
    monkeypatch.setattr(launches.FusedBackward, "gradients", lambda self: calls.append(1) or gradients(self))
    yield
    assert calls


def packed_case(rule, lengths, **options):
    """On a GPU it shares its compiled kernels with test_fused.py's."""
    size = 128 if ON_GPU else 64
    return rule.case(lengths=lengths, **{"heads": 2, "K": size, "V": size} | options)


@each_rule
def test_small_and_zero_betas_get_their_gradients(rule):
    """They are checked apart, since the others' would hide them."""
    case = packed_case(rule, [100, 9])
    for first, factor in enumerate([0, 1e-7, 1e-3, 0.1]):
        case["beta"][:, first::5] *= factor
    found, expected = rule.check(case), results(rule.oracle, converted(case, torch.Tensor.double))
    for first in range(5):
        assert_close(found["dbeta"][:, first::5], expected["dbeta"][:, first::5], GRADIENT_BOUND, f"dbeta {first}")
    assert not found["dv"][:, ::5].any()


@each_rule
def test_a_gate_that_clears_the_state_has_no_gradient_and_a_strong_one_is_accurate(rule):
    case = packed_case(rule, [100, 9])
    case["g"] = case["g"] - 12
    case["g"][:, 3::7] = -torch.inf
    assert not rule.check(case)["dg"][:, 3::7].any()


@pytest.mark.parametrize(
    ("rule", "options"),
    [
        (KDA, {"group": 2}),
        pytest.param(KDA, {"group": 5, "K": 64, "V": 16}, marks=thorough),
        pytest.param(KDA, {"K": 96, "V": 192, "heads": 1}, marks=thorough),
        (GDN, {"group": 6, "heads": 1}),
        pytest.param(GDN, {"group": 3, "V": 256}, marks=thorough),
        (COMBA, {"group": 2, "K": 96, "V": 144, "heads": 1}),
        pytest.param(COMBA, {"group": 5, "K": 64, "V": 64, "heads": 1}, marks=thorough),
    ],
    ids=["kda, 2", "kda, 5", "kda, wide", "gdn, 6", "gdn, 3, wide", "comba, 2, wide", "comba, 5"],
)
def test_groups_and_tiles_of_values(rule, options):
    """Up to four heads, dq and dk are carried in bf16. Three or four tiles of values wrap around their ring."""
    rule.check(packed_case(rule, [70, 9], **options))


@pytest.mark.parametrize("rule", [KDA, GDN], ids=["kda", "gdn"])
def test_a_programs_share_of_the_tiles_changes_no_bit(rule, monkeypatch):
    """With one SM, each program takes as many tiles as it can, and there are unused chunk indices among them."""
    case = packed_case(rule, [65, 0, 0, 64, 3] + ([0, 700, 1] * 4 if ON_GPU else []))
    expected = rule.check(case)
    card = gattn.ops.utils.card.current_card()._replace(multiprocessors=1)
    monkeypatch.setattr(launches, "current_card", lambda: card)
    gattn.ops.utils.plans.PLANS.clear()
    assert_same_bits(results(rule.chunk, case), expected)


@pytest.mark.parametrize(
    ("rule", "options"),
    [(KDA, FUSED), pytest.param(KDA, FUSED | {"lower_bound": -5.0}, marks=thorough), (GDN, GDN_FUSED)],
    ids=["kda", "kda, bounded", "gdn"],
)
def test_fused_gates_of_joined_documents(rule, options, monkeypatch):
    """KDA's gates are made again for the backward, with their resets."""
    monkeypatch.setattr(gattn.ops.delta.joining, "NEVER_JOINED", 2)
    rule.check(packed_case(rule, [9, 20, 0, 3, 40, 1] if ON_GPU else [9, 20, 0, 3], **options | NO_STATES))


@pytest.mark.parametrize("rule", [KDA, pytest.param(GDN, marks=thorough)], ids=["kda", "gdn"])
def test_misaligned_gradients_and_saved_tensors_change_no_bit(rule):
    case = packed_case(rule, [70, 9])
    expected = results(rule.chunk, case)

    def with_misaligned_gradient(**arguments):
        o, state = rule.chunk(**arguments)
        o.register_hook(misaligned)
        return o, state

    assert_same_bits(results(with_misaligned_gradient, case), expected)
    if rule is KDA:  # a rule that keeps no terms then takes the portable backward
        with torch.autograd.graph.saved_tensors_hooks(shifted, lambda x: x):
            assert_same_bits(results(rule.chunk, case), expected)


@pytest.mark.gpu
@each_rule
def test_a_long_memory_is_about_as_accurate_as_with_the_portable_kernels(rule):
    case = remembering(packed_case(rule, [1000, 1000, 1000, 1000]))
    expected, fused = results(rule.oracle, converted(case, torch.Tensor.double)), results(rule.chunk, case)
    with without_gluon():
        portable = results(rule.chunk, case)
    errors = {name: (relative_error(fused[name], x), relative_error(portable[name], x)) for name, x in expected.items()}
    assert all(ours < 1.6 * theirs for ours, theirs in errors.values()), errors
