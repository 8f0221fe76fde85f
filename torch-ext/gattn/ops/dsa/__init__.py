"""DeepSeek Sparse Attention (arXiv:2512.02556): each query attends to the top-k keys that a light indexer selects."""

from .attention.api import sparse_attention
from .fp8_writer import write_fp8_cache
from .indexer.api import indexer_logits, indexer_topk
from .indexer.quantize import quantize_fp8
from .loss.api import indexer_kl_loss
from .topk.api import topk_indices

__all__ = [
    "indexer_kl_loss",
    "indexer_logits",
    "indexer_topk",
    "quantize_fp8",
    "sparse_attention",
    "topk_indices",
    "write_fp8_cache",
]
