"""What only the gated delta rule's models have: their designs' decode steps, a class's own hook, and Qwen's images."""

import copy
from unittest import mock

import accelerate.hooks
import kernels
import pytest
import torch
from kernels import Mode
from torch import nn
from transformers import KernelConfig

from helpers.packing import FORMS, Packed
from helpers.support import DEVICE, gattn
from helpers.tiny_models import (
    GDN_DESIGNS,
    GDN_MULTIMODAL,
    IMAGE_TOKEN,
    TOLERANCE,
    assert_same_gradients,
    compiled,
    delta_attention,
    error,
    gradients,
    offsets_of,
    ops_of,
    positions_of,
    snapshot,
    stock_and_kernelized,
    tiny_model,
    tokens,
)

pytestmark = pytest.mark.usefixtures("own_mapping")
on_the_reference = pytest.mark.usefixtures("no_interpreter")
GREEDY = {"max_new_tokens": 3, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *((name, torch.bfloat16) for name in [*GDN_DESIGNS, "qwen4"]),
        *((name, torch.float16) for name in ("qwen3_5", "qwen3_next", "olmo_hybrid")),
    ],
    ids=str,
)
@torch.no_grad()
def test_the_fused_decode_step_is_as_close_to_fp32_as_stock(name, dtype, calls):
    stock, model = stock_and_kernelized(name, dtype=dtype)
    models, ids = (model, stock, copy.deepcopy(stock).float()), tokens(2, 8)
    found = []
    for each in models:
        attention, cache = delta_attention(each), each(ids[:, :5]).cache
        calls.clear()
        steps = [attention(x, cache=cache) for x in (8 * each.get_input_embeddings()(ids[:, 5:])).split(1, 1)]
        assert calls.keys() <= {"sparse_attention"} and cache.layers[0].get_seq_length() == 8
        found.append((torch.cat(steps, 1), cache.layers[0].recurrent_states[0], cache.layers[0].conv_states[0]))
    for ours, theirs, exact in zip(*found, strict=True):
        assert ours.dtype == theirs.dtype
        assert error(ours, exact) < 1.25 * error(theirs, exact)


@pytest.mark.parametrize("name", ["qwen3_next", "qwen3_5", "qwen3_5_moe", "lara_mini", "olmo_hybrid"])
def test_every_plain_norm_is_fused_and_keeps_only_its_input(name):
    stock, model = tiny_model(name, dtype=torch.bfloat16), tiny_model(name, dtype=torch.bfloat16)
    paths = [path for path, layers in gattn.kernelize(model).items() if layers[0].startswith("RMSNorm")]
    assert paths == [path for path, module in stock.named_modules() if type(module).__name__.endswith("RMSNorm")]
    norm, exact = model.get_submodule(paths[-1]), stock.get_submodule(paths[-1]).float()
    x, dy = (
        torch.randn(2, 3, 64, device=DEVICE).bfloat16().float().requires_grad_(),
        torch.randn(2, 3, 64, device=DEVICE),
    )
    norm.weight.data.copy_(dy[0, 0])
    exact.weight.data.copy_(norm.weight)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each.dtype) or each, lambda each: each):
        y = norm(x.bfloat16())
    assert saved == [torch.bfloat16] * 2 and y.dtype == torch.bfloat16
    found, expected = (
        (out, *torch.autograd.grad(out, (x, each.weight), dy)) for out, each in ((y, norm), (exact(x), exact))
    )
    assert all(error(*pair) < 6e-3 for pair in zip(found, expected, strict=True))


class OtherGatedDeltaNet(nn.Module):
    """Stands for the kernel that transformers maps to Qwen3.5's whole layer on some cards."""

    def forward(self, hidden_states, cache=None, attention_mask=None, **kwargs):
        return torch.zeros_like(hidden_states)


class OtherRepository:
    def __init__(self, layer=OtherGatedDeltaNet):
        self.layer = layer

    def load(self):
        return self.layer


