"""Kimi Linear's mixture of experts takes gattn's kernels in a decode step, and the stock code in any other call."""

from unittest import mock

import peft
import pytest
import torch

from helpers.support import DEVICE, gattn
from helpers.tiny_models import TOLERANCE, compiled, error, stock_and_kernelized, tokens

pytestmark = pytest.mark.usefixtures("own_mapping")

SPARSE = {
    "mlp_layer_types": ["dense", "sparse"],
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 8,
    "experts_implementation": "batched_mm",
}


@pytest.fixture
def steps(monkeypatch):
    monkeypatch.setattr(gattn.layers.experts, "experts_step_op", mock.Mock(wraps=gattn.layers.experts.experts_step_op))
    return gattn.layers.experts.experts_step_op


def moes(**options):
    """A stock one and gattn's."""
    found = [model.model.layers[1].mlp for model in stock_and_kernelized(**SPARSE | options)]
    for moe in found:
        moe.gate.e_score_correction_bias[:] = torch.linspace(-0.2, 0.2, 6)
    return found


def hidden_states(rows=2):
    return torch.randn(rows, 1, 64, generator=torch.Generator().manual_seed(0)).to(DEVICE)


@pytest.mark.parametrize("normalize", [False, True])
@torch.no_grad()
def test_a_step_equals_stocks(normalize, steps):
    stock, moe = moes(norm_topk_prob=normalize)
    assert error(moe(hidden_states()), stock(hidden_states())) < 1e-5 and steps.call_count == 1


@torch.no_grad()
def test_a_model_decodes_as_stock_does(steps):
    stock, model = stock_and_kernelized(**SPARSE)
    found, expected = (each(tokens(2, 1), cache=each(tokens(2, 9)).cache).logits for each in (model, stock))
    assert error(found, expected) < TOLERANCE and steps.call_count == 1


@torch.no_grad()
def test_a_step_compiles(monkeypatch):
    stock, moe = moes()
    expected = stock(hidden_states())
    monkeypatch.setattr(type(moe), "forward", None)
    assert error(compiled(moe)(hidden_states()), expected) < 1e-5


@pytest.mark.parametrize(
    "reason", ["many tokens", "gradients", "autocast", "a hook", "an adapter", "groups", "an activation"]
)
def test_other_calls_run_stock(reason, steps):
    options = {"n_group": 2, "topk_group": 1} if reason == "groups" else {}
    x, found = hidden_states(9 if reason == "many tokens" else 2), []
    for moe in moes(**options):
        if reason == "a hook":
            moe.gate.register_forward_hook(lambda module, inputs, out: (out[0], 2 * out[1], out[2]))
        if reason == "an activation":
            moe.experts.act_fn = torch.nn.GELU()
        if reason == "an adapter":
            torch.manual_seed(0)
            config = peft.LoraConfig(
                target_modules=[], target_parameters=["experts.down_proj"], init_lora_weights=False
            )
            peft.inject_adapter_in_model(config, moe)
        with torch.set_grad_enabled(reason == "gradients"), torch.autocast(DEVICE, enabled=reason == "autocast"):
            found.append(moe(x))
    assert torch.equal(*found) and not steps.called
