"""Kernelized models against stock transformers."""

import functools

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import DataCollatorWithFlattening, DynamicCache

from helpers.support import DEVICE, IS_HOPPER, gattn
from helpers.tiny_models import (
    GDN_DESIGNS,
    GDN_MODELS,
    KDA_MODELS,
    TOLERANCE,
    assert_same_gradients,
    count_op_calls,
    delta_attention,
    error,
    gradients,
    logits_one_by_one,
    offsets_of,
    ops_of,
    positions_of,
    stock_and_kernelized,
    tiny_model,
    tokens,
)

every_model = pytest.mark.parametrize("name", [*KDA_MODELS, *GDN_MODELS])
every_design = pytest.mark.parametrize("name", [*KDA_MODELS, *GDN_DESIGNS])
each_family = pytest.mark.parametrize("name", ["kimi_linear", "qwen3_5"])
GREEDY = {"do_sample": False, "return_dict_in_generate": True, "output_logits": True}


def next_token_loss(logits, ids):
    return torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())


def assert_steps_match_stock(stock, generated, prompt_length, mask=None):
    """Compare each step's logits with the stock model's on the same tokens, where no argmax can flip."""
    ids = generated.sequences[:, :-1]
    inputs = {}
    if mask is not None:
        mask = torch.nn.functional.pad(mask, (0, ids.shape[1] - prompt_length), value=1)
        inputs = {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp_min(0)}
    expected = stock(ids, **inputs).logits[:, prompt_length - 1 :]
    assert error(torch.stack(generated.logits, dim=1), expected) < TOLERANCE


@every_model
def test_logits_and_gradients(name, monkeypatch):
    stock, model = stock_and_kernelized(name)
    calls = count_op_calls(monkeypatch)
    ids = tokens(1, 70)
    outputs = [each.train()(ids, labels=ids) for each in (model, stock)]
    for output in outputs:
        output.loss.backward()
    assert calls == ops_of(name)
    assert error(outputs[0].logits, outputs[1].logits) < TOLERANCE
    assert_same_gradients(gradients(model), gradients(stock))


@every_design
@torch.no_grad()
def test_bf16_is_as_close_to_fp32_as_stock(name):
    stock, model = stock_and_kernelized(name, dtype=torch.bfloat16)
    ids = tokens(1, 40)
    logits, stock_logits = model(ids).logits, stock(ids).logits
    exact = stock.float()(ids).logits
    assert logits.dtype == torch.bfloat16
    assert error(logits, exact) < 1.25 * error(stock_logits, exact)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("kimi_linear", {"linear_head_dim": 128}),
        ("qwen3_5", {"linear_key_head_dim": 128, "linear_value_head_dim": 128}),
        ("olmo_hybrid", {"linear_key_head_dim": 96, "linear_value_head_dim": 192}),
    ],
    ids=["kimi_linear", "qwen3_5", "olmo_hybrid"],
)
def test_bf16_training_at_released_head_sizes(name, sizes, caplog):
    """The tiny models' heads are too small for Hopper's fused forward. This is long enough for leading segments."""
    gattn.ops.utils.launch.log_once.cache_clear()
    caplog.set_level("INFO", "gattn")
    stock, model = stock_and_kernelized(name, dtype=torch.bfloat16, **sizes)
    ids, found = tokens(1, 1200), []
    for each in (model, stock, tiny_model(name, dtype=torch.bfloat16, **sizes).float()):
        output = each(ids, labels=ids)
        output.loss.backward()
        found.append((output.logits, torch.cat([g.flatten() for g in gradients(each).values()])))
    for ours, theirs, exact in zip(*found, strict=True):
        assert error(ours, exact) < 1.25 * error(theirs, exact)
    assert ("The forward runs the Gluon kernel for Hopper" in caplog.messages) == IS_HOPPER


@pytest.mark.parametrize("name", ["kimi_linear", *GDN_DESIGNS])
def test_training_under_autocast(name):
    stock, model = stock_and_kernelized(name)
    exact = tiny_model(name)
    ids = tokens(1, 40)
    exact(ids, labels=ids).loss.backward()
    errors = []
    for each in (model, stock):
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = each(ids, labels=ids).loss
        loss.backward()
        errors.append(error(*(torch.cat([g.flatten() for g in gradients(m).values()]) for m in (each, exact))))
    assert errors[0] < 1.25 * errors[1]