OTHER_KERNEL = {"Qwen3_5GatedDeltaNet": {DEVICE: {Mode.INFERENCE: OtherRepository()}}}


@pytest.fixture
def forward_of(calls, no_interpreter):
    @torch.no_grad()
    def whose(model):
        calls.clear()
        output = delta_attention(model)(torch.ones(1, 2, 64, device=model.device))
        return "gattn" if calls == ops_of("qwen3_5") else "stock" if output.any() else "other"

    return whose


@pytest.mark.parametrize("is_hooked", [False, True], ids=["plain", "under accelerate"])
@pytest.mark.parametrize("is_mapped_first", [True, False])
@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_5_moe"])
def test_the_layer_outlasts_the_users_mapping_for_its_class(name, is_mapped_first, is_hooked, forward_of):
    model, hook = tiny_model(name), accelerate.hooks.ModelHook()
    if is_hooked:
        accelerate.hooks.add_hook_to_module(delta_attention(model), hook)
    wrapper = vars(delta_attention(model)).get("forward")
    model.kernel_config = KernelConfig(OTHER_KERNEL, inherit_mapping=False)
    changes = [lambda: model.set_use_kernels(True), lambda: gattn.kernelize(model)]
    for change in changes if is_mapped_first else reversed(changes):
        change()
    assert [forward_of(model), forward_of(model.train()), forward_of(model.eval())] == ["gattn"] * 3
    assert (delta_attention(model).forward is wrapper) == is_hooked
    gattn.unkernelize(model)
    assert forward_of(model) == "other"


def test_unkernelize_gives_what_the_latest_mapping_chose(forward_of):
    model = tiny_model("qwen3_5")
    before = snapshot(model)
    with kernels.use_kernel_mapping(OTHER_KERNEL):
        kernels.kernelize(model, mode=Mode.INFERENCE)
    gattn.kernelize(model)
    twin = copy.deepcopy(model)
    for each in (model, twin):
        assert forward_of(kernels.kernelize(each, mode=Mode.TRAINING)) == "gattn"
        assert delta_attention(each).forward.__self__ is delta_attention(each)
        gattn.unkernelize(each)
        assert forward_of(each) == "stock"
    assert snapshot(model) == before


def test_unkernelize_leaves_no_norm_of_ours_where_a_reset_dropped_accelerates_wrapper():
    norm = (model := tiny_model("qwen3_5")).model.norm
    accelerate.hooks.add_hook_to_module(norm, accelerate.hooks.ModelHook())
    gattn.kernelize(model)
    kernels.kernelize(model, mode=Mode.INFERENCE)
    gattn.unkernelize(model)
    assert norm.forward.__func__ is norm._old_forward.__func__ is type(norm).forward


class FusedRMSNormGated(nn.Module):
    """Stands for the kernel that `from_pretrained` fetches for the gated norm on a GPU."""

    def forward(self, hidden_states, gate):
        pytest.fail("the norm was called")


@pytest.mark.parametrize("name", ["qwen3_5", "kimi_linear"])
@torch.no_grad()
def test_the_default_kernel_of_the_gated_norm_leaves_the_decode_step_fused(name, calls):
    _, model = stock_and_kernelized(name, dtype=torch.bfloat16)
    with kernels.use_kernel_mapping({"RMSNormGated": {DEVICE: OtherRepository(FusedRMSNormGated)}}):
        kernels.kernelize(model, mode=Mode.INFERENCE)
    assert any(module.forward.__func__ is FusedRMSNormGated.forward for module in delta_attention(model).children())
    cache = model(tokens(2, 5)).cache
    calls.clear()
    model(tokens(2, 1), cache=cache)
    assert calls.keys() <= {"sparse_attention"} and cache.layers[0].get_seq_length() == 6


