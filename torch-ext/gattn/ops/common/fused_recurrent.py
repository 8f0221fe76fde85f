"""The fused recurrent (decode) kernel of the delta rules: one token after another in fp32, with no matmul.

A program takes one sequence, one head and a tile of 32 value channels, and holds that [K, 32] tile of the state in
registers. With `state_indices`, it reads and writes the state in place in a pool [states, HV, K, V].
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..utils.plans import Plan
from ..utils.sequences import locate_sequence
from ..utils.tiles import Strided, load_tokens, power_of_two, strided, token_pointers
from .gate import NORM_EPS, load_beta, log_gate
from .inputs import DeltaInputs, Gating

VALUE_BLOCK = 32


class StepTensors(NamedTuple):
    """The kernel's inputs, in its order. An interface makes it before any check, so they may be anything."""

    q: Any
    k: Any
    v: Any
    g: Any
    beta: Any
    p: Any = None
    A_log: Any = None
    dt_bias: Any = None
    cu_seqlens: Any = None
    initial_state: Any = None
    state_indices: Any = None
    accepted: Any = None


def plan_steps(
    gating: Gating,
    inputs: DeltaInputs,
    initial_state: Tensor | None,
    state_indices: Tensor | None = None,
    accepted: Tensor | None = None,
    *,
    in_place: bool = False,
    output_final_state: bool = False,
) -> tuple[Plan, StepTensors]:
    """The launch, whose outputs are o and the final states, and the tensors to run it on."""
    sequences, (heads, key_size), (value_heads, value_size) = inputs.sequences, inputs.q.shape[2:], inputs.v.shape[2:]
    given = {name: getattr(inputs, name) for name in ("q", "k", "v", "g", "beta", "p")}
    tokens = {name: strided(x) for name, x in given.items() if x is not None}
    if inputs.invariant and not in_place:
        # The state's load decides its layout in registers, and so the order of the sums. A later call loads this.
        if initial_state is None:
            initial_state = inputs.new_final_state(True).zero_()
        initial_state = initial_state.float().contiguous()
    state = inputs.strided_state(initial_state)
    key_block = power_of_two(key_size)
    final_state = (inputs.state_shape(sequences.total), torch.float32) if output_final_state and not in_place else None
    constants = {
        "token_strides": tuple(x[1:] for x in tokens.values()),
        "state_strides": None if state is None else state[1:],
        "index_strides": None if state_indices is None else state_indices.stride(),
        "accepted_stride": None if accepted is None else accepted.stride(0),
        "scale": inputs.scale,
        "lower_bound": inputs.lower_bound,
        "indices_per_row": state_indices.shape[1] if state_indices is not None and state_indices.ndim == 2 else None,
        "pool_size": 0 if initial_state is None else initial_state.shape[0],
        "length": sequences.length,
        "HV": value_heads,
        "GROUP": value_heads // heads,
        "K": key_size,
        "V": value_size,
        "BK": key_block,
        "BV": VALUE_BLOCK,
        "GATE_PER_CHANNEL": gating.per_channel,
        "READS_BEFORE_DECAY": gating.reads_before_decay,
        "NORMALIZE": inputs.normalize,
        "SIGMOID_SCALE": inputs.beta_sigmoid_scale,
        "VALUES_FIRST": inputs.values_first,
        "IN_PLACE": in_place,
        "ROUNDS": inputs.invariant and initial_state is not None and initial_state.dtype != torch.float32,
    }
    plan = Plan(
        steps_kernel,
        programs=sequences.total * value_heads * -(-value_size // VALUE_BLOCK),
        num_warps=max(1, key_block // 64),  # 64 elements of the state for each thread
        outputs=[(inputs.v.shape, inputs.v.dtype), final_state],
        constants=tuple(constants[name] for name in steps_kernel.arg_names[-len(constants) :]),
        zero_first_output=sequences.cu_seqlens is not None,  # tokens outside all sequences are not written
    )
    A_log, dt_bias, _ = inputs.gate_arguments
    return plan, StepTensors(
        **{name: x.data for name, x in tokens.items()},
        A_log=A_log,
        dt_bias=dt_bias,
        cu_seqlens=sequences.cu_seqlens,
        initial_state=initial_state,
        state_indices=state_indices,
        accepted=accepted,
    )


@triton.jit
def with_strides(data: tl.tensor, strides: tl.tuple) -> Strided:
    return Strided(data, strides[0], strides[1], strides[2])


@triton.jit
def finished_key(x: tl.tensor, NORMALIZE: tl.constexpr) -> tl.tensor:
    x = x.to(tl.float32)
    if NORMALIZE:
        x *= tl.rsqrt(tl.sum(x * x) + NORM_EPS)
    return x


@triton.jit(do_not_specialize=["indices_per_row", "pool_size", "length"])
def steps_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    g: tl.tensor,
    beta: tl.tensor,
    p: tl.tensor,  # None if the state is read through k
    A_log: tl.tensor,
    dt_bias: tl.tensor,
    cu_seqlens: tl.tensor,
    initial_state: tl.tensor,
    state_indices: tl.tensor,
    accepted: tl.tensor,
    o: tl.tensor,
    final_state: tl.tensor,
    token_strides: tl.tuple,
    state_strides: tl.tuple,
    index_strides: tl.tuple,
    accepted_stride: tl.tensor,
    scale: tl.tensor,
    lower_bound: tl.tensor,
    indices_per_row: tl.tensor,  # None unless each token has its own state index
    pool_size: tl.tensor,
    length: tl.tensor,
    HV: tl.constexpr,
    GROUP: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    BK: tl.constexpr,
    BV: tl.constexpr,
    GATE_PER_CHANNEL: tl.constexpr,
    READS_BEFORE_DECAY: tl.constexpr,
    NORMALIZE: tl.constexpr,
    SIGMOID_SCALE: tl.constexpr,
    VALUES_FIRST: tl.constexpr,
    IN_PLACE: tl.constexpr,
    ROUNDS: tl.constexpr,  # the state after each token, as a 16-bit pool would between calls
) -> None:
    """One sequence and head, and BV of its value channels."""
    value_tiles: tl.constexpr = (V + BV - 1) // BV
    program, value_tile = tl.program_id(0) // value_tiles, tl.program_id(0) % value_tiles
    n, head = program // HV, program % HV
    batch, start, count, _ = locate_sequence(n, cu_seqlens, length, 1)
    keys, values = tl.arange(0, BK), value_tile * BV + tl.arange(0, BV)
    in_state = (keys < K)[:, None] & (values < V)[None, :]

    source, live = n, n >= 0
    if state_indices is not None:
        own_indices = state_indices + n.to(tl.int64) * index_strides[0]
        first_index = own_indices
        if accepted is not None and indices_per_row is not None:
            taken = tl.load(accepted + n.to(tl.int64) * accepted_stride).to(tl.int64)
            first_index += (tl.minimum(tl.maximum(taken, 1), indices_per_row) - 1) * index_strides[1]
        source = tl.load(first_index)
        live = (source >= 0) & (source < pool_size)
    state = tl.zeros((BK, BV), tl.float32)
    if initial_state is not None:
        pool = initial_state + (head.to(tl.int64) * state_strides[1])
        pool += keys.to(tl.int64)[:, None] * state_strides[2] + values.to(tl.int64)[None, :] * state_strides[3]
        state = tl.load(pool + source.to(tl.int64) * state_strides[0], mask=in_state & live, other=0.0).to(tl.float32)

    for index in tl.range(count, num_stages=1):
        token = start + index
        query = load_tokens(with_strides(q, token_strides[0]), batch, token, head // GROUP, keys, keys < K)
        key = load_tokens(with_strides(k, token_strides[1]), batch, token, head // GROUP, keys, keys < K)
        value = load_tokens(with_strides(v, token_strides[2]), batch, token, head, values, values < V)
        if GATE_PER_CHANNEL:
            raw = load_tokens(with_strides(g, token_strides[3]), batch, token, head, keys, keys < K)
        else:
            raw = tl.load(token_pointers(with_strides(g, token_strides[3]), batch, token, head))
        if p is not None:
            read_key = load_tokens(with_strides(p, token_strides[5]), batch, token, head // GROUP, keys, keys < K)
        beta_pointer = token_pointers(with_strides(beta, token_strides[4]), batch, token, head)
        strength = load_beta(beta_pointer, True, SIGMOID_SCALE)
        query, key = finished_key(query, NORMALIZE), finished_key(key, NORMALIZE)
        read_key = key if p is None else finished_key(read_key, NORMALIZE)
        if READS_BEFORE_DECAY:
            predicted = tl.sum(read_key[:, None] * state, 0)
        if GATE_PER_CHANNEL:
            state *= tl.exp(log_gate(raw, keys < K, A_log, dt_bias, lower_bound, head, keys, K))[:, None]
        else:
            state *= tl.exp(log_gate(raw, True, A_log, dt_bias, lower_bound, head, 0, 1))
        if not READS_BEFORE_DECAY:
            predicted = tl.sum(read_key[:, None] * state, 0)
        state += key[:, None] * (strength * (value - predicted))[None, :]
        out = scale * tl.sum(query[:, None] * state, 0)
        if ROUNDS:
            state = state.to(initial_state.dtype.element_ty).to(tl.float32)

        kept = live
        if indices_per_row is not None:
            own_index = own_indices + tl.cast(index, tl.int64) * index_strides[1]
            target = tl.load(own_index, mask=index < indices_per_row, other=-1).to(tl.int64)
            kept = live & (target >= 0) & (target < pool_size)
            tl.store(pool + target * state_strides[0], state, mask=in_state & kept)
        row = (batch.to(tl.int64) * length + token) * HV + head
        tl.store(o + row * V + values, tl.where(kept, out, 0.0), mask=values < V)

    if IN_PLACE and indices_per_row is None:
        tl.store(pool + source.to(tl.int64) * state_strides[0], state, mask=in_state & live)
    if final_state is not None:
        offsets = values[None, :] * K + keys[:, None] if VALUES_FIRST else keys[:, None] * V + values[None, :]
        tl.store(final_state + program.to(tl.int64) * (K * V) + offsets, state, mask=in_state)
