"""Models with gattn's DSA layers against stock transformers."""

import copy
import inspect
import pickle

import pytest
import torch
from transformers import DynamicCache, StaticCache

from helpers.dsa_models import (
    LENGTH,
    SETTINGS,
    as_sets,
    assert_same_step,
    batch,
    check_logits,
    check_training,
    dsa_model,
    every_model,
    every_model_but_on_the_cpu_only,
    indexers,
    same_topk_indices,
    stock_and_kernelized,
    train_step,
)
from helpers.promises import LargestTensor
from helpers.support import DEVICE, gattn
from helpers.tiny_models import (
    CONFIGS,
    TOLERANCE,
    compiled,
    error,
    offsets_of,
    positions_of,
    tiny_model,
    tokens,
    without_norms,
)

pytestmark = pytest.mark.usefixtures("own_mapping")
pieces = gattn.layers.dsa.slabs


@every_model
def test_reports_its_swaps_and_keeps_signatures_and_checkpoint(name):
    def arguments(forward):
        return [(p.name, p.kind, p.default) for p in inspect.signature(forward).parameters.values()]

    stock, model = dsa_model(name), dsa_model(name)
    swapped = gattn.kernelize(model, families=["dsa"])
    parts = (".self_attn", ".indexer", ".compressor")
    expected = {path for path, _ in model.named_modules() if path.endswith(parts) and "vision" not in path}
    assert without_norms(swapped).keys() == expected | ({"model"} if name == "deepseek_v4" else set())
    assert any(path.endswith(".norm") for path in swapped) or name == "axk2"  # its last norm is gated
    for path, (layer,) in swapped.items():
        forward = model.get_submodule(path).forward
        assert gattn.layers.hooks.bound_forward(model.get_submodule(path)) is getattr(gattn.layers, layer).forward
        assert layer in gattn.layers.__all__
        assert arguments(forward) == arguments(stock.get_submodule(path).forward)
    torch.testing.assert_close(model.state_dict(), stock.state_dict(), rtol=0, atol=0)


@every_model
@torch.no_grad()
def test_an_indexer_selects_the_stock_keys_from_the_same_inputs(name):
    stock, model = stock_and_kernelized(name)
    calls = []
    indexers(stock)[0].register_forward_hook(lambda _, *call: calls.append(call), with_kwargs=True)
    stock(**batch("holes", 20), use_cache=False)
    ((args, kwargs, expected),) = calls
    found = indexers(model)[0](*args, **kwargs)
    assert found.dtype == torch.int32 and found.shape == expected.shape
    assert torch.equal(found.sort().values, expected.int().sort().values)
    assert 0 < as_sets(found)[0, -1].sum() < 10


@every_model
def test_logits_and_gradients(name, calls):
    stock, model = stock_and_kernelized(name)
    check_training(stock, model)
    assert calls == {"sparse_attention": 2, "indexer_topk": len(indexers(model))}


@pytest.mark.parametrize("padding", ["left", "right", pytest.param("holes", marks=pytest.mark.gpu)])
@every_model_but_on_the_cpu_only("glm5_next", "deepseek_v4", "dots3_note", "hy_v4_vl")
def test_padding(name, padding):
    check_training(*stock_and_kernelized(name), batch(padding))


@pytest.mark.parametrize("long_row", [0, 10**6], ids=["row by row", "paged"])
@pytest.mark.parametrize("name", ["deepseek_v32", "deepseek_v4"])
def test_queries_in_slabs(name, long_row, calls, monkeypatch):
    for constant, value in {"MOST_QUERIES": 4, "MOST_CPU_QUERIES": 4, "LONG_ROW": long_row, "MANY_PAIRS": 0}.items():
        monkeypatch.setattr(pieces, constant, value)
    check_training(*stock_and_kernelized(name), batch("left", 6))
    assert calls["sparse_attention"] == 2 * (3 if long_row else 4)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("glm5_next", {"index_kpool_always_select_tail": False}),
        ("glm5_next", {"index_kpool": 1}),
        ("deepseek_v4", {"layer_types": ["sliding_attention", "compressed_sparse_attention"], "sliding_window": 99}),
        ("deepseek_v32", {"attention_bias": True, "index_topk": 99, "attn_implementation": "eager"}),
        ("mistral_large4", {"kv_source_layers": [0, 0], "no_rope_layers": [1, 1], "indexer_types": ["full"] * 2}),
    ],
    ids=lambda x: x if isinstance(x, str) else ", ".join(x),
)
def test_other_settings(name, options):
    check_logits(*stock_and_kernelized(name, **options))


