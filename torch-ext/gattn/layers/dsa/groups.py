"""DeepSeek V4's compressed keys in a packed row. Each document's groups of tokens start at its own first token.

Only a complete group has a key, so a row of T tokens has at most T / rate keys, however many documents it holds. They
are stored in order, with no gap between documents.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..packing.documents import Documents
from ..parallel.sharding import BatchShard


class Groups(NamedTuple):
    """For one compression rate. Keys past the last complete group are made of any tokens, and no query sees them."""

    tokens: Tensor  # [N, 2, rate]: the tokens of the group before each key's, and of its own
    positions: Tensor  # [1, N]: of each group's first token, within its document
    starts: Tensor  # [1, T]: each query sees the keys from its document's first, ...
    ends: Tensor  # ... to the last group that it completes or follows
    real: Tensor  # [1, T]
    # Under context parallelism a rank makes only its own runs' keys. This is each key's row after their all-gather.
    gathered_places: Tensor | None = None


def compressed_groups(documents: Documents, rate: int) -> Groups:
    real, ranks = documents.real[0], documents.ranks()[0]
    length, device, counts = real.shape[0], real.device, real.cumsum(0)
    completes = real & ((ranks + 1) % rate == 0)
    ends, last = completes.cumsum(0), _marked(completes)[: max(length // rate, 1)]
    members = counts[last, None] + torch.arange(-2 * rate, 0, device=device)  # numbered among the real tokens
    tokens = _marked(real)[members.clamp_min(0)].view(-1, 2, rate)
    starts = ends - (ranks + 1) // rate * real
    return Groups(tokens, (ranks[last] + 1 - rate).clamp_min(0)[None], starts[None], ends[None], real[None])


def halo_of(rate: int) -> int:
    """The tokens before a run that its keys may pool: all but the last of two groups."""
    return 2 * rate - 1


def sharded_groups(shard: BatchShard, rate: int) -> Groups:
    """A run makes the keys of the groups that end in it, from its tokens and their halo.

    The all-gather needs equal sizes, so every run makes `room` keys, the most that one can have. The rest are unused.
    """
    whole, length = compressed_groups(shard.documents, rate), shard.run_length
    count, room, device = len(whole.tokens), -(-length // rate), whole.tokens.device
    first_keys = pad(whole.ends[0, length - 1 :: length], (1, -1))  # of every rank's runs
    keys = (first_keys[shard.runs, None] + torch.arange(room, device=device)).clamp_max(count - 1)
    tokens = shard.places_with_halo(whole.tokens[keys], halo_of(rate)).flatten(0, 1)
    owners = whole.tokens[:, 1, -1] // length
    places = owners * room + (torch.arange(count, device=device) - first_keys[owners]).clamp(0, room - 1)
    starts, ends, real = map(shard.own, (whole.starts, whole.ends, whole.real))
    return Groups(tokens, whole.positions[:, keys.flatten()], starts, ends, real, places)


def _marked(marks: Tensor) -> Tensor:
    """[T]: the marked tokens in order, and then zeros. `nonzero` would sync."""
    tokens = torch.arange(marks.shape[0], device=marks.device)
    return torch.zeros_like(tokens).scatter_add(0, (marks.cumsum(0) - 1).clamp_min(0), tokens * marks)


def pool(kv: Tensor, gate: Tensor, position_bias: Tensor, groups: Groups, overlap: int) -> Tensor:
    """[1, N, D]: each group's kv [1, T, (1 + overlap) · D], weighted by a softmax of its gates.

    With overlap, a key also pools the group before its own, if its document has one. That group gives the first D
    columns, and its own group the last D.
    """
    rate, width = groups.tokens.shape[2], kv.shape[2] // (1 + overlap)
    rows = groups.tokens[:, 1]
    if overlap:  # as rows of [2 T, D]
        rows = torch.cat([2 * groups.tokens[:, 0], 2 * rows + 1], 1)
        position_bias = torch.cat(position_bias.chunk(2, 1))
    kv, gate = (x.reshape(-1, width).index_select(0, rows.flatten()).view(*rows.shape, width) for x in (kv, gate))
    gate = gate + position_bias
    if overlap:
        is_missing = (groups.positions.T == 0) & (torch.arange(2 * rate, device=rows.device) < rate)
        gate = gate.masked_fill(is_missing[..., None], -torch.inf)
    return (kv * gate.softmax(1, dtype=torch.float32).to(kv.dtype)).sum(1)[None]
