"""The final reduction of the partial sums that a backward kernel's programs write in place of atomics.

The partial sums are [count, W · D]. A program takes a tile of the columns, and loops over all rows in a fixed order.
"""

import torch
import triton
import triton.language as tl

from .card import current_card
from .plans import Plan
from .tiles import power_of_two

TILE_ELEMENTS = 4096


def add_up(sums: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """The gradient of a parameter `like` [D] or [D, W], in its type, from contiguous fp32 sums [count, W, D].

    One launch, where PyTorch takes two and is slow on so few columns.
    """
    if (size := like.numel()) == 0:
        return like.new_empty(like.shape)
    columns, rows = min(max(power_of_two(-(-size // current_card().multiprocessors)), 8), 32), like.shape[0]
    constants = (sums.shape[0], rows, size // rows, TILE_ELEMENTS // columns, columns)
    plan = Plan(add_up_kernel, -(-size // columns), 8 if columns == 8 else 4, [(like.shape, like.dtype)], constants)
    return plan.run_in_op((sums,))[0]


@triton.jit(do_not_specialize=["count"])
def add_up_kernel(
    sums: tl.tensor,
    total_out: tl.tensor,
    count: tl.tensor,
    D: tl.constexpr,
    W: tl.constexpr,
    BR: tl.constexpr,
    BC: tl.constexpr,
) -> None:
    columns = tl.program_id(0) * BC + tl.arange(0, BC)
    total = tl.zeros((BR, BC), tl.float32)
    for first in range(0, count, BR):
        rows = first + tl.arange(0, BR).to(tl.int64)[:, None]
        mask = (rows < count) & (columns < W * D)[None, :]
        total += tl.load(sums + rows * (W * D) + columns[None, :], mask=mask, other=0.0)
    tl.store(total_out + columns % D * W + columns // D, tl.sum(total, 0), mask=columns < W * D)
