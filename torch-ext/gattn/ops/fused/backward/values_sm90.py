"""A step's matmuls over the value channels, which every delta rule's gradients start from. No decay enters them."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from ...common.fragments_sm90 import relabel, transposed, widen
from ...common.workspace import TILE
from .layouts_sm90 import partial_dots, tokens_first, tokens_last
from .pipeline_sm90 import Pipeline, release, value_tiles, wait_until_full


class ValueSums(NamedTuple):
    """The pairs' tiles have a row for the earlier token j, and a column for the later token i."""

    d_scores: gl.tensor  # [64, 64]: v_new_j · do_i
    d_system: gl.tensor  # [64, 64]: v_new_j · dv_i, the gradient of −M
    d_query: gl.tensor  # [64, KP], or transposed for KDA, as are the next two: do Sᵀ
    d_read: gl.tensor  # dv Sᵀ
    d_write: gl.tensor  # v_new dSᵀ
    d_decay: gl.tensor  # [KP]: each key channel's sum of S ⊙ dS


@gluon.jit
def add_value_tile(
    sums: ValueSums, pipeline: Pipeline, use: gl.tensor, adds: gl.tensor, TOKENS_LAST: gl.constexpr
) -> ValueSums:
    """Unless it `adds`, the matmuls overwrite their sums. Here `d_decay` is as `partial_dots` leaves it."""
    BY_CHANNEL: gl.constexpr = tokens_last(gl.num_warps())
    LEFT: gl.constexpr = gl.DotOperandLayout(0, BY_CHANNEL, 2)
    tiles = value_tiles(pipeline, use)
    wait_until_full(pipeline.value_ring, use)
    d_scores = warpgroup_mma(tiles.v_new, transposed(tiles.d_out), sums.d_scores, use_acc=adds, is_async=True)
    d_system = warpgroup_mma(tiles.v_new, transposed(tiles.dv), sums.d_system, use_acc=adds, is_async=True)
    state, d_state = transposed(tiles.state).load(BY_CHANNEL), transposed(tiles.d_state).load(BY_CHANNEL)
    if TOKENS_LAST:
        left, d_left = relabel(state, LEFT), relabel(d_state, LEFT)
        d_query = warpgroup_mma(left, transposed(tiles.d_out), sums.d_query, use_acc=adds, is_async=True)
        d_read = warpgroup_mma(left, transposed(tiles.dv), sums.d_read, use_acc=adds, is_async=True)
        d_write = warpgroup_mma(d_left, transposed(tiles.v_new), sums.d_write, use_acc=adds, is_async=True)
    else:
        d_query = warpgroup_mma(tiles.d_out, tiles.state, sums.d_query, use_acc=adds, is_async=True)
        d_read = warpgroup_mma(tiles.dv, tiles.state, sums.d_read, use_acc=adds, is_async=True)
        d_write = warpgroup_mma(tiles.v_new, tiles.d_state, sums.d_write, use_acc=adds, is_async=True)
    d_decay = sums.d_decay + partial_dots(widen(state), widen(d_state))
    d_scores, d_system, d_query, d_read, d_write, _, _ = warpgroup_mma_wait(
        0, deps=[d_scores, d_system, d_query, d_read, d_write, state, d_state]
    )
    release(pipeline.value_ring, use)
    return ValueSums(d_scores, d_system, d_query, d_read, d_write, d_decay)


@gluon.jit
def sum_over_values(pipeline: Pipeline, step: gl.tensor, TOKENS_LAST: gl.constexpr, VARIANT: gl.constexpr) -> ValueSums:
    KP: gl.constexpr = VARIANT.KP
    VALUE_TILES: gl.constexpr = VARIANT.VP // TILE
    of_pairs = gl.zeros((TILE, TILE), gl.float32, tokens_first(TILE, gl.num_warps()))
    by_channel = gl.zeros((KP, TILE), gl.float32, tokens_last(gl.num_warps()))
    of_tokens = by_channel if TOKENS_LAST else gl.zeros((TILE, KP), gl.float32, tokens_first(KP, gl.num_warps()))
    sums = ValueSums(of_pairs, of_pairs, of_tokens, of_tokens, of_tokens, partial_dots(by_channel, by_channel))
    if VALUE_TILES <= 2:
        for value_tile in gl.static_range(VALUE_TILES):
            sums = add_value_tile(sums, pipeline, step * VALUE_TILES + value_tile, value_tile > 0, TOKENS_LAST)
    else:  # unrolled, Triton 3.9's ptxas would use no uniform register in the whole kernel, and spill
        for value_tile in range(VALUE_TILES):
            sums = add_value_tile(sums, pipeline, step * VALUE_TILES + value_tile, value_tile > 0, TOKENS_LAST)
    return ValueSums(sums.d_scores, sums.d_system, sums.d_query, sums.d_read, sums.d_write, gl.sum(sums.d_decay, 1))
