"""The oracle of the hyper-connections against the modules of transformers that define them."""

import inspect
from types import SimpleNamespace

import pytest
import torch
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as deepseek
from transformers.models.hy_v4 import modeling_hy_v4 as hy

from helpers import oracle
from helpers.cases import assert_close, on_cpu
from helpers.hc_cases import FORMS, OPS, PARAMETERS, without_options

# No value is a default, and each is large enough to show if it is used in the wrong place.
CONFIG = {
    "hc_mult": 3,
    "hidden_size": 10,
    "hc_eps": 0.05,
    "rms_norm_eps": 0.3,
    "hc_sinkhorn_iters": 3,
    "hc_magnitude": 1.5,
}
EPS = {"eps": 0.05, "norm_eps": 0.3}


def module_case(form, seed=0):
    return on_cpu(without_options(form.case((2, 5), 3, 10, torch.float32, seed)))


def with_weights(module, case, prefix=""):
    module = module(SimpleNamespace(**CONFIG))
    module.load_state_dict({prefix + name: case[name] for name in PARAMETERS})
    return module


@pytest.mark.parametrize("head", [deepseek.DeepseekV4HyperHead, hy.HYV4HyperHead])
def test_the_oracle_is_the_head_of_transformers(head):
    case = module_case(OPS["head"])
    assert_close(with_weights(head, case, "hc_")(case["x"]), oracle.hc_head(**case, **EPS), 1e-6)


@pytest.mark.parametrize(
    ("layer", "connection", "form", "options"),
    [
        (deepseek.DeepseekV4DecoderLayer, deepseek.DeepseekV4HyperConnection, "pre", {"sinkhorn_iters": 3}),
        (hy.HYV4DecoderLayer, hy.HYV4HyperConnection, "pre, no comb", {"post_scale": 1.5, "post_eps": 0.05}),
    ],
    ids=["deepseek_v4", "hy_v4"],
)
def test_the_oracle_is_the_decoder_layer_of_transformers(layer, connection, form, options):
    """The layer's own forward, which holds the residual mix, with a sine for attention and a cosine for the MLP."""
    first, second = (module_case(FORMS[form], seed=seed) for seed in range(2))
    extras = [None] * (2 if layer is hy.HYV4DecoderLayer else 1)
    parts = SimpleNamespace(
        attn_hc=with_weights(connection, first),
        ffn_hc=with_weights(connection, second),
        input_layernorm=torch.sin,
        post_attention_layernorm=torch.cos,
        self_attn=lambda hidden_states, **_: (hidden_states, *extras),
        mlp=lambda hidden_states, **_: hidden_states,
    )
    stock = inspect.unwrap(layer.forward)(parts, first["x"])

    post, comb, y = oracle.hc_pre(**first, **EPS, **options)
    weights = [second[name] for name in PARAMETERS]
    x, post, comb, y = oracle.hc_post_pre(y.sin(), first["x"], post, comb, *weights, **EPS, **options)
    assert_close(stock[0] if layer is hy.HYV4DecoderLayer else stock, oracle.hc_post(y.cos(), x, post, comb), 1e-6)
