"""Decode steps in the models: the hybrids' MLA, kv_b_proj's weights as they are stored, and the extra norms."""

import kernels
import peft
import pytest
import torch
from kernels import Mode
from torch import nn
from transformers import DynamicCache, StaticCache
from transformers.integrations.finegrained_fp8 import FP8Linear

from helpers import dsa_models, tiny_models
from helpers.support import DEVICE, gattn
from helpers.tiny_models import TOLERANCE, compiled, error, tokens

pytestmark = pytest.mark.usefixtures("own_mapping")

each_hybrid = pytest.mark.parametrize("name", ["kimi_linear", "bailing_hybrid"])
each_kind_of_mla = pytest.mark.parametrize("name", ["deepseek_v32", "kimi_linear"])


def pair_of(name, **options):
    helpers = dsa_models if name in dsa_models.SETTINGS else tiny_models
    return helpers.stock_and_kernelized(name, **options)


def attentions(model):
    return [module for module in model.modules() if hasattr(module, "kv_a_proj_with_mqa")]


@torch.no_grad()
def decoded(model, cache=None, mask=None, ends=(18, 19, 22, 23), step=None, **options):
    """The real tokens' logits from a prompt, a step, three drafts and another step."""
    ids, cache = tokens(2, ends[-1]), cache or DynamicCache(config=model.config)
    logits = [
        (step if start and step is not None else model)(
            ids[:, start:end], cache=cache, attention_mask=None if mask is None else mask[:, :end], **options
        ).logits
        for start, end in zip((0, *ends), ends, strict=False)
    ]
    return torch.cat(logits, 1)[... if mask is None else mask > 0]


def mask_with_holes():
    mask = torch.ones(2, 23, dtype=torch.long, device=DEVICE)
    mask[1, :5] = mask[0, 9] = 0
    return mask


@pytest.mark.parametrize("masked", [False, True], ids=["plain", "padded"])
@pytest.mark.parametrize("static", [False, True], ids=["dynamic", "static"])
@each_hybrid
def test_the_hybrids_decode_on_the_latent_cache(name, static, masked, calls):
    stock, model = pair_of(name)
    expanded, mask = [], mask_with_holes() if masked else None
    (attention,) = attentions(model)
    attention.expand_kv = lambda *latents: expanded.append(1) or type(attention).expand_kv(attention, *latents)
    found, expected = (decoded(x, StaticCache(x.config, 30) if static else None, mask) for x in (model, stock))
    assert error(found, expected) < TOLERANCE
    assert (len(expanded), calls["sparse_attention"]) == (1, 3)


@pytest.mark.parametrize("reason", ["eager", "output_attentions", "a hook", "gradients", "a float mask"])
def test_other_calls_of_a_hybrids_mla_run_stock(reason, calls):
    stock, model = pair_of("kimi_linear")
    found = []
    for each in (stock, model):
        if reason in ("eager", "output_attentions"):
            each.set_attn_implementation("eager")
        if reason == "a hook":
            attentions(each)[0].kv_b_proj.register_forward_hook(lambda module, inputs, out: out.tanh())
        with torch.no_grad():
            cache, options = each(tokens(2, 20)).cache, {"output_attentions": reason == "output_attentions"}
        if reason == "a float mask":
            bias = torch.linspace(-3, 3, 21, device=DEVICE).expand(2, 1, 1, -1)
            options["attention_mask"] = {"full_attention": bias, "linear_attention": None}
        with torch.set_grad_enabled(reason == "gradients"):
            found.append(each(tokens(2, 1), cache=cache, **options).logits)
    assert error(found[1], found[0]) < TOLERANCE and not calls["sparse_attention"]


@each_hybrid
def test_a_hybrids_step_compiles(name):
    stock, model = pair_of(name)
    found = decoded(model, StaticCache(model.config, 30), mask_with_holes(), (21, 22, 23), step=compiled(model))
    assert error(found, decoded(stock, mask=mask_with_holes())) < TOLERANCE


def quantise(model, block):
    """Returns each projection's exact matrix."""
    matrices = []
    for attention in attentions(model):
        weight = attention.kv_b_proj.weight
        attention.kv_b_proj = fp8 = FP8Linear(weight.shape[1], len(weight), block_size=block).to(DEVICE)
        scales = fp8.weight_scale_inv.data.uniform_(1e-3, 1e-2)
        by_element = scales.kron(scales.new_ones(block))[: len(weight), : weight.shape[1]] if block else scales
        fp8.requires_grad_(False).weight.data = (weight.data / by_element).to(torch.float8_e4m3fn)
        matrices.append(fp8.weight.float() * by_element)
    return matrices


def with_lora(model, **options):
    torch.manual_seed(0)
    config = peft.LoraConfig(target_modules=["kv_b_proj"], init_lora_weights=False, lora_dropout=0.1, **options)
    return peft.get_peft_model(model, config).eval()


@pytest.fixture
def no_identity(monkeypatch):
    monkeypatch.delattr(gattn.layers.dsa.latent, "probed_matrix")


@pytest.mark.parametrize("lora", [False, True], ids=["alone", "with LoRA"])
@pytest.mark.parametrize("block", [(16, 64), (8, 8), None], ids=str)
def test_an_fp8_kv_b_proj_is_read_from_its_blocks(block, lora, no_identity):
    stock, model = pair_of("deepseek_v32")
    for attention, matrix in zip(attentions(stock), quantise(model, block), strict=True):
        attention.kv_b_proj.weight.data = matrix
    if lora:
        stock, model = with_lora(stock), with_lora(model)
        model.load_state_dict({key: x for key, x in stock.state_dict().items() if "lora_" in key}, strict=False)
        for key, x in model.named_parameters():
            x.data = stock.get_parameter(key).data if "lora_" in key else x.data
    assert error(decoded(model), decoded(stock)) < TOLERANCE
    with torch.no_grad(), dsa_models.same_topk_indices(model, stock):  # too many tokens for the kernel
        assert error(model(tokens(4, 20)).logits, stock(tokens(4, 20)).logits) < TOLERANCE


