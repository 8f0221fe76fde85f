"""Layers for the decoder layers that mix hyper-connection streams inline. `hidden_states` is [B, T, n, D].

They call the norms, the attention, the MLP and `attn_hc` just as the stock layers do.
"""

from functools import partial, wraps
from typing import Any

from torch import Tensor, nn

from ..calls import Forward, accepts_past_key_values, is_checkpointed, warn
from .connections import Mix, mix_and_collapse


def _decoder_forward(forward: Forward) -> Forward:
    """transformers wraps checkpointing around the class's `forward`, so a swap loses it."""

    @accepts_past_key_values
    @wraps(forward)
    def wrapped(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_checkpointed(self):
            return forward(self, *args, **kwargs)

        if kwargs.get("use_cache"):
            kwargs["use_cache"] = False
        if kwargs.get("cache") is not None:
            warn("a checkpointed layer ignores the cache, which its second run would update again")
            kwargs["cache"] = None
        return self._gradient_checkpointing_func(partial(forward, self, **kwargs), *args)

    return wrapped


def _after_attention(layer: Any, attention: Mix, **mlp_arguments: Any) -> Tensor:
    """Mix the attention's output into the streams, run the MLP on them, and mix its output in too."""
    streams, *gates, collapsed = mix_and_collapse(layer.ffn_hc, attention)
    y = layer.mlp(layer.post_attention_layernorm(collapsed), **mlp_arguments)
    return Mix(y, streams, *gates).run()


class DeepseekV4DecoderLayer(nn.Module):
    has_backward = True
    can_torch_compile = True

    @_decoder_forward
    def forward(
        self: Any,
        hidden_states: Tensor,
        input_ids: Tensor | None = None,
        attention_mask: dict[str, Tensor] | None = None,
        position_ids: Tensor | None = None,
        cache: Any = None,
        position_embeddings: dict[str, tuple[Tensor, Tensor]] | None = None,
        **kwargs: Any,
    ) -> Tensor:
        post, comb, collapsed = self.attn_hc(hidden_states)
        y, _ = self.self_attn(
            hidden_states=self.input_layernorm(collapsed),
            attention_mask=attention_mask,
            position_ids=position_ids,
            cache=cache,
            position_embeddings=position_embeddings,
            **kwargs,
        )
        return _after_attention(self, Mix(y, hidden_states, post, comb), input_ids=input_ids)


class Glm5NextTextDecoderLayer(nn.Module):
    has_backward = True
    can_torch_compile = True

    @_decoder_forward
    def forward(
        self: Any,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Any = None,
        use_cache: bool | None = False,
        position_embeddings: tuple[Tensor, Tensor] | None = None,
        prev_topk_indices: Tensor | None = None,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None]:
        post, comb, collapsed = self.attn_hc(hidden_states)
        kwargs.update(hidden_states=self.input_layernorm(collapsed), attention_mask=attention_mask, cache=cache)
        if self.block_type == "linear_attention":
            y, topk_indices = self.self_attn(**kwargs), None
        else:
            y, _, topk_indices = self.self_attn(
                position_ids=position_ids,
                use_cache=use_cache,
                position_embeddings=position_embeddings,
                prev_topk_indices=prev_topk_indices,
                **kwargs,
            )
        return _after_attention(self, Mix(y, hidden_states, post, comb)), topk_indices


class HYV4DecoderLayer(nn.Module):
    has_backward = True
    can_torch_compile = True

    @_decoder_forward
    def forward(
        self: Any,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Any = None,
        use_cache: bool | None = False,
        position_embeddings: tuple[Tensor, Tensor] | None = None,
        prev_topk_indices: Tensor | None = None,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None]:
        post, collapsed = self.attn_hc(hidden_states)
        y, _, topk_indices = self.self_attn(
            hidden_states=self.input_layernorm(collapsed),
            attention_mask=attention_mask,
            position_ids=position_ids,
            cache=cache,
            use_cache=use_cache,
            position_embeddings=position_embeddings,
            prev_topk_indices=prev_topk_indices,
            **kwargs,
        )
        return _after_attention(self, Mix(y, hidden_states, post)), topk_indices
