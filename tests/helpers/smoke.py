"""A check that a copy of the package works, for processes that load it some other way than support.py does."""

import torch


def check_chunk_kda(package, device):
    """Run the kernels of `package` on a short sequence and compare with the recurrence in fp64."""
    length, head_dim = 20, 16
    generator = torch.Generator().manual_seed(0)
    q, k, v, g = torch.randn(4, length, head_dim, dtype=torch.float64, generator=generator)
    k, g = torch.nn.functional.normalize(k, dim=-1), -g.abs()
    beta = torch.rand(length, dtype=torch.float64, generator=generator)

    state, expected = torch.zeros(head_dim, head_dim, dtype=torch.float64), torch.empty_like(v)
    for t in range(length):
        state = g[t].exp()[:, None] * state
        state = state + torch.outer(k[t], beta[t] * (v[t] - k[t] @ state))
        expected[t] = head_dim**-0.5 * q[t] @ state

    out, _ = package.chunk_kda(*(x[None, :, None].to(device, torch.float32) for x in (q, k, v, g, beta)))
    error = (out[0, :, 0].cpu() - expected).norm() / expected.norm()
    assert error <= 2e-3, f"relative error {error:.1e}"
