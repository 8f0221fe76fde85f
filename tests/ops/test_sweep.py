"""The seeded random sweep over every op. `--seeds FIRST:STOP` chooses other seeds, and sweep.py has the calls."""

import itertools

import pytest
import torch
import triton

from helpers.draws import LAYOUTS, Draw
from helpers.support import DEVICE, forget_plans, gattn
from helpers.sweep import SWEEP

each_op = pytest.mark.parametrize(("family", "op"), SWEEP, ids=[op for _, op in SWEEP])


def pytest_generate_tests(metafunc):
    """A seed's ops stay together, so that each of xdist's workers starts with a similar load."""
    if "seed" in metafunc.fixturenames:
        draws = [(*key, seed) for seed in metafunc.config.option.seeds for key in SWEEP]
        metafunc.parametrize(("family", "op", "seed"), draws, ids=[f"{op}-{seed}" for _, op, seed in draws])


def test_random_calls(family, op, seed, record_property):
    """The interpreter has time only for the first call. The properties are for the counts that conftest.py prints."""
    record_property("sweep family", family)
    for _ in itertools.islice(SWEEP[family, op](Draw(f"{op} {seed}")), None if DEVICE == "cuda" else 1):
        record_property("sweep call", op)


def test_every_op_is_swept():
    ops = {name for family in gattn.ops.__all__ for name in getattr(gattn.ops, family).__all__}
    assert {op.partition(",")[0] for _, op in SWEEP} == ops - {"CPContext", "build_cp_context"}


@each_op
def test_the_kernels_get_poisoned_memory(family, op, monkeypatch):
    class Launch(Exception):
        pass

    def show_new_memory(kernel, grid):
        raise Launch(torch.empty(99, device=DEVICE), torch.empty(99, dtype=torch.int32, device=DEVICE))

    forget_plans()
    monkeypatch.setattr(triton.runtime.jit.KernelInterface, "__getitem__", show_new_memory)
    with pytest.raises(Launch) as launch:
        next(SWEEP[family, op](Draw(op)))
    floats, integers = launch.value.args
    assert floats.isnan().all() and (integers == 2**31 - 1).all()


def test_each_layout_keeps_the_values_in_other_places():
    x = torch.arange(24.0, device=DEVICE).view(2, 3, 4)
    views = [layout(x) for layout in LAYOUTS.values()]
    assert all(torch.equal(view, x) for view in views)
    assert len({view.stride() for view in views}) == len(LAYOUTS)
