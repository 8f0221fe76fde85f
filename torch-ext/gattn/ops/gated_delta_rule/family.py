"""The gated delta rule: one decay for each head, and the state read through k once it has decayed."""

from ..common.naive import decay_then_write
from ..delta.family import scalar_gate_family

GATED_DELTA_RULE = scalar_gate_family("gated_delta_rule", decay_then_write, reads_before_decay=False)
