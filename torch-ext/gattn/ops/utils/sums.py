"""The final reduction of the partial sums that a backward kernel's programs write in place of atomics.

The partial sums are [count, W · D]. A program takes a tile of the columns, and loops over all rows in a fixed order.
"""

import torch
import triton
import triton.language as tl

from .card import current_card
from .launch import launch
from .tiles import power_of_two

TILE_ELEMENTS = 4096


def add_up(sums: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """The gradient of a parameter `like` [D] or [D, W], in its type, from contiguous fp32 sums [count, W, D].

    One launch, where PyTorch takes two and is slow on so few columns.
    """
    total = like.new_empty(like.shape)
    if size := total.numel():
        columns = min(max(power_of_two(-(-size // current_card().multiprocessors)), 8), 32)
        tile = {"BR": TILE_ELEMENTS // columns, "BC": columns, "num_warps": 8 if columns == 8 else 4}
        count, rows = sums.shape[0], like.shape[0]
        launch(add_up_kernel, -(-size // columns))(sums, total, count, D=rows, W=size // rows, **tile)
    return total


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
