"""The ops, by family. Imports run one way: a family imports `common`, which imports `utils`."""

from . import hc, kda

__all__ = ["hc", "kda"]
