"""Bad arguments to the hyper-connection ops are refused before any launch, by name."""

import pytest
import torch

from helpers.hc_cases import OPS
from helpers.promises import check_refusal
from helpers.support import DEVICE, gattn

pytestmark = pytest.mark.kernels_ci


def zeros(*shape, dtype=torch.bfloat16, device=DEVICE):
    return torch.zeros(shape, dtype=dtype, device=device)


# Each is laid over a call with x [3, 4, 80].
STREAM_FAULTS = [
    ({"x": None}, TypeError, "x must be a tensor, got NoneType"),
    ({"x": zeros(3, 4, 80, dtype=torch.float64)}, TypeError, "x must have dtype .*bfloat16.*got torch.float64"),
    ({"x": zeros(320)}, ValueError, r"x must have shape \[..., n, D\], got \[320\]"),
    ({"x": zeros(3, 1, 320)}, ValueError, "n must be from 2 to 8, got 1"),
    ({"x": zeros(3, 9, 80)}, ValueError, "n must be from 2 to 8, got 9"),
    ({"x": zeros(3, 4, 0)}, ValueError, "D must be from 1 to .* got 0"),
    ({"x": zeros(0, 4, 2**30)}, ValueError, "D must be from 1 to .* got 1073741824"),
    ({"hc_mult": 4}, TypeError, "hc_mult"),
]
MIX_FAULTS = [
    ({"y": None}, TypeError, "y must be a tensor, got NoneType"),
    ({"y": zeros(3, 80, dtype=torch.int32)}, TypeError, "y must have dtype"),
    ({"y": zeros(1, 80)}, ValueError, r"y must have shape .*\[3, 80\], got \[1, 80\]"),
    ({"y": zeros(3, 80, device="meta")}, ValueError, "y must be on .* got meta"),
    ({"post": None}, TypeError, "post must be a tensor"),
    ({"post": zeros(3, 4, 1)}, ValueError, r"post must have shape .*\[3, 4\], got \[3, 4, 1\]"),
    ({"post": zeros(3, 4, device="meta")}, ValueError, "post must be on .* got meta"),
    ({"comb": 1.0}, TypeError, "comb must be a tensor, got float"),
    ({"comb": zeros(4, 4)}, ValueError, r"comb must have shape .*\[3, 4, 4\], got \[4, 4\]"),
    ({"comb": zeros(3, 4, 4, dtype=torch.float64)}, TypeError, "comb must have dtype"),
]
PROJECTION_FAULTS = [
    ({"fn": None}, TypeError, "fn must be a tensor"),
    ({"fn": zeros(320)}, ValueError, r"fn must have shape .* got \[320\]"),
    ({"fn": zeros(24, 320, device="meta")}, ValueError, "fn must be on .* got meta"),
    ({"scale": 1.0}, TypeError, "scale must be a tensor, got float"),
    ({"scale": zeros()}, ValueError, r"scale must have shape .* got \[\]"),
    ({"scale": zeros(2)}, ValueError, r"scale must have shape .* got \[2\]"),
    ({"base": zeros(8)}, ValueError, r"base must have shape .* got \[8\]"),
    ({"base": zeros(24, dtype=torch.int64)}, TypeError, "base must have dtype"),
    ({"eps": -1e-6}, ValueError, "^eps must be finite and at least 0, got -1e-06"),
    ({"eps": torch.nan}, ValueError, "^eps must be finite .* got nan"),
    ({"eps": None}, TypeError, "^eps must be a number, got NoneType"),
    ({"norm_eps": -1}, ValueError, "norm_eps must be finite and at least 0, got -1"),
    ({"norm_eps": torch.inf}, ValueError, "norm_eps must be finite .* got inf"),
]
GATE_FAULTS = [
    ({"fn": zeros(4, 320)}, ValueError, r"fn must have shape .*\[24, 320\] or .*\[8, 320\], got \[4, 320\]"),
    ({"fn": zeros(24, 80)}, ValueError, r"fn must have shape .* got \[24, 80\]"),
    ({"fn": zeros(8, 320), "base": zeros(8)}, ValueError, r"scale must have shape .*\[2\], got \[3\]"),
    ({"sinkhorn_iters": 0}, ValueError, "sinkhorn_iters must be from 1 to .* got 0"),
    ({"sinkhorn_iters": 2.0}, TypeError, "sinkhorn_iters must be an int, got float"),
    ({"sinkhorn_iters": True}, TypeError, "sinkhorn_iters must be an int, got bool"),
    ({"post_scale": "2"}, TypeError, "post_scale must be a number, got str"),
    ({"post_eps": torch.nan}, ValueError, "post_eps must be finite, got nan"),
]
HEAD_FAULTS = [
    ({"fn": zeros(8, 320)}, ValueError, r"fn must have shape .*\[4, 320\], got \[8, 320\]"),
    ({"sinkhorn_iters": 20}, TypeError, "sinkhorn_iters"),
    ({"out": []}, TypeError, "out must be a tensor, got list"),
    ({"out": zeros(3, 1, 80)}, ValueError, r"out must have shape .*\[3, 80\], got \[3, 1, 80\]"),
    ({"out": zeros(3, 80, dtype=torch.float32)}, TypeError, "out must have dtype torch.bfloat16, got torch.float32"),
    ({"out": zeros(3, 80, device="meta")}, ValueError, "out must be on .* got meta"),
    ({"out": zeros(1, 80).expand(3, -1)}, ValueError, "out .* expanded view"),
]
FAULTS = {
    "pre": STREAM_FAULTS + PROJECTION_FAULTS + GATE_FAULTS,
    "post": STREAM_FAULTS + MIX_FAULTS,
    "post_pre": STREAM_FAULTS + MIX_FAULTS + PROJECTION_FAULTS + GATE_FAULTS,
    "head": STREAM_FAULTS + PROJECTION_FAULTS + HEAD_FAULTS,
}


@pytest.mark.parametrize(
    ("form", "fault", "error", "message"),
    [pytest.param(OPS[name], *fault, id=f"{name}: {fault[2]}") for name, faults in FAULTS.items() for fault in faults],
)
def test_bad_arguments(form, fault, error, message, monkeypatch):
    check_refusal(form, form.case(3) | fault, error, message, monkeypatch)


@pytest.mark.parametrize("name", ["x", "fn", "scale", "base", "out"])
def test_out_is_refused_while_a_gradient_is_tracked(name, monkeypatch):
    case = OPS["head"].case(3, out=zeros(3, 80))
    case[name].requires_grad_()
    check_refusal(gattn.hc_head, case, ValueError, f"out is for inference, but {name} requires", monkeypatch)
    assert not case["out"].any()
