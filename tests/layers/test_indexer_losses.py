"""`indexer_losses`, against the dense scores and attention weights of the stock models."""

import contextlib
import copy
import gc
import importlib
import weakref
from functools import partial

import pytest
import torch
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_map_only
from transformers.integrations.finegrained_fp8 import FP8Linear

from helpers.dsa_models import (
    SETTINGS,
    batch,
    dsa_model,
    every_model,
    every_model_but_on_the_cpu_only,
    first_attention,
    indexers,
    real_logits,
    same_topk_indices,
    stock_and_kernelized,
)
from helpers.support import DEVICE, gattn
from helpers.tiny_models import TOLERANCE, assert_same_gradients, compiled, error, gradients, process_group

pytestmark = pytest.mark.usefixtures("own_mapping")


def dense_losses(stock, inputs, monkeypatch):
    """Each indexer's KL from its own scores, caught on their way into the top-k, and from the attention's weights."""
    source, scores = importlib.import_module(type(stock).__module__), []
    select = source.select_topk_indices
    monkeypatch.setattr(source, "select_topk_indices", lambda x, *rest: scores.append(x) or select(x, *rest))

    def with_gradients(indexer):
        forward = type(indexer).forward
        forward = forward if "DeepseekV4" in type(indexer).__name__ else forward.__wrapped__  # out of no_grad

        def call(*args, **kwargs):
            args, kwargs = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs))
            return forward(indexer, *args, **kwargs)

        return call

    for indexer in indexers(stock):
        indexer.forward = with_gradients(indexer)
    stock.set_attn_implementation("eager")
    attentions = stock(**inputs, output_attentions=True, use_cache=False).attentions
    real, losses = inputs["input_ids"] > 0, []
    for indexer, logits in zip(indexers(stock), scores, strict=True):
        mass = attentions[indexer.layer_idx].detach().double().sum(1)
        mass = mass_by_key(indexer, mass, real, logits.shape[2])
        chosen = (mass > 0) & logits.isfinite() & real[..., None]
        target = (mass * chosen) / (mass * chosen).sum(2, keepdim=True).clamp_min(1e-300)
        predicted = logits.double().masked_fill(~chosen, -1e9).log_softmax(2)
        losses.append((target.xlogy(target) - target * predicted).sum() / real.sum())
    return losses


def mass_by_key(indexer, mass, real, keys):
    """From the attention's keys to the indexer's: the compressed ones, or the real tokens in pools."""
    if hasattr(indexer, "compress_rate"):
        return mass[..., -keys:]
    owners = (real.cumsum(1) - 1).clamp_min(0) // getattr(indexer, "index_kpool", 1)
    return mass.new_zeros(*mass.shape[:2], keys).scatter_add(2, owners[:, None].expand_as(mass), mass * real[:, None])


@pytest.mark.parametrize("padding", [pytest.param(None, marks=pytest.mark.gpu), "left"])
@every_model
def test_the_losses_and_their_gradients(name, padding, monkeypatch):
    (stock, model), inputs = stock_and_kernelized(name), batch(padding)
    with same_topk_indices(model, stock):
        with gattn.indexer_losses(model) as losses:
            model(**inputs)
        expected = dense_losses(stock, inputs, monkeypatch)
    assert [(loss.shape, loss.dtype) for loss in losses] == [((), torch.float32)] * len(indexers(model))
    assert error(torch.stack(losses), torch.stack(expected)) < TOLERANCE
    for each in (losses, expected):
        sum(each).backward()
    assert gradients(model).keys() == {key for key, _ in model.named_parameters() if ".indexer." in key}
    assert_same_gradients(gradients(model), gradients(stock))


