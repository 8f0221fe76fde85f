"""Summaries and their merge against fp64."""

import itertools
import random

import pytest
import torch

from helpers import interpreter
from helpers.cases import (
    BOUNDS,
    DTYPES,
    assert_close,
    boundaries,
    converted,
    fused_slice,
    merge_case,
    remembering,
    reversed_dimensions,
    with_tokens,
)
from helpers.delta_calls import HEAD_SIZES, SUMMARY_LAYOUTS
from helpers.delta_checks import check_merge, check_summary, expected_final, expected_transition
from helpers.delta_rules import COMBA, GDN, KDA, each_fused_gate_rule, each_rule, each_scalar_gate_rule
from helpers.promises import check_device_guards
from helpers.support import DEVICE, gattn

pytestmark = pytest.mark.usefixtures("each_path")


@pytest.mark.parametrize("layout", SUMMARY_LAYOUTS.values(), ids=SUMMARY_LAYOUTS)
@each_rule
def test_layouts(rule, layout):
    check_summary(rule, rule.case(V=32, **layout))


@pytest.mark.parametrize("dtype", [torch.bfloat16, *(pytest.param(each, marks=pytest.mark.gpu) for each in DTYPES[1:])])
@pytest.mark.parametrize(("K", "V"), HEAD_SIZES)
def test_head_sizes(K, V, dtype):
    check_summary(COMBA, remembering(COMBA.case(1, 300 if DEVICE == "cuda" else 9, 1, K=K, V=V, dtype=dtype)))


@each_fused_gate_rule
def test_fused_gates(rule):
    fused = {"use_gate_in_kernel": True, "use_beta_sigmoid_in_kernel": True, "allow_neg_eigval": True}
    check_summary(rule, rule.case(length=20, heads=1, A_log=torch.zeros(1, device=DEVICE), **fused))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_weak_writes_keep_their_size_beside_a_transitions_ones(dtype, monkeypatch):
    """With this beta a state lasts a million tokens, over which what each chunk loses would add up."""
    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_dot", interpreter.truncating_dot)
    case = KDA.case(length=128, heads=1, dtype=dtype)
    case |= {"g": case["g"] * 0, "beta": case["beta"] * 6e-5}
    identity = torch.eye(64, device=DEVICE)
    assert_close(identity - KDA.summary(**case)[0], identity - expected_transition(KDA, case), BOUNDS[dtype][0])


@pytest.mark.parametrize("layout", [{"batch": 2, "length": 130}, {"lengths": [3, 140, 0, 65]}, {"length": 64}], ids=str)
@each_scalar_gate_rule
def test_long_sequences_are_summarised_in_segments(rule, layout, short_segments):
    check_summary(rule, remembering(rule.case(heads=1, V=32, **layout)))


@pytest.mark.kernels_ci
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(("K", "V"), [*HEAD_SIZES, (1, 1), (32, 300)])
def test_merge(K, V, reverse):
    check_merge(merge_case(*(7, 2, 3) if DEVICE == "cuda" else (2, 1, 1), K, V), reverse)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(
    "change",
    [
        lambda case: case | {"initial_state": None},
        lambda case: converted(case, reversed_dimensions),
        lambda case: converted(case, fused_slice),
        lambda case: converted(case, torch.Tensor.bfloat16),
        lambda case: merge_case(steps=0),
        lambda case: merge_case(N=0),
    ],
    ids=["from zero", "reversed dimensions", "slices", "bf16", "no summaries", "no sequences"],
)
def test_merge_layouts(change, reverse):
    check_merge(change(merge_case(heads=2)), reverse)


@pytest.mark.large
def test_merge_past_32_bit_offsets():
    """Most of it is one expanded zero, but not the result."""
    tail = merge_case(1, 1, 64, K=128, V=128)
    offsets = torch.zeros(2100, *tail["offsets"].shape[1:], device=DEVICE)
    offsets[-2], offsets[-1] = tail["initial_state"], tail["offsets"][0]
    states = gattn.merge_summaries(tail["transitions"].expand(2100, -1, -1, -1, -1), offsets)
    assert torch.equal(states[-2:], gattn.merge_summaries(**tail))


@pytest.mark.parametrize("seed", range(2))
@each_rule
def test_merged_summaries_give_the_states_and_their_gradients_at_any_boundaries(rule, seed):
    case = remembering(rule.case(length=60, heads=1, V=32, seed=seed))
    bounds = [0, *sorted(random.Random(seed).choices(range(61), k=2)), 60]
    cu_seqlens = boundaries([end - start for start, end in itertools.pairwise(bounds)])
    transitions, offsets = (x[:, None] for x in rule.summary(**case, cu_seqlens=cu_seqlens))
    state = case["initial_state"].double().requires_grad_()
    prefixes = [with_tokens(case, lambda x, end=end: x[:, :end]) for end in bounds]
    expected = [expected_final(rule, prefix, initial_state=state) for prefix in prefixes]
    assert_close(gattn.merge_summaries(transitions, offsets, case["initial_state"]), torch.stack(expected), 6e-3)
    d_final = case["initial_state"].flip(2)
    d_initial = gattn.merge_summaries(transitions, torch.zeros_like(offsets), d_final, reverse=True)[0]
    assert_close(d_initial, torch.autograd.grad(expected[-1], state, d_final)[0], 6e-3)


@pytest.mark.kernels_only
@pytest.mark.parametrize(
    ("function", "make"),
    [
        (COMBA.summary, lambda: COMBA.case(length=3, heads=1)),
        (GDN.summary, lambda: GDN.case(length=3, heads=1, V=32)),
        (lambda **case: (gattn.merge_summaries(**case), None), merge_case),
    ],
    ids=["comba summary", "gdn summary", "merge"],
)
def test_they_run_on_the_inputs_device_and_refuse_gradients(function, make, monkeypatch):
    with pytest.raises(RuntimeError, match="no autograd formula"):
        function(**converted(make(), torch.Tensor.requires_grad_))[0].sum().backward()
    check_device_guards(function, make(), False, monkeypatch)
