"""A chunk's pairs, level by level (see `levels.py`), in Gluon. q, k and the gates are [64, KP] in shared memory.

A level is one matmul, whose rows are its late tokens' keys and queries and whose columns are its early tokens' keys
(see `level_tokens_sm90.py`). The near levels are mma.syncs, each warp on its own sub-chunk. The far ones are wgmmas.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from ..common.fragments_sm90 import (
    ACC,
    WARP_ACC,
    accumulator_layout,
    block_indices,
    in_halves,
    in_shared,
    indices,
    matmul,
    multiply,
    narrow,
    relabel,
    span,
    transposed,
    warp_matmul,
)
from ..common.gate import NORM_EPS
from ..common.solve import NEAR_LEVELS, SUB_CHUNK, SUB_CHUNKS
from ..common.workspace import TILE
from .level_tokens_sm90 import HALF, channel_half, load_level, number_of, stacked, token_at, unstacked
from .pairs_sm90 import Pairs, diagonal_blocks

# WARP_RIGHT, before the tokens are reshaped into sub-chunks.
GATE_OPERAND = gl.constexpr(
    gl.DistributedLinearLayout(
        [[1, 0], [8, 0], [0, 8], [0, 16], [0, 32]],
        [[2, 0], [4, 0], [0, 1], [0, 2], [0, 4]],
        [[16, 0], [32, 0]],
        [],
        [64, 64],
    )
)


@gluon.jit
def level_span(row: gl.tensor, gate: gl.tensor, LEVEL: gl.constexpr) -> gl.tensor:
    """Each warp's upper rows are its early tokens, and the lower ones its late tokens."""
    token = token_at(number_of(row, 3), (row >> 3) & 1, LEVEL)
    return span(token, (token & ~(1 << LEVEL)) | ((1 << LEVEL) - 1), gate)


