"""However a batch says that it is packed, each document gives what it gives alone, or the call raises."""

import pickle
import warnings
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from transformers import AttentionInterface, StaticCache, modeling_flash_attention_utils
from transformers.integrations.neftune import activate_neftune
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from helpers.dsa_models import SETTINGS
from helpers.packing import FORMS, MODELS, Packed, every_design, gives_losses, kernelized_model, mixed_model
from helpers.support import DEVICE, gattn
from helpers.tiny_models import (
    GDN_MODELS,
    TOLERANCE,
    assert_same_gradients,
    compiled,
    error,
    gradients,
    offsets_of,
    tokens,
)

# Most of these tests are about masks, so on a CPU they take the reference, which is the faster.
pytestmark = pytest.mark.usefixtures("own_mapping")
on_the_reference = pytest.mark.usefixtures("no_interpreter")

ONE_ROW = Packed([[7, 1, 1, 11, 2]])
SEVERAL_ROWS = Packed([[5, 8], [13], [1, 9, 3]])
PADDED = Packed([[-2, 7, 4], [3, -1, 7, -2]])
ONE_A_ROW = Packed([[9], [9]])
BATCHES = {"one row": ONE_ROW, "several rows": SEVERAL_ROWS, "padded": PADDED, "one a row": ONE_A_ROW}
KINDS = ["kimi_linear", "glm5_next", "deepseek_v32", "deepseek_v4", "qwen3_5", "qwen4_moe"]
every_model, every_kind = pytest.mark.parametrize("name", MODELS), pytest.mark.parametrize("name", KINDS)
# Those whose other layers are stock attention.
DENSE_MODELS = ["kimi_linear", "bailing_hybrid", "qwen3_5", "qwen3_next", "lara_mini", "olmo_hybrid"]


def alone(model, batch):
    return torch.cat([model(ids, use_cache=False).logits[0] for ids in batch.documents])


def assert_apart(model, batch, expected, **inputs):
    logits = model(batch.ids, **inputs).logits
    assert logits.shape[:2] == batch.ids.shape and logits.isfinite().all()
    assert error(logits[batch.real], expected) < TOLERANCE


def keeping_every_key(name):
    """On a GPU, rounding could swap two keys that nearly tie."""
    return {"index_topk": 64} if DEVICE == "cuda" and name in SETTINGS else {}


@on_the_reference
@every_design
@torch.no_grad()
def test_every_form_gives_what_the_stock_model_gives_each_document(name, subtests):
    stock, model = (make(name, **keeping_every_key(name)) for make in (mixed_model, kernelized_model))
    for batch_name, batch in BATCHES.items():
        expected = alone(stock, batch)
        for form_name, form in FORMS.items():
            with subtests.test(f"{batch_name}, {form_name}"):
                assert_apart(model, batch, expected, **form(batch))


def training_step(model, calls, dense=False):
    """Each call is its inputs and its real tokens. The indexers' losses are sums."""
    model.train().zero_grad()
    has_indexer, logits, losses = gives_losses(model), [], []
    for inputs, real in calls:
        with (
            gattn.indexer_losses(model, dense=dense, num_items_in_batch=1) if has_indexer else mock.MagicMock() as found
        ):
            logits.append(model(**inputs).logits[real])
        losses.append(torch.stack(found) if has_indexer else logits[0].new_ones(1) * real.sum())
    logits, losses = torch.cat(logits), sum(losses)
    (F.cross_entropy(logits, tokens(2, len(logits))[1]) + losses.sum() / len(logits)).backward()
    return logits, losses, {key: x.clone() for key, x in gradients(model).items() if "rotary_emb" not in key}


def check_training(model, batch, dense=False, **inputs):
    found = training_step(model, [({"input_ids": batch.ids} | inputs, batch.real)], dense)
    expected = training_step(model, [({"input_ids": ids}, ids > 0) for ids in batch.documents], dense)
    assert error(found[0], expected[0]) < TOLERANCE and error(found[1], expected[1]) < TOLERANCE
    assert_same_gradients(found[2], expected[2])


@on_the_reference
@pytest.mark.parametrize("batch", [ONE_ROW, PADDED], ids=["one row", "padded"])
@every_model
def test_gradients_and_the_indexers_losses(name, batch):
    check_training(kernelized_model(name, **keeping_every_key(name)), batch, **FORMS["positions"](batch))


