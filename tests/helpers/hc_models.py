"""Tiny models with hyper-connections, and the comparison of their training steps."""

import pytest
import torch
from torch import nn

from helpers.support import DEVICE, gattn
from helpers.tiny_models import (
    CONFIGS,
    GRADIENT_TOLERANCE,
    HC_MODELS,
    TOLERANCE,
    assert_same_gradients,
    error,
    gradients,
    tiny_model,
    tokens,
)

# For the decoder layer, the hyper-connections and the head.
LAYERS = {
    "deepseek_v4": ("DeepseekV4DecoderLayer", "ManifoldHyperConnection", "HyperHead"),
    "glm5_next": ("Glm5NextTextDecoderLayer", "ManifoldHyperConnection", None),
    "hy_v4": ("HYV4DecoderLayer", "IndependentHyperConnection", "HyperHead"),
    "hy_v4_vl": ("HYV4DecoderLayer", "IndependentHyperConnection", "HyperHead"),
}
# Far from the ops' defaults and from each other, so that a setting that is lost or misplaced shows.
SETTINGS = {"hc_eps": 0.05, "rms_norm_eps": 0.01, "hc_sinkhorn_iters": 2, "hc_magnitude": 1.5}
FUSED = {"hc_pre": 1, "hc_post_pre": 1, "hc_post": 1}
UNFUSED = {"hc_pre": 2, "hc_post": 2}
HEAD = {"hc_head": 1}
# For comparisons of rounding errors, which more tokens make steadier.
ROUNDED_TOKENS = 64 if DEVICE == "cuda" else 8

every_model = pytest.mark.parametrize("name", HC_MODELS)


def every_model_but_on_the_cpu_only(chosen):
    models = [pytest.param(name, marks=() if name == chosen else pytest.mark.gpu) for name in HC_MODELS]
    return pytest.mark.parametrize("name", models)


def hc_model(name="deepseek_v4", layers=1, **options):
    """With random gates: the stock ones start out nearly constant, and `comb` nearly symmetric."""
    first_layers = {key: value[:layers] for key, value in CONFIGS[name].items() if key.endswith("_types")}
    model = tiny_model(name, num_hidden_layers=layers, **SETTINGS | first_layers | options)
    generator = torch.Generator().manual_seed(2)
    for key, parameter in model.named_parameters():
        if spread := {"fn": (0, 0.1), "scale": (1, 0.3), "base": (0, 1)}.get(kind_of(key)):
            parameter.data.copy_(torch.empty(parameter.shape).normal_(*spread, generator=generator))
    return model


def stock_and_kernelized(name="deepseek_v4", **options):
    stock, model = hc_model(name, **options), hc_model(name, **options)
    gattn.kernelize(model, families=["hc"])
    return stock, model


def kind_of(parameter_name):
    return parameter_name.rpartition(".")[2].removeprefix("hc_")


def first_layer(model):
    return model.get_decoder().layers[0]


def op_calls(name, layer_runs=1, passes=1):
    head = HEAD if LAYERS[name][2] else {}
    return {op: count * layer_runs * passes for op, count in FUSED.items()} | dict.fromkeys(head, passes)


def train_step(model, length=3):
    """The logits, and the gradients of a loss that every token adds to."""
    logits = model.train()(input_ids=tokens(1, length), use_cache=False).logits
    nn.functional.cross_entropy(logits[0].float(), tokens(2, length)[1]).backward()
    return logits, {key: getattr(grad, "full_tensor", grad.clone)() for key, grad in gradients(model).items()}


def joined(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors])


def assert_same_step(actual, expected):
    assert error(actual[0], expected[0]) < TOLERANCE
    assert_same_gradients(actual[1], expected[1])
    # Within a module, the gradient of `fn` would hide these.
    for kind in ("scale", "base"):
        if keys := [key for key in expected[1] if kind_of(key) == kind]:
            assert error(*(joined(step[1][key] for key in keys) for step in (actual, expected))) < GRADIENT_TOLERANCE


def assert_as_exact_as_stock(actual, stock, exact):
    """Both errors come mostly from the other layers' rounding, which falls differently in the two models."""
    assert actual[0].dtype == stock[0].dtype
    assert error(actual[0], exact[0]) < 1.5 * error(stock[0], exact[0])
    actual, stock, exact = (joined(step[1][key] for key in exact[1]) for step in (actual, stock, exact))
    assert error(actual, exact) < 1.5 * error(stock, exact)
