"""FlashMLA's fp8 caches, written and read byte by byte, independently of the package's views of them."""

import torch


def as_bytes(x):
    return x.contiguous().view(torch.uint8)


def packed(keys):
    """uint8 [blocks, page, 656] from keys [blocks, page, 576], or [blocks, page, 584] from a width of 512.

    Each group's scale is off by its own power of two, so that reading the wrong group's scale shows.
    """
    blocks, page, width = keys.shape
    groups = keys[..., :-64].float().unflatten(2, (4, 128) if width == 576 else (7, 64))
    headroom = 2 ** (torch.arange(groups.shape[2], device=keys.device) % 3)
    scales, rope = groups.abs().amax(3).clamp_min(1e-30) / 448 * headroom, as_bytes(keys[..., -64:].bfloat16())
    scales = scales if width == 576 else scales.log2().ceil().exp2()
    values = as_bytes((groups / scales[..., None]).to(torch.float8_e4m3fn)).flatten(2)
    if width == 576:
        return torch.cat([values, as_bytes(scales), rope], 2)
    exponents = torch.nn.functional.pad(scales.log2().round() + 127, (0, 1), value=255).to(torch.uint8)
    return torch.cat([torch.cat([values, rope], 2).flatten(1), exponents.flatten(1)], 1).view(blocks, page, 584)


def e4m3_values(codes):
    codes = codes.long()
    exponent, fraction = codes >> 3 & 15, (codes & 7).double() / 8
    size = torch.where(exponent > 0, (1 + fraction) * (exponent - 7).double().exp2(), fraction / 64)
    return size.where(codes < 128, -size)


def unpacked(cache):
    """fp64 [blocks, page, width]."""
    blocks, page, size = cache.shape
    if size == 656:
        values, rope = cache[..., :512], cache[..., 528:]
        scales = cache[..., 512:528].contiguous().view(torch.float32).double().repeat_interleave(128, 2)
    else:
        keys = cache.flatten(1)[:, : page * 576].reshape(blocks, page, 576)
        exponents = cache.flatten(1)[:, page * 576 :].reshape(blocks, page, 8)[..., :7]
        values, rope, scales = (
            keys[..., :448],
            keys[..., 448:],
            (exponents.double() - 127).exp2().repeat_interleave(64, 2),
        )
    return torch.cat([e4m3_values(values) * scales, rope.contiguous().view(torch.bfloat16).double()], 2)


def assert_rounded(found, keys):
    """That unpacked rows are the fp64 keys [T, 576 or 512], rounded as the cache's format allows."""
    assert torch.equal(found[:, -64:], keys[:, -64:].bfloat16().double())
    # e4m3 keeps four bits, and its subnormals are 2^-9 of a scale that is at most twice the least one.
    groups, exact = (x[:, :-64].unflatten(1, (-1, 128 if keys.shape[1] == 576 else 64)) for x in (found, keys))
    assert ((groups - exact).abs() <= exact.abs() / 16 + exact.abs().amax(2, keepdim=True) / 448 * 2**-9).all()
