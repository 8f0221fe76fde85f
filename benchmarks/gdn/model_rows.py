"""Measure Qwen3.5's linear-attention block and an 8-layer Qwen3.5. Each is first held to the stock one in fp32."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from kda.fla_hooks import peers_hidden, use_fla
from models.jobs import ERROR_OVER_STOCK
from models.workloads import tokens
from package import load_gattn
from report import Row, checked_error
from timing import Call, before_profiling, peak_memory, wall_time

from .workloads import CONTEXT, FAMILY, TOKENS

with peers_hidden():
    from transformers import DynamicCache, Qwen3_5ForCausalLM, Qwen3_5TextConfig
    from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5GatedDeltaNet


def config() -> Any:
    """Default widths. The vocabulary is small, so that the LM head hides nothing."""
    return Qwen3_5TextConfig(num_hidden_layers=8, vocab_size=1024, pad_token_id=0, bos_token_id=1, eos_token_id=2)


def stock_block() -> Any:
    return Qwen3_5GatedDeltaNet(config(), 0).bfloat16()


def stock_model() -> Any:
    return Qwen3_5ForCausalLM._from_config(config(), dtype=torch.bfloat16)


def hidden_states(length: int) -> Tensor:
    return torch.randn(1, length, config().hidden_size, generator=torch.Generator().manual_seed(0)).bfloat16().cuda()


def checked_output(model: Any) -> Tensor:
    with torch.no_grad():
        if isinstance(model, Qwen3_5GatedDeltaNet):
            return model(hidden_states(CONTEXT).to(model.A_log.dtype)).float()
        return model(tokens(CONTEXT), use_cache=False).logits.float()


def seeded(build: Callable[[], Any]) -> Any:
    torch.manual_seed(0)
    with torch.device("cuda"):
        return build().eval()


@cache
def fp32_output_and_stock_error(build: Callable[[], Any]) -> tuple[Tensor, float]:
    model = seeded(build)
    stock, expected = checked_output(model), checked_output(model.float())
    return expected, checked_error("stock", [(stock, expected)], torch.inf)


def checked_contender(name: str, build: Callable[[], Any]) -> tuple[Any, Row]:
    (expected, stock_error), model = fp32_output_and_stock_error(build), seeded(build)
    if name == "gattn":
        load_gattn().kernelize(model)
    else:
        use_fla(model, FAMILY, only_delta_rule=name == "fla installed")
    return model, {"error": checked_error(name, [(checked_output(model), expected)], ERROR_OVER_STOCK * stock_error)}


def cost(part: str, call: Call, repeats: int) -> Row:
    """The peak has the weights in it."""
    return {f"{part}_ms": wall_time(call, repeats, rounds=5), f"{part}_gib": peak_memory(call)[0] / 1024}


@before_profiling
def block_row(name: str) -> Row:
    (block, row), x = checked_contender(name, stock_block), hidden_states(TOKENS)
    with torch.no_grad():
        row |= cost("prefill", lambda: block(x), 30)
    leaves, dy = [x.requires_grad_(), *block.train().parameters()], x.detach().roll(1, 2)
    return row | cost("training", lambda: torch.autograd.grad(block(x), leaves, dy), 10)


@before_profiling
def model_row(name: str) -> Row:
    """Each step takes the faster setting of cuDNN's SDPA. With it on, a decode step stalls at each new length."""
    (model, row), ids, one = checked_contender(name, stock_model), tokens(TOKENS), tokens(1)

    def train() -> None:
        model(ids, labels=ids, use_cache=False).loss.backward()
        model.zero_grad()

    def measure(part: str, call: Call, repeats: int) -> None:
        costs = []
        for enabled in (False, True):  # it ends on torch's default
            torch.backends.cuda.enable_cudnn_sdp(enabled)
            costs.append(cost(part, call, 1 if enabled else repeats))
        row.update(min(costs, key=lambda each: each[f"{part}_ms"]))

    with torch.no_grad():
        measure("prefill", lambda: model(ids, use_cache=False), 1)
        cache = model(tokens(CONTEXT), cache=DynamicCache(config=model.config)).cache
        measure("decode", lambda: model(one, cache=cache), 20)
        cache.reset()
    model.train()
    measure("training", train, 1)
    return row
