"""The layers' fused RoPE."""

import pytest
import torch

from helpers import promises
from helpers.cases import DTYPES, assert_close, between_nans, check, converted, misaligned, results, reversed_dimensions
from helpers.dsa_cases import on_gpu
from helpers.expanded_cases import dsa, exact_rope, rope, rope_case

pytestmark = pytest.mark.usefixtures("each_path")

USES = {
    "V4's queries": {"H": 64, "D": 512, "R": 64, "first": 448, "eps": 1e-6},
    "V4's outputs": {"H": 64, "D": 512, "R": 64, "first": 448, "inverse": True},
    "MLA's queries": {"H": 128, "D": 192, "R": 64, "first": 128, "to_interleaved": False},
    "V3.2's indexer": {"H": 64, "D": 128, "R": 64, "first": 0, "from_interleaved": False, "to_interleaved": False},
    "every column": {"H": 1, "D": 6, "R": 6, "first": 0, "to_interleaved": False, "eps": 0.5},
    "in the middle": {"H": 5, "D": 1031, "R": 10, "first": 3, "from_interleaved": False, "eps": 1e-6},
}


@pytest.mark.parametrize("S", [2, on_gpu(700)])
@pytest.mark.parametrize("use", USES)
def test_each_use(use, S):
    check(rope, exact_rope, rope_case(S=S, **USES[use]))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_types(dtype):
    check(rope, exact_rope, rope_case(dtype=dtype, eps=1e-6))


@pytest.mark.parametrize("layout", [misaligned, reversed_dimensions, between_nans])
def test_any_strides(layout):
    check(rope, exact_rope, converted(rope_case(eps=1e-6), layout))


def test_no_tokens():
    assert results(rope, rope_case(S=0))["dx"].shape == (2, 0, 3, 24)


def test_learned_angles_get_their_gradient():
    case = rope_case(dtype=torch.float32)
    x, cos = case.pop("x"), case.pop("cos").requires_grad_()
    out = dsa.rope.rotate(x, dsa.rope.Rotation(cos, **case))
    expected = x[..., 16:].double().unflatten(3, (4, 2)).sum((0, 2, 4))[None]
    assert_close(torch.autograd.grad(out.sum(), cos)[0], expected, 1e-5)


@pytest.mark.parametrize("eps", [None, 1e-6])
@pytest.mark.parametrize(
    "promise",
    [promises.check_registration, promises.check_fullgraph, on_gpu(promises.check_no_host_sync)],
    ids=lambda promise: promise.__name__,
)
def test_promises(promise, eps):
    promise(rope, rope_case(eps=eps), True)
