"""Sparse attention's backward in Gluon, on Hopper or with `--emulate-gluon`, and the order of its keys."""

import logging
import random

import pytest
import torch

from helpers.cases import assert_same_bits, between_nans, converted, misaligned, results
from helpers.dsa_cases import (
    ATTENTION,
    FEW,
    LATENT,
    MANY,
    assert_accurate,
    check_dsa,
    float_atomics,
    integers,
    with_nan_in_unused_keys,
)
from helpers.support import DEVICE, gattn, without_gluon

attention, launch = gattn.ops.dsa.attention, gattn.ops.utils.launch
ON_GPU = DEVICE == "cuda"
Q = 300 if ON_GPU else 2  # on a GPU, more than two waves of programs
GLUON = "the Gluon kernel for Hopper"
EVERY_OPTION = {"R": 64, "page": 16, "window": 70, "sink": True}

in_gluon = pytest.mark.skipif(not gattn.ops.utils.hopper.has_gluon(), reason="needs Hopper, or --emulate-gluon")


def case_of(queries=Q, **options):
    return ATTENTION.case(queries, **{"N": 320, "topk": 130, "H": 64} | LATENT | options)


@pytest.fixture(autouse=True)
def only_the_backward_is_emulated(monkeypatch):
    if not ON_GPU:
        monkeypatch.setattr(attention.fwd.FORWARD, "candidates", attention.fwd.FORWARD.candidates[-1:])


@pytest.fixture
def paths(caplog):
    launch.log_once.cache_clear()
    with caplog.at_level(logging.INFO, "gattn"):
        yield lambda: [text.partition(" runs ")[2] for text in caplog.messages if "attention's backward" in text]


@pytest.fixture
def check(paths):
    def run(case):
        found = check_dsa(ATTENTION, case)
        assert paths() == [GLUON]
        return found

    return run


@pytest.fixture
def past_the_cache(monkeypatch):
    """Any keys are sorted. Emulated, every other program descends."""
    monkeypatch.setattr(attention.hopper_backward, "CACHED_BYTES", 0)
    if not ON_GPU:
        card = gattn.ops.utils.card.H100._replace(multiprocessors=1)
        monkeypatch.setattr(attention.hopper_backward, "current_card", lambda: card)


@pytest.mark.parametrize(("topk", "runs"), [(1, 1), (64, 1), (130, 3)])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_sorting_keeps_each_index_in_range_as_often_as_it_is_listed(topk, runs, dtype, past_the_cache, monkeypatch):
    monkeypatch.setattr(attention.hopper_backward, "LONGEST_RUN", 64)
    indices = torch.randint(-9, 60, (6, topk), generator=torch.Generator().manual_seed(topk)).to(DEVICE, dtype)
    indices[1], indices[2], indices[3, 0] = -1, indices[2].clamp(0, 49).sort().values, torch.iinfo(dtype).max
    q, kv = torch.empty(6, 1, 8, device=DEVICE), torch.empty(50, 8, device=DEVICE)
    x = gattn.ops.dsa.common.arguments.Attention(q, kv, None, None, indices.T.contiguous().T, None, None, None, 1.0, 8)
    selection, lengths = attention.hopper_backward.ordered_keys(x, with_keys=True)
    lists = selection.indices.data.tolist()
    for given, found, length in zip(indices.tolist(), lists, lengths.tolist(), strict=True):
        for run in range(runs):
            kept = sorted(index for index in given[run::runs] if 0 <= index < 50)
            assert found[run::runs] == kept + [-1] * (len(given[run::runs]) - len(kept))
        assert length == max((place + 1 for place, index in enumerate(found) if index >= 0), default=0)
    assert lists[2] == indices[2].tolist()


@in_gluon
@pytest.mark.parametrize(
    "sizes",
    [{}, {"H": 70, **EVERY_OPTION}, {"H": 3, "D": 512, "window": 70}, {"D": 320, "value_dim": 256}],
    ids=["plain", "every option", "no rest", "narrow"],
)
def test_gradients(sizes, check):
    check(case_of(**sizes))


@in_gluon
def test_sorted_keys_in_both_directions(past_the_cache, check):
    check(case_of(H=70, **EVERY_OPTION))


