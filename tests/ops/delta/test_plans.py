"""Repeated decode calls and eager training take short paths. They must give what the ops give."""

from unittest import mock

import pytest
import torch

from helpers import oracle
from helpers.cases import (
    assert_close,
    assert_same_bits,
    conv_case,
    converted,
    fused_slice,
    kda_case,
    misaligned,
    named_outputs,
    norm_case,
    results,
    time_innermost,
)
from helpers.delta_calls import CALLS
from helpers.delta_rules import COMBA, GDN, KDA
from helpers.promises import RecordOps
from helpers.support import DEVICE, forget_plans, gattn

plans = gattn.ops.utils.plans


@pytest.fixture(autouse=True)
def no_plans():
    forget_plans()


def small_case(**options):
    return kda_case(2, 2, 1, K=16, V=16, **options)


@pytest.mark.parametrize("name", ["recurrent", "pool", "comba pool", "recurrent gdn", "gdn pool", "update"])
def test_later_calls_skip_the_op_and_match_it(name, monkeypatch):
    function, make, _ = CALLS[name]
    cases = [converted(make(), lambda x, factor=factor: x * factor) for factor in (1, 0.5, 0.25)]
    with RecordOps() as recorded:
        expected = [results(function, case, backward=False) for case in cases]
    assert len(recorded.calls) == 3

    function(**cases[0])
    monkeypatch.setattr(gattn.ops.utils.op.Op, "__call__", None)
    for case, wanted in zip(cases, expected, strict=True):
        assert_same_bits(results(function, case, backward=False), wanted)


TRAINED = {name: CALLS[name][:2] for name in ("comba", "gdn", "conv")}
TRAINED["norm"] = (gattn.rms_norm_gated, lambda: norm_case((2, 3, 16)))


@pytest.mark.parametrize(("function", "make"), TRAINED.values(), ids=TRAINED)
def test_eager_training_skips_the_op_and_matches_it(function, make):
    case = make()
    with RecordOps() as recorded:
        expected = results(function, case)
    assert len(recorded.calls) == 2
    assert_same_bits(results(function, case), expected)
    y = named_outputs(function(**converted(case, lambda x: x.detach().requires_grad_())))
    assert next(iter(y.values())).grad_fn.name() == "EagerOpBackward"


@pytest.mark.parametrize(("function", "make"), TRAINED.values(), ids=TRAINED)
def test_eager_inference_skips_the_op_and_matches_it(function, make):
    case = make()
    with RecordOps():
        expected = results(function, case, backward=False)
    forget_plans()
    with mock.patch.object(torch.library.CustomOpDef, "__call__", None):
        assert_same_bits(results(function, case, backward=False), expected)


@pytest.mark.parametrize(("function", "make"), TRAINED.values(), ids=TRAINED)
def test_eager_training_refuses_a_second_derivative(function, make):
    case = converted(make(), lambda x: x.detach().requires_grad_())
    y, leaf = next(iter(named_outputs(function(**case)).values())), next(iter(case.values()))
    (gradient,) = torch.autograd.grad(y.square().sum(), leaf, create_graph=True)
    with pytest.raises(RuntimeError, match="no autograd formula"):
        gradient.sum().backward()


@pytest.mark.parametrize(
    ("rule", "own_changes"),
    [
        (KDA, [{"use_gate_in_kernel": True, "lower_bound": bound} for bound in (-1.0, -2.0)]),
        (GDN, [{"use_gate_in_kernel": True}, {"g": None}, {"beta": None}]),
    ],
    ids=["kda", "gdn"],
)
def test_calls_that_differ_in_one_thing_do_not_share_a_plan(rule, own_changes):
    base = rule.case(2, 2, 1, K=16, V=16)
    changes = [
        {},
        {"scale": 0.5},
        {"use_qk_l2norm_in_kernel": False},
        {"use_beta_sigmoid_in_kernel": True},
        {"use_beta_sigmoid_in_kernel": True, "allow_neg_eigval": True},
        *own_changes,
        {"A_log": torch.ones(1, device=DEVICE)},  # ignored without use_gate_in_kernel
        {"state_v_first": True},
        {"output_final_state": False},
        {"initial_state": None},
        {"initial_state": base["initial_state"].mT},
        {"g": base["g"].half()},
        {"k": fused_slice(base["k"])},
        {"k": torch.cat([base["k"].new_zeros(1), base["k"].flatten()])[1:].view_as(base["k"])},
        {"k": misaligned(base["k"])},
        {"k": time_innermost(base["k"])},  # copied
    ]
    for change in changes * 3:
        rule.check(base | change, "recurrent")


def test_comba_and_gdn_do_not_share_a_plan_for_the_same_tensors():
    case = GDN.case(2, 2, 1, K=16, V=16)
    case["g"] -= 1
    for _ in range(2):
        GDN.check(case, "recurrent")
        COMBA.check(case | {"p": None}, "recurrent")


def test_state_indices_that_are_a_column_of_a_table_get_a_plan():
    gattn.fused_recurrent_kda(**small_case(), ssm_state_indices=torch.tensor([[0, 9], [1, 9]], device=DEVICE)[:, 0])
    assert [plan is not None for plan in plans.PLANS.values()] == [True]


def test_a_known_call_still_refuses_gradients_and_bad_options():
    case = small_case()
    gattn.fused_recurrent_kda(**case)
    with pytest.raises(ValueError, match="chunk_size"):
        gattn.fused_recurrent_kda(**case, chunk_size=1)
    case["v"].requires_grad_()
    with pytest.raises(RuntimeError, match="no autograd formula"):
        gattn.fused_recurrent_kda(**case)[0].sum().backward()


def test_autograd_sees_each_update_in_place():
    case, conv = small_case(), conv_case(length=1)
    for _ in range(3):
        before = case["initial_state"]._version, conv["initial_state"]._version
        gattn.fused_recurrent_kda(**case, inplace_final_state=True)
        gattn.causal_conv1d_update(conv["x"], conv["initial_state"], weight=conv["weight"])
        assert case["initial_state"]._version > before[0]
        assert conv["initial_state"]._version > before[1]


@torch.inference_mode()
def test_steps_in_inference_mode_follow_the_oracle():
    case = small_case()
    expected = converted(case, torch.Tensor.double)
    for _ in range(3):
        o, _ = gattn.fused_recurrent_kda(**case, inplace_final_state=True)
        expected_o, expected["initial_state"] = oracle.kda(**expected)
        assert_close(o, expected_o, 6e-3)


def test_the_number_of_plans_is_bounded(monkeypatch):
    monkeypatch.setattr(plans, "MOST_PLANS", 2)
    for scale in range(5):
        gattn.fused_recurrent_kda(**small_case(scale=scale))
        assert 1 <= len(plans.PLANS) <= 2
