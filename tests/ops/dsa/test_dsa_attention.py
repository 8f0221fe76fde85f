"""Sparse attention, forward and backward, against the oracle."""

import pytest
import torch

from helpers.cases import (
    DTYPES,
    assert_same_bits,
    converted,
    exact_in_every_type,
    guarded_results,
    results,
)
from helpers.dsa_cases import (
    ATTENTION,
    ATTENTIONS,
    FEW,
    FORMS,
    MANY,
    assert_accurate,
    check_dsa,
    few_and_many,
    integers,
    on_gpu,
)
from helpers.support import DEVICE, gattn

pytestmark = pytest.mark.usefixtures("each_path")

PAGED = FORMS["paged attention"]


@pytest.mark.kernels_ci
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_types(dtype):
    check_dsa(ATTENTION, ATTENTION.case(dtype=dtype))


def test_mixed_types():
    case = converted(PAGED.case(), exact_in_every_type)
    check_dsa(PAGED, case | {"kv": case["kv"].float(), "k_rope": case["k_rope"].bfloat16()})


@pytest.mark.gpu
@pytest.mark.parametrize("model", ATTENTIONS)
def test_the_models_in_training_and_decode(model):
    sizes = {"N": 2560, "topk": 2048} | ATTENTIONS[model]
    check_dsa(ATTENTION, ATTENTION.case(MANY, **sizes))
    for Q in (1, 5):
        check_dsa(ATTENTION, ATTENTION.case(Q, **sizes), backward=False)


@pytest.mark.gpu
@pytest.mark.parametrize(("model", "Q", "N"), [("deepseek_v32", 1, 131072), ("16 heads, k_rope", 64, 16384)])
def test_the_models_on_a_paged_cache(model, Q, N):
    check_dsa(ATTENTION, ATTENTION.case(Q, N=N, topk=2048, page=64, **ATTENTIONS[model]), backward=False)


@pytest.mark.parametrize(
    "sizes",
    [
        {"H": 128, "D": 576, "value_dim": 512, "R": 64},
        {"H": 16, "D": 576, "value_dim": 512},
        {"H": 64, "D": 512},
        {"H": 32, "D": 192, "value_dim": 128},
        {"H": 64, "D": 256},
        {"H": 1, "D": 1},
        {"H": 5, "D": 37, "value_dim": 3},
        {"H": 70, "D": 100, "value_dim": 77},
        {"H": 17, "D": 29, "R": 9, "value_dim": 25},
        {"H": 3, "D": 129, "R": 128},
        {"H": 2, "D": 640, "R": 128, "value_dim": 600},
        {"H": 20, "D": 640, "dtype": torch.float32},
    ],
    ids=lambda sizes: " ".join(f"{name}={size}" for name, size in sizes.items()),
)
def test_any_head_count_and_widths(sizes):
    check_dsa(
        ATTENTION, ATTENTION.case(**({"Q": MANY, "N": 2560, "topk": 2048} if DEVICE == "cuda" else {"Q": 2}) | sizes)
    )


@pytest.mark.parametrize(("Q", "topk"), [(2, 1), (2, 65), (1, 300), on_gpu(FEW, 2063), on_gpu(MANY, 2063)])
def test_any_topk(Q, topk):
    case = ATTENTION.case(Q, N=2 * topk, topk=topk)
    found = check_dsa(ATTENTION, case, backward=topk > 1)  # with one key, dq is zero and has no relative accuracy
    assert found["out"].any()


def test_many_queries_keep_their_keys_in_one_program():
    check_dsa(PAGED, PAGED.case(MANY, topk=200, N=320), backward=DEVICE == "cuda")


def test_one_query_splits_its_indices_and_its_range_and_counts_its_sink_once():
    case = PAGED.case(1, N=640, topk=400, starts=integers([7]), ends=integers([333]))
    case["indices"][0, 64:256] = -1  # some programs get no key
    check_dsa(PAGED, case)


@few_and_many
def test_every_option_in_training_and_inference(Q):
    case = PAGED.case(Q, scale=0.21)
    trained = check_dsa(PAGED, case)
    inferred = guarded_results(PAGED, case | {"return_lse": False}, backward=False)
    assert_same_bits(inferred, {"out": trained["out"]})


