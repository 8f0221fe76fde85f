"""A delta rule token by token in PyTorch: what CPU tensors run. A `Family` names its step."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

NORM_EPS = 1e-6
# A larger A_log would make the rate exp(A_log) infinite in fp32, and 0 times it NaN. The gate is saturated by then.
MAX_A_LOG = 88.0


class Tokens(NamedTuple):
    """In fp32 with the fused options applied. Each is [B, T, HV, ...], or [B, HV, ...] for one token."""

    q: Tensor  # scaled
    k: Tensor
    p: Tensor  # what reads the state: k, but in Comba
    v: Tensor
    decay: Tensor  # for each key channel, or one for all
    beta: Tensor  # [..., 1]


# From the state [B, HV, K, V] before a token to the one after it.
Step = Callable[[Tensor, Tokens], Tensor]


def decay_then_write(state: Tensor, token: Tokens) -> Tensor:
    """The step of KDA and of the gated delta rule."""
    state = token.decay[..., None] * state
    residual = token.beta * (token.v - (token.k[..., None] * state).sum(2))
    return state + token.k[..., None] * residual[..., None, :]


def sigmoid(x: Tensor) -> Tensor:
    """The gradient of `torch.sigmoid` is y (1 − y), which rounds to zero from x = 17 on."""
    return F.logsigmoid(x).exp()


def finish_inputs(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    p: Tensor | None,
    A_log: Tensor | None,
    dt_bias: Tensor | None,
    scale: float,
    lower_bound: float | None,
    beta_sigmoid_scale: float | None,
    normalize: bool,
) -> Tokens:
    q, k, p, v, g, beta = (x.float() for x in (q, k, k if p is None else p, v, g, beta))
    if normalize:
        q, k, p = (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + NORM_EPS) for x in (q, k, p))
    q, k, p = (x.repeat_interleave(v.shape[2] // x.shape[2], dim=2) for x in (q, k, p))
    g = g if g.ndim == 4 else g[..., None]
    if dt_bias is not None:
        g = g + dt_bias.float().reshape(g.shape[2:])
    if A_log is not None or lower_bound is not None:
        g = g.clamp(-1e30, 1e30)  # keeps 0 · inf out of A_log's gradient
        rate = 1.0 if A_log is None else A_log.float().clamp(max=MAX_A_LOG).exp()[:, None]
        g = -rate * F.softplus(g) if lower_bound is None else lower_bound * sigmoid(rate * g)
    if beta_sigmoid_scale is not None:
        beta = beta_sigmoid_scale * sigmoid(beta)
    return Tokens(scale * q, k, p, v, g.exp(), beta[..., None])


def steps(step: Step, tokens: Tokens, sequence: range, state: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """The output [B, HV, V] and the state after each token of a sequence."""
    for token in map(Tokens, *(x[:, sequence.start : sequence.stop].unbind(1) for x in tokens)):
        state = step(state, token)
        yield (token.q[..., None] * state).sum(2), state


def recurrence(
    step: Step, tokens: Tokens, sequences: list[range], initial_state: Tensor | None, keep_every: int | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """The outputs, the final states, and the state before every `keep_every` tokens of a sequence.

    Each range of tokens is a sequence in every row of the batch, so there is either one range or one row.
    """
    batch, length, heads, key_size = tokens.k.shape
    zero_state = tokens.v.new_zeros(batch, heads, key_size, tokens.v.shape[3])
    outputs, final_states, kept = [zero_state[:, :, 0]] * length, [], []
    for n, sequence in enumerate(sequences):
        state = zero_state if initial_state is None else initial_state[n * batch : (n + 1) * batch].to(zero_state)
        for index, (out, next_state) in enumerate(steps(step, tokens, sequence, state)):
            if keep_every and index % keep_every == 0:
                kept.append(state)
            outputs[sequence[index]], state = out, next_state
        final_states.append(state)
    return stack(outputs, zero_state[:, :, 0]), stack(final_states, zero_state).flatten(0, 1), stack(kept, zero_state)


def stack(tensors: list[Tensor], like: Tensor) -> Tensor:
    return torch.stack(tensors, 1) if tensors else like[:, None][:, :0].clone()


def summaries(step: Step, tokens: Tokens, sequences: list[range]) -> tuple[Tensor, Tensor]:
    """Each sequence's transition and offset: its final state from [I | 0], with the values [0 | v].

    In fp64, since a weak write would be lost beside the transition's ones.
    """
    tokens = Tokens(*(x.double() for x in tokens))
    (batch, _, heads, key_size), value_size = tokens.k.shape, tokens.v.shape[3]
    start = torch.eye(key_size, key_size + value_size, dtype=tokens.k.dtype, device=tokens.k.device)
    widened = tokens._replace(v=F.pad(tokens.v, (key_size, 0)))
    both = recurrence(step, widened, sequences, start.expand(batch * len(sequences), heads, -1, -1))[1]
    return both[..., :key_size].float().contiguous(), both[..., key_size:].float().contiguous()


def pooled(
    step: Step, tokens: Tokens, sequences: list[range], pool: Tensor, state_indices: Tensor, accepted: Tensor | None
) -> Tensor:
    """The outputs [B · T, HV, V], with the states read from and written to `pool` as `fused_recurrent_kda` says.

    The sequences number the tokens through the whole batch.
    """
    tokens = Tokens(*(x.flatten(0, 1)[None] for x in tokens))
    outputs = torch.zeros_like(tokens.v[0])
    for n, sequence in enumerate(sequences):
        own = state_indices[n].reshape(-1).tolist()
        source = own[0 if accepted is None else min(max(int(accepted[n]), 1), len(own)) - 1]
        if 0 <= source < len(pool):
            targets = own if state_indices.ndim == 2 else own * len(sequence)
            for index, (out, state) in enumerate(steps(step, tokens, sequence, pool[source, None].float())):
                if index < len(targets) and 0 <= targets[index] < len(pool):
                    outputs[sequence[index]], pool[targets[index]] = out[0], state[0]
    return outputs