@pytest.mark.skipif(DEVICE == "cuda", reason="the kernels' tf32 could flip an indexer's ReLU against stock's")
@pytest.mark.parametrize("padding", [None, "holes"])
@every_model
def test_the_dense_warm_up_is_the_stock_model_keeping_every_key(name, padding, monkeypatch, no_interpreter):
    stock, model, inputs = dsa_model(name, index_topk=32), stock_and_kernelized(name)[1], batch(padding)
    monkeypatch.setattr(gattn.layers.dsa.selection, "indexer_topk", lambda **_: pytest.fail("keys were selected"))
    with gattn.indexer_losses(model, dense=True) as losses:
        logits = real_logits(model(**inputs), inputs)
    expected, expected_logits = dense_losses(stock, inputs, monkeypatch), real_logits(stock(**inputs), inputs)
    assert error(torch.stack(losses), torch.stack(expected)) < TOLERANCE
    assert error(logits, expected_logits) < TOLERANCE
    for each, scores in ((losses, logits), (expected, expected_logits)):
        (sum(each) + scores.square().mean()).backward()
    assert_same_gradients(*({k: x for k, x in gradients(m).items() if "rotary_emb" not in k} for m in (model, stock)))


def step(model, inputs=None, wrapper=None, dense=False):
    """The backward comes after the block."""
    inputs = inputs or batch(length=6)
    with gattn.indexer_losses(model.train(), dense=dense) as losses:
        loss = (model if wrapper is None else wrapper)(**inputs, labels=inputs["input_ids"], use_cache=False).loss
    (loss + sum(losses)).backward()
    found = {key: getattr(grad, "full_tensor", grad.clone)() for key, grad in gradients(model).items()}
    model.zero_grad()
    return torch.stack(losses), found


def assert_same_losses(actual, expected):
    assert error(actual[0], expected[0]) < TOLERANCE
    assert_same_gradients(actual[1], expected[1])


def test_they_change_no_logit_and_no_other_gradient(deterministic):
    _, model = stock_and_kernelized()
    ids = batch(length=6)["input_ids"]
    model.train()(ids, labels=ids, use_cache=False).loss.backward()
    expected = gradients(model)
    model.zero_grad()
    found = step(model)[1]
    assert {key for key in found if ".indexer." not in key} == expected.keys()
    assert all(torch.equal(found[key], expected[key]) for key in expected)


@pytest.mark.parametrize(
    ("name", "options"),
    [*((name, {}) for name in SETTINGS), ("glm5_next", {"index_kpool_always_select_tail": False})],
    ids=[*SETTINGS, "glm5_next, no tail"],
)
def test_the_dense_warm_up_equals_a_top_k_of_every_key(name, options):
    every_key, few = (stock_and_kernelized(name, index_topk=topk, **options)[1] for topk in (32, 2))
    assert_same_losses(step(few, batch("left"), dense=True), step(every_key, batch("left")))


@torch.no_grad()
@every_model_but_on_the_cpu_only("deepseek_v32", "glm5_next", "deepseek_v4")
def test_the_dense_warm_up_continues_a_cache(name):
    (_, model), ids = stock_and_kernelized(name), batch()["input_ids"]
    with gattn.indexer_losses(model, dense=True, num_items_in_batch=1) as whole:
        expected = model(ids).logits[:, 5:]
    with gattn.indexer_losses(model, dense=True, num_items_in_batch=1) as parts:
        found = model(ids[:, 5:], past_key_values=model(ids[:, :5], use_cache=True).past_key_values).logits
    assert error(found, expected) < TOLERANCE and error(sum(parts), sum(whole)) < TOLERANCE


@pytest.mark.parametrize("dense", [False, True])
@pytest.mark.parametrize("long_row", [0, 10**6], ids=["row by row", "paged"])
def test_queries_in_slabs(long_row, dense, monkeypatch):
    (_, model), inputs = stock_and_kernelized("glm5_next"), batch("right", 7)
    expected = step(model, inputs, dense=dense)
    for constant, value in {"MOST_QUERIES": 4, "MOST_CPU_QUERIES": 4, "LONG_ROW": long_row, "MANY_PAIRS": 0}.items():
        monkeypatch.setattr(gattn.layers.dsa.slabs, constant, value)
    assert_same_losses(step(model, inputs, dense=dense), expected)


@every_model_but_on_the_cpu_only(thorough=["hy_v4"])
def test_gradient_checkpointing(name):
    model = dsa_model(name)
    gattn.kernelize(model)
    expected = step(model)
    model.activation_checkpointing_enable({"use_reentrant": False})
    assert_same_losses(step(model), expected)


