"""The DSA layers beside adapters, quantisation, sharding and offloading, and the calls that they don't support."""

import accelerate
import peft
import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from transformers import AttentionInterface, DynamicCache, Trainer, TrainingArguments

from helpers.dsa_models import (
    LENGTH,
    batch,
    check_logits,
    check_training,
    dsa_model,
    every_model,
    every_model_but_on_the_cpu_only,
    first_attention,
    same_topk_indices,
    stock_and_kernelized,
)
from helpers.support import DEVICE, gattn
from helpers.tiny_models import TOLERANCE, compiled, error, process_group, tokens, without_norms

pytestmark = pytest.mark.usefixtures("own_mapping")


def with_lora(model, **options):
    torch.manual_seed(0)
    settings = {"target_modules": ["kv_b_proj", "q_b_proj", "wq_b"], "init_lora_weights": False} | options
    return peft.get_peft_model(model, peft.LoraConfig(**settings))


ADAPTERS = {
    "LoRA": {},
    "DoRA": {"use_dora": True},
    "on the parameter": {"target_modules": [], "target_parameters": ["kv_b_proj.weight"]},
}


@pytest.mark.parametrize(("adapter", "kernelize_first"), [("LoRA", True), *((name, False) for name in ADAPTERS)])
def test_an_adapter_on_kv_b_proj_counts_and_trains(adapter, kernelize_first):
    stock, model = with_lora(dsa_model(), **ADAPTERS[adapter]), dsa_model()
    if kernelize_first:
        gattn.kernelize(model)
    model = with_lora(model, **ADAPTERS[adapter])
    if not kernelize_first:
        gattn.kernelize(model)
    check_training(stock, model)
    assert any("kv_b_proj.lora_A" in key and x.grad is not None for key, x in model.named_parameters())


@pytest.mark.parametrize("name", ["dots3_note", "hy_v4_vl"])
def test_adapters_on_every_projection_of_an_attention(name):
    projections = r".*layers\.\d+\.self_attn\.\w*proj\w*"
    check_training(*(with_lora(each, target_modules=projections) for each in stock_and_kernelized(name)))


def test_an_adapter_can_be_switched_off_and_merged():
    stock, model = (with_lora(each) for each in stock_and_kernelized())
    with stock.disable_adapter(), model.disable_adapter():
        check_logits(stock, model)
    check_logits(stock, model.merge_and_unload())


def test_a_lora_fine_tune_with_trainer_follows_the_stock_one(tmp_path, calls):
    stock, model = (with_lora(each, target_modules="all-linear") for each in stock_and_kernelized())
    rows = [{"input_ids": ids, "labels": ids} for ids in tokens(2, LENGTH if DEVICE == "cuda" else 6, "cpu")]

    def fine_tune(each):
        steps = {"max_steps": 3, "per_device_train_batch_size": 2, "optim": "sgd", "learning_rate": 0.3}
        quiet = {"logging_steps": 1, "report_to": [], "save_strategy": "no", "disable_tqdm": True}
        trainer = Trainer(
            each, TrainingArguments(tmp_path, use_cpu=DEVICE == "cpu", **steps, **quiet), train_dataset=rows
        )
        trainer.train()
        return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]

    with same_topk_indices(model, stock):
        actual, expected = fine_tune(model), fine_tune(stock)
    assert actual == pytest.approx(expected, rel=TOLERANCE) and actual[2] < actual[0]
    assert calls["sparse_attention"] == 6


def test_an_adapters_dropout_draws_one_mask_and_says_so():
    stock, model = (with_lora(each, lora_dropout=0.5) for each in stock_and_kernelized())
    check_logits(stock.eval(), model.eval())
    with pytest.warns(UserWarning, match="one mask for all tokens from the dropout in kv_b_proj"):
        model.train()(**batch(length=2)).logits.sum().backward()
    unused = ~first_attention(model).kv_b_proj.lora_A["default"].weight.grad.any(0)
    assert 0 < unused.sum() < len(unused)


