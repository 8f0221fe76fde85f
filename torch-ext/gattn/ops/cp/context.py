"""The documents in one rank's *shard* of a packed batch, and how they join those of the other ranks."""

import bisect
import itertools
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from ..utils.checks import INDICES, check_boundaries, check_tensor
from .exchange import Link
from .partition import Partition, checked_group, count_runs

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


class Run(NamedTuple):
    """The documents that reach into one of a rank's runs, or start in it. Empty ones count."""

    cu_seqlens: Tensor  # int32, from the run's start
    first: int  # the first one's number in the batch
    link: Link  # to the runs that the other ranks scan in the same call
    continues: int  # 1 if the first began in an earlier run. In torch 2.11 the compiler can't add a bool to a size
    goes_on: int  # 1 if the last ends in a later one

    @property
    def documents(self) -> int:
        return self.cu_seqlens.shape[0] - 1

    @property
    def stop(self) -> int:
        return self.first + self.documents


class WholeBatch(NamedTuple):
    """What a model needs to know of the batch that the ranks share."""

    partition: Partition
    bounds: tuple[int, ...]  # of its documents
    checksum: int = 0  # of its tokens, where they are known
    counts_labels: bool = False  # whether `num_items_in_batch` is this batch's own count, rather than the caller's


@dataclass(frozen=True, eq=False)
class CPContext:
    """What `build_cp_context` returns. `group`, `cu_seqlens` and `cu_seqlens_cpu` are for callers too."""

    group: "ProcessGroup"
    cu_seqlens: Tensor  # int32: the boundaries of the runs, and of the documents in them, from the shard's start
    cu_seqlens_cpu: Tensor
    _bounds: Tensor  # this, `_first_document` and the two counts of ranks describe the first run
    _first_document: int
    _documents: int  # in the whole batch
    _length: int  # of the shard
    _group_name: str
    _ranks_before: int
    _ranks_after: int
    _global_bounds: Tensor | None = None
    _several_runs: tuple[Run, ...] = ()
    _whole: WholeBatch | None = None

    @property
    def _runs(self) -> tuple[Run, ...]:
        link = Link(self._group_name, self._ranks_before, self._ranks_after)
        only = Run(self._bounds, self._first_document, link, min(link.ranks_before, 1), min(link.ranks_after, 1))
        return self._several_runs or (only,)


def build_cp_context(
    cu_seqlens: Tensor,
    group: "ProcessGroup | None",
    conv1d_kernel_size: int | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    use_tf32x3_affine_chain: bool = True,
    layout: str = "contiguous",
) -> CPContext:
    """The `cp_context` for this rank's shard of one packed batch. It runs no collective.

    Args:
        cu_seqlens: [N + 1] boundaries of the whole batch, the same on every rank, on the device of the ops' inputs.
        group: the P ranks that share the batch, or None for all.
        cu_seqlens_cpu: a copy on the CPU. Without it, reading the boundaries syncs.
        layout: with "contiguous", rank r holds run r of P equal runs of the tokens. With "zigzag" there are 2 P runs,
            and it holds run r followed by run 2 P − 1 − r.
        conv1d_kernel_size, use_tf32x3_affine_chain: fla's hints, ignored. Summaries are always merged in fp32.
    """
    bounds, group = checked_boundaries(cu_seqlens, cu_seqlens_cpu), checked_group(group)
    if bounds[-1] % (runs := count_runs(group.size(), layout)):
        twice = "twice " * (runs > group.size())
        raise ValueError(
            f"cu_seqlens must end at a multiple of {twice}the group's {group.size()} ranks, got {bounds[-1]}"
        )
    partition = Partition(group.rank(), group.size(), layout, rows=1, row_length=bounds[-1])
    return context_of(WholeBatch(partition, tuple(bounds)), group, cu_seqlens)


def context_of(whole: WholeBatch, group: "ProcessGroup", cu_seqlens: Tensor) -> CPContext:
    """`cu_seqlens` are `whole.bounds` on the device. Every row must begin a document."""
    partition, device = whole.partition, cu_seqlens.device
    runs = [find_run(whole, group.group_name, number) for number in partition.runs_of(partition.rank)]
    local = torch.cat([run.cu_seqlens + turn * partition.run_length for turn, run in enumerate(runs)])
    distinct = local.unique_consecutive()
    runs = [run._replace(cu_seqlens=run.cu_seqlens.to(device, non_blocking=True)) for run in runs]
    return CPContext(
        group,
        cu_seqlens=distinct.to(device, non_blocking=True),
        cu_seqlens_cpu=distinct,
        _bounds=runs[0].cu_seqlens,
        _first_document=runs[0].first,
        _documents=len(whole.bounds) - 1,
        _length=len(runs) * partition.run_length,
        _group_name=group.group_name,
        _ranks_before=runs[0].link.ranks_before,
        _ranks_after=runs[0].link.ranks_after,
        _global_bounds=cu_seqlens,
        _several_runs=tuple(runs) if len(runs) > 1 else (),
        _whole=whole,
    )


def find_run(whole: WholeBatch, group_name: str, number: int) -> Run:
    """With its boundaries on the CPU. Empty documents at the batch's end go to the last run."""
    partition, bounds = whole.partition, whole.bounds
    length, (turn, place) = partition.run_length, divmod(number, partition.ranks)
    start, end = number * length, (number + 1) * length
    first = bisect.bisect_left(bounds, start)
    first -= bounds[first] > start
    is_last = number == partition.rows * count_runs(partition.ranks, partition.layout) - 1
    stop = len(bounds) - 1 if is_last else bisect.bisect_left(bounds, end)
    local = (torch.tensor(bounds[first : stop + 1], device="cpu").clamp(start, end) - start).int()
    runs_before = number - bounds[first] // length if length else 0
    runs_after = (bounds[stop] - 1) // length - number if length else 0
    in_turn = min(runs_before, place), min(runs_after, partition.ranks - 1 - place)
    link = Link(group_name, *in_turn, partition.is_descending(turn))
    return Run(local, first, link, min(runs_before, 1), min(runs_after, 1))


def checked_boundaries(cu_seqlens: Any, on_cpu: Any) -> list[int]:
    check_boundaries(cu_seqlens, None)
    if on_cpu is not None:
        check_tensor("cu_seqlens_cpu", on_cpu, None, INDICES)
        if on_cpu.shape != cu_seqlens.shape:
            raise ValueError(f"cu_seqlens_cpu must have shape {list(cu_seqlens.shape)}, got {list(on_cpu.shape)}")
    bounds = (cu_seqlens if on_cpu is None else on_cpu).tolist()
    if bounds[0] != 0:
        raise ValueError(f"cu_seqlens must start at 0, got {bounds[0]}")
    for earlier, later in itertools.pairwise(bounds):
        if later < earlier:
            raise ValueError(f"cu_seqlens must not decrease, got {later} after {earlier}")
    return bounds
