"""The gradients' kernel: its list of work, its shared memory and mbarriers, and the loader that fills them.

A *tile* is one chunk of one key head, and a *step* is one of its value heads. A step's operands come in two parts:

    values    do, dv, v_new, S and dS, 64 value channels at a time, through a ring of two stages
    keys      q, k and the gates' terms, in one stage. They land while the consumer works on the values
"""

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from ...common.copies_sm90 import copy_in, copy_tokens_in
from ...common.fragments_sm90 import indices
from ...common.workspace import TILE, CompactTerms
from ...utils.sequences import load_boundary, locate_chunk, locate_chunk_in
from ...utils.sharing_sm90 import PLAIN, SHARED, arrive_together, async_load, new_barriers, reinterpret, unhoisted
from ...utils.tiles import Buffer, Strided
from ..arguments import GATE_VECTORS, MOST_TILES, Scanned, TokenInputs
from ..pipeline_sm90 import buffer_of, new_tiles

VECTORS_SIZE = gl.constexpr(16 * TILE.value)  # the next power of two
RUNS = gl.constexpr(gl.BlockedLayout([4], [32], [4], [0]))  # 16 bytes of fp32 for each of the loader's threads


class WorkList(NamedTuple):
    """A program's tiles that have tokens. The first four are [MOST_TILES] in shared memory."""

    tiles: Buffer  # chunk index · key heads + key head
    batches: Buffer
    firsts: Buffer
    counts: Buffer
    total: gl.tensor
    rows: gl.tensor  # the tokens of the whole batch
    length: gl.tensor


class Place(NamedTuple):
    """Where a step's data lies."""

    batch: gl.tensor
    first: gl.tensor  # token
    count: gl.tensor  # of its tokens
    head: gl.tensor  # the value head
    token: gl.tensor  # `first`, in the flattened batch
    tile: gl.tensor  # in [chunks, HV, ...] workspaces


