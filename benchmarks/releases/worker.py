"""One contender: a process with its own Triton and its own build of gattn. It answers one line of JSON with another."""

import json
import sys
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import triton
from torch import Tensor

from package import load_gattn
from timing import Call, kernel_times

from .cases import CASES, Case, Inputs

SAMPLES = 4096
LEAVES = {"indexer_kl_loss": ("index_q", "index_k", "weights")}  # by default, every floating input
TURN_MS = 20


def tensors_of(results: Any) -> list[Tensor]:
    return [results] if isinstance(results, Tensor) else [x for x in results or () if x is not None]


def timed_calls(gattn: ModuleType, case: Case, inputs: Inputs) -> dict[str, Call]:
    forward = partial(getattr(gattn, case.op), **inputs)
    if not case.trains:
        return {"forward": forward}
    floats = [name for name, x in inputs.items() if isinstance(x, Tensor) and x.is_floating_point()]
    leaves = [inputs[name].requires_grad_() for name in LEAVES.get(case.op, floats)]
    outputs = tensors_of(forward())
    d_outputs = [torch.randn_like(y) for y in outputs]
    return {"forward": forward, "backward": partial(torch.autograd.grad, outputs, leaves, d_outputs, retain_graph=True)}


def sample(x: Tensor) -> list[float]:
    """The same elements in every contender, so that their results can be compared."""
    return x.detach().flatten()[:: x.numel() // SAMPLES | 1].float().nan_to_num(float("nan"), 0, 0).tolist()


class Worker:
    def __init__(self, checkout: Path) -> None:
        self.gattn = load_gattn(checkout)
        self.calls: dict[str, Call] = {}
        self.repeats: dict[str, int] = {}

    def describe(self) -> str:
        return f"One {torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}"

    def prepare(self, name: str) -> dict[str, list[list[float]]] | None:
        """Make a case's inputs, compile its kernels, and return a sample of each part's results.

        None if this checkout has no such op.
        """
        case, self.calls, self.repeats = CASES[name], {}, {}
        if not hasattr(self.gattn, case.op):
            return None
        torch.use_deterministic_algorithms(False)
        torch.manual_seed(0)
        inputs = case.inputs()
        torch.cuda.empty_cache()  # the contenders share the card
        torch.use_deterministic_algorithms(case.deterministic)
        self.calls = timed_calls(self.gattn, case, inputs)
        # An op that returns nothing has written to its cache.
        return {part: [*map(sample, tensors_of(call()) or [inputs["cache"]])] for part, call in self.calls.items()}

    def measure(self, part: str) -> dict[str, float]:
        """Each kernel's GPU time in ms. The first turn tells how many calls the later ones have time for."""
        times = kernel_times(self.calls[part], self.repeats.get(part, 2))
        self.repeats[part] = min(max(int(TURN_MS / sum(times.values())), 2), 20)
        return times


if __name__ == "__main__":
    worker = Worker(Path(sys.argv[1]))
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        print(json.dumps(getattr(worker, method)(*arguments)), flush=True)
