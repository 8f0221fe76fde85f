"""The fixed cases. Add cases, but never drop, shrink or reshape one."""

from kda.workloads import Case

FAMILIES = {"kda": "KDA", "comba": "Comba"}
LENGTHS = (100_000, 1_000_000)
SHARED_TOKENS, SHARED_HEADS, RANKS = 2**20, 32, (8, 64)


def long_case(family: str, length: int) -> Case:
    return Case(f"{FAMILIES[family]}, T{length:,} H8", 1, (length,), 8, family=family)


def slice_case(family: str, ranks: int) -> Case:
    """One rank's shard of one document."""
    return Case(f"{FAMILIES[family]}, {ranks} ranks", 1, (SHARED_TOKENS // ranks,), SHARED_HEADS, family=family)
