"""The tensors that a chunked call's kernels hand to each other: the terms of the delta rule's WY (UT transform) form.

A token's *read key* r predicts its value from the state: it is p in Comba, and else k. Take a chunk of 64 tokens, one
in each row, and the state S [K, V] that enters it. With M[i, j] = beta_j r_i · k_j for j < i, decayed from j to i:

    T = (I + M)⁻¹;    w = −T (r, decayed from the chunk's start);    v_new = T v + w S
    o = queries S + scores v_new;    S ← decay ⊙ S + decayed_keysᵀ v_new

The DeltaNet and KDA papers, whose terms are primed here, differ in three ways:

- beta. They put it on the rows of M, and multiply r and v by it. Here it is on the columns, and in `scores` and
  `decayed_keys`. So T' = diag(beta) T and v_new' = diag(beta) v_new: a row of v_new is a token's prediction error.
- Sign. They subtract w' S, so w' = −diag(beta) w. Their u' = diag(beta) T v is never stored here.
- Transpose. `ut_transform` holds Tᵀ, which is upper triangular.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..utils.tiles import Buffer, power_of_two
from .inputs import DeltaInputs

# Tokens in a chunk, and channels in a tile of the chunk kernels. Narrower heads are padded to it: under Triton 3.6,
# wgmmas on tiles of 32 columns can give wrong results and illegal accesses on Hopper.
CHUNK = 64
TILE = tl.constexpr(CHUNK)
TRIANGLES_WIDTH = tl.constexpr(CHUNK + 8)

# It returns the gradients of v_new and of the states. The family calls it, so that it can free them early.
ReverseScan = Callable[[], tuple[Tensor, Tensor]]


class ChunkTerms(NamedTuple):
    """What the scan reads, head-major so that a chunk is contiguous in memory. Channels are padded with zeros."""

    queries: Buffer  # [HV, tokens, KP]: scaled, and decayed from the chunk's start
    w: Buffer  # [HV, tokens, KP]: −T (read keys decayed from the chunk's start)
    decayed_keys: Buffer  # [HV, tokens, KP]: beta · keys, decayed to the chunk's end
    scores: Buffer  # [HV, tokens, 64]: each query against the beta · keys of its chunk, up to its own
    ut_transform: Buffer  # [HV, tokens, 64]: Tᵀ = (I + Mᵀ)⁻¹
    decay: Buffer  # [chunks, HV, KP], fp32: over the whole chunk


class ChunkRecord(NamedTuple):
    """What the portable kernels record for their backward, or to return the states.

    A chunk's *pairs* are one 64 × 64 tile. Entry [i, j] is q_i · k_j for j ≤ i and k_i · (read key)_j for j > i, each
    decayed from the earlier token to the later. The lower triangle gives the scores, and the upper one Mᵀ.
    """

    pairs: Buffer  # [HV, tokens, 64], after the norms, without scale or beta
    remainder: Buffer  # [HV, tokens, 64]: Tᵀ − ut_transform, which is what rounding lost
    norms: Buffer  # [HV, tokens, the family's `norm_columns`], fp32: the factors that normalise the keys, or 1
    v_new: Buffer  # [HV, tokens, VP]
    states: Buffer  # [chunks, HV, VP, KP]: the state that enters each chunk


class CompactTerms(NamedTuple):
    """What the fused kernels read of KDA's token-parallel stage. They decay q and k themselves, and need no w."""

    # [HV, tokens, 72]: the lower triangle of the scores and the upper one of Tᵀ, packed into one tile for each chunk.
    # A row has the scores up to the end of its diagonal block of 8 columns, and then Tᵀ from that block's start.
    triangles: Buffer
    factors: Buffer  # [chunks, HV, 3, 64], fp32: −1 / |k|, beta / |k| and scale / |q|
    decay: Buffer  # as in `ChunkTerms`
    gates: Buffer  # see `new_channel_gates`


