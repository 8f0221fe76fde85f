"""The arguments of the DSA ops as records, their limits, and their checks."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...utils.checks import FLOATS, INDICES, check_number, check_range, check_rank, check_shape, check_tensor

FP8 = torch.float8_e4m3fn
MAX_KEYS = 2**30  # so that positions, and a tile past them, fit 32 bits
MAX_INDEXER_WIDTH = 256
# The kernels hold a key as main columns and a rest: kv and k_rope, or two ranges of kv's columns. See keys.py.
MAX_MAIN_WIDTH, MAX_REST_WIDTH = 512, 128
V32_KEY_BYTES, V4_KEY_BYTES = 656, 584  # in an fp8 cache


class Indexer(NamedTuple):
    q: Tensor
    k: Tensor
    weights: Tensor
    starts: Tensor
    ends: Tensor
    k_scale: Tensor | None
    block_table: Tensor | None


class Attention(NamedTuple):
    q: Tensor
    kv: Tensor
    k_rope: Tensor | None
    sink: Tensor | None
    indices: Tensor | None
    starts: Tensor | None
    ends: Tensor | None
    block_table: Tensor | None
    scale: float
    value_dim: int


class Expanded(NamedTuple):
    """Attention on MLA's expanded keys. A query sees its distinct `indices` or, if those are None, its range."""

    q: Tensor  # [B, S, H, nope + R]
    kv: Tensor  # [B, N, H, nope + V]: each head's key without its last R columns, and its value
    k_rope: Tensor | None  # [B, N, R]
    sink: Tensor | None
    indices: Tensor | None  # [B, S, topk]
    starts: Tensor | None  # [B, S]
    ends: Tensor | None
    scale: float  # positive


class Loss(NamedTuple):
    index_q: Tensor
    index_k: Tensor
    weights: Tensor
    indices: Tensor
    q: Tensor
    kv: Tensor
    k_rope: Tensor | None
    lse: Tensor | None
    kv_indices: Tensor | None
    scale: float


class RangeLoss(NamedTuple):
    index_q: Tensor
    index_k: Tensor
    weights: Tensor
    starts: Tensor
    ends: Tensor
    q: Tensor
    kv: Tensor
    k_rope: Tensor | None
    lse: Tensor | None
    scale: float
    group: int  # key j of index_k stands for this many rows of kv, from j · group on
    longest: int  # no range has more keys


def count_positions(keys: Tensor, block_table: Tensor | None) -> int:
    """N: the logical positions that a query can name."""
    return math.prod(keys.shape[:-1]) if block_table is None else block_table.shape[1] * keys.shape[1]


