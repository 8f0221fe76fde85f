"""`rms_norm_gated` against the oracle, and under every op's promises."""

import pytest
import torch

from helpers import oracle
from helpers.cases import (
    DTYPES,
    assert_all_close,
    assert_same_bits,
    between_nans,
    check,
    converted,
    fused_slice,
    misaligned,
    norm_case,
    on_cpu,
    results,
    reversed_dimensions,
    with_pair,
)
from helpers.promises import (
    check_autocast,
    check_current_stream,
    check_device_guards,
    check_fullgraph,
    check_no_host_sync,
    check_nothing_is_copied,
    check_refusal,
    check_registration,
    check_replay,
)
from helpers.support import DEVICE, gattn

pytestmark = pytest.mark.usefixtures("each_path")

op, expected_op = with_pair(gattn.rms_norm_gated), with_pair(oracle.rms_norm_gated)
AS_IN_A_MODEL = {"bias": None, "residual": None, "prenorm": False, "activation": "sigmoid"}


@pytest.mark.parametrize("options", [{}, AS_IN_A_MODEL], ids=["everything", "as in a model"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_types(dtype, options):
    check(op, expected_op, norm_case(dtype=dtype, **options))


@pytest.mark.parametrize("shape", [(1,), (0, 8), (3, 0, 8), (5, 2100), (2, 16384)], ids=str)
def test_shapes(shape):
    check(op, expected_op, norm_case(shape, eps=0.5))


@pytest.mark.parametrize("options", [{}, {"bias": None, "residual": None, "prenorm": False}], ids=["full", "lean"])
def test_a_program_sums_over_several_tiles_of_rows(monkeypatch, options):
    card = gattn.ops.utils.card.current_card()._replace(multiprocessors=1)
    monkeypatch.setattr(gattn.ops.utils.card, "card_of", lambda device: card)
    check(op, expected_op, norm_case((7, 31, 128), **options))


@pytest.mark.parametrize(
    ("residual", "in_fp32", "expected"),
    [(None, False, torch.bfloat16), (None, True, torch.float32), (torch.float16, True, torch.float16)],
)
def test_the_sum_has_flas_type(residual, in_fp32, expected):
    case = norm_case(residual_in_fp32=in_fp32)
    case |= {"residual": residual and case["residual"].to(residual), "weight": case["weight"].float()}
    assert check(op, expected_op, case)["state"].dtype == expected


def test_zero_rows_and_saturated_gates():
    case = norm_case(dtype=torch.float32, **AS_IN_A_MODEL)
    case["x"][0], case["g"][1, 0], case["g"][1, 1] = 0, 1e4, -1e4
    check(op, expected_op, case)
    case["g"][:] = 30
    assert_all_close(results(op, case), results(expected_op, converted(case, torch.Tensor.double)), torch.bfloat16)


@pytest.mark.parametrize("relayout", [between_nans, misaligned, reversed_dimensions, lambda x: x[:1].expand(x.shape)])
def test_strides(relayout):
    check(op, expected_op, converted(norm_case(), relayout))


@pytest.mark.kernels_only
def test_the_heads_of_a_fused_projections_slice_are_not_copied():
    case = norm_case(**AS_IN_A_MODEL)
    case["g"] = fused_slice(case["g"].flatten(2)).view(case["g"].shape)
    check(op, expected_op, case)
    check_nothing_is_copied(op, case)


@pytest.mark.kernels_only
def test_a_planned_call_gives_the_same_bits():
    for options in ({}, {"eps": 0.5}, {"activation": "sigmoid"}, {"prenorm": False}):
        tracked = results(op, norm_case(**options))
        results(op, norm_case(seed=1, **options), backward=False)
        planned = results(op, norm_case(**options), backward=False)
        assert_same_bits(planned, {name: tracked[name] for name in planned})
    assert any(gattn.ops.utils.plans.PLANS.values())


@pytest.mark.parametrize("options", [{}, AS_IN_A_MODEL], ids=["everything", "as in a model"])
def test_the_reference(options, no_interpreter):
    check(op, expected_op, on_cpu(norm_case(**options)))


@pytest.mark.parametrize("promise", [check_registration, check_fullgraph, check_autocast])
def test_promises(promise):
    promise(op, norm_case(**AS_IN_A_MODEL if promise is check_fullgraph else {}), True)


@pytest.mark.kernels_only
def test_every_launch_is_made_on_the_inputs_device(monkeypatch):
    check_device_guards(op, norm_case(), True, monkeypatch)


@pytest.mark.gpu
def test_streams_and_graphs():
    check_no_host_sync(op, norm_case(), True)
    check_current_stream(op, norm_case(), True)
    check_replay(op, lambda seed: norm_case(seed=seed), True)


@pytest.mark.large
def test_past_32_bit_offsets():
    tail = norm_case((3, 128), **AS_IN_A_MODEL)
    x, g = (torch.cat([tail[name].new_zeros(2**24, 128), tail[name]]).requires_grad_() for name in "xg")
    y = gattn.rms_norm_gated(**tail | {"x": x, "g": g})
    found = dict(zip(("out", "dx", "dg"), (y, *torch.autograd.grad(y, (x, g), g)), strict=True))
    expected = results(op, tail, upstream={"out": tail["g"]})
    assert_same_bits({name: x[-3:] for name, x in found.items()}, {name: expected[name] for name in found})


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": torch.ones((), device=DEVICE)}, ValueError, r"x must have shape \[..., D\]"),
        ({"x": torch.ones(16385, device=DEVICE)}, ValueError, "D must be from 1 to 16384"),
        ({"g": None}, TypeError, "g must be a tensor"),
        ({"g": torch.ones(128, device=DEVICE)}, ValueError, "g must have shape of x"),
        ({"residual": torch.ones(128, device=DEVICE)}, ValueError, "residual must have shape of x"),
        ({"weight": torch.ones(1, 128, device=DEVICE)}, ValueError, r"weight must have shape \[D\]"),
        ({"bias": torch.ones(128, device="meta")}, ValueError, "bias must be on"),
        ({"activation": "gelu"}, ValueError, "activation must be .* got 'gelu'"),
        ({"eps": -1.0}, ValueError, "eps must be finite and at least 0"),
        ({"eps": None}, TypeError, "eps must be a number"),
    ],
)
def test_bad_arguments(change, error, message, monkeypatch):
    check_refusal(op, norm_case() | change, error, message, monkeypatch)


