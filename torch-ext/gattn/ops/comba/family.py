"""Comba as a delta rule: one decay for each head, and the state read through p before it decays."""

from ..common.inputs import Gating
from ..delta.family import Family
from . import naive
from .chunk_intra import new_gates, prepare
from .chunk_intra_bwd import chunk_gradients

COMBA = Family(
    name="comba",
    gating=Gating(per_channel=False, reads_before_decay=True),
    step=naive.step,
    new_gates=new_gates,
    norm_columns=6,
    prepare=prepare,
    chunk_gradients=chunk_gradients,
)
