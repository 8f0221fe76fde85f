"""The token-parallel (intra-chunk) backward for Hopper: one kernel for dq, dk, dp, dg and dbeta.

A persistent program takes one chunk and key head after the other, and sums dq and dk over the head's group of value
heads on chip. A loader warpgroup copies their operands in (`pipeline_sm90.py`). The consumer has a warpgroup for each
64 key channels: `head_gate_sm90.py` with a gate for each head, and `channel_gate_sm90.py` for KDA.

FlashQLA also recomputes the states, and it and cuDNN's KDA make all of a chunk's gradients in one kernel.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...common.workspace import CompactTerms
from ..arguments import Results, Scanned, TokenInputs
from .channel_gate_sm90 import channel_gate_consumer
from .head_gate_sm90 import head_gate_consumer
from .pipeline_sm90 import Pipeline, WorkList, list_work, loader, new_pipeline


@gluon.constexpr_function
def loader_registers(per_channel: bool, group: int, padded_keys: int, values: int) -> int:
    """With 24 it may spill under Triton 3.9. With more, each of the consumer's threads has 8 fewer."""
    return 40 if (values > 128 or not per_channel) and group == 1 and padded_keys == 128 else 24


@gluon.jit
def consumer(pipeline: Pipeline, work: WorkList, inputs: TokenInputs, results: Results, VARIANT: gl.constexpr) -> None:
    if VARIANT.PER_CHANNEL:
        channel_gate_consumer(pipeline, work, inputs, results, VARIANT)
    else:
        head_gate_consumer(pipeline, work, inputs, results, VARIANT)


@gluon.jit(do_not_specialize=["chunks", "sequences", "length"])
def fused_gradients_kernel(
    inputs: TokenInputs,  # with do as v, and with g and beta only if they are KDA's, and fused
    terms: CompactTerms,
    scanned: Scanned,
    results: Results,
    chunks: gl.tensor,
    cu_seqlens: gl.tensor,
    sequences: gl.tensor,
    length: gl.tensor,
    VARIANT: gl.constexpr,
) -> None:
    work = list_work(chunks, cu_seqlens, sequences, length, VARIANT.HV // inputs.GROUP)
    pipeline = new_pipeline(inputs, VARIANT)
    gl.warp_specialize(
        [
            (consumer, (pipeline, work, inputs, results, VARIANT)),
            (loader, (pipeline, work, inputs, terms, scanned, VARIANT)),
        ],
        [4],
        [loader_registers(VARIANT.PER_CHANNEL, inputs.GROUP, VARIANT.KP, VARIANT.V)],
    )
