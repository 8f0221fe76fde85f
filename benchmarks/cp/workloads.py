"""The fixed cases. Add cases, but never drop, shrink or reshape one."""

import contextlib
from collections.abc import Iterator

import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from kda.workloads import Case

FAMILIES = {"kda": "KDA", "comba": "Comba"}
LENGTHS = (100_000, 1_000_000)
SHARED_TOKENS, SHARED_HEADS, RANKS = 2**20, 32, (8, 64)


def long_case(family: str, length: int) -> Case:
    return Case(f"{FAMILIES[family]}, T{length:,} H8", 1, (length,), 8, family=family)


def slice_case(family: str, ranks: int) -> Case:
    """One rank's shard of one document."""
    return Case(f"{FAMILIES[family]}, {ranks} ranks", 1, (SHARED_TOKENS // ranks,), SHARED_HEADS, family=family)


@contextlib.contextmanager
def pretended_rank(rank: int, ranks: int) -> Iterator[None]:
    """A process group with no other process."""
    dist.init_process_group("fake", rank=rank, world_size=ranks, store=FakeStore())
    try:
        yield
    finally:
        dist.destroy_process_group()
