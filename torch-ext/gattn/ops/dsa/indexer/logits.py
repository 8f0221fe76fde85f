"""The lightning indexer's kernel: logits[i, j] = Σ_h weights[i, h] · relu(q[i, h] · k[j]) · k_scale[j].

From q [Q, H, D] and k [N, D] it writes fp32 [Q, N]. A program takes a group of neighbouring queries and a split of the
keys that they see, and loops over tiles of those keys. Each step is one matmul, [keys, D] @ [D, queries · heads]. With
the heads in the accumulator's columns, most of the sum over heads stays inside a thread.

In fp8 that sum takes as long as the matmul, so it uses as few instructions as it can: an add for the relu, and no
shuffles. In 16 bits, what counts is that two programs fit on an SM.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...utils.card import INTERPRETED, current_card
from ...utils.launch import launch
from ...utils.tiles import deinterleave, in_registers, power_of_two, side
from ..common.arguments import FP8, Indexer, count_positions
from ..common.cache import (
    Cache,
    KeySelection,
    below,
    cache_of,
    decode_size,
    load_list,
    load_range,
    load_rows,
    row_pointers,
    rows_at,
    selection_of,
)
from ..common.heads import Heads, heads_of, load_heads, load_scalars

# Up to here a call is likely a decode step, whose queries have no keys in common.
FEW_QUERIES = 128
PROGRAMS = 8192  # the grid size to aim for: enough that the last wave leaves little of the card idle
DRAFT_PROGRAMS = 16  # for each SM, in place of that. They load several queries each, so they take more keys
FILL_TILE = tl.constexpr(512)


class Config(NamedTuple):
    keys: int
    columns: int  # queries × heads
    stages: int
    registers: int = 255
    keys_in_registers: bool = False


def choose_config(x: Indexer, grouped: bool) -> Config:
    dtypes, mma = (x.q.dtype, x.k.dtype), current_card().mma
    if torch.float32 in dtypes:
        return Config(32, 32, stages=2)
    if mma == "mma.sync" or x.q.shape[2] > 128:  # mma.sync keeps the queries in registers, which limits the tile
        return Config(32, 64, stages=2)
    if dtypes == (FP8, FP8):  # the sum over heads takes as long as the matmul. Four programs on an SM overlap them
        return Config(64, 128, stages=3, registers=128)
    if not grouped or mma == "tcgen05":
        return Config(64, 256, stages=3)
    # A group's queries and three tiles of keys would leave no room for a second program on an SM.
    if x.k.dtype == FP8:
        return Config(64, 256, stages=2)
    # Keys that pass through registers need only two buffers for three stages. With up to 16 heads, 256 columns would be
    # sixteen queries, whose ranges would spill.
    columns, registers = (256, 255) if x.q.shape[1] > 16 else (128, 168)
    return Config(64, columns, stages=3, registers=registers, keys_in_registers=not INTERPRETED)


def count_sharing(x: Indexer) -> int:
    """How many consecutive queries read one cache: those of a row of the block table, or else all."""
    queries, table = x.q.shape[0], x.block_table
    return max(queries if table is None or table.stride(0) == 0 else queries // max(table.shape[0], 1), 1)


def may_share_keys(x: Indexer) -> bool:
    """Whether a program should take a group of neighbouring queries, and load each key once for all of them."""
    has_drafts = x.block_table is not None and x.block_table.shape[0] < x.q.shape[0]
    return has_drafts or count_sharing(x) > FEW_QUERIES


def score(x: Indexer, logits: Tensor, grouped: bool, fill: bool) -> None:
    """Write logits [Q, at least N]. Without `fill`, what lies outside the ranges is undefined."""
    config, selection = choose_config(x, grouped), selection_of(x.k, None, x.starts, x.ends, x.block_table)
    (queries, heads, width), sharing = x.q.shape, count_sharing(x)
    heads = min(side(heads), config.columns)
    together = config.columns // heads if grouped else 1
    if sharing <= 2:
        together = min(together, 2)
    groups = queries // sharing * triton.cdiv(sharing, together)
    length = count_positions(x.k, x.block_table)
    programs = DRAFT_PROGRAMS * current_card().multiprocessors if grouped and sharing <= FEW_QUERIES else PROGRAMS
    splits = min(triton.cdiv(programs, max(groups, 1)), triton.cdiv(length, 4 * config.keys))
    k = cache_of(x.k, x.block_table)
    launch(score_kernel, groups * splits)(
        heads_of(x.q),
        k,
        heads_of(x.weights),
        k._replace(WIDTH=tl.constexpr(0)) if x.k_scale is None else cache_of(x.k_scale[..., None], x.block_table),
        selection,
        logits,
        logits.stride(0),
        sharing,
        groups,
        splits,
        FILL=fill,
        QUERIES=together,
        HEADS=heads,
        KEYS=config.keys,
        WIDTH=max(power_of_two(width), 32),
        IN_REGISTERS=config.keys_in_registers,
        IN_ONE_PAGE=isinstance(selection.page, tl.constexpr) and x.k.shape[1] % config.keys == 0,
        num_stages=config.stages,
        maxnreg=config.registers,
    )


@triton.jit
def head_scores(k: tl.tensor, q: tl.tensor) -> tl.tensor:
    """k @ q, for k [keys, width] and q [width, heads]. Signs and ranks must be right, so fp32 inputs use tf32x3.

    Callers transpose q before their loop. Within it, Triton 3.9 would copy q to shared memory at every step.
    """
    if q.dtype == tl.float8e4nv:
        q = q.to(k.dtype)
    return tl.dot(k.to(q.dtype), q, input_precision="tf32x3")


@triton.jit
def relu(x: tl.tensor) -> tl.tensor:
    return tl.maximum(x, 0.0, propagate_nan=tl.PropagateNan.ALL)


class Group(NamedTuple):
    """A program's queries. Members past the last query of their cache repeat that query, and store nothing."""

    first: tl.tensor
    last: tl.tensor
    table_row: tl.tensor
    logits: tl.tensor  # the first query's row
    stride: tl.tensor
    members: tl.tensor  # [1, queries]: 0, 1, ...


