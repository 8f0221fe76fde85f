"""Kimi Delta Attention (arXiv:2510.26692). It also exports the short convolution before it and the norm after it."""

from ..conv import causal_conv1d, causal_conv1d_update
from ..norm import rms_norm_gated
from .chunk import chunk_kda, kda_summary
from .fused_recurrent import fused_recurrent_kda

__all__ = ["causal_conv1d", "causal_conv1d_update", "chunk_kda", "fused_recurrent_kda", "kda_summary", "rms_norm_gated"]