@every_model
@torch.no_grad()
def test_cached_generation_with_left_padding(name, monkeypatch):
    stock, model = stock_and_kernelized(name)
    calls = count_op_calls(monkeypatch)
    mask = torch.ones(2, 9, dtype=torch.long, device=DEVICE)
    mask[1, :7] = 0
    generated = model.generate(tokens(2, 9) * mask, attention_mask=mask, max_new_tokens=4, **GREEDY)
    if name in ("kimi_linear", "bailing_hybrid"):  # their MLA layer, on the short prompt too
        assert calls.pop("sparse_attention") == 4
    assert calls == ops_of(name, steps=3)
    assert_steps_match_stock(stock, generated, 9, mask)
    unpadded = stock(generated.sequences[1:, 7:-1]).logits[0, 1:]
    assert error(torch.stack(generated.logits, dim=1)[1], unpadded) < TOLERANCE


@every_design
@torch.no_grad()
def test_a_prompt_fed_in_several_calls(name):
    """The first call is shorter than the convolution, and the last continues from a decode step."""
    stock, model = stock_and_kernelized(name)
    ids = tokens(1, 12)
    cache = DynamicCache(config=model.config)
    logits = torch.cat([model(new_ids, cache=cache).logits for new_ids in ids.split([2, 1, 9], dim=1)], dim=1)
    assert error(logits, stock(ids).logits) < TOLERANCE


@every_design
@torch.no_grad()
def test_rolling_back_a_recorded_past(name):
    """What assisted decoding does: verify three drafted tokens, reject two, go on."""
    stock, model = stock_and_kernelized(name)
    ids = tokens(1, 10)
    cache = DynamicCache(config=model.config)
    model(ids[:, :6], cache=cache)
    cache.activate_past_recording(recurrent_states_to_keep=3)
    drafted = model(torch.cat([ids[:, 6:7], ids[:, :2]], dim=1), cache=cache).logits
    cache.crop(-2)
    logits = torch.cat([drafted[:, :1], model(ids[:, 7:8], cache=cache).logits], dim=1)
    assert error(logits, stock(ids[:, :8]).logits[:, 6:]) < TOLERANCE


@pytest.mark.parametrize("name", ["kimi_linear", *GDN_DESIGNS])
@torch.no_grad()
def test_assisted_generation(name):
    stock, model = stock_and_kernelized(name)
    generated = model.generate(
        tokens(1, 4).repeat(1, 3)[:, :10], prompt_lookup_num_tokens=2, max_new_tokens=4, **GREEDY
    )
    assert_steps_match_stock(stock, generated, 10)


@pytest.mark.usefixtures("no_interpreter")
@pytest.mark.parametrize("name", ["kimi_linear", *GDN_DESIGNS])
@torch.no_grad()
def test_generation_with_a_static_cache(name):
    stock, model = stock_and_kernelized(name)
    mask = torch.ones(2, 9, dtype=torch.long, device=DEVICE)
    mask[1, :3] = 0
    options = {"cache_implementation": "static", "disable_compile": True, "max_new_tokens": 4}
    generated = model.generate(tokens(2, 9) * mask, attention_mask=mask, **options, **GREEDY)
    assert_steps_match_stock(stock, generated, 9, mask)


@pytest.mark.usefixtures("no_interpreter")
@pytest.mark.parametrize("name", ["kimi_linear", *GDN_DESIGNS])
@torch.no_grad()
def test_each_beam_keeps_its_own_states(name):
    stock, model = stock_and_kernelized(name)
    beams = model.generate(tokens(1, 6), num_beams=3, num_return_sequences=3, max_new_tokens=4, **GREEDY)
    logits = torch.stack([step[origins] for step, origins in zip(beams.logits, beams.beam_indices.T, strict=True)], 1)
    assert error(logits, stock(beams.sequences[:, :-1]).logits[:, 5:]) < TOLERANCE


@each_family
def test_gradients_through_cached_steps(name):
    stock, model = stock_and_kernelized(name)
    ids = tokens(1, 9)
    cache = DynamicCache(config=model.config)
    outputs = [model.train()(new_ids, cache=cache).logits for new_ids in ids.split([5, 1, 3], dim=1)]
    next_token_loss(torch.cat(outputs, dim=1), ids).backward()
    next_token_loss(stock(ids).logits, ids).backward()
    assert_same_gradients(gradients(model), gradients(stock))


