"""Measure Qwen3.5's linear-attention block and an 8-layer Qwen3.5. Each is first held to the stock one in fp32."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from kda.fla_hooks import peers_hidden, use_fla
from models.jobs import ERROR_OVER_STOCK
from models.workloads import tokens
from package import load_gattn
from report import Row, checked_error
from timing import Call, before_profiling, kernel_times, peak_memory, wall_time, wall_times_in_turns

from .workloads import BLOCK, CONTEXT, FAMILY, TOKENS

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


def block_calls(block: Any) -> dict[str, Call]:
    x = hidden_states(TOKENS).requires_grad_()
    leaves, dy = [x, *block.parameters()], x.detach().roll(1, 2)
    return {
        "prefill": torch.no_grad()(partial(block, x)),
        "training": lambda: torch.autograd.grad(block(x), leaves, dy),
    }


def model_calls(model: Any) -> dict[str, Call]:
    ids, one = tokens(TOKENS), tokens(1)
    with torch.no_grad():
        cache = model(tokens(CONTEXT), cache=DynamicCache(config=model.config)).cache

    def train() -> None:
        model.train()(ids, labels=ids, use_cache=False).loss.backward()
        model.eval().zero_grad()

    prefill, decode = partial(model, ids, use_cache=False), partial(model, one, cache=cache)
    return {
        "prefill": faster_setting(torch.no_grad()(prefill)),
        "training": faster_setting(train),
        # With cuDNN's SDPA, a step stalls at each length that no contender has reached before.
        "decode": partial(with_cudnn_sdpa, False, torch.no_grad()(decode)),
    }


def with_cudnn_sdpa(enabled: bool, call: Call) -> None:
    torch.backends.cuda.enable_cudnn_sdp(enabled)
    call()
    torch.backends.cuda.enable_cudnn_sdp(True)


def faster_setting(call: Call) -> Call:
    """With cuDNN's SDPA, as by default, or without."""
    return min(
        (partial(with_cudnn_sdpa, on, call) for on in (False, True)), key=partial(wall_time, repeats=1, rounds=2)
    )


@cache
def rows_in_turns(case: str, names: tuple[str, ...]) -> dict[str, Row]:
    """By contender. The host's speed and the card's clock both drift, so the contenders take turns."""
    rows, calls = {}, {}
    for name in names:
        module, rows[name] = checked_contender(name, stock_block if case == BLOCK else stock_model)
        weights = sum(x.nbytes for x in module.parameters()) / 2**30
        calls[name] = block_calls(module) if case == BLOCK else model_calls(module)
        for part, call in calls[name].items():
            call()  # it compiles, and a peer's autotuner allocates
            rows[name][f"{part}_gib"] = weights + peak_memory(call)[1] / 1024
    for part in calls[names[0]]:
        repeats, rounds = (1, 5) if case != BLOCK and part != "decode" else (10, 15)
        times = wall_times_in_turns([calls[name][part] for name in names], repeats, rounds)
        for name, time in zip(names, times, strict=True):
            rows[name][f"{part}_ms"] = time
    return rows


@before_profiling
def model_row(case: str, names: tuple[str, ...], name: str) -> Row:
    return rows_in_turns(case, names)[name]


def block_kernels_row(name: str) -> Row:
    """GPU time, which charges nobody for their Python."""
    calls = block_calls(checked_contender(name, stock_block)[0])
    return {f"{part}_gpu_ms": sum(kernel_times(call).values()) for part, call in calls.items()}
