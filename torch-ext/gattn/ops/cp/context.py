"""One rank's *shard* of a packed batch. The ranks' shards are contiguous and of equal length."""

import bisect
import itertools
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from ..utils.checks import INDICES, check_boundaries, check_tensor
from ..utils.private import assert_on_device
from .exchange import Link

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


@dataclass(frozen=True, eq=False)
class CPContext:
    """What `build_cp_context` returns. `group`, `cu_seqlens` and `cu_seqlens_cpu` are for callers too."""

    group: "ProcessGroup"
    cu_seqlens: Tensor  # int32: the boundaries of the documents that have tokens here, counted from the shard's start
    cu_seqlens_cpu: Tensor
    _bounds: Tensor  # the same with the empty documents that lie here, so that the local ones are consecutive
    _first_document: int
    _documents: int  # in the whole batch
    _length: int
    _group_name: str
    _ranks_before: int
    _ranks_after: int
    _global_bounds: Tensor | None = None


def build_cp_context(
    cu_seqlens: Tensor,
    group: "ProcessGroup | None",
    conv1d_kernel_size: int | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    use_tf32x3_affine_chain: bool = True,
    layout: str = "contiguous",
) -> CPContext:
    """The `cp_context` for this rank's shard of one packed batch. It runs no collective.

    Of T = cu_seqlens[-1] tokens over P ranks, rank r holds those from r T / P to (r + 1) T / P.

    Args:
        cu_seqlens: [N + 1] boundaries of the whole batch, the same on every rank, on the device of the ops' inputs.
        group: the ranks that share the batch, or None for all.
        cu_seqlens_cpu: a copy on the CPU. Without it, reading the boundaries syncs.
        layout: only "contiguous".
        conv1d_kernel_size, use_tf32x3_affine_chain: fla's hints, ignored. Summaries are always merged in fp32.
    """
    if layout != "contiguous":
        raise ValueError(f"layout must be 'contiguous', got {layout!r}")
    bounds = checked_boundaries(cu_seqlens, cu_seqlens_cpu)
    if not dist.is_initialized():
        raise ValueError("group needs torch.distributed.init_process_group, which has not been called")
    group = dist.group.WORLD if group is None else group
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group must be a ProcessGroup that this rank belongs to, got {type(group).__name__}")
    rank, ranks = group.rank(), group.size()
    length, remainder = divmod(bounds[-1], ranks)
    if remainder:
        raise ValueError(f"cu_seqlens must end at a multiple of the group's {ranks} ranks, got {bounds[-1]}")

    # The documents that reach into the shard or start in it. Empty ones at the batch's end go to the last rank.
    start, end = rank * length, (rank + 1) * length
    first = bisect.bisect_left(bounds, start)
    first -= bounds[first] > start
    stop = len(bounds) - 1 if rank == ranks - 1 else bisect.bisect_left(bounds, end)
    local = (torch.tensor(bounds[first : stop + 1], device="cpu").clamp(start, end) - start).int()
    distinct = local.unique_consecutive()
    return CPContext(
        group,
        cu_seqlens=distinct.to(cu_seqlens.device, non_blocking=True),
        cu_seqlens_cpu=distinct,
        _bounds=local.to(cu_seqlens.device, non_blocking=True),
        _first_document=first,
        _documents=len(bounds) - 1,
        _length=length,
        _group_name=group.group_name,
        _ranks_before=rank - bounds[first] // length if length else 0,
        _ranks_after=(bounds[stop] - 1) // length - rank if length else 0,
        _global_bounds=cu_seqlens,
    )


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


def check_same_boundaries(cu_seqlens: Any, context: CPContext) -> None:
    """fla's callers pass `cu_seqlens` beside the context, which takes its place. It must not say anything else."""
    if cu_seqlens is context.cu_seqlens or cu_seqlens is context._global_bounds:
        return
    check_boundaries(cu_seqlens, None)
    message = "with cp_context, cu_seqlens must be None, the context's, or those that the context was built from"
    known = [x for x in (context.cu_seqlens, context._global_bounds) if x is not None and x.shape == cu_seqlens.shape]
    if not known:
        raise ValueError(f"{message}, got others of shape {list(cu_seqlens.shape)}")
    assert_on_device((torch.stack(known).to(cu_seqlens.device) == cu_seqlens).all(1).any(), message)


class Shard:
    """A context as an op uses it, checked against the op's tokens x [1, T / P, ...]."""

    def __init__(self, context: Any, name: str, x: Tensor, cu_seqlens: Tensor | None) -> None:
        if not isinstance(context, CPContext):
            raise TypeError(f"cp_context must come from gattn.build_cp_context, got {type(context).__name__}")
        if x.shape[:2] != (1, context._length):
            raise ValueError(
                f"with cp_context, {name} must be this rank's shard, of shape [1, {context._length}, ...], "
                f"got {list(x.shape)}"
            )
        if context._bounds.device != x.device:
            raise ValueError(f"cp_context must be built from cu_seqlens on {x.device}, got {context._bounds.device}")
        if cu_seqlens is not None:
            check_same_boundaries(cu_seqlens, context)
        self.cu_seqlens, self.documents = context._bounds, context._documents
        self.link = Link(context._group_name, context._ranks_before, context._ranks_after)
        self.first, self.stop = context._first_document, context._first_document + context._bounds.shape[0] - 1

    def local_initial(self, states: Tensor) -> Tensor:
        """The local documents' rows of the batch's initial states. One that began on an earlier rank gets zeros."""
        continued = min(self.link.ranks_before, 1)
        return pad_rows(states[self.first + continued : self.stop], continued, 0)

    def global_final(self, states: Tensor) -> Tensor:
        """The batch's final states from the local ones, with zeros for each document that does not end here."""
        unfinished = min(self.link.ranks_after, 1)
        return pad_rows(states[: states.shape[0] - unfinished], self.first, self.documents - self.stop + unfinished)


def pad_rows(x: Tensor, before: int, after: int) -> Tensor:
    return F.pad(x, (0, 0) * (x.ndim - 1) + (before, after))
