"""The two rotary embeddings (RoPE) of the MLA models: with interleaved pairs, or with pairs across the two halves.

Both return the first elements of all pairs, followed by the second elements.
"""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from ...ops.dsa.rope import Rotation, rotate


class Rope(NamedTuple):
    cos: Tensor  # [B, S, 1, R / 2]
    sin: Tensor
    interleaved: bool


def rope_of(position_embeddings: tuple[Tensor, Tensor], pairs: Literal["interleaved", "halves"]) -> Rope:
    cos, sin = (x[:, :, None, : x.shape[2] // 2] for x in position_embeddings)  # they hold each angle twice
    return Rope(cos, sin, pairs == "interleaved")


def rotated(x: Tensor, rope: Rope) -> tuple[Tensor, Tensor]:
    """x [B, S, H, R] as two halves, which the caller joins along with whatever else it has."""
    first, second = x.unflatten(3, (-1, 2)).unbind(4) if rope.interleaved else x.chunk(2, 3)
    return (
        torch.addcmul(first * rope.cos, second, rope.sin, value=-1),
        torch.addcmul(second * rope.cos, first, rope.sin),
    )


def partly_rotated(x: Tensor, rope: Rope, last: bool) -> Tensor:
    """x [B, S, H, D] in its own type, with its first R columns rotated, or its last."""
    first = x.shape[3] - 2 * rope.cos.shape[3] if last else 0
    return rotate(x, Rotation(rope.cos[:, :, 0], rope.sin[:, :, 0], first, rope.interleaved, to_interleaved=False))
