"""Sparse attention's forward in portable Triton, and the choice between it and Hopper's kernels.

`attend_kernel` is FlashAttention's online softmax over gathered keys. All heads share the keys, so the heads are the
rows of its matmuls. A program takes one query of q [Q, H, D] and a block of its heads, and loops over tiles of the
query's keys. It writes out [Q, H, value_dim] and lse [Q, H].

With too few queries to fill the card it uses split-KV: each query's keys are divided among several programs, and
`merge_kernel` combines their partial results by their lse.
"""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...utils.card import current_card
from ...utils.hopper import gluon_for_hopper
from ...utils.invariance import is_batch_invariant
from ...utils.launch import launch
from ...utils.replay import Growing
from ...utils.stage import Stage, portable
from ...utils.tiles import LOG2_E, dense, power_of_two, to_operand
from ..common.arguments import MAX_KEYS, Attention, count_positions
from ..common.cache import KeySelection, encode_size, selection_of
from ..common.heads import Heads, heads_of
from ..common.keys import (
    Keys,
    keys_of,
    load_keys,
    load_tiles,
    loop_bounds,
    prefetch_indices,
    scaled,
    step_rows,
    store_tiles,
    transposed,
    zero_tiles,
)
from ..common.softmax import NO_LOGIT, add_sink, reciprocal, softmax_step, store_lse
from ..common.tiling import (
    Tiling,
    add_pv_matmul,
    always,
    copies_straight,
    has_fp32,
    head_operands,
    qk_matmul,
    supports_pipeline_hints,
)
from . import hopper

MOST_SPLITS = 64
FEWEST_KEYS = 128  # in a split. With fewer, writing and merging its result costs more than it saves.
MERGE_TILE = 8192
MANY_WAVES = 8  # beside these, a last one that is partly empty counts for little


def choose_tiling(q: Tensor, keys: Keys) -> Tiling:
    heads = q.shape[1]
    if has_fp32(q, keys):
        return Tiling(16, 16, warps=4, stages=1)
    if not copies_straight(q, keys):
        return Tiling(16, 32, warps=4)
    # With few heads or a lone query the gather is the limit. Two programs on an SM, with one key buffer each, then do
    # better than one with two buffers.
    if heads <= 16 or hopper.is_lone(q) or not supports_pipeline_hints():
        return current_card().first_fitting((93, Tiling(16, 64, warps=4)), (0, Tiling(16, 32, warps=4)))
    return Tiling(32 if heads <= 32 else 64, 64, warps=8, pipeline_hints=True, transposed=heads <= 32)