def table_for_each_query(block_table: Tensor | None, queries: int) -> Tensor | None:
    """[Q, pages] from [Q / S, pages]."""
    if block_table is None or block_table.shape[0] == queries:
        return block_table
    return block_table[:, None].expand(-1, queries // block_table.shape[0], -1).flatten(0, 1)


def check_queries(name: str, q: Any, device: torch.device | None, width: int, *dtypes: torch.dtype) -> None:
    check_tensor(name, q, device, (*FLOATS, *dtypes))
    check_rank(name, q, "[Q, H, D]", 3)
    check_range(f"{name}'s number of heads H", q.shape[1], 1, 2**16)
    check_range(f"{name}'s width D", q.shape[2], 1, width)


def check_per_query(name: str, x: Any, q: Tensor, layout: str, rank: int) -> None:
    """An index tensor with a row for each of q's."""
    check_tensor(name, x, q.device, INDICES)
    check_rank(name, x, layout, rank)
    check_shape(name, x, layout, (q.shape[0], *x.shape[1:]))


def check_indices_and_ranges(indices: Any, starts: Any, ends: Any, q: Tensor) -> None:
    """Either may be missing, but not both."""
    if indices is not None:
        check_per_query("indices", indices, q, "[Q, topk]", 2)
        check_range("indices' length topk", indices.shape[1], 0, MAX_KEYS)
    if starts is not None or ends is not None:
        if starts is None or ends is None:
            raise ValueError(
                f"starts and ends must be given together, got only {'ends' if starts is None else 'starts'}"
            )
        check_per_query("starts", starts, q, "[Q]", 1)
        check_per_query("ends", ends, q, "[Q]", 1)
    elif indices is None:
        raise ValueError("indices must be a tensor unless starts and ends are given, got None")


def check_keys(name: str, keys: Any, q: Tensor, block_table: Any, width: int, *dtypes: torch.dtype) -> None:
    check_tensor(name, keys, q.device, (*FLOATS, *dtypes))
    layout, rank = ("[N, D]", 2) if block_table is None else ("[blocks, page, D]", 3)
    check_rank(name, keys, layout if block_table is None else f"{layout} with a block_table", rank)
    check_shape(name, keys, layout, (*keys.shape[:-1], width))
    check_pages(name, keys, q, block_table)


def check_pages(name: str, keys: Tensor, q: Tensor, block_table: Any) -> None:
    check_range(f"{name}'s number of rows", math.prod(keys.shape[:-1]), 0, MAX_KEYS)
    if keys.ndim == 3:
        check_range(f"{name}'s page size", keys.shape[1], 1, MAX_KEYS)
    if block_table is not None:
        check_tensor("block_table", block_table, q.device, INDICES)
        check_rank("block_table", block_table, "[Q / S, pages]", 2)
        queries, rows = q.shape[0], block_table.shape[0]
        if rows != queries and (rows == 0 or queries % rows):
            raise ValueError(
                f"block_table must have shape [Q / S, pages] for a whole S, with Q = {queries}, "
                f"got {list(block_table.shape)}"
            )
        check_range("block_table's pages · page", count_positions(keys, block_table), 0, MAX_KEYS)


def check_per_head(name: str, x: Any, q: Tensor) -> None:
    check_tensor(name, x, q.device)
    check_shape(name, x, "[Q, H]", q.shape[:2])


def check_indexer(q: Any, k: Any, weights: Any, starts: Any, ends: Any, k_scale: Any, block_table: Any) -> None:
    check_queries("q", q, None, MAX_INDEXER_WIDTH, FP8)
    check_keys("k", k, q, block_table, q.shape[2], FP8)
    check_per_head("weights", weights, q)
    check_per_query("starts", starts, q, "[Q]", 1)
    check_per_query("ends", ends, q, "[Q]", 1)
    if k_scale is not None:
        check_tensor("k_scale", k_scale, q.device)
        check_shape("k_scale", k_scale, "[N]" if block_table is None else "[blocks, page]", k.shape[:-1])


def check_attention(q: Any, kv: Any, k_rope: Any, block_table: Any, device: torch.device | None) -> None:
    check_queries("q", q, device, MAX_MAIN_WIDTH + MAX_REST_WIDTH)
    if k_rope is None:
        check_keys("kv", kv, q, block_table, q.shape[2])
        return
    layout, rank = ("[N, R]", 2) if block_table is None else ("[blocks, page, R]", 3)
    check_tensor("k_rope", k_rope, q.device)
    check_rank("k_rope", k_rope, layout, rank)
    check_range("k_rope's width R", k_rope.shape[-1], 1, MAX_REST_WIDTH)
    check_range("kv's width, q's D less k_rope's R,", q.shape[2] - k_rope.shape[-1], 1, MAX_MAIN_WIDTH)
    check_keys("kv", kv, q, block_table, q.shape[2] - k_rope.shape[-1])
    check_shape("k_rope", k_rope, layout, (*kv.shape[:-1], k_rope.shape[-1]))


def checked_fp8_cache(q: Any, kv: Tensor, k_rope: Any, block_table: Any) -> Tensor:
    """Check an fp8 cache. Returns kv without the dimension that FlashMLA has for its one key head."""
    check_queries("q", q, None, MAX_MAIN_WIDTH + MAX_REST_WIDTH)
    if k_rope is not None:
        raise ValueError("k_rope must be None with a uint8 kv, which holds the whole keys")
    cache = checked_cache_layout("kv", kv, "q's width", q.shape[2], q.device, may_be_flat=block_table is None)
    check_pages("kv", cache, q, block_table)
    return cache


def checked_cache_layout(
    name: str, given: Any, width_name: str, width: int, device: torch.device, may_be_flat: bool
) -> Tensor:
    check_tensor(name, given, device, (torch.uint8,))
    if width not in (576, 512):
        raise ValueError(f"{width_name} D must be 576 or 512 with a uint8 {name}, FlashMLA's fp8 cache, got {width}")
    size = V32_KEY_BYTES if width == 576 else V4_KEY_BYTES
    cache, may_be_flat = given.squeeze(2) if given.ndim == 4 else given, may_be_flat and size == V32_KEY_BYTES
    if cache.ndim not in ((2, 3) if may_be_flat else (3,)) or cache.shape[-1] != size:
        layouts = f"[N, {size}], " * may_be_flat + f"[blocks, page, {size}] or [blocks, page, 1, {size}]"
        raise ValueError(f"a uint8 {name} for {width_name} {width} must have shape {layouts}, got {list(given.shape)}")
    check_range(f"{name}'s number of rows", math.prod(cache.shape[:-1]), 0, MAX_KEYS)
    return cache


def checked_scale(scale: Any, q: Tensor) -> float:
    if scale is None:
        return q.shape[2] ** -0.5
    scale = check_number("scale", scale)
    if not abs(scale) < 2.0**127:
        raise ValueError(f"scale must be finite in fp32, got {scale}")
    return scale
