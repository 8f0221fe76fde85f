"""The indexer's KL loss and its gradients, against the oracle and in training."""

import pytest
import torch

from helpers import oracle
from helpers.cases import (
    DTYPES,
    assert_close,
    assert_same_bits,
    converted,
    exact_in_every_type,
    guarded_results,
    results,
    sampler,
)
from helpers.dsa_cases import FEW, FORMS, LOSS, LOSSES, MANY, check_dsa, few_and_many, integers, on_gpu, windows
from helpers.support import DEVICE, gattn

pytestmark = pytest.mark.usefixtures("each_path")

POOLED = FORMS["pooled loss"]
TRAINED = ["index_q", "index_k", "weights"]


@pytest.mark.kernels_ci
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_types(dtype):
    check_dsa(LOSS, LOSS.case(dtype=dtype, topk=100))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(
    "sizes",
    [{"topk": 40}, pytest.param({"N": 2560, "topk": 2048, "H": 32, "D": 576, "R": 64}, marks=pytest.mark.gpu)],
    ids=str,
)
def test_a_sink_that_outweighs_every_key_leaves_the_target_as_it_is(sizes, dtype):
    """Each query's probabilities shrink by another factor, down to e^−300."""
    case = LOSS.case(lse=True, dtype=dtype, **sizes)
    case["lse"] = case["lse"].float() + torch.linspace(60, 300, len(case["lse"]), device=DEVICE)[:, None]
    assert check_dsa(LOSS, case)["loss"].all()


def test_mixed_types():
    case = converted(POOLED.case(), exact_in_every_type)
    types = {"index_k": torch.float32, "q": torch.bfloat16, "k_rope": torch.float32, "lse": torch.float32}
    check_dsa(POOLED, case | {name: case[name].to(dtype) for name, dtype in types.items()})


@pytest.mark.gpu
@pytest.mark.parametrize("model", LOSSES)
def test_the_models(model):
    check_dsa(LOSS, LOSS.case(MANY, **{"N": 2560, "topk": 2048, "index_width": 128} | LOSSES[model]))


@pytest.mark.parametrize(
    "sizes",
    [
        {"index_heads": 3, "index_width": 5, "H": 1, "D": 1},
        {"index_heads": 70, "index_width": 72, "H": 5, "D": 37, "R": 9, "topk": 65},
        {"index_heads": 1, "index_width": 128, "H": 130, "D": 576, "group": 3, "topk": 21},
        {"index_heads": 130, "index_width": 256, "H": 20, "D": 640, "dtype": torch.float32},
        on_gpu({"Q": MANY, "N": 2560, "topk": 2063}),
    ],
    ids=lambda sizes: " ".join(f"{name}={size}" for name, size in sizes.items()),
)
def test_any_head_counts_widths_and_topk(sizes):
    check_dsa(LOSS, LOSS.case(**{"Q": FEW if DEVICE == "cuda" else 2} | sizes))


@few_and_many
def test_every_option_in_training_and_inference(Q):
    case = POOLED.case(Q, scale=0.21)
    assert_same_bits(guarded_results(POOLED, case, backward=False), {"loss": check_dsa(POOLED, case)["loss"]})


def test_the_target_uses_the_lse_of_an_attention_with_a_sink_and_a_window():
    case = LOSS.case()
    attention = {name: case[name] for name in ("q", "kv", "indices")} | windows(sampler(1), FEW, 160, 30)
    attention["sink"] = torch.linspace(0, 12, 16, device=DEVICE)  # some heads give almost nothing to their keys
    _, lse = gattn.sparse_attention(**attention, return_lse=True)
    found = check_dsa(LOSS, case | {"lse": lse})["loss"]
    _, exact = oracle.sparse_attention(**attention, return_lse=True)
    assert_close(found, oracle.indexer_kl_loss(**case, lse=exact), 6e-3)
    assert not torch.allclose(found.double(), oracle.indexer_kl_loss(**case), rtol=0.03)


