"""Layers for multi-head latent attention (MLA) with an indexer. They keep the latent cache: see `forms.py`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...ops.dsa.absorb import Factored
from ...ops.dsa.common.arguments import MAX_MAIN_WIDTH, MAX_REST_WIDTH
from ..parallel.sharding import SHARD
from .absorb import factors_of, probed_matrix
from .attend import checked_indexer_output, indices_of
from .forms import attend_in_either_form
from .indexers import IndexerOutput
from .losses import KEYWORD, is_dense
from .refusals import OPTIONAL, UnsupportedCall, attention_forward
from .rope import Rope, partly_rotated, rope_of, rotated_key
from .selection import by_rank


class Latents(NamedTuple):
    """The latent keys, as the cache holds them."""

    kv: Tensor  # [B, 1, N, kv_lora_rank]
    k_rope: Tensor  # [B, 1, N, R]


def can_absorb(attention: Any) -> bool:
    """Whether the latents fit the op, and nobody has changed how they are expanded."""
    rest = attention.qk_rope_head_dim
    fits = rest <= MAX_REST_WIDTH and attention.kv_lora_rank <= MAX_MAIN_WIDTH + (0 if rest else MAX_REST_WIDTH)
    return fits and str(getattr(attention.expand_kv, "__module__", None)).startswith("transformers.")


def up_projection(attention: Any, hidden_states: Tensor, kwargs: dict[str, Any]) -> Factored:
    """kv_b_proj. It may refuse the call, so call it before the cache is updated."""
    projection, optional = attention.kv_b_proj, getattr(attention, OPTIONAL, False)
    up = factors_of(projection) or Factored(probed_matrix(projection, attention.kv_lora_rank, hidden_states, optional))
    heads = len(up.weight) // (attention.qk_nope_head_dim + attention.v_head_dim)
    # The latents' gradient and the loss's target are sums over all heads, and this rank has only some.
    if heads != attention.num_heads and (torch.is_grad_enabled() or KEYWORD in kwargs):
        raise UnsupportedCall(
            "under tensor parallelism gattn's attention needs torch.no_grad(), and gives no indexer_losses"
        )
    return up


def _projected_latents(attention: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    """kv [B, S, kv_lora_rank], and k_rope [B, S, 1, R] before its rotation."""
    sizes = [attention.kv_lora_rank, attention.qk_rope_head_dim]
    kv, k_rope = attention.kv_a_proj_with_mqa(hidden_states).split(sizes, 2)
    return attention.kv_a_layernorm(kv), k_rope[:, :, None]


def _with_past(attention: Any, kv: Tensor, k_rope: Tensor, cache: Any, kwargs: dict[str, Any]) -> Latents:
    """With the cache's latents, or with those of the other ranks."""
    if SHARD in kwargs:
        kv, k_rope = kwargs[SHARD].gather(kv), kwargs[SHARD].gather(k_rope) if k_rope.shape[3] else k_rope
    new = kv[:, None], k_rope.transpose(1, 2)
    return Latents(*(new if cache is None else cache.update(*new, attention.layer_idx, kwargs=kwargs)))


def new_latents(
    attention: Any, hidden_states: Tensor, rope: Rope | None, cache: Any, kwargs: dict[str, Any]
) -> Latents:
    kv, k_rope = _projected_latents(attention, hidden_states)
    return _with_past(attention, kv, k_rope if rope is None else rotated_key(k_rope, rope), cache, kwargs)


def latent_keys(attention: Any, latents: Latents, dtype: torch.dtype) -> dict[str, Tensor]:
    """[B, N, D], by the op's names."""
    keys = {"kv": latents.kv.squeeze(1).to(dtype)}
    if attention.qk_rope_head_dim:
        keys["k_rope"] = latents.k_rope.squeeze(1).to(dtype)
    return keys


def _selected_keys(attention: Any, previous: Tensor | None, kwargs: dict[str, Any], **inputs: Any) -> IndexerOutput:
    if attention.indexer is not None:
        return checked_indexer_output(attention.indexer(**inputs, **kwargs), kwargs)
    if previous is None:
        raise ValueError(
            f"layer {attention.layer_idx} shares an earlier layer's top-k indices, but prev_topk_indices is None"
        )
    return previous


