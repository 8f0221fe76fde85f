"""The host side of the attention's Gluon kernels for Hopper: the calls that they support, and their launch.

`fwd_wide_sm90.py` takes 64 heads at a time and `fwd_narrow_sm90.py` 16. Both are persistent kernels of the forward.
Hopper's kernels of the backward and the loss share `unmet_need` and `find_topk_lengths` with them.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...utils.card import current_card
from ...utils.invariance import is_batch_invariant
from ...utils.launch import launch
from ..common.cache import KeySelection, find_topk_length, load_indices
from ..common.heads import Heads
from ..common.keys import Keys
from ..common.tiling import Tiling

# FMA fusion is off. In logit · scale − maximum, a fused multiply would not round as the maximum's did, and for a huge
# logit the difference would overflow the exponential.
OPTIONS = {"maxnreg": 128, "enable_fp_fusion": False}
MIN_SCALE = 2.0**-126  # a smaller one is zero in the kernel


def unmet_need(q: Heads, keys: Keys, scale: float, value_dim: int) -> str | None:
    """What the kernels need and this call lacks, worded for the log, or None if they support it."""
    quantized = keys.scales.data is not None
    whole_halves = value_dim == 512 if quantized else keys.main.WIDTH.value == value_dim
    if not whole_halves or value_dim not in (256, 512) or q.WIDTH.value - value_dim not in (0, 64):
        return "values of 256 or 512 columns, and keys of as many or 64 more"
    types = {q.data.dtype, keys.rest.data.dtype, (keys.rest if quantized else keys.main).data.dtype}
    if types not in ({torch.bfloat16}, {torch.float16}) or scale < MIN_SCALE:
        return "q and the keys in one 16-bit type, and a positive scale"
    caches = (keys.main, keys.rest)
    starts = [x.data.data_ptr() for x in (q, *caches)] + [x.row_stride.value * x.data.element_size() for x in caches]
    if any(x % 16 for x in (*starts, q.query_stride, q.head_stride, *(x.block_stride for x in caches))):
        return "inputs aligned to 16 bytes, with strides that are multiples of 16"
    return None


def is_lone(q: Tensor) -> bool:
    """Whether the call may take a tiling for a single query."""
    return q.shape[0] == 1 and not is_batch_invariant()


def choose_tiling(q: Tensor) -> Tiling:
    """16 heads choose the narrow kernel, and 64 the wide one.

    A lone query takes the narrow kernel, which spreads it over more SMs. From 17 to 32 heads are padded to 64:
    transposed wgmmas would save them about 15%, at the price of a third kernel.
    """
    return Tiling(16 if q.shape[1] <= 16 or is_lone(q) else 64, 64, warps=16)


def attend(
    q: Heads,
    keys: Keys,
    selection: KeySelection,
    sink: Tensor | None,
    scale: float,
    out: Heads,
    lse: Tensor,
    splits: int,
    tiling: Tiling,
) -> None:
    """out and lse have a row for each query and split."""
    from .fwd_narrow_sm90 import attend_narrow_sm90_kernel
    from .fwd_wide_sm90 import attend_wide_sm90_kernel

    multiprocessors = current_card().multiprocessors
    queries, head_blocks = len(q.data), triton.cdiv(q.H.value, tiling.heads)
    work_tiles, topk_lengths = queries * splits * head_blocks, None
    # Find where each list's padding begins. With few work tiles, this launch costs more than looping over the padding.
    if selection.indices.data is not None and work_tiles > multiprocessors:
        topk_lengths = find_topk_lengths(selection)
    kernel, programs = attend_wide_sm90_kernel, min(work_tiles, multiprocessors)
    # The narrow kernel is bound by memory, so a few idle SMs cost it less than a last wave that is mostly empty.
    if tiling.heads == 16:
        waves = max(triton.cdiv(work_tiles, multiprocessors), 1)
        kernel, programs = attend_narrow_sm90_kernel, triton.cdiv(work_tiles, waves)
    launch(kernel, programs)(
        q, keys, selection, sink, scale, out, lse, splits, topk_lengths, head_blocks, work_tiles, **OPTIONS
    )


def find_topk_lengths(selection: KeySelection) -> Tensor:
    indices = selection.indices.data
    topk_lengths = indices.new_empty(len(indices), dtype=torch.int32)
    launch(topk_length_kernel, len(indices))(selection, topk_lengths)
    return topk_lengths


@triton.jit
def topk_length_kernel(selection: KeySelection, topk_lengths: tl.tensor) -> None:
    """Write each query's top-k length: that of its list of indices without the trailing padding.

    Most lists are full, which their last 32 entries show. Only the others are read in full.
    """
    query, last = tl.program_id(0), tl.maximum(selection.indices.size - 32 + tl.arange(0, 32), 0)
    topk_length = tl.max(tl.where(load_indices(selection, query, last) >= 0, last + 1, 0))
    if topk_length == 0:
        topk_length = find_topk_length(selection, query)
    tl.store(topk_lengths + query, topk_length)
