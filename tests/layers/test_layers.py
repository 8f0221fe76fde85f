"""gattn.layers against the transformers functions that they replace, and through a `kernels` mapping."""

import inspect

import kernels
import pytest
import torch
from kernels import LayerRepository, Mode
from torch import nn
from transformers import DynamicCache, KernelConfig
from transformers.utils import kernel_config

from helpers.support import DEVICE, REPO_ID, VERSION, gattn
from helpers.tiny_models import (
    GDN_DESIGNS,
    GRADIENT_TOLERANCE,
    HEAD_SIZE,
    HEADS,
    KDA_MODELS,
    TOLERANCE,
    assert_same_gradients,
    count_op_calls,
    error,
    gradients,
    logits_one_by_one,
    modeling_kimi_linear,
    mute_attention,
    offsets_of,
    positions_of,
    tiny_model,
    tokens,
)

HOOKS = {
    "chunk_kda": "chunk_kimi_delta_attention",
    "fused_recurrent_kda": "recurrent_kimi_delta_attention",
    "causal_conv1d_forward": "causal_conv1d_forward",
    "causal_conv1d_fn": "causal_conv1d_fn",
    "causal_conv1d_update": "causal_conv1d_update",
}
GDN_HOOKS = {
    "chunk_gated_delta_rule": "chunk_gated_delta_rule",
    "fused_recurrent_gated_delta_rule": "recurrent_gated_delta_rule",
    **{name: name for name in HOOKS if name.startswith("causal_conv1d")},
}
STRAY = {"use_cache": True, "input_ids": None, "num_items_in_batch": 3, "cu_seq_lens_q": None, "max_length_q": 4}
CHANNELS = 3 * HEADS * HEAD_SIZE
WITH_STATE = {"output_final_state": True, "use_qk_l2norm_in_kernel": True}


@pytest.fixture(autouse=True)
def own_mapping_and_seed(own_mapping):
    torch.manual_seed(0)


def layer(name):
    return getattr(gattn.layers, name)()


def stock(name):
    return getattr(modeling_kimi_linear, name)


def repository(name):
    return LayerRepository(REPO_ID, layer_name=name, version=VERSION, trust_remote_code=True)


def randn(*shape):
    return torch.randn(*shape, device=DEVICE)


def kda_inputs(rows, length):
    """q, k and v with time as the dense dimension, as the stock convolution leaves them; then g and beta."""
    q, k, v = (randn(rows, HEADS, HEAD_SIZE, length).permute(0, 3, 1, 2) for _ in range(3))
    return q, k, v, -0.1 * randn(rows, length, HEADS, HEAD_SIZE).abs(), randn(rows, length, HEADS).sigmoid()


def kda_state(rows):
    return randn(rows, HEADS, HEAD_SIZE, HEAD_SIZE)


@pytest.mark.parametrize("name", HOOKS.values())
def test_arguments_have_the_stock_names_and_defaults(name):
    def arguments(module):
        return [(p.name, p.kind, p.default) for p in inspect.signature(module.forward).parameters.values()]

    assert arguments(layer(name)) == arguments(stock(name))


@pytest.mark.parametrize("name", ["chunk_kimi_delta_attention", "recurrent_kimi_delta_attention"])
def test_kda_with_stray_keywords(name):
    inputs, options = kda_inputs(1, 5), {"initial_state": kda_state(1), **WITH_STATE, **STRAY}
    for actual, expected in zip(layer(name)(*inputs, **options), stock(name)(*inputs, **options), strict=True):
        assert error(actual, expected) < TOLERANCE


@pytest.mark.parametrize("packing", [{}, {"cu_seq_lens_q": offsets_of([3])}], ids=["plain", "packed"])
def test_an_empty_chunk_passes_its_state_on(packing):
    chunk, inputs, state = layer("chunk_kimi_delta_attention"), kda_inputs(1, 0), kda_state(1)
    output, final_state = chunk(*inputs, initial_state=state, **WITH_STATE, **packing)
    assert output.shape == (1, 0, HEADS, HEAD_SIZE)
    assert torch.equal(final_state, state)
    assert torch.equal(chunk(*inputs, **WITH_STATE, **packing)[1], torch.zeros_like(state))


