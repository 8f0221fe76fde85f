"""From a batch [B, S, ...] to the packed queries [Q, ...] that the DSA ops take, one slab of queries at a time."""

from collections.abc import Callable, Mapping
from typing import TypeAlias

import torch
from torch import Tensor

Named: TypeAlias = Mapping[str, Tensor | None]

# Queries in a slab. An absorbed query and its result take 272 KiB, and the reference gathers 4.5 MiB of keys for it.
MOST_QUERIES, MOST_CPU_QUERIES = 8192, 128
# From this many queries, and query-key pairs, a row of the batch is worth launches of its own. In those, neighbouring
# queries share their loads of keys.
LONG_ROW, MANY_PAIRS = 128, 2**21


def in_slabs(run: Callable[..., tuple[Tensor, ...]], queries: Named, keys: Named) -> tuple[Tensor, ...]:
    """Call `run` on each slab, and join each of its results into [B, S, ...].

    `run` gets the queries [B, S, ...] as [Q, ...]. It gets the keys [B, N, D] either as one row's [N, D], or whole, as
    a paged cache with one page a row and a `block_table`. Either way a position counts within its row. Entries that are
    None are not passed.
    """
    given_queries, given_keys = ({name: x for name, x in each.items() if x is not None} for each in (queries, keys))
    first = next(iter(given_queries.values()))
    rows, length = first.shape[:2]
    if rows == 1:
        batches = [(_flattened(given_queries), _flattened(given_keys))]
    elif length > LONG_ROW and length * next(iter(given_keys.values())).shape[1] >= MANY_PAIRS:
        batches = list(zip(_each(given_queries, torch.unbind), _each(given_keys, torch.unbind), strict=True))
    else:
        block_table = torch.arange(rows, device=first.device)[:, None, None].expand(rows, length, 1)
        batches = [(_flattened(given_queries | {"block_table": block_table}), given_keys)]

    most = MOST_QUERIES if first.is_cuda else MOST_CPU_QUERIES
    if rows * length > most:
        batches = [(slab, its_keys) for batch, its_keys in batches for slab in _each(batch, lambda x: x.split(most))]
    results = [run(**slab, **its_keys) for slab, its_keys in batches]
    joined = results[0] if len(results) == 1 else [torch.cat(outputs) for outputs in zip(*results, strict=True)]
    return tuple(x.unflatten(0, (rows, length)) for x in joined)


def _flattened(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: x.flatten(0, 1) for name, x in tensors.items()}


def _each(tensors: dict[str, Tensor], divide: Callable[[Tensor], tuple[Tensor, ...]]) -> list[dict[str, Tensor]]:
    """Divide every tensor alike. `split` and `unbind` have one backward for all their views, where slicing has many."""
    return [dict(zip(tensors, views, strict=True)) for views in zip(*map(divide, tensors.values()), strict=True)]
