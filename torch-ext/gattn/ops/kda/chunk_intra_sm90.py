"""KDA's token-parallel forward (`chunk_intra.py`) for Hopper, in Gluon: the terms of the WY form, for bf16 and K = 128.

A program is one warpgroup, and takes one chunk and head. It is bound by its instruction count and their latency, so it
loads q, k and g [64, 128] into shared memory once, and keeps changes of layout inside a thread's registers.

An MMA fragment gives each thread two adjacent columns, while a 16-byte global access needs eight. But no matmul here
depends on the order of the channels. So `shuffle` renumbers them, which moves no data, and tiles then go between global
memory and the tensor cores without passing from one thread to another.

Registers are at their limit: with a few more live values, ptxas spills or waits after every wgmma. Read the SASS after
any change.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from ..common.fragments_sm90 import (
    ACC,
    WARP_ACC,
    WIDE_ACC,
    block_indices,
    high_and_low,
    in_shared,
    indices,
    lower_triangle,
    matmul,
    relabel,
    repeat_blocks,
    span,
    store_square,
    warp_matmul,
)
from ..common.gate import NORM_EPS, load_beta, log_gate, with_resets
from ..common.solve import SUB_CHUNK, SUB_CHUNKS
from ..common.solve_sm90 import solve, upper_in_shared
from ..common.workspace import TILE, ChunkRecord, ChunkTerms
from ..utils.sequences import head_major_row, locate_chunk
from ..utils.sharing_sm90 import PLAIN, ROWS, SHARED, async_load, reinterpret
from ..utils.tiles import LOG2_E, Strided, token_pointers

Bases = list[list[int]]
AHEAD = gl.constexpr(96)  # a program prefetches the inputs of the program about this many after it


def linear_layout(columns: int, registers: Bases, lanes: Bases, warps: Bases) -> gl.constexpr:
    """For 64 rows. Each bit of a register's, lane's or warp's number stands for one [row, column] step."""
    return gl.constexpr(gl.DistributedLinearLayout(registers, lanes, warps, [], [TILE.value, columns]))


# What `shuffle` turns into ACC and WIDE_ACC: each thread has runs of eight adjacent channels, 16 bytes.
RUN_REGISTERS, RUN_LANES = [[0, 1], [0, 2], [0, 4], [8, 0], [0, 32]], [[0, 8], [0, 16], [1, 0], [2, 0], [4, 0]]
OWN_SUB_CHUNK = [[16, 0], [32, 0]]
RUNS = linear_layout(64, RUN_REGISTERS, RUN_LANES, OWN_SUB_CHUNK)
WIDE_RUNS = linear_layout(128, [*RUN_REGISTERS, [0, 64]], RUN_LANES, OWN_SUB_CHUNK)
RUNS_SHARED = gl.constexpr(gl.SwizzledSharedLayout(32, 1, 2, [1, 0]))
# WARP_RIGHT, before the tokens are reshaped into sub-chunks.
GATE_OPERAND = linear_layout(
    64, [[1, 0], [8, 0], [0, 8], [0, 16], [0, 32]], [[2, 0], [4, 0], [0, 1], [0, 2], [0, 4]], OWN_SUB_CHUNK
)
# The layout in which g is loaded. A warp has all tokens of its channels, so their sum stays inside it.
RAW_GATES = linear_layout(
    128,
    [[0, 1], [0, 2], [2, 0], [8, 0], [16, 0], [32, 0]],
    [[0, 4], [0, 8], [0, 16], [1, 0], [4, 0]],
    [[0, 32], [0, 64]],
)