@triton.jit
def visible_bounds(
    selection: KeySelection, group: Group, position: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """From `position` on: the start and end of the keys that any query of the group sees, then of those that all see.

    The ranges are loaded one query at a time, so that the bounds are scalars and a loop over them can count in uniform
    registers.
    """
    length = decode_size(selection.length)
    any_start, any_end, all_start, all_end = length, 0, position, length
    for member in tl.static_range(group.members.shape[1]):
        start, end = load_range(selection, tl.minimum(group.first + member, group.last))
        start = tl.maximum(start, position)
        any_start = tl.where(start < end, tl.minimum(any_start, start), any_start)
        any_end = tl.where(start < end, tl.maximum(any_end, end), any_end)
        all_start, all_end = tl.maximum(all_start, start), tl.minimum(all_end, end)
    return any_start, any_end, all_start, all_end


@triton.jit
def store_logits(group: Group, positions: tl.tensor, tile: tl.tensor, mask: tl.tensor, add: tl.tensor | None) -> None:
    pointers = group.logits + group.members.to(tl.int64) * group.stride + positions[:, None]
    mask = (group.members <= group.last - group.first) & mask
    if add is not None:
        tile += tl.load(pointers, mask=mask & add, other=0.0)
    tl.store(pointers, tile, mask=mask)


@triton.jit
def fill_unseen(group: Group, begin: tl.tensor, end: tl.tensor, step: tl.tensor) -> None:
    """Write −inf to the group's logits from `begin` to `end`, one FILL_TILE in every `step` columns."""
    for first in range(begin, end, step):
        positions = first + tl.arange(0, FILL_TILE)
        store_logits(group, positions, -float("inf"), (positions < end)[:, None], None)


@triton.jit
def columns_by_thread(x: tl.tensor, QUERIES: tl.constexpr) -> tl.tuple:
    """Divide an MMA accumulator [keys, QUERIES · heads] into tiles [keys, QUERIES · 4], moving no data between threads.

    In the accumulator's layout four threads share a row, and each holds two of every eight columns. Each tile has one
    head of each query from each of the four threads.
    """
    KEYS: tl.constexpr = x.shape[0]
    HEADS: tl.constexpr = x.shape[1] // QUERIES
    by_thread = tl.permute(tl.reshape(x, (KEYS, QUERIES, HEADS // 8, 4, 2)), (0, 1, 3, 2, 4))
    return deinterleave(tl.reshape(by_thread, x.shape), QUERIES * 4)


@triton.jit
def sum_heads(scores: tl.tensor, weights: tl.tensor, QUERIES: tl.constexpr) -> tl.tensor:
    """Σ_heads weights · scores, from [keys, QUERIES · heads] to [keys, QUERIES].

    Each thread sums its own heads in one chain of FMAs. The four threads' sums meet in the store's layout conversion,
    and so need no shuffles.
    """
    factors = columns_by_thread(tl.broadcast_to(weights[None, :], scores.shape), QUERIES)
    terms = columns_by_thread(scores, QUERIES)
    total = terms[0] * factors[0]
    for i in tl.static_range(1, len(terms)):
        total = tl.fma(terms[i], factors[i], total)
    left, right = tl.split(tl.reshape(total, (scores.shape[0], QUERIES, 2, 2)))
    left, right = tl.split(left + right)
    return left + right


@triton.jit
def load_block(selection: KeySelection, group: Group, first: tl.tensor, end: tl.tensor) -> tl.tensor:
    return load_list(selection.block_table, group.table_row, first // decode_size(selection.page), first < end)


@triton.jit
def score_tile(
    q: tl.tensor,
    weights: tl.tensor,
    k: Cache,
    k_scale: Cache,
    selection: KeySelection,
    group: Group,
    first: tl.tensor,
    end: tl.tensor | None,
    block: tl.tensor | None,
    first_head: tl.tensor,
    H: tl.constexpr,
    KEYS: tl.constexpr,
    IN_REGISTERS: tl.constexpr,
) -> None:
    """Add a block of heads to the logits of the tile of keys that begins at `first`.

    `end` is None for a tile that every query of the group sees in full, which needs no range masks. `block` is the
    block table's entry for the whole tile, if the caller has it.
    """
    HEADS: tl.constexpr = q.shape[1] // group.members.shape[1]
    ALL_FOUND: tl.constexpr = end is None and not selection.PAGED
    positions = first + tl.arange(0, KEYS)
    if block is None:
        rows = rows_at(selection, group.table_row, positions if end is None else below(positions, end))
    else:
        page, block = decode_size(selection.page), below(block, selection.blocks)
        rows = tl.where(block >= 0, block * page + first % page + tl.arange(0, KEYS), -1)
    if k_scale.WIDTH:
        scales = tl.load(row_pointers(k_scale, rows), mask=(rows >= 0) | ALL_FOUND).to(tl.float32)
    keys = load_rows(k, rows, 0, q.shape[0], ALL_FOUND)
    scores = head_scores(in_registers(keys) if IN_REGISTERS else keys, q)
    # 2 · relu(x) = x + |x| is one add, which issues at twice the rate of a maximum. It would make NaN of −inf, but in
    # fp8 no score is infinite.
    DOUBLED: tl.constexpr = q.dtype == tl.float8e4nv and k.data.dtype.element_ty == tl.float8e4nv
    scores = scores + tl.abs(scores) if DOUBLED else relu(scores)
    if H % HEADS:  # an infinite key would give NaN in the padding heads
        scores = tl.where(first_head + tl.arange(0, q.shape[1])[None, :] % HEADS < H, scores, 0.0)
    tile = sum_heads(scores, weights * (0.5 if DOUBLED else 1.0), group.members.shape[1])
    if k_scale.WIDTH:
        tile *= scales[:, None]

    if end is not None:
        starts, ends = load_range(selection, tl.minimum(group.first + group.members, group.last))
        tile = tl.where((positions[:, None] >= starts) & (positions[:, None] < ends), tile, -float("inf"))
    if selection.PAGED:
        tile = tl.where((rows >= 0)[:, None], tile, -float("inf"))
    mask = True if end is None else (positions < end)[:, None]
    store_logits(group, positions, tile, mask, first_head > 0 if H > HEADS else None)


@triton.jit(do_not_specialize=["sharing", "groups", "splits"])
def score_kernel(
    q: Heads,
    k: Cache,
    weights: Heads,
    k_scale: Cache,  # of width 0 if there is none
    selection: KeySelection,
    logits: tl.tensor,
    logits_stride: tl.tensor,
    sharing: tl.tensor,  # from `count_sharing`. No group has queries of two caches
    groups: tl.tensor,
    splits: tl.tensor,
    FILL: tl.constexpr,
    QUERIES: tl.constexpr,
    HEADS: tl.constexpr,
    KEYS: tl.constexpr,
    WIDTH: tl.constexpr,
    IN_REGISTERS: tl.constexpr,
    IN_ONE_PAGE: tl.constexpr,  # whether the cache is paged, and no tile crosses a page's end
) -> None:
    """A program takes a group of QUERIES queries, and one split of the keys that any of them sees."""
    # Causal queries with the most keys go first, so that the card's last programs are short.
    number, split = groups - 1 - tl.program_id(0) % groups, tl.program_id(0) // groups
    table_row, nth = number // tl.cdiv(sharing, QUERIES), number % tl.cdiv(sharing, QUERIES)
    query, last = table_row * sharing + nth * QUERIES, (table_row + 1) * sharing - 1
    members = tl.arange(0, QUERIES)[None, :]
    group = Group(query, last, table_row, logits + query.to(tl.int64) * logits_stride, logits_stride, members)
    low, high, all_start, all_end = visible_bounds(selection, group, 0)
    low = tl.minimum(low, high) // KEYS * KEYS
    if FILL:
        fill_unseen(group, split * FILL_TILE, low, splits * FILL_TILE)
        fill_unseen(group, high + split * FILL_TILE, decode_size(selection.length), splits * FILL_TILE)
    keys_per_split = tl.cdiv(tl.cdiv(high - low, KEYS), splits) * KEYS
    begin, end = low + split * keys_per_split, tl.minimum(low + (split + 1) * keys_per_split, high)
    # The whole tiles that every query of the group sees need no masks.
    inner_begin = tl.maximum(tl.minimum(tl.cdiv(all_start, KEYS), end // KEYS) * KEYS, begin)
    inner_end = tl.maximum(tl.minimum(all_end, end) // KEYS * KEYS, inner_begin)

    for first_head in range(0, q.H, HEADS):
        columns = tl.arange(0, QUERIES * HEADS)
        owners, heads = tl.minimum(query + columns // HEADS, last), first_head + columns % HEADS
        q_tile, factors = load_heads(q, owners, heads, 0, WIDTH, q.WIDTH).T, load_scalars(weights, owners, heads)
        # First the tiles that need masks, skipping those that no query sees. Then the inner tiles.
        first = begin
        while first < end:
            first = tl.where(first == inner_begin, inner_end, first)
            seen = tl.minimum(visible_bounds(selection, group, first)[0] // KEYS * KEYS, end)
            if FILL:
                fill_unseen(group, first, seen, FILL_TILE)
            if seen < end:
                score_tile(
                    q_tile, factors, k, k_scale, selection, group, seen, end, None, first_head, q.H, KEYS, IN_REGISTERS
                )
            first = seen + KEYS
        # Read a step ahead, the block table takes none of the pipeline's stages from the keys.
        following = load_block(selection, group, inner_begin, inner_end) if IN_ONE_PAGE else 0
        for first in range(inner_begin, inner_end, KEYS):
            block = following if IN_ONE_PAGE else None
            if IN_ONE_PAGE:
                following = load_block(selection, group, first + KEYS, inner_end)
            score_tile(
                q_tile, factors, k, k_scale, selection, group, first, None, block, first_head, q.H, KEYS, IN_REGISTERS
            )
        tl.debug_barrier()  # these stores of the logits come before the next block of heads loads and adds to them
