"""KDA in fp64, a chunk at a time: quick enough to check every token of a benchmark case, for finite gates."""

import torch
from torch import Tensor


def exact_kda(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor | None = None) -> Tensor:
    """The outputs of one sequence and head, with q and k normalised. Inputs are [T, ...]."""
    q, k, v, g, beta = (x.double() for x in (q, k, v, g, beta[:, None]))
    q, k = (x * (x.square().sum(1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    state = q.new_zeros(q.shape[1], v.shape[1]) if state is None else state.double()
    outputs = []
    for query, key, value, gate, strength in zip(*(x.split(64) for x in (q, k, v, g, beta)), strict=True):
        total = gate.cumsum(0)
        # [i, j, channel]: key j, decayed up to token i. Entries with j > i are cut off below.
        decayed = key * (total[:, None] - total).clamp(max=0).exp()
        system = (strength * (decayed * key[:, None]).sum(2)).tril(-1)
        target = strength * (value - (key * total.exp()) @ state)
        residual = torch.linalg.solve_triangular(system, target, upper=False, unitriangular=True)
        outputs.append((query * total.exp()) @ state + (decayed * query[:, None]).sum(2).tril() @ residual)
        state = total[-1, :, None].exp() * state + (key * (total[-1] - total).exp()).T @ residual
    return torch.cat(outputs) * q.shape[1] ** -0.5
