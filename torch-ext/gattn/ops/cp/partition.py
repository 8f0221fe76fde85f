"""Which tokens of a batch each rank holds.

Each row is divided into equal *runs*. Of P runs, rank r holds run r. Under the zigzag layout there are 2 P, and it
holds runs r and 2 P − 1 − r, so that causal attention costs every rank the same. Tokens and runs are numbered through
the rows laid end to end.
"""

from typing import TYPE_CHECKING, Any, NamedTuple

import torch.distributed as dist

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

RUNS_OF_A_ROW = {"contiguous": 1, "zigzag": 2}  # on each rank, by layout


class Partition(NamedTuple):
    rank: int
    ranks: int
    layout: str
    rows: int
    row_length: int  # of a whole row

    @property
    def run_length(self) -> int:
        return self.row_length // count_runs(self.ranks, self.layout)

    @property
    def shard_shape(self) -> tuple[int, int]:
        return self.rows, self.row_length // self.ranks

    def is_descending(self, turn: int) -> bool:
        """A *turn* is P consecutive runs, one for each rank. Under zigzag, every second one is in reverse order."""
        return self.layout == "zigzag" and turn % 2 == 1

    def runs_of(self, rank: int) -> list[int]:
        """One for each turn."""
        turns = range(self.rows * RUNS_OF_A_ROW[self.layout])
        return [turn * self.ranks + (self.ranks - 1 - rank if self.is_descending(turn) else rank) for turn in turns]


def count_runs(ranks: int, layout: Any) -> int:
    """In a row."""
    if not isinstance(layout, str) or layout not in RUNS_OF_A_ROW:
        raise ValueError(f"layout must be 'contiguous' or 'zigzag', got {layout!r}")
    return ranks * RUNS_OF_A_ROW[layout]


def checked_group(group: Any) -> "ProcessGroup":
    """None stands for all ranks."""
    if not dist.is_initialized():
        raise ValueError("group needs torch.distributed.init_process_group, which has not been called")
    group = dist.group.WORLD if group is None else group
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group must be a ProcessGroup that this rank belongs to, got {type(group).__name__}")
    return group
