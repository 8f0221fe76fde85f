"""Ranks that share a model's batch get, between them, the losses and the gradients of one process."""

import pickle
import sys

import peft
import pytest
import torch
import torch.distributed as dist
from accelerate.big_modeling import _attach_context_parallel_hooks
from torch.distributed.device_mesh import DeviceMesh
from transformers import AutoModelForSequenceClassification, AutoModelForTokenClassification
from transformers.integrations.neftune import activate_neftune

from helpers import sharded_models
from helpers.isolated import run
from helpers.packing import every_design, kernelized_model, mixed_model
from helpers.support import DEVICE, ROOT, gattn
from helpers.tiny_models import TOLERANCE, assert_same_gradients, error, positions_of, tokens

pytestmark = pytest.mark.usefixtures("own_mapping", "no_interpreter")

# The reference is exact, so on the CPU the ranks differ from one process only by fp32's rounding. On a GPU both sides
# multiply in tf32, which alone moves a small adapter's or an indexer's gradient by up to a percent.
GRADIENT_BOUND = 1e-2 if DEVICE == "cuda" else 1e-4


@pytest.mark.early
@pytest.mark.parametrize(
    ("count", "backend"), [(2, "gloo"), (4, "gloo"), pytest.param(2, "nccl", marks=pytest.mark.gpu)]
)
def test_real_processes_match_one(count, backend, tmp_path):
    run(sys.executable, "-m", sharded_models.__name__, str(count), backend, tmp_path, cwd=ROOT / "tests")
    saved, failures = [torch.load(tmp_path / f"{rank}.pt", "cpu") for rank in range(count)], []
    for number, step in enumerate(sharded_models.steps(count)):
        (losses, gradients), expected = saved[0]["found"][number], saved[number % count]["expected"][number]
        try:
            torch.testing.assert_close(losses, expected[0], rtol=TOLERANCE, atol=1e-6)
            assert_same_gradients(gradients, expected[1], GRADIENT_BOUND)
        except AssertionError as failure:
            failures.append(f"{step}: {failure}")
    assert not failures, "\n".join(failures)

    assert all(each["refusals"] == saved[0]["refusals"] for each in saved)
    assert {name: message.split(":")[0].split(",")[0] for name, message in saved[0]["refusals"].items()} == {
        "a shorter batch": "the ranks disagree on the length of their shards",
        "a batch that pads to the same length": "the ranks disagree on the batch's length or tokens",
        "other tokens": "the ranks disagree on the batch's length or tokens",
        "other documents": "the ranks disagree on the documents' lengths",
        "a length that torch shards unevenly": "the ranks disagree on the length of their shards",
    }


def test_a_shard_has_its_runs_of_each_row_and_the_labels_that_they_predict(rank_1_of_2):
    ids = torch.arange(10, 24, device=DEVICE).view(2, 7)
    positions = torch.stack([ids, ids + 100, ids + 200])
    batch = {"input_ids": ids, "labels": ids, "position_ids": positions, "use_cache": False, "cache": None}
    shard = gattn.shard_batch(batch, None, layout="zigzag")
    assert shard["input_ids"].tolist() == shard["labels"].tolist() == [[12, 13, 14, 15], [19, 20, 21, 22]]
    assert shard["shift_labels"].tolist() == [[13, 14, 15, 16], [20, 21, 22, 23]]
    assert torch.equal(shard["position_ids"], positions[..., 2:6]) and shard["attention_mask"].all()
    assert (shard["num_items_in_batch"], shard["use_cache"]) == (12, False)

    shard = gattn.shard_batch(batch | {"num_items_in_batch": 99}, None)
    assert shard["attention_mask"].tolist() == [[True, True, True, False]] * 2
    assert shard["shift_labels"].tolist() == [[15, 16, -100, -100], [22, 23, -100, -100]]
    assert shard["num_items_in_batch"] == 99
    assert batch.keys() == {"input_ids", "labels", "position_ids", "use_cache", "cache"} and batch["labels"] is ids