@pytest.mark.parametrize(
    ("name", "keyword"),
    [("chunk_kimi_delta_attention", "cu_seq_lens_q"), ("recurrent_kimi_delta_attention", "cu_seqlens")],
)
def test_a_packed_row_has_one_state(name, keyword):
    inputs, state = kda_inputs(1, 7), kda_state(1)
    output, final_state = layer(name)(*inputs, initial_state=state, **WITH_STATE, **{keyword: offsets_of([0, 4, 3])})
    first, _ = stock(name)(*(x[:, :4] for x in inputs), initial_state=state, **WITH_STATE)
    last, last_state = stock(name)(*(x[:, 4:] for x in inputs), initial_state=None, **WITH_STATE)
    assert error(output, torch.cat([first, last], dim=1)) < TOLERANCE
    assert error(final_state, last_state) < TOLERANCE


def test_a_state_for_each_document_is_refused():
    with pytest.raises(ValueError, match="initial_state has 2 states, expected one for each of the 1 rows"):
        layer("chunk_kimi_delta_attention")(
            *kda_inputs(1, 7), initial_state=kda_state(2), cu_seqlens=offsets_of([4, 3])
        )


def test_seq_idx_without_offsets_is_refused():
    seq_idx = torch.tensor([[0, 0, 1]], device=DEVICE)
    with pytest.raises(ValueError, match="seq_idx without cu_seq_lens_q"):
        layer("chunk_kimi_delta_attention")(*kda_inputs(1, 3), seq_idx=seq_idx)
    with pytest.raises(ValueError, match="seq_idx without cu_seq_lens_q"):
        layer("causal_conv1d_fn")(randn(1, CHANNELS, 3), randn(CHANNELS, 4), seq_idx=seq_idx)


def test_a_decode_step_has_gradients():
    name = "recurrent_kimi_delta_attention"
    leaves = [x.requires_grad_() for x in (*kda_inputs(1, 1), kda_state(1))]
    upstream = (randn(1, 1, HEADS, HEAD_SIZE), kda_state(1))
    actual, expected = (
        torch.autograd.grad(step(*leaves, **WITH_STATE), leaves, upstream) for step in (layer(name), stock(name))
    )
    for pair in zip(actual, expected, strict=True):
        assert error(*pair) < GRADIENT_TOLERANCE


@pytest.mark.parametrize(("activation", "dilation"), [(None, 1), ("silu", 1), ("gelu", 1), ("silu", 2)])
def test_convolution_and_its_gradients(activation, dilation):
    name = "causal_conv1d_fn"
    leaves = [x.requires_grad_() for x in (randn(2, CHANNELS, 11), randn(CHANNELS, 4), randn(CHANNELS))]
    outputs = [conv(*leaves, activation, dilation, **STRAY) for conv in (layer(name), stock(name))]
    assert error(*outputs) < TOLERANCE
    upstream = randn(2, CHANNELS, 11)
    for pair in zip(*(torch.autograd.grad(output, leaves, upstream) for output in outputs), strict=True):
        assert error(*pair) < GRADIENT_TOLERANCE


@pytest.mark.parametrize(("length", "as_in_the_model"), [(12, False), (12, True), (13, True)])
def test_a_padded_tail_moves_no_boundary_of_the_convolution(length, as_in_the_model):
    x = randn(1, length, CHANNELS).mT if as_in_the_model else randn(1, CHANNELS, length)
    weight, offsets = randn(CHANNELS, 4), torch.tensor([0, 4, 9], device=DEVICE)
    documents = [stock("causal_conv1d_fn")(part, weight) for part in (x[..., :4], x[..., 4:9], 0 * x[..., 9:])]
    assert error(layer("causal_conv1d_fn")(x, weight, cu_seq_lens_q=offsets), torch.cat(documents, 2)) < TOLERANCE


@pytest.mark.parametrize("dilation", [0, 6])
def test_a_dilation_out_of_reach_is_refused(dilation):
    with pytest.raises(ValueError, match=f"dilation is {dilation}, expected .* 4 taps within 16 tokens"):
        layer("causal_conv1d_fn")(randn(1, CHANNELS, 3), randn(CHANNELS, 4), dilation=dilation)


