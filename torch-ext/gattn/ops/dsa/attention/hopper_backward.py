"""The host side of `bwd_sm90.py`: the calls that it supports, the order of their keys, and its launches.

The atomics run at full speed only on sums that are in the L2 cache, which holds those of about 10,000 keys. With more,
each query's indices are sorted first. The programs of a wave then move through the keys together, and every other wave
descends, so that it begins with the keys that the last one left in the cache. At 32,768 keys that saves over a third.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...utils.card import current_card
from ...utils.launch import launch
from ...utils.tiles import power_of_two
from ..common.arguments import Attention, count_positions
from ..common.cache import KeySelection, lists_of, load_indices, selection_of
from ..common.heads import heads_of
from ..common.keys import Keys
from . import hopper
from .bwd_dq import Slab

CACHED_BYTES = 32 * 2**20  # of keys and their sums
LONGEST_RUN = 1024  # the indices that one warp sorts. Across warps, Triton 3.6 sorts several times as slowly
GROUPS = tl.constexpr(256)  # of 16 columns, which a program rounds


def unmet_need(x: Attention, slab: Slab, keys: Keys, with_keys: bool) -> str | None:
    """What the kernel needs and this call lacks, worded for the log, or None if it supports it."""
    if with_keys and torch.are_deterministic_algorithms_enabled():
        return "deterministic algorithms to be off"
    if x.q.dtype != torch.bfloat16:  # it scales dS before it rounds it, which in fp16 would underflow sooner
        return "bf16 inputs"
    if any(size % 16 for size in (slab.d_out.data.data_ptr(), slab.d_out.query_stride, slab.d_out.head_stride)):
        return "an output gradient aligned to 16 bytes, with strides that are multiples of 16"
    return hopper.unmet_need(slab.q, keys, x.scale, x.value_dim)


def ordered_keys(x: Attention, with_keys: bool) -> tuple[KeySelection, Tensor | None]:
    """The keys in the order that the kernel takes them, and the top-k lists' lengths without their padding."""
    selection = selection_of(x.kv, x.indices, x.starts, x.ends, x.block_table)
    if x.indices is None:
        return selection, None
    queries, topk = x.indices.shape
    key_bytes = x.q.shape[2] * (torch.bfloat16.itemsize + torch.float32.itemsize)
    if with_keys and topk and count_positions(x.kv, x.block_table) * key_bytes > CACHED_BYTES:
        ascending, runs = x.indices.new_empty(queries, topk, dtype=torch.int32), triton.cdiv(topk, LONGEST_RUN)
        block = power_of_two(triton.cdiv(topk, runs))
        launch(sort_indices_kernel, queries * runs)(selection, ascending, runs, block, num_warps=1)
        selection = selection._replace(indices=lists_of(ascending))
    return selection, hopper.find_topk_lengths(selection)


def attend_backward(x: Attention, slab: Slab, keys: Keys, out: Tensor, dq: Tensor, d_keys: list[Tensor]) -> None:
    from .bwd_sm90 import backward_sm90_kernel

    selection, topk_lengths = ordered_keys(x, bool(d_keys))
    (queries, heads, width), wave = dq.shape, current_card().multiprocessors
    sums = dq.new_zeros(x.kv.shape[:-1].numel(), width, dtype=torch.float32) if d_keys else None
    launch(backward_sm90_kernel, queries * triton.cdiv(heads, 64))(
        slab, selection, keys, topk_lengths, heads_of(out), heads_of(dq), sums, wave, maxnreg=128
    )
    for gradient, first in zip(d_keys, (0, x.kv.shape[-1]), strict=False):
        groups = gradient.numel() // 16
        launch(round_sums_kernel, triton.cdiv(groups, GROUPS.value))(
            sums, gradient, groups, first, gradient.shape[-1], width
        )


@triton.jit(do_not_specialize=["runs"])
def sort_indices_kernel(selection: KeySelection, ascending: tl.tensor, runs: tl.tensor, BLOCK: tl.constexpr) -> None:
    """Sort one of a list's interleaved runs, with −1 for the missing keys last.

    The whole list is then nearly in order, which is enough for the cache. One that was in order stays so.
    """
    query, topk = tl.program_id(0) // runs, selection.indices.size
    topk_positions = tl.program_id(0) % runs + tl.arange(0, BLOCK) * runs
    indices = tl.sort(load_indices(selection, query, topk_positions).to(tl.uint32, bitcast=True))
    pointers = ascending + query.to(tl.int64) * topk + topk_positions
    tl.store(pointers, indices.to(tl.int32, bitcast=True), mask=topk_positions < topk)


@triton.jit(do_not_specialize=["groups"])
def round_sums_kernel(
    sums: tl.tensor, gradient: tl.tensor, groups: tl.tensor, FIRST: tl.constexpr, WIDTH: tl.constexpr, D: tl.constexpr
) -> None:
    """gradient [rows, WIDTH] = the columns of sums [rows, D] from FIRST on, in their true order.

    Of each group of 16 columns, a thread's accumulators hold 2t, 2t + 1, 2t + 8 and 2t + 9. The sums keep those four
    side by side, which spares the atomics a shuffle.
    """
    group, columns = tl.program_id(0).to(tl.int64) * GROUPS + tl.arange(0, GROUPS)[:, None], tl.arange(0, 16)[None, :]
    row, first = group // (WIDTH // 16), FIRST + group % (WIDTH // 16) * 16
    tile = tl.load(sums + row * D + first + columns, mask=group < groups).to(tl.bfloat16)
    tile = tile.reshape(GROUPS, 4, 2, 2).permute(0, 2, 1, 3).reshape(GROUPS, 16)
    tl.store(gradient + group * 16 + columns, tile, mask=group < groups)
