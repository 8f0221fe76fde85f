"""A KDA attention's fused decode step: its kernels against the oracle, and when a model takes it."""

import contextlib
import copy
import random
from functools import wraps
from unittest import mock

import pytest
import torch

from helpers import oracle
from helpers.cases import assert_close, between_nans, layer_step_case, misaligned, poisoned_memory, reversed_dimensions
from helpers.support import gattn
from helpers.tiny_models import KDA_MODELS, error, stock_and_kernelized, tokens

layer_step = gattn.ops.kda.layer_step.layer_step
OP_BY_OP = {"causal_conv1d_update": 1, "fused_recurrent_kda": 1, "rms_norm_gated": 1}
BF16_TOLERANCE = 2e-2  # both sides of a comparison round to bf16, the stock model after each op


def exact_step(x, weights, window, state, lower_bound, silu, eps):
    """The output, the next window and the next state."""
    w = weights._make(None if each is None else each.double() for each in weights)
    x, by_head = x.double(), (len(x), 1, state.shape[1], -1)
    forget, gate = (
        (x @ down.T if up is None else x @ down.T @ up.T).view(by_head)
        for down, up in ((w.forget, w.forget_up), (w.gate, w.gate_up))
    )
    joined = x @ torch.cat([w.query, w.key, w.value]).T
    mixed, window = oracle.conv(joined, w.taps[:, 0], initial_state=window, output_final_state=True, activation="silu")
    fused = ("output_final_state", "use_qk_l2norm_in_kernel", "use_gate_in_kernel", "use_beta_sigmoid_in_kernel")
    options = dict.fromkeys(fused, True) | {"lower_bound": lower_bound, "A_log": w.A_log, "dt_bias": w.dt_bias}
    q, k, v = (part.reshape(by_head) for part in mixed.chunk(3, 2))
    o, state = oracle.kda(q, k, v, forget, x @ w.beta.T, initial_state=state, **options)
    return (
        oracle.rms_norm_gated(o, gate, w.norm, None, "silu" if silu else "sigmoid", eps=eps).flatten(2),
        window,
        state,
    )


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
        {"low_rank": False, "lower_bound": -5.0, "dtype": torch.float16, "count": 1},
        {"K": 32, "heads": 1, "hidden": 300, "W": 3, "silu": True, "eps": 0.1},
        {"count": 16, "heads": 1, "W": 1},
        {"K": 64, "heads": 1, "count": 1, "W": 16},
        {"K": 128, "heads": 1, "count": 1},
        pytest.param({"K": 128, "heads": 32, "hidden": 2304, "count": 16}, marks=pytest.mark.gpu),
        pytest.param({"K": 128, "heads": 32, "hidden": 2304, "low_rank": False}, marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_against_the_oracle(options):
    check_steps(layer_step_case(**options))


@pytest.mark.parametrize("seed", range(3))
def test_random_sizes_and_layouts(seed):
    pick = random.Random(seed)
    sizes = {"count": pick.randint(1, 4), "heads": pick.choice([1, 5, 17]), "hidden": pick.randint(1, 140)}
    case = layer_step_case(**sizes, W=pick.randint(2, 5), low_rank=seed % 2 == 0, seed=seed)
    check_steps(case | {"x": pick.choice([between_nans, misaligned])(case["x"])}, steps=1)


@pytest.mark.parametrize(
    ("options", "changes"),
    [
        ({"count": 17}, {}),
        ({"K": 48}, {}),
        ({"dtype": torch.float32}, {}),
        ({"lower_bound": 1.0}, {}),
        ({}, {"x": torch.Tensor.half}),
        ({}, {"x": torch.Tensor.requires_grad_}),
        ({}, {"x": reversed_dimensions}),
        ({}, {"x": lambda x: x[:1]}),
        ({}, {"window": lambda x: x[:, :, 1:].contiguous()}),
        ({}, {"state": lambda x: x.mT}),
        ({}, {"weights": lambda w: w._replace(key=w.key[:-1])}),
        ({}, {"weights": lambda w: w._replace(dt_bias=w.dt_bias[:-1])}),
    ],
)
def test_other_calls_are_left_to_the_ops(options, changes):
    case = layer_step_case(**options)
    case |= {name: change(case[name]) for name, change in changes.items()}
    before = [case[name].clone() for name in ("window", "state")]
    assert layer_step(**case) is None
    assert torch.equal(case["window"], before[0]) and torch.equal(case["state"], before[1])


@pytest.mark.gpu
def test_a_captured_step_replays():
    case = layer_step_case(K=128)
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