@pytest.mark.parametrize("needs_gradient", [False, True])
@pytest.mark.parametrize(("activation", "length"), [("silu", 1), ("gelu", 2)])
def test_convolution_step(activation, length, needs_gradient):
    name = "causal_conv1d_update"
    x, weight = randn(2, CHANNELS, length), randn(CHANNELS, 4).requires_grad_(needs_gradient)
    state = randn(2, CHANNELS, 4)
    stock_state = state.clone()
    output, expected = (
        layer(name)(x, state, weight, None, activation),
        stock(name)(x, stock_state, weight, None, activation),
    )
    assert error(output, expected) < TOLERANCE
    assert torch.equal(state, stock_state)
    if needs_gradient:
        assert error(*(torch.autograd.grad(y.sum(), weight)[0] for y in (output, expected))) < GRADIENT_TOLERANCE


@kernels.use_kernel_forward_from_hub("OwnDeltaRule")
class OwnDeltaRule(nn.Module):
    def forward(self, q, k, v, g, beta, chunk_size=64, state=None, keep_state=False, normalize=False, **kwargs):
        return stock("chunk_kimi_delta_attention")(q, k, v, g, beta, chunk_size, state, keep_state, normalize)


def test_a_users_own_module(monkeypatch):
    module, arguments = OwnDeltaRule(), (*kda_inputs(1, 9), 64, None, False, True)
    expected, _ = module(*arguments)
    with kernels.use_kernel_mapping({"OwnDeltaRule": {DEVICE: repository("chunk_kimi_delta_attention")}}):
        kernels.kernelize(module, mode=Mode.TRAINING | Mode.TORCH_COMPILE, device=DEVICE, use_fallback=False)
    calls = count_op_calls(monkeypatch)
    output, state = module(*arguments)
    assert calls == {"chunk_kda": 1}
    assert state is None
    assert error(output, expected) < TOLERANCE


def use_kernel_config(model, hooks):
    model.kernel_config = KernelConfig(
        {hook: {DEVICE: repository((HOOKS | GDN_HOOKS)[hook])} for hook in hooks}, inherit_mapping=False
    )
    model.set_use_kernels(True)
    return model


@pytest.mark.parametrize("name", KDA_MODELS)
@torch.no_grad()
def test_kernel_config_of_repositories_supports_both_modes(name, monkeypatch):
    model, ids = use_kernel_config(tiny_model(name), HOOKS).train(), tokens(1, 7)
    calls = count_op_calls(monkeypatch)
    prompt = model(ids[:, :-1], use_cache=True)
    logits = torch.cat([prompt.logits, model(ids[:, -1:], cache=prompt.cache).logits], dim=1)
    assert calls == {"causal_conv1d": 1, "chunk_kda": 1, "causal_conv1d_update": 1, "fused_recurrent_kda": 1}
    assert error(logits, tiny_model(name)(ids).logits) < TOLERANCE


@pytest.mark.parametrize("name", GDN_DESIGNS)
def test_kernel_config_of_the_gated_delta_rules_hooks(name, calls):
    reference, model, ids = tiny_model(name), use_kernel_config(tiny_model(name), GDN_HOOKS).train(), tokens(1, 7)
    prompt = model(ids[:, :-1], use_cache=True)
    with torch.no_grad():
        logits = torch.cat([prompt.logits, model(ids[:, -1:], cache=prompt.cache).logits], dim=1)
    assert calls["chunk_gated_delta_rule"] == calls["fused_recurrent_gated_delta_rule"] == 1
    assert error(logits, reference(ids).logits) < TOLERANCE
    for each in (model, reference):
        each(ids, use_cache=False).logits.logsumexp(-1).sum().backward()
    assert_same_gradients(gradients(model), gradients(reference))


@pytest.mark.parametrize("lengths", [[2, 3], [7, 6]], ids=["shorter than the PLE's cache", "longer"])
@torch.no_grad()
def test_packing_under_the_hooks_alone_with_a_dilated_convolution(lengths):
    model, ids = use_kernel_config(tiny_model("qwen4_moe"), GDN_HOOKS), tokens(1, sum(lengths))
    packing = {"cu_seq_lens_q": offsets_of(lengths), "seq_idx": (positions_of(lengths) == 0).cumsum(1)}
    assert error(model(ids, **packing).logits, logits_one_by_one(tiny_model("qwen4_moe"), ids, lengths)) < TOLERANCE


