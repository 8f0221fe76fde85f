"""The fused kernels' consumers: each carries Sᵀ [64 values, KP] from chunk to chunk, in wgmma accumulators.

As in `common/scan.py` they compute the transpose of each equation (see `Tiles`), so that S and v_new are left operands
and stay in registers. Of a consumer's registers, ptxas gives wgmma 144: if more are live, it waits after every wgmma.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from ..common.fragments_sm90 import (
    ACC,
    LEFT,
    accumulator_layout,
    as_columns,
    in_halves,
    indices,
    narrow,
    relabel,
    runs_layout,
    start_matmul,
    transposed,
    unhoisted_indices,
    widen,
)
from ..common.states import ScanStates, load_scan_start, save_state, store_final_state
from ..common.workspace import TILE
from ..utils.sharing_sm90 import arrive_together, unhoisted
from .pipeline_sm90 import (
    Chunk,
    Pipeline,
    Tiles,
    WorkTile,
    buffer_of,
    count_chunks,
    factors_of,
    locate,
    tiles_of,
    wait_for,
)


@gluon.jit
def read_state(tiles: Tiles, state: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """Sᵀ queriesᵀ and Sᵀ read_keysᵀ. Registers hold a bf16 copy of only 64 key channels at a time."""
    halves = (state,) if state.shape[1] == TILE else gl.split(state.reshape(TILE, 2, TILE).permute(0, 2, 1))
    out = gl.zeros((TILE, TILE), gl.float32, ACC)
    prediction = out
    for half in gl.static_range(len(halves)):
        entering = relabel(narrow(halves[half]), LEFT)
        queries, read_keys = in_halves(tiles.queries).index(half), in_halves(tiles.read_keys).index(half)
        out = warpgroup_mma(entering, transposed(queries), out, use_acc=half > 0, is_async=True)
        prediction = warpgroup_mma(entering, transposed(read_keys), prediction, use_acc=half > 0, is_async=True)
        out, prediction, _ = warpgroup_mma_wait(0, deps=[out, prediction, entering])
    return out, prediction


@gluon.jit
def start_v_new(tiles: Tiles, residual: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """The running wgmma, and its operand."""
    residual = relabel(residual, LEFT)
    return start_matmul(residual, tiles.ut_transform), residual


@gluon.jit
def as_update(x: gl.tensor, KP: gl.constexpr) -> gl.tensor:
    """The left operand of the state's wgmma."""
    return relabel(narrow(x), gl.DotOperandLayout(0, accumulator_layout(KP), 2))


@gluon.jit
def record_state(
    chunk_states: gl.tensor, rounded: gl.tensor, place: Chunk, first_value: gl.tensor, VARIANT: gl.constexpr
) -> None:
    """A bf16 tile of a state, or of its gradient, in [chunks, HV, VP, KP]."""
    KP: gl.constexpr = VARIANT.KP
    values, keys = indices(TILE, KP, runs_layout(KP))
    pointers = chunk_states + (place.tile * VARIANT.VP + first_value) * KP + (values * KP + keys)
    gl.store(pointers, gl.convert_layout(rounded, runs_layout(KP)), (place.count > 0) & (first_value < VARIANT.VP))


@gluon.jit
def state_place(first_value: gl.tensor, VARIANT: gl.constexpr) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """The keys, the values and the mask of a consumer's tile of Sᵀ.

    Each use calls it anew. Kept in registers across the loop, they or the pointers made from them cause spills in it.
    """
    values, keys = unhoisted_indices(VARIANT.KP, accumulator_layout(VARIANT.KP))
    values += first_value
    return keys, values, (values < VARIANT.V) & (keys < VARIANT.K)


@gluon.jit
def store_summary(
    summaries: gl.tensor,
    tile: gl.tensor,
    work: WorkTile,
    first: gl.tensor,
    COLUMNS: gl.constexpr,
    VARIANT: gl.constexpr,
) -> None:
    """64 columns of a transition or an offset, from the `first` on. They are contiguous: [rows, HV, K, COLUMNS]."""
    i, keys = indices(TILE, VARIANT.KP, accumulator_layout(VARIANT.KP))
    # A thread has one address. Its other elements lie at constant distances from it.
    own_column, own_key = unhoisted(i & ~8) + first, unhoisted(keys & 6)
    start = summaries + (work.segment.row.to(gl.int64) * VARIANT.HV + work.head) * (VARIANT.K * COLUMNS)
    pointers = start + (own_key * COLUMNS + own_column) + ((keys & ~6) * COLUMNS + (i & 8))
    gl.store(pointers, tile, (own_column < COLUMNS) & (keys & ~7 < VARIANT.K))  # both sizes are multiples of 16


