"""The ops, by family. Imports run one way: a family → `conv`, `norm` or `delta` → `cp` → `common` → `utils`."""

from . import comba, cp, dsa, gated_delta_rule, hc, kda

__all__ = ["comba", "cp", "dsa", "gated_delta_rule", "hc", "kda"]