@gluon.jit
def level_operands(
    queries: gl.shared_memory_descriptor, keys: gl.shared_memory_descriptor, exponents: gl.tensor, LEVEL: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """The rows [4, 16, C] and the columns [32, C] of a level's matmul."""
    early_keys, late_keys = load_level(keys, LEVEL)
    early, late = unstacked(exponents)
    if LEVEL > 0:  # else no gate lies between the early token and the anchor
        early_keys = multiply(early_keys, narrow(gl.exp2(early)))
    late = narrow(gl.exp2(late))
    return stacked(multiply(late_keys, late), multiply(load_level(queries, LEVEL)[1], late)), early_keys


@gluon.jit
def add_pairs(total: gl.tensor, rows: gl.tensor, columns: gl.tensor) -> gl.tensor:
    """[4, 16, 8]: each warp's rows with its own eight columns."""
    return warp_matmul(rows, columns.reshape(SUB_CHUNKS, 8, columns.shape[1]).permute(0, 2, 1), total)


@gluon.jit
def add_near_level(
    total: gl.tensor,
    queries: gl.shared_memory_descriptor,
    keys: gl.shared_memory_descriptor,
    gates: gl.tensor,
    LEVEL: gl.constexpr,
) -> gl.tensor:
    i, j = block_indices()
    exponents = warp_matmul(level_span(i + gl.zeros((SUB_CHUNKS, 1, 1), gl.int32, WARP_ACC), j, LEVEL), gates)
    return add_pairs(total, *level_operands(queries, keys, exponents, LEVEL))


@gluon.jit
def add_gram(gram: gl.tuple, rows: gl.shared_memory_descriptor, columns: gl.shared_memory_descriptor) -> gl.tuple:
    """Each token's pairs with the even and with the odd tokens of its sub-chunk, with no decay.

    The columns are loaded as for level 0. Taken from the rows' registers, each would need a move.
    """
    left = rows.load(ACC).reshape(SUB_CHUNKS, SUB_CHUNK, TILE)
    even, odd = load_level(columns, 0)
    return add_pairs(gram[0], left, even), add_pairs(gram[1], left, odd)


@gluon.jit
def diagonal(gram: gl.tuple) -> gl.tensor:
    """[4, 16]: each token's pair with itself."""
    i, j = indices(SUB_CHUNK, 8, gl.SliceLayout(0, WARP_ACC))
    return gl.sum(gl.where((j == i // 2)[None, :, :], gl.where((i % 2 == 0)[None, :, :], gram[0], gram[1]), 0.0), 2)


@gluon.jit
def inverse_lengths(gram: gl.tuple, NORMALIZE: gl.constexpr) -> gl.tensor:
    LAYOUT: gl.constexpr = gl.SliceLayout(1, ACC)
    if NORMALIZE:
        factors = relabel(gl.rsqrt(diagonal(gram).reshape(TILE) + NORM_EPS), LAYOUT)
    else:
        factors = gl.full((TILE,), 1.0, gl.float32, LAYOUT)
    return factors


@gluon.jit
def near_pairs(
    queries: gl.shared_memory_descriptor,
    keys: gl.shared_memory_descriptor,
    gates: gl.shared_memory_descriptor,
    NORMALIZE: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor, gl.tensor, gl.tensor]:
    """The diagonal blocks of the keys' and the queries' pairs, and the factors that normalise k and q."""
    zeros = gl.zeros((SUB_CHUNKS, SUB_CHUNK, 8), gl.float32, WARP_ACC)
    level0, level1, level2, level3 = zeros, zeros, zeros, zeros
    own, k_gram, q_gram = (zeros, zeros), (zeros, zeros), (zeros, zeros)
    for half in range(keys.shape[1] // TILE):
        q, k = channel_half(queries, half), channel_half(keys, half)
        gate = in_halves(gates).index(half).load(GATE_OPERAND).reshape(SUB_CHUNKS, SUB_CHUNK, TILE)
        own = add_gram(own, q, k)
        if NORMALIZE:
            k_gram, q_gram = add_gram(k_gram, k, k), add_gram(q_gram, q, q)
        level0, level1 = add_near_level(level0, q, k, gate, 0), add_near_level(level1, q, k, gate, 1)
        level2, level3 = add_near_level(level2, q, k, gate, 2), add_near_level(level3, q, k, gate, 3)
    key_levels: gl.tuple = ()
    query_levels: gl.tuple = ()
    for level in gl.static_range(NEAR_LEVELS):
        of_keys, of_queries = unstacked((level0, level1, level2, level3)[level])
        key_levels, query_levels = key_levels + (of_keys,), query_levels + (of_queries,)
    i, j = block_indices()
    key_pairs = diagonal_blocks(key_levels)
    query_pairs = gl.where(j == i, diagonal(own)[:, :, None], diagonal_blocks(query_levels))
    return key_pairs, query_pairs, inverse_lengths(k_gram, NORMALIZE), inverse_lengths(q_gram, NORMALIZE)


@gluon.jit
def far_pairs(
    queries: gl.shared_memory_descriptor,
    keys: gl.shared_memory_descriptor,
    gates: gl.shared_memory_descriptor,
    LEVEL: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:
    """The keys' and the queries' pairs of one level. It takes all channels at once, since each fence is a long wait."""
    i, j = indices(TILE, TILE, accumulator_layout(gates.shape[1]))
    rows, columns = level_operands(queries, keys, matmul(level_span(i, j, LEVEL), gates), LEVEL)
    columns = in_shared(columns)
    fence_async_shared()  # orders the store of `columns` before the wgmma that reads it
    pairs = matmul(rows.reshape(TILE, gates.shape[1]), transposed(columns))
    if LEVEL == 4:  # the late tokens of each half of the chunk pair only with that half's early ones
        first, second = gl.split(pairs.reshape(TILE, 2, SUB_CHUNK).permute(0, 2, 1))
        LAYOUT: gl.constexpr = accumulator_layout(SUB_CHUNK)
        pairs = gl.where(indices(TILE, SUB_CHUNK, LAYOUT)[0] < HALF, relabel(first, LAYOUT), relabel(second, LAYOUT))
    return unstacked(pairs)


@gluon.jit
def all_pairs(
    queries: gl.shared_memory_descriptor,
    keys: gl.shared_memory_descriptor,
    gates: gl.shared_memory_descriptor,
    NORMALIZE: gl.constexpr,
) -> tuple[Pairs, Pairs, gl.tensor, gl.tensor]:
    """The keys' pairs and the queries', and the factors that normalise k and q."""
    near_keys, near_queries, k_norm, q_norm = near_pairs(queries, keys, gates, NORMALIZE)
    level4, level5 = far_pairs(queries, keys, gates, 4), far_pairs(queries, keys, gates, 5)
    return Pairs(near_keys, level4[0], level5[0]), Pairs(near_queries, level4[1], level5[1]), k_norm, q_norm
