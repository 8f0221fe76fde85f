"""What a packed call leaves in a cache, and the calls that follow it.

Attention caches every token of a row, while a later token may see only its last document. So the cache object gets a
note of which tokens those are. An indexer's keys are stored in a packed layout that no later call can extend.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..calls import cached_length, is_checkpointed
from .documents import Documents
from .masks import has_indexer, key_numbers, takes_offsets

LAST_DOCUMENT = "_gattn_last_document"
REMEDY = "Pad the prompts instead, or pass use_cache=False"


def default_cache(model: Any, use_cache: bool | None, device: torch.device) -> Any:
    """The cache that the model would make, or None. Its counters start on the device, as each copy there would sync."""
    from transformers.cache_utils import DynamicCache

    if not (model.config.use_cache if use_cache is None else use_cache) or is_checkpointed(model):
        return None
    cache = DynamicCache(config=model.config)
    for layer in () if torch.compiler.is_compiling() else cache.layers:
        for name, x in vars(layer).items():
            if isinstance(x, Tensor) and x.is_cpu and x.ndim == 0:
                setattr(layer, name, torch.full_like(x, x.item(), device=device))
    return cache


def check_cache(config: Any, cache: Any, documents: Documents) -> None:
    if cache is None or documents.is_one_a_row:
        return
    if cache.is_compileable:
        raise ValueError(f"a packed batch can't use a static cache. {REMEDY}")
    if cached_length(cache) > 0 and (has_indexer(config) or takes_offsets(config)):
        raise ValueError(f"a packed batch can't extend a cache under an indexer or FlashAttention. {REMEDY}")


def last_document(documents: Documents, mask: Any, positions: Tensor, past: int) -> tuple[Tensor, Tensor]:
    """The cache's note after this call: which tokens [B, cached] are the last document's, and its last position."""
    numbers = key_numbers(documents, past + documents.real.shape[1])
    in_last = (numbers == numbers[:, -1:]) & F.pad(documents.real, (past, 0), value=True)
    if isinstance(mask, Tensor) and mask.ndim == 2:
        in_last = in_last & mask
    return in_last, (positions.to(in_last.device) * in_last[:, past:]).amax(-1, keepdim=True)


def continue_last_document(config: Any, cache: Any, tokens: Tensor, inputs: dict[str, Any]) -> dict[str, Any]:
    """After a packed call: the `attention_mask` and `position_ids` under which the earlier documents are padding."""
    if (noted := getattr(cache, LAST_DOCUMENT, None)) is None:
        return {}
    if (past := cached_length(cache)) == 0:  # it was reset
        setattr(cache, LAST_DOCUMENT, None)
        return {}
    (rows, length), mask = tokens.shape[:2], inputs.get("attention_mask")
    if has_indexer(config):
        raise ValueError(f"a model with an indexer can't continue from the cache of a packed batch. {REMEDY}")
    in_last, last_position = (x.to(tokens.device) for x in noted)
    if len(in_last) != rows or not (mask is None or (isinstance(mask, Tensor) and mask.ndim == 2)):
        raise ValueError(f"the cache of a packed batch needs its {len(in_last)} rows and a 2-D mask. {REMEDY}")
    kept = in_last[:, :past]  # the cache may have been cropped
    seen = F.pad(kept, (0, past + length - kept.shape[1]), value=True)
    positions = inputs.get("position_ids")
    if positions is None:
        positions = last_position + (past - in_last.shape[1]) + torch.arange(1, length + 1, device=tokens.device)
    return {"attention_mask": seen if mask is None else mask.to(seen.device) * seen, "position_ids": positions}
