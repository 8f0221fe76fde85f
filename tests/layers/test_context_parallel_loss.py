"""A shard's loss counts the labels of all ranks, or is refused. Real processes run in the models' tests."""

import copy
import pickle
from functools import partial

import pytest
import torch
import torch.distributed as dist
from accelerate import ParallelismConfig
from torch.distributed.device_mesh import DeviceMesh
from transformers import (
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    GPT2Config,
    GPT2LMHeadModel,
    KimiLinearForCausalLM,
    PretrainedConfig,
    PreTrainedModel,
    Trainer,
    TrainingArguments,
)
from transformers.loss.loss_utils import ForCausalLMLoss

from helpers.packing import every_design, kernelized_model, mixed_model
from helpers.sharded_models import sharded_by_torch, smoothed_loss
from helpers.support import DEVICE, gattn
from helpers.tiny_models import GDN_MULTIMODAL, error, offsets_of, tokens

pytestmark = pytest.mark.usefixtures("own_mapping", "no_interpreter", "rank_1_of_2")


def labelled(length=8):
    return {"input_ids": tokens(1, length), "labels": tokens(1, length)}


def inside_context_parallel(batch):
    buffers = [x for x in batch.values() if x.ndim == 2]
    return sharded_by_torch(DeviceMesh.from_group(dist.group.WORLD, DEVICE), buffers, "zigzag")


@every_design
@pytest.mark.parametrize("is_set_first", [False, True])
def test_a_loss_function_that_would_shift_a_shard_is_refused(name, is_set_first):
    def own(logits, labels, vocab_size, **_):
        return ForCausalLMLoss(logits, labels, vocab_size)

    model = mixed_model(name) if is_set_first else kernelized_model(name)
    model.loss_function = own
    if is_set_first:
        gattn.kernelize(model)
    expected = model(**labelled()).loss
    with pytest.raises(ValueError, match="needs a loss_function with the parameters shift_labels and num_items_in"):
        model(**gattn.shard_batch(labelled(), None))
    assert torch.equal(model(**labelled()).loss, expected)


@pytest.mark.parametrize("name", GDN_MULTIMODAL)
def test_a_multimodal_head_gets_the_whole_batchs_labels_too(name):
    model, batch, given = kernelized_model(name, multimodal=True), labelled(), {}
    model.loss_function = lambda shift_labels, num_items_in_batch, **_: given.update(count=num_items_in_batch)
    with inside_context_parallel(batch):
        model(**batch)
    assert given["count"] == 7 / 2


def test_a_loss_type_that_shifts_no_labels_is_refused():
    model = kernelized_model("kimi_linear")
    model.loss_type = "ForMaskedLM"
    with pytest.raises(ValueError, match="needs a loss_function with the parameters"):
        model(**gattn.shard_batch(labelled(), None))


def test_a_loss_function_with_another_ignore_index_is_refused():
    model = kernelized_model("kimi_linear")
    model.loss_function = partial(ForCausalLMLoss, ignore_index=0)
    with pytest.raises(ValueError, match="takes no ignore_index but -100"):
        model(**gattn.shard_batch(labelled(), None))


def test_a_loss_function_that_a_subclass_defines_is_refused():
    class Smoothed(KimiLinearForCausalLM):
        loss_function = staticmethod(smoothed_loss)

    model = Smoothed(mixed_model("kimi_linear").config).to(DEVICE)
    gattn.kernelize(model)
    with pytest.raises(ValueError, match="the loss_function that the class Smoothed defines"):
        model(**gattn.shard_batch(labelled(), None))


class OwnHead(PreTrainedModel):
    def __init__(self, model):
        super().__init__(PretrainedConfig())
        self.decoder, self.lm_head, self.loss_type = model.model, model.lm_head, "ForCausalLM"

    def forward(self, input_ids, labels, passes_keywords=True, **kwargs):
        logits = self.lm_head(self.decoder(input_ids, **kwargs).last_hidden_state)
        return self.loss_function(logits, labels, logits.shape[-1], **kwargs if passes_keywords else {})


def test_a_head_of_the_users_has_the_stock_heads_loss_or_is_refused():
    model, head = kernelized_model("kimi_linear"), OwnHead(mixed_model("kimi_linear"))
    gattn.kernelize(head)
    shard = labelled() | {"cp_context": gattn.build_cp_context(offsets_of([16]), None, layout="zigzag")}
    assert torch.equal(head(**shard), model(**shard).loss)
    with pytest.raises(ValueError, match="its loss_function got no cp_context"):
        head(**shard, passes_keywords=False)
    assert error(head(**labelled(), passes_keywords=False), model(**labelled()).loss) < 1e-4


@pytest.mark.parametrize("loader", [AutoModelForSequenceClassification, AutoModelForTokenClassification])
def test_a_classifiers_loss_is_refused_if_only_its_text_model_was_kernelized(loader):
    model = loader.from_config(mixed_model("qwen3_next").config).to(DEVICE)
    gattn.kernelize(model.model)
    labels = torch.zeros_like(tokens(1, 1 if loader is AutoModelForSequenceClassification else 4))
    with pytest.raises(ValueError, match="needs a loss_function with the parameters"):
        model(**gattn.shard_batch({"input_ids": tokens(1, 8)}, None), labels=labels)
    assert model(tokens(1, 4), labels=labels).loss.isfinite()


