"""Real trainers: a step is the same however its documents are packed, accumulated or spread over ranks."""

import os
import sys

import pytest
import torch
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from helpers.dsa_models import SETTINGS
from helpers.isolated import run
from helpers.packing import every_design, gives_losses, kernelized_model
from helpers.support import DEVICE, ROOT, gattn
from helpers.tiny_models import TOLERANCE, VOCABULARY, assert_same_gradients
from helpers.training import LENGTHS, ONE_STEP, RANKS, documents, gradients_of_step, padded, recipe, trainer_step

pytestmark = pytest.mark.usefixtures("own_mapping", "no_interpreter")


def whole_step(name="deepseek_v32"):
    """With no trainer: every loss is its sum over one batch, divided by the number of labels."""
    model, batch = kernelized_model(name, device="cpu").train(), padded(documents())
    with gattn.indexer_losses(model) as means:
        loss = model(**batch).loss
    (loss + sum(means) * sum(LENGTHS) / (batch["labels"] != -100).sum()).backward()
    return {key: x.grad for key, x in model.named_parameters() if x.grad is not None and "rotary_emb" not in key}


@pytest.mark.filterwarnings("error:.*num_items_in_batch")
@pytest.mark.parametrize(("batch_size", "accumulated"), [(8, 1), (2, 4), (3, 3)])
@pytest.mark.parametrize("name", ["deepseek_v32", "deepseek_v4"])
def test_the_manuals_recipe_under_accumulation(name, batch_size, accumulated, tmp_path):
    assert_same_gradients(trainer_step(tmp_path, batch_size, accumulated, name), whole_step(name))


@pytest.mark.early
def test_the_manuals_recipe_under_ddp_and_fsdp2(tmp_path):
    run(
        sys.executable,
        "-m",
        "helpers.training",
        tmp_path,
        cwd=ROOT / "tests",
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
    )
    expected = whole_step()
    for rank in range(RANKS):
        found = torch.load(tmp_path / f"{rank}.pt")
        assert_same_gradients(found["DDP"], expected)
        assert_same_gradients(found["FSDP2"], expected)


def sft_step(name, folder, multimodal=False, **options):
    """The loss and the gradients. A model with indexers trains them too, by the manual's recipe."""
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    keeps_every_key = {"index_topk": 64} if DEVICE == "cuda" and name in SETTINGS else {}
    model = kernelized_model(name, multimodal=multimodal, **keeps_every_key)
    words = models.WordLevel({str(token): token for token in range(VOCABULARY)}, "1")
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words), pad_token="0", eos_token="1")
    settings = {"bf16": False, "use_cpu": DEVICE == "cpu", "per_device_train_batch_size": 8, "max_length": 24}
    settings |= {"pad_to_multiple_of": None} if gives_losses(model) else {}
    kind = recipe("from trl import SFTTrainer as Trainer") if gives_losses(model) else trl.SFTTrainer
    trainer = kind(
        model,
        trl.SFTConfig(folder, **ONE_STEP | settings | options),
        train_dataset=datasets.Dataset.from_list(documents()),
        processing_class=tokenizer,
    )
    found = gradients_of_step(model, trainer.train)
    return trainer.state.log_history[-1]["train_loss"], found


@every_design
def test_trls_packing_and_padding_free_equal_the_padded_batch(name, tmp_path):
    loss, expected = sft_step(name, tmp_path)
    assert any(".indexer." in key for key in expected) == (name in SETTINGS)
    for options in ({"packing": True}, {"padding_free": True, "max_length": None}):
        packed_loss, found = sft_step(name, tmp_path, **options)
        assert packed_loss == pytest.approx(loss, rel=TOLERANCE / 10)
        assert_same_gradients(found, expected)


def test_trls_packing_through_a_multimodal_wrapper(tmp_path):
    loss, expected = sft_step("qwen3_5", tmp_path, multimodal=True)
    packed_loss, found = sft_step("qwen3_5", tmp_path, multimodal=True, packing=True)
    assert packed_loss == pytest.approx(loss, rel=TOLERANCE / 10)
    assert_same_gradients(found, expected)
