"""The fused kernels' work on a chunk with one gate for each head: the gated delta rule's and Comba's.

q, k and p enter every matmul as they were loaded. The decays (see `common/scalar_gate/decays.py`), the norms and beta
scale the results. The loader turns them into vectors, and the producer builds the pairs, T and the scores.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, fence_async_shared, warpgroup_mma_wait

from ..common.copies_sm90 import load_scalar
from ..common.fragments_sm90 import (
    as_columns,
    as_rows,
    in_halves,
    in_shared_vector,
    lower_triangle,
    narrow,
    start_matmul,
    transposed,
)
from ..common.gate import NORM_EPS, finite_log2, gate_argument, sigmoid_slope, softplus, with_resets
from ..common.solve_sm90 import solve, solve_type
from ..common.workspace import TILE
from ..utils.sharing_sm90 import arrive_together, unhoisted
from ..utils.tiles import LOG2_E, Buffer, sigmoid
from .arguments import BETA_SLOPE, GATE_BY_A_LOG, GATE_SLOPE, GATE_VECTORS, TokenInputs
from .pipeline_sm90 import (
    Chunk,
    Pipeline,
    Tiles,
    WorkTile,
    buffer_of,
    count_chunks,
    factors_of,
    locate,
    new_vectors,
    tiles_of,
    wait_for,
)

# Every warp has all 64 tokens, so sums over them need no barrier.
TOKENS = gl.constexpr(gl.BlockedLayout([2], [32], [4], [0]))
# Two threads for each row of [64, 64].
HALF_ROWS = gl.constexpr(gl.BlockedLayout([1, 32], [16, 2], [4, 1], [0, 1]))
# Adding this rounds a gate to a multiple of 2⁻⁷. In fp32, a chunk's sums of such gates are exact, however strong.
ROUNDING = gl.constexpr(1.5 * 2**16)


class PairVectors(NamedTuple):
    """What scales the raw pairs of a later token i and an earlier one j.

    −M[i, j] = read_i · write_j · 2^(read_sum_i − write_sum_j) · p_i·k_j, and the scores likewise with the query's.
    """

    read: Buffer
    read_sum: Buffer
    query: Buffer
    query_sum: Buffer
    write: Buffer
    write_sum: Buffer


@gluon.jit
def new_pair_vectors() -> PairVectors:
    return PairVectors(new_vectors(), new_vectors(), new_vectors(), new_vectors(), new_vectors(), new_vectors())


@gluon.jit
def load_scalars(inputs: TokenInputs, place: Chunk) -> tuple[gl.tensor, gl.tensor]:
    """Each token's raw beta and gate, in their own types. Converting them here would wait for the loads."""
    return load_scalar(inputs.beta, place, TOKENS), load_scalar(inputs.g, place, TOKENS)


