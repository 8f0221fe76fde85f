"""KDA's gradients through the decays of one chunk, in blocks of 16 tokens, with mma.sync.

Tiles are [KP, 16]: a sub-chunk's tokens, with 16 channels for each warp. The decayed q and k are then left operands,
and stay in registers. A right operand is a 16 × 16 block of A or B, the gradients of the raw query and key pairs, or a
span (see `kda/levels.py`). No warp waits for another, so one's matmuls overlap another's exponentials.

Every factor of a decay is at most 1, and a gate's gradient is the sum over the exponents that include it.
"""

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mma_v2

from ...common.fragments_sm90 import indices, multiply, multiply_add, narrow, relabel, transposed, widen
from ...common.solve import NEAR_LEVELS, SUB_CHUNK, SUB_CHUNKS, level_span, separated_at
from ...common.solve_sm90 import NARROW_SHARED, block_of
from ...common.workspace import TILE
from ...utils.sharing_sm90 import reinterpret, unhoisted
from ...utils.tiles import Buffer
from .layouts_sm90 import tokens_last
from .pipeline_sm90 import KeyTiles


class PairGradients(NamedTuple):
    """Aᵀ and Bᵀ in shared memory: [earlier token, later token]. The other triangles hold garbage."""

    queries: Buffer
    keys: Buffer


class Gradients(NamedTuple):
    """Of a sub-chunk's raw q and k with their norms held fixed, and of its log gates."""

    dq: gl.tensor
    dk: gl.tensor
    dg: gl.tensor
    beta_uses: gl.tensor  # bf16: k ⊙ the part of dk in which the token writes. Its sum over channels is beta · dbeta


