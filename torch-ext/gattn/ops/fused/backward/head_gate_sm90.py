"""The gradients' consumer with one gate for each head: the gated delta rule's and Comba's.

As in the forward, the decays, the norms and beta only scale the results of matmuls (see `PairVectors`). With A and B
the gradients of the raw pairs q_i · k_j and p_i · k_j, and each factor as a column:

    dq = query ⊙ do Sᵀ + A k;    dp = read ⊙ dv Sᵀ + B k;    dk = write ⊙ v_new dSᵀ + Aᵀ q + Bᵀ p

A gate's gradient is the sum over the exponents that include it (see `common/scalar_gate/decays.py`).
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from ...common.fragments_sm90 import in_shared, in_shared_vector, indices, narrow, transposed, widen
from ...common.pairs import DIVISIBLE_BETA
from ...common.workspace import TILE
from ...utils.sharing_sm90 import unhoisted
from ..arguments import (
    BETA,
    BETA_SLOPE,
    DECAY,
    GATE_BY_A_LOG,
    GATE_SLOPE,
    KEY,
    KEY_TO_END,
    QUERY,
    QUERY_SUM,
    READ,
    READ_SUM,
    Results,
    TokenInputs,
)
from .layouts_sm90 import in_each_warp, partial_dots, row_sums, start_row_sums, tokens_first, whole_rows
from .pipeline_sm90 import KeyTiles, Pipeline, Place, WorkList, locate, release, vector, wait_until_full
from .results_sm90 import (
    carried,
    plus_earlier_heads,
    store_key_gradient,
    store_scalars,
)
from .values_sm90 import ValueSums, sum_over_values


@gluon.jit
def by_row(keys: KeyTiles, NUMBER: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    return vector(keys, NUMBER).load(gl.SliceLayout(1, LAYOUT))[:, None]


@gluon.jit
def by_column(keys: KeyTiles, NUMBER: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    return vector(keys, NUMBER).load(gl.SliceLayout(0, LAYOUT))[None, :]


@gluon.jit
def start_pairs(keys: KeyTiles) -> tuple[gl.tensor, gl.tensor]:
    """The running wgmmas for the raw pairs k_j · q_i and k_j · p_i."""
    zeros = gl.zeros((TILE, TILE), gl.float32, tokens_first(TILE, gl.num_warps()))
    return (
        warpgroup_mma(keys.keys, transposed(keys.queries), zeros, use_acc=False, is_async=True),
        warpgroup_mma(keys.keys, transposed(keys.read_keys), zeros, use_acc=False, is_async=True),
    )


@gluon.jit
def through_state(keys: KeyTiles, sums: ValueSums, inputs: TokenInputs) -> tuple[gl.tuple, gl.tuple]:
    """dq, dp and dk, and the row sums that are the gradients of their exponents. The last of those lacks beta."""
    LAYOUT: gl.constexpr = sums.d_query.type.layout
    dq = sums.d_query * (by_row(keys, QUERY, LAYOUT) * gl.exp2(by_row(keys, QUERY_SUM, LAYOUT)))
    of_queries = start_row_sums(partial_dots(dq, widen(keys.queries.load(LAYOUT))))
    dp = sums.d_read * (by_row(keys, READ, LAYOUT) * gl.exp2(by_row(keys, READ_SUM, LAYOUT)))
    key = widen(keys.keys.load(LAYOUT))
    of_reads = start_row_sums(partial_dots(dp, key if inputs.p is None else widen(keys.read_keys.load(LAYOUT))))
    of_writes = start_row_sums(partial_dots(sums.d_write, key))
    dk = sums.d_write * (by_row(keys, KEY_TO_END, LAYOUT) * by_row(keys, BETA, LAYOUT))
    return (dq, dp, dk), (of_queries, of_reads, of_writes)


@gluon.jit
def through_pairs(
    keys: KeyTiles, sums: ValueSums, query_pairs: gl.tensor, read_pairs: gl.tensor, VARIANT: gl.constexpr
) -> tuple[gl.tuple, gl.tuple, gl.shared_memory_descriptor]:
    """Aᵀ and Bᵀ, the gradients of their pairs' exponents, and row sums for dbeta (see `DIVISIBLE_BETA`)."""
    LAYOUT: gl.constexpr = sums.d_scores.type.layout
    j, i = indices(TILE, TILE, LAYOUT)
    j = unhoisted(j)
    earlier_sum, key, beta = by_row(keys, QUERY_SUM, LAYOUT), by_row(keys, KEY, LAYOUT), by_row(keys, BETA, LAYOUT)
    decays = gl.exp2(by_column(keys, QUERY_SUM, LAYOUT) - earlier_sum) * key
    d_query_pairs = gl.where(j <= i, sums.d_scores * decays * by_column(keys, QUERY, LAYOUT), 0.0)
    if VARIANT.READS_BEFORE_DECAY:
        decays = gl.exp2(by_column(keys, READ_SUM, LAYOUT) - earlier_sum) * key
    d_read_pairs = gl.where(j < i, sums.d_system * decays * by_column(keys, READ, LAYOUT), 0.0)
    of_queries, of_reads = d_query_pairs * query_pairs, d_read_pairs * read_pairs

    uses = of_queries + of_reads
    for_beta = start_row_sums(gl.where(gl.abs(beta) >= DIVISIBLE_BETA, gl.where(i == j, sums.d_system, 0.0), uses))
    if VARIANT.READS_BEFORE_DECAY:
        d_exponents: gl.tuple = (
            in_shared(transposed(narrow(of_queries * beta))),
            in_shared(transposed(narrow(of_reads * beta))),
        )
    else:
        d_exponents = (in_shared(transposed(narrow(uses * beta))),)
    return (in_shared(narrow(d_query_pairs * beta)), in_shared(narrow(d_read_pairs * beta))), d_exponents, for_beta


