"""What a layer learns of the batch that the ranks share, and how it gets their tokens.

The layers see one row: the rank's runs, end to end. A run's *halo* is the few tokens of the batch just before it.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...ops.cp.context import CPContext
from ...ops.cp.gather import all_gather_op
from ...ops.cp.partition import Partition, count_runs
from ...ops.utils.private import context_parallel_sharding, is_in_context_parallel
from ..packing.documents import Documents

SHARD = "gattn_shard"  # the keyword under which a text model passes its layers a `BatchShard`


class StockModelGuard:
    """What `shard_batch` passes as the `cache`. A stock model would ignore the `cp_context`, but it does read this."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("get_", "update")) or name in ("layers", "is_sliding", "is_compileable"):
            raise ValueError("a shard needs gattn.kernelize on the whole model: a stock one would see only this rank")
        raise AttributeError(name)


def drop_guard(inputs: dict[str, Any]) -> None:
    if isinstance(inputs.get("cache"), StockModelGuard):
        del inputs["cache"]


def is_sharded(inputs: dict[str, Any]) -> bool:
    """Of a model's call."""
    return inputs.get("cp_context") is not None or is_in_context_parallel()


def partition_of(context: Any, shape: torch.Size) -> tuple[Partition, Any]:
    """The partition and the process group of a shard [B, T / P]: the context's, or else `context_parallel`'s."""
    if context is not None:
        if shape != context._whole.partition.shard_shape:
            expected = list(context._whole.partition.shard_shape)
            raise ValueError(f"with cp_context, the tokens must be this rank's shard {expected}, got {list(shape)}")
        return context._whole.partition, context.group
    group, is_zigzag = context_parallel_sharding()
    layout = "zigzag" if is_zigzag else "contiguous"
    partition = Partition(group.rank(), group.size(), layout, shape[0], shape[1] * group.size())
    if partition.row_length % count_runs(partition.ranks, layout):
        raise ValueError(f"a zigzag shard has two equal runs, got {shape[1]} tokens: pad to a multiple of 2 · cp_size")
    return partition, group


class Sharding:
    """Moves tensors [1, tokens, ...] between a rank's runs and the whole batch."""

    def __init__(self, partition: Partition, group: Any, device: torch.device) -> None:
        self.partition, self.group = partition, group
        self.run_length, self.total = partition.run_length, partition.rows * partition.row_length
        self.run_ends = [(run + 1) * self.run_length for run in partition.runs_of(partition.rank)]
        dealt = torch.tensor([partition.runs_of(rank) for rank in range(partition.ranks)], device="cpu")
        self.runs, self.order = dealt[partition.rank].to(device), dealt.flatten().argsort().to(device)
        # Each own token's number in the whole batch.
        self.tokens = (self.runs[:, None] * self.run_length + torch.arange(self.run_length, device=device)).flatten()

    def own(self, x: Tensor) -> Tensor:
        return x.index_select(1, self.tokens)

    def gather(self, x: Tensor) -> Tensor:
        """Every rank's x, in the order of their runs. x may have any number of entries for each run."""
        by_run = all_gather_op(x[0].unflatten(0, (len(self.runs), -1)), self.group.group_name).flatten(0, 1)
        return by_run.index_select(0, self.order).flatten(0, 1)[None]

    def own_in_rows(self, x: Tensor) -> Tensor:
        """`own`, for a model's inputs [B, T, ...]."""
        return self.own(x.flatten(0, 1)[None])[0].unflatten(0, self.partition.shard_shape)

    def own_positions(self, positions: Tensor) -> Tensor:
        """`own`, for positions [T], [1 or B, T] or [axes, 1 or B, T]."""
        rows = positions.expand(*positions.shape[:-2], self.partition.rows, -1)
        return rows.flatten(-2).index_select(-1, self.tokens).unflatten(-1, self.partition.shard_shape)

    def gather_in_rows(self, x: Tensor) -> Tensor:
        """`gather`, for a model's inputs [B, T / P, ...]."""
        return self.gather(x.flatten(0, 1)[None])[0].unflatten(0, (self.partition.rows, -1))

    def with_halo(self, x: Tensor, size: int) -> Tensor:
        """x with `size` more tokens before each run. Those before the batch are zeros."""
        if size == 0:
            return x
        runs, sent = x.split(self.run_length, 1), min(size, self.run_length)
        tails = self.gather(torch.cat([run[:, -sent:] for run in runs], 1))
        tails = F.pad(tails, (0, 0) * (x.ndim - 2) + (size, 0))
        halos = [tails.narrow(1, number * sent, size) for number in self.partition.runs_of(self.partition.rank)]
        return torch.cat([piece for pair in zip(halos, runs, strict=True) for piece in pair], 1)

    def without_halo(self, x: Tensor, size: int) -> Tensor:
        return x.unflatten(1, (len(self.runs), -1))[:, :, size:].flatten(1, 2)

    def places_with_halo(self, tokens: Tensor, size: int) -> Tensor:
        """Where tokens of the batch lie in `with_halo`'s result. The first dimension has equally many for each run.

        A token outside the run and its halo gets the nearest place inside.
        """
        span, by_run = size + self.run_length, tokens.reshape(len(self.runs), -1)
        places = (by_run - (self.runs * self.run_length - size)[:, None]).clamp(0, span - 1)
        return (places + span * torch.arange(len(self.runs), device=tokens.device)[:, None]).view(tokens.shape)


class BatchShard(Sharding):
    """`documents` are the whole batch's, in one row, with no padding between the tokens of any."""

    def __init__(self, context: CPContext, partition: Partition, documents: Documents, is_averaged: bool) -> None:
        super().__init__(partition, context.group, documents.real.device)
        self.context, self.documents = context, documents
        real, numbers = documents.real, torch.arange(self.total, device=documents.real.device)
        document_starts = documents.offsets[torch.searchsorted(documents.offsets[1:], numbers, right=True)]
        starts = (numbers * documents.first).cummax(1).values.maximum(document_starts)
        ends = ((numbers + 1) * real).cummax(1).values.maximum(starts)
        # Each own query sees its document's real tokens up to itself: the batch's keys from starts to ends, [1, S].
        self.visible = self.own(starts), self.own(ends)
        # What a mean over the real tokens divides this rank's sum by. torch's convention averages over the ranks.
        self.loss_divisor = real.sum() / (partition.ranks if is_averaged else 1)
