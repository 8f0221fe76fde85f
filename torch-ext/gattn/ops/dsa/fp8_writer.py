"""`write_fp8_cache`: the interface and the kernel. `common/fp8_cache.py` has the two layouts."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..utils.checks import check_rank, check_shape, check_tensor, check_writable
from ..utils.launch import check_fp8_support, launch
from ..utils.op import Op, needs_gradients
from . import naive
from .common.arguments import check_per_query, checked_cache_layout
from .common.cache import Cache, below, cache_of, row_pointers
from .common.fp8_cache import has_dense_pages, views_of

ROPE = tl.constexpr(64)


def write_fp8_cache(kv: Tensor, cache: Tensor, positions: Tensor, *, k_rope: Tensor | None = None) -> None:
    """Quantise keys into FlashMLA's fp8 cache, in place, as `sparse_attention` reads it. For inference.

    Args:
        kv: [T, D], with D = 576 for DeepSeek V3.2's layout and 512 for V4's. With `k_rope` it has the first D − 64.
        cache: uint8 [blocks, page, 656] or [N, 656] for V3.2, and [blocks, page, 584] for V4. Its pages must be
            contiguous.
        positions: [T], each key's block · page + offset. One that is negative, or past the cache, is padding. The
            others must be distinct.
        k_rope: [T, 64].
    """
    check_tensor("kv", kv, None)
    check_rank("kv", kv, "[T, D]", 2)
    check_per_query("positions", positions, kv, "[T]", 1)
    if k_rope is not None:
        check_tensor("k_rope", k_rope, kv.device)
        check_shape("k_rope", k_rope, "[T, 64]", (kv.shape[0], ROPE.value))
    width = kv.shape[1] + (0 if k_rope is None else ROPE.value)
    cache = checked_cache_layout("cache", cache, "a key's width", width, kv.device, may_be_flat=True)
    check_writable("cache", cache)
    if k_rope is None:
        kv, k_rope = kv.split([width - ROPE.value, ROPE.value], 1)
    if needs_gradients(kv, k_rope):
        raise RuntimeError("write_fp8_cache is for inference, but its keys require gradients: use torch.no_grad()")
    write_op(kv, k_rope, cache, positions)


def check_in_place(cache: Tensor) -> None:
    if not has_dense_pages(cache):
        raise ValueError(f"cache must have contiguous pages, aligned to 4 bytes, got strides {list(cache.stride())}")


def run_kernel(kv: Tensor, k_rope: Tensor, cache: Tensor, positions: Tensor) -> None:
    check_fp8_support("write_fp8_cache", kv)
    check_in_place(cache)
    views, sources = views_of(cache), (cache_of(kv), cache_of(k_rope))
    launch(write_fp8_kernel, len(kv))(
        *sources, positions.contiguous(), *map(cache_of, views), cache.shape[:-1].numel(), views.group, num_warps=2
    )


def run_reference(kv: Tensor, k_rope: Tensor, cache: Tensor, positions: Tensor) -> None:
    check_in_place(cache)
    views, kept = views_of(cache), (positions >= 0) & (positions < cache.shape[:-1].numel())
    places = torch.unravel_index(positions[kept].long(), cache.shape[:-1])
    values, scales = naive.quantize_groups(kv[kept], views.group, powers_of_two=not views.scales.is_floating_point())
    for view, part in zip(views, (values, scales, k_rope[kept].bfloat16()), strict=True):
        view.view(torch.uint8)[places] = part.contiguous().view(torch.uint8)


write_op = Op(
    "write_fp8_cache", kernels=run_kernel, reference=run_reference, fake=lambda *_: None, mutates=["cache"], eager=True
)


@triton.jit(do_not_specialize=["capacity"])
def write_fp8_kernel(
    kv: Cache,
    k_rope: Cache,
    positions: tl.tensor,
    quantized: Cache,
    scales: Cache,
    rope: Cache,
    capacity: tl.tensor,
    GROUP: tl.constexpr,
) -> None:
    """A program takes a key, as [groups, GROUP]. V4 has seven groups, and gets a zero as its spare byte."""
    token, groups = tl.program_id(0), tl.arange(0, 512 // GROUP)
    row = below(tl.load(positions + token), capacity)
    if row >= 0:
        columns = groups[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
        x = tl.load(row_pointers(kv, token) + columns, columns < kv.WIDTH, 0.0).to(tl.float32)
        largest = tl.max(x.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1)  # as in `quantize_kernel`
        scale = tl.div_rn(largest.to(tl.float32, bitcast=True), 448.0)
        scale = tl.maximum(scale, 2.0**-126, propagate_nan=tl.PropagateNan.ALL)
        if scales.data.dtype.element_ty == tl.float32:
            tl.store(row_pointers(scales, row) + groups, scale)
        else:
            exponents = tl.where(scale == scale, (scale.to(tl.int32, bitcast=True) + 0x7FFFFF) >> 23, 255)  # rounded up
            scale = tl.where(scale == scale, (exponents << 23).to(tl.float32, bitcast=True), scale)
            as_bytes = row_pointers(scales, row).to(tl.pointer_type(tl.uint8))
            tl.store(as_bytes + groups, tl.where(groups * GROUP < kv.WIDTH, exponents, 0).to(tl.uint8))
        values = tl.div_rn(x, scale[:, None]).to(tl.float8e4nv)
        tl.store(row_pointers(quantized, row) + columns, values, columns < kv.WIDTH)
        offsets = tl.arange(0, ROPE)
        tl.store(row_pointers(rope, row) + offsets, tl.load(row_pointers(k_rope, token) + offsets).to(tl.float32))