@on_the_reference
@pytest.mark.parametrize("batch", [ONE_ROW, PADDED], ids=["one row", "padded"])
@pytest.mark.parametrize("name", SETTINGS)
def test_the_dense_warm_up(name, batch):
    check_training(kernelized_model(name), batch, dense=True, **FORMS["positions"](batch))


@pytest.mark.parametrize("name", ["glm5_next", "deepseek_v4", "qwen4_moe"])
def test_with_the_kernels_and_checkpointing(name):
    every_key = {"indexer_budget" if name in GDN_MODELS else "index_topk": 64}
    model, batch = kernelized_model(name, **every_key), Packed([[7, 2], [3, 6]])
    model.activation_checkpointing_enable({"use_reentrant": False})
    check_training(model, batch, position_ids=batch.positions)


@on_the_reference
@pytest.mark.parametrize("seed", range(6))
@torch.no_grad()
def test_deepseek_v4_packs_any_lengths(seed):
    """At the released model's rates, a document may have no compressed key, or end just before or after one."""
    rates = {"compressed_sparse_attention": 4, "heavily_compressed_attention": 128}
    options = {"compress_rates": rates, "sliding_window": 16, "index_topk": 128 if DEVICE == "cuda" else 8}
    stock, model = (make("deepseek_v4", **options) for make in (mixed_model, kernelized_model))
    choices = torch.tensor([1, 3, 4, 5, 19, 21, 127, 128, 129, 260])
    batch = Packed([choices[torch.randint(10, (4,), generator=torch.Generator().manual_seed(seed))].tolist()])
    assert_apart(model, batch, alone(stock, batch), cu_seq_lens_q=batch.offsets)


@on_the_reference
@every_kind
def test_tokens_outside_the_offsets_are_padding(name):
    batch = Packed([[-2, 7, 5, -3]])
    check_training(kernelized_model(name, **keeping_every_key(name)), batch, cu_seqlens=batch.offsets[1:-1])


@on_the_reference
@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
@pytest.mark.parametrize("name", ["kimi_linear", "bailing_hybrid", "qwen3_5"])
@torch.no_grad()
def test_a_dense_mask(name, implementation):
    stock, model = mixed_model(name), kernelized_model(name)
    model.set_attn_implementation(implementation)
    for batch in BATCHES.values():
        expected, causal = alone(stock, batch), (torch.ones_like(batch.dense_mask) & batch.real[:, None, None]).tril()
        additive, causal = (torch.where(mask, 0, torch.finfo().min) for mask in (batch.dense_mask, causal))
        assert_apart(model, batch, expected, position_ids=batch.positions, attention_mask=batch.real)
        assert_apart(model, batch, expected, attention_mask=additive)
        if min(batch.lengths) > 2:
            assert_apart(model, batch, expected, attention_mask=causal, position_ids=batch.positions)
        assert_apart(model, batch, expected, attention_mask=causal, cu_seqlens=batch.offsets)
        if implementation == "sdpa":
            assert_apart(model, batch, expected, attention_mask=batch.dense_mask)


@pytest.fixture
def flash_attention(monkeypatch):
    """A stand-in for FlashAttention's kernels, below transformers' own choice among them."""

    def attend(q, k, v, softmax_scale, **_):
        q, k, v = (x.transpose(-2, -3) for x in (q, k, v))
        k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=softmax_scale).transpose(-2, -3)

    def varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, **options):
        lengths = cu_seqlens_q.diff().tolist()
        assert cu_seqlens_q.dtype == torch.int32 and cu_seqlens_q[0] == 0 and max(lengths) <= max_seqlen_q
        return torch.cat(
            [attend(*document, **options) for document in zip(*(x.split(lengths) for x in (q, k, v)), strict=True)]
        )

    functions = (attend, varlen, None, None, None), (dict, dict)
    monkeypatch.setattr(modeling_flash_attention_utils, "lazy_import_flash_attention", lambda name: functions)
    monkeypatch.setattr(modeling_flash_attention_utils, "fa_peft_integration_check", lambda q, k, v, dtype: (q, k, v))


