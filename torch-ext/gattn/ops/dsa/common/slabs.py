"""Workspaces that grow with the queries are bounded by taking a slab of them at a time."""


def even_slabs(queries: int, bytes_each: int, most_bytes: int) -> list[slice]:
    """Cut the queries into runs that fit `most_bytes`, or of one. Multiples of 16 keep every run's pointers aligned."""
    most = most_bytes // max(bytes_each, 1)
    most = most // 16 * 16 or max(most, 1)
    even = -(-queries // max(-(-queries // most), 1))
    size = min(-(-even // 16) * 16, most) or 1
    return [slice(first, first + size) for first in range(0, queries, size)]