class Int8Linear(nn.Linear):
    """As quantised linears are: its `weight` is of no use without its forward."""

    def __init__(self, linear):
        nn.Module.__init__(self)
        self.scale = linear.weight.detach().abs().amax(1, keepdim=True) / 127
        self.weight, self.bias = (linear.weight.detach() / self.scale).round().to(torch.int8), None

    def forward(self, x):
        return x @ (self.weight * self.scale).T


def quantize(attention):
    attention.kv_b_proj = Int8Linear(attention.kv_b_proj)


class StaticFp8Linear(nn.Linear):
    """It rounds its inputs to fp8 under a fixed scale, by which 1 would become 0.94."""

    def __init__(self, linear):
        nn.Module.__init__(self)
        self.weight, self.bias, self.activation_scale = linear.weight, None, torch.tensor(1 / 17, device=DEVICE)

    def forward(self, x):
        return (x / self.activation_scale).to(torch.float8_e4m3fn).to(x.dtype) * self.activation_scale @ self.weight.T


@torch.no_grad()
def test_a_static_scale_for_activations_does_not_scale_the_matrix():
    stock, model = stock_and_kernelized()
    first_attention(model).kv_b_proj = StaticFp8Linear(first_attention(model).kv_b_proj)
    check_logits(stock, model)


def hook(attention):
    attention.kv_b_proj.register_forward_hook(lambda module, args, output: 2 * output)


def patch(attention):
    attention.kv_b_proj.forward = lambda x: -x @ attention.kv_b_proj.weight.T


@pytest.mark.parametrize("change", [quantize, hook, patch])
def test_whatever_kv_b_proj_does_is_in_the_result(change, recwarn):
    stock, model = stock_and_kernelized()
    for each in (stock, model):
        change(first_attention(each))
    check_training(stock, model)
    assert any("an identity matrix" in str(warning.message) for warning in recwarn) == (change is hook)


@pytest.mark.filterwarnings("ignore:gattn's attention shows a hook")
@torch.no_grad()
def test_beside_other_families_a_batch_may_mix_adapters():
    stock, model = dsa_model("hy_v4"), dsa_model("hy_v4")
    gattn.kernelize(model)
    stock, model = with_lora(stock).eval(), with_lora(model).eval()
    check_logits(stock, model, batch("left", 5), adapter_names=["default", "__base__"])


def test_a_rank_with_some_of_the_heads_only_infers():
    """Tensor parallelism, for one rank: half of the heads' rows and columns."""
    stock, model = stock_and_kernelized()
    for attention in map(first_attention, (stock, model)):
        for projection, dimension in [(attention.q_b_proj, 0), (attention.kv_b_proj, 0), (attention.o_proj, 1)]:
            projection.weight = nn.Parameter(projection.weight.chunk(2, dimension)[0])
    check_logits(stock, model)
    with pytest.raises(ValueError, match=r"tensor parallelism .* needs torch\.no_grad"):
        model(**batch())
    with pytest.raises(ValueError, match="no indexer_losses"), torch.no_grad(), gattn.indexer_losses(model):
        model(**batch())


@pytest.mark.thorough
@torch.no_grad()
def test_an_adapter_compiles():
    model = with_lora(stock_and_kernelized()[1])
    inputs = batch(length=3) | {"use_cache": False}
    assert error(compiled(model, inductor=False)(**inputs).logits, model(**inputs).logits) < 1e-5


@pytest.mark.parametrize("apart", [False, True], ids=["layers", "linears too"])
@every_model_but_on_the_cpu_only("hy_v4")
@process_group()
def test_fsdp2(name, apart):
    stock, model = stock_and_kernelized(name)
    for layer in model.get_decoder().layers:
        for part in layer.self_attn.modules() if apart else ():
            if type(part) is nn.Linear:
                fully_shard(part)
        fully_shard(layer)
    check_training(stock, fully_shard(model))


