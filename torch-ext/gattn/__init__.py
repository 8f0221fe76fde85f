"""Triton kernels for the attention and residual layers of recent open models."""

from . import layers, ops
from .layers import indexer_losses, kernelize, unkernelize
from .ops.dsa import indexer_kl_loss, indexer_logits, indexer_topk, quantize_fp8, sparse_attention, topk_indices
from .ops.hc import hc_head, hc_post, hc_post_pre, hc_pre
from .ops.kda import causal_conv1d, causal_conv1d_update, chunk_kda, fused_recurrent_kda

__all__ = [
    "causal_conv1d",
    "causal_conv1d_update",
    "chunk_kda",
    "fused_recurrent_kda",
    "hc_head",
    "hc_post",
    "hc_post_pre",
    "hc_pre",
    "indexer_kl_loss",
    "indexer_logits",
    "indexer_losses",
    "indexer_topk",
    "kernelize",
    "layers",
    "ops",
    "quantize_fp8",
    "sparse_attention",
    "topk_indices",
    "unkernelize",
]