@pytest.mark.parametrize("name", [name for name in SETTINGS if name != "deepseek_v4"])
@torch.no_grad()
def test_packed_documents_are_kept_apart(name):
    (stock, model), lengths = stock_and_kernelized(name), [2, 7, 1] if DEVICE == "cpu" else [2, 17, 1, 9]
    inputs = {"input_ids": tokens(1, sum(lengths)), "position_ids": positions_of(lengths)}
    inputs |= {"cu_seq_lens_q": offsets_of(lengths), "use_cache": False}
    check_logits(stock, model, inputs)
    if name == "deepseek_v32":
        other = inputs | {"input_ids": torch.cat([tokens(2, 2)[1:], inputs["input_ids"][:, 2:]], 1)}
        assert torch.equal(model(**inputs).logits[:, 2:], model(**other).logits[:, 2:])


def new_cache(kind, model):
    return DynamicCache(config=model.config) if kind == "dynamic" else StaticCache(model.config, LENGTH + 5)


@pytest.mark.parametrize("kind", ["dynamic", "static"])
@every_model_but_on_the_cpu_only("deepseek_v32", "glm5_next", "deepseek_v4", "dots3_note", "hy_v4_vl")
@torch.no_grad()
def test_a_prefill_in_several_calls_fills_the_stock_cache(name, kind):
    (stock, model), inputs = stock_and_kernelized(name), batch("left")
    caches = {each: new_cache(kind, each) for each in (model, stock)}

    def prefill(each):
        ids, mask = inputs["input_ids"], inputs["attention_mask"]
        runs = [(0, 2), (2, LENGTH - 4), (LENGTH - 4, LENGTH - 3), (LENGTH - 3, LENGTH)]
        logits = [each(ids[:, a:b], attention_mask=mask[:, :b], cache=caches[each]).logits for a, b in runs]
        return torch.cat(logits, 1)[mask > 0]

    with same_topk_indices(model, stock):
        assert error(prefill(model), prefill(stock)) < TOLERANCE
    found, expected = (cache.layers[0] for cache in caches.values())
    for part in ("keys", "values", "compressed_states", "compression_tails"):
        torch.testing.assert_close(getattr(found, part), getattr(expected, part), rtol=1e-4, atol=1e-4)


@torch.no_grad()
def test_the_fp32_angles_of_dots3_note_leave_the_cache_its_stock_types():
    def types(model):
        layer = model(tokens(1, 2)).cache.layers[0]
        return [x.dtype for x in (layer.keys, layer.values, *layer.compressed_states.values())]

    stock, model = stock_and_kernelized("dots3_note", dtype=torch.bfloat16)
    assert types(model) == types(stock) == [torch.bfloat16, torch.bfloat16, torch.float32]


GENERATIONS = {
    "dynamic": {},
    "static": {"cache_implementation": "static", "disable_compile": True},
    "beams": {"num_beams": 2},
}


