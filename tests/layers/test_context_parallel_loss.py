"""A shard's loss counts the labels of all ranks, or is refused. Real processes run in the models' tests."""

import copy
import pickle

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments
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


def test_trainers_label_smoothing_is_refused(tmp_path):
    model, batch = kernelized_model("kimi_linear"), labelled()
    trainer = Trainer(model, TrainingArguments(tmp_path, label_smoothing_factor=0.1, use_cpu=DEVICE == "cpu"))
    expected = trainer.compute_loss(model, labelled())
    with inside_context_parallel(batch), pytest.raises(ValueError, match="takes no label_smoothing_factor"):
        trainer.compute_loss(model, batch)
    assert torch.equal(trainer.compute_loss(model, labelled()), expected)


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
