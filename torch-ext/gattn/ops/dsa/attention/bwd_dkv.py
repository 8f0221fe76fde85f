"""The keys' gradient in sparse attention's backward, for picks and for ranges."""

import itertools

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...utils.card import current_card
from ...utils.launch import launch
from ...utils.tiles import side, to_operand
from ..common.cache import Choice, count_slots, load_picks, load_range, rows_at
from ..common.heads import load_heads, load_scalars
from ..common.keys import Keys, load_keys, load_tiles, transposed
from ..common.sums import Sums, add_rows
from ..common.tiling import Tiling, copies_straight, has_fp32, inner_products
from .bwd_dq import Slab, score_gradients


def choose_pick_tiling(q: Tensor) -> Tiling:
    heads = side(q.shape[1])
    if q.dtype == torch.float32:
        return Tiling(min(heads, 32), 32, warps=4, chunk=64)
    card = current_card()
    return card.first_fitting(
        (137 if card.mma == "mma.sync" else 169, Tiling(min(heads, 128), 64, warps=4, stages=3)),
        (0, Tiling(min(heads, 64), 32, warps=4)),
    )


def choose_range_tiling(q: Tensor, keys: Keys) -> Tiling:
    if has_fp32(q, keys):
        return Tiling(16, 16, warps=8, stages=1)
    if current_card().mma != "wgmma" or not copies_straight(
        q, keys
    ):  # the other MMAs have no room for the large one's sums
        return Tiling(16, 16, warps=4, stages=1)
    return Tiling(min(side(q.shape[1]), 32), 64, warps=4, stages=1)


def add_pick_gradients(slab: Slab, choice: Choice, keys: Keys, stored: Tensor, sums: Sums) -> None:
    tiling, (queries, heads, width) = choose_pick_tiling(slab.q.data), slab.q.data.shape
    for first, end in itertools.pairwise(sorted({0, keys.main.WIDTH.value, width})):
        columns = min(side(end - first), tiling.chunk)
        launch(pick_gradient_kernel, queries * triton.cdiv(heads, tiling.heads) * triton.cdiv(end - first, columns))(
            slab,
            choice,
            stored,
            sums,
            stored.shape[3],
            first,
            end,
            tiling.heads,
            tiling.keys,
            columns,
            num_warps=tiling.warps,
            num_stages=tiling.stages,
        )


def add_range_gradients(slab: Slab, choice: Choice, keys: Keys, sums: Sums) -> None:
    tiling, (queries, heads, _) = choose_range_tiling(slab.q.data, keys), slab.q.data.shape
    launch(range_gradient_kernel, queries * triton.cdiv(heads, tiling.heads))(
        slab,
        choice,
        keys.in_chunks(tiling.chunk),
        sums,
        tiling.heads,
        tiling.keys,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        maxnreg=255,
    )


@triton.jit
def pick_gradient_kernel(
    slab: Slab,
    choice: Choice,
    stored: tl.tensor,
    sums: Sums,
    STORED_HEADS: tl.constexpr,
    FIRST: tl.constexpr,
    END: tl.constexpr,
    HEADS: tl.constexpr,
    KEYS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A block of dK's columns from FIRST to END, for all of a query's picks.

    All queries take one block before any takes the next, so that the sums being added to stay in the L2 cache.
    """
    dtype: tl.constexpr = stored.dtype.element_ty
    jobs = tl.num_programs(0) // tl.cdiv(END - FIRST, COLUMNS)
    job, block = tl.program_id(0) % jobs, tl.program_id(0) // jobs
    query, first = job // tl.cdiv(slab.H, HEADS), FIRST + block * COLUMNS
    heads = job % tl.cdiv(slab.H, HEADS) * HEADS + tl.arange(0, HEADS)
    used = count_slots(choice, query)
    q = to_operand(load_heads(slab.q, query, heads, first, COLUMNS, END), dtype)
    if FIRST < slab.d_out.WIDTH:
        d_out = to_operand(load_heads(slab.d_out, query, heads, first, COLUMNS, slab.d_out.WIDTH), dtype)
    stored += query.to(tl.int64) * choice.indices.size * (2 * STORED_HEADS) + heads[None, :]

    for first_slot in range(0, used, KEYS):
        slots = first_slot + tl.arange(0, KEYS)
        rows = rows_at(choice, query, load_picks(choice, query, slots))
        pointers = stored + slots.to(tl.int64)[:, None] * (2 * STORED_HEADS)
        mask = (slots < used)[:, None] & (heads < STORED_HEADS)[None, :]
        tile = tl.dot(tl.load(pointers, mask=mask, other=0.0), q) * slab.scale
        if FIRST < slab.d_out.WIDTH:
            tile = tl.dot(tl.load(pointers + STORED_HEADS, mask=mask, other=0.0), d_out, tile)
        add_rows(sums, rows, first, tile, END)


@triton.jit
def range_gradient_kernel(
    slab: Slab,
    choice: Choice,
    keys: Keys,
    sums: Sums,
    HEADS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    dtype: tl.constexpr = slab.q.data.dtype.element_ty
    query = tl.program_id(0) // tl.cdiv(slab.H, HEADS)
    heads = tl.program_id(0) % tl.cdiv(slab.H, HEADS) * HEADS + tl.arange(0, HEADS)
    q, d_out = load_tiles(slab.q, keys, query, heads, dtype), load_tiles(slab.d_out, keys, query, heads, dtype)
    lse, delta = load_scalars(slab.lse, query, heads), load_scalars(slab.delta, query, heads)
    start, end = load_range(choice, query)

    for first in range(start, end, KEYS):
        positions = first + tl.arange(0, KEYS)
        rows = rows_at(choice, query, tl.where(positions < end, positions, -1))
        if dtype == tl.float32:  # kept in shared memory for both products, they would not fit the smaller cards
            q, d_out = load_tiles(slab.q, keys, query, heads, dtype), load_tiles(slab.d_out, keys, query, heads, dtype)
        k_columns = transposed(load_keys(keys, rows, dtype))
        logits, d_p = (
            inner_products(q, k_columns, True, False, False),
            inner_products(d_out, k_columns, True, False, False),
        )
        p, d_scores = score_gradients(logits, d_p, slab.scale, lse, delta, rows, dtype)
        for tile in tl.static_range(len(q)):
            d_keys = tl.dot(d_scores.T, q[tile]) * slab.scale
            if tile < len(d_out):
                d_keys = tl.dot(p.T, d_out[tile], d_keys)
            if tile * keys.CHUNK < keys.main.WIDTH:
                add_rows(sums, rows, tile * keys.CHUNK, d_keys, keys.main.WIDTH)
            else:
                add_rows(sums, rows, keys.main.WIDTH, d_keys, slab.q.WIDTH)