@gluon.jit
def scan_consumer(
    pipeline: Pipeline,
    work: WorkTile,
    states: ScanStates,
    chunk_states: gl.tensor,  # for `return_intermediate_states`
    offsets: gl.tensor,  # for a leading segment
    HALF: gl.constexpr,
    VARIANT: gl.constexpr,
) -> None:
    first_value = work.first_value + HALF * TILE
    keys, values, in_state = state_place(first_value, VARIANT)
    state = load_scan_start(states, work.segment, work.head, keys, values, in_state)
    if chunk_states is not None:
        record_state(chunk_states, narrow(state), locate(work, 0, VARIANT), first_value, VARIANT)
    for chunk in range(count_chunks(work, VARIANT)):
        if states.SAVES:
            keys, values, in_state = state_place(first_value, VARIANT)
            save_state(states, state, work.segment.first_chunk + chunk, work.head, keys, values, in_state)
        tiles, factors = tiles_of(pipeline, chunk), factors_of(pipeline, chunk)
        value_tile = in_halves(tiles.v).index(HALF)
        wait_for(pipeline.full, chunk)  # orders the loader's and the producer's writes before the reads here

        out, prediction = read_state(tiles, state)
        value = transposed(value_tile).load(ACC)
        read, query = as_columns(factors.read), as_columns(factors.query)
        residual = narrow(widen(value) + prediction * read)
        out *= query
        v_new, residual = start_v_new(tiles, residual)
        write = as_columns(factors.write)
        v_new, _ = warpgroup_mma_wait(0, deps=[v_new, residual])
        state *= factors.decay.load(gl.SliceLayout(0, accumulator_layout(VARIANT.KP)))[None, :]

        rounded, written = relabel(narrow(v_new), LEFT), as_update(v_new * write, VARIANT.KP)
        out = warpgroup_mma(rounded, transposed(tiles.scores), out, is_async=True)
        next_state = warpgroup_mma(written, tiles.keys, state, is_async=True)
        out, _ = warpgroup_mma_wait(1, deps=[out, rounded])
        transposed(value_tile).store(narrow(out))
        state, _ = warpgroup_mma_wait(0, deps=[next_state, written])
        arrive_together(buffer_of(pipeline.empty, chunk))
        if chunk_states is not None:  # at the top of the loop, this bf16 copy would stay in registers for `read_state`
            record_state(chunk_states, narrow(state), locate(work, chunk + 1, VARIANT), first_value, VARIANT)
    if offsets is None:
        keys, values, in_state = state_place(first_value, VARIANT)
        store_final_state(states, state, work.segment, work.head, keys, values, in_state)
    else:
        store_summary(offsets, state, work, first_value, VARIANT.V, VARIANT)


@gluon.jit
def by_thread(state: gl.tensor) -> gl.tensor:
    """[64, KP] as [KP / 8, 512], in which each thread has runs of four."""
    BLOCKS: gl.constexpr = state.shape[1] // 8
    return state.reshape(4, 2, 8, BLOCKS, 4, 2).permute(3, 0, 2, 4, 1, 5).reshape(BLOCKS, 512)


@gluon.jit
def park(state: gl.tensor) -> gl.shared_memory_descriptor:
    runs = by_thread(state)
    return gl.allocate_shared_memory(gl.float32, runs.shape, gl.SwizzledSharedLayout(1, 1, 1, [1, 0]), runs)


@gluon.jit
def swap(parked: gl.shared_memory_descriptor, state: gl.tensor) -> gl.tensor:
    other = parked.load(gl.BlockedLayout([1, 4], [1, 32], [1, 4], [1, 0]))
    parked.store(by_thread(state))
    other = other.reshape(parked.shape[0], 4, 8, 4, 2, 2).permute(1, 4, 2, 0, 3, 5).reshape(state.shape)
    return relabel(other, accumulator_layout(state.shape[1]))


@gluon.jit
def summary_consumer(
    pipeline: Pipeline,
    work: WorkTile,
    transitions: gl.tensor,
    offsets: gl.tensor,
    HALF: gl.constexpr,
    VARIANT: gl.constexpr,
) -> None:
    """It carries two tiles (see `common/summary.py`): the offset from zero, and the transition from I with v = 0.

    Registers hold one, and the other is parked in shared memory. They swap once in each chunk.
    """
    STATE: gl.constexpr = accumulator_layout(VARIANT.KP)
    sources, keys = indices(TILE, VARIANT.KP, STATE)
    identity = gl.where(sources + HALF * TILE == keys, 1.0, 0.0)
    state, parked = gl.zeros_like(identity), park(identity)

    chunks = count_chunks(work, VARIANT)
    for chunk in range(chunks):
        tiles, factors = tiles_of(pipeline, chunk), factors_of(pipeline, chunk)
        wait_for(pipeline.full, chunk)  # orders the loader's and the producer's writes before the reads here
        for turn in range(2):  # unrolled, the warpgroups' loops would outgrow the instruction cache
            entering = relabel(narrow(state), LEFT)
            prediction = start_matmul(entering, transposed(tiles.read_keys))
            read = as_columns(factors.read)
            prediction, _ = warpgroup_mma_wait(0, deps=[prediction, entering])
            if (chunk + turn) % 2 == 0:
                residual = narrow(widen(transposed(in_halves(tiles.v).index(HALF)).load(ACC)) + prediction * read)
            else:
                residual = narrow(prediction * read)
            v_new, operand = start_v_new(tiles, residual)
            write = as_columns(factors.write)
            v_new, _ = warpgroup_mma_wait(0, deps=[v_new, operand])
            # Summed apart from the state, as in `scan_segment`.
            update = warpgroup_mma(as_update(v_new * write, VARIANT.KP), tiles.keys, identity, use_acc=False)
            # In each branch, so that the parked tile is loaded straight into the state's registers.
            if turn == 0:
                state = swap(parked, state * factors.decay.load(gl.SliceLayout(0, STATE))[None, :] + update)
            else:
                state = state * factors.decay.load(gl.SliceLayout(0, STATE))[None, :] + update
        arrive_together(buffer_of(pipeline.empty, chunk))

    if chunks % 2 == 1:
        state = swap(parked, state)
    store_summary(offsets, state, work, work.first_value + HALF * TILE, VARIANT.V, VARIANT)
    if work.first_value == 0:
        store_summary(transitions, swap(parked, state), work, HALF * TILE, VARIANT.K, VARIANT)