@pytest.mark.parametrize(
    ("name", "layer"),
    [("deepseek_v32", 0), *((name, 1) for name in ("glm_moe_dsa", "hy_v4", "glm5_next", "mistral_large4"))],
)
def test_the_dense_warm_up_refuses_a_stock_layer_that_selects_or_shares_keys(name, layer):
    _, model = stock_and_kernelized(name)
    gattn.unkernelize(model.get_decoder().layers[layer].self_attn)
    with pytest.raises(ValueError, match=f"layers.{layer}.self_attn is not kernelized"):
        gattn.indexer_losses(model, dense=True).__enter__()


@torch.no_grad()
def test_a_query_of_the_dense_warm_up_lists_only_its_own_rows_keys(monkeypatch):
    (_, model), ranges, widths = stock_and_kernelized("glm_moe_dsa"), gattn.ops.dsa.loss.ranges, set()
    as_indices = ranges.as_indices
    monkeypatch.setattr(ranges, "as_indices", lambda *x: widths.add((found := as_indices(*x)).shape[1]) or found)
    with gattn.indexer_losses(model, dense=True):
        model(batch(length=6)["input_ids"].repeat(4, 1))
    assert widths == {16}


def test_a_checkpointed_warm_up_stays_dense_after_its_block():
    _, model = stock_and_kernelized("glm_moe_dsa")
    expected = step(model, dense=True)
    model.activation_checkpointing_enable({"use_reentrant": False})
    assert_same_losses(step(model, dense=True), expected)
    assert error(step(model)[0], expected[0]) > 10 * TOLERANCE


@torch.no_grad()
def test_each_pass_adds_its_losses_until_the_block_ends():
    (_, model), inputs = stock_and_kernelized("glm_moe_dsa"), batch(length=3)
    other = copy.deepcopy(model)
    with gattn.indexer_losses(model) as outer:
        model(**inputs)
        other(**inputs)
        with gattn.indexer_losses(model) as inner:
            model.model(**inputs)
        model(**inputs)
    model(**inputs)
    assert (len(outer), len(inner)) == (2, 1) and outer[0] == outer[1] == inner[0] > 0


def test_a_backward_inside_the_block_adds_nothing_and_an_unused_loss_is_freed():
    _, model = stock_and_kernelized("glm_moe_dsa")
    model.train().activation_checkpointing_enable({"use_reentrant": False})
    with gattn.indexer_losses(model) as losses:
        model(**batch(length=3)).logits.sum().backward()
    assert len(losses) == 1
    unused = weakref.ref(losses[0])
    del losses
    gc.collect()
    assert unused() is None


def fsdp2(model, **options):
    for part in (*model.model.layers, model):
        fully_shard(part, **options)
    return model


PARALLELISMS = {
    "FSDP2": fsdp2,
    "FSDP2, not resharding": partial(fsdp2, reshard_after_forward=False),
    "DDP": partial(DistributedDataParallel, find_unused_parameters=True),  # as Trainer has it
}


@pytest.mark.parametrize(
    "frozen", [pytest.param(False, marks=pytest.mark.thorough), True], ids=["all train", "the indexers alone"]
)
@pytest.mark.parametrize("way", PARALLELISMS)
@process_group()
def test_data_parallelism(way, frozen):
    _, model = stock_and_kernelized("glm_moe_dsa")
    for key, parameter in model.named_parameters():
        parameter.requires_grad_(".indexer." in key or not frozen)
    expected, wrapper = step(copy.deepcopy(model)), PARALLELISMS[way](model)
    for _ in range(2):
        assert_same_losses(step(model, wrapper=wrapper), expected)


@pytest.mark.thorough
def test_a_model_compiled_outside_the_block_gives_them_and_then_compiles_no_more():
    _, model = stock_and_kernelized(num_hidden_layers=1, layer_types=["indexed_attention"], mlp_layer_types=["dense"])
    expected, inputs, graph = step(copy.deepcopy(model)), batch(length=6), compiled(model.train(), inductor=False)
    graph(**inputs, labels=inputs["input_ids"], use_cache=False)
    assert_same_losses(step(model, wrapper=graph), expected)
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert_same_losses(step(model, wrapper=graph), expected)
    assert_same_losses(step(model, wrapper=graph, dense=True), step(model, dense=True))
    with pytest.warns(UserWarning, match="the model got num_items_in_batch"), gattn.indexer_losses(model):
        graph(**inputs, use_cache=False, num_items_in_batch=5)


