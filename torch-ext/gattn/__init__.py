"""Triton kernels for the attention layers of recent open models."""

from . import layers, ops
from .layers import kernelize, unkernelize
from .ops.kda import causal_conv1d, causal_conv1d_update, chunk_kda, fused_recurrent_kda

__all__ = [
    "causal_conv1d",
    "causal_conv1d_update",
    "chunk_kda",
    "fused_recurrent_kda",
    "kernelize",
    "layers",
    "ops",
    "unkernelize",
]
