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
def sum_over_values(pipeline: Pipeline, step: gl.tensor, TOKENS_LAST: gl.constexpr, VARIANT: gl.constexpr) -> ValueSums:
    KP: gl.constexpr = VARIANT.KP
    VALUE_TILES: gl.constexpr = VARIANT.VP // TILE
    BY_CHANNEL: gl.constexpr = tokens_last(gl.num_warps())
    LEFT: gl.constexpr = gl.DotOperandLayout(0, BY_CHANNEL, 2)
    d_scores = gl.zeros((TILE, TILE), gl.float32, tokens_first(TILE, gl.num_warps()))
    if TOKENS_LAST:
        d_query = gl.zeros((KP, TILE), gl.float32, BY_CHANNEL)
    else:
        d_query = gl.zeros((TILE, KP), gl.float32, tokens_first(KP, gl.num_warps()))
    d_system, d_read, d_write = d_scores, d_query, d_query
    d_decay = 0.0
    for value_tile in gl.static_range(VALUE_TILES):
        use = step * VALUE_TILES + value_tile
        tiles = value_tiles(pipeline, use)
        wait_until_full(pipeline.value_ring, use)
        d_scores = warpgroup_mma(tiles.v_new, transposed(tiles.d_out), d_scores, use_acc=value_tile > 0, is_async=True)
        d_system = warpgroup_mma(tiles.v_new, transposed(tiles.dv), d_system, use_acc=value_tile > 0, is_async=True)
        state, d_state = transposed(tiles.state).load(BY_CHANNEL), transposed(tiles.d_state).load(BY_CHANNEL)
        if TOKENS_LAST:
            left, d_left = relabel(state, LEFT), relabel(d_state, LEFT)
            d_query = warpgroup_mma(left, transposed(tiles.d_out), d_query, use_acc=value_tile > 0, is_async=True)
            d_read = warpgroup_mma(left, transposed(tiles.dv), d_read, use_acc=value_tile > 0, is_async=True)
            d_write = warpgroup_mma(d_left, transposed(tiles.v_new), d_write, use_acc=value_tile > 0, is_async=True)
        else:
            d_query = warpgroup_mma(tiles.d_out, tiles.state, d_query, use_acc=value_tile > 0, is_async=True)
            d_read = warpgroup_mma(tiles.dv, tiles.state, d_read, use_acc=value_tile > 0, is_async=True)
            d_write = warpgroup_mma(tiles.v_new, tiles.d_state, d_write, use_acc=value_tile > 0, is_async=True)
        d_decay += partial_dots(widen(state), widen(d_state))
        d_scores, d_system, d_query, d_read, d_write, _, _ = warpgroup_mma_wait(
            0, deps=[d_scores, d_system, d_query, d_read, d_write, state, d_state]
        )
        release(pipeline.value_ring, use)
    return ValueSums(d_scores, d_system, d_query, d_read, d_write, gl.sum(d_decay, 1))