class Workspace(NamedTuple):
    terms: ChunkTerms
    gates: Tensor  # [HV, tokens, ...], in the family's own form
    record: ChunkRecord | None


def padded_keys(size: int) -> int:
    """KP. A scan program holds all key channels in one tile."""
    return max(CHUNK, power_of_two(size))


def padded_values(size: int) -> int:
    """VP. Value channels are padded to whole tiles."""
    return -(-size // CHUNK) * CHUNK


def operand_type(inputs: DeltaInputs) -> torch.dtype:
    """The type of the matmuls' operands, and of the workspace. fp32 stands for tf32.

    bf16 is much faster, but only bf16 inputs with K ≥ 64 get it. It is coarser than fp16 inputs, and fp16 itself lacks
    the range for states and gradients. With few channels, keys overlap so much that bf16's rounding errors would add up
    to more than the promised bound.
    """
    return torch.bfloat16 if inputs.q.dtype == torch.bfloat16 and inputs.q.shape[3] >= 64 else torch.float32


def new_rows(inputs: DeltaInputs, columns: int, dtype: torch.dtype | None = None) -> Tensor:
    """[HV, tokens, columns], in the operand type by default."""
    batch, length, heads, _ = inputs.v.shape
    return inputs.v.new_empty(heads, batch * length, columns, dtype=dtype or operand_type(inputs))


def new_decays(inputs: DeltaInputs, chunk: int) -> Tensor:
    shape = (inputs.sequences.max_chunks(chunk), inputs.v.shape[2], padded_keys(inputs.q.shape[3]))
    return inputs.q.new_empty(shape, dtype=torch.float32)


def new_chunk_states(inputs: DeltaInputs, chunk: int = CHUNK) -> Tensor:
    """For `ChunkRecord.states`."""
    (heads, value_size), chunks = inputs.v.shape[2:], inputs.sequences.max_chunks(chunk)
    shape = (chunks, heads, padded_values(value_size), padded_keys(inputs.q.shape[3]))
    return inputs.v.new_empty(shape, dtype=operand_type(inputs))


def new_channel_gates(inputs: DeltaInputs) -> Tensor:
    """[HV, tokens, KP]: the log gates in base 2, bounded so that they are finite in fp16."""
    return new_rows(inputs, padded_keys(inputs.q.shape[3]), torch.float16)


def new_compact_terms(inputs: DeltaInputs, chunk: int = CHUNK) -> CompactTerms:
    decay = new_decays(inputs, chunk)
    factors = decay.new_empty(*decay.shape[:2], 3, CHUNK)
    return CompactTerms(new_rows(inputs, TRIANGLES_WIDTH.value), factors, decay, new_channel_gates(inputs))


def new_workspace(inputs: DeltaInputs, gates: Tensor, norm_columns: int, chunk: int, recorded: bool) -> Workspace:
    queries, w, decayed_keys = (new_rows(inputs, padded_keys(inputs.q.shape[3])) for _ in range(3))
    scores, ut_transform = (new_rows(inputs, CHUNK) for _ in range(2))
    record = None
    if recorded:
        pairs, remainder, v_new = (new_rows(inputs, size) for size in (CHUNK, CHUNK, padded_values(inputs.v.shape[3])))
        norms = new_rows(inputs, norm_columns, torch.float32)
        record = ChunkRecord(pairs, remainder, norms, v_new, new_chunk_states(inputs, chunk))
    terms = ChunkTerms(queries, w, decayed_keys, scores, ut_transform, new_decays(inputs, chunk))
    return Workspace(terms, gates, record)


@triton.jit
def load_rows(pointer: tl.tensor, first_row: tl.tensor, valid: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """A chunk's rows of a head-major workspace."""
    offsets = tl.arange(0, TILE)[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]
    return tl.load(pointer + first_row * WIDTH + offsets, mask=valid, other=0.0)