def test_lse_has_no_gradient():
    out, lse = gattn.sparse_attention(**converted(ATTENTION.case(), torch.Tensor.requires_grad_))
    assert out.requires_grad and not lse.requires_grad


@pytest.mark.parametrize("name", ["q", "kv", "k_rope", "sink"])
def test_one_input_alone_may_need_a_gradient(name):
    case = PAGED.case(2)
    expected = results(PAGED.oracle, converted(case, torch.Tensor.double))[f"d{name}"]
    alone = results(lambda **leaf: PAGED(**case | leaf), {name: case[name]})[f"d{name}"]
    assert_accurate({"d": alone}, {"d": expected}, torch.bfloat16)


def test_frozen_keys_cost_no_gradient(monkeypatch):
    monkeypatch.setattr(gattn.ops.dsa.attention.bwd, "accumulate", lambda *_: pytest.fail("it was summed"))
    case = PAGED.case(1)
    assert results(lambda q: PAGED(**case | {"q": q}), {"q": case["q"]})["dq"].any()


@pytest.mark.parametrize("scale", [0.0, -0.2])
def test_scales_that_are_not_positive(scale):
    check_dsa(ATTENTION, ATTENTION.case(scale=scale))


@few_and_many
def test_logits_far_from_zero(Q):
    """Each query's are all near +170 or -170, where an exponential overflows or vanishes."""
    case = ATTENTION.case(Q, N=320, topk=200)
    case["kv"][:, 0], case["q"][::2, :, 0], case["q"][1::2, :, 0] = 2, 600, -600
    check_dsa(ATTENTION, case)


@few_and_many
def test_sinks_of_any_size(Q):
    case = PAGED.case(Q)
    case["sink"][:4] = torch.tensor([-torch.inf, -1e4, 200, 1e4])
    case["indices"][1], case["ends"][1] = -1, 0
    found = check_dsa(PAGED, case)
    assert not found["out"][1].any() and found["dsink"][0] == 0


@pytest.mark.parametrize("Q", [1, FEW, on_gpu(MANY)])
def test_an_infinite_sink_silences_its_head(Q):
    case = PAGED.case(Q, N=640, topk=400 if Q == 1 else 48)
    case["sink"][1] = 1e4
    expected = check_dsa(PAGED, case, deterministic=True)
    case["sink"][1] = expected["lse"][:, 1] = torch.inf
    assert_same_bits(guarded_results(PAGED, case), expected)


@few_and_many
def test_a_range_alone_is_causal_attention_within_documents(Q):
    positions = 200 + integers(range(Q))
    check_dsa(ATTENTION, ATTENTION.case(Q, N=400, indices=None, starts=positions // 67 * 67, ends=positions + 1))


@few_and_many
def test_a_key_named_twice_counts_twice(Q):
    """Within a tile, across tiles, and once more by the range."""
    case = PAGED.case(Q, topk=80)
    case["indices"][:, 1::2] = case["ends"][:, None] - 1
    check_dsa(PAGED, case)


@pytest.mark.parametrize("page", [1, 5, 256])
def test_any_page_size(page):
    check_dsa(PAGED, PAGED.case(2, N=512 // page * page, page=page))


@pytest.mark.parametrize(
    ("Q", "budget", "deterministic"),
    [(3, 1, False), (5, 2**15, True), on_gpu(1000, 2**20, False)],
    ids=["a query is over the budget", "deterministic", "many"],
)
def test_the_backward_in_slabs(Q, budget, deterministic, monkeypatch):
    monkeypatch.setattr(gattn.ops.dsa.attention.bwd, "SLAB_BYTES", budget)
    check_dsa(PAGED, PAGED.case(Q), deterministic=deterministic)


@pytest.mark.parametrize(
    "sizes",
    [{}, on_gpu({"Q": MANY, "N": 2560, "topk": 2048, **ATTENTIONS["deepseek_v32, k_rope"]})],
    ids=["tiny", "model"],
)
def test_deterministic_mode_is_as_accurate_and_repeats_its_bits(sizes):
    case = ATTENTION.case(**sizes)
    assert_same_bits(check_dsa(ATTENTION, case, deterministic=True), guarded_results(ATTENTION, case))
