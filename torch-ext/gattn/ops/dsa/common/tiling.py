"""Tile sizes and matmuls for the portable loops over gathered keys, and the pipelining hints that they give Triton.

On Hopper, Q for 64 heads and two buffers of 64 keys × 576 columns fill an SM's shared memory. So only one program is
resident, and it must hide the latency of its own loads. Two branches that are always taken, the *pipelining hints*,
make Triton schedule the loop that way. They save a third of the forward's time.

- Triton's software pipeliner issues the next step's loads at the end of a step, where little work is left to hide them.
  But it schedules a branch after those loads. So the step's arithmetic goes in a branch, and runs while the loads are
  in flight.
- When one matmul feeds another, Triton divides the first among the warps by rows only. With 64 rows and 8 warps, half
  the warps then repeat the others' work. Triton doesn't follow a matmul's result out of a branch, so QKᵀ gets a branch
  of its own.

The first hint gives wrong results unless every key tile is double-buffered: with one buffer, the next step's loads
overwrite the tile before it is read. Triton allots two only if the tile goes from global to shared memory and straight
into the MMAs, and the threads never read it. `copies_straight` says when that holds, and the compile tests count the
buffers.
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
    heads: int  # in a program's tile
    keys: int  # in a step's tile
    warps: int
    stages: int = 2
    pipeline_hints: bool = False
    transposed: bool = False  # see `matmul`
    column_block: int = 128  # of the keys, for one matmul or one launch

    def options(self) -> dict[str, int]:
        """A launch's keywords.

        `maxnreg` is always given. Without it, ptxas reacts to a few spills by limiting the kernel to 32 registers.
        """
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
    """The condition of a pipelining hint's branch. Without hints it is a constant, and the branch is compiled away.

    `truth` is always true at run time. Write it differently for nested branches, or the compiler merges them.
    """
    return truth if PIPELINE_HINTS else True


@triton.jit
def matmul(a: tl.tensor, b: tl.tensor, total: tl.tensor | None, TRANSPOSED: tl.constexpr) -> tl.tensor:
    """total + a @ b. A wgmma needs M = 64 rows, so with fewer it may pay to compute the transpose, bᵀ @ aᵀ."""
    return tl.dot(b.T, a.T, None if total is None else total.T).T if TRANSPOSED else tl.dot(a, b, total)


@triton.jit
def head_operands(x: tl.tuple, TRANSPOSED: tl.constexpr) -> tl.tuple:
    """Column blocks [heads, columns] in the orientation that `qk_matmul` takes.

    Call it before the loop. If a loop-invariant operand is transposed inside the loop, Triton 3.9 copies it to shared
    memory at every step.
    """
    return transposed(x) if TRANSPOSED else x


@triton.jit
def add_qk_matmul(total: tl.tensor | None, x: tl.tensor, k_columns: tl.tensor, TRANSPOSED: tl.constexpr) -> tl.tensor:
    return tl.dot(k_columns.T, x, None if total is None else total.T).T if TRANSPOSED else tl.dot(x, k_columns, total)


@triton.jit
def qk_matmul(
    x: tl.tuple, k_columns: tl.tuple, truth: tl.tensor, PIPELINE_HINTS: tl.constexpr, TRANSPOSED: tl.constexpr
) -> tl.tensor:
    """x @ kᵀ as [heads, keys], summed over the column blocks: QKᵀ, or dO Vᵀ in the backward.

    x comes from `head_operands`. `k_columns` is kᵀ, which the caller must transpose outside its own hint's branch.
    """
    total = tl.zeros((x[0].shape[1 if TRANSPOSED else 0], k_columns[0].shape[1]), tl.float32)
    if always(truth, PIPELINE_HINTS):
        total = add_qk_matmul(None, x[0], k_columns[0], TRANSPOSED)
        for tile in tl.static_range(1, len(x)):
            if PIPELINE_HINTS:  # so that no block's matmul feeds the next
                total = opaque(total) + opaque(add_qk_matmul(None, x[tile], k_columns[tile], TRANSPOSED))
            else:
                total = add_qk_matmul(total, x[tile], k_columns[tile], TRANSPOSED)
    return total


@triton.jit
def add_pv_matmul(total: tl.tuple, weights: tl.tensor, k: tl.tuple, TRANSPOSED: tl.constexpr) -> tl.tuple:
    """total + weights @ k, as column blocks [heads, columns]: PV, or dS K in the backward."""
    sums = ()
    for tile in tl.static_range(len(total)):
        sums += (matmul(weights, k[tile], total[tile], TRANSPOSED),)
    return sums
