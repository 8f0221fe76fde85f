"""The two rotary embeddings (RoPE) of the MLA models: with interleaved pairs, or with pairs across the two halves.

Both return the first elements of all pairs, followed by the second elements.
"""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from ...ops.dsa.rope import Rotation, rotate


class Rope(NamedTuple):
    cos: Tensor  # [B, S, R / 2]
    sin: Tensor
    interleaved: bool


def rope_of(position_embeddings: tuple[Tensor, Tensor], pairs: Literal["interleaved", "halves"]) -> Rope:
    cos, sin = (x[..., : x.shape[2] // 2] for x in position_embeddings)  # they hold each angle twice
    return Rope(cos, sin, pairs == "interleaved")


def partly_rotated(x: Tensor, rope: Rope, last: bool) -> Tensor:
    """x [B, S, H, D] in its own type, with its first R columns rotated, or its last."""
    first = x.shape[3] - 2 * rope.cos.shape[2] if last else 0
    return rotate(x, Rotation(rope.cos, rope.sin, first, rope.interleaved, to_interleaved=False))


def rotated_key(k: Tensor, rope: Rope, last: bool = False) -> Tensor:
    """k [B, S, 1, D] in the type in which the stock code caches it."""
    return partly_rotated(k.to(torch.promote_types(k.dtype, rope.cos.dtype)), rope, last)
