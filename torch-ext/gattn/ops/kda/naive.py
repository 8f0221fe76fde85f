"""KDA token by token in PyTorch: the definition, and what CPU tensors run. States are [N, HV, K, V]."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

NORM_EPS = 1e-6

Inputs = tuple[Tensor, Tensor, Tensor, Tensor, Tensor]


def finish_inputs(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    A_log: Tensor | None,
    dt_bias: Tensor | None,
    scale: float,
    lower_bound: float | None,
    beta_sigmoid_scale: float | None,
    normalize: bool,
) -> Inputs:
    """Apply the fused options. The results are fp32 [B · T, HV, ...], and g is the decay rather than its log."""
    q, k, v, g, beta = (x.float().flatten(0, 1) for x in (q, k, v, g, beta))
    if normalize:
        q, k = (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + NORM_EPS) for x in (q, k))
    q, k = (x.repeat_interleave(v.shape[1] // x.shape[1], dim=1) for x in (q, k))
    if dt_bias is not None:
        g = g + dt_bias.float().reshape(g.shape[1:])
    if A_log is not None or lower_bound is not None:
        g = g.clamp(-1e30, 1e30)  # keeps 0 · inf out of A_log's gradient
        rate = 1.0 if A_log is None else A_log.float().exp()[:, None]
        g = -rate * F.softplus(g) if lower_bound is None else lower_bound * torch.sigmoid(rate * g)
    if beta_sigmoid_scale is not None:
        beta = beta_sigmoid_scale * beta.sigmoid()
    return scale * q, k, v, g.exp(), beta


def steps(inputs: Inputs, tokens: range, state: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """The output [HV, V] and the state [HV, K, V] after each of one sequence's tokens."""
    for q, k, v, decay, beta in zip(*(x[tokens.start : tokens.stop].unbind() for x in inputs), strict=True):
        state = decay[..., None] * state
        residual = beta[:, None] * (v - (k[..., None] * state).sum(1))
        state = state + k[..., None] * residual[:, None]
        yield (q[..., None] * state).sum(1), state


def kda(
    inputs: Inputs, sequences: list[range], initial_state: Tensor | None, keep_every: int | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """The outputs [B · T, HV, V], the final states, and the state before every `keep_every` tokens of a sequence."""
    _, k, v, _, _ = inputs
    zero_output, zero_state = v.new_zeros(v.shape[1:]), v.new_zeros(*k.shape[1:], v.shape[2])
    outputs, kept = [zero_output] * len(v), []
    final_states = [zero_state] * len(sequences) if initial_state is None else list(initial_state.float())
    for n, tokens in enumerate(sequences):
        for index, (out, state) in enumerate(steps(inputs, tokens, final_states[n])):
            if keep_every and index % keep_every == 0:
                kept.append(final_states[n])
            outputs[tokens[index]], final_states[n] = out, state
    return stack(outputs, zero_output), stack(final_states, zero_state), stack(kept, zero_state)


def stack(tensors: list[Tensor], like: Tensor) -> Tensor:
    return torch.stack(tensors) if tensors else like.new_empty(0, *like.shape)


def pooled_kda(inputs: Inputs, sequences: list[range], pool: Tensor, slots: Tensor, accepted: Tensor | None) -> Tensor:
    """The outputs [B · T, HV, V], with the states read from and written to `pool` as `fused_recurrent_kda` says."""
    outputs = torch.zeros_like(inputs[2])
    for n, tokens in enumerate(sequences):
        own = slots[n].reshape(-1).tolist()
        source = own[0 if accepted is None else min(max(int(accepted[n]), 1), len(own)) - 1]
        if 0 <= source < len(pool):
            targets = own if slots.ndim == 2 else own * len(tokens)
            for index, (out, state) in enumerate(steps(inputs, tokens, pool[source].float())):
                if index < len(targets) and 0 <= targets[index] < len(pool):
                    outputs[tokens[index]], pool[targets[index]] = out, state
    return outputs
