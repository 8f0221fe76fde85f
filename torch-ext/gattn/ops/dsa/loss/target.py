"""The kernel for the target of the indexer's loss: the attention's probability of each top-k key, summed over heads.

A program takes one query of q [Q, H, D], and writes its row of fp32 [Q, topk]. For each block of heads it loops over
tiles of gathered keys and recomputes QKᵀ. If the attention's lse is not given, an earlier pass over the keys finds it.

Under a given lse, a sink or a range may leave all of a query's probabilities too small for fp32. The target is
normalised, so `rescale_target_kernel` computes such rows again, relative to their largest probability.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...utils.card import current_card
from ...utils.hopper import gluon_for_hopper
from ...utils.launch import launch
from ...utils.stage import Stage, portable
from ...utils.tiles import LOG2_E, dense, side
from ..attention import hopper
from ..common.cache import KeySelection, below, decode_size, find_topk_length, load_indices, selection_of
from ..common.heads import Heads, heads_of
from ..common.keys import Keys, keys_of, load_keys, load_tiles, prefetch_indices, transposed
from ..common.softmax import NO_LOGIT, softmax_step
from ..common.tiling import Tiling, always, copies_straight, has_fp32, head_operands, qk_matmul, supports_pipeline_hints

TINY_MASS = tl.constexpr(2.0**-100)  # beside a larger one, what underflows counts for nothing


def choose_tiling(q: Tensor, keys: Keys) -> Tiling:
    if has_fp32(q, keys):
        return Tiling(16, 16, warps=4, stages=1)
    if not copies_straight(q, keys):
        return Tiling(16, 32, warps=4)
    if q.shape[1] <= 16 or not supports_pipeline_hints():
        return current_card().first_fitting((91, Tiling(16, 64, warps=4)), (0, Tiling(16, 32, warps=4)))
    return Tiling(min(side(q.shape[1]), 64), 64, warps=4, pipeline_hints=True, transposed=True)


def attention_mass(
    q: Tensor, kv: Tensor, k_rope: Tensor | None, indices: Tensor, lse: Tensor | None, scale: float
) -> Tensor:
    """The summed probabilities in fp32, in the shape of `indices`. Without `lse`, the softmax is over these keys."""
    mass = q.new_zeros(indices.shape, dtype=torch.float32)
    x = Target(heads_of(q), keys_of(kv, k_rope), selection_of(kv, indices), dense(lse), scale, mass)
    TARGET.choose(x)(x)
    if lse is not None:
        launch(rescale_target_kernel, len(q))(*x._replace(keys=x.keys.with_column_block(128)), num_stages=1)
    return mass


class Target(NamedTuple):
    """The kernels' first arguments."""

    q: Heads
    keys: Keys
    selection: KeySelection
    lse: Tensor | None
    scale: float
    mass: Tensor  # zeros


def in_triton(x: Target) -> None:
    tiling = choose_tiling(x.q.data, x.keys)
    launch(target_kernel, len(x.mass))(
        *x._replace(keys=x.keys.with_column_block(tiling.column_block)), **tiling.options()
    )


def in_gluon(x: Target) -> None:
    from .target_sm90 import target_sm90_kernel

    queries = len(x.mass)
    topk_lengths = hopper.find_topk_lengths(x.selection)
    launch(target_sm90_kernel, min(queries, current_card().multiprocessors))(*x, topk_lengths, queries, maxnreg=168)


def unmet_gluon_need(x: Target) -> str | None:
    if x.lse is None or not 64 < x.q.H.value <= 128:
        return "the lse, and 65 to 128 heads"
    return hopper.unmet_need(x.q, x.keys, x.scale, x.keys.main.WIDTH.value)


TARGET = Stage(
    "The loss's target", gluon_for_hopper(lambda x: in_gluon, unmet_gluon_need), portable(lambda x: in_triton)
)


