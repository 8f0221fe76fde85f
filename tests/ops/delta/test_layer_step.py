"""A delta-rule layer's fused decode step: its kernels against the oracle, and when a KDA model takes it."""

import contextlib
import copy
import random
from functools import wraps
from unittest import mock

import pytest
import torch

from helpers import oracle
from helpers.cases import (
    KIMI_LINEAR,
    OLMO_HYBRID,
    QWEN3_5,
    QWEN3_NEXT,
    assert_close,
    between_nans,
    field_widths,
    layer_step_case,
    misaligned,
    poisoned_memory,
    reversed_dimensions,
)
from helpers.support import gattn
from helpers.tiny_models import KDA_MODELS, error, stock_and_kernelized, tokens

layer_step = gattn.ops.common.layer_step.layer_step
OP_BY_OP = {"causal_conv1d_update": 1, "fused_recurrent_kda": 1, "rms_norm_gated": 1}
BF16_TOLERANCE = 2e-2  # both sides of a comparison round to bf16, the stock model after each op
each_design = pytest.mark.parametrize("design", [KIMI_LINEAR, QWEN3_5 | {"group": 2}], ids=["kda", "gdn"])


def exact_fields(x, projections, weights, spec):
    """What the projections make, by name. Each is [N, 1, its width]."""
    widths, fields, runs = field_widths(spec), {}, spec.key_heads if spec.interleaved else 1
    ups = {"forget": weights.forget_up, "gate": weights.gate_up}
    for names, weight in zip(spec.fields, projections, strict=True):
        projected = x.double() @ weight.double().T
        if (up := ups.get(names[0])) is not None:
            projected = projected @ up.double().T
        parts = projected.view(len(x), runs, -1).split([widths[name] // runs for name in names], 2)
        fields |= {name: part.reshape(len(x), 1, -1) for name, part in zip(names, parts, strict=True)}
    return fields


def exact_step(x, projections, weights, window, state, spec, silu, eps):
    """The output, the next window and the next state."""
    fields, taps = exact_fields(x, projections, weights, spec), weights.taps[:, 0]
    joined = torch.cat([fields[name] for name in "qkv"], 2)
    mixed, window = oracle.conv(joined, taps, initial_state=window, output_final_state=True, activation="silu")
    q, k, v = mixed.split([fields[name].shape[2] for name in "qkv"], 2)
    q, k = (each.unflatten(2, (spec.key_heads, -1)) for each in (q, k))
    v, forget, gate = (each.unflatten(2, (spec.value_heads, -1)) for each in (v, fields["forget"], fields["gate"]))
    fused = ("output_final_state", "use_qk_l2norm_in_kernel", "use_gate_in_kernel", "use_beta_sigmoid_in_kernel")
    options = dict.fromkeys(fused, True) | {"allow_neg_eigval": spec.allow_neg_eigval, "initial_state": state}
    options |= {"A_log": weights.A_log, "dt_bias": weights.dt_bias}
    if spec.gate_per_channel:
        o, state = oracle.kda(q, k, v, forget, fields["beta"], lower_bound=spec.lower_bound, **options)
    else:
        o, state = oracle.gated_delta_rule(q, k, v, forget[..., 0], fields["beta"], **options)
    y = oracle.rms_norm_gated(o, gate, weights.norm, None, "silu" if silu else "sigmoid", eps=eps)
    return y.flatten(2), window, state


def check_steps(case, steps=2):
    """The later steps run from a plan."""
    for _ in range(steps):
        expected = exact_step(**case)
        with poisoned_memory():
            y = layer_step(**case)
        assert y.dtype == case["x"].dtype
        for found, wanted in zip((y, case["window"], case["state"]), expected, strict=True):
            assert_close(found, wanted, 6e-3)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"low_rank": (), "lower_bound": -5.0, "dtype": torch.float16, "count": 1},
        {"K": 32, "heads": 1, "hidden": 300, "W": 3, "silu": True, "eps": 0.1},
        {"count": 16, "heads": 1, "W": 1},
        {"K": 64, "heads": 1, "count": 1, "W": 16},
        {"K": 128, "heads": 1, "count": 1},
        {"K": 24, "V": 40, "heads": 2, "group": 2, "allow_neg_eigval": True},
        pytest.param({"K": 128, "heads": 32, "hidden": 2304, "count": 16}, marks=pytest.mark.gpu),
        pytest.param({"K": 128, "heads": 32, "hidden": 2304, "low_rank": ()}, marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_kda_against_the_oracle(options):
    check_steps(layer_step_case(**KIMI_LINEAR | options))


GDN_LAYERS = {
    "fused": QWEN3_5,
    "fused, groups of 2": QWEN3_5 | {"group": 2, "heads": 2},
    "fused, groups of 3, narrow values": QWEN3_5 | {"group": 3, "heads": 2, "K": 40, "V": 24, "silu": False},
    "fused, one value head": QWEN3_5 | {"heads": 1, "count": 16, "dtype": torch.float16},
    "interleaved": QWEN3_NEXT,
    "interleaved, groups of 3, wide values": QWEN3_NEXT | {"group": 3, "heads": 2, "K": 20, "V": 36, "W": 3},
    "interleaved, groups of 4": QWEN3_NEXT | {"group": 4, "heads": 2, "dtype": torch.float16, "eps": 0.1},
    "interleaved, one value head": QWEN3_NEXT | {"heads": 1, "count": 1},
    "apart, OLMo's heads": OLMO_HYBRID | {"heads": 2, "K": 96, "V": 192},
    "apart, groups of 2": OLMO_HYBRID | {"group": 2, "V": 32},
}
MODEL_SIZED_GDN_LAYERS = {
    "Qwen3.5": QWEN3_5 | {"hidden": 4096, "heads": 16, "group": 2, "K": 128, "count": 16},
    "Qwen3-Next": QWEN3_NEXT | {"hidden": 2048, "heads": 16, "group": 2, "K": 128, "count": 1},
    "OLMo Hybrid": OLMO_HYBRID | {"hidden": 3840, "heads": 30, "K": 96, "V": 192},
}


@pytest.mark.parametrize(
    "options",
    [*GDN_LAYERS.values(), *(pytest.param(each, marks=pytest.mark.gpu) for each in MODEL_SIZED_GDN_LAYERS.values())],
    ids=[*GDN_LAYERS, *MODEL_SIZED_GDN_LAYERS],
)
def test_gdn_against_the_oracle(options):
    check_steps(layer_step_case(**options))


def test_a_gdn_step_takes_a_rate_that_overflows():
    case = layer_step_case(**GDN_LAYERS["fused, groups of 2"])
    case["weights"].A_log[:, :, 1], case["weights"].dt_bias[2] = 100, torch.inf
    check_steps(case)


@pytest.mark.parametrize("seed", range(3))
def test_random_sizes_and_layouts(seed):
    pick = random.Random(seed)
    sizes = {"count": pick.randint(1, 4), "heads": pick.choice([1, 5, 17]), "hidden": pick.randint(1, 140)}
    case = layer_step_case(
        **KIMI_LINEAR | ({"low_rank": ()} if seed % 2 else {}), **sizes, W=pick.randint(2, 5), seed=seed
    )
    check_steps(case | {"x": pick.choice([between_nans, misaligned])(case["x"])}, steps=1)


@pytest.mark.parametrize(
    ("options", "changes"),
    [
        ({"count": 17}, {}),
        ({"K": 130, "heads": 1}, {}),
        ({"dtype": torch.float32}, {}),
        ({"lower_bound": 1.0}, {}),
        ({}, {"x": torch.Tensor.half}),
        ({}, {"x": torch.Tensor.requires_grad_}),
        ({}, {"x": reversed_dimensions}),
        ({}, {"x": lambda x: x[:1]}),
        ({}, {"window": lambda x: x[:, :, 1:].contiguous()}),
        ({}, {"state": lambda x: x.mT}),
        ({}, {"projections": lambda w: (w[0], w[1][:-1], *w[2:])}),
        ({}, {"weights": lambda w: w._replace(dt_bias=w.dt_bias[:-1])}),
    ],
)
@each_design
def test_other_calls_are_left_to_the_ops(design, options, changes):
    case = layer_step_case(**design | options)
    case |= {name: change(case[name]) for name, change in changes.items()}
    before = [case[name].clone() for name in ("window", "state")]
    assert layer_step(**case) is None
    assert torch.equal(case["window"], before[0]) and torch.equal(case["state"], before[1])


@pytest.mark.gpu
@each_design
def test_a_captured_step_replays(design):
    case = layer_step_case(**design, K=128)
    layer_step(**case)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = layer_step(**case)
    case["x"].neg_()
    expected = exact_step(**case)
    graph.replay()
    assert_close(y, expected[0], 6e-3)
    assert_close(case["state"], expected[2], 6e-3)


def attentions_and_caches(name="kimi_linear", **settings):
    """gattn's and the stock one, after the same prompt."""
    stock, model = stock_and_kernelized(name, dtype=torch.bfloat16, **settings)
    found = [next(part for part in each.modules() if hasattr(part, "forget_gate")) for each in (model, stock)]
    for attention in found:
        for parameter in (attention.forget_gate.A_log, attention.forget_gate.dt_bias, attention.o_norm.weight):
            parameter.copy_(torch.arange(parameter.numel()).cos().view(parameter.shape))
    cache = stock(tokens(2, 5)).cache
    return found, (copy.deepcopy(cache), cache), 10 * stock.get_input_embeddings()(tokens(2, 1))


@pytest.mark.parametrize(
    ("name", "settings"),
    [*((name, {}) for name in KDA_MODELS), ("glm5_next", {"linear_lower_bound": -0.5})]
    + [("bailing_hybrid", {"kda_safe_gate": safe, "kda_lower_bound": -0.5}) for safe in (False, True)],
    ids=str,
)
@torch.no_grad()
def test_a_model_steps_as_the_stock_one(name, settings, calls):
    attentions, caches, x = attentions_and_caches(name, **settings)
    for mask in (None, torch.tensor([[1], [0]], device=x.device), None):
        outputs = (each(x, cache=cache, attention_mask=mask) for each, cache in zip(attentions, caches, strict=True))
        assert error(*outputs) < BF16_TOLERANCE
    found, expected = (cache.layers[0] for cache in caches)
    assert not calls and found.get_seq_length() == expected.get_seq_length() == 8
    assert error(found.conv_states[0], expected.conv_states[0]) < BF16_TOLERANCE
    assert error(found.recurrent_states[0], expected.recurrent_states[0]) < BF16_TOLERANCE


def halved_by_a_hook(module):
    module.register_forward_hook(lambda module, args, output: output / 2)


def halved_by_a_patch(module):
    module.forward = lambda *args, forward=module.forward: forward(*args) / 2


def with_a_bias(module):
    module.bias = torch.nn.Parameter(module.weight.new_ones(len(module.weight)))


@pytest.mark.parametrize(
    ("part", "change"),
    [
        ("v_proj", halved_by_a_hook),
        ("g_b_proj", halved_by_a_patch),
        ("forget_gate", halved_by_a_hook),
        ("forget_gate.f_a_proj", with_a_bias),
        ("conv1d", with_a_bias),
        ("k_proj", torch.nn.utils.parametrizations.weight_norm),
    ],
)
@torch.no_grad()
def test_a_changed_part_is_called_from_the_next_step_on(part, change, calls):
    attentions, caches, x = attentions_and_caches()
    for attention, cache in zip(attentions, caches, strict=True):
        attention(x, cache=cache)
        change(attention.get_submodule(part))
    assert error(*(each(x, cache=cache) for each, cache in zip(attentions, caches, strict=True))) < BF16_TOLERANCE
    assert calls == OP_BY_OP


@pytest.mark.parametrize("watcher", ["global hook", "autocast", "patched Linear"])
@torch.no_grad()
def test_a_watched_step_goes_op_by_op(watcher, calls):
    (attention, _), (cache, _), x = attentions_and_caches()
    with contextlib.ExitStack() as stack:
        if watcher == "autocast":
            stack.enter_context(torch.autocast(x.device.type, torch.bfloat16))
        elif watcher == "patched Linear":
            forward = torch.nn.Linear.forward
            stack.enter_context(mock.patch("torch.nn.Linear.forward", wraps(forward)(lambda *args: forward(*args))))
        else:
            stack.enter_context(torch.nn.modules.module.register_module_forward_hook(lambda *_: None))
        attention(x, cache=cache)
    assert calls["fused_recurrent_kda"] == 1
