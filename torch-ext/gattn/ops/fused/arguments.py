"""What the fused kernels take: their compile-time variant, and their inputs."""

from dataclasses import dataclass
from typing import NamedTuple

import triton.language as tl

from ..utils.tiles import Buffer, Strided


@dataclass(frozen=True)
class Variant:
    """Not a NamedTuple, whose constants Triton would turn into tensors wherever it is assigned."""

    CHUNK: int  # tokens in a chunk: 64, or 32 in the first rows of each tile
    HV: int
    K: int
    V: int
    KP: int  # K padded to 64 or 128. A program takes as many value channels, with a consumer for each 64
    VP: int  # V padded to a multiple of 64, as in the chunks' states
    PER_CHANNEL: bool
    READS_BEFORE_DECAY: bool
    NORMALIZE: bool
    SIGMOID_SCALE: float | None
    REVERSE: bool = False  # whether a scan goes from the last chunk to the first


class TokenInputs(NamedTuple):
    q: Strided | None  # None for summaries
    k: Strided
    p: Strided | None  # None if the state is read through k
    v: Strided
    g: Strided | None  # None with `CompactTerms`, as is beta
    beta: Strided | None
    A_log: Buffer
    dt_bias: Buffer
    lower_bound: float | None
    scale: float
    resets: Buffer  # see `delta/joining.py`
    GROUP: tl.constexpr  # value heads for each key head. As in `ScanStates`, the last field must be a constant


# With one gate a head, the reverse scan leaves these vectors [64] of each chunk for the gradients. The first five are
# `PairVectors`, and the next is `Factors.write`, all without beta. DECAY has the chunk's whole decay 64 times.
QUERY, QUERY_SUM, READ, READ_SUM, KEY, KEY_TO_END, BETA, DECAY = map(tl.constexpr, range(8))
# Only for the fused options: the derivatives of beta and of the log gate by their raw inputs, and of the gate by A_log.
BETA_SLOPE, GATE_SLOPE, GATE_BY_A_LOG, GATE_VECTORS = map(tl.constexpr, range(8, 12))


class Scanned(NamedTuple):
    """What the backward's two scans leave for the gradients' kernel. All is contiguous."""

    v_new: Buffer  # as v, and so is dv
    dv: Buffer
    states: Buffer  # [chunks, HV, VP, KP]: the state that enters each chunk
    d_states: Buffer  # and the gradient of the one that leaves it
    gate_vectors: Buffer  # [chunks, HV, GATE_VECTORS, 64] in fp32, or None with a gate for each channel


class Results(NamedTuple):
    """The gradients, which are contiguous. A fused gate's parameters get a partial sum from each chunk."""

    dq: Buffer
    dk: Buffer
    dp: Buffer
    dg: Buffer
    d_beta: Buffer
    d_A_log: Buffer  # [chunks, HV], fp32
    d_dt_bias: Buffer  # [chunks, HV · K] or [chunks, HV], fp32


# The most tiles that one program of the gradients' kernel takes. A warp has a lane for each.
MOST_TILES = tl.constexpr(32)