@pytest.mark.parametrize(
    ("change", "exception", "message"),
    [
        ({"input_ids": None}, TypeError, "input_ids or inputs_embeds as a tensor, got NoneType"),
        ({"input_ids": tokens(1, 8)[0]}, ValueError, r"input_ids \[B, T\] or inputs_embeds \[B, T, D\], got \[8\]"),
        ({"input_ids": tokens(1, 0)}, ValueError, r"got \[1, 0\]"),
        ({"labels": tokens(1, 1)[0]}, ValueError, r"labels must be a tensor of shape \[B, T\] = \[1, 8\], got \[1\]"),
        ({"position_ids": tokens(1, 7)}, ValueError, r"position_ids must have 8 in a row, got \[1, 7\]"),
        ({"attention_mask": torch.ones(1, 1, 8, 8)}, ValueError, r"takes an attention_mask \[B, T\] or None"),
        ({"attention_mask": torch.arange(8)[None] != 3}, ValueError, "padding only before and after a document"),
        ({"pixel_values": torch.ones(4, 3)}, ValueError, "takes no images or videos"),
        ({"cache": object()}, ValueError, "takes no cache"),
        ({"logits_to_keep": 1}, ValueError, "takes no logits_to_keep"),
        ({"ignore_index": 0}, ValueError, "takes no ignore_index but -100"),
        ({"cp_context": object()}, ValueError, "a shard already"),
        ({"seq_lens": [3, 5]}, ValueError, "got seq_lens, which gattn does not read"),
    ],
)
def test_a_bad_batch_is_refused(change, exception, message, rank_1_of_2):
    with pytest.raises(exception, match=message):
        gattn.shard_batch({"input_ids": tokens(1, 8)} | change, None)


DYNAMIC_ROPE = {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 100.0}}


@pytest.mark.parametrize(
    ("name", "options", "call", "message"),
    [
        ("glm5_next", {"families": ["kda"]}, {}, "a stock or patched Glm5NextTextAttention"),
        ("glm5_next", {"families": ["dsa"]}, {}, "a stock or patched Glm5NextTextLinearAttention"),
        ("deepseek_v4", {"families": ["hc"]}, {}, "a stock or patched DeepseekV4Attention"),
        ("qwen3_5", {"attention_dropout": 0.1}, {}, "has no attention_dropout"),
        ("qwen3_5", {}, {"output_attentions": True}, "no attention weights"),
        ("qwen3_5", {}, {"is_causal": False}, "needs a causal model"),
        ("qwen3_5", {}, {"input_ids": tokens(1, 8)}, r"this rank's shard \[1, 4\], got \[1, 8\]"),
        ("qwen3_5", {"multimodal": True}, {"pixel_values": torch.ones(4, 12)}, "takes no images"),
        ("qwen3_5_moe", {}, {"output_router_logits": True}, "takes no output_router_logits"),
        ("qwen3_next", DYNAMIC_ROPE, {}, "no RoPE of type dynamic"),
    ],
)
def test_what_a_shard_cannot_serve_is_refused(name, options, call, message, rank_1_of_2):
    with pytest.raises(ValueError, match=message):
        kernelized_model(name, **options).train()(**gattn.shard_batch({"input_ids": tokens(1, 8)}, None) | call)


def test_an_attention_that_would_ignore_the_other_ranks_is_refused(rank_1_of_2, monkeypatch):
    model = kernelized_model("qwen3_5")
    attention = model.model.layers[1].self_attn
    monkeypatch.setattr(type(attention), "forward", lambda self, hidden_states, **_: (hidden_states, None))
    with pytest.raises(RuntimeError, match="calls no attention function"):
        model(**gattn.shard_batch({"input_ids": tokens(1, 8)}, None))


@pytest.mark.parametrize("name", ["kimi_linear", "qwen4_moe", "deepseek_v4", "hy_v4_vl"])
def test_accelerate_takes_a_kernelized_model_and_unkernelize_undoes_all(name, rank_1_of_2):
    stock, model = mixed_model(name), kernelized_model(name)
    batch = {"input_ids": tokens(2, 8), "attention_mask": torch.arange(8, device=DEVICE).expand(2, -1) > 2}
    expected = model(**batch).logits
    _attach_context_parallel_hooks(model)
    assert model.config._attn_implementation == "sdpa" and not stock.supports_context_parallel
    assert torch.equal(model(**batch).logits, expected)  # the hooks would have dropped the masks

    model(**gattn.shard_batch(batch, None))
    assert torch.equal(model(**batch).logits, expected)
    gattn.unkernelize(model)
    assert not model.supports_context_parallel and model.loss_function is stock.loss_function
    assert torch.equal(model(**batch).logits, stock(**batch).logits)


def test_the_claim_of_sdpa_does_not_reach_the_stock_attention(rank_1_of_2):
    model = kernelized_model("deepseek_v4")
    config, expected = model.config, model(tokens(1, 8)).logits
    assert model.supports_context_parallel and config._attn_implementation == "eager"
    assert error(pickle.loads(pickle.dumps(model))(tokens(1, 8)).logits, expected) < TOLERANCE
    model.config.pad_token_id = 5
    gattn.unkernelize(model)
    assert model.config is config and (config.pad_token_id, config._attn_implementation) == (5, "eager")


