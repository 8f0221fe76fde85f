"""Repeated calls of the chunked ops, which are replayed. With no GPU, a stand-in kernel shows what is recorded."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from helpers.cases import assert_same_bits, results, reversed_dimensions, with_tensors
from helpers.delta_calls import FUSED, GDN_FUSED
from helpers.delta_rules import COMBA, GDN, KDA
from helpers.support import forget_plans, gattn

replay, Strided = gattn.ops.utils.replay, gattn.ops.utils.tiles.Strided


def replays():
    return [plan for plan in gattn.ops.utils.plans.PLANS.values() if isinstance(plan, replay.Replay)]


class Subtract:
    """out[0] = scale · (x[0] − y[0]), on the CPU. Like a compiled kernel, it takes tensors or their addresses."""

    arg_names = ("x", "y", "out", "SCALE")

    def __getitem__(self, grid):
        def run(x, y, out, SCALE, **options):
            x, y, out = (ctypes.c_float.from_address(p if type(p) is int else p.data_ptr()) for p in (x[0], y, out))
            out.value = SCALE * (x.value - y.value)
            return self

        return run


@pytest.fixture
def replayed(monkeypatch):
    """Makes an op from how it treats x first. The op writes to the second element of its result."""
    monkeypatch.setattr(replay, "INTERPRETED", False)
    monkeypatch.setattr(replay, "run_precompiled", lambda key, chain: chain())

    def make(prepare):
        def body(x, y, scale):
            out = x.new_zeros(2)
            gattn.ops.utils.launch.launch(Subtract(), 1)(Strided(prepare(x), 0, 1, 1), y, out[1:], SCALE=scale)
            return [out]

        op = replay.replayed(body, lambda *arguments: None)
        return lambda x, y, scale=1.0: op(x, y, scale)[0].tolist()

    return make


def number(value):
    return torch.full((2,), value, dtype=torch.float32)


def test_a_replay_takes_new_tensors_and_each_option_has_its_own(replayed):
    op = replayed(lambda x: x.contiguous())
    for scale in (1.0, 3.0):
        assert [op(number(n), number(1), scale) for n in range(5)] == [[0, scale * (n - 1)] for n in range(5)]
    assert len(replays()) == 2


@pytest.mark.parametrize(
    "prepare",
    [torch.clone, lambda x: x.new_empty(2).copy_(x), lambda x: x[1:], lambda x: x.expand(2, 2).contiguous()],
    ids=["a copy", "a write", "a view at an offset", "made contiguous"],
)
def test_an_op_that_does_more_than_allocate_and_launch_is_not_replayed(prepare, replayed):
    op = replayed(prepare)
    assert [op(number(n), number(1)) for n in range(5)] == [[0, n - 1] for n in range(5)]
    assert replays() == []


def test_one_tensor_as_two_inputs_does_not_confuse_them(replayed):
    op, same = replayed(lambda x: x), number(7)
    assert [op(same, same) for _ in range(3)] == [[0, 0]] * 3
    assert len(replays()) == 1 and op(number(5), number(1)) == [0, 4]


def test_a_large_call_is_not_replayed(replayed, monkeypatch):
    monkeypatch.setattr(replay, "MOST_BYTES", 4)
    op = replayed(lambda x: x)
    assert [op(number(n), number(1)) for n in range(4)] == [[0, n - 1] for n in range(4)]
    assert replays() == []


def test_precompiling_works_inside_the_callers_own_async_compile_mode(monkeypatch):
    import triton

    precompile, calls = gattn.ops.utils.precompile, []
    monkeypatch.setattr(precompile, "INTERPRETED", False)
    with ThreadPoolExecutor() as threads, triton.AsyncCompileMode(threads):
        precompile.run_precompiled(object(), lambda: calls.append(precompile.PRECOMPILING.get()))
    assert calls == [True, False]


NO_STATES = {"initial_state": None, "output_final_state": False}


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("rule", "options", "count"),
    [
        (KDA, {"lengths": [70, 0, 200]} | NO_STATES, 2),
        (KDA, {"length": 100} | FUSED | NO_STATES, 2),
        (GDN, {"length": 1700} | GDN_FUSED | NO_STATES, 2),
        (COMBA, {"length": 100, "K": 32, "V": 32}, 1),  # the forward copies the initial state
    ],
    ids=["kda, packed", "kda, fused", "gdn, segmented", "comba, portable"],
)
def test_replays_give_the_bits_of_first_calls(rule, options, count):
    cases = [rule.case(seed=seed, **{"K": 128, "V": 128} | options) for seed in range(4)]
    expected = [forget_plans() or results(rule.chunk, case) for case in cases]
    for case, first in zip(cases, expected, strict=True):
        assert_same_bits(results(rule.chunk, case), first)
    assert len(replays()) == count
    assert_same_bits(results(rule.chunk, with_tensors(cases[0], reversed_dimensions, {"q"})), expected[0])
