"""KDA's fused gates, made again for the backward. Kept beside their raw inputs, they would double the memory."""

import triton
import triton.language as tl
from torch import Tensor

from ...common.gate import finite_log2, log_gate, with_resets
from ...common.inputs import DeltaInputs
from ...common.workspace import new_channel_gates
from ...utils.launch import launch
from ...utils.tiles import Strided, load_tokens, strided

TOKENS = tl.constexpr(32)  # for one program


def recompute_gates(inputs: DeltaInputs, resets: Tensor | None) -> Tensor:
    """`CompactTerms.gates`."""
    gates, (batch, length, heads, key_size) = new_channel_gates(inputs), inputs.g.shape
    launch(recompute_gates_kernel, triton.cdiv(batch * length, TOKENS.value) * heads)(
        strided(inputs.g), *inputs.gate_arguments, resets, gates, batch, length, HV=heads, K=key_size, KP=gates.shape[2]
    )
    return gates


@triton.jit(do_not_specialize=["batches", "length"])
def recompute_gates_kernel(
    g: Strided,
    A_log: tl.tensor,
    dt_bias: tl.tensor,
    lower_bound: tl.tensor,
    resets: tl.tensor,
    gates: tl.tensor,
    batches: tl.tensor,
    length: tl.tensor,
    HV: tl.constexpr,
    K: tl.constexpr,
    KP: tl.constexpr,
) -> None:
    head, channels = tl.program_id(0) % HV, tl.arange(0, KP)[None, :]
    rows = tl.program_id(0) // HV * TOKENS + tl.arange(0, TOKENS)[:, None]
    batch, tokens = rows // length, rows % length
    mask = (batch < batches) & (channels < K)
    gate = log_gate(
        load_tokens(g, batch, tokens, head, channels, mask), mask, A_log, dt_bias, lower_bound, head, channels, K
    )
    gate = with_resets(finite_log2(gate), resets, tokens, batch < batches)
    tl.store(gates + (head.to(tl.int64) * batches * length + rows) * KP + channels, gate, mask=batch < batches)
