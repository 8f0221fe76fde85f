"""A slab is a run of queries. Taking one slab at a time bounds a workspace that grows with the number of queries."""


def even_slabs(queries: int, bytes_each: int, most_bytes: int) -> list[slice]:
    """Divide the queries into slabs of about equal size, each within `most_bytes` or else of a single query.

    Sizes are multiples of 16 where possible, which keeps every slab's pointers aligned.
    """
    most = most_bytes // max(bytes_each, 1)
    most = most // 16 * 16 or max(most, 1)
    even = -(-queries // max(-(-queries // most), 1))
    size = min(-(-even // 16) * 16, most) or 1
    return [slice(first, first + size) for first in range(0, queries, size)]
