"""Rows of scores that are hard for a top-k."""

import torch

from helpers.support import DEVICE


def columns(x):
    return torch.arange(x.shape[1], device=DEVICE)


def with_specials(x):
    specials = torch.tensor([torch.nan, -torch.nan, torch.inf, -torch.inf, 0.0, -0.0, 3e38, -3e38], device=DEVICE)
    return x.where(x.roll(1, 1) < 1, specials[(x.abs() * 1e4).long() % 8])


def any_bits(x):
    return torch.randint(-(2**31), 2**31, x.shape, generator=torch.Generator().manual_seed(0)).int().view(x.dtype).to(x)


# Each makes rows of scores from normal draws.
SCORES = {
    "normal": lambda x: x,
    "negative": lambda x: -x.abs() - 1,
    "ascending": lambda x: x.sort().values,
    "descending": lambda x: x.sort(descending=True).values,
    "all equal": lambda x: torch.full_like(x, -2.5),
    "few values": lambda x: x.round(),
    "zeros of both signs": lambda x: x.where(x > 2.5, 0 * x),
    "last bits": lambda x: 1 + (20 * x).round() * 2**-23,
    "subnormal": lambda x: (100 * x).abs().int().view(torch.float32),
    "large in every 8th column": lambda x: x + 10 * (columns(x) % 8 == 3),
    "large in every 1024th column": lambda x: x + 10 * (columns(x) % 1024 < 2),
    "mostly -inf": lambda x: x.where(x > 2.6, -torch.inf),
    "mostly NaN": lambda x: x.where(x > 2.6, torch.nan),
    "mostly +inf": lambda x: x.where(x > 1, torch.inf),
    "specials": with_specials,
    "any bits": any_bits,
}
