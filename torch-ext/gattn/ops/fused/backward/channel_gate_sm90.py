"""The gradients' consumer with a gate for each key channel: KDA's. Its tiles are [channels, tokens].

A decay differs from channel to channel, so it can't scale the result of a matmul. `sub_chunks_sm90.py` has that work.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...common.copies_sm90 import load_scalar
from ...common.fragments_sm90 import (
    in_shared,
    in_shared_vector,
    indices,
    narrow,
    relabel,
    transposed,
    widen,
)
from ...common.gate import gate_argument, log_gate_backward, sigmoid_slope
from ...common.pairs import DIVISIBLE_BETA
from ...common.workspace import TILE
from ...utils.tiles import Strided, token_pointers
from ..arguments import Results, TokenInputs
from .layouts_sm90 import in_each_warp, row_sums, start_row_sums, tokens_last, whole_rows
from .pipeline_sm90 import KeyTiles, Pipeline, Place, WorkList, locate, release, vector, wait_until_full
from .results_sm90 import (
    carried,
    plus_earlier_heads,
    row_places,
    store_key_gradient,
    store_scalars,
)
from .sub_chunks_sm90 import (
    PairGradients,
    between_sub_chunks,
    block_layout,
    in_sub_chunks,
    new_level_tables,
    within_sub_chunks,
)
from .values_sm90 import ValueSums, sum_over_values

READ, WRITE, QUERY = map(gl.constexpr, range(3))  # `CompactTerms.factors`
# A small beta's gradient is the sum over its uses, divided by it. So it is raised to this, which no result notices.
LEAST_BETA = gl.constexpr(2.0**-60)


@gluon.jit
def by_token(x: gl.tensor, numbers: gl.shared_memory_descriptor) -> gl.tuple:
    """x [KP, 64] times a factor for each token, in sub-chunks. In fp32 they would spill."""
    return in_sub_chunks(narrow(x * numbers.load(gl.SliceLayout(0, tokens_last(gl.num_warps())))[None, :]))


@gluon.jit
def load_write(keys: KeyTiles, LAYOUT: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """beta, raised to LEAST_BETA, and 1 / |k|."""
    k_norm = -vector(keys, READ).load(LAYOUT)
    beta = vector(keys, WRITE).load(LAYOUT) / k_norm
    return gl.where(gl.abs(beta) < LEAST_BETA, LEAST_BETA, beta), k_norm


@gluon.jit
def pair_gradients(
    keys: KeyTiles, sums: ValueSums
) -> tuple[PairGradients, gl.shared_memory_descriptor, gl.shared_memory_descriptor]:
    """With them, row sums for dv · v_new, and each token's beta / |k|."""
    LAYOUT: gl.constexpr = sums.d_scores.type.layout
    j, i = indices(TILE, TILE, LAYOUT)
    beta, k_norm = load_write(keys, gl.SliceLayout(1, LAYOUT))
    write = beta * k_norm
    of_queries = sums.d_scores * vector(keys, QUERY).load(gl.SliceLayout(0, LAYOUT))[None, :] * write[:, None]
    of_keys = sums.d_system * vector(keys, READ).load(gl.SliceLayout(0, LAYOUT))[None, :] * write[:, None]
    dv_dot_v_new = start_row_sums(gl.where(i == j, sums.d_system, 0.0))
    return (
        PairGradients(in_shared(narrow(of_queries)), in_shared(narrow(of_keys))),
        dv_dot_v_new,
        in_shared_vector(write),
    )


@gluon.jit
def beta_gradient(
    keys: KeyTiles, dv_dot_v_new: gl.shared_memory_descriptor, beta_uses: gl.tensor, count: gl.tensor
) -> gl.tensor:
    """See `DIVISIBLE_BETA`. Every warp takes the same branch."""
    TOKENS: gl.constexpr = in_each_warp(gl.num_warps())
    beta, times_beta = load_write(keys, TOKENS)[0], row_sums(dv_dot_v_new, TOKENS)
    is_small = (gl.abs(beta) < DIVISIBLE_BETA) & (gl.arange(0, TILE, TOKENS) < count)
    if gl.max(is_small.to(gl.int32), 0) != 0:
        times_beta = gl.where(is_small, gl.convert_layout(gl.sum(widen(beta_uses), 0), TOKENS), times_beta)
    return times_beta / beta


@gluon.jit
def load_raw_gate(g: Strided, place: Place, VARIANT: gl.constexpr) -> gl.tensor:
    offsets, mask = row_places(
        place.count, g.token_stride, whole_rows(gl.num_warps(), g.data.dtype.element_ty), VARIANT
    )
    return gl.load(token_pointers(g, place.batch, place.first, place.head) + offsets, mask, 0.0)


