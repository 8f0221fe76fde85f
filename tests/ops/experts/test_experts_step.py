"""The decode step of a mixture of experts."""

import random

import pytest
import torch

from helpers.cases import DTYPES, assert_close
from helpers.decode_cases import exact_experts, experts_case
from helpers.support import gattn

pytestmark = pytest.mark.usefixtures("each_path")

experts_step = gattn.ops.experts.step.experts_step_op


def check(step):
    (found,) = experts_step(step)
    assert_close(found, exact_experts(step), 1e-5 if found.dtype == torch.float32 else 6e-3)
    for _ in range(2):  # the last call is a replay
        assert torch.equal(experts_step(step)[0], found)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_types(dtype):
    check(experts_case(dtype=dtype))


@pytest.mark.parametrize("seed", range(4))
def test_random_sizes(seed):
    pick = random.Random(seed)
    sizes = {"E": pick.randrange(3, 20), "D": pick.choice([7, 30, 530]), "inner": pick.randrange(1, 14)}
    check(experts_case(pick.choice([1, 2]), **sizes, top_k=pick.randrange(1, 4), normalize=seed % 2 == 0))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 8])
def test_kimi_linears_sizes(tokens):
    check(experts_case(tokens, E=256, D=2304, inner=1024, top_k=8)._replace(scale=2.446))


def test_tied_scores_choose_the_first_experts():
    step = experts_case(dtype=torch.float32)
    step.router.zero_()
    step.bias.zero_()
    assert_close(experts_step(step)[0], exact_experts(step._replace(bias=-torch.arange(6).to(step.bias))), 1e-5)


def test_a_nan_stays_in_its_token():
    step = experts_case()
    (expected,) = experts_step(step)
    step.x[1, 0, 3] = torch.nan
    (found,) = experts_step(step)
    assert found[1].isnan().all() and torch.equal(found[::2], expected[::2])
