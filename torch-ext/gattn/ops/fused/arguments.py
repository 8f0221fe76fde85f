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
    VP: int  # V as the record pads it
    PER_CHANNEL: bool
    READS_BEFORE_DECAY: bool
    NORMALIZE: bool
    SIGMOID_SCALE: float | None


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


class ScanRecord(NamedTuple):
    """The part of a `ChunkRecord` that the scan writes."""

    v_new: Buffer
    states: Buffer