@gluon.constexpr_function
def block_layout(warps: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([2, 0], [warps, 1], [16, 8])


@gluon.constexpr_function
def right_layout(warps: int) -> gl.DotOperandLayout:
    return gl.DotOperandLayout(1, block_layout(warps), 2)


@gluon.jit
def in_sub_chunks(x: gl.tensor) -> gl.tuple:
    """Four tiles from [KP, 64]."""
    BLOCK: gl.constexpr = block_layout(gl.num_warps())
    even, odd = gl.split(x.reshape(x.shape[0], 2, 2, SUB_CHUNK).permute(0, 3, 1, 2))
    first, third = gl.split(even)
    second, fourth = gl.split(odd)
    return relabel(first, BLOCK), relabel(second, BLOCK), relabel(third, BLOCK), relabel(fourth, BLOCK)


@gluon.jit
def joined(first: gl.tensor, second: gl.tensor, third: gl.tensor, fourth: gl.tensor) -> gl.tensor:
    whole = gl.join(gl.join(first, third), gl.join(second, fourth)).permute(0, 2, 3, 1)
    return relabel(whole.reshape(first.shape[0], TILE), tokens_last(gl.num_warps()))


@gluon.jit
def load_sub_chunk(tile: gl.shared_memory_descriptor, NUMBER: gl.constexpr) -> gl.tensor:
    return transposed(tile.slice(NUMBER * SUB_CHUNK, SUB_CHUNK)).load(block_layout(gl.num_warps()))


@gluon.jit
def load_block(block: gl.shared_memory_descriptor) -> gl.tensor:
    return block.load(right_layout(gl.num_warps()))


@gluon.jit
def block_indices() -> tuple[gl.tensor, gl.tensor]:
    """Of a right operand: the token or gate that a matmul sums over, and that of its result."""
    i, j = indices(SUB_CHUNK, SUB_CHUNK, right_layout(gl.num_warps()))
    return i, unhoisted(j % 8) + j // 8 * 8


@gluon.jit
def ones_where(mask: gl.tensor, DTYPE: gl.constexpr = gl.bfloat16) -> gl.tensor:
    return narrow(gl.where(mask, 1.0, 0.0), DTYPE)


@gluon.jit
def masked(x: gl.tensor, ones: gl.tensor) -> gl.tensor:
    """x where `ones` has all its bits set. A multiply would take the bf16 unit, which bounds the levels."""
    return gl.inline_asm_elementwise("and.b32 $0, $1, $2;", "=r,r,r", [x, ones], x.dtype, True, 2)


@gluon.jit
def mix(x: gl.tensor, block: gl.tensor, total: gl.tensor = None) -> gl.tensor:
    """total + x block."""
    BLOCK: gl.constexpr = block_layout(gl.num_warps())
    if total is None:
        total = gl.full(x.shape, 0.0, gl.float32, BLOCK)
    return mma_v2(relabel(x, gl.DotOperandLayout(0, BLOCK, 2)), block, total)


@gluon.jit
def for_each_row(x: gl.tensor) -> gl.tensor:
    """x, whose columns are all equal. Each thread's first stands for its others, so what follows is computed once."""
    first, _ = gl.split(x.reshape(x.shape[0], 2, 4, 2))
    first, _ = gl.split(first.permute(0, 2, 1))
    twice = gl.join(first, first).permute(0, 2, 1)
    return relabel(gl.join(twice, twice).reshape(x.shape), block_layout(gl.num_warps()))


class Decayed(NamedTuple):
    """A sub-chunk, decayed from its start or to its end. All but `whole` are in bf16."""

    from_start: gl.tensor
    to_end: gl.tensor
    whole: gl.tensor
    query: gl.tensor
    read_key: gl.tensor
    key: gl.tensor


@gluon.jit
def decay_sub_chunk(keys: KeyTiles, NUMBER: gl.constexpr) -> Decayed:
    gate, token = block_indices()
    gates, key = load_sub_chunk(keys.gates, NUMBER), load_sub_chunk(keys.keys, NUMBER)
    from_start = gl.exp2(mix(gates, ones_where(gate <= token, gl.float16)))
    to_end = gl.exp2(mix(gates, ones_where(gate > token, gl.float16)))
    whole, from_start, to_end = for_each_row(from_start * to_end), narrow(from_start), narrow(to_end)
    query = multiply(load_sub_chunk(keys.queries, NUMBER), from_start)
    return Decayed(from_start, to_end, whole, query, multiply(key, from_start), multiply(key, to_end))


@gluon.jit
def decay_between(blocks: gl.tuple, AFTER: gl.constexpr, BEFORE: gl.constexpr) -> gl.tensor:
    """Over the sub-chunks strictly between two. The chunk's first state is number −1, and its last is number 4."""
    decay = 1.0
    for number in gl.static_range(AFTER + 1, BEFORE):
        decay *= blocks[number].whole
    return decay


@gluon.jit
def with_added(sums: gl.tuple, x: gl.tensor, FIRST: gl.constexpr, STOP: gl.constexpr) -> gl.tuple:
    """x's sum over its tokens, added to those of the sub-chunks from FIRST up to STOP."""
    total = gl.sum(x, 1)[:, None]
    result: gl.tuple = ()
    for number in gl.static_range(SUB_CHUNKS):
        result += (sums[number] + total if number >= FIRST and number < STOP else sums[number],)
    return result


@gluon.jit
def between_sub_chunks(
    keys: KeyTiles, d_pairs: PairGradients, d_query: gl.tuple, d_read: gl.tuple, d_write: gl.tuple, d_decay: gl.tensor
) -> gl.tuple:
    """The four `Gradients` through the states, and through the pairs of two different sub-chunks.

    Such a decay is the earlier token's to the end of its sub-chunk, times those of the whole sub-chunks between, times
    the later token's from the start of its own. The other arguments are `ValueSums`, times their tokens' factors.
    """
    blocks = (decay_sub_chunk(keys, 0), decay_sub_chunk(keys, 1), decay_sub_chunk(keys, 2), decay_sub_chunk(keys, 3))
    d_decay = d_decay[:, None] * gl.max(decay_between(blocks, -1, SUB_CHUNKS), 1)[:, None]
    spanning = (d_decay, d_decay, d_decay, d_decay)  # the gradient of the exponents that include a whole sub-chunk
    found: gl.tuple = ()
    for number in gl.static_range(SUB_CHUNKS):
        own = blocks[number]
        token, gate = block_indices()
        tl.debug_barrier()  # or ptxas would start on every sub-chunk at once, and spill
        # Its tokens read the state, and what earlier sub-chunks wrote.
        dq = widen(d_query[number]) * decay_between(blocks, -1, number)
        dp = widen(d_read[number]) * decay_between(blocks, -1, number)
        if number > 0:
            spanning = with_added(spanning, dq * widen(own.query) + dp * widen(own.read_key), 0, number)
        for earlier in gl.static_range(number):
            between, key = decay_between(blocks, earlier, number), blocks[earlier].key
            dq += between * mix(key, load_block(block_of(d_pairs.queries, earlier, number)))
            dp += between * mix(key, load_block(block_of(d_pairs.keys, earlier, number)))
        # They write to the state, and for later sub-chunks: the farthest first.
        dk = widen(d_write[number]) * decay_between(blocks, number, SUB_CHUNKS)
        for later in gl.static_range(SUB_CHUNKS - 1, number, -1):
            spanning = with_added(spanning, dk * widen(own.key), later, later + 1)
            term = mix(blocks[later].query, load_block(transposed(block_of(d_pairs.queries, number, later))))
            term = mix(blocks[later].read_key, load_block(transposed(block_of(d_pairs.keys, number, later))), term)
            dk += decay_between(blocks, number, later) * term

        d_from_start = multiply_add(own.query, narrow(dq), multiply(own.read_key, narrow(dp)))
        d_to_end, from_start = multiply(own.key, narrow(dk)), widen(own.from_start)
        dg = mix(d_to_end, ones_where(gate > token), mix(d_from_start, ones_where(gate <= token)))
        found += (Gradients(dq * from_start, dp * from_start + dk * widen(own.to_end), dg, d_to_end),)
    whole: gl.tuple = ()
    for number in gl.static_range(SUB_CHUNKS):
        dq, dk, dg, beta_uses = found[number]
        whole += (Gradients(dq, dk, dg + spanning[number], beta_uses),)
    return whole


class LevelTables(NamedTuple):
    """Matrices [4 levels, 16, 16] in shared memory."""

    gate_spans: Buffer  # [token, gate] in fp16
    spans: Buffer  # the same in bf16
    pairs: Buffer  # [earlier token, later token] in int16: −1 for those that the level separates


@gluon.jit
def new_table(x: gl.tensor) -> gl.shared_memory_descriptor:
    table = gl.allocate_shared_memory(x.dtype, x.shape, NARROW_SHARED, x)
    return reinterpret(table, x.dtype, (NEAR_LEVELS, SUB_CHUNK, SUB_CHUNK), NARROW_SHARED)


@gluon.jit
def new_level_tables() -> LevelTables:
    i, j = indices(TILE, SUB_CHUNK, gl.BlockedLayout([1, 4], [8, 4], [gl.num_warps(), 1], [1, 0]))
    level, i = i // SUB_CHUNK, i % SUB_CHUNK
    spans, pairs = level_span(i, j, level), gl.where(separated_at(i, j, level), -1, 0).to(gl.int16)
    return LevelTables(new_table(ones_where(spans, gl.float16)), new_table(ones_where(spans)), new_table(pairs))


@gluon.jit
def with_own_pairs(keys: KeyTiles, d_pairs: PairGradients, found: Gradients, NUMBER: gl.constexpr) -> Gradients:
    """Add each query's pair with its own key, which has no decay."""
    dq, dk, dg, beta_uses = found
    source, target = block_indices()
    diagonal = multiply(load_block(block_of(d_pairs.queries, NUMBER, NUMBER)), ones_where(source == target))
    key, d_keys = load_sub_chunk(keys.keys, NUMBER), mix(load_sub_chunk(keys.queries, NUMBER), diagonal)
    return Gradients(mix(key, diagonal, dq), dk + d_keys, dg, multiply_add(key, narrow(d_keys), beta_uses))


@gluon.jit
def with_level(
    keys: KeyTiles, d_pairs: PairGradients, masks: gl.tuple, found: Gradients, NUMBER: gl.constexpr
) -> Gradients:
    """Add one level's pairs inside a sub-chunk. With its part of A and B, and q and k decayed by E = 2^(span g):

    d_queries = A k;    d_keys = Aᵀ q + (B + Bᵀ) k
    dq += E ⊙ d_queries;    dk += E ⊙ d_keys;    dg += spanᵀ (q ⊙ d_queries + k ⊙ d_keys)
    """
    gates_to_tokens, tokens_to_gates, to_later, to_earlier, is_earlier = masks
    decay = gl.exp2(mix(load_sub_chunk(keys.gates, NUMBER), gates_to_tokens))
    query = multiply(load_sub_chunk(keys.queries, NUMBER), narrow(decay))
    key = multiply(load_sub_chunk(keys.keys, NUMBER), narrow(decay))
    of_queries, of_keys = block_of(d_pairs.queries, NUMBER, NUMBER), block_of(d_pairs.keys, NUMBER, NUMBER)
    d_queries = mix(key, masked(load_block(of_queries), to_later))
    d_keys = mix(key, masked(load_block(of_keys), to_later) + masked(load_block(transposed(of_keys)), to_earlier))
    d_keys = mix(query, masked(load_block(transposed(of_queries)), to_earlier), d_keys)
    d_exponent = multiply_add(query, narrow(d_queries), multiply(key, narrow(d_keys)))
    return Gradients(
        found.dq + decay * d_queries,
        found.dk + decay * d_keys,
        mix(d_exponent, tokens_to_gates, found.dg),
        multiply_add(d_exponent, is_earlier, found.beta_uses),
    )


@gluon.jit
def within_sub_chunks(keys: KeyTiles, d_pairs: PairGradients, tables: LevelTables, found: gl.tuple) -> Gradients:
    """The whole chunk's gradients [KP, 64], from those of `between_sub_chunks`."""
    a, b = with_own_pairs(keys, d_pairs, found[0], 0), with_own_pairs(keys, d_pairs, found[1], 1)
    c, d = with_own_pairs(keys, d_pairs, found[2], 2), with_own_pairs(keys, d_pairs, found[3], 3)
    for level in range(NEAR_LEVELS):  # unrolled, ptxas would interleave the levels until it spills
        masks = (
            load_block(transposed(tables.gate_spans.index(level))),
            load_block(tables.spans.index(level)),
            load_block(tables.pairs.index(level)),
            load_block(transposed(tables.pairs.index(level))),
            ones_where((indices(a.dq.shape[0], SUB_CHUNK, block_layout(gl.num_warps()))[1] >> level) & 1 == 0),
        )
        a, b = with_level(keys, d_pairs, masks, a, 0), with_level(keys, d_pairs, masks, b, 1)
        c, d = with_level(keys, d_pairs, masks, c, 2), with_level(keys, d_pairs, masks, d, 3)
    return Gradients(
        joined(a.dq, b.dq, c.dq, d.dq),
        joined(a.dk, b.dk, c.dk, d.dk),
        joined(a.dg, b.dg, c.dg, d.dg),
        joined(a.beta_uses, b.beta_uses, c.beta_uses, d.beta_uses),
    )
