"""A chunk's pairs, level by level (see `levels.py`), in Gluon. q, k and the gates are [64, KP] in shared memory.

The tile is the transpose of `ChunkRecord`'s: entry [i, j] is k_i · k_j below the diagonal, and k_i · q_j from there up.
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
    pick_blocks,
    relabel,
    repeat_blocks,
    span,
    transposed,
    warp_matmul,
)
from ..common.gate import NORM_EPS
from ..common.solve import SUB_CHUNK, SUB_CHUNKS
from ..common.workspace import TILE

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
def load_sub_chunks(tile: gl.shared_memory_descriptor, half: gl.tensor) -> gl.tensor:
    return relabel(in_halves(tile).index(half).load(ACC).reshape(SUB_CHUNKS, SUB_CHUNK, TILE), WARP_ACC)


@gluon.jit
def level_span(token: gl.tensor, gate: gl.tensor, LEVEL: gl.constexpr) -> gl.tensor:
    return span(token, (token & ~(1 << LEVEL)) | ((1 << LEVEL) - 1), gate)


@gluon.jit
def level_operands(
    q: gl.tensor, k: gl.tensor, exponents: gl.tensor, token: gl.tensor, LEVEL: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """The decayed keys, and the decayed columns, which are q after a block's middle and k before it. Two at a time."""
    late = (-((token >> LEVEL) & 1)).to(gl.int16)
    return gl.inline_asm_elementwise(
        """{ .reg .b32 column;
        lop3.b32 column, $5, $2, $3, 0xCA;
        mul.rn.bf16x2 $0, $3, $4;
        mul.rn.bf16x2 $1, column, $4; }""",
        "=&r,=r,r,r,r,r",
        [q, k, gl.exp2(exponents).to(gl.bfloat16), late],
        (gl.bfloat16, gl.bfloat16),
        True,
        2,
    )


@gluon.jit
def add_block_pairs(pairs: gl.tensor, rows: gl.tensor, columns: gl.tensor) -> gl.tensor:
    return warp_matmul(rows, columns.permute(0, 2, 1), pairs)


@gluon.jit
def add_near_level(pairs: gl.tensor, q: gl.tensor, k: gl.tensor, gate: gl.tensor, LEVEL: gl.constexpr) -> gl.tensor:
    i, j = block_indices()
    i += gl.zeros((SUB_CHUNKS, 1, 1), gl.int32, WARP_ACC)
    rows, columns = level_operands(q, k, warp_matmul(level_span(i, j, LEVEL), gate), i, LEVEL)
    return add_block_pairs(pairs, rows, columns)


@gluon.jit
def inverse_lengths(gram: gl.tensor, NORMALIZE: gl.constexpr) -> gl.tensor:
    LAYOUT: gl.constexpr = gl.SliceLayout(1, ACC)
    i, j = block_indices()
    squares = gl.sum(gl.where(i == j, gram, 0.0), 2).reshape(TILE)
    return relabel(gl.rsqrt(squares + NORM_EPS), LAYOUT) if NORMALIZE else gl.full((TILE,), 1.0, gl.float32, LAYOUT)


@gluon.jit
def near_pairs(
    queries: gl.shared_memory_descriptor,
    keys: gl.shared_memory_descriptor,
    gates: gl.shared_memory_descriptor,
    NORMALIZE: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """The pairs' diagonal blocks [4, 16, 16], and the factors that normalise q and k."""
    own = gl.zeros((SUB_CHUNKS, SUB_CHUNK, SUB_CHUNK), gl.float32, WARP_ACC)
    q_gram, k_gram, level0, level1, level2, level3 = own, own, own, own, own, own
    for half in range(keys.shape[1] // TILE):  # unrolled, it spills
        q, k = load_sub_chunks(queries, half), load_sub_chunks(keys, half)
        gate = in_halves(gates).index(half).load(GATE_OPERAND).reshape(SUB_CHUNKS, SUB_CHUNK, TILE)
        q_gram, k_gram = add_block_pairs(q_gram, q, q), add_block_pairs(k_gram, k, k)
        own = add_block_pairs(own, k, q)
        level0, level1 = add_near_level(level0, q, k, gate, 0), add_near_level(level1, q, k, gate, 1)
        level2, level3 = add_near_level(level2, q, k, gate, 2), add_near_level(level3, q, k, gate, 3)
    i, j = block_indices()
    apart = i ^ j  # its highest bit is the pair's level
    pairs = gl.where(apart < 4, gl.where(apart < 2, level0, level1), gl.where(apart < 8, level2, level3))
    return gl.where(i == j, own, pairs), inverse_lengths(q_gram, NORMALIZE), inverse_lengths(k_gram, NORMALIZE)


@gluon.jit
def far_pairs(
    queries: gl.shared_memory_descriptor,
    keys: gl.shared_memory_descriptor,
    gates: gl.shared_memory_descriptor,
    LEVEL: gl.constexpr,
) -> gl.tensor:
    """One level's pairs; other entries are garbage. It takes all channels at once, since each fence is a long wait."""
    LAYOUT: gl.constexpr = accumulator_layout(gates.shape[1])
    i, j = indices(TILE, TILE, LAYOUT)
    exponents = matmul(level_span(i, j, LEVEL), gates)
    rows, columns = level_operands(queries.load(LAYOUT), keys.load(LAYOUT), exponents, i, LEVEL)
    columns = in_shared(columns)
    fence_async_shared()  # orders the store of `columns` before the wgmma that reads it
    return matmul(rows, transposed(columns))


@gluon.jit
def all_pairs(
    near: gl.tensor,
    queries: gl.shared_memory_descriptor,
    keys: gl.shared_memory_descriptor,
    gates: gl.shared_memory_descriptor,
) -> gl.tensor:
    level4 = pick_blocks(far_pairs(queries, keys, gates, 4), 1)
    level5 = far_pairs(queries, keys, gates, 5)
    i, j = indices(TILE, TILE, ACC)
    return gl.where(i >> 5 == j >> 5, gl.where(i >> 4 == j >> 4, repeat_blocks(near), repeat_blocks(level4)), level5)
