"""Training steps of DeepSeek V3.2 and V4-Flash at their released widths, and the dense warm-up."""

import gc
from functools import partial
from typing import Any, NamedTuple

import torch

from package import load_gattn
from released_models import released_model
from report import figure, run_command, table
from timing import Call, time_and_peak


class Case(NamedTuple):
    model: str
    layers: int
    rows: int
    length: int
    warm_up: bool = False

    @property
    def name(self) -> str:
        batch = f"{self.rows} × {self.length:,}"
        return f"`{self.model}`, {self.layers} layer{'s' * (self.layers > 1)}, {batch}{', warm-up' * self.warm_up}"


CASES = (
    Case("deepseek_v32", 2, 8, 512),
    Case("deepseek_v32", 1, 1, 4096),
    Case("deepseek_v32", 1, 1, 8192),
    Case("deepseek_v4", 4, 1, 8192),
    Case("deepseek_v32", 1, 1, 32768, warm_up=True),
    Case("deepseek_v32", 1, 1, 131072, warm_up=True),
)


def train(model: Any, ids: torch.Tensor) -> None:
    model.zero_grad()
    model(ids, labels=ids, use_cache=False).loss.backward()


def warm_up(model: Any, ids: torch.Tensor) -> None:
    model.zero_grad()
    with load_gattn().indexer_losses(model, dense=True) as losses:
        model(ids, use_cache=False)
    sum(losses).backward()


def step_of(case: Case, kernelized: bool, device: str = "cuda") -> Call:
    gc.collect()  # a kernelized model is a cycle of references, and the last one would count in this one's peak
    model = released_model(case.model, case.layers, device).train()
    if kernelized:
        load_gattn().kernelize(model)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(".indexer." in name or not case.warm_up)
    return partial(warm_up if case.warm_up else train, model, torch.randint(3, 1024, case[2:4], device=device))


def row_of(case: Case) -> list[str]:
    """Stock has no warm-up."""
    ours, stock = time_and_peak(step_of(case, True)), {} if case.warm_up else time_and_peak(step_of(case, False))
    return [case.name, *(figure(each.get(key)) for key in ("ms", "gib") for each in (ours, stock))]


def tables() -> list[str]:
    header = ["Training step", "gattn, ms", "Stock, ms", "gattn, GiB", "Stock, GiB"]
    return [table(header, [*map(row_of, CASES)])]


if __name__ == "__main__":
    run_command(__doc__, "dsa training", tables)