@pytest.mark.parametrize("way", GENERATIONS)
@every_model_but_on_the_cpu_only("glm_moe_dsa", "deepseek_v4")
@torch.no_grad()
def test_generation(name, way):
    stock, model = stock_and_kernelized(name)
    inputs = batch(None if way == "beams" else "left", LENGTH - 3)
    options = {"max_new_tokens": 3, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}
    with same_topk_indices(model, stock):
        actual, expected = (each.generate(**inputs, **options, **GENERATIONS[way]) for each in (model, stock))
    assert torch.equal(actual.sequences, expected.sequences)
    assert error(torch.stack(actual.logits), torch.stack(expected.logits)) < TOLERANCE


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["deepseek_v32", "glm5_next"])
@torch.no_grad()
def test_a_decode_step_replays_from_a_cuda_graph(name):
    _, model = stock_and_kernelized(name)
    ids, (cache, eager_cache) = tokens(2, LENGTH + 3), (new_cache("static", model) for _ in range(2))
    for each in (cache, eager_cache):
        model(ids[:, : LENGTH - 1], cache=each)
        model(ids[:, LENGTH - 1 : LENGTH], cache=each)
    token, graph = ids[:, :1].clone(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        logits = model(token, cache=cache).logits
    for step in ids[:, LENGTH:].split(1, 1):
        token.copy_(step)
        graph.replay()
        assert error(logits, model(step, cache=eager_cache).logits) < 1e-5


@pytest.mark.parametrize("way", ["training", "static cache"])
@every_model
def test_nothing_of_size_queries_by_keys_is_built(name, way, monkeypatch):
    """On the meta device, at a length where such a tensor dwarfs all others, even with 3 tokens to a key."""
    monkeypatch.setattr(pieces, "MOST_CPU_QUERIES", 2**20)
    length, model = 2**20, tiny_model(name, device="meta", **SETTINGS[name])
    gattn.kernelize(model, families=["dsa"])
    ids = torch.zeros(1, length, dtype=torch.long, device="meta")
    with LargestTensor() as largest:
        if way == "training":
            model.train()(ids, use_cache=False).logits.sum().backward()
        else:
            model(**model.prepare_inputs_for_generation(ids, cache=StaticCache(model.config, length)))
    assert length < largest.elements < length**2 / 8


@pytest.mark.parametrize("autocast", [False, True], ids=["bf16", "autocast"])
@every_model_but_on_the_cpu_only("deepseek_v32", "dots3_note")
def test_16_bits_are_as_exact_as_stock(name, autocast):
    """Every key is kept, since in 16 bits many top-k indices would differ."""
    stock, model = stock_and_kernelized(name, index_topk=32, dtype=torch.float32 if autocast else torch.bfloat16)
    exact = copy.deepcopy(stock).float()
    for each in (stock, model) if autocast else ():
        each.forward = torch.autocast(DEVICE, torch.bfloat16)(each.forward)
    steps = [train_step(each) for each in (model, stock, exact)]
    assert steps[0][0].dtype == steps[1][0].dtype
    for part in (lambda step: step[0], lambda step: torch.cat([step[1][key].flatten() for key in steps[2][1]])):
        actual, rounded, expected = map(part, steps)
        assert error(actual, expected) < 1.5 * error(rounded, expected)


@every_model_but_on_the_cpu_only("deepseek_v32", "dots3_note", thorough=["glm5_next", "deepseek_v4", "hy_v4_vl"])
def test_compiled_training(name):
    _, model = stock_and_kernelized(name)
    twin, inputs = copy.deepcopy(model), batch("left", 6)
    graph = compiled(model, inductor=DEVICE == "cuda" and name == "deepseek_v32")
    assert_same_step(train_step(graph, inputs), train_step(twin, inputs))


@pytest.mark.parametrize("name", ["deepseek_v32", pytest.param("deepseek_v4", marks=pytest.mark.thorough)])
@torch.no_grad()
def test_compiled_decoding(name):
    _, model = stock_and_kernelized(name)
    inputs, options = batch("left", 5), {"max_new_tokens": 3, "do_sample": False} | GENERATIONS["static"]
    expected = model.generate(**inputs, **options)
    model.forward = compiled(model.forward, inductor=False)
    assert torch.equal(model.generate(**inputs, **options), expected)


@every_model
@torch.no_grad()
def test_a_saved_model_loads_as_the_stock_one(name, tmp_path, calls):
    stock, model = stock_and_kernelized(name)
    model.save_pretrained(tmp_path)
    options = {"use_kernels": False, "experts_implementation": CONFIGS[name].get("experts_implementation")}
    loaded = type(stock).from_pretrained(tmp_path, **options).to(DEVICE)
    assert torch.equal(loaded(**batch()).logits, stock(**batch()).logits) and not calls


@torch.no_grad()
def test_copies_pickles_and_unkernelize(calls):
    stock, model = stock_and_kernelized("deepseek_v4")
    inputs, options = batch(length=3), {"max_new_tokens": 1, "do_sample": False} | GENERATIONS["static"]
    twin, stored = copy.deepcopy(model), pickle.dumps(model)
    gattn.unkernelize(model)
    expected = stock.generate(**inputs, **options)
    assert gattn.__name__.encode() + b"." not in stored
    assert all(torch.equal(each.generate(**inputs, **options), expected) for each in (model, pickle.loads(stored)))
    assert not calls
    assert torch.equal(twin.generate(**inputs, **options), expected) and calls["sparse_attention"] == 2


@pytest.mark.skipif(DEVICE == "cuda", reason="its batches are on the GPU")
@every_model
def test_the_cpu_runs_the_reference(name, no_interpreter):
    actual, expected = (train_step(each, batch("left", 24)) for each in reversed(stock_and_kernelized(name)))
    assert error(actual[0], expected[0]) < 1e-5
    # The last collapse comes after every attention. The final norm all but cancels its gradients, so that even the
    # stock model's are further than this from fp64.
    errors = {key: error(actual[1][key], gradient) for key, gradient in expected[1].items() if "hc_head" not in key}
    assert {key: size for key, size in errors.items() if not size < 1e-4} == {}


def test_glm5_next_trains_on_all_three_families_as_the_stock_model_does(calls):
    """With larger steps the loss oscillates, and one rounding error puts even two stock runs a percent apart."""
    layers = {"layer_types": ["linear_attention", "indexed_attention"], "indexer_types": ["full"] * 2}
    stock, model = (dsa_model("glm5_next", **layers).train() for _ in range(2))
    gattn.kernelize(model)

    def losses(each):
        optimizer, ids = torch.optim.SGD(each.parameters(), 2e-3), tokens(1, LENGTH if DEVICE == "cuda" else 7)
        for _ in range(20 if DEVICE == "cuda" else 3):
            loss = each(ids, labels=ids, use_cache=False).loss
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            yield loss.item()

    with same_topk_indices(model, stock):
        actual, expected = list(losses(model)), list(losses(stock))
    assert actual == pytest.approx(expected, rel=TOLERANCE) and actual[-1] < 0.9 * actual[0]
    assert {"chunk_kda", "indexer_topk", "sparse_attention", "hc_post_pre"} <= calls.keys()