@pytest.mark.parametrize("smooths", [False, True])
@pytest.mark.parametrize("route", ["cp_size", "shard_batch"])
def test_a_loss_that_trainer_computes_itself_is_refused(smooths, route, tmp_path, monkeypatch):
    model, batch = kernelized_model("kimi_linear"), labelled()
    arguments = TrainingArguments(tmp_path, label_smoothing_factor=0.1 * smooths, use_cpu=DEVICE == "cpu")
    trainer = Trainer(model, arguments, compute_loss_func=None if smooths else lambda output, *_, **__: output[0].sum())
    assert model.supports_context_parallel  # accelerate asks before the first step
    assert trainer.prediction_step(model, labelled(), True)[0].isfinite()

    if route == "cp_size":
        monkeypatch.setattr(trainer.accelerator.state, "parallelism_config", ParallelismConfig(cp_size=2))
    else:
        batch = gattn.shard_batch(batch, None)
    for step in (trainer.training_step, partial(trainer.prediction_step, prediction_loss_only=True)):
        with pytest.raises(ValueError, match="takes no label_smoothing_factor or compute_loss_func"):
            step(model, batch)


@pytest.mark.parametrize("offsets", [[0, 2, 5], [3, 8]])
@pytest.mark.parametrize("is_shifted", [False, True])
def test_labels_outside_the_offsets_are_refused(offsets, is_shifted):
    batch = labelled() | {"cu_seq_lens_q": torch.tensor(offsets, device=DEVICE)}
    if is_shifted:  # as `Trainer` calls a model
        batch |= {"shift_labels": tokens(1, 8), "num_items_in_batch": torch.tensor(8)}
    with pytest.raises(ValueError, match="tokens outside the packed offsets"):
        gattn.shard_batch(batch, None)
    with inside_context_parallel(batch), pytest.raises(ValueError, match="tokens outside the packed offsets"):
        kernelized_model("kimi_linear")(**batch)


def test_padding_past_the_last_offset_needs_only_its_labels_ignored():
    batch = labelled() | {"cu_seq_lens_q": offsets_of([2, 4])}
    batch["labels"][:, 6:] = -100
    shard = gattn.shard_batch(batch, None)
    assert shard["attention_mask"].tolist() == [[True, True, False, False]] and shard["num_items_in_batch"] == 5


def test_only_a_model_that_took_a_shard_has_its_loss_function_wrapped():
    model, unsharded, stock = kernelized_model("kimi_linear"), kernelized_model("kimi_linear"), mixed_model("qwen3_5")
    unrelated = GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=8, n_head=1))
    model.loss_function = smoothed_loss
    model(**gattn.shard_batch(labelled(), None))
    assert all(each.loss_function is ForCausalLMLoss for each in (unsharded, stock, unrelated))
    gattn.unkernelize(model)
    assert model.loss_function is smoothed_loss


def test_a_loss_function_that_was_read_after_a_shard_can_be_set_again():
    model, shard = kernelized_model("kimi_linear"), gattn.shard_batch(labelled(), None)
    expected = model(**shard).loss
    model.loss_function = model.loss_function
    assert torch.equal(model(**shard).loss, expected)
    assert error(model(**labelled()).loss, mixed_model("kimi_linear")(**labelled()).loss) < 1e-4


@pytest.mark.parametrize("loss_type", ["ForCausalLM", "ForMaskedLM", "unknown"])
def test_after_a_shard_a_whole_batch_has_the_stock_loss(loss_type):
    stock, model = mixed_model("kimi_linear"), kernelized_model("kimi_linear")
    model(**gattn.shard_batch(labelled(), None))
    stock.loss_type = model.loss_type = loss_type
    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert error(each(**labelled()).loss, stock(**labelled()).loss) < 1e-4


@pytest.mark.parametrize("name", ["qwen3_5", "olmo_hybrid"])
def test_after_a_shard_the_loss_still_compiles_in_one_graph(name):
    model, other = kernelized_model(name), kernelized_model(name)
    model(**gattn.shard_batch(labelled(), None))
    for each in (model, other):
        torch.compiler.reset()
        found = torch.compile(each, backend="eager", fullgraph=True)(**labelled(), use_cache=False).loss
        torch.testing.assert_close(found, each(**labelled()).loss)


def test_a_wrapper_with_a_loss_function_of_its_own_can_be_kernelized():
    class Task(torch.nn.ModuleDict):
        def loss_function(self, logits):
            return logits.sum()

    task, shard = Task({"model": mixed_model("kimi_linear")}), gattn.shard_batch(labelled(), None)
    gattn.kernelize(task)
    assert torch.equal(task.model(**shard).loss, kernelized_model("kimi_linear")(**shard).loss)
