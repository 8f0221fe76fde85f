"""MLA's expanded form in the models, and the choice between it and the absorbed form."""

from types import SimpleNamespace

import pytest
import torch
from torch.func import functional_call, grad
from transformers import DynamicCache, StaticCache

from helpers.dsa_models import (
    LENGTH,
    SETTINGS,
    batch,
    check_training,
    real_logits,
    same_topk_indices,
    stock_and_kernelized,
    train_step,
)
from helpers.support import DEVICE, gattn
from helpers.tiny_models import TOLERANCE, assert_same_gradients, compiled, error, gradients, positions_of, tokens

pytestmark = pytest.mark.usefixtures("own_mapping")

forms = gattn.layers.dsa.forms
# hy_v4_vl has hy_v4's layers.
every_mla_model = pytest.mark.parametrize("name", sorted(SETTINGS.keys() - {"deepseek_v4", "hy_v4_vl"}))
V32 = SimpleNamespace(qk_nope_head_dim=128, qk_rope_head_dim=64, v_head_dim=128, kv_lora_rank=512)


@pytest.fixture
def expand(monkeypatch):
    """Sets how many of a row's queries take the expanded form."""

    def choose(most):
        monkeypatch.setattr(forms, "count_expanded", lambda attention, length, keys, topk: min(most, length))

    return choose


@pytest.mark.parametrize(
    ("length", "keys", "topk", "expected"),
    [
        (512, 512, 2048, 512),
        (4096, 4096, 2048, 4096),
        (8192, 8192, 2048, 8192),
        (131072, 131072, 2048, 6912),
        (2048, 4096, 2048, 2048),  # a prefill's second call
        (128, 4096, 2048, 0),  # too few queries to repay expanding the cache
        (4096, 32768, 2048, 0),
        (1, 1, 2048, 0),
        (4, 900, 2048, 0),
        (32768, 32768, None, 32768),
        (128, 32768, None, 0),
    ],
)
def test_the_choice_for_deepseek_v32(length, keys, topk, expected):
    assert forms.count_expanded(V32, length, keys, topk) == expected


def test_heads_past_the_kernels_limit_stay_absorbed():
    assert forms.count_expanded(SimpleNamespace(**vars(V32) | {"v_head_dim": 272}), 512, 512, 2048) == 0


@pytest.mark.parametrize("most", [99, 5], ids=["all", "the first"])
@every_mla_model
def test_logits_and_gradients(name, most, expand, calls):
    expand(most)
    check_training(*stock_and_kernelized(name), batch("left"))
    assert (calls["expanded_op"], calls["sparse_attention"]) == (2, 2 * (most < LENGTH))


@pytest.mark.parametrize("most", [99, 5], ids=["all", "the first"])
@torch.no_grad()
def test_packed_documents(most, expand):
    expand(most)
    (stock, model), lengths = stock_and_kernelized(index_topk=16), [2, 7, 1]
    ids = tokens(1, sum(lengths))
    alone = torch.cat([stock(document).logits for document in ids.split(lengths, 1)], 1)
    assert error(model(ids, position_ids=positions_of(lengths), use_cache=False).logits, alone) < TOLERANCE


@pytest.mark.parametrize("name", ["deepseek_v32", "glm5_next"])
@pytest.mark.parametrize("dense", [False, True], ids=["top-k", "warm-up"])
@torch.no_grad()
def test_a_nan_reaches_only_its_own_document(name, dense, expand, each_path):
    """An indexer never selects that token, so only the warm-up's later queries see it."""

    def logits():
        with gattn.indexer_losses(model, dense=dense):
            return model(inputs_embeds=embeds, position_ids=positions_of([3, 4, 3]), use_cache=False).logits[0]

    expand(99)
    model = stock_and_kernelized(name, index_topk=16)[1]
    embeds, others = model.get_input_embeddings()(tokens(1, 10)), [0, 1, 2, 3, 7, 8, 9]
    expected = logits()
    embeds[:, 4] = torch.nan
    found = logits()
    assert found[4 : 7 if dense else 5].isnan().all() and torch.equal(found[others], expected[others])


@pytest.mark.parametrize("static", [False, True], ids=["dynamic", "static"])
@torch.no_grad()
def test_a_prefill_in_two_calls(static, expand):
    expand(3)
    (stock, model), ids = stock_and_kernelized(index_topk=16), tokens(2, 9)
    cache = StaticCache(model.config, 12) if static else DynamicCache(config=model.config)
    found = torch.cat([model(part, cache=cache).logits for part in ids.split([4, 5], 1)], 1)
    assert error(found, stock(ids).logits) < TOLERANCE