@on_the_reference
@pytest.mark.parametrize(("name", "has_only_hooks"), [("kimi_linear", False), ("qwen3_5", False), ("qwen3_5", True)])
@torch.no_grad()
def test_flash_attention_gets_the_offsets(name, has_only_hooks, flash_attention):
    stock, model = mixed_model(name), kernelized_model(name)
    if has_only_hooks:
        del model.model.layers[0].linear_attn.forward
    model.config._attn_implementation_internal = "flash_attention_2"
    for batch in (ONE_ROW, SEVERAL_ROWS, ONE_A_ROW, Packed([[3, 4, -2], [9]])):
        for form in ("positions and a mask", "seq_idx", "cu_seqlens", "a numbered mask"):
            assert_apart(model, batch, alone(stock, batch), **FORMS[form](batch))
    with pytest.raises(ValueError, match="FlashAttention can skip padding only after a packed document"):
        model(PADDED.ids, **FORMS["positions"](PADDED))


@on_the_reference
@torch.no_grad()
def test_an_attention_function_with_no_mask_takes_only_one_document_a_row(monkeypatch):
    monkeypatch.setitem(AttentionInterface._global_mapping, "own", sdpa_attention_forward)
    model = kernelized_model("kimi_linear")
    model.config._attn_implementation_internal = "own"
    assert_apart(model, ONE_A_ROW, alone(model, ONE_A_ROW), cu_seq_lens_q=ONE_A_ROW.offsets)
    with pytest.raises(ValueError, match="can't keep packed documents apart under attention 'own'"):
        model(ONE_ROW.ids, cu_seq_lens_q=ONE_ROW.offsets)


@on_the_reference
@pytest.mark.parametrize("at_padding", [0, 1])
@every_model
@torch.no_grad()
def test_left_padding_and_a_forward_jump_cut_nothing(name, at_padding):
    stock, model = (make(name, **keeping_every_key(name)) for make in (mixed_model, kernelized_model))
    batch = Packed([[-4, 6], [10]])
    positions = batch.positions.masked_fill(~batch.real, at_padding) + 3 * (torch.arange(10, device=DEVICE) > 7)
    inputs = {"position_ids": positions, "attention_mask": batch.real.long()}
    assert_apart(model, batch, stock(batch.ids, **inputs).logits[batch.real], **inputs)


# An image of 2 × 3 tokens between text, in three axes. The first document begins with it.
IMAGE = torch.tensor([[0, 0, 0, 0, 0, 0], [0, 0, 0, 1, 1, 1], [0, 1, 2, 0, 1, 2]])
IMAGE_FIRST = torch.cat([IMAGE, torch.arange(3, 5).expand(3, -1)], 1)[:, None]
IMAGE_LAST = torch.cat([torch.arange(2).expand(3, -1), IMAGE + 2], 1)[:, None]


@on_the_reference
@pytest.mark.parametrize("name", ["hy_v4_vl", "qwen3_5", "qwen4_moe"])
@torch.no_grad()
def test_an_images_positions_cut_nothing_and_its_documents_are_found(name):
    stock, model = (make(name, **keeping_every_key(name)) for make in (mixed_model, kernelized_model))
    batch, positions = Packed([[8, 8, 8]]), [x.to(DEVICE) for x in (IMAGE_FIRST, IMAGE_LAST, IMAGE_FIRST)]
    expected = [stock(ids, position_ids=x).logits[0] for ids, x in zip(batch.documents, positions, strict=True)]
    for ids, x, logits in zip(batch.documents, positions, expected, strict=True):
        assert error(model(ids, position_ids=x).logits[0], logits) < TOLERANCE
    axes = torch.cat(positions, 2)
    for given in (axes, torch.cat([batch.positions[None], axes])):
        assert_apart(model, batch, torch.cat(expected), position_ids=given)


@on_the_reference
@torch.no_grad()
def test_positions_that_start_above_zero_or_repeat_inside_a_document():
    stock, model = mixed_model("kimi_linear"), kernelized_model("kimi_linear")
    assert_apart(model, ONE_ROW, alone(stock, ONE_ROW), position_ids=ONE_ROW.positions + 2)
    batch = Packed([[7]])
    assert_apart(model, batch, alone(stock, batch), position_ids=torch.tensor([[0, 1, 2, 2, 2, 3, 4]], device=DEVICE))