def test_a_saved_model_is_the_stock_one_and_keeps_the_layer_under_the_default_kernels(tmp_path, forward_of):
    """On the CPU, for which transformers' default mapping would download nothing."""
    stock, model = stock_and_kernelized("qwen3_5")
    model.save_pretrained(tmp_path)
    loaded = type(stock).from_pretrained(tmp_path)
    torch.testing.assert_close(loaded.state_dict(), stock.state_dict(), rtol=0, atol=0, check_device=False)
    gattn.kernelize(loaded)
    assert loaded.use_kernels and forward_of(loaded.train()) == forward_of(loaded.eval()) == "gattn"


def test_a_patched_forward_stays_though_its_class_has_a_hook(forward_of):
    model = tiny_model("qwen3_5")
    delta_attention(model).forward = OtherGatedDeltaNet.forward.__get__(delta_attention(model))
    assert "Qwen3_5GatedDeltaNet" not in gattn.kernelize(model)["model.layers.0.linear_attn"]
    assert forward_of(model) == "other"


@on_the_reference
@torch.no_grad()
def test_an_image_with_plain_positions_is_searched_for_documents_once():
    """Each search is a host sync."""
    (stock, model), document = stock_and_kernelized("qwen3_5", multimodal=True), documents_with_images()[0]
    inputs, decoder = document | {"position_ids": positions_of([8])}, gattn.layers.packing.documents
    with mock.patch.object(decoder, "_restarts", wraps=decoder._restarts) as search:
        assert error(model(**inputs).logits, stock(**inputs).logits) < TOLERANCE
    assert search.call_count == 1


def documents_with_images():
    """The first has an image of 2 × 2 tokens, the second has none, and the third ends with one of 1 × 3."""
    ids = (tokens(1, 18) % (IMAGE_TOKEN - 2) + 2).split([8, 4, 6], 1)
    ids[0][0, 2:6] = ids[2][0, 3:] = IMAGE_TOKEN
    pixels = torch.randn(28, 3 * 2 * 2, generator=torch.Generator().manual_seed(3)).to(DEVICE).split([16, 12])
    grids = torch.tensor([[1, 4, 4], [1, 2, 6]], device=DEVICE).split(1)
    first, last = ({"pixel_values": x, "image_grid_thw": grid} for x, grid in zip(pixels, grids, strict=True))
    return [
        {"input_ids": x, "mm_token_type_ids": (x == IMAGE_TOKEN).long()} | image
        for x, image in zip(ids, (first, {}, last), strict=True)
    ]


def packed(documents):
    dims = {"input_ids": 1, "mm_token_type_ids": 1, "pixel_values": 0, "image_grid_thw": 0}
    return {name: torch.cat([each[name] for each in documents if name in each], dim) for name, dim in dims.items()}


LENGTHS = [8, 4, 6]
every_wrapper = pytest.mark.parametrize("name", GDN_MULTIMODAL)


@on_the_reference
@every_wrapper
def test_packed_documents_with_images_train_as_they_do_alone(name):
    stock, model = stock_and_kernelized(name, multimodal=True)
    documents = documents_with_images()
    logits = model.train()(**packed(documents), cu_seq_lens_q=offsets_of(LENGTHS)).logits
    expected = torch.cat([stock(**document).logits for document in documents], 1)
    assert error(logits, expected) < TOLERANCE
    for each in (logits, expected):
        each.logsumexp(-1).sum().backward()
    assert any(".visual." in key for key in gradients(model))
    assert_same_gradients(gradients(model), gradients(stock))