@gluon.jit
def shuffle(x: gl.tensor) -> gl.tensor:
    """Swap bits 1–2 of each channel's index with bits 3–4. It is its own inverse."""
    return x.reshape(TILE, x.shape[1] // 32, 4, 4, 2).permute(0, 1, 3, 2, 4).reshape(x.shape)


@gluon.jit
def load_half(halves: gl.shared_memory_descriptor, half: gl.tensor) -> gl.tensor:
    return relabel(shuffle(halves.index(half).load(RUNS)), ACC)


@gluon.jit
def load_sub_chunks(halves: gl.shared_memory_descriptor, half: gl.tensor) -> gl.tensor:
    return relabel(load_half(halves, half).reshape(SUB_CHUNKS, SUB_CHUNK, TILE), WARP_ACC)


@gluon.jit
def load_wide(halves: gl.shared_memory_descriptor) -> gl.tensor:
    both = gl.join(halves.index(0).load(RUNS), halves.index(1).load(RUNS))
    return relabel(shuffle(both.permute(0, 2, 1).reshape(TILE, 2 * TILE)), WIDE_ACC)


@gluon.jit
def store_runs(rows: gl.tensor, count: gl.tensor, x: gl.tensor, LAYOUT: gl.constexpr) -> None:
    i, j = indices(TILE, x.shape[1], LAYOUT)
    gl.store(rows + (i * (2 * TILE) + j), relabel(shuffle(x.to(gl.bfloat16)), LAYOUT), i < count)


@gluon.jit
def level_span(token: gl.tensor, gate: gl.tensor, LEVEL: gl.constexpr) -> gl.tensor:
    return span(token, (token & ~(1 << LEVEL)) | ((1 << LEVEL) - 1), gate)


@gluon.jit
def level_operands(
    q: gl.tensor, k: gl.tensor, exponents: gl.tensor, token: gl.tensor, LEVEL: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """The decayed rows, which are q after a block's middle and k before it, and the decayed keys. Two at a time."""
    late = (-((token >> LEVEL) & 1)).to(gl.int16)
    return gl.inline_asm_elementwise(
        """{ .reg .b32 row;
        lop3.b32 row, $5, $2, $3, 0xCA;
        mul.rn.bf16x2 $0, row, $4;
        mul.rn.bf16x2 $1, $3, $4; }""",
        "=r,=r,r,r,r,r",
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
    rows, keys = level_operands(q, k, warp_matmul(level_span(i, j, LEVEL), gate), i, LEVEL)
    return add_block_pairs(pairs, rows, keys)


@gluon.jit
def inverse_lengths(gram: gl.tensor) -> gl.tensor:
    i, j = block_indices()
    squares = gl.sum(gl.where(i == j, gram, 0.0), 2).reshape(TILE)
    return relabel(gl.rsqrt(squares + NORM_EPS), gl.SliceLayout(1, ACC))


@gluon.jit
def near_pairs(
    queries: gl.shared_memory_descriptor, keys: gl.shared_memory_descriptor, gates: gl.shared_memory_descriptor
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """The pairs' diagonal blocks [4, 16, 16], and the norms of q and k."""
    own = gl.zeros((SUB_CHUNKS, SUB_CHUNK, SUB_CHUNK), gl.float32, WARP_ACC)
    q_gram, k_gram, level0, level1, level2, level3 = own, own, own, own, own, own
    for half in range(2):  # unrolled, it spills
        q, k = load_sub_chunks(queries, half), load_sub_chunks(keys, half)
        gate = gates.index(half).load(GATE_OPERAND).reshape(SUB_CHUNKS, SUB_CHUNK, TILE)
        q_gram, k_gram = add_block_pairs(q_gram, q, q), add_block_pairs(k_gram, k, k)
        own = add_block_pairs(own, q, k)
        level0, level1 = add_near_level(level0, q, k, gate, 0), add_near_level(level1, q, k, gate, 1)
        level2, level3 = add_near_level(level2, q, k, gate, 2), add_near_level(level3, q, k, gate, 3)
    i, j = block_indices()
    apart = i ^ j  # its highest bit is the pair's level
    pairs = gl.where(apart < 4, gl.where(apart < 2, level0, level1), gl.where(apart < 8, level2, level3))
    return gl.where(i == j, own, pairs), inverse_lengths(q_gram), inverse_lengths(k_gram)


@gluon.jit
def far_pairs(
    queries: gl.shared_memory_descriptor,
    keys: gl.shared_memory_descriptor,
    gates: gl.shared_memory_descriptor,
    LEVEL: gl.constexpr,
) -> gl.tensor:
    """One level's pairs; other entries are garbage. It takes all channels at once, since each fence is a long wait."""
    i, j = indices(TILE, TILE, WIDE_ACC)
    exponents = matmul(level_span(i, j, LEVEL), gates)
    rows, columns = level_operands(load_wide(queries), load_wide(keys), exponents, i, LEVEL)
    columns = in_shared(columns)
    fence_async_shared()  # orders the store of `columns` before the wgmma that reads it
    return matmul(rows, columns.permute((1, 0)))


@gluon.jit
def pick_blocks(x: gl.tensor, FLIP: gl.constexpr) -> gl.tensor:
    """[4, 16, 16] from [64, 64]: block [w, w ^ FLIP] for warp w."""
    block = gl.arange(0, SUB_CHUNKS, gl.SliceLayout(1, gl.SliceLayout(2, WARP_ACC)))[:, None][:, :, None] ^ FLIP
    for bit in gl.static_range(1, -1, -1):
        first, second = gl.split(x.reshape(SUB_CHUNKS, SUB_CHUNK, 2, SUB_CHUNK << bit).permute(0, 1, 3, 2))
        x = gl.where(block >> bit & 1 == 0, relabel(first, WARP_ACC), relabel(second, WARP_ACC))
    return x


@gluon.jit
def start_copy(
    x: Strided, batch: gl.tensor, first: gl.tensor, count: gl.tensor, head: gl.tensor
) -> gl.shared_memory_descriptor:
    """cp.async of both halves of the channels, [2, 64, 64]. As two copies, Triton would put a barrier between them."""
    tile = gl.allocate_shared_memory(gl.bfloat16, (2 * TILE, TILE), RUNS_SHARED)
    i, j = indices(2 * TILE, TILE, ROWS)
    pointers = token_pointers(x, batch, first + i % TILE, head) + (i // TILE * TILE + j)
    async_load(tile, pointers, i % TILE < count)
    return reinterpret(tile, gl.bfloat16, (2, TILE, TILE), RUNS_SHARED)


@gluon.jit
def prefetch_rows(x: Strided, batch: gl.tensor, tokens: gl.tensor, head: gl.tensor, half: gl.tensor) -> None:
    """Into L2. Each thread asks for half a row of 128 channels."""
    LINE: gl.constexpr = 128 // x.data.dtype.element_ty.itemsize
    for offset in gl.static_range(0, TILE, LINE):
        pointers = token_pointers(x, batch, tokens, head) + (half * TILE + offset)
        gl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [pointers], gl.int32, False, 1)


@gluon.jit
def prefetch_chunk(
    q: Strided,
    k: Strided,
    g: Strided,
    batch: gl.tensor,
    first: gl.tensor,
    head: gl.tensor,
    cu_seqlens: gl.tensor,
    sequences: gl.tensor,
    length: gl.tensor,
    GROUP: gl.constexpr,
) -> None:
    """`first` may lie beyond the end of its batch row."""
    if cu_seqlens is None:
        batch, first = gl.minimum(batch + first // length, sequences - 1), first % length
    i, half = indices(TILE, 2, gl.BlockedLayout([1, 1], [16, 2], [4, 1], [1, 0]))
    tokens = gl.minimum(first + i, length - 1)
    prefetch_rows(q, batch, tokens, head // GROUP, half)
    prefetch_rows(k, batch, tokens, head // GROUP, half)
    prefetch_rows(g, batch, tokens, head, half)


@gluon.jit(do_not_specialize=["sequences", "length"])
def prepare_sm90_kernel(
    q: Strided,
    k: Strided,
    g: Strided,
    beta: Strided,
    A_log: gl.tensor,
    dt_bias: gl.tensor,
    lower_bound: gl.tensor,
    scale: gl.tensor,
    terms: ChunkTerms,
    gates: gl.tensor,
    record: ChunkRecord,
    cu_seqlens: gl.tensor,
    sequences: gl.tensor,
    length: gl.tensor,
    CHUNK: gl.constexpr,
    HV: gl.constexpr,
    GROUP: gl.constexpr,
    K: gl.constexpr,
    SIGMOID_SCALE: gl.constexpr,
    resets: gl.tensor,
) -> None:
    chunk_index, head = gl.program_id(0) // HV, gl.program_id(0) % HV
    batch, first, count = locate_chunk(chunk_index, cu_seqlens, sequences, length, CHUNK)
    if count <= 0:
        return
    row = head_major_row(head, batch, first, cu_seqlens, sequences, length)
    queries = start_copy(q, batch, first, count, head // GROUP)
    keys = start_copy(k, batch, first, count, head // GROUP)
    async_copy.commit_group()
    t = gl.arange(0, TILE, gl.SliceLayout(1, ACC))
    betas = load_beta(token_pointers(beta, batch, first + t, head), t < count, SIGMOID_SCALE)

    # The gates.
    i, channels = indices(TILE, K, RAW_GATES)
    raw = gl.load(token_pointers(g, batch, first + i, head) + channels, i < count, 0.0)
    prefetch_chunk(q, k, g, batch, first + gl.cdiv(AHEAD, HV) * CHUNK, head, cu_seqlens, sequences, length, GROUP)
    gate = log_gate(raw, i < count, A_log, dt_bias, lower_bound, head, channels, K) * LOG2_E
    gate = with_resets(gate, resets, first + i, i < count)
    gl.store(terms.decay + gl.program_id(0).to(gl.int64) * K + channels, gl.exp2(gl.sum(gate, 0))[None, :])
    gate = gl.inline_asm_elementwise("cvt.rn.satfinite.f16x2.f32 $0, $2, $1;", "=r,r,r", [gate], gl.float16, True, 2)
    if record is not None:
        gl.store(gates + row * K + (i * K + channels), gate, i < count)
    shared_gates = in_shared(shuffle(gate))
    gate_halves = reinterpret(shared_gates, gl.float16, (2, TILE, TILE), SHARED)
    fence_async_shared()  # orders the store of `shared_gates` before the wgmmas that read it
    async_copy.wait_group(0)  # the copies of q and k land before `near_pairs` loads them. Triton adds the barrier

    # The pairs and the scores.
    near, q_norm, k_norm = near_pairs(queries, keys, gate_halves)
    write = betas * k_norm
    shared_norm = gl.allocate_shared_memory(gl.float32, (TILE,), PLAIN, k_norm)  # to be read by column
    shared_write = gl.allocate_shared_memory(gl.float32, (TILE,), PLAIN, write)
    level4 = pick_blocks(far_pairs(queries, keys, shared_gates, 4), 1)
    level5 = far_pairs(queries, keys, shared_gates, 5)
    i, j = indices(TILE, TILE, ACC)
    pairs = gl.where(i >> 5 == j >> 5, gl.where(i >> 4 == j >> 4, repeat_blocks(near), repeat_blocks(level4)), level5)
    scores = pairs * shared_write.load(gl.SliceLayout(0, ACC))[None, :] * (scale * q_norm)[:, None]
    pairs *= shared_norm.load(gl.SliceLayout(0, ACC))[None, :]
    if record is not None:
        unit_pairs = pairs * gl.where(j <= i, q_norm[:, None], k_norm[:, None])
        store_square(record.pairs, row, count, in_shared(unit_pairs.to(gl.bfloat16)))
        gl.store(record.norms + (row + t) * 2, q_norm, t < count)
        gl.store(record.norms + (row + t) * 2 + 1, k_norm, t < count)
    scores, system = in_shared(lower_triangle(scores.to(gl.bfloat16))), pairs * -write[:, None]
    near_system, system = pick_blocks(system, 0), upper_in_shared(system)

    # The queries, decayed keys and read keys, rounded as in the portable kernel. All channels at once would spill.
    key_scale = gl.where(gl.abs(scale) > 1e-6, scale, 1.0)
    read_keys = reinterpret(keys, gl.bfloat16, keys.shape, SHARED)  # they take the place of the raw ones
    for half in range(2):
        place, gate_half = row * K + half * TILE, gate_halves.index(half)
        to_end = gl.exp2(matmul(span(i, TILE, j), gate_half))
        key = load_half(keys, half).to(gl.float32)
        store_runs(terms.decayed_keys + place, count, key * to_end * write[:, None], RUNS)
        from_start = gl.exp2(matmul(span(i, -1, j), gate_half))
        read_keys.index(half).store((key * from_start * (key_scale * k_norm)[:, None]).to(gl.bfloat16))
        query = load_half(queries, half)
        store_runs(terms.queries + place, count, query * from_start * (scale * q_norm)[:, None], RUNS)
    read_keys = reinterpret(read_keys, gl.bfloat16, (TILE, K), SHARED)

    rounded, remainder = high_and_low(solve(near_system, system))
    rounded, remainder = in_shared(rounded), in_shared(remainder)
    fence_async_shared()  # orders the stores of `rounded`, `remainder` and `read_keys` before w's wgmmas read them
    w = gl.zeros((TILE, K), gl.float32, WIDE_ACC)
    w = warpgroup_mma(rounded.permute((1, 0)), read_keys, w, use_acc=False, is_async=True)
    w = warpgroup_mma(remainder.permute((1, 0)), read_keys, w, is_async=True)
    store_square(terms.scores, row, count, scores)
    store_square(terms.ut_transform, row, count, rounded)
    if record is not None:
        store_square(record.remainder, row, count, remainder)
    # Both wgmmas finish before w is read. `deps` keeps their operands' shared memory from being reused until then.
    w, _, _, _ = warpgroup_mma_wait(0, deps=[w, rounded, remainder, read_keys])
    store_runs(terms.w + row * K, count, w * (-1 / key_scale), WIDE_RUNS)
