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
PROMPT, NEW_TOKENS = 1024, 64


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
    return [partial(with_cudnn_sdpa, name != "qwen3_5_text", calls[0]), partial(with_cudnn_sdpa, False, calls[1])]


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


def generation_of(name: str, kernelized: bool, compiled: bool) -> Any:
    """A function that measures it, once warm. With the static cache, `generate` compiles its step into a CUDA graph.

    There the compiler gets transformers' own delta rule, which it can fuse and capture.
    """
    torch.backends.cuda.enable_cudnn_sdp(False)
    options = {"cache_implementation": "static"} if compiled else {}
    measure = partial(tokens_a_second, contender(name, kernelized, with_fla=not compiled), **options)
    measure()
    return lambda: statistics.median(measure() for _ in range(3))


def generation_table(rates: dict[str, list[float]]) -> str:
    header = ["`generate`, tokens a second", "Eager: gattn", "stock", "CUDA graphs: gattn", "stock"]
    return table(header, [[f"`{name}`", *map(figure, found)] for name, found in rates.items()])


def tables() -> list[str]:
    kinds = [(kernelized, compiled) for compiled in (False, True) for kernelized in (True, False)]
    rates = {name: [generation_of(name, *kind)() for kind in kinds] for name in LAYERS}
    return [step_table({case: steps_of(*case) for case in STEPS}), generation_table(rates)]


if __name__ == "__main__":
    run_command(__doc__, "generation", tables)
