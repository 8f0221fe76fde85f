"""Atomic accumulation of the keys' gradient, to which every query that selected a key adds.

With fp32 atomics the last bits depend on the order in which the programs run. Integer addition is associative, so
deterministic mode sums in fixed point, and runs the kernels twice. The first pass finds the exponent of each row's
largest term. The second adds the terms as 64-bit multiples of 2^−30 of that power of two.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...utils.tiles import Buffer

FRACTION_BITS = tl.constexpr(30)


class Sums(NamedTuple):
    """Where the terms go. The buffers that are present tell the kernel which pass it is in."""

    data: Buffer  # [rows, WIDTH] in fp32 or int64, or None in the pass that finds the exponents
    exponents: Buffer  # [rows] of the largest terms, biased as in fp32, or None for fp32 sums
    WIDTH: tl.constexpr


def accumulate(total: Tensor, add_terms: Callable[[Sums], None]) -> None:
    """Run `add_terms`, once or twice, and add to total [rows, width] in fp32 what it passes to `add_rows`."""
    width = tl.constexpr(total.shape[1])
    if not torch.are_deterministic_algorithms_enabled():
        add_terms(Sums(total, None, width))
        return
    exponents = total.new_full(total.shape[:1], FRACTION_BITS.value + 1, dtype=torch.int32)
    multiples = torch.zeros_like(total, dtype=torch.int64)
    add_terms(Sums(None, exponents, width))
    add_terms(Sums(multiples, exponents, width))
    units = ((exponents - FRACTION_BITS.value) << 23).view(torch.float32)
    total.addcmul_(multiples, units.masked_fill(exponents == 255, float("nan"))[:, None])


@triton.jit
def add_rows(sums: Sums, rows: tl.tensor, first: tl.tensor, tile: tl.tensor, END: tl.constexpr) -> None:
    """sums[rows, first:END] += tile, atomically. Rows that are −1 are skipped."""
    columns = first + tl.arange(0, tile.shape[1])[None, :]
    mask = (rows >= 0)[:, None] & (columns < END)
    if sums.data is None:
        exponents = tl.max(tl.where(mask, tile.to(tl.int32, bitcast=True) >> 23 & 255, 0), 1)
        tl.atomic_max(sums.exponents + rows, exponents, mask=rows >= 0, sem="relaxed")
    else:
        if sums.exponents is not None:
            exponents = tl.load(sums.exponents + rows, mask=rows >= 0, other=255)
            per_unit = ((254 - exponents + FRACTION_BITS) << 23).to(tl.float32, bitcast=True)
            tile = (tile * per_unit[:, None]).to(tl.int32).to(tl.int64)
        tl.atomic_add(sums.data + rows.to(tl.int64)[:, None] * sums.WIDTH + columns, tile, mask=mask, sem="relaxed")