@pytest.mark.parametrize("kernelize_first", [False, True])
@every_model_but_on_the_cpu_only("hy_v4", "deepseek_v4")
def test_offloading(name, kernelize_first, tmp_path, calls):
    stock, model = dsa_model(name), dsa_model(name, device="cpu")
    path = next(path for path, module in model.named_modules() if module is model.get_decoder().layers[0])
    if kernelize_first:
        gattn.kernelize(model, families=["dsa"])
    accelerate.dispatch_model(model, {"": 0 if DEVICE == "cuda" else "cpu", path: "disk"}, offload_dir=tmp_path)
    if not kernelize_first:
        gattn.kernelize(model, families=["dsa"])
    check_logits(stock, model)
    assert all(x.is_meta for x in first_attention(model).parameters()) and calls["sparse_attention"] == 2


@pytest.mark.parametrize("reentrant", [False, True])
@every_model_but_on_the_cpu_only("glm_moe_dsa")
def test_gradient_checkpointing(name, reentrant):
    stock, model = stock_and_kernelized(name)
    for each in (stock, model):
        each.activation_checkpointing_enable({"use_reentrant": reentrant})
    check_training(stock, model)


def attention_weights(model):
    return {"output_attentions": True}


def attention_weights_by_config(model):
    model.set_attn_implementation("eager")
    model.config.get_text_config().output_attentions = True
    return {}


def dropout(model):
    first_attention(model.train()).attention_dropout = 0.5
    return {}


def bias(model):
    projection = first_attention(model).kv_b_proj
    projection.bias = nn.Parameter(torch.full_like(projection.weight[:, 0], 0.01))
    return {}


def nonlinear(model):
    first_attention(model).kv_b_proj = nn.Sequential(first_attention(model).kv_b_proj, nn.Tanh())
    return {}


def own_attention_function(model):
    def values_alone(module, query, key, value, *_, **__):
        return value[:, :, -query.shape[2] :].transpose(1, 2), None

    AttentionInterface.register("values_alone", values_alone)
    model.config._attn_implementation = "values_alone"
    return {}


def not_causal(model):
    return {"is_causal": False}


def dense_mask(model):
    masks = {"sliding_attention": torch.zeros(1, 1, 3, 3), "compression": torch.arange(4)[None]}
    return {"attention_mask": {name: mask.to(DEVICE) for name, mask in masks.items()}}


UNSUPPORTED = [
    *((name, attention_weights, "output_attentions") for name in ("hy_v4", "glm5_next", "deepseek_v4")),
    ("hy_v4", attention_weights_by_config, "output_attentions"),
    *((name, dropout, "attention_dropout, got 0.5") for name in ("hy_v4", "deepseek_v4")),
    ("hy_v4", bias, "kv_b_proj that is linear and has no bias"),
    ("glm5_next", nonlinear, "kv_b_proj that is linear"),
    ("hy_v4", own_attention_function, "registered as attention 'values_alone'"),
    ("deepseek_v4", not_causal, "no dense mask"),
    ("deepseek_v4", dense_mask, "no dense mask"),
]
each_unsupported = pytest.mark.parametrize(
    ("name", "ask", "message"), UNSUPPORTED, ids=[f"{name}: {ask.__name__}" for name, ask, _ in UNSUPPORTED]
)


@each_unsupported
@torch.no_grad()
def test_an_unsupported_call_is_refused_and_leaves_the_cache_alone(name, ask, message):
    _, model = stock_and_kernelized(name)
    cache = DynamicCache(config=model.config)
    with pytest.raises(ValueError, match=message):
        model(tokens(1, 3), cache=cache, **ask(model))
    assert cache.get_seq_length() == 0


@torch.no_grad()
def test_a_model_with_no_other_family_refuses_by_default():
    model = dsa_model()
    gattn.kernelize(model)
    with pytest.raises(ValueError, match="output_attentions"):
        model(tokens(1, 2), output_attentions=True)


