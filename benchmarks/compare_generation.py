"""Decode steps and `generate` for four models at their released widths. Stock needs `fla-core`."""

import copy
import gc
import statistics
import time
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gdn.model_rows import with_cudnn_sdpa
from kda.fla_hooks import peers_hidden, use_fla
from models.workloads import tokens
from package import load_gattn
from released_models import released_model
from report import figure, run_command, table
from timing import Call, kernel_times, wall_times_in_turns

LAYERS = {"qwen3_5_text": 8, "kimi_linear": 8, "deepseek_v32": 4, "deepseek_v4": 4}
FLA_FAMILIES = {"qwen3_5_text": "gated_delta_rule", "kimi_linear": "kda"}
STEPS = [*((name, 1024) for name in LAYERS), *((name, 131072) for name in ("kimi_linear", "deepseek_v32"))]
# Past 65,536 of this model's tokens, the offsets of torch's memory-efficient SDPA overflow, and it reads out of bounds.
NEEDS_CUDNN = ("deepseek_v32", 131072)
PROMPT, NEW_TOKENS, TURNS = 1024, 64, 3


def contender(name: str, kernelized: bool, with_fla: bool = True) -> Any:
    gc.collect()
    with peers_hidden():
        model = released_model(name, LAYERS[name]).requires_grad_(False)
    if kernelized:
        load_gattn().kernelize(model)
    elif with_fla and name in FLA_FAMILIES:
        use_fla(model, FLA_FAMILIES[name], only_delta_rule=True)
    return model


def steps_of(name: str, context: int) -> list[Call]:
    """gattn's and stock's, on caches that gattn filled. cuDNN's SDPA would stall at each length, so stock has it off.

    Qwen3.5's full attention stays stock under gattn, and so has it off too.
    """
    ours, stock, token = contender(name, True), contender(name, False), tokens(1)
    with torch.no_grad():
        cache = ours(tokens(context), logits_to_keep=1).cache
    calls = [torch.no_grad()(partial(model, token, cache=copy.deepcopy(cache))) for model in (ours, stock)]
    settings = name != "qwen3_5_text", (name, context) == NEEDS_CUDNN
    return [partial(with_cudnn_sdpa, *pair) for pair in zip(settings, calls, strict=True)]


def step_table(steps: dict[tuple[str, int], list[Call]]) -> str:
    """The profiler slows later launches, so the wall times come first."""
    walls = {case: wall_times_in_turns(calls, repeats=4, rounds=9) for case, calls in steps.items()}
    rows = []
    for (name, context), (ours, stock) in walls.items():
        on_gpu = [sum(kernel_times(call, 3).values()) for call in steps[name, context]]
        rows.append([f"`{name}` at {context:,}", figure(ours), f"{stock / ours:.2f}×", *map(figure, (stock, *on_gpu))])
    return table(["Eager step, ms", "gattn", "Against stock", "Stock", "On the GPU: gattn", "stock"], rows)


def tokens_a_second(model: Any, **options: Any) -> float:
    """Greedy, at batch 1, after the first new token."""
    times = []

    def note_first(ids: Tensor, scores: Tensor) -> Tensor:
        if not times:
            torch.cuda.synchronize()
            times.append(time.perf_counter())
        return scores

    lengths = {"min_new_tokens": NEW_TOKENS + 1, "max_new_tokens": NEW_TOKENS + 1}
    model.generate(tokens(PROMPT), do_sample=False, logits_processor=[note_first], **lengths, **options)
    torch.cuda.synchronize()
    return NEW_TOKENS / (time.perf_counter() - times[0])


def generation_rates(name: str, compiled: bool) -> list[float]:
    """gattn's and stock's. The host bounds both, and its speed drifts, so they take turns.

    With the static cache, `generate` compiles its step into a CUDA graph. There the compiler gets transformers' own
    delta rule, which it can fuse and capture.
    """
    torch.compiler.reset()
    torch.backends.cuda.enable_cudnn_sdp(False)
    options = {"cache_implementation": "static"} if compiled else {}
    models = [contender(name, kernelized, with_fla=not compiled) for kernelized in (True, False)]
    _warm_up, *turns = [[tokens_a_second(model, **options) for model in models] for _ in range(1 + TURNS)]
    return [statistics.median(rates) for rates in zip(*turns, strict=True)]


def generation_table(rates: dict[str, list[float]]) -> str:
    header = ["`generate`, tokens a second", "Eager: gattn", "stock", "CUDA graphs: gattn", "stock"]
    return table(header, [[f"`{name}`", *map(figure, found)] for name, found in rates.items()])


def tables() -> list[str]:
    rates = {name: generation_rates(name, False) + generation_rates(name, True) for name in LAYERS}
    return [step_table({case: steps_of(*case) for case in STEPS}), generation_table(rates)]


if __name__ == "__main__":
    run_command(__doc__, "generation", tables)
