"""Packed batches, as transformers describes them.

The *offsets* are FlashAttention's `cu_seqlens`: they count tokens through the rows of a batch laid end to end. Each row
starts a document. A cache has one state for each row. That is the initial state of the row's first document, and is
replaced by the final state of its last.
"""

from typing import Any

import torch
from torch import Tensor, nn

from ..ops.utils.private import assert_on_device
from .calls import in_graph


def document_offsets(kwargs: dict[str, Any], device: torch.device) -> Tensor | None:
    """The offsets among the keywords that a model passes down, or None for a batch that is not packed."""
    for name in ("cu_seqlens", "cu_seq_lens_q"):
        if (offsets := kwargs.get(name)) is not None:
            return offsets.to(device)
    if kwargs.get("seq_idx") is not None:
        raise ValueError(
            "got seq_idx without cu_seq_lens_q, which the layers need to keep packed documents apart; "
            "DataCollatorWithFlattening(return_flash_attn_kwargs=True) provides it"
        )
    return None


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
    # Searching from the right passes over empty documents. Tokens past the last offset count as the last real one.
    tokens = torch.minimum(tokens, offsets[-1] - 1)
    return (torch.searchsorted(offsets.contiguous(), tokens, right=True) - 1).clamp_min(0)


def with_row_prefix(offsets: Tensor, row_length: Tensor | int, prefix: Tensor | int) -> Tensor:
    """The offsets once `prefix` more tokens stand before each row, as part of its first document."""
    rows_begun = (offsets + (row_length - 1)) // row_length
    return offsets + prefix * rows_begun


def add_document_offsets(
    module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A text model's forward pre-hook: turn `seq_idx`, or `position_ids` that restart, into offsets.

    The models never pass `position_ids` to their KDA layers, so without this hook the documents of a default
    `DataCollatorWithFlattening` batch would run into each other there.
    """
    inputs = dict(zip(("input_ids", "attention_mask", "position_ids"), args, strict=False)) | kwargs
    tokens = inputs.get("input_ids") if inputs.get("input_ids") is not None else inputs.get("inputs_embeds")
    if tokens is None:
        return args, kwargs
    rows, row_length = tokens.shape[:2]

    given = kwargs.get("cu_seq_lens_q") if kwargs.get("cu_seqlens") is None else kwargs["cu_seqlens"]
    if given is not None:
        # With a mask, FlashAttention's offsets skip the padding. The model syncs on a mask in any case.
        masked = inputs.get("attention_mask") is not None and rows > 1 and row_length > 1
        if masked and not in_graph(tokens) and (covered := int(given[-1])) != rows * row_length:
            raise ValueError(
                f"the packed offsets end at {covered}, expected {rows} rows × {row_length} tokens, padding included"
            )
        return args, kwargs

    if (seq_idx := inputs.get("seq_idx")) is not None:
        kwargs = kwargs | {"seq_idx": None}
    # With a mask, positions that restart mean left padding and not packing, as they do to transformers.
    positions = inputs.get("position_ids") if inputs.get("attention_mask") is None else None
    if row_length > 1 and seq_idx is not None:
        restarts = seq_idx.diff() != 0
    elif row_length > 1 and positions is not None:
        restarts = positions.diff() <= 0
    else:
        return args, kwargs

    # The number of documents is a shape, so reading it takes a host sync, which a graph can't hold.
    if in_graph(tokens):
        assert_on_device(~restarts.any(), "gattn: a compiled or captured model needs cu_seq_lens_q for packing")
        return args, kwargs
    if not restarts.any():
        return args, kwargs

    starts = torch.cat([restarts.new_ones(rows, 1), restarts.expand(rows, -1)], dim=1)
    offsets = torch.cat([starts.flatten(), starts.new_ones(1)]).nonzero().flatten().int()
    # glm5_next's sparse attention reads cu_seq_lens_q too, and takes it to describe one row.
    return args, kwargs | {"cu_seq_lens_q" if rows == 1 else "cu_seqlens": offsets}
