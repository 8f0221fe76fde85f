"""Models with gattn's hyper-connection layers against stock transformers."""

import copy
import inspect

import kernels
import pytest
import torch
from kernels import Mode
from transformers import DynamicCache

from helpers.hc_models import (
    FUSED,
    HEAD,
    LAYERS,
    ROUNDED_TOKENS,
    assert_as_exact_as_stock,
    assert_same_step,
    every_model,
    every_model_but_on_the_cpu_only,
    first_layer,
    hc_model,
    kind_of,
    op_calls,
    stock_and_kernelized,
    train_step,
)
from helpers.support import DEVICE, gattn
from helpers.tiny_models import (
    KDA_PASS,
    TOLERANCE,
    VISION,
    compiled,
    error,
    tokens,
)

pytestmark = pytest.mark.usefixtures("own_mapping")


@every_model
def test_reports_its_swaps_and_keeps_signatures_and_checkpoint(name):
    def arguments(forward):
        return [(p.name, p.kind, p.default) for p in inspect.signature(forward).parameters.values()]

    stock, model = hc_model(name), hc_model(name)
    root = "model.language_model" if name in VISION else "model"
    decoder, connection, head = LAYERS[name]
    expected = {"layers.0": decoder, "layers.0.attn_hc": connection, "layers.0.ffn_hc": connection, "hc_head": head}
    swapped = gattn.kernelize(model, families=["hc"])
    assert swapped == {f"{root}.{path}": (layer,) for path, layer in expected.items() if layer}
    for path, (layer,) in swapped.items():
        forward = model.get_submodule(path).forward
        assert forward.__func__ is getattr(gattn.layers, layer).forward
        assert arguments(forward) == arguments(stock.get_submodule(path).forward)
    torch.testing.assert_close(model.state_dict(), stock.state_dict(), rtol=0, atol=0)


@every_model
def test_logits_and_gradients(name, calls):
    stock, model = stock_and_kernelized(name, layers=2)
    assert_same_step(train_step(model, 5), train_step(stock, 5))
    assert calls == op_calls(name, layer_runs=2)


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "streams", "width"), [("deepseek_v4", 4, 4096), ("hy_v4", 3, 2816)])
def test_real_widths(name, streams, width):
    stock, model = stock_and_kernelized(name, hc_mult=streams, hidden_size=width, initializer_range=0.02)
    for each in (stock, model):
        for key, parameter in each.named_parameters():
            if kind_of(key) == "fn":
                parameter.data *= (64 / width) ** 0.5
    assert_same_step(train_step(model, 70), train_step(stock, 70))


@every_model
@torch.no_grad()
def test_cached_generation_with_left_padding(name, calls):
    stock, model = stock_and_kernelized(name, layers=2)
    mask = torch.tensor([[1, 1, 1], [0, 1, 1]], device=DEVICE)
    options = {"max_new_tokens": 2, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}
    actual, expected = (each.generate(tokens(2, 3) * mask, attention_mask=mask, **options) for each in (model, stock))
    assert torch.equal(actual.sequences, expected.sequences)
    assert error(torch.stack(actual.logits), torch.stack(expected.logits)) < TOLERANCE
    assert calls == op_calls(name, layer_runs=2, passes=2)


@every_model
@torch.no_grad()
def test_attention_and_mlp_get_the_stock_arguments(name):
    def arguments(model):
        seen = []

        def note(module, args, kwargs):
            seen.append((len(args), {key: type(value) for key, value in kwargs.items()}))

        for layer in model.get_decoder().layers:
            for block in (layer.self_attn, layer.mlp):
                block.register_forward_pre_hook(note, with_kwargs=True)
        model(tokens(1, 1), num_items_in_batch=1)
        return seen

    stock, model = stock_and_kernelized(name, layers=2)
    assert arguments(model) == arguments(stock) != []


@torch.no_grad()
def test_glm5_next_passes_topk_indices_to_a_layer_that_shares_them():
    sharing = {"layer_types": ["indexed_attention"] * 2, "indexer_types": ["full", "shared"]}
    stock, model = stock_and_kernelized("glm5_next", layers=2, **sharing)
    assert error(model(tokens(1, 2)).logits, stock(tokens(1, 2)).logits) < TOLERANCE


@pytest.mark.parametrize("families", [["hc"], ["kda"], None], ids=str)
@torch.no_grad()
def test_glm5_next_has_two_families(families, calls):
    model, ids = hc_model("glm5_next"), tokens(1, 2)
    expected = model(ids, use_cache=False).logits
    gattn.kernelize(model, families=families)
    assert error(model(ids, use_cache=False).logits, expected) < TOLERANCE
    ops = {"hc": dict.fromkeys(FUSED, 1), "kda": KDA_PASS}
    assert calls == {op: count for family in families or ops for op, count in ops[family].items()}


