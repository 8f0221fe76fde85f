"""Where pickled models look for KDA's hook layers."""

from .delta.kda import chunk_kimi_delta_attention, recurrent_kimi_delta_attention

__all__ = ["chunk_kimi_delta_attention", "recurrent_kimi_delta_attention"]
