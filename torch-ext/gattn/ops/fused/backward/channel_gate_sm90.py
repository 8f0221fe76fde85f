"""The gradients' consumer with a gate for each key channel: KDA's.

It goes back through each decay of `kda/levels.py`: to the chunk's end, from its start, and the six levels. With a
level's part A of the gradient of the raw query pairs, B of the key pairs, and q and k decayed by E = 2^(span g):

    d_queries = A k;    d_keys = Aᵀ q + (B + Bᵀ) k
    dq += E ⊙ d_queries;    dk += E ⊙ d_keys;    dg += spanᵀ (q ⊙ d_queries + k ⊙ d_keys)

Tiles are [channels, tokens]. The decayed q and k are then left operands, and stay in registers. Only the 64 × 64
matrices go through shared memory, and the warpgroups share them.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from ...common.fragments_sm90 import (
    in_shared,
    in_shared_vector,
    indices,
    multiply,
    multiply_add,
    narrow,
    relabel,
    span,
    transposed,
    widen,
    with_type,
)
from ...common.gate import gate_argument, load_beta, log_gate_backward
from ...common.pairs import DIVISIBLE_BETA
from ...common.workspace import TILE
from ...utils.sharing_sm90 import SHARED, unhoisted
from ...utils.tiles import token_pointers
from ..arguments import Results, TokenInputs
from .layouts_sm90 import in_each_warp, row_sums, start_row_sums, tokens_first, tokens_last, whole_rows
from .pipeline_sm90 import KeyTiles, Pipeline, Place, WorkList, channel_decays, locate, release, vector, wait_until_full
from .results_sm90 import (
    carried,
    plus_earlier_heads,
    row_places,
    scalar_pointers,
    store_beta_gradient,
    store_key_gradient,
)
from .values_sm90 import ValueSums, sum_over_values

LEVELS = gl.constexpr(6)
READ, WRITE, QUERY = map(gl.constexpr, range(3))  # `CompactTerms.factors`
# A span's fp16 one, read as bf16. One tile serves both matmuls, and dg is summed at this scale.
ONE_AS_BF16 = gl.constexpr(2.0**-7)
# A small beta's gradient is the sum over its uses, divided by it. So it is raised to this, which no result notices.
LEAST_BETA = gl.constexpr(2.0**-60)


@gluon.jit
def pair_indices() -> tuple[gl.tensor, gl.tensor]:
    rows, columns = indices(TILE, TILE, tokens_first(TILE, gl.num_warps()))
    OWN: gl.constexpr = 7 if gl.num_warps() == 4 else 7 + 32  # the bits that differ between threads
    return unhoisted(rows), unhoisted(columns & OWN) + (columns & ~OWN)


@gluon.jit
def kept_if(x: gl.tensor, numbers: gl.tensor, mask: gl.tensor, wanted: gl.tensor) -> gl.tensor:
    """A 16-bit x where numbers & mask == wanted, and else 0. A register's two numbers differ only in their last bit."""
    return gl.inline_asm_elementwise(
        """{ .reg .b32 bits;
        mul.lo.u32 bits, $2, 0x10001;
        xor.b32 bits, bits, 0x10000;
        and.b32 bits, bits, $4;
        set.eq.u32.f16x2 bits, bits, $6;
        and.b32 $0, $1, bits; }""",
        "=r,r,r,r,r,r,r,r",
        [x, numbers, mask * 0x10001, wanted * 0x10001],
        x.dtype,
        True,
        2,
    )


@gluon.jit
def of_level(pairs: gl.tensor, level: gl.tensor) -> gl.tensor:
    """The pairs that a level separates, in both triangles."""
    rows, columns = pair_indices()
    return kept_if(pairs, rows ^ columns, TILE - (1 << level), 1 << level)


@gluon.jit
def level_span(level: gl.tensor) -> gl.tensor:
    token, gate = pair_indices()
    return span(token, (token & ~(1 << level)) | ((1 << level) - 1), gate)


