"""Layers with parameters, for new models. Their options and state dicts are those of flash-linear-attention's."""

from .comba import Comba
from .gated_delta_net import GatedDeltaNet
from .kda import KimiDeltaAttention
from .state import DeltaState

__all__ = ["Comba", "DeltaState", "GatedDeltaNet", "KimiDeltaAttention"]