@gluon.jit
def gate_of(raw: gl.tensor, inputs: TokenInputs, head: gl.tensor, K: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    channels = gl.arange(0, raw.shape[1], gl.SliceLayout(0, raw.type.layout))[None, :]
    return gate_argument(raw, inputs.A_log, inputs.dt_bias, head, channels, K)


@gluon.jit
def store_gate_gradient(
    results: Results, dg: gl.tensor, fused: gl.tuple, inputs: TokenInputs, place: Place, VARIANT: gl.constexpr
) -> None:
    K: gl.constexpr = VARIANT.K
    ROWS: gl.constexpr = whole_rows(gl.num_warps(), results.dg.dtype.element_ty)
    dg = gl.convert_layout(transposed(dg), ROWS)
    offsets, mask = row_places(place.count, VARIANT.HV * K, ROWS, VARIANT)
    if inputs.g is not None:
        x, rate = fused
        channels = indices(TILE, VARIANT.KP, ROWS)[1]
        dg, d_log_rate = log_gate_backward(gl.where(mask, dg, 0.0), x, rate, inputs.lower_bound)
        if inputs.A_log is not None:
            gl.store(results.d_A_log + place.tile, gl.sum(gl.sum(d_log_rate, 1), 0))
        if inputs.dt_bias is not None:
            gl.store(results.d_dt_bias + place.tile * K + channels, gl.sum(dg, 0)[None, :], channels < K)
    gl.store(results.dg + (place.token * VARIANT.HV + place.head) * K + offsets, dg, mask)


@gluon.jit
def channel_gate_consumer(
    pipeline: Pipeline, work: WorkList, inputs: TokenInputs, results: Results, VARIANT: gl.constexpr
) -> None:
    GROUP: gl.constexpr = inputs.GROUP
    KP: gl.constexpr = VARIANT.KP
    ROWS: gl.constexpr = whole_rows(gl.num_warps())
    TOKENS: gl.constexpr = in_each_warp(gl.num_warps())
    keys, nothing = pipeline.key_stage, carried(gl.zeros((KP, TILE), gl.float32, tokens_last(gl.num_warps())), GROUP)
    earlier_dq, earlier_dk, tables = nothing, nothing, new_level_tables()
    for step in tl.range(work.total * GROUP, disable_licm=True):
        sums = sum_over_values(pipeline, step, True, VARIANT)
        wait_until_full(pipeline.key_ring, step)
        d_pairs, dv_dot_v_new, write = pair_gradients(keys, sums)
        d_query, d_read = by_token(sums.d_query, vector(keys, QUERY)), by_token(sums.d_read, vector(keys, READ))
        d_decay = relabel(sums.d_decay, gl.SliceLayout(1, block_layout(gl.num_warps())))
        far = between_sub_chunks(keys, d_pairs, d_query, d_read, by_token(sums.d_write, write), d_decay)

        place = locate(work, step, GROUP, VARIANT.HV)
        raw_gate = 0.0 if inputs.g is None else load_raw_gate(inputs.g, place, VARIANT)
        raw_beta: gl.tensor = 0.0 if inputs.beta is None else load_scalar(inputs.beta, place, TOKENS)
        dq, dk, dg, beta_uses = within_sub_chunks(keys, d_pairs, tables, far)
        dq, dk = plus_earlier_heads(dq, earlier_dq, GROUP), plus_earlier_heads(dk, earlier_dk, GROUP)

        place = locate(work, step, GROUP, VARIANT.HV)
        # Before the release: the loads of its parameters would wait behind the next keys' cp.asyncs.
        fused_gate = () if inputs.g is None else gate_of(raw_gate, inputs, place.head, VARIANT.K)
        d_beta = beta_gradient(keys, dv_dot_v_new, beta_uses, place.count)
        query, key = keys.queries.load(ROWS), keys.keys.load(ROWS)
        release(pipeline.key_ring, step)
        store_gate_gradient(results, dg, fused_gate, inputs, place, VARIANT)
        if inputs.beta is not None:
            d_beta *= sigmoid_slope(raw_beta.to(gl.float32), VARIANT.SIGMOID_SCALE)
        store_scalars(results.d_beta, d_beta, place, VARIANT.HV)
        if step % GROUP == GROUP - 1:
            store_key_gradient(results.dq, transposed(dq), query, place, GROUP, VARIANT)
            store_key_gradient(results.dk, transposed(dk), key, place, GROUP, VARIANT)
            earlier_dq, earlier_dk = nothing, nothing
        else:
            earlier_dq, earlier_dk = carried(dq, GROUP), carried(dk, GROUP)
