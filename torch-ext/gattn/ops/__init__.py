"""The ops, by family. Imports run one way: a family → `conv`, `norm` or `delta` → `cp` → `common` → `utils`."""

from . import comba, cp, dsa, hc, kda

__all__ = ["comba", "cp", "dsa", "hc", "kda"]
