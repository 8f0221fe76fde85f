"""KDA as a delta rule: a decay for each key channel, and the state read through k once it has decayed."""

from ..common.inputs import Gating
from ..common.naive import decay_then_write
from ..common.workspace import new_channel_gates
from ..delta.family import Family
from .chunk_intra import prepare, prepare_fused
from .chunk_intra_bwd import chunk_gradients

KDA = Family(
    name="kda",
    gating=Gating(per_channel=True, reads_before_decay=False),
    step=decay_then_write,
    new_gates=new_channel_gates,
    norm_columns=2,
    prepare=prepare,
    prepare_fused=prepare_fused,
    chunk_gradients=chunk_gradients,
    chunk_sizes=(32, 64),
)