@on_the_reference
@every_kind
@torch.no_grad()
def test_the_text_models_own_forward_and_its_other_outputs(name):
    model, batch = kernelized_model(name, **keeping_every_key(name)), SEVERAL_ROWS
    text_model, expected = model.get_decoder(), alone(model, batch)
    # DeepSeek V4 routes by the tokens' ids.
    inputs = (
        {"input_ids": batch.ids} if name == "deepseek_v4" else {"inputs_embeds": text_model.embed_tokens(batch.ids)}
    )
    for output in (
        text_model.forward(batch.ids, None, batch.positions, output_hidden_states=True),
        text_model(**inputs, position_ids=batch.positions, output_hidden_states=True, return_dict=False),
    ):
        assert error(model.lm_head(output[0])[batch.real], expected) < TOLERANCE
        hidden_states = output.hidden_states if isinstance(output, dict) else output[-1]
        assert {x.shape[:2] for x in hidden_states} == {batch.ids.shape}


@on_the_reference
@pytest.mark.parametrize("name", DENSE_MODELS)
@torch.no_grad()
def test_generation_continues_each_rows_last_document(name):
    stock, model = mixed_model(name), kernelized_model(name)
    batch, options = (
        Packed([[5, 4], [7, 2]]),
        {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True},
    )
    expected = [torch.stack(stock.generate(ids, **options).logits, 1) for ids in batch.documents[1::2]]
    for form in ("positions", "cu_seq_lens_q", "seq_idx"):
        found = torch.stack(model.generate(batch.ids, **FORMS[form](batch), **options).logits, 1)
        assert error(found, torch.cat(expected)) < TOLERANCE, form

    cache, new = model(batch.ids, position_ids=batch.positions).cache, tokens(2, 3)
    found = torch.cat([model(ids, cache=cache).logits for ids in new.split([1, 2], 1)], 1)
    whole = [torch.cat([ids, more[None]], 1) for ids, more in zip(batch.documents[1::2], new, strict=True)]
    assert error(found, torch.cat([stock(ids).logits[:, -3:] for ids in whole])) < TOLERANCE
    cache.reset()
    assert error(model(new, cache=cache).logits, stock(new).logits) < TOLERANCE


@on_the_reference
@pytest.mark.parametrize("lengths", [[10], [4, 6]], ids=str)
@every_kind
@torch.no_grad()
def test_generation_with_no_cache_continues_the_last_document(name, lengths):
    model, batch = kernelized_model(name, **keeping_every_key(name)), Packed([lengths])
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True, "use_cache": False}
    found = model.generate(batch.ids, cu_seq_lens_q=batch.offsets, **options).logits
    assert error(torch.stack(found), torch.stack(model.generate(batch.documents[-1], **options).logits)) < TOLERANCE


# Calls that only look packed.
UNPACKED = {
    "after right padding": {"position_ids": [[0, 1, 2, 3, 4, 0, 0, 1]], "attention_mask": [[1, 1, 1, 1, 1, 0, 0, 1]]},
    "halved positions": {"position_ids": [[0, 0, 1, 1, 2, 2, 3, 3]]},
    "one position for the whole row": {"position_ids": [[3]]},
    "a length for each row": {"attention_mask": [[1] * 8], "seq_lengths": [8]},
}


@on_the_reference
@pytest.mark.parametrize("inputs", UNPACKED.values(), ids=UNPACKED)
@pytest.mark.parametrize("name", ["kimi_linear", "deepseek_v32"])
@torch.no_grad()
def test_what_only_looks_packed_is_not_cut(name, inputs):
    models = [make(name, **keeping_every_key(name)) for make in (kernelized_model, mixed_model)]
    inputs = {key: torch.tensor(x, device=DEVICE) for key, x in inputs.items()}
    found, expected = (each(tokens(1, 8), **inputs, use_cache="attention_mask" not in inputs).logits for each in models)
    assert error(found[:, -1], expected[:, -1]) < TOLERANCE


@on_the_reference
@every_kind
@torch.no_grad()
def test_a_mask_may_be_longer_than_the_tokens(name):
    model, batch = kernelized_model(name), Packed([[8]])
    assert_apart(model, batch, alone(model, batch), attention_mask=Packed([[8, -2]]).real.long(), use_cache=False)


@on_the_reference
@every_kind
@torch.no_grad()
def test_offsets_of_one_document_leave_a_cache_that_continues(name):
    model, ids = kernelized_model(name, **keeping_every_key(name)), tokens(1, 12)
    cache = model(ids[:, :7], cu_seq_lens_q=offsets_of([7])).cache
    steps = [model(new, cache=cache, cu_seq_lens_q=offsets_of([4])).logits for new in ids[:, 7:].split([4, 1], 1)]
    assert error(torch.cat(steps, 1), model(ids).logits[:, 7:]) < TOLERANCE