@torch.no_grad()
def test_kernel_config_of_strings(tmp_path, monkeypatch):
    # transformers takes strings only for accelerators.
    monkeypatch.setattr(kernel_config, "KERNELS_SUPPORTED_DEVICE_TYPES", [DEVICE])
    reference, ids = tiny_model(), tokens(1, 7)
    reference.save_pretrained(tmp_path)
    source = {"version": VERSION, "trust_remote_code": True}
    config = KernelConfig({hook: (f"{REPO_ID}:{name}", source) for hook, name in HOOKS.items()}, inherit_mapping=False)
    model = type(reference).from_pretrained(tmp_path, kernel_config=config, device_map=DEVICE)
    calls = count_op_calls(monkeypatch)
    assert error(model(ids).logits, reference(ids).logits) < TOLERANCE
    assert calls == {"causal_conv1d": 1, "chunk_kda": 1}


@torch.no_grad()
def test_packing_with_a_cache_under_the_stock_conv_forward():
    """The stock `causal_conv1d_forward` pads the first call's tokens, and puts its state before the second's."""
    reference, model = mute_attention(tiny_model(), tiny_model())
    use_kernel_config(model, HOOKS.keys() - {"causal_conv1d_forward"})
    ids, cache = tokens(2, 8), DynamicCache(config=model.config)
    logits = [
        model(ids[:, :3], cache=cache, cu_seq_lens_q=offsets_of([3, 3])).logits,
        model(ids[:, 3:], cache=cache, cu_seq_lens_q=offsets_of([2, 3, 4, 1])).logits,
    ]
    expected = logits_one_by_one(reference, ids, [5, 3, 7, 1])
    assert error(torch.cat(logits, dim=1), expected) < TOLERANCE


def test_a_tail_that_could_be_a_caches_tokens_is_refused(no_interpreter):
    """On the CPU, since a failed assertion on a GPU would end every later test of the process."""
    x, weight, conv = torch.randn(1, 8, 12), torch.randn(8, 4), layer("causal_conv1d_fn")
    padded = conv(x.mT.contiguous().mT, weight, cu_seqlens=torch.tensor([0, 3, 8]))
    assert error(conv(x[..., :11], weight, cu_seqlens=torch.tensor([0, 3, 8])), padded[..., :11]) < TOLERANCE
    with pytest.raises(RuntimeError, match="could be padding or a cache's"):
        conv(x, weight, cu_seqlens=torch.tensor([0, 3, 8]))


@pytest.mark.parametrize("keyword", ["cp_context", "scale", "A_log", "state_v_first"])
def test_no_hook_drops_a_keyword_of_the_ops(keyword):
    x, conv1d = randn(1, 3, HEADS, HEAD_SIZE), nn.Conv1d(3, 3, 2, groups=3, device=DEVICE)
    arguments = {
        "chunk_kimi_delta_attention": (x, x, x, x, x[..., 0]),
        "recurrent_kimi_delta_attention": (x, x, x, x, x[..., 0], None, False),
        "chunk_gated_delta_rule": (x, x, x, x[..., 0], x[..., 0]),
        "recurrent_gated_delta_rule": (x, x, x, x[..., 0], x[..., 0]),
        "causal_conv1d_fn": (x[:, :, 0], conv1d.weight[:, 0]),
        "causal_conv1d_forward": (conv1d, x[:, :, 0], None, 0),
    }
    for name, given in arguments.items():
        with pytest.raises(TypeError, match=f"^{keyword} is not supported"):
            layer(name)(*given, **{keyword: 1})


@torch.no_grad()
def test_the_gated_norm_under_its_hook(calls):
    model, ids = tiny_model(), tokens(1, 7)
    model.model.layers[0].self_attn.o_norm.weight.normal_()
    expected = model(ids).logits
    model.kernel_config = KernelConfig({"RMSNormGated": {DEVICE: repository("RMSNormGated")}}, inherit_mapping=False)
    model.set_use_kernels(True)
    assert error(model(ids).logits, expected) < TOLERANCE
    assert calls == {"rms_norm_gated": 1}
