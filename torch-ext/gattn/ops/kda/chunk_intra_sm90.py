"""KDA's token-parallel forward (`chunk_intra.py`) for Hopper, in Gluon: the `CompactTerms` that the fused scan reads.

A program is one warpgroup, and takes one chunk and head. It loads q, k and g [64, KP] into shared memory once. No
one unit bounds it: the exponentials, shared memory, instruction issue and DRAM are each about half busy.

Registers are at their limit: with a few more live values, ptxas spills or waits after every wgmma. Read the SASS after
any change.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
)

from ..common.copies_sm90 import copy_tokens_in, row_pointers, store_rows, triangle_places
from ..common.fragments_sm90 import (
    ACC,
    in_shared,
    in_shared_vector,
    indices,
    narrow,
    with_type,
)
from ..common.gate import load_beta, log_gate, with_resets
from ..common.solve import SUB_CHUNK
from ..common.solve_sm90 import NARROW_SHARED, solve_blocks, solve_type
from ..common.workspace import TILE, TRIANGLES_WIDTH, CompactTerms
from ..utils.card import H100
from ..utils.sequences import head_major_row, locate_chunk
from ..utils.sharing_sm90 import ROWS, SHARED, VECTOR
from ..utils.tiles import LOG2_E, Buffer, Strided, token_pointers
from .level_tokens_sm90 import HALF, swizzled_for_levels
from .levels_sm90 import all_pairs
from .pairs_sm90 import Pairs, scaled, store_lower

AHEAD = gl.constexpr(160)  # a program prefetches the inputs of the program about this many after it
SMS = gl.constexpr(H100.multiprocessors)


class Factors(NamedTuple):
    """`CompactTerms.factors` in shared memory."""

    read: Buffer
    write: Buffer
    query: Buffer


@gluon.constexpr_function
def raw_gate_layout(columns: int) -> gl.DistributedLinearLayout:
    """The layout in which g is loaded. A warp has all tokens of its channels, so their sum stays inside it."""
    registers, lanes = [[0, 1], [0, 2], [8, 0], [16, 0], [32, 0]], [[0, 4], [0, 8], [2, 0], [4, 0], [1, 0]]
    if columns == 128:
        registers, lanes = [*registers, [1, 0]], [[0, 4], [0, 8], [0, 16], [4, 0], [2, 0]]
    return gl.DistributedLinearLayout(registers, lanes, [[0, columns // 4], [0, columns // 2]], [], [64, columns])


@gluon.jit
def prefetch_rows(
    x: Strided, batch: gl.tensor, first: gl.tensor, count: gl.tensor, head: gl.tensor, K: gl.constexpr
) -> None:
    """Into L2. Two threads share a row, and ask for its cache lines from both ends."""
    LINE: gl.constexpr = 128 // x.data.dtype.element_ty.itemsize
    i, end = indices(TILE, 2, gl.BlockedLayout([1, 1], [16, 2], [4, 1], [1, 0]))
    rows = token_pointers(x, batch, first, head) + gl.minimum(i, count - 1) * x.token_stride
    for offset in gl.static_range(0, K // 2, LINE):
        pointers = rows + gl.where(end == 0, offset, K - 1 - offset)
        gl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [pointers], gl.int32, False, 1)


@gluon.jit
def prefetch_chunk(
    q: Strided,
    k: Strided,
    g: Strided,
    batch: gl.tensor,
    first: gl.tensor,
    head: gl.tensor,
    length: gl.tensor,
    GROUP: gl.constexpr,
    K: gl.constexpr,
) -> None:
    """`first` may lie before the start of its batch row."""
    batch, first = gl.where(first >= 0, batch, batch - 1), gl.where(first >= 0, first, first + length)
    if (batch >= 0) & (first >= 0):
        prefetch_rows(q, batch, first, length - first, head // GROUP, K)
        prefetch_rows(k, batch, first, length - first, head // GROUP, K)
        prefetch_rows(g, batch, first, length - first, head, K)


@gluon.jit
def solve_pairs(system: Pairs, DTYPE: gl.constexpr) -> gl.shared_memory_descriptor:
    """Tᵀ, from N."""
    tile = gl.allocate_shared_memory(DTYPE, (TILE, TILE), SHARED)
    tile.slice(HALF, HALF).slice(0, HALF, dim=1).store(narrow(system.level5, DTYPE))
    level4 = gl.allocate_shared_memory(DTYPE, system.level4.shape, NARROW_SHARED, narrow(system.level4, DTYPE))
    solve_blocks(system.near, (level4.slice(0, SUB_CHUNK), level4.slice(SUB_CHUNK, SUB_CHUNK)), tile)
    return with_type(tile, gl.bfloat16)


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
    compact: CompactTerms,
    cu_seqlens: gl.tensor,
    sequences: gl.tensor,
    length: gl.tensor,
    CHUNK: gl.constexpr,
    HV: gl.constexpr,
    GROUP: gl.constexpr,
    K: gl.constexpr,
    KP: gl.constexpr,
    NORMALIZE: gl.constexpr,
    SIGMOID_SCALE: gl.constexpr,
    resets: gl.tensor,
) -> None:
    # From the last chunk to the first, so that the scan starts on what is still in the L2 cache.
    tile = gl.num_programs(0) - 1 - gl.program_id(0)
    chunk_index, head = tile // HV, tile % HV
    batch, first, count = locate_chunk(chunk_index, cu_seqlens, sequences, length, CHUNK)
    if count <= 0:
        return
    row, tile = head_major_row(head, batch, first, cu_seqlens, sequences, length), tile.to(gl.int64)
    i, channels = indices(TILE, KP, raw_gate_layout(KP))
    mask = (i < count) & (channels < K)
    own = i & (6 if KP == 128 else 7)  # the bits that differ between threads
    pointers = row_pointers(token_pointers(g, batch, first, head), g.token_stride, own, i ^ own, channels)
    raw = gl.load(pointers, mask, 0.0, eviction_policy="evict_first")
    queries = gl.allocate_shared_memory(gl.bfloat16, (TILE, KP), swizzled_for_levels(KP))
    keys = gl.allocate_shared_memory(gl.bfloat16, (TILE, KP), swizzled_for_levels(KP))
    copy_tokens_in(queries, q, batch, first, count, head // GROUP, 0, K)
    copy_tokens_in(keys, k, batch, first, count, head // GROUP, 0, K)
    async_copy.commit_group()
    t = gl.arange(0, TILE, gl.SliceLayout(1, ACC))
    betas = load_beta(token_pointers(beta, batch, first + t, head), t < count, SIGMOID_SCALE)
    if gl.program_id(0) + AHEAD >= 4 * SMS:  # the first wave's programs start together
        prefetch_chunk(q, k, g, batch, first - gl.cdiv(AHEAD, HV) * CHUNK, head, length, GROUP, K)

    gate = log_gate(raw, mask, A_log, dt_bias, lower_bound, head, channels, K) * LOG2_E
    gate = with_resets(gate, resets, first + i, i < count)
    # Summed in fp32, because a long memory multiplies thousands of these.
    gl.store(compact.decay + tile * KP + channels, gl.exp2(gl.sum(gate, 0))[None, :])
    gates = in_shared(
        gl.inline_asm_elementwise("cvt.rn.satfinite.f16x2.f32 $0, $2, $1;", "=r,r,r", [gate], gl.float16, True, 2)
    )
    fence_async_shared()  # orders the store of the gates before the wgmmas that read them
    async_copy.wait_group(0)  # the copies of q and k land before `near_pairs` loads them. Triton adds the barrier
    store_rows(compact.gates, row, count, gates)

    key_pairs, query_pairs, k_norm, q_norm = all_pairs(queries, keys, gates, NORMALIZE)
    write, query_scale = betas * k_norm, scale * q_norm
    factors = Factors(in_shared_vector(-k_norm), in_shared_vector(write), in_shared_vector(query_scale))
    for number in gl.static_range(3):
        pointers = compact.factors + (tile * 3 + number) * TILE + gl.arange(0, TILE, VECTOR)
        gl.store(pointers, factors[number].load(VECTOR))
    scores = scaled(query_pairs, factors.query, factors.write)
    store_lower(compact.triangles + row * TRIANGLES_WIDTH, TRIANGLES_WIDTH, count, scores)
    ut_transform = solve_pairs(scaled(key_pairs, factors.read, factors.write), solve_type(NORMALIZE))
    places, is_stored = triangle_places(compact.triangles, row, count, False)
    gl.store(places, ut_transform.load(ROWS), is_stored)