@gluon.jit
def search_each(index: gl.tensor, cu_seqlens: gl.tensor, sequences: gl.tensor, length: gl.tensor) -> gl.tensor:
    """`sequence_of_chunk` for a tensor of chunk indices. All take the same number of halvings."""
    low, size = index * 0, sequences
    while size > 1:
        middle = low + size // 2
        low = gl.where(load_boundary(cu_seqlens, middle, length) // TILE + middle <= index, middle, low)
        size -= size // 2
    return low


@gluon.jit
def listed(x: gl.tensor, is_at: gl.tensor) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(gl.int32, (MOST_TILES,), PLAIN, gl.sum(gl.where(is_at, x, 0), 1))


@gluon.jit
def list_work(
    chunks: gl.tensor, cu_seqlens: gl.tensor, sequences: gl.tensor, length: gl.tensor, KEY_HEADS: gl.constexpr
) -> WorkList:
    """The programs take the tiles in turn. Each finds all of its own at once, so that no step waits for a search."""
    place, turn = indices(MOST_TILES, MOST_TILES, gl.BlockedLayout([1, 1], [1, 32], [gl.num_warps(), 1], [1, 0]))
    tiles = gl.program_id(0) + turn * gl.num_programs(0)
    index = gl.minimum(tiles // KEY_HEADS, chunks - 1)
    if cu_seqlens is None:
        batch, first, count = locate_chunk(index, None, sequences, length, TILE)
        rows = sequences.to(gl.int64) * length
    else:
        n = search_each(index, cu_seqlens, sequences, length)
        batch, first, count = locate_chunk_in(n, index, cu_seqlens, length, TILE)
        rows = length.to(gl.int64)
    used = ((tiles // KEY_HEADS < chunks) & (count > 0)).to(gl.int32)
    is_at = (used != 0) & (gl.associative_scan(used, 1, add) - 1 == place)
    total = gl.sum(gl.sum(used, 1), 0)
    lists = listed(tiles, is_at), listed(batch, is_at), listed(first, is_at), listed(count, is_at)
    return WorkList(lists[0], lists[1], lists[2], lists[3], total, rows, length)


@gluon.jit
def add(x: gl.tensor, y: gl.tensor) -> gl.tensor:
    return x + y


@gluon.jit
def entry(numbers: gl.shared_memory_descriptor, place: gl.tensor) -> gl.tensor:
    one = reinterpret(numbers, gl.int32, (MOST_TILES, 1), PLAIN).index(place)
    return gl.sum(one.load(gl.BlockedLayout([1], [32], [gl.num_warps()], [0])), 0)


@gluon.jit
def locate(work: WorkList, step: gl.tensor, GROUP: gl.constexpr, HV: gl.constexpr) -> Place:
    """Each use calls it anew, which is cheaper than the registers to keep it."""
    step = unhoisted(step).to(gl.uint32)
    place, member = (step // GROUP).to(gl.int32), step % GROUP
    tile = entry(work.tiles, place).to(gl.uint32) * GROUP + member
    batch, first = entry(work.batches, place), entry(work.firsts, place)
    token = batch.to(gl.int64) * work.length + first
    return Place(batch, first, entry(work.counts, place), (tile % HV).to(gl.int32), token, tile.to(gl.int64))


class ValueTiles(NamedTuple):
    d_out: Buffer  # [64 tokens, 64 values], as are the next two
    dv: Buffer
    v_new: Buffer
    state: Buffer  # [64 values, KP], as is the next
    d_state: Buffer


class KeyTiles(NamedTuple):
    queries: Buffer  # [64, KP], as loaded
    keys: Buffer
    read_keys: Buffer  # p, or the same buffer as the keys
    gates: Buffer  # [64, KP] in fp16, with a gate for each channel
    vectors: Buffer  # in fp32: the GATE_VECTORS, or the three `CompactTerms.factors`


class Ring(NamedTuple):
    """Use number n of a ring takes stage n % (its size)."""

    full: Buffer  # each of the loader's 128 threads arrives once its copies have landed
    empty: Buffer  # the consumer arrives once it has read the stage


class Pipeline(NamedTuple):
    value_stages: ValueTiles
    value_ring: Ring
    key_stage: KeyTiles
    key_ring: Ring


@gluon.jit
def new_key_tile(KP: gl.constexpr, DTYPE: gl.constexpr = gl.bfloat16) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(DTYPE, (TILE, KP), SHARED)


@gluon.jit
def new_pipeline(inputs: TokenInputs, VARIANT: gl.constexpr) -> Pipeline:
    KP: gl.constexpr = VARIANT.KP
    STAGES: gl.constexpr = min(2, VARIANT.VP // TILE)
    values = ValueTiles(
        new_tiles(STAGES, TILE),
        new_tiles(STAGES, TILE),
        new_tiles(STAGES, TILE),
        new_tiles(STAGES, KP),
        new_tiles(STAGES, KP),
    )
    keys, vectors = new_key_tile(KP), gl.allocate_shared_memory(gl.float32, (VECTORS_SIZE,), PLAIN)
    read_keys = keys if inputs.p is None else new_key_tile(KP)
    return Pipeline(
        values,
        Ring(new_barriers(STAGES, 128), new_barriers(STAGES, 1)),
        KeyTiles(new_key_tile(KP), keys, read_keys, new_key_tile(KP, gl.float16), vectors),
        Ring(new_barriers(1, 128), new_barriers(1, 1)),
    )


@gluon.jit
def value_tiles(pipeline: Pipeline, use: gl.tensor) -> ValueTiles:
    d_out, dv, v_new, state, d_state = pipeline.value_stages
    return ValueTiles(
        buffer_of(d_out, use), buffer_of(dv, use), buffer_of(v_new, use), buffer_of(state, use), buffer_of(d_state, use)
    )


@gluon.jit
def vector(keys: KeyTiles, NUMBER: gl.constexpr) -> gl.shared_memory_descriptor:
    return keys.vectors.slice(NUMBER * TILE, TILE)


@gluon.jit
def wait_until_full(ring: Ring, use: gl.tensor) -> None:
    """Orders the loader's copies before the consumer's reads."""
    mbarrier.wait(buffer_of(ring.full, use), use // ring.full.shape[0] & 1)


@gluon.jit
def release(ring: Ring, use: gl.tensor) -> None:
    arrive_together(buffer_of(ring.empty, use))


@gluon.jit
def wait_until_empty(ring: Ring, use: gl.tensor) -> None:
    """Orders the consumer's reads before the loader's next copies. A stage's first use does not wait."""
    mbarrier.wait(buffer_of(ring.empty, use), use // ring.empty.shape[0] & 1 ^ 1)


@gluon.jit
def copy_values(
    tiles: ValueTiles, do: Strided, scanned: Scanned, place: Place, first_value: gl.tensor, VARIANT: gl.constexpr
) -> None:
    V: gl.constexpr = VARIANT.V
    KP: gl.constexpr = VARIANT.KP
    copy_tokens_in(tiles.d_out, do, place.batch, place.first, place.count, place.head, first_value, V)
    offset = (place.token * VARIANT.HV + place.head) * V + first_value
    copy_in(tiles.dv, scanned.dv + offset, VARIANT.HV * V, place.count, V - first_value)
    copy_in(tiles.v_new, scanned.v_new + offset, VARIANT.HV * V, place.count, V - first_value)
    offset = (place.tile * VARIANT.VP + first_value) * KP
    copy_in(tiles.state, scanned.states + offset, KP, gl.to_tensor(TILE), KP)
    copy_in(tiles.d_state, scanned.d_states + offset, KP, gl.to_tensor(TILE), KP)


@gluon.jit
def copy_gate_terms(
    keys: KeyTiles, terms: CompactTerms, scanned: Scanned, place: Place, rows: gl.tensor, KP: gl.constexpr
) -> None:
    offsets = gl.arange(0, VECTORS_SIZE, RUNS)
    if terms is None:
        async_load(
            keys.vectors,
            scanned.gate_vectors + place.tile * (GATE_VECTORS * TILE) + offsets,
            offsets < GATE_VECTORS * TILE,
        )
    else:
        copy_in(keys.gates, terms.gates + (place.head * rows + place.token) * KP, KP, place.count, KP)
        async_load(keys.vectors, terms.factors + place.tile * (3 * TILE) + offsets, offsets < 3 * TILE)


@gluon.jit
def loader(
    pipeline: Pipeline,
    work: WorkList,
    inputs: TokenInputs,
    terms: CompactTerms,
    scanned: Scanned,
    VARIANT: gl.constexpr,
) -> None:
    VALUE_TILES: gl.constexpr = VARIANT.VP // TILE
    for step in tl.range(work.total * inputs.GROUP, disable_licm=True):
        for value_tile in tl.range(VALUE_TILES, disable_licm=True):
            use = step * VALUE_TILES + value_tile
            place = locate(work, step, inputs.GROUP, VARIANT.HV)
            wait_until_empty(pipeline.value_ring, use)
            copy_values(value_tiles(pipeline, use), inputs.v, scanned, place, value_tile * TILE, VARIANT)
            async_copy.mbarrier_arrive(buffer_of(pipeline.value_ring.full, use), increment_count=False)

        place, tiles = locate(work, step, inputs.GROUP, VARIANT.HV), pipeline.key_stage
        wait_until_empty(pipeline.key_ring, step)
        if step % inputs.GROUP == 0:
            head = place.head // inputs.GROUP
            copy_tokens_in(tiles.keys, inputs.k, place.batch, place.first, place.count, head, 0, VARIANT.K)
            copy_tokens_in(tiles.read_keys, inputs.p, place.batch, place.first, place.count, head, 0, VARIANT.K)
            copy_tokens_in(tiles.queries, inputs.q, place.batch, place.first, place.count, head, 0, VARIANT.K)
        copy_gate_terms(tiles, terms, scanned, place, work.rows, VARIANT.KP)
        async_copy.mbarrier_arrive(pipeline.key_ring.full.index(0), increment_count=False)
