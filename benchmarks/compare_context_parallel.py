"""A training step of single ranks that share one long sequence, and the speed-up that is projected from it.

Each rank runs alone on the one GPU. In place of the others' tensors, its collectives hand it copies of its own.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor

from cp.workloads import pretended_rank
from models.workloads import tokens
from package import load_gattn
from released_models import released_model
from report import figure, run_command, table
from timing import wall_time

LAYERS = {"kimi_linear": 8, "deepseek_v32": 1}
LENGTH, RANKS, TIMED_RANKS = 262_144, 8, (0, 3, 7)
BYTES_PER_MS = 400e6


class Step(NamedTuple):
    ms: float
    gib: float
    sent: int = 0  # bytes


def new_model(name: str) -> Any:
    gc.collect()
    model = released_model(name, LAYERS[name]).train()
    load_gattn().kernelize(model)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    return model


def train(model: Any, batch: dict[str, Any]) -> None:
    model.zero_grad()
    model(**batch, use_cache=False).loss.backward()


def timed_step(model: Any, batch: dict[str, Any]) -> Step:
    """The second of two."""
    torch.cuda.reset_peak_memory_stats()
    return Step(wall_time(partial(train, model, batch), repeats=1, rounds=1), torch.cuda.max_memory_allocated() / 2**30)


def whole_batch(length: int) -> dict[str, Tensor]:
    return dict.fromkeys(("input_ids", "labels"), tokens(length))


@contextmanager
def counting_collectives() -> Iterator[list[int]]:
    """Yields the bytes that the rank sends in each."""
    sent = []

    def all_gather(outputs: list[Tensor], x: Tensor, group: Any) -> None:
        sent.append((RANKS - 1) * x.nbytes)
        for output in outputs:
            output.copy_(x)

    def reduce_scatter(output: Tensor, terms: list[Tensor], group: Any) -> None:
        sent.append((RANKS - 1) * output.nbytes)
        output.copy_(terms[group.rank()])

    with mock.patch.multiple(dist, all_gather=all_gather, reduce_scatter=reduce_scatter):
        yield sent


def rank_step(model: Any, rank: int, length: int = LENGTH) -> Step:
    with pretended_rank(rank, RANKS), counting_collectives() as sent:
        step = timed_step(model, load_gattn().shard_batch(whole_batch(length), None, layout="zigzag"))
    return step._replace(sent=sum(sent) // 2)


def longest_step(model: Any) -> tuple[int, Step]:
    """In one process: the length, halved until it fits, and its step."""
    length = LENGTH
    while True:
        try:
            return length, timed_step(model, whole_batch(length))
        except torch.OutOfMemoryError:
            length //= 2
        gc.collect()
        torch.cuda.empty_cache()


def scaled_time(length: int, ms: float, half_ms: float) -> float:
    """At LENGTH, on the curve a T + b T² through the times at a length and at half of it."""
    quadratic, ratio = max(2 * (ms - 2 * half_ms), 0), LENGTH / length
    return (ms - quadratic) * ratio + quadratic * ratio**2


def rows_of(name: str) -> tuple[list[list[str]], list[str]]:
    model, title = new_model(name), f"`{name}`, {LAYERS[name]} layer{'s' * (LAYERS[name] > 1)}"
    steps = {rank: rank_step(model, rank) for rank in TIMED_RANKS}
    ranks = [[title, str(rank), *map(figure, (x.ms, x.gib, x.sent / 2**20))] for rank, x in steps.items()]

    length, alone = longest_step(model)
    measured, whole_ms = f"{figure(alone.ms)} at {length:,}", alone.ms
    if length < LENGTH:
        half = timed_step(model, whole_batch(length // 2))
        measured, whole_ms = f"{measured}; {figure(half.ms)} at {length // 2:,}", scaled_time(length, alone.ms, half.ms)
    # FSDP gathers the weights twice, and scatters their gradients.
    weights = 3 * sum(x.nbytes for x in model.parameters()) * (RANKS - 1) / RANKS
    rank_ms = max(x.ms + (x.sent + weights) / BYTES_PER_MS for x in steps.values())
    return ranks, [title, measured, *map(figure, (alone.gib, whole_ms, rank_ms)), f"{whole_ms / rank_ms:.2f}×"]


def tables() -> list[str]:
    ranks, projections = zip(*map(rows_of, LAYERS), strict=True)
    header = ["Projection", "One process, ms", "GiB", f"At {LENGTH:,}, ms", "Slowest rank and traffic, ms", "Speed-up"]
    return [table(["Measured", "Rank", "ms", "GiB", "Sent, MiB"], sum(ranks, [])), table(header, list(projections))]


if __name__ == "__main__":
    run_command(__doc__, "context parallel models", tables)
