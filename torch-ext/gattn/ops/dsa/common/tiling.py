"""How a loop over gathered keys is laid out on the card, and how Triton is steered to that layout.

On Hopper a key tile of 576 columns leaves room for just two buffers. Two always-true branches make the most of them:

- Triton issues the next step's loads at the end of a step, where little is left to hide them, but it puts a branch
  after them. So the step's arithmetic goes in a branch, and runs while the loads are under way.
- Of a product that feeds another, Triton gives each warp its own rows. With 64 rows and 8 warps, half the warps then
  repeat the others' work. It doesn't follow a product out of a branch, so the logits get one of their own.

The first needs two buffers for each tile, which Triton allots only if it copies the tile straight to the products.
`copies_straight` says when it does, and the compile tests count them.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...utils.card import current_card
from ...utils.hopper import trusts_compiler
from ...utils.tiles import opaque
from .keys import Keys, transposed


class Tiling(NamedTuple):
    heads: int
    keys: int
    warps: int
    stages: int = 2
    pipeline_hints: bool = False
    transposed: bool = False
    column_block: int = 128

    def options(self) -> dict[str, int]:
        """A launch's keywords. With no limit on registers named, ptxas answers a few spills by keeping only 32."""
        sizes = {
            "HEADS": self.heads,
            "KEYS": self.keys,
            "PIPELINE_HINTS": self.pipeline_hints,
            "TRANSPOSED": self.transposed,
        }
        return sizes | {"STAGES": self.stages, "num_warps": self.warps, "maxnreg": 255}


def has_fp32(q: Tensor, keys: Keys) -> bool:
    return torch.float32 in (q.dtype, keys.main.data.dtype, keys.rest.data.dtype)


def supports_pipeline_hints() -> bool:
    return current_card().mma == "wgmma" and trusts_compiler()


def copies_straight(q: Tensor, keys: Keys) -> bool:
    """Whether the large tilings apply: keys of up to 576 columns, copied 16 bytes at a time with no conversion."""
    caches = (keys.main, keys.rest)
    return (
        q.dtype != torch.float32
        and q.shape[2] <= 576
        and keys.REST.value <= 64
        and all(cache.data.dtype == q.dtype and cache.data.data_ptr() % 16 == 0 for cache in caches)
        and all(
            cache.WIDTH.value % 64 == cache.row_stride.value % 8 == cache.block_stride % 16 == 0 for cache in caches
        )
    )


@triton.jit
def always(truth: tl.tensor, PIPELINE_HINTS: tl.constexpr) -> tl.tensor:
    """The condition of a branch that only a steered kernel keeps. Spell nested ones differently, or they merge."""
    return truth if PIPELINE_HINTS else True


@triton.jit
def matmul(a: tl.tensor, b: tl.tensor, total: tl.tensor | None, TRANSPOSED: tl.constexpr) -> tl.tensor:
    """total + a @ b. Hopper's fast products need 64 rows, so with fewer it may pay to compute the transpose."""
    return tl.dot(b.T, a.T, None if total is None else total.T).T if TRANSPOSED else tl.dot(a, b, total)


@triton.jit
def head_operands(x: tl.tuple, TRANSPOSED: tl.constexpr) -> tl.tuple:
    """Tiles [heads, columns] as `inner_products` takes them.

    Call it before the loop. Triton 3.9 copies an operand to shared memory where it is transposed, at every step.
    """
    return transposed(x) if TRANSPOSED else x


@triton.jit
def add_qk_matmul(total: tl.tensor | None, x: tl.tensor, k_columns: tl.tensor, TRANSPOSED: tl.constexpr) -> tl.tensor:
    return tl.dot(k_columns.T, x, None if total is None else total.T).T if TRANSPOSED else tl.dot(x, k_columns, total)


@triton.jit
def qk_matmul(
    x: tl.tuple, k_columns: tl.tuple, truth: tl.tensor, PIPELINE_HINTS: tl.constexpr, TRANSPOSED: tl.constexpr
) -> tl.tensor:
    """x @ kᵀ, [heads, keys], for x from `head_operands`. The keys are transposed by the caller, outside its branch."""
    total = tl.zeros((x[0].shape[1 if TRANSPOSED else 0], k_columns[0].shape[1]), tl.float32)
    if always(truth, PIPELINE_HINTS):
        total = add_qk_matmul(None, x[0], k_columns[0], TRANSPOSED)
        for tile in tl.static_range(1, len(x)):
            if PIPELINE_HINTS:  # so that no tile's product feeds the next
                total = opaque(total) + opaque(add_qk_matmul(None, x[tile], k_columns[tile], TRANSPOSED))
            else:
                total = add_qk_matmul(total, x[tile], k_columns[tile], TRANSPOSED)
    return total


@triton.jit
def add_pv_matmul(total: tl.tuple, weights: tl.tensor, k: tl.tuple, TRANSPOSED: tl.constexpr) -> tl.tuple:
    """total + weights @ k, [heads, columns]."""
    sums = ()
    for tile in tl.static_range(len(total)):
        sums += (matmul(weights, k[tile], total[tile], TRANSPOSED),)
    return sums
