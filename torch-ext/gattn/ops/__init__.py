"""The ops, by family. Imports run one way: a family imports `common`, which imports `utils`."""

from . import dsa, hc, kda

__all__ = ["dsa", "hc", "kda"]
