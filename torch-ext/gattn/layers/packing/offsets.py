"""The offsets of packed documents, as the delta rules' layers get and use them.

The *offsets* are FlashAttention's `cu_seqlens`: they count tokens through the rows of a batch laid end to end. Each row
starts a document. A cache has one state for each row. That is the initial state of the row's first document, and is
replaced by the final state of its last.
"""

from typing import Any

import torch
from torch import Tensor

from ...ops.utils.checks import INDICES, check_rank, check_tensor

# A kernelized text model passes these to its layers. The first is for when `cu_seq_lens_q` is FlashAttention's, and so
# covers padding too. The second tells a call's own tokens from those that a cache puts before them.
DOCUMENT_OFFSETS, ROW_LENGTH = "gattn_offsets", "gattn_row_length"
OFFSET_KEYWORDS = (DOCUMENT_OFFSETS, "cu_seqlens", "cu_seq_lens_q")
RECORDED_PAST = "a packed batch can't use a cache that records its past, as assisted decoding's does"


def given_offsets(kwargs: dict[str, Any], device: torch.device) -> Tensor | None:
    for name in OFFSET_KEYWORDS:
        if (offsets := kwargs.get(name)) is not None:
            check_tensor(name, offsets, None, INDICES)
            check_rank(name, offsets, "[N + 1]", 1)
            return offsets.to(device, non_blocking=offsets.is_cpu)
    return None


def document_offsets(kwargs: dict[str, Any], device: torch.device) -> Tensor | None:
    """The offsets among the keywords that a model passes down, or None for a batch that is not packed."""
    offsets = given_offsets(kwargs, device)
    if offsets is None and kwargs.get("seq_idx") is not None:
        raise ValueError(
            "got seq_idx without cu_seq_lens_q, which the layers need to keep packed documents apart; "
            "DataCollatorWithFlattening(return_flash_attn_kwargs=True) provides it"
        )
    return offsets


def apart_from_left_padding(mask: Tensor) -> Tensor:
    """Offsets with two documents for each row of a mask [B, T]: any padding at its start, and the rest."""
    edges = torch.arange(len(mask) + 1, device=mask.device) * mask.shape[1]
    first_real = edges[:-1] + mask.bool().byte().argmax(1)
    return torch.cat([edges[:1], torch.stack([first_real, edges[1:]], 1).flatten()])


def join_rows(x: Tensor) -> Tensor:
    """[B, T, ...] as [1, B * T, ...]."""
    return x.flatten(0, 1).unsqueeze(0)


def first_documents(offsets: Tensor, rows: int, row_length: int) -> Tensor:
    """The number of the document that holds each row's first token, [rows]."""
    return _document_at(offsets, torch.arange(rows, device=offsets.device) * row_length)


def last_documents(offsets: Tensor, rows: int, row_length: int) -> Tensor:
    """The number of the document that holds each row's last token, [rows]."""
    return _document_at(offsets, torch.arange(1, rows + 1, device=offsets.device) * row_length - 1)


def _document_at(offsets: Tensor, tokens: Tensor) -> Tensor:
    # This passes over empty documents. Tokens past the last offset count as the last real one.
    tokens = torch.minimum(tokens, offsets[-1] - 1)
    return ((offsets <= tokens[:, None]).sum(1) - 1).clamp_min(0)


def with_row_prefix(offsets: Tensor, row_length: Tensor | int, prefix: Tensor | int) -> Tensor:
    """The offsets once `prefix` more tokens stand before each row, as part of its first document."""
    rows_begun = (offsets + (row_length - 1)) // row_length
    return offsets + prefix * rows_begun
