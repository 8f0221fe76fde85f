"""Layers for the MLA of the hybrid models, which has no indexer. They decode on the latent cache.

The stock forward expands the whole cache for each token. It still runs every call that is not a decode step, or that
these layers can't serve. Under batch invariance they take prefills too, so that a token has one form of attention.
Under context parallelism they take every call, and gather the other ranks' latents.
"""

from typing import Any

import torch
from torch import Tensor, nn

from ...ops.dsa import topk_indices
from ...ops.utils.checks import FLOATS
from ...ops.utils.invariance import is_batch_invariant
from ...ops.utils.private import is_exporting
from ..calls import accepts_past_key_values
from ..parallel.sharding import SHARD
from .absorb import factors_of
from .forms import absorbed, attend_in_ranges
from .latent import latent_keys, new_latents, up_projection
from .refusals import unsupported_reason
from .rope import Rope, partly_rotated, rope_of

MOST_DRAFTS = 16  # tokens of a row in a decode step


def _is_served(attention: Any, hidden_states: Tensor, mask: Any, cache: Any, kwargs: dict[str, Any]) -> bool:
    length = hidden_states.shape[1]
    if not is_batch_invariant() and (cache is None or length > MOST_DRAFTS or torch.is_grad_enabled()):
        return False
    if is_exporting() or hidden_states.dtype not in FLOATS or not hidden_states.numel():
        return False
    is_causal = attention.is_causal and kwargs.get("is_causal") in (None, True)
    implementation = attention.config._attn_implementation
    if implementation == "sdpa":  # with no mask, it aligns several queries with the first keys
        is_plain = mask is None or (mask.dtype == torch.bool and mask.ndim == 4 and mask.shape[1] == 1)
    else:
        is_flash = implementation.startswith("flash_attention") and kwargs.get("cu_seq_lens_q") is None
        is_plain = is_flash and length == 1 and (mask is None or mask.ndim == 2)
    return is_causal and is_plain and unsupported_reason(attention, kwargs) is None


def _visible_keys(mask: Tensor | None, q: Tensor, keys: int) -> dict[str, Tensor]:
    """As `sparse_attention` takes them, for each query [B, S]."""
    rows, length = q.shape[:2]
    options: dict[str, Any] = {"dtype": torch.int32, "device": q.device}
    if mask is None:
        ends = torch.full((1,), keys, **options) if length == 1 else torch.arange(1, length + 1, **options)
        return {"starts": torch.zeros(rows, length, **options), "ends": ends.expand(rows, -1)}
    mask = (mask[:, 0] if mask.ndim == 4 else mask[:, None].bool()).expand(rows, length, -1)
    if not is_batch_invariant():
        return {"indices": torch.arange(mask.shape[2], **options).where(mask, -1)}
    # With no gaps in the list, padding does not move a key within its tile.
    scores = torch.where(mask.flatten(0, 1), 0.0, -torch.inf)
    return {"indices": topk_indices(scores, mask.shape[2]).view(mask.shape)}


def _attend(
    attention: Any, hidden_states: Tensor, rope: Rope | None, mask: Any, cache: Any, kwargs: dict[str, Any]
) -> Tensor | None:
    """Up to o_proj. None, with the cache untouched, for a call that the stock forward must take."""
    up = None
    if (shard := kwargs.get(SHARD)) is not None:
        up = up_projection(attention, hidden_states, kwargs)
    elif _is_served(attention, hidden_states, mask, cache, kwargs):
        up = factors_of(attention.kv_b_proj)
    if up is None:
        return None
    if attention.q_lora_rank is None:
        q = attention.q_proj(hidden_states)
    else:
        q = attention.q_b_proj(attention.q_a_layernorm(attention.q_a_proj(hidden_states)))
    q = q.unflatten(2, (-1, attention.qk_head_dim))
    q = q if rope is None else partly_rotated(q, rope, last=True)
    keys = latent_keys(attention, new_latents(attention, hidden_states, rope, cache, kwargs), q.dtype)
    if shard is not None:
        earlier = {name: x[:, : shard.run_ends[-1]] for name, x in keys.items()}
        return attend_in_ranges(attention, up, q, earlier, torch.stack(shard.visible, 2))
    return absorbed(attention, up, q, keys, _visible_keys(mask, q, keys["kv"].shape[1]), None).out


class KimiLinearAttention(nn.Module):
    has_backward = True
    can_torch_compile = True

    @accepts_past_key_values
    def forward(
        self: Any, hidden_states: Tensor, attention_mask: Tensor | None, cache: Any = None, **kwargs: Any
    ) -> tuple[Tensor, Tensor | None]:
        out = _attend(self, hidden_states, None, attention_mask, cache, kwargs)
        if out is None:
            return type(self).forward(self, hidden_states, attention_mask, cache, **kwargs)
        return self.o_proj(out), None


class BailingHybridAttention(nn.Module):
    """It has RoPE, and a gate for each head."""

    has_backward = True
    can_torch_compile = True

    @accepts_past_key_values
    def forward(
        self: Any,
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        attention_mask: Tensor | None,
        cache: Any = None,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None]:
        out = _attend(self, hidden_states, rope_of(position_embeddings, "interleaved"), attention_mask, cache, kwargs)
        if out is None:
            return type(self).forward(self, hidden_states, position_embeddings, attention_mask, cache, **kwargs)
        gate = self.g_proj(hidden_states).float().sigmoid().to(hidden_states.dtype)
        return self.o_proj((out.unflatten(2, (-1, self.v_head_dim)) * gate[..., None]).flatten(2)), None
