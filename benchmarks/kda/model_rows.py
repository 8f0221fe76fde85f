"""Measure a two-layer Kimi Linear model: stock, with fla's KDA, convolution and gated norm, and with gattn's."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from package import load_gattn
from timing import before_profiling, time_and_peak

from .fla_hooks import peers_hidden, use_fla

with peers_hidden():
    from transformers import DynamicCache, KimiLinearConfig, KimiLinearModel

LONG_TOKENS, SHORT_TOKENS, CHECKED_TOKENS = 32768, 8192, 1024
# Stock bf16 is itself this far from stock fp32, give or take, and a wrong kernel is many times further.
AGREEMENT = 3e-2


def stock_model() -> Any:
    """Default widths, dense MLPs, random bf16 weights and no LM head."""
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention"] * 2, "mlp_layer_types": ["dense"] * 2}
    config = KimiLinearConfig(**layers, vocab_size=1024, pad_token_id=0, bos_token_id=1, eos_token_id=2)
    torch.manual_seed(0)
    with torch.device("cuda"):
        return KimiLinearModel._from_config(config, dtype=torch.bfloat16).eval()


def tokens(length: int) -> Tensor:
    return (torch.arange(length, device="cuda")[None] * 7919) % 1021 + 3


@cache
@torch.no_grad()
def stock_output() -> Tensor:
    return stock_model()(tokens(CHECKED_TOKENS), use_cache=False).last_hidden_state.float()


@before_profiling
def model_row(name: str) -> dict[str, Any]:
    model, expected = stock_model(), stock_output()
    if name == "gattn":
        load_gattn().kernelize(model)
    elif name == "fla":
        use_fla(model, "kda")

    def run(ids: Tensor) -> Tensor:
        return model(ids, use_cache=False).last_hidden_state

    with torch.no_grad():
        row = {"error_against_stock": ((run(tokens(CHECKED_TOKENS)) - expected).norm() / expected.norm()).item()}
    if name == "gattn" and not row["error_against_stock"] < AGREEMENT:
        raise AssertionError(f"gattn's model is {row['error_against_stock']:.1e} from the stock one")

    def measure(part: str, call: Any, repeats: int) -> None:
        row.update({f"{part}_{unit}": value for unit, value in time_and_peak(call, repeats).items()})
        torch.cuda.empty_cache()

    long, short, one = tokens(LONG_TOKENS), tokens(SHORT_TOKENS), tokens(1)
    repeats = 1 if name == "stock" else 10
    # With no attention layer to ask for lengths, the model must be told its positions and masks.
    cached = {"cache": DynamicCache(config=model.config), "attention_mask": {"linear_attention": None}}
    cached["position_ids"] = one
    with torch.no_grad():
        measure("prefill", lambda: run(long), 1)
        measure("short_prefill", lambda: run(short), repeats)
        model(tokens(64), **cached)
        measure("decode", lambda: model(one, **cached), 100)
    parameters = list(model.train().parameters())
    measure("training", lambda: torch.autograd.grad(run(short).float().square().mean(), parameters), repeats)
    return row