@torch.no_grad()
def test_recorded_outputs(calls):
    stock, model = stock_and_kernelized(layers=2)
    wanted = {"output_hidden_states": True, "output_router_logits": True, "output_attentions": True}
    actual, expected = (each(tokens(1, 2), **wanted) for each in (model, stock))
    for key in ("hidden_states", "router_logits", "attentions"):
        assert len(actual[key]) == len(expected[key]) > 0
        assert all(error(*pair) < TOLERANCE for pair in zip(actual[key], expected[key], strict=True))
    assert calls == op_calls("deepseek_v4", layer_runs=2)


def rename_cache(layer, args, kwargs):
    return args, {"past_key_values" if key == "cache" else key: value for key, value in kwargs.items()}


@torch.no_grad()
def test_the_caches_old_name():
    _, model = stock_and_kernelized("hy_v4")
    first_layer(model).register_forward_pre_hook(rename_cache, with_kwargs=True)
    with pytest.warns(FutureWarning, match="past_key_values"):
        assert model(tokens(1, 1), use_cache=True).cache.get_seq_length() == 1


@torch.no_grad()
def test_modes_copies_and_unkernelize(calls):
    stock, model = stock_and_kernelized("hy_v4")
    ids = tokens(1, 1)
    twin = copy.deepcopy(kernels.kernelize(model.train(), mode=Mode.TRAINING)).eval()
    gattn.unkernelize(model)
    assert torch.equal(model(ids).logits, stock(ids).logits) and not calls
    for parameter in model.parameters():
        parameter.zero_()
    assert error(twin(ids).logits, stock(ids).logits) < TOLERANCE
    assert calls == FUSED | HEAD


@every_model_but_on_the_cpu_only("deepseek_v4")
def test_bf16(name):
    stock, model = stock_and_kernelized(name, dtype=torch.bfloat16)
    exact = copy.deepcopy(stock).float()
    assert_as_exact_as_stock(*(train_step(each, ROUNDED_TOKENS) for each in (model, stock, exact)))


@every_model_but_on_the_cpu_only("hy_v4")
def test_autocast(name):
    stock, model = stock_and_kernelized(name)
    exact = copy.deepcopy(stock)
    for each in (stock, model):
        each.forward = torch.autocast(DEVICE, torch.bfloat16)(each.forward)
    assert_as_exact_as_stock(*(train_step(each, ROUNDED_TOKENS) for each in (model, stock, exact)))


@pytest.mark.parametrize("reentrant", [False, True])
@every_model_but_on_the_cpu_only("deepseek_v4")
def test_gradient_checkpointing(name, reentrant, calls):
    stock, model = stock_and_kernelized(name)
    model.activation_checkpointing_enable({"use_reentrant": reentrant})
    assert_same_step(train_step(model), train_step(stock))
    assert calls == op_calls(name, layer_runs=2)


def test_checkpointing_drops_the_cache_only_where_there_are_gradients():
    _, model = stock_and_kernelized("hy_v4")
    model.train().activation_checkpointing_enable()
    cache = DynamicCache(config=model.config)
    with pytest.warns(UserWarning, match="ignores the cache"):
        model(tokens(1, 1), cache=cache)
    assert cache.get_seq_length() == 0
    with torch.no_grad():
        model(tokens(1, 1), cache=cache)
    assert cache.get_seq_length() == 1


@every_model_but_on_the_cpu_only("hy_v4")
def test_compiled_training(name, monkeypatch):
    stock, model = stock_and_kernelized(name)
    if name != "glm5_next":  # Dynamo can't checkpoint its KDA module, stock or not.
        model.activation_checkpointing_enable({"use_reentrant": False})
    traced = []

    @torch.compiler.assume_constant_result  # So it runs during the trace, and leaves no side effect in the graph.
    def note():
        traced.append("hc_post_pre")

    def fused(*args, **kwargs):
        note()
        return gattn.ops.hc.hc_post_pre(*args, **kwargs)

    monkeypatch.setattr(gattn.layers.hc.connections, "hc_post_pre", fused)
    # On CUDA, inductor in torch 2.11 can't lower the searchsorted in the indexer of hy_v4, and is slow on glm5_next.
    logits, grads = train_step(compiled(model, inductor=DEVICE == "cuda" and name == "deepseek_v4"))
    assert_same_step((logits, {key.removeprefix("_orig_mod."): grad for key, grad in grads.items()}), train_step(stock))
    assert traced
