"""The scan that carries the state from chunk to chunk, and its reverse for the gradients.

A family's token-parallel stage turns each chunk into `ChunkTerms`. With e the error of each token's prediction of its
value, what is left is

    e = inverseᵀ v + readers S;    o = queries S + scores e;    S ← decay ⊙ S + writersᵀ e

The kernels work on the transpose of every line. The state and e are then always the left operand of a product, which
the tensor cores take from registers, so nothing on the serial path goes through shared memory.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..utils.launch import architecture
from ..utils.rehearsal import launch
from ..utils.sequences import Sequences, head_major_row, locate_sequence
from ..utils.tiles import (
    Buffer,
    Strided,
    StridedState,
    load_tokens,
    power_of_two,
    state_pointers,
    strided,
    to_operand,
    token_pointers,
)

# Tokens in a chunk, and the channels that the chunk kernels take at a time. Narrower heads are padded to it: with
# tiles of 32 columns, the ptxas in Triton 3.6 gave wrong results and illegal accesses on Hopper.
CHUNK = 64
TILE = tl.constexpr(CHUNK)


class ChunkTerms(NamedTuple):
    """What the scan reads, head-major so that a chunk is one block of memory. Channels are padded with zeros."""

    queries: Buffer  # [HV, tokens, KP]: scaled, and decayed from the chunk's start
    readers: Buffer  # [HV, tokens, KP]: −inverseᵀ (keys decayed from the chunk's start)
    writers: Buffer  # [HV, tokens, KP]: beta · keys, decayed to the chunk's end
    scores: Buffer  # [HV, tokens, 64]: each query against the beta · keys of its chunk, up to its own
    inverse: Buffer  # [HV, tokens, 64]: (I + Mᵀ)⁻¹, where M holds each key against the beta · keys before it
    decay: Buffer  # [slots, HV, KP], fp32: over the whole chunk


class ScanShape(NamedTuple):
    value_block: int  # with the warps, such that the state stays in registers
    warps: int
    chunks_in_flight: dict[int, int]  # by compute capability, as shared memory allows
    otherwise: int  # what fits in 99 KiB


# By the terms' bytes per element, and KP. Fewer than 64 value channels take `mma.sync`, which is the faster in tf32.
SHAPES = {
    (2, 64): ScanShape(64, 4, {80: 3, 90: 3, 100: 3}, 2),
    (2, 128): ScanShape(64, 4, {80: 3, 90: 3, 100: 2}, 2),
    (2, 256): ScanShape(32, 8, {80: 2, 90: 2, 100: 2}, 1),
    (4, 64): ScanShape(32, 8, {80: 2, 90: 2, 100: 2}, 1),
    (4, 128): ScanShape(32, 8, {90: 2, 100: 2}, 1),
    (4, 256): ScanShape(16, 8, {}, 1),
}


def padded_keys(size: int) -> int:
    """KP. A scan program holds all key channels in one tile."""
    return max(CHUNK, power_of_two(size))


def padded_values(size: int) -> int:
    """VP. Value channels are cut into tiles."""
    return -(-size // CHUNK) * CHUNK


def scan_config(terms: ChunkTerms, key_size: int, value_size: int) -> dict[str, int]:
    heads, _, key_columns = terms.queries.shape
    shape = SHAPES[terms.queries.element_size(), key_columns]
    return {
        "HV": heads,
        "K": key_size,
        "V": value_size,
        "KP": key_columns,
        "VP": padded_values(value_size),
        "BV": shape.value_block,
        "STAGES": shape.chunks_in_flight.get(architecture(), shape.otherwise),
        "num_warps": shape.warps,
        "maxnreg": 255,  # left to itself, ptxas answers a spill by falling back to 32 registers
    }


def scan(
    terms: ChunkTerms,
    v: Tensor,
    o: Tensor,
    initial_state: StridedState | None,
    final_state: StridedState | None,
    errors: Tensor | None,
    states: Tensor | None,
    sequences: Sequences,
    key_size: int,
    chunk: int,
) -> None:
    """Write o and, if given, the final states, e [HV, tokens, VP] and each chunk's first state [slots, HV, VP, KP]."""
    config = scan_config(terms, key_size, v.shape[3])
    scan_kernel[(sequences.total * config["HV"] * config["VP"] // config["BV"],)](
        terms,
        strided(v),
        strided(o),
        initial_state,
        final_state,
        errors,
        states,
        *sequences.kernel_arguments,
        CHUNK=chunk,
        **config,
    )


def scan_backward(
    terms: ChunkTerms,
    do: Strided,
    d_final_state: StridedState | None,
    d_initial_state: StridedState | None,
    sequences: Sequences,
    key_size: int,
) -> tuple[Tensor, Tensor]:
    """The gradients of e and of each chunk's last state, laid out as in `scan`. Writes `d_initial_state` if given."""
    config = scan_config(terms, key_size, do.data.shape[3])
    d_errors = terms.queries.new_empty(config["HV"], sequences.tokens, config["VP"])
    d_states = terms.queries.new_empty(len(terms.decay), config["HV"], config["VP"], config["KP"])
    launch(scan_backward_kernel, sequences.total * config["HV"] * config["VP"] // config["BV"])(
        terms, do, d_final_state, d_initial_state, d_errors, d_states, *sequences.kernel_arguments, **config
    )
    return d_errors, d_states


@triton.jit
def load_rows(pointer: tl.tensor, first_row: tl.tensor, valid: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """A chunk's rows of a head-major workspace."""
    offsets = tl.arange(0, TILE)[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]
    return tl.load(pointer + first_row * WIDTH + offsets, mask=valid, other=0.0)


@triton.jit
def load_state(
    state: StridedState, n: tl.tensor, head: tl.tensor, keys: tl.tensor, values: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    """A tile of a state in fp32, or zeros where there is none."""
    if state is None:
        tile = tl.zeros(mask.shape, tl.float32)
    else:
        tile = tl.load(state_pointers(state, n, head, keys, values), mask=mask, other=0.0).to(tl.float32)
    return tile


@triton.jit(do_not_specialize=["sequences", "length"])
def scan_kernel(
    terms: ChunkTerms,
    v: Strided,
    o: Strided,
    initial_state: StridedState,
    final_state: StridedState,
    errors: tl.tensor,
    states: tl.tensor,
    cu_seqlens: tl.tensor,
    sequences: tl.tensor,
    length: tl.tensor,
    CHUNK: tl.constexpr,
    HV: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    KP: tl.constexpr,
    VP: tl.constexpr,
    BV: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    operand: tl.constexpr = terms.queries.dtype.element_ty
    program, part = tl.program_id(0) // (VP // BV), tl.program_id(0) % (VP // BV)
    n, head = program // HV, program % HV
    batch, start, count, first_slot = locate_sequence(n, cu_seqlens, length, CHUNK)
    first_row = head_major_row(head, batch, start, cu_seqlens, sequences, length)
    t, keys, values = tl.arange(0, TILE)[:, None], tl.arange(0, KP)[None, :], part * BV + tl.arange(0, BV)
    in_state = (values < V)[:, None] & (keys < K)

    state = load_state(initial_state, n, head, keys, values[:, None], in_state)  # Sᵀ
    for chunk in tl.range(0, tl.cdiv(count, CHUNK), num_stages=STAGES):
        row, tokens = first_row + chunk * CHUNK, start + chunk * CHUNK + t
        tile = (first_slot + chunk).to(tl.int64) * HV + head
        valid = t < tl.minimum(count - chunk * CHUNK, CHUNK)
        in_values = valid & (values < V)[None, :]

        entering = to_operand(state, operand)
        if states is not None:
            tl.store(states + tile * (VP * KP) + (values[:, None] * KP + keys), entering)
        value = to_operand(load_tokens(v, batch, tokens, head, values[None, :], in_values), operand)
        error = tl.dot(value.T, load_rows(terms.inverse, row, valid, TILE))
        error = tl.dot(entering, load_rows(terms.readers, row, valid, KP).T, error)
        out = tl.dot(entering, load_rows(terms.queries, row, valid, KP).T)
        state *= tl.load(terms.decay + tile * KP + tl.arange(0, KP))[None, :]
        error = to_operand(error, operand)
        out = tl.dot(error, load_rows(terms.scores, row, valid, TILE).T, out)
        state = tl.dot(error, load_rows(terms.writers, row, valid, KP), state)
        if errors is not None:
            tl.store(errors + row * VP + (t * VP + values[None, :]), error.T, mask=valid)
        out = out.to(o.data.dtype.element_ty).T
        tl.store(token_pointers(o, batch, tokens, head) + values[None, :], out, mask=in_values)

    if final_state is not None:
        tl.store(state_pointers(final_state, n, head, keys, values[:, None]), state, mask=in_state)


@triton.jit(do_not_specialize=["sequences", "length"])
def scan_backward_kernel(
    terms: ChunkTerms,
    do: Strided,
    d_final_state: StridedState,
    d_initial_state: StridedState,
    d_errors: tl.tensor,
    d_states: tl.tensor,
    cu_seqlens: tl.tensor,
    sequences: tl.tensor,
    length: tl.tensor,
    HV: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    KP: tl.constexpr,
    VP: tl.constexpr,
    BV: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """de = scoresᵀ do + writers dS;    dS ← decay ⊙ dS + queriesᵀ do + readersᵀ de"""
    operand: tl.constexpr = terms.queries.dtype.element_ty
    program, part = tl.program_id(0) // (VP // BV), tl.program_id(0) % (VP // BV)
    n, head = program // HV, program % HV
    batch, start, count, first_slot = locate_sequence(n, cu_seqlens, length, TILE)
    first_row = head_major_row(head, batch, start, cu_seqlens, sequences, length)
    t, keys, values = tl.arange(0, TILE)[:, None], tl.arange(0, KP)[None, :], part * BV + tl.arange(0, BV)
    in_state = (values < V)[:, None] & (keys < K)

    d_state = load_state(d_final_state, n, head, keys, values[:, None], in_state)
    chunks = tl.cdiv(count, TILE)
    for step in tl.range(0, chunks, num_stages=STAGES):
        chunk = chunks - 1 - step
        row, tokens = first_row + chunk * TILE, start + chunk * TILE + t
        tile = (first_slot + chunk).to(tl.int64) * HV + head
        valid = t < count - chunk * TILE
        in_values = valid & (values < V)[None, :]

        leaving = to_operand(d_state, operand)
        tl.store(d_states + tile * (VP * KP) + (values[:, None] * KP + keys), leaving)
        d_out = to_operand(load_tokens(do, batch, tokens, head, values[None, :], in_values), operand).T
        d_error = tl.dot(d_out, load_rows(terms.scores, row, valid, TILE))
        d_error = tl.dot(leaving, load_rows(terms.writers, row, valid, KP).T, d_error)
        d_state *= tl.load(terms.decay + tile * KP + tl.arange(0, KP))[None, :]
        d_error = to_operand(d_error, operand)
        d_state = tl.dot(d_out, load_rows(terms.queries, row, valid, KP), d_state)
        d_state = tl.dot(d_error, load_rows(terms.readers, row, valid, KP), d_state)
        tl.store(d_errors + row * VP + (t * VP + values[None, :]), d_error.T, mask=valid)

    if d_initial_state is not None:
        tl.store(state_pointers(d_initial_state, n, head, keys, values[:, None]), d_state, mask=in_state)
