"""Comba as a delta rule: one decay for each head, and the state read through p before it decays."""

from ..delta.family import scalar_gate_family
from . import naive

COMBA = scalar_gate_family("comba", naive.step, reads_before_decay=True)