def test_the_indexer_of_a_frozen_model_learns():
    _, model = stock_and_kernelized("glm_moe_dsa", index_topk=32)
    model.requires_grad_(False)
    optimizer, history = torch.optim.Adam(indexers(model)[0].requires_grad_().parameters(), 0.01), []
    for _ in range(8):
        with gattn.indexer_losses(model) as losses:
            model(**batch(length=24 if DEVICE == "cuda" else 5))
        optimizer.zero_grad()
        sum(losses).backward()
        optimizer.step()
        history.append(losses[0].item())
    assert history[-1] < history[0] / 2


def checkpoint_reentrantly(model):
    model.train().activation_checkpointing_enable({"use_reentrant": True})
    return model


def with_a_stock_indexer(model):
    gattn.unkernelize(first_attention(model).indexer)
    return model


@pytest.mark.parametrize(
    ("prepare", "message"),
    [
        (checkpoint_reentrantly, "use_reentrant=False"),
        (with_a_stock_indexer, "needs gattn's indexer"),
        (lambda model: model.model.forward, "call the model: not its `forward`"),
    ],
    ids=["reentrant", "stock indexer", "forward"],
)
def test_a_loss_that_would_be_lost_is_an_error(prepare, message):
    _, model = stock_and_kernelized()
    call = prepare(model)
    with pytest.raises(RuntimeError, match=message), gattn.indexer_losses(model):
        call(**batch(length=2))
    assert not any("_gattn_indexer_losses" in vars(module) for module in model.modules())


@pytest.mark.parametrize("count", [7, torch.tensor(7.0), torch.tensor([7], device=DEVICE)], ids=str)
@torch.no_grad()
def test_a_count_of_items_takes_the_place_of_the_number_of_tokens(count):
    (_, model), inputs = stock_and_kernelized("glm_moe_dsa"), batch("left", 5)
    with gattn.indexer_losses(model) as means:
        with pytest.warns(UserWarning, match="the model got num_items_in_batch and gattn.indexer_losses did not"):
            model(**inputs, num_items_in_batch=count)
        with gattn.indexer_losses(model, num_items_in_batch=count) as shares:
            model(**inputs, num_items_in_batch=count)
    assert shares[0].shape == () and shares[0].dtype == torch.float32
    assert error(7 * shares[0], means[0] * inputs["attention_mask"].sum()) < 1e-6


@pytest.mark.parametrize(("count", "kind"), [("7", TypeError), (-1, ValueError), (torch.ones(2), ValueError)], ids=str)
def test_a_count_must_be_one_number(count, kind):
    with pytest.raises(kind, match="^num_items_in_batch must be"):
        contextlib.ExitStack().enter_context(gattn.indexer_losses(stock_and_kernelized()[1], num_items_in_batch=count))


def enter(model):
    with gattn.indexer_losses(model):
        pass


@pytest.mark.filterwarnings("error:the indexers")
def test_weights_that_would_get_no_gradient_are_named():
    _, model = stock_and_kernelized()
    enter(model)
    for indexer in indexers(model):
        for name in ("wq_b", "wk"):
            setattr(indexer, name, FP8Linear(*getattr(indexer, name).weight.shape[::-1]))
    with pytest.warns(UserWarning, match="^the indexers' wq_b, wk are quantized, and get no gradient"):
        enter(model)
    with torch.no_grad():
        enter(model)
    with pytest.warns(UserWarning, match="^the indexers are frozen"):
        enter(stock_and_kernelized()[1].requires_grad_(False))


def test_the_stock_attention_does_not_stand_in():
    model = dsa_model("hy_v4")
    gattn.kernelize(model)
    with pytest.raises(ValueError, match="output_attentions"), gattn.indexer_losses(model):
        model(**batch(length=2), output_attentions=True)


@pytest.mark.parametrize(("model", "kind"), [(dsa_model, ValueError), (dict, TypeError)], ids=["stock", "no module"])
def test_it_needs_a_kernelized_model(model, kind):
    with pytest.raises(kind, match=r"call gattn\.kernelize first|expected a torch\.nn\.Module"):
        contextlib.ExitStack().enter_context(gattn.indexer_losses(model()))