@gluon.jit
def gate_sums(keys: KeyTiles, of_pairs: gl.tuple, of_state: gl.tuple) -> gl.shared_memory_descriptor:
    """Row sums for dg, but for the chunk's whole decay. `of_pairs` [t, i] are summed over the tokens j before t."""
    LAYOUT: gl.constexpr = of_pairs[0].type.layout
    COLUMNS: gl.constexpr = gl.SliceLayout(0, LAYOUT)
    t, i = indices(TILE, TILE, LAYOUT)
    t = unhoisted(t)
    of_queries, of_reads = row_sums(of_state[0], COLUMNS)[None, :], row_sums(of_state[1], COLUMNS)[None, :]
    of_writes = row_sums(of_state[2], COLUMNS)[None, :] * by_column(keys, KEY_TO_END, LAYOUT)
    if len(of_pairs) == 1:
        from_gate_on = of_pairs[0] + (of_queries + of_reads)
    else:  # a read key does not see its own gate
        from_gate_on = of_pairs[0] + of_queries + gl.where(t < i, of_pairs[1] + of_reads, 0.0)
    return start_row_sums(gl.where(t <= i, from_gate_on, of_writes * by_column(keys, BETA, LAYOUT)))


@gluon.jit
def store_gate_and_beta(
    results: Results, dg: gl.tensor, d_beta: gl.tensor, keys: KeyTiles, place: Place, VARIANT: gl.constexpr
) -> None:
    TOKENS: gl.constexpr = in_each_warp(gl.num_warps())
    if VARIANT.SIGMOID_SCALE is not None:
        d_beta *= vector(keys, BETA_SLOPE).load(TOKENS)
    if results.d_A_log is not None:
        gl.store(results.d_A_log + place.tile, gl.sum(dg * vector(keys, GATE_BY_A_LOG).load(TOKENS), 0))
        dg *= vector(keys, GATE_SLOPE).load(TOKENS)
        if results.d_dt_bias is not None:
            gl.store(results.d_dt_bias + place.tile, gl.sum(dg, 0))
    store_scalars(results.dg, dg, place, VARIANT.HV)
    store_scalars(results.d_beta, d_beta, place, VARIANT.HV)


