"""Triton kernels for the attention and residual layers of recent open models."""

from . import layers, ops
from . import nn as nn  # not in __all__, or `from gattn import *` would shadow torch's
from .diagnostics import self_check
from .layers import indexer_losses, kernelize, shard_batch, unkernelize
from .ops.comba import chunk_comba, comba_summary, fused_recurrent_comba
from .ops.cp import CPContext, build_cp_context, merge_summaries
from .ops.dsa import (
    indexer_kl_loss,
    indexer_logits,
    indexer_topk,
    quantize_fp8,
    sparse_attention,
    topk_indices,
    write_fp8_cache,
)
from .ops.gated_delta_rule import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule, gated_delta_rule_summary
from .ops.hc import hc_head, hc_post, hc_post_pre, hc_pre
from .ops.kda import causal_conv1d, causal_conv1d_update, chunk_kda, fused_recurrent_kda, kda_summary, rms_norm_gated
from .ops.utils.invariance import is_batch_invariant, set_batch_invariant

__all__ = [
    "CPContext",
    "build_cp_context",
    "causal_conv1d",
    "causal_conv1d_update",
    "chunk_comba",
    "chunk_gated_delta_rule",
    "chunk_kda",
    "comba_summary",
    "fused_recurrent_comba",
    "fused_recurrent_gated_delta_rule",
    "fused_recurrent_kda",
    "gated_delta_rule_summary",
    "hc_head",
    "hc_post",
    "hc_post_pre",
    "hc_pre",
    "indexer_kl_loss",
    "indexer_logits",
    "indexer_losses",
    "indexer_topk",
    "is_batch_invariant",
    "kda_summary",
    "kernelize",
    "layers",
    "merge_summaries",
    "ops",
    "quantize_fp8",
    "rms_norm_gated",
    "self_check",
    "set_batch_invariant",
    "shard_batch",
    "sparse_attention",
    "topk_indices",
    "unkernelize",
    "write_fp8_cache",
]