@each_kind_of_mla
def test_lora_is_read_anew_at_each_step(name, no_identity, calls):
    """A merge writes through `.data`, which leaves no trace."""
    stock, model = (with_lora(each, use_rslora=True) for each in pair_of(name))
    adapted = decoded(stock)
    assert error(decoded(model), adapted) < TOLERANCE
    with stock.disable_adapter(), model.disable_adapter():
        assert error(decoded(model), decoded(stock)) < TOLERANCE < error(decoded(model), adapted)
    for each in (stock, model):
        attentions(each)[0].kv_b_proj.lora_B["default"].weight.data *= 3
    changed = decoded(stock)
    assert error(decoded(model), changed) < TOLERANCE < error(changed, adapted)
    calls.clear()
    for change in (model.merge_adapter, model.unmerge_adapter):
        change()
        assert error(decoded(model), changed) < TOLERANCE
    assert calls["sparse_attention"] >= 6


@pytest.mark.gpu
@pytest.mark.parametrize("wrapper", ["fp8", "lora"])
@torch.no_grad()
def test_a_step_with_a_wrapped_kv_b_proj_does_not_sync(wrapper):
    model = pair_of("deepseek_v32", dtype=torch.bfloat16)[1]
    quantise(model, (16, 64)) if wrapper == "fp8" else with_lora(model)
    cache, token = model(tokens(2, 9)).cache, tokens(2, 1)
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert model(token, cache=cache).logits.shape[:2] == (2, 1)
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("name", ["deepseek_v32", "hy_v4", "deepseek_v4"])
def test_an_indexer_with_no_choice_scores_nothing_unless_it_is_watched(name, calls):
    stock, model = pair_of(name, index_topk=32)
    expected = decoded(stock, mask=mask_with_holes())
    assert error(decoded(model, mask=mask_with_holes()), expected) < TOLERANCE and not calls["indexer_topk"]
    indexer, seen = dsa_models.indexers(model)[0], []
    (indexer.q_b_proj if name == "deepseek_v4" else indexer.wq_b).register_forward_hook(lambda *_: seen.append(1))
    assert error(decoded(model, mask=mask_with_holes()), expected) < TOLERANCE and len(seen) == 4


@pytest.mark.parametrize("name", ["deepseek_v32", "deepseek_v4"])
def test_steps_on_padding_leave_no_key(name):
    stock, model = pair_of(name)
    mask, ends = mask_with_holes(), range(15, 24)
    mask[0, 16] = mask[1, 18:20] = 0
    assert error(decoded(model, mask=mask, ends=ends), decoded(stock, mask=mask, ends=ends)) < TOLERANCE


@pytest.mark.parametrize("name", ["kimi_linear", "bailing_hybrid", "deepseek_v32", "deepseek_v4"])
def test_the_layers_keep_to_one_form_under_batch_invariance(name, batch_invariant, calls, monkeypatch):
    monkeypatch.setattr(gattn.layers.dsa.forms, "LEAST_QUERIES", 4)
    monkeypatch.delattr(gattn.layers.dsa.forms, "absorb_op")
    monkeypatch.delattr(gattn.layers.dsa.compressed, "compress_step_op")
    monkeypatch.delattr(gattn.layers.delta.attention, "layer_step")
    stock, model = pair_of(name)
    for mask in (None, mask_with_holes()):
        calls.clear()
        assert error(decoded(model, mask=mask), decoded(stock, mask=mask)) < TOLERANCE
        assert calls["sparse_attention"] >= 4 and not calls["expanded_op"]


@torch.no_grad()
def test_left_padding_moves_no_chunk_under_batch_invariance(batch_invariant, monkeypatch):
    model, seen, chunked = pair_of("kimi_linear")[1], [], gattn.layers.delta.attention.chunked
    monkeypatch.setattr(gattn.layers.delta.attention, "chunked", lambda *x, **y: seen.append(x[3]) or chunked(*x, **y))
    model(tokens(2, 23), attention_mask=mask_with_holes())
    assert [offsets.tolist() for offsets in seen] == [[0, 0, 23, 28, 46]]


class UsersNorm(nn.Module):
    has_backward = can_torch_compile = True

    def forward(self, hidden_states):
        return type(self).forward(self, hidden_states)


@pytest.mark.parametrize("first", ["the user's", "gattn's"])
def test_the_extra_norms_give_way_to_the_users_mapping(first):
    def users():
        with kernels.use_kernel_mapping({"RMSNorm": {DEVICE: gattn.layers.swaps.BundledRepository(UsersNorm)}}):
            kernels.kernelize(model, mode=Mode.INFERENCE)

    model = dsa_models.dsa_model()
    for step in [users, lambda: gattn.kernelize(model)][:: 1 if first == "the user's" else -1]:
        step()
    assert model.model.norm.forward.__func__ is UsersNorm.forward
    gattn.unkernelize(model)
    assert model.model.norm.forward.__func__ is UsersNorm.forward


def test_the_extra_norms_outlast_a_mapping_of_other_layers_and_promote_as_stock_does():
    stock, model = pair_of("deepseek_v32")
    kernels.kernelize(model, mode=Mode.INFERENCE)
    assert model.model.norm.forward.__func__ is gattn.layers.RMSNormPromoting.forward
    x = torch.randn(2, 3, model.config.hidden_size, device=DEVICE, dtype=torch.bfloat16)
    torch.testing.assert_close(model.model.norm(x), stock.model.norm(x), rtol=0, atol=0)
