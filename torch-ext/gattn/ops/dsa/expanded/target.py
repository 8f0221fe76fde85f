"""The dense warm-up's target, from the expanded form: the attention's probabilities, summed over the heads.

A program takes a tile of queries and a tile of keys, and loops over the heads.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...utils.card import current_card
from ...utils.launch import launch
from ...utils.tiles import LOG2_E, Strided
from ..common.arguments import Expanded
from .blocks import Tokens, load_blocks, load_queries, operands_of, pair_dots, sizes_of
from .configs import is_narrow
from .visible import Visible, find_visible, key_bounds, load_ranges, padded


def choose_tiles(x: Expanded) -> dict[str, int]:
    if x.q.dtype == torch.float32 or current_card().mma != "wgmma":
        return {"QUERIES": 32, "KEYS": 32, "num_stages": 1 if x.q.dtype == torch.float32 else 2}
    return {"QUERIES": 128, "KEYS": 128 if is_narrow(x) else 64, "num_warps": 8, "num_stages": 2}


def dense_mass(x: Expanded, shifts: Tensor) -> Tensor:
    """Σ over the heads of exp(logit − shift) in fp32 [S, N or more], for one row and its shifts [H, S].

    What lies outside a query's range is undefined.
    """
    tiles, length, keys = choose_tiles(x), x.q.shape[1], x.kv.shape[1]
    visible = find_visible(x, with_transpose=False)
    mass = x.q.new_empty(padded(length), padded(keys), dtype=torch.float32)
    launch(dense_target_kernel, triton.cdiv(length, tiles["QUERIES"]) * triton.cdiv(keys, tiles["KEYS"]))(
        *operands_of(x.q, x.kv, x.k_rope),
        visible,
        torch.nn.functional.pad(shifts * LOG2_E.value, (0, visible.queries - length)),
        x.scale,
        mass,
        length,
        keys,
        sizes_of(x.q, x.kv, x.k_rope),
        **tiles,
    )
    return mass[:length]


@triton.jit(do_not_specialize=["length", "key_count"])
def dense_target_kernel(
    q: Strided,
    kv: Strided,
    k_rope: Strided,
    visible: Visible,
    shifts: tl.tensor,  # in base 2
    scale: tl.tensor,
    mass: tl.tensor,
    length: tl.tensor,
    key_count: tl.tensor,
    SIZES: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    tiles, row = tl.cdiv(length, QUERIES), tl.program_id(0) * 0
    first_query, first_key = tl.program_id(0) % tiles * QUERIES, tl.program_id(0) // tiles * KEYS
    i, j = tl.arange(0, QUERIES), tl.arange(0, KEYS)
    start, end = key_bounds(*load_ranges(visible, row, first_query + i), KEYS)
    if (first_key >= start) & (first_key < end):
        ropes = load_blocks(k_rope, Tokens(row, row, first_key, j, key_count), 0, SIZES.ROPE)
        total = tl.zeros((QUERIES, KEYS), tl.float32)
        for number in range(SIZES.H):
            head = row + number
            queries = load_queries(q, Tokens(row, head, first_query, i, length), SIZES)
            keys = load_blocks(kv, Tokens(row, head, first_key, j, key_count), 0, SIZES.NOPE) + ropes
            shift = tl.load(shifts + head.to(tl.int64) * visible.queries + first_query + i)
            total += tl.exp2(pair_dots(queries, keys) * (scale * LOG2_E) - shift[:, None])
        tl.store(mass + (first_query + i).to(tl.int64)[:, None] * visible.keys + (first_key + j)[None, :], total)