@in_gluon
def test_a_range_alone(check):
    positions = 100 + integers(range(Q))
    check(case_of(N=400, indices=None, starts=positions // 101 * 101, ends=positions + 2))


@in_gluon
def test_what_is_not_attended_may_hold_nan(check):
    """The query with no key also leaves every key's gradient alone."""
    clean, poisoned = with_nan_in_unused_keys(case_of())
    clean["indices"][1] = poisoned["indices"][1] = -1
    poisoned = converted(poisoned, between_nans)
    poisoned["q"][1] = torch.nan
    expected, found = check(clean), results(ATTENTION, poisoned)
    assert torch.equal(found["dq"], expected["dq"]) and not found["dq"][1].any()
    assert_accurate({"dkv": found["dkv"]}, {"dkv": expected["dkv"].double()}, torch.bfloat16)


@in_gluon
def test_a_nan_query_reaches_only_the_keys_that_it_selects(paths):
    case = case_of()
    case["q"][0] = torch.nan
    selected = torch.isin(integers(range(320)), case["indices"][0])
    assert torch.equal(results(ATTENTION, case)["dkv"].isnan().any(1), selected) and paths() == [GLUON]


@in_gluon
def test_frozen_keys_give_the_same_dq(check):
    case = case_of()
    expected = check(case)["dq"]
    assert torch.equal(results(lambda q: ATTENTION(**case | {"q": q}), {"q": case["q"]})["dq"], expected)


@in_gluon
def test_no_queries_indices_or_keys(check):
    case = case_of(FEW)
    check(case | {"indices": case["indices"][:, :0]})
    check(case | {"kv": case["kv"][:0]})
    check(case | {"q": case["q"][:0], "indices": case["indices"][:0]})


@in_gluon
@pytest.mark.parametrize("reason", ["deterministic algorithms to be off", "bf16 inputs", "an output gradient aligned"])
def test_the_calls_that_it_leaves_to_the_portable_kernels(reason, paths):
    case = case_of(2, H=16, topk=16, dtype=torch.float16 if "bf16" in reason else torch.bfloat16)
    if "aligned" in reason:
        out = ATTENTION(**converted(case, torch.Tensor.requires_grad_))["out"]
        out.backward(misaligned(torch.ones_like(out)))
    else:
        check_dsa(ATTENTION, case, deterministic="deterministic" in reason)
    [path] = paths()
    assert path.startswith(f"the portable kernel, because the Gluon kernel needs {reason}")


@in_gluon
@pytest.mark.gpu
def test_the_portable_kernels_at_the_same_sizes():
    with without_gluon():
        check_dsa(ATTENTION, case_of(MANY))


@in_gluon
@pytest.mark.gpu
@pytest.mark.parametrize("sorts", [False, True])
def test_lists_of_every_length_repeat_dqs_bits(sorts, request, check):
    """From no key to nine steps. A race would show in dq, or as an error in dkv, whose last bits vary."""
    if sorts:
        request.getfixturevalue("past_the_cache")
    case = case_of(1000, N=1024, topk=528)
    lengths = torch.randint(-60, 529, (1000, 1), generator=torch.Generator().manual_seed(0)).to(DEVICE)
    case["indices"] = case["indices"].where(integers(range(528)) < lengths, -1)
    found = check(case)
    for _ in range(20):
        with float_atomics():
            again = results(ATTENTION, case)
        assert_same_bits({"dq": again["dq"]}, {"dq": found["dq"]})
        assert (again["dkv"] - found["dkv"]).norm() < 3e-4 * found["dkv"].norm()


@in_gluon
@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(12))
def test_random_calls(seed, request, check):
    choose = random.Random(seed)
    if choose.random() < 0.5:
        request.getfixturevalue("past_the_cache")
    value_dim, rest = choose.choice([256, 512, 512]), choose.choice([0, 64])
    sizes = {"D": value_dim + rest, "R": choose.choice([0, rest]), "value_dim": value_dim, "seed": seed}
    keys = {"N": 1280, "page": choose.choice([None, 5, 64]), "topk": choose.choice([63, 129, 700])}
    options = {"window": choose.choice([0, 130]), "sink": choose.random() < 0.5}
    case = case_of(choose.choice([9, 70, 400]), H=choose.choice([1, 16, 33, 64, 100]), **sizes, **keys, **options)
    case["q"] = case["q"].transpose(0, 1).contiguous().transpose(0, 1) if choose.random() < 0.5 else case["q"]
    case["indices"] = choose.choice([case["indices"], case["indices"].long()])
    check(case)