@gluon.jit
def head_gate_consumer(
    pipeline: Pipeline, work: WorkList, inputs: TokenInputs, results: Results, VARIANT: gl.constexpr
) -> None:
    GROUP: gl.constexpr = inputs.GROUP
    KP: gl.constexpr = VARIANT.KP
    PAIRS: gl.constexpr = tokens_first(TILE, gl.num_warps())
    TOKENS: gl.constexpr = in_each_warp(gl.num_warps())
    ROWS: gl.constexpr = whole_rows(gl.num_warps())
    PAIRS_FIRST: gl.constexpr = KP > TILE and (GROUP == 1 or inputs.p is None)  # else their accumulators would spill
    keys, no_pairs = pipeline.key_stage, gl.zeros((TILE, TILE), gl.float32, PAIRS)
    t, j = indices(TILE, TILE, PAIRS)
    before = in_shared(narrow(gl.where(j < t, 1.0, 0.0)))
    nothing = carried(gl.zeros((TILE, KP), gl.float32, tokens_first(KP, gl.num_warps())), GROUP)
    earlier_dq, earlier_dp, earlier_dk = nothing, nothing, nothing
    for step in tl.range(work.total * GROUP, disable_licm=True):
        sums = sum_over_values(pipeline, step, False, VARIANT)
        wait_until_full(pipeline.key_ring, step)
        if PAIRS_FIRST:
            query_pairs, read_pairs = start_pairs(keys)
        d_decay = in_shared_vector(sums.d_decay)
        gradients, of_state = through_state(keys, sums, inputs)
        dq, dp, dk = gradients
        dq, dk = plus_earlier_heads(dq, earlier_dq, GROUP), plus_earlier_heads(dk, earlier_dk, GROUP)
        if inputs.p is None:
            dk += dp
        else:
            dp = plus_earlier_heads(dp, earlier_dp, GROUP)
        if not PAIRS_FIRST:
            query_pairs, read_pairs = start_pairs(keys)
        query_pairs, read_pairs = warpgroup_mma_wait(0, deps=[query_pairs, read_pairs])
        d_pairs, d_exponents, for_beta = through_pairs(keys, sums, query_pairs, read_pairs, VARIANT)

        fence_async_shared()  # orders the stores of those tiles before the wgmmas. Triton adds the thread barrier
        of_queries = warpgroup_mma(before, transposed(d_exponents[0]), no_pairs, use_acc=False, is_async=True)
        if VARIANT.READS_BEFORE_DECAY:
            of_reads = warpgroup_mma(before, transposed(d_exponents[1]), no_pairs, use_acc=False, is_async=True)
        dq = warpgroup_mma(transposed(d_pairs[0]), keys.keys, dq, is_async=True)
        dk = warpgroup_mma(d_pairs[0], keys.queries, dk, is_async=True)
        dk = warpgroup_mma(d_pairs[1], keys.read_keys, dk, is_async=True)
        if inputs.p is None:
            dk = warpgroup_mma(transposed(d_pairs[1]), keys.keys, dk, is_async=True)
        else:
            dp = warpgroup_mma(transposed(d_pairs[1]), keys.keys, dp, is_async=True)
        if VARIANT.READS_BEFORE_DECAY:
            for_gate = gate_sums(keys, warpgroup_mma_wait(4, deps=[of_queries, of_reads]), of_state)
        else:
            for_gate = gate_sums(keys, (warpgroup_mma_wait(4, deps=[of_queries]),), of_state)

        place, beta = locate(work, step, GROUP, VARIANT.HV), vector(keys, BETA).load(TOKENS)
        dg = row_sums(for_gate, TOKENS) + vector(keys, DECAY).load(TOKENS) * gl.sum(d_decay.load(TOKENS), 0)
        d_beta, of_writes = row_sums(for_beta, TOKENS), row_sums(of_state[2], TOKENS)
        of_writes *= vector(keys, KEY_TO_END).load(TOKENS)
        d_beta = gl.where(gl.abs(beta) >= DIVISIBLE_BETA, d_beta / beta, d_beta + of_writes)
        store_gate_and_beta(results, dg, d_beta, keys, place, VARIANT)
        query, key, read_key = keys.queries.load(ROWS), keys.keys.load(ROWS), keys.read_keys.load(ROWS)
        # `deps` keeps the operands' shared memory from being reused. `release` waits for the other warpgroup's wgmmas.
        if inputs.p is None:
            dq, dk = warpgroup_mma_wait(0, deps=[dq, dk, d_pairs[0], d_pairs[1], d_exponents[0]])[:2]
        else:
            dq, dk, dp = warpgroup_mma_wait(
                0, deps=[dq, dk, dp, d_pairs[0], d_pairs[1], d_exponents[0], d_exponents[1]]
            )[:3]
        release(pipeline.key_ring, step)

        if step % GROUP == GROUP - 1:
            store_key_gradient(results.dq, dq, query, place, GROUP, VARIANT)
            store_key_gradient(results.dk, dk, key, place, GROUP, VARIANT)
            if inputs.p is not None:
                store_key_gradient(results.dp, dp, read_key, place, GROUP, VARIANT)
            earlier_dq, earlier_dp, earlier_dk = nothing, nothing, nothing
        else:
            earlier_dq, earlier_dp, earlier_dk = carried(dq, GROUP), carried(dp, GROUP), carried(dk, GROUP)
