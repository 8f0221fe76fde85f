"""FlashMLA's two layouts of an fp8 KV cache, which the kernels read in place.

A key's first columns are e4m3, in groups that share a scale, and its last 64 are bf16.

- DeepSeek V3.2, 656 bytes a key: 512 e4m3, four fp32 scales, 64 bf16.
- DeepSeek V4, 584 bytes a key: a page holds each key's 448 e4m3 and 64 bf16, and then each key's 8 bytes of scales.
  Those are seven e8m0, the exponents of powers of two, and one unused.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .arguments import FP8, V32_KEY_BYTES
from .cache import Cache, row_pointers


class Fp8Views(NamedTuple):
    """Typed views of a cache's bytes."""

    quantized: Tensor
    scales: Tensor  # fp32, or four exponents to an int32
    rope: Tensor

    @property
    def group(self) -> int:
        """The number of e4m3 columns that share a scale."""
        return 128 if self.scales.is_floating_point() else 64


def has_dense_pages(cache: Tensor) -> bool:
    """Whether its pages are contiguous, and aligned to 4 bytes."""
    return cache.stride()[-2:] == (cache.shape[-1], 1) and cache.stride(0) % 4 == cache.storage_offset() % 4 == 0


def views_of(cache: Tensor) -> Fp8Views:
    """The cache is copied only if its pages are not dense."""
    if not has_dense_pages(cache):
        cache = cache.clone(memory_format=torch.contiguous_format)
    if cache.shape[-1] == V32_KEY_BYTES:
        quantized, scales, rope = cache.split([512, 16, 128], -1)
        return Fp8Views(quantized.view(FP8), scales.view(torch.float32), rope.view(torch.bfloat16))
    page = cache.shape[1]
    keys, scales = (region.unflatten(1, (page, -1)) for region in cache.flatten(1).split([page * 576, page * 8], 1))
    return Fp8Views(keys[..., :448].view(FP8), scales.view(torch.int32), keys[..., 448:].view(torch.bfloat16))


def dequantized(cache: Tensor) -> Tensor:
    """All keys in fp32, for the PyTorch reference."""
    quantized, scales, rope = views = views_of(cache)
    scales = scales if scales.is_floating_point() else scales.view(torch.float8_e8m0fnu)[..., :7].float()
    return torch.cat([quantized.float() * scales.repeat_interleave(views.group, -1), rope.float()], -1)


@triton.jit
def load_scales(scales: Cache, rows: tl.tensor, GROUP: tl.constexpr) -> tl.tensor:
    """Each row's scale for the group of columns numbered GROUP, in fp32."""
    if scales.data.dtype.element_ty == tl.float32:
        found = tl.load(row_pointers(scales, rows) + GROUP, mask=rows >= 0, other=0.0)
    else:
        exponents = tl.load(row_pointers(scales, rows) + GROUP // 4, mask=rows >= 0, other=0) >> GROUP % 4 * 8 & 0xFF
        found = tl.maximum(exponents << 23, 1 << 22).to(tl.float32, bitcast=True)  # 2^−127 is subnormal
    return found
