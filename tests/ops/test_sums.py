"""The sum of the backward kernels' partial sums."""

import pytest
import torch

from helpers.support import DEVICE, gattn


@pytest.mark.parametrize(("count", "shape"), [(0, (5,)), (1, (1,)), (600, (9,)), (3, (7, 3)), (130, (1100, 2))])
def test_add_up_sums_and_transposes(count, shape):
    like = torch.empty(shape, dtype=torch.float16, device=DEVICE)
    sums = torch.randint(-3, 4, (count, *reversed(shape)), generator=torch.Generator().manual_seed(0)).to(DEVICE)
    total = gattn.ops.utils.sums.add_up(sums.float(), like)
    assert total.dtype == like.dtype
    assert torch.equal(total.long(), sums.sum(0).t())