@on_the_reference
@torch.no_grad()
def test_deepseek_v4_with_only_windows():
    options = {"layer_types": ["sliding_attention"] * 2}
    stock, model = (make("deepseek_v4", **options) for make in (mixed_model, kernelized_model))
    for batch in BATCHES.values():
        assert_apart(model, batch, alone(stock, batch), **FORMS["positions"](batch))
    with pytest.raises(ValueError, match="can't extend a cache"):
        model(ONE_ROW.ids, cache=model(ONE_ROW.ids).cache, cu_seqlens=ONE_ROW.offsets)


@on_the_reference
@every_kind
@torch.no_grad()
def test_padding_that_only_the_offsets_mark_never_enters_a_later_result(name):
    """On the CPU, since a failed assertion on a GPU would end every later test of the process."""
    model, ids, short = kernelized_model(name, device="cpu"), tokens(1, 6, "cpu"), torch.tensor([0, 4])
    for inputs in ({"cache": model(ids).cache}, {"cache": StaticCache(model.config, 9)}, {"is_causal": False}):
        with pytest.raises(RuntimeError, match="the offsets must cover every token"):
            model(ids, cu_seqlens=short, **inputs)
    cache = model(ids, cu_seqlens=short).cache
    with pytest.raises(RuntimeError, match="packed batch that ended in padding"):
        model(ids[:, :1], cache=cache)
    cache.reset()
    assert error(model(ids, cache=cache).logits, model(ids).logits) < TOLERANCE


@on_the_reference
@pytest.mark.parametrize("form", ["positions", "cu_seqlens"])
@torch.no_grad()
def test_no_call_continues_a_packed_row_that_ends_in_padding(form):
    """On the CPU too."""
    model, batch = kernelized_model("kimi_linear", device="cpu"), Packed([[3, 4, -2]])
    cache = model(batch.ids.cpu(), **{name: x.cpu() for name, x in FORMS[form](batch).items()}).cache
    with pytest.raises(RuntimeError, match="packed batch that ended in padding"):
        model(tokens(1, 1, "cpu"), cache=cache)


def after(model, **first_call):
    return {"cache": model(ONE_ROW.ids, **first_call).cache}


PACKED = {"position_ids": ONE_ROW.positions}
REFUSALS = {
    "a packed cache": ("deepseek_v32", None, lambda model: after(model, **PACKED), "can't continue from the cache"),
    "V4's packed cache": ("deepseek_v4", None, lambda model: after(model, **PACKED), "can't continue from the cache"),
    "a past": ("glm5_next", None, lambda model: after(model) | {"cu_seqlens": ONE_ROW.offsets}, "can't extend a cache"),
    "static": ("kimi_linear", None, lambda model: {"cache": StaticCache(model.config, 30)} | PACKED, "static cache"),
    "stock KDA": ("glm5_next", ["dsa", "hc"], lambda model: PACKED, "stock Glm5NextTextLinearAttention .family 'kda'"),
    "stock V4": ("deepseek_v4", ["hc"], lambda model: PACKED, "stock attention of DeepSeek V4 .family 'dsa'"),
    "V4's weights": ("deepseek_v4", None, lambda model: PACKED | {"output_attentions": True}, "pad the batch"),
    "Qwen4's packed cache": ("qwen4_moe", None, lambda model: after(model, **PACKED), "can't continue from the cache"),
    "4-D": ("deepseek_v32", None, lambda model: {"attention_mask": ONE_ROW.dense_mask}, "takes no 4-D attention_mask"),
    "lengths": ("hy_v4", None, lambda model: {"packed_seq_lengths": ONE_ROW.lengths}, "got packed_seq_lengths"),
    "lengths and positions": (
        "hy_v4",
        None,
        lambda model: {"seq_lens": ONE_ROW.lengths, "position_ids": Packed([[22]]).positions},
        "got seq_lens",
    ),
    "at the cache's end": (
        "kimi_linear",
        None,
        lambda model: after(model) | {"position_ids": Packed([[22]]).positions},
        "a new document begins with this call",
    ),
    "2-D offsets": ("hy_v4", None, lambda model: {"cu_seqlens": ONE_ROW.offsets[None]}, "cu_seqlens must have shape"),
    "not causal": ("kimi_linear", None, lambda model: PACKED | {"is_causal": False}, "needs a causal model"),
    "unpadded offsets": (
        "deepseek_v32",
        None,
        lambda model: {"attention_mask": Packed([[-2, 20]]).real, "cu_seq_lens_q": offsets_of([9, 11])},
        "offsets end at 20, expected 1 rows × 22 tokens",
    ),
}


