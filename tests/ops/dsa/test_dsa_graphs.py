"""The DSA ops under torch.library's checks, torch.compile, autocast, CUDA graphs and other streams."""

import pytest
import torch

from helpers.cases import assert_same_bits, converted, results, sampler, with_tensors
from helpers.dsa_cases import (
    ATTENTION,
    ATTENTIONS,
    FEW,
    FORMS,
    LOSS,
    MANY,
    each,
    each_form,
    each_fullest_op,
    each_op,
    few_and_many,
    random_indices,
)
from helpers.promises import (
    check_autocast,
    check_current_stream,
    check_fullgraph,
    check_no_host_sync,
    check_registration,
    check_replay,
    step,
)
from helpers.support import DEVICE


@each(
    "logits",
    "quantize",
    "topk",
    "indexer_topk",
    "paged attention",
    "pooled loss",
    "ranged loss",
    gpu=["attention", "loss"],
)
def test_opcheck(form, deterministic):
    check_registration(form, form.case(2), form.trains)


@each_op
def test_fullgraph(form, deterministic):
    """The forms with every option are compiled below, without Inductor, which takes seconds for each graph."""
    check_fullgraph(form, form.case(2), form.trains)


@each_fullest_op
def test_one_graph_supports_every_count_of_queries_and_keys(form, deterministic):
    torch.compiler.reset()
    compiled = torch.compile(form, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        # The first call's sizes differ from all others, or they are taken to equal them always.
        for Q, N in [(3, 112), (2, 64), *([(MANY, 320)] if DEVICE == "cuda" else [])]:
            case = form.case(Q) if form.op == "quantize_fp8" else form.case(Q, N=N)
            assert_same_bits(results(compiled, case, form.trains), results(form, case, form.trains))


@each_op
def test_autocast_changes_no_bits(form, deterministic):
    check_autocast(form, form.case(2), form.trains)
    check_autocast(form, form.case(1, dtype=torch.float32), form.trains)


@each_form
def test_meta_tensors_give_the_shapes_and_types(form):
    case = form.case(1)
    found, expected = step(form, with_tensors(case, lambda x: x.to("meta")), form.trains), step(form, case, form.trains)
    assert [(x.shape, x.dtype) for x in found.values()] == [(x.shape, x.dtype) for x in expected.values()]


@pytest.mark.parametrize(
    ("form", "name"),
    [("logits", "q"), ("logits", "k"), ("logits", "weights"), ("paged logits", "k_scale"), ("quantize", "x")],
)
def test_inference_ops_refuse_a_gradient(form, name):
    case = FORMS[form].case(1)
    case[name].requires_grad_()
    with pytest.raises(RuntimeError, match="no autograd formula|inference"):
        [*FORMS[form](**case).values()][-1].sum().backward()


@each("topk", "indexer_topk")
def test_keys_are_selected_inside_a_training_step(form):
    case = form.case(1)
    assert_same_bits(form(**converted(case, lambda x: x.detach().requires_grad_())), form(**case))


@each_fullest_op
def test_inference_mode_changes_no_bits(form):
    case = form.case(1)
    with torch.inference_mode():
        found = form(**case)
    assert_same_bits(found, form(**case))


@pytest.mark.gpu
@few_and_many
@each_form
def test_no_host_sync(form, Q, deterministic):
    check_no_host_sync(form, form.case(Q), form.trains)


@pytest.mark.gpu
@each_fullest_op
def test_the_current_stream_is_used(form, deterministic):
    check_current_stream(form, form.case(), form.trains)


@pytest.mark.gpu
@pytest.mark.parametrize("Q", [FEW, MANY])
@each_form
def test_a_captured_step_replays_with_other_ranges_indices_and_pages(form, Q, deterministic):
    check_replay(form, lambda seed: form.case(Q, seed=seed), form.trains)


@pytest.mark.gpu
@each("topk", "paged indexer_topk", "paged attention")
def test_a_captured_decode_step_replays_as_the_cache_fills(form):
    """One query, with a range and top-k indices that grow from a few keys to all."""

    def make(seed):
        case, length = form.case(1, N=131072, topk=2048, seed=seed), [5, 3000, 131072][seed]
        case["starts"][:], case["ends"][:] = length - 128 if "indices" in case else 0, length
        return case | ({"indices": random_indices(sampler(seed), 1, length, 2048)} if "indices" in case else {})

    check_replay(form, make, backward=False)


def with_keys_of_their_own(form, seed=0, **sizes):
    """No two queries select the same key, so the order of the atomics can't change a sum."""
    randn = sampler(seed)
    indices = random_indices(randn, 1, MANY * 96, MANY * 48).view(MANY, 48)
    return form.case(MANY, N=MANY * 96, seed=seed, indices=indices, **sizes)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("form", "sizes"),
    [(ATTENTION, {}), (ATTENTION, ATTENTIONS["glm_moe_dsa"]), (LOSS, {})],
    ids=["attention", "a model's attention", "loss"],
)
def test_float_atomics_keep_the_promises_too(form, sizes):
    case = with_keys_of_their_own(form, **sizes)
    check_no_host_sync(form, case, True)
    check_current_stream(form, case, True)
    check_replay(form, lambda seed: with_keys_of_their_own(form, seed, **sizes), True)