@every_design
def test_packed_logits_and_gradients(name):
    stock, model = stock_and_kernelized(name)
    lengths = [7, 2, 11]
    ids = tokens(1, sum(lengths))
    packing = {"position_ids": positions_of(lengths), "cu_seq_lens_q": offsets_of(lengths), "use_cache": False}
    logits, expected = model.train()(ids, **packing).logits, logits_one_by_one(stock, ids, lengths)
    assert error(logits, expected) < TOLERANCE
    # The stock model leaks only in its delta rule's layer, so this shows that the layer matters to the logits. The
    # gated delta rule's stock function refuses offsets.
    leaked = stock(ids, **packing | ({"cu_seq_lens_q": None} if name in GDN_MODELS else {})).logits
    assert error(leaked, expected) > 50 * TOLERANCE
    next_token_loss(logits, ids).backward()
    next_token_loss(expected, ids).backward()
    assert_same_gradients(gradients(model), gradients(stock))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in KDA_MODELS),
        ("qwen3_5", {}),
        ("qwen4_moe", {"return_flash_attn_kwargs": True, "return_seq_idx": True}),
        ("kimi_linear", {"return_flash_attn_kwargs": True, "return_seq_idx": True}),
        ("glm5_next", {"return_position_ids": False, "return_seq_idx": True}),
    ],
)
@torch.no_grad()
def test_batches_from_the_flattening_collator(name, options):
    stock, model = stock_and_kernelized(name)
    lengths = [6, 3]
    ids = tokens(1, sum(lengths))
    batch = DataCollatorWithFlattening(**options)([{"input_ids": part.tolist()} for part in ids[0].split(lengths)])
    batch = {key: value.to(DEVICE) if torch.is_tensor(value) else value for key, value in batch.items()}
    assert error(model(**batch, use_cache=False).logits, logits_one_by_one(stock, ids, lengths)) < TOLERANCE


@torch.no_grad()
def test_several_rows_packed_by_their_positions():
    stock, model = stock_and_kernelized()
    lengths = [2, 4, 6]
    ids = tokens(2, 6)
    hidden = model.model(ids, None, positions_of(lengths).view(2, 6), use_cache=False).last_hidden_state
    assert error(model.lm_head(hidden), logits_one_by_one(stock, ids, lengths)) < TOLERANCE


def test_offsets_that_skip_the_padding_of_several_rows_are_refused():
    _, model = stock_and_kernelized()
    mask = torch.tensor([[1, 1, 1, 1, 0, 0], [1] * 6], device=DEVICE)
    with pytest.raises(ValueError, match="offsets end at 10, expected 2 rows × 6 tokens"):
        model(tokens(2, 6), attention_mask=mask, cu_seq_lens_q=torch.tensor([0, 4, 10], device=DEVICE))


@pytest.mark.parametrize("lengths", [[1, 2], [5, 0, 2, 0], [2, 6]], ids=str)
@each_family
@torch.no_grad()
def test_decoding_continues_the_last_packed_document(name, lengths):
    """A prompt shorter than the convolution, a last document shorter than it, and an ordinary one."""
    stock, model = stock_and_kernelized(name)
    ids = tokens(1, sum(lengths) + 1)
    prompt = model(ids[:, :-1], cu_seq_lens_q=offsets_of(lengths))
    step = model(ids[:, -1:], cache=prompt.cache, cu_seq_lens_q=offsets_of(lengths))
    *earlier, last = filter(None, lengths)
    expected = logits_one_by_one(stock, ids, [*earlier, last + 1])
    assert error(prompt.logits, expected[:, :-1]) < TOLERANCE
    assert error(step.logits, expected[:, -1:]) < TOLERANCE


@pytest.mark.parametrize("name", ["kimi_linear", "qwen3_5", "lara_mini"])
@torch.no_grad()
def test_each_rows_first_packed_document_continues_the_cache(name):
    stock, model = stock_and_kernelized(name)
    ids = tokens(2, 8)
    cache = DynamicCache(config=model.config)
    start, middle, step = ids.split([5, 2, 1], dim=1)
    logits = [
        model(start, cache=cache).logits,
        model(middle, cache=cache, cu_seqlens=offsets_of([1, 1, 2])).logits,
        model(step, cache=cache).logits,
    ]
    assert error(torch.cat(logits, dim=1), logits_one_by_one(stock, ids, [6, 2, 8])) < TOLERANCE