@on_the_reference
@pytest.mark.filterwarnings("ignore:.*stock attention runs")
@pytest.mark.parametrize(("name", "families", "make_inputs", "message"), REFUSALS.values(), ids=REFUSALS)
@torch.no_grad()
def test_what_cannot_be_kept_apart_is_refused(name, families, make_inputs, message):
    model = kernelized_model(name, families)
    inputs = make_inputs(model)
    before = inputs["cache"].get_seq_length() if "cache" in inputs else None
    with pytest.raises(ValueError, match=message):
        model(ONE_ROW.ids, **inputs)
    assert before is None or inputs["cache"].get_seq_length() == before


@pytest.mark.parametrize(
    "bounds", [[0, 5, 3, 12], [0, 4, 12], [0, 6, 0], [0, 6, 9, 20]], ids=["order", "across rows", "zeros", "too many"]
)
def test_offsets_that_do_not_fit_the_rows_are_refused(bounds):
    """On the CPU, since a failed assertion on a GPU would end every later test of the process."""
    with pytest.raises(RuntimeError, match="must not decrease, each row must begin a document"):
        kernelized_model("kimi_linear", device="cpu")(tokens(2, 6, "cpu"), cu_seqlens=torch.tensor(bounds))


@pytest.mark.parametrize("name", ["deepseek_v32", "dots3_note", "qwen3_5"])
def test_prompt_tuning_is_refused(name):
    """On the CPU too."""
    config = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    model = get_peft_model(kernelized_model(name, device="cpu"), config)
    with pytest.raises(RuntimeError, match="prompt tuning needs a padded batch"):
        model(tokens(1, 6, "cpu"), cu_seq_lens_q=torch.tensor([0, 2, 6]))


@on_the_reference
def test_activated_lora_is_refused():
    config = LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"], alora_invocation_tokens=[3, 4])
    model = get_peft_model(kernelized_model("qwen3_5"), config)
    assert model(ONE_A_ROW.ids, cu_seq_lens_q=ONE_A_ROW.offsets).logits.isfinite().all()
    with pytest.raises(ValueError, match="activated LoRA"):
        model(ONE_ROW.ids, cu_seq_lens_q=ONE_ROW.offsets)
    with pytest.raises(ValueError, match="activated LoRA"):
        torch.compile(model, backend="eager")(ONE_ROW.ids, cu_seq_lens_q=ONE_ROW.offsets)


@on_the_reference
def test_neftune_is_refused_where_rows_run_as_one():
    model = kernelized_model("deepseek_v32").train()
    activate_neftune(model, 5.0)
    assert model(ONE_ROW.ids, cu_seq_lens_q=ONE_ROW.offsets).logits.isfinite().all()
    with pytest.raises(ValueError, match="neftune_noise_alpha"):
        model(SEVERAL_ROWS.ids, cu_seq_lens_q=SEVERAL_ROWS.offsets)


def test_what_code_outside_the_text_model_would_misread_is_refused():
    """On the CPU too."""
    ids, numbered = tokens(1, 6, "cpu"), torch.tensor([[1, 1, 2, 2, 2, 2]])
    with pytest.raises(RuntimeError, match="the routers' loss would weigh tokens by the attention_mask"):
        kernelized_model("deepseek_v4", device="cpu")(ids, attention_mask=numbered, output_router_logits=True)
    with pytest.raises(RuntimeError, match="`generate` sums the attention_mask for positions"):
        kernelized_model("bailing_hybrid", device="cpu").generate(ids, attention_mask=numbered, max_new_tokens=2)


@on_the_reference
@pytest.mark.parametrize(("name", "families"), [("hy_v4", ["hc"]), ("glm5_next", ["kda"])])
@torch.no_grad()
def test_a_stock_indexer_keeps_them_apart_too(name, families):
    model = kernelized_model(name, families, **keeping_every_key(name))
    assert_apart(model, PADDED, alone(model, PADDED), **FORMS["positions"](PADDED))