def test_a_key_selected_twice_counts_twice():
    case = LOSS.case()
    case["indices"][:, 1::4] = 7
    check_dsa(LOSS, case)


@pytest.mark.parametrize("lse", [False, True], ids=["own softmax", "given lse"])
def test_missing_indices_and_missing_rows_of_kv(lse):
    case = POOLED.case(4, lse=lse)
    case["indices"][0] = -1  # its groups stay
    case["kv_indices"][1] = -1  # no target mass
    case["indices"][2, ::3] = 160
    case["kv_indices"][2, ::2, 0], case["kv_indices"][3, ::2] = 320, -7
    if lse:
        case["lse"][0] = -torch.inf  # as the attention gives it for a query with no key
    found = check_dsa(POOLED, case)
    assert not any(found[name][:2].any() for name in ("loss", "dindex_q", "dweights"))


@pytest.mark.parametrize("name", ["index_k", "kv"])
def test_kv_may_have_more_or_fewer_rows_than_index_k(name):
    case = LOSS.case()
    check_dsa(LOSS, case | {name: case[name][:96]})


def test_logits_far_apart_in_the_indexer_and_in_the_attention():
    """Most probabilities underflow on both sides."""
    case = LOSS.case()
    check_dsa(LOSS, case | {"weights": 300 * case["weights"], "q": 50 * case["q"]})


def test_a_padding_query_may_hold_nan(deterministic):
    case = LOSS.case(3)
    case["indices"][1] = -1
    clean = results(LOSS, case)
    for name in ("index_q", "weights", "q"):
        case[name][1] = torch.nan
    assert_same_bits(results(LOSS, case), clean)


def test_the_backward_keeps_nothing_of_the_attention():
    case, saved = converted(POOLED.case(1), torch.Tensor.requires_grad_), []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        gattn.indexer_kl_loss(**case)
    assert [name for name, x in case.items() if any(x is y for y in saved)] == [*TRAINED, "indices"]


def test_the_attentions_inputs_get_no_gradient():
    case = converted(POOLED.case(1), torch.Tensor.requires_grad_)
    gattn.indexer_kl_loss(**case).sum().backward()
    assert [name for name, x in case.items() if x.grad is not None] == TRAINED


@pytest.mark.parametrize(
    "sizes",
    [{}, on_gpu({"Q": MANY, "N": 2560, "topk": 2048, "index_width": 128, **LOSSES["deepseek_v32"]})],
    ids=["tiny", "model"],
)
def test_deterministic_mode_is_as_accurate_and_repeats_its_bits(sizes):
    case = LOSS.case(**sizes)
    assert_same_bits(check_dsa(LOSS, case, deterministic=True), guarded_results(LOSS, case))


def test_a_small_indexer_learns_the_attentions_choices():
    """It trains on every key, as in a model's dense warm-up, and is then asked for the attention's best few."""
    Q, N, best = (64 if DEVICE == "cuda" else 2), 48, 6
    case = LOSS.case(Q, N=N, indices=integers(range(N)).expand(Q, N))
    case["q"] = 2 * case["q"][:, :1] + case["q"] / 2  # heads that agree, so that some keys stand out
    attention = (case["q"].float() @ case["kv"].float().T / 48**0.5).softmax(2).sum(1)
    parameters = {name: case[name].float().requires_grad_() for name in TRAINED}
    optimizer = torch.optim.Adam(parameters.values(), 0.03)

    def indexer():
        return [parameters["index_q"].bfloat16(), parameters["index_k"].bfloat16(), parameters["weights"]]

    def recall():
        selected = gattn.indexer_topk(*indexer(), integers([0] * Q), integers([N] * Q), best)
        return (selected[:, :, None] == attention.topk(best).indices[:, None]).any(2).float().mean()

    assert recall() < 0.4
    losses = []
    for _ in range(150 if DEVICE == "cuda" else 25):
        loss = gattn.indexer_kl_loss(*indexer(), case["indices"], case["q"], case["kv"]).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 10
    assert recall() > 0.8
