"""The ops, by family. Imports run: a family → `conv`, `norm` or `delta` → `fused`, `cp` → `common` → `utils`."""

from . import comba, cp, dsa, gated_delta_rule, hc, kda

__all__ = ["comba", "cp", "dsa", "gated_delta_rule", "hc", "kda"]