@triton.jit
def target_kernel(
    q: Heads,
    keys: Keys,
    selection: KeySelection,
    lse: tl.tensor,
    scale: tl.tensor,
    mass: tl.tensor,
    HEADS: tl.constexpr,
    KEYS: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    PIPELINE_HINTS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    query = tl.program_id(0).to(tl.int64)
    dtype: tl.constexpr = q.data.dtype.element_ty
    steps = tl.cdiv(find_topk_length(selection, query), KEYS)
    offsets = tl.arange(0, KEYS)
    for first_head in range(0, q.H, HEADS):
        heads = first_head + tl.arange(0, HEADS)
        q_tiles = head_operands(load_tiles(q, keys, query, heads, dtype), TRANSPOSED)
        # The log of each head's denominator, in base 2.
        if lse is None:
            largest, total = tl.full((HEADS,), NO_LOGIT, tl.float32), tl.zeros((HEADS,), tl.float32)
            indices = prefetch_indices(selection, query, 0, offsets)
            for step in tl.range(steps, num_stages=STAGES):
                rows = below(indices, decode_size(selection.length))
                indices = prefetch_indices(selection, query, step + 1, offsets)
                k_columns = transposed(load_keys(keys, rows, dtype))
                if always(step < steps, PIPELINE_HINTS):
                    logits = qk_matmul(q_tiles, k_columns, True, False, TRANSPOSED) * (scale * LOG2_E)
                    largest, total, _, _ = softmax_step(logits, rows, largest, total)
            shift = largest + tl.log2(total)
        else:
            shift = tl.load(lse + query * q.H + heads, mask=heads < q.H).to(tl.float32) * LOG2_E
        shift = tl.where(heads < q.H, shift, float("inf"))

        indices = prefetch_indices(selection, query, 0, offsets)
        for step in tl.range(steps, num_stages=STAGES):
            rows = below(indices, decode_size(selection.length))
            indices = prefetch_indices(selection, query, step + 1, offsets)
            k_columns = transposed(load_keys(keys, rows, dtype))
            if always(step < steps, PIPELINE_HINTS):
                logits = qk_matmul(q_tiles, k_columns, True, False, TRANSPOSED) * (scale * LOG2_E)
                probabilities = tl.exp2(logits - shift[:, None])
                # Only this program adds here, a block of heads at a time, so the order is fixed.
                pointers = mass + query * selection.indices.size + step * KEYS + offsets
                tl.atomic_add(pointers, tl.sum(probabilities, 0), mask=rows >= 0, sem="relaxed")
        tl.debug_barrier()  # this block of heads' atomic adds come before the next block's


@triton.jit
def log2_probabilities(
    q: Heads,
    keys: Keys,
    lse: tl.tensor,
    scale: tl.tensor,
    query: tl.tensor,
    heads: tl.tensor,
    rows: tl.tensor,
) -> tl.tensor:
    """[heads, keys], with −inf for the missing ones."""
    dtype: tl.constexpr = q.data.dtype.element_ty
    q_tiles, k_columns = load_tiles(q, keys, query, heads, dtype), transposed(load_keys(keys, rows, dtype))
    normaliser = tl.load(lse + query * q.H + heads, mask=heads < q.H, other=float("inf")).to(tl.float32)
    exponents = (qk_matmul(q_tiles, k_columns, True, False, False) * scale - normaliser[:, None]) * LOG2_E
    return tl.where((rows >= 0)[None, :], exponents, -float("inf"))


@triton.jit
def rescale_target_kernel(
    q: Heads, keys: Keys, selection: KeySelection, lse: tl.tensor, scale: tl.tensor, mass: tl.tensor
) -> None:
    """Nearly every program ends after one load, so the rest is written to be short rather than fast."""
    query, topk = tl.program_id(0).to(tl.int64), selection.indices.size
    mass += query * topk
    checked, is_tiny = 0, True
    while is_tiny & (checked < topk):
        positions = checked + tl.arange(0, 512)
        is_tiny = tl.min((tl.load(mass + positions, mask=positions < topk, other=0.0) < TINY_MASS).to(tl.int32)) > 0
        checked += 512
    if is_tiny:
        tile, largest, topk_length = tl.arange(0, 16), NO_LOGIT, find_topk_length(selection, query)
        for first in range(0, topk_length, 16):
            rows = load_indices(selection, query, first + tile)
            for head in range(0, q.H, 16):
                largest = tl.maximum(largest, tl.max(log2_probabilities(q, keys, lse, scale, query, head + tile, rows)))
        for first in range(0, topk_length, 16):
            rows, total = load_indices(selection, query, first + tile), tl.zeros((16,), tl.float32)
            for head in range(0, q.H, 16):
                total += tl.sum(tl.exp2(log2_probabilities(q, keys, lse, scale, query, head + tile, rows) - largest), 0)
            tl.store(mass + first + tile, total, mask=rows >= 0)