@each_unsupported
@torch.no_grad()
def test_beside_other_families_it_warns_and_runs_the_stock_attention(name, ask, message):
    def run(each):
        options = ask(each)
        torch.manual_seed(0)
        return each(tokens(1, 3), **options)

    stock, model = dsa_model(name), dsa_model(name)
    gattn.kernelize(model)
    with pytest.warns(UserWarning, match=f"{message}.* The stock attention runs instead"):
        actual = run(model)
    expected = run(stock)
    pairs = zip(
        (actual.logits, *(actual.attentions or ())), (expected.logits, *(expected.attentions or ())), strict=True
    )
    assert all(error(*pair) < TOLERANCE for pair in pairs)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.filterwarnings("ignore:gattn's sparse attention")
@torch.no_grad()
def test_the_stock_attention_of_deepseek_v4_gets_its_dense_mask_back(cache):
    stock, model = dsa_model("deepseek_v4"), dsa_model("deepseek_v4")
    gattn.kernelize(model)
    inputs = batch("left", 4) | {"max_new_tokens": 2, "do_sample": False, "cache_implementation": cache}
    wanted = {
        "output_attentions": True,
        "output_logits": True,
        "return_dict_in_generate": True,
        "disable_compile": True,
    }
    actual, expected = (each.generate(**inputs, **wanted) for each in (model, stock))
    assert error(torch.stack(actual.logits), torch.stack(expected.logits)) < TOLERANCE
    assert error(actual.attentions[1][0], expected.attentions[1][0]) < TOLERANCE


@every_model
def test_the_attention_works_with_a_stock_indexer(name, calls):
    stock, model = stock_and_kernelized(name)
    attention = first_attention(model)
    gattn.unkernelize(getattr(attention, "compressor", attention).indexer)
    check_logits(stock, model, batch(length=6))
    assert calls["sparse_attention"] == 2


def patch_compressor(attention):
    compressor = attention.compressor
    compressor.forward = lambda *args, forward=compressor.forward, **kwargs: forward(*args, **kwargs)


def patch_expansion(attention):
    attention.expand_kv = lambda *latents, expand=attention.expand_kv: [2 * x for x in expand(*latents)]


@pytest.mark.parametrize(("name", "change"), [("deepseek_v4", patch_compressor), ("deepseek_v32", patch_expansion)])
def test_an_attention_with_a_patched_part_stays_stock_and_says_so(name, change, calls, caplog):
    stock, model = dsa_model(name), dsa_model(name)
    for each in (stock, model):
        change(first_attention(each))
    gattn.kernelize(model, families=["dsa"])
    assert "model.layers.0.self_attn and 0 more stay stock" in caplog.text
    check_logits(stock, model)
    assert calls["sparse_attention"] == 1


@torch.no_grad()
def test_one_layer_of_deepseek_v4_may_go_back_to_stock(calls):
    stock, model = stock_and_kernelized("deepseek_v4")
    gattn.unkernelize(model.model.layers[1])
    options = {"max_new_tokens": 2, "do_sample": False, "cache_implementation": "static", "disable_compile": True}
    assert torch.equal(*(each.generate(**batch("left", 5), **options) for each in (model, stock)))
    assert calls["sparse_attention"] == 2


def test_widths_past_the_ops_limits_stay_stock():
    model = dsa_model(kv_lora_rank=520)
    assert set(without_norms(gattn.kernelize(model)).values()) == {("DeepseekV32Indexer",)}
    check_logits(dsa_model(kv_lora_rank=520), model)
    with pytest.raises(ValueError, match="sizes past the ops' limits"):
        gattn.kernelize(dsa_model(kv_lora_rank=520, index_head_dim=264))


@torch.no_grad()
def test_the_caches_old_name():
    _, model = stock_and_kernelized("deepseek_v4")
    cache = DynamicCache(config=model.config)
    with pytest.warns(FutureWarning, match="past_key_values"):
        for _ in range(2):
            model.model(tokens(1, 2), past_key_values=cache)
    assert cache.get_seq_length() == 4