@pytest.mark.parametrize("name", ["kimi_linear", "deepseek_v32"])
def test_the_masks_stay_if_accelerate_gets_a_wrapper_of_the_model(name, rank_1_of_2):
    model = kernelized_model(name)
    batch = {"input_ids": tokens(2, 8), "attention_mask": torch.arange(8, device=DEVICE).expand(2, -1) > 4}
    # The pretended rank would repeat this one's padding, so the shard gets the whole mask.
    for inputs in (batch, gattn.shard_batch(batch, None) | {"attention_mask": batch["attention_mask"]}):
        expected = model(**inputs).logits
        _attach_context_parallel_hooks(torch.nn.ModuleList([model]))
        assert torch.equal(model(**inputs).logits, expected)


@every_design
@pytest.mark.parametrize("positions", [False, True])
def test_a_stock_model_refuses_a_shard(name, positions, rank_1_of_2):
    model, batch = mixed_model(name).train(), {"input_ids": tokens(1, 8), "use_cache": False}
    model.gradient_checkpointing_enable()
    batch["position_ids"] = torch.arange(8, device=DEVICE)[None] if positions else None
    with pytest.raises(ValueError, match="a shard needs gattn.kernelize"):
        model(**gattn.shard_batch(batch, None))


@pytest.mark.parametrize("loader", [AutoModelForSequenceClassification, AutoModelForTokenClassification])
def test_other_heads_refuse_a_shard(loader, rank_1_of_2):
    model = loader.from_config(mixed_model("qwen3_next").config).to(DEVICE)
    gattn.kernelize(model)
    with pytest.raises(ValueError, match=f"an LM head or none: {type(model).__name__}"):
        model(**gattn.shard_batch({"input_ids": tokens(1, 8)}, None))


def test_prompt_tuning_is_refused(rank_1_of_2):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    model, ids = peft.get_peft_model(kernelized_model("kimi_linear"), config), tokens(1, 8)
    mesh = DeviceMesh.from_group(dist.group.WORLD, DEVICE)
    with sharded_models.sharded_by_torch(mesh, [ids], "zigzag"), pytest.raises(ValueError, match="Prompt tuning"):
        model(ids)


def test_activated_lora_is_refused(rank_1_of_2):
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"], alora_invocation_tokens=[3, 4])
    model = peft.get_peft_model(kernelized_model("qwen3_5"), config)
    with pytest.raises(ValueError, match="takes no activated LoRA"):
        model(**gattn.shard_batch({"input_ids": tokens(1, 8)}, None))


def test_neftune_is_refused_while_it_adds_noise(rank_1_of_2):
    model, shard = kernelized_model("kimi_linear").eval(), gattn.shard_batch({"input_ids": tokens(1, 8)}, None)
    expected = model(**shard).logits
    activate_neftune(model, 5.0)
    assert torch.equal(model(**shard).logits, expected)
    with pytest.raises(ValueError, match="takes no neftune_noise_alpha"):
        model.train()(**shard)


def test_what_a_warm_up_keeps_is_linear_in_the_rows(rank_1_of_2):
    model, sizes = kernelized_model("deepseek_v32").train(), []
    for rows in (2, 8):
        kept = {}

        def note(x, kept=kept):
            kept[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
            return x

        with gattn.indexer_losses(model, dense=True), torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
            model(**gattn.shard_batch({"input_ids": tokens(rows, 512)}, None, layout="zigzag"))
        sizes.append(sum(kept.values()))
    assert sizes[1] < 4.2 * sizes[0]


@pytest.mark.filterwarnings("error:.*num_items_in_batch")
def test_the_indexers_losses_warn_only_of_a_count_that_the_caller_gave(rank_1_of_2):
    model, batch = kernelized_model("deepseek_v32"), dict.fromkeys(("input_ids", "labels"), tokens(1, 8))
    with gattn.indexer_losses(model):
        model(**gattn.shard_batch(batch, None))
        with pytest.warns(UserWarning, match="num_items_in_batch"):
            model(**gattn.shard_batch(batch | {"num_items_in_batch": 20}, None))


def test_a_pickled_model_takes_packed_batches_and_shards_once_kernelized_again(rank_1_of_2):
    model, batch = kernelized_model("deepseek_v4"), {"input_ids": tokens(1, 12), "position_ids": positions_of([5, 7])}
    loaded = pickle.loads(pickle.dumps(model))
    gattn.kernelize(loaded)
    for inputs in (batch, gattn.shard_batch(batch, None)):
        assert torch.equal(loaded(**inputs).logits, model(**inputs).logits)


@pytest.mark.parametrize("name", ["kimi_linear", "deepseek_v32"])
def test_a_compiled_model_takes_a_shard(name, rank_1_of_2):
    model, ids = kernelized_model(name), tokens(1, 12)
    shard = gattn.shard_batch({"input_ids": ids, "labels": ids}, None, layout="zigzag")
    expected = model(**shard).loss
    torch.compiler.reset()
    torch.testing.assert_close(torch.compile(model, backend="aot_eager")(**shard).loss, expected)
