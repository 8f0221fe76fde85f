"""Stateless layers for the `kernels` library, and `kernelize`, which puts them into a transformers model.

A layer's `forward` is bound to the module it replaces, so it has that module's signature and never uses `self`'s class.
"""

from .delta.comba import chunk_comba, fused_recurrent_comba
from .delta.conv import causal_conv1d_fn, causal_conv1d_forward, causal_conv1d_update
from .delta.gated_delta_net import OlmoHybridGatedDeltaNet, Qwen3_5GatedDeltaNet, Qwen3NextGatedDeltaNet
from .delta.gated_delta_rule import chunk_gated_delta_rule, recurrent_gated_delta_rule
from .delta.kda import chunk_kimi_delta_attention, recurrent_kimi_delta_attention
from .delta.kda_attention import BailingHybridDeltaAttention, Glm5NextTextLinearAttention, KimiLinearDeltaAttention
from .delta.norm import RMSNormGated
from .dsa.compressed import DeepseekV4Attention, DeepseekV4Compressor, DeepseekV4Indexer
from .dsa.hybrid import BailingHybridAttention, KimiLinearAttention
from .dsa.indexers import (
    DeepseekV32Indexer,
    Glm5NextTextIndexer,
    GlmMoeDsaIndexer,
    HYV4Indexer,
    MistralLarge4TextIndexer,
)
from .dsa.latent import (
    AXK2Attention,
    DeepseekV32Attention,
    Dots3NoteTextAttention,
    Glm5NextTextAttention,
    GlmMoeDsaAttention,
    HYV4Attention,
    MistralLarge4TextAttention,
)
from .dsa.losses import indexer_losses
from .dsa.window import DeepseekV4Model
from .experts import KimiLinearMoE
from .hc.connections import HyperHead, IndependentHyperConnection, ManifoldHyperConnection
from .hc.decoders import DeepseekV4DecoderLayer, Glm5NextTextDecoderLayer, HYV4DecoderLayer
from .install import kernelize, unkernelize
from .norm import RMSNorm, RMSNormPromoting, RMSNormZeroCentered
from .parallel.batch import shard_batch

__all__ = [
    "DeepseekV4Attention",
    "DeepseekV4Compressor",
    "DeepseekV4Indexer",
    "DeepseekV32Indexer",
    "Glm5NextTextIndexer",
    "GlmMoeDsaIndexer",
    "HYV4Indexer",
    "MistralLarge4TextIndexer",
    "AXK2Attention",
    "DeepseekV32Attention",
    "Dots3NoteTextAttention",
    "Glm5NextTextAttention",
    "GlmMoeDsaAttention",
    "HYV4Attention",
    "MistralLarge4TextAttention",
    "BailingHybridAttention",
    "KimiLinearAttention",
    "KimiLinearMoE",
    "indexer_losses",
    "DeepseekV4Model",
    "DeepseekV4DecoderLayer",
    "Glm5NextTextDecoderLayer",
    "HYV4DecoderLayer",
    "HyperHead",
    "IndependentHyperConnection",
    "ManifoldHyperConnection",
    "BailingHybridDeltaAttention",
    "Glm5NextTextLinearAttention",
    "KimiLinearDeltaAttention",
    "OlmoHybridGatedDeltaNet",
    "Qwen3NextGatedDeltaNet",
    "Qwen3_5GatedDeltaNet",
    "RMSNorm",
    "RMSNormGated",
    "RMSNormPromoting",
    "RMSNormZeroCentered",
    "causal_conv1d_fn",
    "causal_conv1d_forward",
    "causal_conv1d_update",
    "chunk_comba",
    "fused_recurrent_comba",
    "chunk_gated_delta_rule",
    "chunk_kimi_delta_attention",
    "kernelize",
    "recurrent_gated_delta_rule",
    "recurrent_kimi_delta_attention",
    "shard_batch",
    "unkernelize",
]