@gluon.jit
def as_left(x: gl.tensor) -> gl.tensor:
    return relabel(x, gl.DotOperandLayout(0, tokens_last(gl.num_warps()), 2))


@gluon.jit
def by_token(numbers: gl.shared_memory_descriptor) -> gl.tensor:
    return numbers.load(gl.SliceLayout(0, tokens_last(gl.num_warps())))[None, :]


@gluon.jit
def by_channel(tile: gl.shared_memory_descriptor) -> gl.tensor:
    return transposed(tile).load(tokens_last(gl.num_warps()))


@gluon.jit
def in_channel_pairs(x: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """A thread's two rows."""
    KP: gl.constexpr = x.shape[0]
    return gl.split(x.reshape(KP // 16, 2, 8, TILE).permute(0, 2, 3, 1).reshape(KP // 2, TILE, 2))


@gluon.jit
def pair_gradients(keys: KeyTiles, sums: ValueSums, beta: gl.tensor) -> gl.tuple:
    """Aᵀ and Bᵀ without their diagonals, then that of A, dv · v_new, and beta / |k|. All in shared memory."""
    LAYOUT: gl.constexpr = sums.d_scores.type.layout
    j, i = pair_indices()
    write = -beta * vector(keys, READ).load(gl.SliceLayout(1, LAYOUT))
    of_queries = sums.d_scores * vector(keys, QUERY).load(gl.SliceLayout(0, LAYOUT))[None, :] * write[:, None]
    of_keys = sums.d_system * vector(keys, READ).load(gl.SliceLayout(0, LAYOUT))[None, :] * write[:, None]
    return (
        in_shared(narrow(gl.where(j < i, of_queries, 0.0))),
        in_shared(narrow(gl.where(j < i, of_keys, 0.0))),
        start_row_sums(gl.where(j == i, of_queries, 0.0)),
        start_row_sums(gl.where(j == i, sums.d_system, 0.0)),
        in_shared_vector(write),
    )


@gluon.jit
def through_levels(
    keys: KeyTiles,
    d_query_pairs: gl.shared_memory_descriptor,
    d_key_pairs: gl.shared_memory_descriptor,
    spans: gl.shared_memory_descriptor,
    dq: gl.tensor,
    dk: gl.tensor,
    dg: gl.tensor,
    d_exponent: gl.tensor,
    beta_uses: gl.tensor,
) -> tuple[gl.tensor, gl.tensor, gl.tensor, gl.tensor]:
    """Level l's span is spans[l % 2]. The other one is that of `d_exponent`, whose matmul runs beside the next level."""
    PAIRS: gl.constexpr = tokens_first(TILE, gl.num_warps())
    LAYOUT: gl.constexpr = tokens_last(gl.num_warps())
    for_queries = gl.allocate_shared_memory(gl.bfloat16, (TILE, TILE), SHARED)
    for_keys = gl.allocate_shared_memory(gl.bfloat16, (TILE, TILE), SHARED)
    zeros = gl.zeros_like(dq)
    for level in tl.range(LEVELS, disable_licm=True):
        earlier_span = spans.index(1 - level % 2)
        fence_async_shared()  # orders the store of the span before the wgmmas
        tl.debug_barrier()  # and both warpgroups' last wgmmas on the level's pairs before the stores below
        exponents = warpgroup_mma(
            transposed(keys.gates), transposed(spans.index(level % 2)), zeros, use_acc=False, is_async=True
        )
        operand = as_left(d_exponent)
        dg = warpgroup_mma(operand, with_type(earlier_span, gl.bfloat16), dg, is_async=True)
        for_queries.store(of_level(d_query_pairs.load(PAIRS), level))
        for_keys.store(of_level(d_key_pairs.load(PAIRS) + transposed(d_key_pairs).load(PAIRS), level))
        query, key = by_channel(keys.queries), by_channel(keys.keys)
        decay = narrow(gl.exp2(warpgroup_mma_wait(1, deps=[exponents])))
        query, key = as_left(multiply(query, decay)), as_left(multiply(key, decay))
        dg, _ = warpgroup_mma_wait(0, deps=[dg, operand])

        fence_async_shared()  # orders the stores of the level's pairs before the wgmmas
        tl.debug_barrier()  # and both warpgroups' wgmmas on the earlier span before the store over it
        d_queries = warpgroup_mma(key, for_queries, zeros, use_acc=False, is_async=True)
        d_keys = warpgroup_mma(query, transposed(for_queries), zeros, use_acc=False, is_async=True)
        d_keys = warpgroup_mma(key, for_keys, d_keys, is_async=True)
        d_queries = warpgroup_mma_wait(2, deps=[d_queries])
        dq += widen(decay) * d_queries
        d_queries = narrow(d_queries)
        earlier_span.store(level_span(level + 1))
        d_keys, query, key = warpgroup_mma_wait(0, deps=[d_keys, query, key, for_queries, for_keys])[:3]
        dk += widen(decay) * d_keys
        d_exponent = multiply(relabel(query, LAYOUT), d_queries)
        d_exponent = multiply_add(relabel(key, LAYOUT), narrow(d_keys), d_exponent)

        upper, lower = in_channel_pairs(d_exponent)
        token = gl.arange(0, TILE, gl.SliceLayout(0, upper.type.layout))[None, :]
        beta_uses += kept_if(upper + lower, unhoisted(token % 8) + token // 8 * 8, 1 << level, 0)  # the earlier tokens'
    dg = warpgroup_mma(as_left(d_exponent), with_type(spans.index(1), gl.bfloat16), dg)
    tl.debug_barrier()  # the other warpgroup's has finished too, before anything reuses that shared memory
    return dq, dk, dg, beta_uses


@gluon.jit
def store_gate_gradient(
    results: Results, dg: gl.tensor, raw: gl.tensor, inputs: TokenInputs, place: Place, VARIANT: gl.constexpr
) -> None:
    K: gl.constexpr = VARIANT.K
    dg = gl.convert_layout(transposed(dg), whole_rows(gl.num_warps())) * (1 / ONE_AS_BF16)
    offsets, mask = row_places(place.count, VARIANT.HV * K, VARIANT)
    if inputs.g is not None:
        channels = indices(TILE, VARIANT.KP, whole_rows(gl.num_warps()))[1]
        x, rate = gate_argument(raw, inputs.A_log, inputs.dt_bias, place.head, channels, K)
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
    LAYOUT: gl.constexpr = tokens_last(gl.num_warps())
    TOKENS: gl.constexpr = in_each_warp(gl.num_warps())
    ROWS: gl.constexpr = whole_rows(gl.num_warps())
    keys, zeros = pipeline.key_stage, gl.zeros((KP, TILE), gl.float32, LAYOUT)
    nothing = carried(zeros, GROUP)
    earlier_dq, earlier_dk = nothing, nothing
    for step in tl.range(work.total * GROUP, disable_licm=True):
        EARLIER_TOKENS: gl.constexpr = gl.SliceLayout(1, tokens_first(TILE, gl.num_warps()))
        pointers, valid = scalar_pointers(inputs.beta, locate(work, step, GROUP, VARIANT.HV), EARLIER_TOKENS)
        beta = load_beta(pointers, valid, VARIANT.SIGMOID_SCALE)
        token, gate = pair_indices()
        end_span, spans = (
            in_shared(span(token, TILE, gate)),
            gl.allocate_shared_memory(gl.float16, (2, TILE, TILE), SHARED),
        )
        spans.index(0).store(level_span(0))
        spans.index(1).store(span(token, -1, gate))
        fence_async_shared()  # orders those stores before the wgmmas that read them
        sums = sum_over_values(pipeline, step, True, VARIANT)

        wait_until_full(pipeline.key_ring, step)
        to_end = warpgroup_mma(transposed(keys.gates), transposed(end_span), zeros, use_acc=False, is_async=True)
        beta = gl.where(gl.abs(beta) < LEAST_BETA, LEAST_BETA, beta)
        d_query_pairs, d_key_pairs, diagonal, dv_dot_v_new, write = pair_gradients(keys, sums, beta)
        betas = in_shared_vector(beta)
        dk = sums.d_write * gl.exp2(warpgroup_mma_wait(0, deps=[to_end])) * by_token(write)
        from_start = warpgroup_mma(
            transposed(keys.gates), transposed(spans.index(1)), zeros, use_acc=False, is_async=True
        )
        query, key = by_channel(keys.queries), by_channel(keys.keys)
        d_to_end = multiply(key, narrow(dk))
        dk = plus_earlier_heads(dk, earlier_dk, GROUP)
        from_start = gl.exp2(warpgroup_mma_wait(0, deps=[from_start]))
        dq = sums.d_query * from_start * by_token(vector(keys, QUERY))
        d_read = sums.d_read * from_start * by_token(vector(keys, READ))
        d_from_start = multiply_add(query, narrow(dq), multiply(key, narrow(d_read)))
        dq, dk = plus_earlier_heads(dq, earlier_dq, GROUP), dk + d_read

        d_decay = sums.d_decay * channel_decays(keys).load(gl.SliceLayout(1, LAYOUT)) * ONE_AS_BF16
        operand = as_left(d_to_end)
        dg = warpgroup_mma(operand, with_type(end_span, gl.bfloat16), zeros + d_decay[:, None], is_async=True)
        own = row_sums(diagonal, gl.SliceLayout(0, LAYOUT))[None, :]  # a query's pair with its own key has no decay
        dq += own * widen(key)
        dk += own * widen(query)
        dg, operand = warpgroup_mma_wait(0, deps=[dg, operand, end_span])[:2]
        upper, lower = in_channel_pairs(
            multiply_add(multiply(query, key), narrow(own + zeros), relabel(operand, LAYOUT))
        )
        dq, dk, dg, beta_uses = through_levels(
            keys, d_query_pairs, d_key_pairs, spans, dq, dk, dg, d_from_start, upper + lower
        )

        place, raw_gate = locate(work, step, GROUP, VARIANT.HV), 0.0
        if inputs.g is not None:
            offsets, mask = row_places(place.count, inputs.g.token_stride, VARIANT)
            raw_gate = gl.load(token_pointers(inputs.g, place.batch, place.first, place.head) + offsets, mask, 0.0)
        query_rows, key_rows = keys.queries.load(ROWS), keys.keys.load(ROWS)
        release(pipeline.key_ring, step)
        strength, d_beta = betas.load(TOKENS), row_sums(dv_dot_v_new, TOKENS)
        is_small = (gl.abs(strength) < DIVISIBLE_BETA) & (gl.arange(0, TILE, TOKENS) < place.count)
        if gl.max(is_small.to(gl.int32), 0) != 0:
            d_beta = gl.where(is_small, gl.convert_layout(gl.sum(widen(beta_uses), 0), TOKENS), d_beta)
        store_beta_gradient(results, d_beta / strength, inputs, place, VARIANT)
        if step % GROUP == GROUP - 1:
            store_key_gradient(results.dq, transposed(dq), query_rows, place, GROUP, VARIANT)
            store_key_gradient(results.dk, transposed(dk), key_rows, place, GROUP, VARIANT)
            earlier_dq, earlier_dk = nothing, nothing
        else:
            earlier_dq, earlier_dk = carried(dq, GROUP), carried(dk, GROUP)
        store_gate_gradient(results, dg, raw_gate, inputs, place, VARIANT)
