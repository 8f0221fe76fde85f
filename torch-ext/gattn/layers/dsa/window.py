"""DeepSeek V4's masks, with its sliding window as a list of key indices for each query rather than a dense mask."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..calls import accepts_past_key_values, has_plain_mask
from ..packing.documents import find_layout
from ..parallel.sharding import SHARD, BatchShard
from ..swaps import is_wrapped
from .losses import runs_our_attention


def masks_of(
    config: Any,
    tokens: Tensor,
    mask: Tensor | None,
    cache: Any,
    documents: Tensor | None,
    with_compression: bool = True,
) -> dict[str, Any]:
    """The window is int32 [B, S, sliding_window]: indices into the keys that the cache returns, or −1."""
    from transformers.masking_utils import create_compression_mask, prepare_padding_mask

    (rows, length), device = tokens.shape[:2], tokens.device
    past, kept, first = 0, length, 0
    if cache is not None:
        past, (kept, first) = cache.get_query_offset(0), cache.get_mask_sizes(length, 0)
    count = partial(torch.arange, dtype=torch.int32, device=device)
    window = (count(length)[:, None] + (past - first) + count(1 - config.sliding_window, 1)).expand(rows, -1, -1)
    visible = window >= 0
    if mask is not None:
        real: Any = prepare_padding_mask(mask.to(device, torch.bool), kept, first)
        visible = visible & real[:, window[0].clamp_min(0) + first]
    if documents is not None:
        visible = visible & (documents[:, window[0].clamp_min(0)] == documents[..., None])
    masks = {"window": window.where(visible, -1)}
    if with_compression and any(kind != "sliding_attention" for kind in config.layer_types):
        masks["compression"] = create_compression_mask(config, tokens, mask, cache)
    return masks


def sharded_window(shard: BatchShard, size: int) -> Tensor:
    """As indices into the shard's keys, with a halo of size − 1 before each run."""
    starts, ends = (x.mT for x in shard.visible)
    window = shard.tokens[:, None] + torch.arange(1 - size, 1, device=starts.device)
    return shard.places_with_halo(window, size - 1).where((window >= starts) & (window < ends), -1).int()[None]


def with_dense_window(masks: Any, cache: Any, layer_idx: int, dtype: torch.dtype) -> Any:
    """The masks, with the one that the stock attention takes."""
    from transformers.masking_utils import build_selection_mask

    if not isinstance(masks, dict) or "sliding_attention" in masks:
        return masks
    window = masks["window"]
    length = window.shape[1] if cache is None else cache.get_mask_sizes(window.shape[1], layer_idx)[0]
    hidden = ~build_selection_mask(window, length)[:, None]
    dense = hidden.new_zeros(hidden.shape, dtype=dtype).masked_fill_(hidden, torch.finfo(dtype).min)
    return masks | {"sliding_attention": dense}


class DeepseekV4Model(nn.Module):
    """The stock forward, given masks that are already made."""

    has_backward = True
    can_torch_compile = True

    @accepts_past_key_values
    def forward(
        self: Any,
        input_ids: Tensor | None = None,
        attention_mask: Any = None,
        position_ids: Tensor | None = None,
        cache: Any = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        **kwargs: Any,
    ) -> Any:
        tokens = inputs_embeds if input_ids is None else input_ids
        if tokens is not None and has_plain_mask(self.config, attention_mask, kwargs):
            if not is_wrapped(self) and tokens.shape[1] > 1:  # then nothing has looked for documents
                layout = find_layout(
                    tokens, kwargs | {"attention_mask": attention_mask, "position_ids": position_ids}, cache
                )
                if layout is not None and layout.documents is not None:
                    raise ValueError("DeepSeek V4 keeps packed documents apart only after gattn.kernelize(model)")
            attention_mask = masks_of(self.config, tokens, attention_mask, cache, None)
        if SHARD not in kwargs and not all(runs_our_attention(layer.self_attn) for layer in self.layers):
            dtype = self.embed_tokens.weight.dtype if inputs_embeds is None else inputs_embeds.dtype
            attention_mask = with_dense_window(attention_mask, cache, 0, dtype)
        inputs = {"input_ids": input_ids, "inputs_embeds": inputs_embeds, "position_ids": position_ids}
        return type(self).forward(
            self, **inputs, attention_mask=attention_mask, cache=cache, use_cache=use_cache, **kwargs
        )


class MasksForGenerate:
    """With a static cache, `generate` makes the masks itself, through the model's `create_masks_for_generate`."""

    def __call__(self, config: Any, inputs_embeds: Tensor, attention_mask: Any, cache: Any, **kwargs: Any) -> Any:
        if not has_plain_mask(config, attention_mask, kwargs):
            return attention_mask
        return masks_of(config, inputs_embeds, attention_mask, cache, None)

    def __deepcopy__(self, memo: Any) -> "MasksForGenerate":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickled model comes back with its stock forwards, which need the stock masks."""
        from transformers.masking_utils import create_masks_for_generate

        return partial, (create_masks_for_generate,)
