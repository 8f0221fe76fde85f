"""The delta rules in fp64, in the WY form: quick enough to check every token of a case, for finite gates.

beta sits where the papers have it: `targets` is their u, `readers` their w, and `writers` the decayed keys.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

CHUNK, CHUNKS_AT_ONCE = 64, 64


def exact_scan(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    p: Tensor | None = None,
    state: Tensor | None = None,
    normalize: bool = True,
) -> tuple[Tensor, Tensor]:
    """The outputs and the final state of one sequence and head. Inputs are [T, ...]."""
    is_comba = p is not None
    q, k, p, v, g, beta = (x.double().reshape(len(q), -1) for x in (q, k, k if p is None else p, v, g, beta))
    if normalize:
        q, k, p = (x * (x.square().sum(1, keepdim=True) + 1e-6).rsqrt() for x in (q, k, p))
    state = q.new_zeros(q.shape[1], v.shape[1]) if state is None else state.double()
    length, outputs = len(q), []
    chunked = (F.pad(x, (0, 0, 0, -length % CHUNK)).unflatten(0, (-1, CHUNK)) for x in (q, k, p, v, g, beta))
    for query, key, reader, value, gate, strength in zip(*(x.split(CHUNKS_AT_ONCE) for x in chunked), strict=True):
        total = gate.cumsum(1)
        read_at, whole = total - gate if is_comba else total, total[:, -1:]
        system = (strength * pairs(reader, read_at, key, total)).tril(-1)
        targets, readers = (
            torch.linalg.solve_triangular(system, strength * x, upper=False, unitriangular=True)
            for x in (value, reader * read_at.exp())
        )
        writers, states = (key * (whole - total).exp()).mT, [state]
        transitions = torch.diag_embed(whole[:, 0].exp().expand(-1, q.shape[1])) - writers @ readers
        for transition, offset in zip(transitions, writers @ targets, strict=True):
            states.append(torch.addmm(offset, transition, states[-1]))
        entering, state = torch.stack(states[:-1]), states[-1]
        scores = pairs(query, total, key, total).tril()
        outputs.append((query * total.exp()) @ entering + scores @ (targets - readers @ entering))
    return torch.cat(outputs).flatten(0, 1)[:length] * q.shape[1] ** -0.5, state


def pairs(late: Tensor, late_sums: Tensor, key: Tensor, key_sums: Tensor) -> Tensor:
    """[chunk, i, j]: late_i · key_j, decayed from j to i. Entries with j after i mean nothing."""
    decays = (late_sums[:, :, None] - key_sums[:, None]).clamp(max=0).exp()
    return (late[:, :, None] * key[:, None] * decays).sum(3)
