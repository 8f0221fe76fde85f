"""DeepSeek Sparse Attention (arXiv:2512.02556): a light indexer picks the keys that each query attends to."""

from .attention import sparse_attention
from .indexer import indexer_logits, indexer_topk
from .loss import indexer_kl_loss
from .quantize import quantize_fp8
from .topk import topk_indices

__all__ = ["indexer_kl_loss", "indexer_logits", "indexer_topk", "quantize_fp8", "sparse_attention", "topk_indices"]