def ungated(zero_centered):
    """The layers' norm and its fp64 form."""

    def exact(x, weight):
        return x / ((x * x).mean(-1, keepdim=True) + 1e-3).sqrt() * (1 + weight if zero_centered else weight), None

    return lambda x, weight: (gattn.ops.norm.api.rms_norm(x, weight, 1e-3, zero_centered), None), exact


@pytest.mark.parametrize("zero_centered", [False, True])
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((2, 9, 4096), torch.bfloat16), ((5, 3, 256), torch.bfloat16), ((3, 37), torch.float32), ((0, 37), torch.float32)],
)
def test_without_a_gate(shape, dtype, zero_centered, each_path):
    case = {name: norm_case(shape, dtype)[name] for name in ("x", "weight")}
    case["x"] = between_nans(case["x"])
    trained = check(*ungated(zero_centered), case)["out"]
    for _ in range(2):  # the second call runs from a plan
        assert torch.equal(check(*ungated(zero_centered), case, backward=False)["out"], trained)


def test_a_small_zero_centered_weight_is_not_rounded_away():
    x, weight = torch.ones(1, 64, device=DEVICE), torch.full((64,), 2**-12, dtype=torch.bfloat16, device=DEVICE)
    assert (gattn.ops.norm.api.rms_norm(x, weight, 0.0, True) - 1 - 2**-12).abs().max() < 1e-6