def launch_portable(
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
    launch(attend_kernel, len(q.data) * triton.cdiv(q.H.value, tiling.heads) * splits)(
        q,
        keys.with_column_block(tiling.column_block),
        selection,
        sink,
        scale,
        out,
        lse,
        splits,
        SPLIT=splits > 1,
        **tiling.options(),
    )


FORWARD: Stage[tuple[Callable[..., None], Tiling]] = Stage(
    "Sparse attention's forward",
    gluon_for_hopper(lambda q, *_: (hopper.attend, hopper.choose_tiling(q.data)), hopper.unmet_need),
    portable(lambda q, keys, *_: (launch_portable, choose_tiling(q.data, keys))),
)


def count_resident(tiling: Tiling) -> int:
    """The programs of a wave."""
    return current_card().multiprocessors * max(8 // tiling.warps, 1)


def has_long_lists(x: Attention) -> bool:
    """Whether a wave is likely to outlast two more launches."""
    return x.indices is None or x.indices.shape[1] >= 8 * FEWEST_KEYS


def count_splits(x: Attention, tiling: Tiling) -> tuple[int, int]:
    """This call's splits, and the most that a longer cache would give. The latter chooses the compiled variants."""
    if is_batch_invariant():
        return 1, 1
    work_tiles = x.q.shape[0] * triton.cdiv(x.q.shape[1], tiling.heads)
    most = max(min(count_resident(tiling) // max(work_tiles, 1), MOST_SPLITS), 1)
    topk = 0 if x.indices is None else x.indices.shape[1]
    if x.starts is None:
        splits = min(most, max(triton.cdiv(topk, FEWEST_KEYS), 1))
        return splits, splits
    return min(most, max(triton.cdiv(topk + count_positions(x.kv, x.block_table), FEWEST_KEYS), 2)), most


def growing_cache(x: Attention) -> Growing | None:
    """For a cache [N, D], or [B, N, D] with a page for each row, as transformers' decode steps pass it."""
    caches, length = [x.kv] if x.k_rope is None else [x.kv, x.k_rope], x.kv.shape[-2]
    is_one_page = x.kv.ndim == 2 if x.block_table is None else x.block_table.shape[1] == 1
    if x.kv.dtype == torch.uint8 or not is_one_page or not 1 < length < MAX_KEYS // 2:
        return None
    topk = 0 if x.indices is None else x.indices.shape[1]
    splits = None if x.starts is None else min(triton.cdiv(topk + length, FEWEST_KEYS), MOST_SPLITS)
    is_dense = all(each.stride() == (length * each.shape[-1], each.shape[-1], 1)[-each.ndim :] for each in caches)
    return Growing(caches, encode_size(length), splits) if is_dense else None


def count_in_whole_waves(queries: int, heads: int, tiling: Tiling) -> int:
    """The queries before a last wave that would be at most half full. That one is split, in a launch of its own."""
    head_blocks = triton.cdiv(heads, tiling.heads)
    waves, left = divmod(queries * head_blocks, count_resident(tiling))
    if is_batch_invariant() or not 0 < waves < MANY_WAVES or not 0 < 2 * left <= count_resident(tiling):
        return queries
    return waves * count_resident(tiling) // head_blocks or queries


def attend(x: Attention, out: Tensor, lse: Tensor) -> None:
    """Write out [Q, H, value_dim] and lse [Q, H]."""
    keys = keys_of(x.kv, x.k_rope, x.block_table)
    q, (queries, heads, _) = heads_of(x.q), x.q.shape
    launcher, tiling = FORWARD.choose(q, keys, x.scale, x.value_dim)
    if (whole := count_in_whole_waves(queries, heads, tiling)) < queries and has_long_lists(x):
        for part in (slice(whole), slice(whole, None)):
            given = {name: getattr(x, name) for name in ("q", "indices", "starts", "ends", "block_table")}
            attend(x._replace(**{name: y[part] for name, y in given.items() if y is not None}), out[part], lse[part])
        return
    selection = selection_of(x.kv, x.indices, x.starts, x.ends, x.block_table)
    splits, most_splits = count_splits(x, tiling)
    split_out, split_lse = out, lse
    if splits > 1:
        split_out, split_lse = (
            lse.new_empty(queries * splits, heads, x.value_dim),
            lse.new_empty(queries * splits, heads),
        )
    launcher(q, keys, selection, dense(x.sink), x.scale, heads_of(split_out), split_lse, splits, tiling)
    if splits > 1:
        most = next(size for size in (4, 16, MOST_SPLITS) if most_splits <= size)
        columns = min(power_of_two(x.value_dim), MERGE_TILE // most)
        launch(merge_kernel, queries * heads, triton.cdiv(x.value_dim, columns))(
            split_out, split_lse, out, lse, splits, heads, x.value_dim, most, columns
        )


@triton.jit(do_not_specialize=["splits"])
def attend_kernel(
    q: Heads,
    keys: Keys,
    selection: KeySelection,
    sink: tl.tensor,
    scale: tl.tensor,
    out: Heads,
    lse: tl.tensor,
    splits: tl.tensor,
    SPLIT: tl.constexpr,
    HEADS: tl.constexpr,
    KEYS: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    PIPELINE_HINTS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    dtype: tl.constexpr = q.data.dtype.element_ty
    out_row = tl.program_id(0) // tl.cdiv(q.H, HEADS)
    heads = tl.program_id(0) % tl.cdiv(q.H, HEADS) * HEADS + tl.arange(0, HEADS)
    query, split = out_row // splits, out_row % splits
    q_tiles = head_operands(load_tiles(q, keys, query, heads, dtype), TRANSPOSED)
    bounds = loop_bounds(selection, query, KEYS, TRIM=not SPLIT)
    offsets = tl.arange(0, KEYS)

    # The online softmax's running maximum and sum, and the unnormalised output. Only the first split counts the sink.
    largest, denominator = add_sink(sink, heads, (heads < q.H) & (split == 0), tl.full((HEADS,), NO_LOGIT, tl.float32))
    total = zero_tiles(out, keys, HEADS)

    steps_per_split = tl.cdiv(bounds.steps, splits)
    begin, stop = (
        (split * steps_per_split, tl.minimum((split + 1) * steps_per_split, bounds.steps))
        if SPLIT
        else (0, bounds.steps)
    )
    indices = prefetch_indices(selection, query, begin, offsets)
    for step in tl.range(begin, stop, num_stages=STAGES):
        rows = step_rows(selection, query, bounds, step, indices, offsets)
        indices = prefetch_indices(selection, query, step + 1, offsets)
        k = load_keys(keys, rows, dtype)
        k_columns = transposed(k)
        if always(step < stop, PIPELINE_HINTS):
            logits = qk_matmul(q_tiles, k_columns, step != stop, PIPELINE_HINTS, TRANSPOSED) * (scale * LOG2_E)
            largest, denominator, weights, decay = softmax_step(logits, rows, largest, denominator)
            total = scaled(total, decay[:, None])
            total = add_pv_matmul(total, to_operand(weights, dtype), k, TRANSPOSED)

    store_tiles(out, keys, out_row, heads, scaled(total, reciprocal(denominator)[:, None]))
    store_lse(lse, out_row, heads, q.H, largest, denominator)


@triton.jit(do_not_specialize=["splits"])
def merge_kernel(
    split_out: tl.tensor,
    split_lse: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    splits: tl.tensor,
    H: tl.constexpr,
    V: tl.constexpr,
    SPLITS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Combine the splits: out = Σ_split softmax(split_lse) split_out, for one query, head and block of columns."""
    row, split_ids = tl.program_id(0), tl.arange(0, SPLITS)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    rows = (row // H * splits + split_ids) * H + row % H
    logits = tl.load(split_lse + rows, mask=split_ids < splits, other=-float("inf"))
    mask = (split_ids < splits)[:, None] & (columns < V)[None, :]
    tile = tl.load(split_out + rows[:, None] * V + columns[None, :], mask=mask, other=0.0)
    largest = tl.maximum(tl.max(logits), NO_LOGIT)
    weights = tl.where(logits == largest, 1.0, tl.exp(logits - largest))  # a sink can make them infinite
    denominator = tl.sum(weights)
    merged = tl.sum(tile * weights[:, None], 0) * reciprocal(denominator)
    tl.store(out + row * V + columns, merged.to(out.dtype.element_ty), mask=columns < V)
    tl.store(lse + row, largest + tl.log(denominator), mask=tl.program_id(1) == 0)