@pytest.mark.parametrize("name", ["kimi_linear", "qwen3_5", "qwen4_moe"])
def test_packing_with_a_recorded_past_is_refused_before_the_cache_changes(name):
    _, model = stock_and_kernelized(name)
    cache = DynamicCache(config=model.config)
    cache.activate_past_recording(recurrent_states_to_keep=2)
    with pytest.raises(ValueError, match="packed batch .* records its past"):
        model(tokens(1, 6), cache=cache, cu_seq_lens_q=offsets_of([5, 1]))
    assert not any(cache.layers[0].has_previous_state.values())


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("bailing_hybrid", {"kda_safe_gate": False}),
        ("bailing_hybrid", {"kda_safe_gate": True, "kda_lower_bound": -0.5}),
        ("glm5_next", {"linear_lower_bound": None}),
        ("glm5_next", {"linear_lower_bound": -0.5}),
        ("olmo_hybrid", {"linear_allow_neg_eigval": False}),
        ("olmo_hybrid", {"linear_key_head_dim": 24, "linear_value_head_dim": 48, "linear_num_value_heads": 2}),
        ("qwen3_next", {"hidden_act": "gelu", "linear_conv_kernel_dim": 2, "linear_num_value_heads": 6}),
    ],
    ids=str,
)
@torch.no_grad()
def test_each_form_of_the_gate_and_the_heads(name, settings):
    stock, model = stock_and_kernelized(name, **settings)
    for each in (stock, model):
        for key, parameter in each.named_parameters():
            if key.endswith(("A_log", "dt_bias", "o_norm.weight")):
                parameter.copy_(torch.arange(parameter.numel()).cos().view(parameter.shape))
    ids = tokens(1, 9)
    prompt = model(ids[:, :-1])
    logits = torch.cat([prompt.logits, model(ids[:, -1:], cache=prompt.cache).logits], dim=1)
    assert error(logits, stock(ids).logits) < TOLERANCE


@pytest.mark.parametrize("way", ["hook", "patch", "class patch"])
@pytest.mark.parametrize(
    ("name", "part"), [("kimi_linear", "forget_gate"), ("kimi_linear", "o_norm"), ("qwen3_5", "norm")]
)
@torch.no_grad()
def test_a_submodule_that_other_code_changes_is_still_called(name, part, way, monkeypatch):
    stock, model = stock_and_kernelized(name)
    ids = tokens(1, 9)
    before = stock(ids).logits
    for each in (stock, model):
        module = getattr(delta_attention(each), part)
        if way == "hook":
            module.register_forward_hook(lambda module, args, output: 0.01 * output)
        elif way == "patch":
            module.forward = lambda *args, forward=module.forward: 0.01 * forward(*args)
    if way == "class patch":
        forward = type(module).forward
        monkeypatch.setattr(type(module), "forward", functools.wraps(forward)(lambda *args: 0.01 * forward(*args)))
    expected = stock(ids).logits
    assert error(model(ids).logits, expected) < TOLERANCE < error(before, expected) / 10


@pytest.mark.parametrize("length", [3, 4, 9])
@pytest.mark.parametrize("name", ["kimi_linear", "qwen3_next"])
@torch.no_grad()
def test_the_cache_holds_what_the_stock_one_does(name, length):
    (stock, model), x = (
        stock_and_kernelized(name),
        torch.randn(2, length, 64, generator=torch.Generator().manual_seed(0)),
    )
    caches = [DynamicCache(config=stock.config) for _ in range(2)]
    for each, cache in zip((model, stock), caches, strict=True):
        delta_attention(each)(x.to(DEVICE), cache=cache)
    found, expected = (cache.layers[0] for cache in caches)
    assert found.get_seq_length() == length
    assert torch.equal(found.conv_states[0], expected.conv_states[0])
    assert found.recurrent_states[0].dtype == expected.recurrent_states[0].dtype
    assert error(found.recurrent_states[0], expected.recurrent_states[0]) < TOLERANCE


@each_family
@torch.no_grad()
def test_the_caches_old_name(name):
    stock, model = stock_and_kernelized(name)
    x, outputs = torch.randn(1, 5, 64, generator=torch.Generator().manual_seed(0)).to(DEVICE), []
    for each in (model, stock):
        cache = DynamicCache(config=each.config)
        with pytest.warns(FutureWarning, match="cache_params"):
            outputs.append(delta_attention(each)(x, cache_params=cache))
        assert cache.has_previous_state(0)
    assert error(*outputs) < TOLERANCE


@pytest.mark.filterwarnings("ignore:.*groups")
@torch.no_grad()
def test_a_convolution_that_peft_wraps():
    config, ids = LoraConfig(r=96, target_modules=["conv1d"]), tokens(1, 9)
    expected, found = (get_peft_model(each, config)(ids, use_cache=False).logits for each in stock_and_kernelized())
    assert error(found, expected) < TOLERANCE
