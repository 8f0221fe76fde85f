"""The gated delta rule of Gated DeltaNet (arXiv:2412.06464): a delta rule with one decay for each head."""

from .chunk import chunk_gated_delta_rule, gated_delta_rule_summary
from .fused_recurrent import fused_recurrent_gated_delta_rule

__all__ = ["chunk_gated_delta_rule", "fused_recurrent_gated_delta_rule", "gated_delta_rule_summary"]
