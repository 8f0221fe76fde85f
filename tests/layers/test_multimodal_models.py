"""Kernelized text models inside their multimodal wrappers, given an image."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from helpers.dsa_models import SETTINGS, check_training, dsa_model, same_topk_indices
from helpers.packing import MIXED
from helpers.support import DEVICE, gattn
from helpers.tiny_models import COMMON, CONFIGS, IMAGE_TOKEN, TOLERANCE, TOWER, error, offsets_of, tokens, without_norms

pytestmark = pytest.mark.usefixtures("own_mapping")


def hy_v4_vl():
    model = dsa_model("hy_v4_vl")
    model.config.image_token_id = IMAGE_TOKEN
    return model


def dots3_note():
    tower = TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2, "adapter_out_dim": COMMON["hidden_size"]}
    config = AutoConfig.for_model(
        "dots3_note",
        text_config=CONFIGS["dots3_note"] | SETTINGS["dots3_note"] | MIXED["dots3_note"],
        vision_config=tower | {"mlp_layer_types": ["dense"], "patch_size": 2, "adapter_in_dim": TOWER["hidden_size"]},
        audio_config=tower | {"downsample_hidden_size": 8, "adapter_input_size": TOWER["hidden_size"]},
        image_token_id=IMAGE_TOKEN,
    )
    torch.manual_seed(0)
    return AutoModelForImageTextToText.from_config(config).to(DEVICE).eval()


def prompt_with_an_image(model):
    """4 × 4 patches make 2 × 2 tokens. HY V4 ends each row with one more, and gives them positions in three axes."""
    is_hy = model.config.model_type == "hy_v4_vl"
    ids = tokens(1, 10) % (IMAGE_TOKEN - 2) + 2
    ids[0, 2 : 8 if is_hy else 6] = IMAGE_TOKEN
    pixels = torch.randn(16, 3 * 2 * 2, generator=torch.Generator().manual_seed(3))
    inputs = {"input_ids": ids, "pixel_values": pixels, "image_grid_thw": torch.tensor([[1, 4, 4]])}
    if is_hy:
        inputs["mm_token_type_ids"] = (ids == IMAGE_TOKEN).long()
    return {name: x.to(DEVICE) for name, x in inputs.items()}


@pytest.mark.parametrize(
    ("build", "ops"),
    [
        (
            hy_v4_vl,
            {"indexer_topk": 1, "sparse_attention": 2, "hc_pre": 2, "hc_post_pre": 2, "hc_post": 2, "hc_head": 1},
        ),
        (dots3_note, {"indexer_topk": 1, "sparse_attention": 1}),
    ],
    ids=["hy_v4_vl", "dots3_note"],
)
def test_gradients_reach_the_vision_tower(build, ops, calls):
    stock, model = build(), build()
    gattn.kernelize(model)
    check_training(stock, model, prompt_with_an_image(model))
    assert calls == ops
    assert any(x.grad is not None and x.grad.any() for x in model.model.vision_tower.parameters())


@pytest.mark.parametrize("build", [hy_v4_vl, dots3_note])
@torch.no_grad()
def test_generation_after_an_image(build):
    stock, model = build(), build()
    gattn.kernelize(model)
    options = {"max_new_tokens": 3, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}
    with same_topk_indices(model, stock):
        actual, expected = (each.generate(**prompt_with_an_image(each), **options) for each in (model, stock))
    assert error(torch.stack(actual.logits), torch.stack(expected.logits)) < TOLERANCE


@pytest.mark.parametrize("build", [hy_v4_vl, dots3_note])
def test_indexer_losses_train_the_indexer_alone(build):
    model = build()
    gattn.kernelize(model)
    with gattn.indexer_losses(model) as losses:
        model(**prompt_with_an_image(model))
    (loss,) = losses
    loss.backward()
    assert all((x.grad is not None) == (".indexer." in name) for name, x in model.named_parameters())


@pytest.mark.usefixtures("no_interpreter")
@pytest.mark.parametrize("build", [hy_v4_vl, dots3_note])
@torch.no_grad()
def test_the_vision_tower_does_not_take_the_documents_offsets(build):
    model = build()
    gattn.kernelize(model)
    prompt = prompt_with_an_image(model)
    twice = {name: torch.cat([x, x], 1 if name.endswith("_ids") else 0) for name, x in prompt.items()}
    logits = model(**twice, cu_seqlens=offsets_of([10, 10])).logits
    assert error(logits[:, :10], model(**prompt).logits) < TOLERANCE


def test_the_windowed_layers_of_dots3_note_stay_stock_with_no_warning(caplog):
    attention = "model.language_model.layers.0.self_attn"
    swapped = without_norms(gattn.kernelize(dots3_note()))
    assert swapped == {attention: ("Dots3NoteTextAttention",), f"{attention}.indexer": ("GlmMoeDsaIndexer",)}
    assert "stay stock" not in caplog.text
