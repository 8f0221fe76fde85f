"""What a packed call leaves in a cache, and the calls that follow it.

Attention caches every token of a row, while a later token may see only its last document. So the cache object gets a
note of which tokens those are. An indexer's keys are stored in a packed layout that no later call can extend.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...ops.utils.private import assert_on_device
from ..calls import cached_length, is_2d, is_checkpointed
from .documents import Documents
from .masks import is_dsa_like, key_numbers, takes_offsets
from .offsets import RECORDED_PAST

LAST_DOCUMENT, PADDED_END = "_gattn_last_document", "_gattn_padded_end"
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
    if cache is None:
        return
    if any(kind == "linear_attention" and cache.is_recording_past(i) for i, kind in enumerate(config.layer_types)):
        raise ValueError(RECORDED_PAST)  # the convolution would too, but only after a PLE layer has changed the cache
    if documents.is_one_a_row:
        return
    if cache.is_compileable:
        raise ValueError(f"a packed batch can't use a static cache, or one of linear attention alone. {REMEDY}")
    if cached_length(cache) > 0 and (is_dsa_like(config) or takes_offsets(config)):
        raise ValueError(f"a packed batch can't extend a cache under an indexer or FlashAttention. {REMEDY}")


def last_document(documents: Documents, mask: Any, positions: Tensor, past: int) -> tuple[Tensor, Tensor]:
    """The cache's note after this call: which tokens [B, cached] are the last document's, and its last position."""
    numbers = key_numbers(documents, past + documents.real.shape[1])
    in_last = (numbers == numbers[:, -1:]) & F.pad(documents.real, (past, 0), value=True)
    if is_2d(mask):
        in_last = in_last & mask
    last = (positions.to(in_last.device) * in_last[:, past:]).amax(-1, keepdim=True)
    if last.ndim == 3:  # text counts on from the largest of an image's three axes
        last = torch.cat([last[:-3], last[-3:].amax(0).expand_as(last[-3:])])
    return in_last, last


def note_padded_end(cache: Any, documents: Documents) -> None:
    """Padding after a row's last document enters the cache as if it were part of that, or a document of its own.

    With one document a row, padding that only the mask marks is left to the model, as in a call with no offsets.
    """
    if cache is not None and not cache.is_compileable:
        falls_short = documents.offsets[-1] < documents.real.numel()
        setattr(cache, PADDED_END, falls_short if documents.is_one_a_row else ~documents.real[:, -1].all())


def continue_last_document(config: Any, cache: Any, tokens: Tensor, inputs: dict[str, Any]) -> dict[str, Any]:
    """After a packed call: the `attention_mask` and `position_ids` under which the earlier documents are padding."""
    noted, has_padded_end = getattr(cache, LAST_DOCUMENT, None), getattr(cache, PADDED_END, None)
    if noted is None and has_padded_end is None:
        return {}
    if (past := cached_length(cache)) == 0:  # it was reset
        setattr(cache, LAST_DOCUMENT, None)
        setattr(cache, PADDED_END, None)
        return {}
    if noted is not None and is_dsa_like(config):
        raise ValueError(f"a model with an indexer can't continue from the cache of a packed batch. {REMEDY}")
    if has_padded_end is not None:
        message = "gattn: no call can continue the cache of a packed batch that ended in padding: pad on the left"
        assert_on_device(~has_padded_end, message)
        setattr(cache, PADDED_END, None)
    if noted is None:
        return {}
    (rows, length), mask = tokens.shape[:2], inputs.get("attention_mask")
    in_last, last_position = (x.to(tokens.device) for x in noted)
    if len(in_last) != rows or not (mask is None or is_2d(mask)):
        raise ValueError(f"the cache of a packed batch needs its {len(in_last)} rows and a 2-D mask. {REMEDY}")
    kept = in_last[:, :past]  # the cache may have been cropped
    seen = F.pad(kept, (0, past + length - kept.shape[1]), value=True)
    positions = inputs.get("position_ids")
    if positions is None:
        positions = last_position + (past - in_last.shape[1]) + torch.arange(1, length + 1, device=tokens.device)
    return {"attention_mask": seen if mask is None else mask.to(seen.device) * seen, "position_ids": positions}