@on_the_reference
@pytest.mark.parametrize("name", ["qwen3_5", "qwen4_moe"])
@torch.no_grad()
def test_each_way_to_mark_documents_with_images(name):
    stock, model = stock_and_kernelized(name, multimodal=True)
    documents, batch = documents_with_images(), Packed([LENGTHS])
    expected = torch.cat([stock(**document).logits for document in documents], 1)
    axes = torch.cat([stock.model.get_rope_index(**document)[0] for document in documents], 2)
    forms = [FORMS[form](batch) for form in ("cu_seqlens", "seq_idx", "a numbered mask")]
    for form in (*forms, {"position_ids": axes}, {"position_ids": torch.cat([batch.positions[None], axes])}):
        assert error(model(**packed(documents), **form).logits, expected) < TOLERANCE, list(form)
    with pytest.raises(ValueError, match="packed documents with images need positions in three axes"):
        model(**packed(documents), position_ids=positions_of(LENGTHS))


@on_the_reference
@every_wrapper
@torch.no_grad()
def test_generation_after_an_image(name):
    models, prompt = stock_and_kernelized(name, multimodal=True), documents_with_images()[0]
    expected, found = (torch.stack(each.generate(**prompt, **GREEDY).logits) for each in models)
    assert error(found, expected) < TOLERANCE


@on_the_reference
@torch.no_grad()
def test_decoding_continues_the_last_document_whatever_its_positions():
    """The stock wrapper counts on from the cache's length, and by the images of whichever call last had some."""
    stock, model = stock_and_kernelized("qwen3_5", multimodal=True)
    documents, new = documents_with_images(), tokens(1, 1)
    offsets = {"cu_seq_lens_q": offsets_of(LENGTHS)}
    generated = model.generate(**packed(documents), **offsets, **GREEDY)
    assert (
        error(torch.stack(generated.logits), torch.stack(stock.generate(**documents[2], **GREEDY).logits)) < TOLERANCE
    )

    found = model(new, cache=model(**packed(documents), **offsets).cache).logits
    assert error(found, stock(new, cache=stock(**documents[2]).cache).logits) < TOLERANCE
    text = tokens(1, 18)
    found = model(new, cache=model(text, **offsets).cache).logits
    assert error(found, stock(torch.cat([text[:, -6:], new], 1)).logits[:, -1:]) < TOLERANCE


@on_the_reference
@torch.no_grad()
def test_embeddings_whose_documents_the_wrapper_would_misplace_are_refused():
    """On the CPU, since a failed assertion on a GPU would end every later test of the process."""
    _, model = stock_and_kernelized("qwen3_5", multimodal=True, device="cpu")
    model(**{name: x.cpu() for name, x in documents_with_images()[0].items()})
    embeds = model.get_input_embeddings()(tokens(1, 6, "cpu"))
    with pytest.raises(RuntimeError, match="and so may a multimodal model"):
        model(inputs_embeds=embeds, attention_mask=torch.tensor([[1, 1, 2, 2, 2, 2]]))
    with pytest.raises(RuntimeError, match="prompt tuning needs a padded batch"):
        model(inputs_embeds=embeds, cu_seq_lens_q=torch.tensor([0, 2, 4]))


@on_the_reference
@torch.no_grad()
def test_the_wrapper_takes_padded_offsets_and_compiles_whole():
    stock, model = stock_and_kernelized("qwen3_5", multimodal=True)
    batch = Packed([[5, 4, -2]])
    expected = torch.cat([stock(ids).logits[0] for ids in batch.documents])
    logits = compiled(model)(batch.ids, cu_seqlens=batch.offsets[:-1]).logits
    assert error(logits[batch.real], expected) < TOLERANCE


def test_unkernelize_restores_the_wrapper():
    model = tiny_model("qwen4_moe", multimodal=True)
    before = snapshot(model)
    assert set(gattn.kernelize(model)) == {f"model.language_model.layers.0.{name}" for name in ("linear_attn", "ple")}
    gattn.unkernelize(model)
    assert snapshot(model) == before


def test_qwen4s_stock_indexer_gives_no_loss():
    _, model = stock_and_kernelized("qwen4")
    with pytest.raises(ValueError, match="has no gattn attention with an indexer"), gattn.indexer_losses(model):
        model(tokens(1, 4))