@gluon.jit
def gate_parameters(inputs: TokenInputs, head: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """A fused gate's dt_bias and exp(A_log). In a loop, their loads would wait behind the cp.asyncs."""
    return gate_argument(gl.to_tensor(0).to(gl.float32), inputs.A_log, inputs.dt_bias, head, 0, 1)


@gluon.jit
def sum_squares(x: gl.tensor) -> gl.tensor:
    """Over the rows of a bf16 tile in the layout HALF_ROWS.

    Four at a time are summed in bf16. That takes half the instructions, and changes a norm by about 2e-4.
    """
    early, late = gl.split(x.reshape(TILE, 2, 2, 2, 8).permute(0, 1, 4, 2, 3))
    a, b = gl.split(early)
    c, d = gl.split(late)
    fours = gl.inline_asm_elementwise(
        """{ .reg .b32 sum;
        mul.rn.bf16x2 sum, $2, $2;
        fma.rn.bf16x2 sum, $3, $3, sum;
        fma.rn.bf16x2 sum, $4, $4, sum;
        fma.rn.bf16x2 sum, $5, $5, sum;
        shl.b32 $0, sum, 16;
        and.b32 $1, sum, 0xffff0000; }""",
        "=r,=r,r,r,r,r",
        [a, b, c, d],
        gl.float32,
        True,
        2,
    )
    return gl.sum(fours.reshape(TILE, 16), 1)


@gluon.jit
def squared_lengths(tile: gl.shared_memory_descriptor) -> gl.shared_memory_descriptor:
    halves, squares = in_halves(tile), gl.zeros((TILE,), gl.float32, gl.SliceLayout(1, HALF_ROWS))
    for half in gl.static_range(tile.shape[1] // TILE):
        squares += gl.convert_layout(sum_squares(halves.index(half).load(HALF_ROWS)), gl.SliceLayout(1, HALF_ROWS))
    return in_shared_vector(squares)


@gluon.jit
def inverse_lengths(tiles: Tiles, inputs: TokenInputs) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """The factors that normalise the queries, the keys and the read keys."""
    async_copy.wait_group(0)  # they have landed. Triton adds the thread barrier
    keys = squared_lengths(tiles.keys)
    queries = keys if inputs.q is None else squared_lengths(tiles.queries)
    read_keys = keys if inputs.p is None else squared_lengths(tiles.read_keys)
    return (
        gl.rsqrt(queries.load(TOKENS) + NORM_EPS),
        gl.rsqrt(keys.load(TOKENS) + NORM_EPS),
        gl.rsqrt(read_keys.load(TOKENS) + NORM_EPS),
    )


@gluon.jit
def add_both(a: gl.tensor, b: gl.tensor, other_a: gl.tensor, other_b: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    return a + other_a, b + other_b


@gluon.jit
def token_places(first: gl.tensor) -> gl.tensor:
    """first + t, worked out anew in each chunk. A thread's two places stay adjacent, so they take one store."""
    t = gl.arange(0, TILE, TOKENS)
    return first + (unhoisted(t) & (TILE - 2) | t & 1)


@gluon.jit
def keep(pointers: gl.tensor, NUMBER: gl.constexpr, x: gl.tensor) -> None:
    """One of the GATE_VECTORS, if this is the reverse scan."""
    if pointers is not None:
        gl.store(pointers + NUMBER * TILE, x)


@gluon.jit
def write_vectors(
    pipeline: Pipeline,
    vectors: PairVectors,
    scalars: gl.tuple,
    parameters: gl.tuple,
    inputs: TokenInputs,
    gate_vectors: gl.tensor,
    work: WorkTile,
    chunk: gl.tensor,
    VARIANT: gl.constexpr,
) -> None:
    """The loader's part: the chunk's `Factors` and `PairVectors`, and in the reverse scan its GATE_VECTORS."""
    beta, gate = scalars[0].to(gl.float32), scalars[1].to(gl.float32)
    place, t = locate(work, chunk, VARIANT), gl.arange(0, TILE, TOKENS)
    valid = t < place.count
    kept = None if gate_vectors is None else token_places(gate_vectors + place.tile * (GATE_VECTORS * TILE))
    if VARIANT.SIGMOID_SCALE is not None:
        keep(kept, BETA_SLOPE, sigmoid_slope(beta, VARIANT.SIGMOID_SCALE))
        beta = VARIANT.SIGMOID_SCALE * sigmoid(beta)
    if inputs.A_log is not None:
        bias, rate = parameters
        keep(kept, GATE_SLOPE, gl.where(valid, -rate * sigmoid(gate + bias), 0.0))
        gate = gl.where(valid, -rate * softplus(gate + bias), 0.0)
        keep(kept, GATE_BY_A_LOG, finite_log2(gate) * (1 / LOG2_E))  # a gate that was clamped has no gradient
    gate, reset = finite_log2(gate), with_resets(gl.zeros_like(beta), inputs.resets, place.first + t, valid)

    # Each gate is high + low. The high parts cancel exactly, so a weak gate after a strong one is not lost.
    own_high = (gate + ROUNDING) - ROUNDING
    own_low, step_high = gate - own_high, own_high + reset
    high, low = gl.associative_scan((step_high, own_low), 0, add_both)
    whole_high, whole_low = gl.sum(step_high, 0), gl.sum(own_low, 0)
    read_high, read_low = (high - own_high, low - own_low) if VARIANT.READS_BEFORE_DECAY else (high, low)
    read, query = -gl.exp2(read_low), inputs.scale * gl.exp2(low)
    key, key_to_end = gl.exp2(-low), gl.exp2((whole_high - high) + (whole_low - low))
    if VARIANT.NORMALIZE:
        q_norm, k_norm, p_norm = inverse_lengths(tiles_of(pipeline, chunk), inputs)
        query, read, key, key_to_end = query * q_norm, read * p_norm, key * k_norm, key_to_end * k_norm
    decay = gl.exp2(whole_high + whole_low)
    for number in gl.static_range(BETA_SLOPE):
        keep(kept, number, (query, high, read, read_high, key, key_to_end, beta, decay)[number])

    factors = factors_of(pipeline, chunk)
    factors.decay.store(gl.full((1,), 1.0, gl.float32, TOKENS) * decay)
    factors.read.store(read * gl.exp2(read_high))
    factors.write.store(beta * key_to_end)
    buffer_of(vectors.read, chunk).store(read)
    buffer_of(vectors.read_sum, chunk).store(read_high)
    buffer_of(vectors.write, chunk).store(beta * key)
    buffer_of(vectors.write_sum, chunk).store(high)
    if inputs.q is not None:
        factors.query.store(query * gl.exp2(high))
        buffer_of(vectors.query, chunk).store(query)
        if VARIANT.READS_BEFORE_DECAY:
            buffer_of(vectors.query_sum, chunk).store(high)


@gluon.jit
def pair_decays(row_sums: gl.shared_memory_descriptor, vectors: PairVectors, chunk: gl.tensor) -> gl.tensor:
    """write_j · 2^(row_sums_i − write_sum_j). Above the diagonal it is garbage."""
    exponents = as_rows(buffer_of(row_sums, chunk)) - as_columns(buffer_of(vectors.write_sum, chunk))
    return gl.exp2(exponents) * as_columns(buffer_of(vectors.write, chunk))


@gluon.jit
def store_scores(pipeline: Pipeline, tiles: Tiles, scores: gl.tensor, chunk: gl.tensor) -> None:
    """Also with no scores, it waits until the chunk's T may be written."""
    wait_for(pipeline.empty, chunk - 2)  # orders the consumers' reads of T and the scores before the writes here
    if scores is not None:
        tiles.scores.store(lower_triangle(scores))


@gluon.jit
def pairs_producer(
    pipeline: Pipeline, vectors: PairVectors, inputs: TokenInputs, work: WorkTile, VARIANT: gl.constexpr
) -> None:
    SOLVE_TYPE: gl.constexpr = solve_type(VARIANT.NORMALIZE and not VARIANT.READS_BEFORE_DECAY)
    for chunk in range(count_chunks(work, VARIANT)):
        tiles = tiles_of(pipeline, chunk)
        wait_for(pipeline.loaded, chunk)  # orders the loader's copies and stores before the reads here
        # The scores come first. Beside a wgmma, each of the solve's mma.syncs would wait for the tensor cores.
        if inputs.q is not None:
            query_pairs = start_matmul(tiles.queries, transposed(tiles.keys))
            decays = pair_decays(vectors.query_sum if VARIANT.READS_BEFORE_DECAY else vectors.read_sum, vectors, chunk)
            query = as_rows(buffer_of(vectors.query, chunk))
            scores = narrow(warpgroup_mma_wait(0, deps=[query_pairs]) * decays * query)
        if VARIANT.REVERSE:  # beside the next wgmma, the scores would spill under Triton 3.9
            store_scores(pipeline, tiles, scores, chunk)
        read_pairs = start_matmul(tiles.read_keys, transposed(tiles.keys))
        if inputs.q is None or VARIANT.READS_BEFORE_DECAY:
            decays = pair_decays(vectors.read_sum, vectors, chunk)
        decays *= as_rows(buffer_of(vectors.read, chunk))
        if not VARIANT.REVERSE:
            store_scores(pipeline, tiles, None if inputs.q is None else scores, chunk)
        solve(warpgroup_mma_wait(0, deps=[read_pairs]) * decays, tiles.ut_transform, SOLVE_TYPE)
        fence_async_shared()  # orders the stores of T and the scores before the consumers' wgmmas
        arrive_together(buffer_of(pipeline.full, chunk))
