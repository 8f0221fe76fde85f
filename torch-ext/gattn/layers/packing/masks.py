"""The mask of each kind of layer, which keeps packed documents apart. Making one takes no host sync.

A text model takes them as a dict by its config's `layer_types`, and then makes none of its own.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...ops.utils.private import assert_on_device
from ..calls import is_2d
from ..dsa.groups import compressed_groups
from ..dsa.window import masks_of
from .documents import Documents, Layout

DENSE = ("full_attention", "sliding_attention")  # stock layers, with a mask of queries × keys
COMPRESSED = ("compressed_sparse_attention", "heavily_compressed_attention")  # DeepSeek V4's


def is_dsa_like(config: Any) -> bool:
    """Whether it has an indexer, or a cache with the same limits: a V4 with only windows, or a Qwen4 with PLE."""
    has_same_limits = config.model_type == "deepseek_v4" or bool(getattr(config, "ple_layer_ids", None))
    return has_same_limits or "indexed_attention" in config.layer_types


def compression_rates(config: Any) -> set[int]:
    return {config.compress_rates[kind] for kind in config.layer_types if kind in COMPRESSED}


def joins_rows(config: Any, documents: Documents) -> bool:
    """Whether the batch runs as one row, since an indexer's mask can describe the documents of only one."""
    return is_dsa_like(config) and documents.real.shape[0] > 1 and not documents.is_one_a_row


def layer_masks(config: Any, embeds: Tensor, mask: Any, cache: Any, layout: Layout) -> dict[str, Any]:
    """`embeds` gives the batch's shape, type and device. `mask` is the caller's: 2-D, 4-D, a dict or None."""
    from transformers.masking_utils import create_compression_mask

    documents, length = layout.documents, embeds.shape[1]
    padding = mask if is_2d(mask) and layout.is_padded else None
    # An indexer of packed documents has no past, and also takes the tokens outside the offsets as padding.
    real = padding if documents is None else documents.real
    is_packed = documents is not None and not documents.is_one_a_row

    if config.model_type == "deepseek_v4":
        if documents is None or not is_packed:
            return masks_of(config, embeds, real, cache, None)
        window = masks_of(config, embeds, real, None, documents.numbers(), with_compression=False)
        return window | {"groups": {rate: compressed_groups(documents, rate) for rate in compression_rates(config)}}

    masks: dict[str, Any] = {"indexed_attention": None}  # Qwen4 looks it up whatever layers it has
    for kind in dict.fromkeys(config.layer_types):
        if kind == "linear_attention":
            masks[kind] = real[:, -length:] if layout.is_padded and real is not None else None
        elif kind == "indexed_attention" and documents is not None and is_packed:
            masks[kind] = packed_counts(documents, config.index_group_size)
        elif kind == "indexed_attention":
            masks[kind] = create_compression_mask(config, embeds, real, cache)
        elif kind in DENSE:
            given = mask.get(kind) if isinstance(mask, dict) else padding if is_2d(mask) else mask
            masks[kind] = _dense_mask(config, kind, embeds, given, cache, layout)
        else:
            raise ValueError(f"gattn can't keep packed documents apart in a layer of type {kind!r}: pad the batch")
    return masks


def packed_counts(documents: Documents, group: int) -> Tensor:
    """transformers' 1-D mask of counts (see `dsa/selection.py`), for one row of documents that may hold padding.

    Each document begins a new group of keys, after a gap of at least one.
    """
    real, first = documents.real[0], documents.first[0]
    counts = real.cumsum(0)
    previous_length = F.pad(((counts - 1) * first).cummax(0).values, (1, 0)).diff()  # at first tokens, and else 0
    gaps = (group - previous_length % group) * (previous_length > 0)
    room = min(documents.offsets.shape[0] - 2, real.shape[0]) * group
    return torch.cat([torch.arange(-room, 1, device=real.device), counts + gaps.cumsum(0)])


def key_numbers(documents: Documents, keys: int) -> Tensor:
    """[B, keys]: `documents.numbers()`, after the cached tokens, which belong to each row's first document."""
    numbers = documents.numbers()
    return F.pad(numbers, (keys - numbers.shape[1], 0), value=1)


def _dense_mask(config: Any, kind: str, embeds: Tensor, given: Any, cache: Any, layout: Layout) -> Any:
    from transformers.masking_utils import create_causal_mask, create_sliding_window_causal_mask

    create = create_causal_mask if kind == "full_attention" else create_sliding_window_causal_mask
    documents = layout.documents
    if documents is None or documents.is_one_a_row:
        if documents is not None:
            assert_on_device(documents.offsets[0] == 0, "gattn: the offsets of one document a row must start at 0")
        # Asked whether it may skip the mask, transformers would sync to look for padding.
        return create(config, embeds, given, cache, allow_is_causal_skip=not layout.is_padded)
    if takes_offsets(config):
        return None
    mask = create(config, embeds, given, cache, allow_is_causal_skip=False)
    if not isinstance(mask, Tensor) or mask.ndim != 4:
        raise ValueError(
            f"gattn can't keep packed documents apart under attention {config._attn_implementation!r} and this mask: "
            "use sdpa or eager, or a function that reads cu_seq_lens_q and is registered with flash_attention_mask"
        )
    numbers = key_numbers(documents, mask.shape[3]).to(mask.device)
    same = (numbers[:, -embeds.shape[1] :, None] == numbers[:, None])[:, None]
    return mask.where(same, torch.finfo(mask.dtype).min) if mask.is_floating_point() else mask * same


def takes_offsets(config: Any) -> bool:
    """Whether the stock attention has no dense mask, and reads FlashAttention's keywords instead."""
    from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS, flash_attention_mask

    return ALL_MASK_ATTENTION_FUNCTIONS.get(config._attn_implementation) is flash_attention_mask


def flash_keywords(documents: Documents) -> dict[str, Any]:
    """FlashAttention writes no result for a token outside its offsets, so these cover every token."""
    total, length = documents.real.numel(), documents.real.shape[1]
    offsets = F.pad(F.pad(documents.offsets.clamp(0, total).int(), (1, 0)), (0, 1), value=total)
    return {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets, "max_length_q": length, "max_length_k": length}