def step_with_losses(model, inputs, dense, wrapper=None):
    model.zero_grad()
    with gattn.indexer_losses(model.train(), dense=dense) as losses:
        logits = real_logits((model if wrapper is None else wrapper)(**inputs, use_cache=False), inputs)
    (sum(losses) + logits.square().mean()).backward()
    found = {key: x.clone() for key, x in gradients(model).items() if "rotary_emb" not in key}
    return torch.stack(losses), found


def assert_same_losses(found, expected):
    assert error(found[0], expected[0]) < TOLERANCE
    assert_same_gradients(found[1], expected[1])


@pytest.mark.parametrize(("dense", "most"), [(False, 5), (False, 99), (True, 99)], ids=["the first", "all", "warm-up"])
@every_mla_model
def test_the_losses_equal_the_absorbed_forms(name, dense, most, expand, calls):
    """With one layer, both forms give the indexer the same inputs."""
    model, inputs = stock_and_kernelized(name)[1], batch("holes")
    model.get_decoder().layers = model.get_decoder().layers[:1]
    expected = step_with_losses(model, inputs, dense)
    expand(most)
    assert_same_losses(step_with_losses(model, inputs, dense), expected)
    assert (calls["expanded_op"], calls["warm_up_op"]) == (1, dense)


def test_a_warm_up_under_a_sink_that_takes_nearly_all_the_weight(expand):
    model, inputs = stock_and_kernelized("hy_v4")[1], batch()
    for layer in model.get_decoder().layers:
        layer.self_attn.sinks.data += 200
    expected = step_with_losses(model, inputs, dense=True)
    expand(99)
    found = step_with_losses(model, inputs, dense=True)
    assert found[0].all() and error(found[0], expected[0]) < TOLERANCE


@pytest.mark.parametrize(("dense", "most"), [(False, 5), (True, 99)], ids=["the first", "warm-up"])
def test_checkpointed_and_compiled(dense, most, expand):
    expand(most)
    one_layer = {"num_hidden_layers": 1, "layer_types": ["indexed_attention"], "mlp_layer_types": ["dense"]}
    model, inputs = stock_and_kernelized(**one_layer)[1], batch()
    expected = step_with_losses(model, inputs, dense)
    assert_same_losses(step_with_losses(model, inputs, dense, compiled(model)), expected)
    model.gradient_checkpointing_enable()
    assert_same_losses(step_with_losses(model, inputs, dense), expected)


def test_changing_lengths_compile_a_few_graphs(no_interpreter, monkeypatch):
    """The choice itself, with tiles of four queries: each form, and both together."""
    monkeypatch.setattr(forms, "LEAST_QUERIES", 4)
    one_layer = {"num_hidden_layers": 1, "layer_types": ["indexed_attention"], "mlp_layer_types": ["dense"]}
    model, graphs = stock_and_kernelized(**one_layer)[1], []
    torch.compiler.reset()
    graph = torch.compile(
        model, fullgraph=True, dynamic=True, backend=lambda traced, _: graphs.append(traced) or traced
    )
    with torch.no_grad():
        for ids in (tokens(1, length) for length in (5, 6, 7, 50, 61, 70, 90, 3)):
            assert error(graph(ids, use_cache=False).logits, model(ids, use_cache=False).logits) < TOLERANCE
    assert ["expanded_attention" in traced.code for traced in graphs] == [True, True, False]


def test_deepseek_v4s_norms_keep_their_transforms_and_second_derivative():
    def derivatives(model):
        def loss(**replaced):
            return functional_call(model, replaced, (tokens(1, 9),), {"use_cache": False}).logits.square().mean()

        last = model.requires_grad_(False).model.layers[-1].mlp.shared_experts.down_proj.weight.requires_grad_()
        (first,) = torch.autograd.grad(loss(), last, create_graph=True)
        (second,) = torch.autograd.grad(first.square().sum(), last)
        last.requires_grad_(False)
        return second, grad(lambda x: loss(**{"model.norm.weight": x}))(model.model.norm.weight.detach())

    for found, expected in zip(*map(derivatives, stock_and_kernelized("deepseek_v4")[::-1]), strict=True):
        assert error(found, expected) < TOLERANCE


def test_under_autocast(expand):
    stock, model = stock_and_kernelized(index_topk=32)
    expand(5)
    with torch.autocast(DEVICE, torch.bfloat16), same_topk_indices(model, stock):
        found, expected = train_step(model), train_step(stock)
    assert found[0].dtype == expected[0].dtype and error(found[0], expected[0]) < 0.03
    assert {key: x.dtype for key, x in found[1].items()} == {key: x.dtype for key, x in expected[1].items()}
