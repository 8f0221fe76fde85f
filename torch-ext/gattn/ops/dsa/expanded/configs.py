"""The dense kernels' launch configs, and what Hopper's kernels need of a call.

A program has its *own* tile of queries or keys, and each *step* of its loop takes a tile of the other kind.
"""

from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from ...utils.launch import launch
from ...utils.tiles import is_aligned
from ..common.arguments import Expanded
from .blocks import sizes_of
from .visible import LARGEST_TILE

MAX_TOKEN_STRIDE = 2**24  # offsets within a tile have 32 bits


class Configured(NamedTuple):
    kernel: Any
    own: int
    options: dict[str, int]

    def launch(self, owned: Tensor, *arguments: Any) -> None:
        """`owned` is q or kv."""
        rows, length, heads, _ = owned.shape
        launch(self.kernel, rows * heads * triton.cdiv(length, self.own))(*arguments, OWN=self.own, **self.options)


def is_narrow(x: Expanded) -> bool:
    """Whether the heads are at most as wide as DeepSeek V3.2's. Others have keys and values of up to 256 columns."""
    sizes = sizes_of(x.q, x.kv, x.k_rope)
    return sizes.NOPE <= 128 and sizes.ROPE <= 64 and sizes.V <= 128


def in_triton(kernel: Any, x: Expanded) -> Configured:
    """It fits every card's shared memory."""
    is_fp32 = x.q.dtype == torch.float32
    own = 64 if is_narrow(x) and not is_fp32 else 32
    return Configured(kernel, own, {"STEP": 32, "num_stages": 1 if is_fp32 else 2})


def in_gluon(kernel: Any, step: int, stages: int) -> Configured:
    return Configured(kernel, LARGEST_TILE.value, {"STEP": step, "STAGES": stages, "maxnreg": 168})


def unmet_gluon_need(x: Expanded, *d_out: Tensor) -> str | None:
    sizes = sizes_of(x.q, x.kv, x.k_rope)
    if x.q.element_size() != 2:
        return "a 16-bit type"
    if sizes.NOPE % 64 or sizes.V % 64 or sizes.ROPE not in (0, 16, 32, 64) or not sizes.NOPE:
        return "widths that are multiples of 64, and a rope of 16, 32 or 64 columns"
    tensors = [x.q, x.kv, *([] if x.k_rope is None else [x.k_rope[:, :, None]]), *d_out]
    if not all(is_aligned(each) and each.stride(1) <= MAX_TOKEN_STRIDE for each in tensors):
        return "inputs aligned to 16 bytes, with strides that are multiples of 16"
    return None