def _attend(
    attention: Any,
    up: Factored,
    q: Tensor,
    latents: Latents,
    selected: IndexerOutput,
    mask: Any,
    kwargs: dict[str, Any],
) -> Tensor:
    """From the rotated q [B, S, H, nope + R] to [B, S, H · v]."""
    keys = latent_keys(attention, latents, q.dtype)
    return attend_in_either_form(attention, up, q, by_rank(keys, mask) if is_dense(kwargs) else keys, selected, kwargs)


def _latent_attention(
    attention: Any,
    hidden_states: Tensor,
    position_embeddings: tuple[Tensor, Tensor] | None,
    attention_mask: Tensor | None,
    cache: Any,
    previous: Tensor | None,
    kwargs: dict[str, Any],
    given_queries: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """DeepSeek V3.2's attention up to o_proj, and its top-k indices. A model may bring its own q_resid and q."""
    up = up_projection(attention, hidden_states, kwargs)
    if given_queries is None:
        q_resid = attention.q_a_layernorm(attention.q_a_proj(hidden_states))
        q = attention.q_b_proj(q_resid).unflatten(2, (-1, attention.qk_head_dim))
    else:
        q_resid, q = given_queries
    inputs = {"hidden_states": hidden_states, "q_resid": q_resid, "attention_mask": attention_mask, "cache": cache}
    rope = None
    if position_embeddings is not None:
        rope = rope_of(position_embeddings, "interleaved")
        q, inputs["position_embeddings"] = partly_rotated(q, rope, last=True), position_embeddings
    latents = new_latents(attention, hidden_states, rope, cache, kwargs)
    selected = _selected_keys(attention, previous, kwargs, **inputs)
    return _attend(attention, up, q, latents, selected, attention_mask, kwargs), indices_of(selected)


class DeepseekV32Attention(nn.Module):
    has_backward = True
    can_torch_compile = True

    @attention_forward
    def forward(
        self: Any,
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        attention_mask: Tensor,
        cache: Any = None,
        position_ids: Tensor | None = None,
        **kwargs: Any,
    ) -> tuple[Tensor, None]:
        out, _ = _latent_attention(self, hidden_states, position_embeddings, attention_mask, cache, None, kwargs)
        return self.o_proj(out), None


class GlmMoeDsaAttention(nn.Module):
    has_backward = True
    can_torch_compile = True

    @attention_forward
    def forward(
        self: Any,
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        attention_mask: Tensor,
        cache: Any = None,
        position_ids: Tensor | None = None,
        prev_topk_indices: Tensor | None = None,
        **kwargs: Any,
    ) -> tuple[Tensor, None, Tensor]:
        out, indices = _latent_attention(
            self, hidden_states, position_embeddings, attention_mask, cache, prev_topk_indices, kwargs
        )
        return self.o_proj(out), None, indices


class HYV4Attention(nn.Module):
    has_backward = True
    can_torch_compile = True

    @attention_forward
    def forward(
        self: Any,
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        attention_mask: Tensor,
        cache: Any = None,
        position_ids: Tensor | None = None,
        prev_topk_indices: Tensor | None = None,
        **kwargs: Any,
    ) -> tuple[Tensor, None, Tensor]:
        out, indices = _latent_attention(
            self, hidden_states, position_embeddings, attention_mask, cache, prev_topk_indices, kwargs
        )
        return self.o_proj(out * self.gate_proj(hidden_states).sigmoid()), None, indices


class Glm5NextTextAttention(nn.Module):
    has_backward = True
    can_torch_compile = True

    @attention_forward
    def forward(
        self: Any,
        hidden_states: Tensor,
        attention_mask: Tensor | None,
        cache: Any = None,
        prev_topk_indices: Tensor | None = None,
        **kwargs: Any,
    ) -> tuple[Tensor, None, Tensor | None]:
        out, indices = _latent_attention(self, hidden_states, None, attention_mask, cache, prev_topk_indices, kwargs)
        return self.o_proj(out), None, indices if self.next_skip_topk else None


class AXK2Attention(nn.Module):
    has_backward = True
    can_torch_compile = True

    @attention_forward
    def forward(
        self: Any,
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        attention_mask: Tensor,
        cache: Any = None,
        position_ids: Tensor | None = None,
        **kwargs: Any,
    ) -> tuple[Tensor, None]:
        q_resid = self.q_a_layernorm(compressed := self.q_a_proj(hidden_states))
        sizes = [self.qk_head_dim, self.v_head_dim]
        q, gate = self.q_gate_proj(torch.cat([q_resid, compressed], 2)).unflatten(2, (-1, sum(sizes))).split(sizes, 3)
        out, _ = _latent_attention(
            self, hidden_states, position_embeddings, attention_mask, cache, None, kwargs, (q_resid, q)
        )
        return self.o_proj((out * gate.flatten(2).float().sigmoid()).to(out.dtype)), None


class Dots3NoteTextAttention(nn.Module):
    """For its layers with an indexer. It scales both latents, normalises the RoPE key, and gates each head."""

    has_backward = True
    can_torch_compile = True

    @attention_forward
    def forward(
        self: Any,
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        attention_mask: Tensor,
        cache: Any = None,
        **kwargs: Any,
    ) -> tuple[Tensor, None]:
        up, rope = up_projection(self, hidden_states, kwargs), rope_of(position_embeddings, "interleaved")
        q_resid = self.q_lora_scale * self.q_a_layernorm(self.q_a_proj(hidden_states))
        q = partly_rotated(self.q_b_proj(q_resid).unflatten(2, (-1, self.qk_head_dim)), rope, last=True)
        kv, k_rope = _projected_latents(self, hidden_states)
        # The angles are fp32 even in a 16-bit model, and must not promote the cache to fp32.
        k_rope = partly_rotated(self.k_rope_only_layernorm(k_rope), rope, last=True)
        latents = _with_past(self, self.kv_lora_scale * kv, k_rope, cache, kwargs)
        inputs = {"position_embeddings": position_embeddings, "attention_mask": attention_mask, "cache": cache}
        selected = _selected_keys(self, None, kwargs, hidden_states=hidden_states, q_resid=q_resid, **inputs)
        out = _attend(self, up, q, latents, selected, attention_mask, kwargs).unflatten(2, (-1, self.v_head_dim))
        return self.o_proj((out * self.g_proj(hidden_states).sigmoid()[..., None]).flatten(2)), None


class MistralLarge4TextAttention(nn.Module):
    """Its layers may share latents. Each query's scale commutes with RoPE, so here it is applied first."""

    has_backward = True
    can_torch_compile = True

    @attention_forward
    def forward(
        self: Any,
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        attention_mask: Tensor,
        shared_kv_states: Any,
        position_ids: Tensor,
        cache: Any = None,
        prev_topk_indices: Tensor | None = None,
        **kwargs: Any,
    ) -> tuple[Tensor, None, Tensor]:
        up = up_projection(self, hidden_states, kwargs)
        rope, kind = (rope_of(position_embeddings, "interleaved"), "rope") if self.use_rope else (None, "nope")
        q = self.q_proj(hidden_states).unflatten(2, (-1, self.qk_head_dim))
        q = self.softmax_scaling(q, position_ids, head_dim_first=False)
        q = q if rope is None else partly_rotated(q, rope, last=True)
        if self.is_kv_shared_layer:
            latents = Latents(*shared_kv_states[kind])
        else:
            latents = new_latents(self, hidden_states, rope, cache, kwargs)
        if self.store_full_length_kv:
            shared_kv_states[kind] = tuple(latents)
        inputs = {"position_embeddings": position_embeddings, "position_ids": position_ids, "cache": cache}
        selected = _selected_keys(
            self, prev_topk_indices, kwargs, hidden_states=hidden_states, attention_mask=attention_mask, **inputs
        )
        return (
            self.o_proj(_attend(self, up, q, latents, selected, attention_mask, kwargs)),
            None,
            indices_of(selected),
        )
