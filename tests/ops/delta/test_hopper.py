"""The delta rules in Gluon for Hopper: when it is chosen, and its results. See also test_fused*.py."""

import contextlib
import logging
import random

import pytest
import torch
import triton

from helpers import oracle
from helpers.cases import assert_all_close, assert_close, between_nans, check, kda_case, misaligned, results
from helpers.delta_calls import GDN_FUSED
from helpers.delta_rules import COMBA, GDN, KDA
from helpers.isolated import passed_with_gluon_emulated
from helpers.support import IS_HOPPER, gattn, pretend_to_be, without_gluon

choice, launch = gattn.ops.utils.hopper, gattn.ops.utils.launch
SIZES = {"K": 128, "V": 128}
STAGES = ("The forward", "The backward")
WRONG_SHAPE = "the Gluon kernel needs bf16 inputs, K from 64 to 128, and K and V multiples of 16"
on_hopper = pytest.mark.skipif(not IS_HOPPER, reason="needs a Hopper GPU")


@pytest.fixture
def logged(caplog):
    launch.log_once.cache_clear()
    caplog.set_level(logging.INFO, "gattn")
    return lambda: [message for message in caplog.messages if message.startswith(STAGES)]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({}, None),
        ({"release": "3.60.0"}, "Triton 3.60.0 is untested"),
        ({"card": 100}, "the Gluon kernel needs a Hopper GPU"),
        ({"K": 64}, None),
        ({"K": 96, "V": 80}, None),
        ({"normalize": False}, None),
        *((change, WRONG_SHAPE) for change in ({"dtype": torch.float16}, {"K": 48}, {"K": 120}, {"K": 144}, {"V": 24})),
        (
            {"relayout": misaligned},
            "the Gluon kernel needs inputs aligned to 16 bytes, with strides that are multiples of 16",
        ),
        (
            {"relayout": lambda q: q[:, :1].as_strided((1, 1, 2, 128), (0, 2**24 + 16, 128, 1))},
            "the Gluon kernel needs at most 16777216 elements from one token to the next",
        ),
    ],
    ids=lambda x: ", ".join(x) if isinstance(x, dict) else "",
)
def test_the_logger_says_why_a_call_gets_the_portable_kernel(change, reason, logged, monkeypatch):
    monkeypatch.setattr(choice, "INTERPRETED", False)
    monkeypatch.delenv("GATTN_UNTESTED_TRITON", raising=False)
    pretend_to_be(change.get("card", 90), monkeypatch)
    monkeypatch.setattr(triton, "__version__", change.get("release", "3.6.0"))
    q, v = (torch.empty(1, 3, 2, change.get(size, 128), dtype=change.get("dtype", torch.bfloat16)) for size in "KV")
    inputs = gattn.ops.delta.arguments.checked_tokens(
        gattn.ops.kda.family.KDA, {"q": q, "k": q}, v, q, q[..., 0], None, None
    )
    inputs = inputs._replace(k=change.get("relayout", torch.clone)(q), normalize="normalize" not in change)
    assert gattn.ops.delta.forwards.IS_FUSED.choose(inputs) == (reason is None)
    chosen = f"the portable kernel, because {reason}" if reason else "the Gluon kernel for Hopper"
    assert logged() == [f"The forward runs {chosen}"]


@pytest.mark.early
@pytest.mark.skipif(torch.cuda.is_available(), reason="needs the interpreter")
@pytest.mark.parametrize("marks", ["not thorough", pytest.param("thorough", marks=pytest.mark.thorough)])
@pytest.mark.parametrize("file", ["test_fused.py", "test_fused_backward.py"])
def test_the_fused_kernels_with_gluon_emulated(file, marks):
    assert passed_with_gluon_emulated(f"tests/ops/delta/{file}", marks) >= 5


@on_hopper
@pytest.mark.parametrize("in_gluon", [True, False], ids=["Gluon", "portable"])
def test_each_path_at_a_models_sizes(in_gluon, logged):
    with contextlib.nullcontext() if in_gluon else without_gluon():
        check(gattn.chunk_kda, oracle.kda, kda_case(2, 500, **SIZES))
    assert ["runs the Gluon" in message for message in logged()] == [in_gluon] * len(STAGES)


@on_hopper
@pytest.mark.parametrize(
    "options",
    [
        {"use_gate_in_kernel": True, "use_beta_sigmoid_in_kernel": True},
        {"use_gate_in_kernel": True, "lower_bound": -5.0, "use_beta_sigmoid_in_kernel": True, "lengths": [70, 200]},
        {"group": 3, "V": 80, "state_v_first": True, "scale": 0.0},
        {"V": 256, "initial_state": None, "output_final_state": False},
    ],
    ids=["softplus gate", "bounded gate, packed", "grouped", "wide values"],
)
def test_options(options, logged):
    case = kda_case(length=300, **SIZES | options)
    check(gattn.chunk_kda, oracle.kda, case | {name: between_nans(case[name]) for name in "qkvg"})
    assert all("runs the Gluon" in message for message in logged())


@on_hopper
@pytest.mark.parametrize("in_gluon", [True, False], ids=["Gluon", "portable"])
def test_gdn_takes_each_path(in_gluon, logged):
    with contextlib.nullcontext() if in_gluon else without_gluon():
        GDN.check(GDN.case(2, 300, **SIZES, **GDN_FUSED))
    assert ["runs the Gluon" in message for message in logged()] == [in_gluon] * len(STAGES)


@on_hopper
@pytest.mark.parametrize(
    ("rule", "seed"),
    [
        *(pytest.param(KDA, seed, id=f"kda-{seed}") for seed in range(8)),
        *(pytest.param(COMBA, seed, id=f"comba-{seed}") for seed in range(8, 12)),
        *(pytest.param(GDN, seed, id=f"gdn-{seed}") for seed in range(12, 16)),
    ],
)
def test_random_documents(rule, seed):
    """Their lengths wrap around the scans' three pipeline stages, and end anywhere in a chunk."""
    pick = random.Random(seed)
    lengths = [pick.choice([0, pick.randrange(70), pick.randrange(500)]) for _ in range(4)] + [64 * (seed % 8) + 9]
    case = rule.case(lengths=lengths, seed=seed, **SIZES)
    found = rule.check(case)
    assert torch.equal(results(rule.chunk, case, backward=False)["out"], found["out"])


@on_hopper
@torch.no_grad()
def test_intermediate_states_every_32_tokens():
    case = kda_case(2, 150, **SIZES)
    o, _, states = gattn.chunk_kda(**case, return_intermediate_states=True, chunk_size=32)
    assert_close(o, oracle.kda(**case)[0], 6e-3)
    for index in range(1, 5):
        start = case | {name: case[name][:, : 32 * index] for name in ("q", "k", "v", "g", "beta")}
        assert_close(states[:, index], oracle.kda(**start)[1], 6e-3)


@on_hopper
@pytest.mark.parametrize(("rule", "options"), [(KDA, {}), (GDN, {"heads": 1, "group": 2})], ids=["kda", "gdn"])
def test_a_full_card_repeats_its_bits_and_agrees_with_the_portable_kernels(rule, options):
    """Races show when programs share multiprocessors and loads are slow."""
    case = rule.case(200, 330, **SIZES, **options)
    first, *others = (results(rule.chunk, case) for _ in range(4))
    assert all(torch.equal(other[name], first[name]) for other in others for name in first)
    with without_gluon():
        assert_all_close(first, results(rule.chunk, case), torch.bfloat16)