@on_the_reference
@pytest.mark.parametrize(
    ("last_layer", "use_cache"),
    [("indexed_attention", True), ("indexed_attention", False), ("linear_attention", False)],
)
@torch.no_grad()
def test_per_layer_embeddings_start_anew_in_each_document(last_layer, use_cache):
    """Their cache pads a row of fewer than 9 tokens."""
    stock, model = (
        make("qwen4_moe", layer_types=["linear_attention", last_layer]) for make in (mixed_model, kernelized_model)
    )
    for batch in (Packed([[2, 3, -2]]), Packed([[4, 5, -9]]), Packed([[1, 2], [2, 1]])):
        offsets = batch.offsets[: len(batch.lengths) + 1]
        assert_apart(model, batch, alone(stock, batch), cu_seq_lens_q=offsets, use_cache=use_cache)
    batch, text_model = SEVERAL_ROWS, model.model
    hidden = text_model(None, None, batch.positions, None, text_model.embed_tokens(batch.ids), use_cache, batch.ids)[0]
    assert error(model.lm_head(hidden)[batch.real], alone(stock, batch)) < TOLERANCE


@on_the_reference
@torch.no_grad()
def test_per_layer_embeddings_too_wide_for_the_kernel_stay_stock_and_refuse_packing():
    stock, model = (make("qwen4_moe", ple_conv_kernel_size=7) for make in (mixed_model, kernelized_model))
    assert_apart(model, ONE_A_ROW, alone(stock, ONE_A_ROW), cu_seq_lens_q=ONE_A_ROW.offsets)
    with pytest.raises(ValueError, match="would mix its documents in the stock Qwen4MoeTextPLELayer"):
        model(ONE_ROW.ids, **PACKED)


@pytest.mark.parametrize("name", ["deepseek_v32", "deepseek_v4"])
def test_layers_without_their_model_refuse_offsets(name):
    model = mixed_model(name)
    gattn.kernelize(model.model.layers)
    with pytest.raises(ValueError, match="got cu_seqlens, .* call gattn.kernelize on the whole model"):
        model(ONE_ROW.ids, cu_seqlens=ONE_ROW.offsets)


@pytest.mark.parametrize("whole", [True, False], ids=["model", "layers"])
@pytest.mark.parametrize("keyword", ["cp_context", "initial_state", "ssm_state_indices", "state_positions"])
@every_kind
def test_no_keyword_of_the_ops_is_dropped(name, keyword, whole):
    model = mixed_model(name)
    gattn.kernelize(model if whole else model.get_decoder().layers)
    reason = "must come from gattn.build_cp_context" if whole and keyword == "cp_context" else "is not supported"
    with pytest.raises(TypeError, match=f"^{keyword} {reason}"):
        model(tokens(1, 4), **{keyword: object()})


@on_the_reference
@pytest.mark.parametrize("name", ["kimi_linear", "qwen3_5"])
@torch.no_grad()
def test_a_pickled_model_with_a_delta_rule_still_keeps_them_apart(name):
    model = kernelized_model(name)
    assert_apart(
        pickle.loads(pickle.dumps(model)), SEVERAL_ROWS, alone(model, SEVERAL_ROWS), position_ids=SEVERAL_ROWS.positions
    )


@on_the_reference
@pytest.mark.parametrize(
    "name", [name if name in KINDS[::3] else pytest.param(name, marks=pytest.mark.thorough) for name in KINDS]
)
@torch.no_grad()
def test_given_offsets_it_compiles_whole(name):
    model, batch = kernelized_model(name, **keeping_every_key(name)), SEVERAL_ROWS
    assert_apart(compiled(model), batch, alone(model, batch), cu_seq_lens_q=batch.offsets)


def count_syncs(call):
    call()
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True, action="always") as caught:
            call()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(warning.message) for warning in caught)


@pytest.mark.gpu
@pytest.mark.parametrize("use_cache", [False, None])
@every_model
def test_given_offsets_and_no_mask_nothing_syncs_and_otherwise_one_thing(name, use_cache):
    text_model, counts = kernelized_model(name).get_decoder(), {}
    for batch_name, batch in BATCHES.items():
        for form_name, form in FORMS.items():
            inputs = {"input_ids": batch.ids, "use_cache": use_cache} | form(batch)
            allowed = "attention_mask" in inputs or not {"cu_seqlens", "cu_seq_lens_q"} & inputs.keys()
            counts[batch_name, form_name] = count_syncs(lambda inputs=inputs: text_model(**inputs)) - allowed
    assert {key: count for key, count in counts.items() if count > 0} == {}
