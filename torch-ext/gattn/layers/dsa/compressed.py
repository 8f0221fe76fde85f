"""Layers for DeepSeek V4's attention: a sliding window, plus compressed keys, either their top k or all of them."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...ops.dsa.common.arguments import MAX_MAIN_WIDTH, MAX_REST_WIDTH
from ...ops.dsa.compress import Step, compress_step_op
from ...ops.dsa.rope import Rotation, rotate
from ...ops.utils.checks import FLOATS
from ...ops.utils.invariance import is_batch_invariant
from ...ops.utils.op import is_traced
from ..calls import accepts_past_key_values
from ..hooks import is_watched, runs_stock_forward
from ..parallel.sharding import SHARD
from .attend import attend, checked_indexer_output, indices_of, reported
from .groups import Groups, halo_of, pool
from .indexers import IndexerOutput, Scored, indexer_forward, selects_all, topk_of, whole_ranges
from .losses import is_dense
from .refusals import UnsupportedCall, attention_forward, refuse_unread_packing
from .selection import all_visible, query_counts, select_in_ranges, select_keys
from .window import with_dense_window

# With this keyword a compressor returns its indexer's output, or None, in place of the stock attention's dense mask.
AS_INDICES = "gattn_as_indices"


def has_supported_keys(attention: Any) -> bool:
    return attention.head_dim <= MAX_MAIN_WIDTH + MAX_REST_WIDTH


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, inverse: bool = False, eps: float | None = None) -> Tensor:
    """x is [B, S, H, D]. cos and sin hold each angle twice."""
    return rotate(x, Rotation(cos[..., ::2], sin[..., ::2], x.shape[3] - cos.shape[2], True, True, inverse, eps))


def _normed_and_rotated(norm: Any, q: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    if runs_stock_forward(norm) and not is_watched(norm) and type(norm).__name__ == "DeepseekV4UnweightedRMSNorm":
        return _rotated(q, cos, sin, eps=norm.variance_epsilon)
    return _rotated(norm(q), cos, sin)


def _finished(module: Any, keys: Tensor, positions: Tensor) -> Tensor:
    keys = module.kv_norm(keys)
    cos, sin = module.rotary_emb(keys, position_ids=positions, layer_type="compress")
    return _rotated(keys[:, :, None], cos, sin).squeeze(2)


def _takes_fused_step(values: Tensor, tail: Tensor, mask: Tensor, cache_layer: Any) -> bool:
    """It rounds less often than a prefill does, and keeps no groups for a cache that records its past."""
    is_step = values.shape[1] == 1 and mask.ndim == 2 and values.dtype == tail.dtype and values.dtype in FLOATS
    return is_step and not (torch.is_grad_enabled() or cache_layer.record_past or is_traced() or is_batch_invariant())


def _compressed_keys(
    module: Any, name: str, overlap: int, hidden_states: Tensor, mask: Tensor | Groups, cache: Any, shard: Any
) -> Tensor:
    """A compressor's or an indexer's [B, N, D], with what the cache holds under `name`. Packed keys are not cached."""
    from transformers.models.deepseek_v4.modeling_deepseek_v4 import compress_kv

    projected = module.kv_proj(hidden_states), module.gate_proj(hidden_states)
    if isinstance(mask, Groups):
        kv, gate = (
            projected if shard is None else (shard.with_halo(x, halo_of(module.compress_rate)) for x in projected)
        )
        keys = _finished(module, pool(kv, gate, module.position_bias, mask, overlap), mask.positions)
        return keys if shard is None else shard.gather(keys).index_select(1, mask.gathered_places)
    tail = None if cache is None else cache.get_compression_tail(module.layer_idx, name=name)
    if tail is not None and _takes_fused_step(projected[0], tail, mask, cache.layers[module.layer_idx]):
        step = Step._make(x.contiguous() for x in (*projected, module.position_bias, tail, mask[:, -2:].flatten()))
        (keys, positions, tail), groups = compress_step_op(step), None
    else:
        keys, positions, tail, groups = compress_kv(*projected, module.position_bias, mask, tail, overlap)
    keys = _finished(module, keys, positions)
    if cache is None:
        return keys
    options = {"group_size": module.compress_rate, "name": name, "tail": tail, "groups": groups}
    return cache.update_compressed_states(keys, module.layer_idx, mask, hidden_states.shape[1], **options)


class DeepseekV4Indexer(nn.Module):
    """Returns int32 [B, S, topk]: the top-k indices of compressed keys in ascending order, padded with −1."""

    has_backward = True
    can_torch_compile = True

    @indexer_forward
    def forward(
        self: Any,
        hidden_states: Tensor,
        q_residual: Tensor,
        position_ids: Tensor,
        attention_mask: Tensor | Groups,
        cache: Any = None,
        **kwargs: Any,
    ) -> IndexerOutput:
        k = _compressed_keys(self, "indexer", 1, hidden_states, attention_mask, cache, kwargs.get(SHARD))
        if isinstance(attention_mask, Tensor) and selects_all(self, k, kwargs, self.q_b_proj, self.scorer):
            return all_visible(attention_mask, hidden_states.shape[1], self.index_topk, self.compress_rate)
        q = self.q_b_proj(q_residual).unflatten(2, (-1, self.head_dim))
        q = _rotated(q, *self.rotary_emb(hidden_states, position_ids=position_ids, layer_type="compress"))
        weights = self.scorer.weights_proj(hidden_states).float()
        weights = weights * (self.scorer.weights_scaling * self.scorer.softmax_scale)
        topk = topk_of(self, kwargs)
        if isinstance(attention_mask, Groups):
            groups = attention_mask
            scoring = select_in_ranges(q, k, weights, groups.starts, groups.ends, groups.real, topk)
        else:
            scoring = select_keys(q, k, weights, attention_mask, topk, self.compress_rate)
        if scoring.topk_indices is None:
            return whole_ranges(scoring)
        return Scored(scoring.topk_indices, scoring, scoring.topk_indices[..., None])


class DeepseekV4Compressor(nn.Module):
    has_backward = True
    can_torch_compile = True

    @accepts_past_key_values
    def forward(
        self: Any,
        hidden_states: Tensor,
        q_residual: Tensor,
        position_ids: Tensor,
        attention_mask: Tensor | Groups,
        cache: Any = None,
        **kwargs: Any,
    ) -> tuple[Tensor, Any]:
        inputs = hidden_states, q_residual, position_ids, attention_mask, cache
        if not kwargs.pop(AS_INDICES, False):
            return type(self).forward(self, *inputs, **kwargs)
        keys = _compressed_keys(
            self, "compressor", self.overlap_groups, hidden_states, attention_mask, cache, kwargs.get(SHARD)
        )
        return keys[:, None], None if self.indexer is None else checked_indexer_output(
            self.indexer(*inputs, **kwargs), kwargs
        )


def _stock_forward(
    self: Any,
    hidden_states: Tensor,
    position_embeddings: Any,
    position_ids: Tensor,
    attention_mask: dict[str, Tensor],
    cache: Any = None,
    **kwargs: Any,
) -> Any:
    if "groups" in attention_mask and self.compressor is not None:
        raise ValueError("the stock attention of DeepSeek V4 can't keep packed documents apart: pad the batch")
    masks = with_dense_window(attention_mask, cache, self.layer_idx, hidden_states.dtype)
    return type(self).forward(self, hidden_states, position_embeddings, position_ids, masks, cache, **kwargs)


class DeepseekV4Attention(nn.Module):
    has_backward = True
    can_torch_compile = True

    @partial(attention_forward, stock=_stock_forward)
    def forward(
        self: Any,
        hidden_states: Tensor,
        position_embeddings: dict[str, tuple[Tensor, Tensor]],
        position_ids: Tensor,
        attention_mask: dict[str, Any],
        cache: Any = None,
        **kwargs: Any,
    ) -> tuple[Tensor, None]:
        refuse_unread_packing(kwargs, "cu_seq_lens_q")
        if "window" not in attention_mask:
            raise UnsupportedCall(
                "gattn's sparse attention takes no dense mask: it needs the whole DeepseekV4Model kernelized and "
                "causal, and an attention_mask that is 2-D or None"
            )
        cos, sin = position_embeddings[self.rope_layer_type]
        q_residual = self.q_a_norm(self.q_a_proj(hidden_states))
        q = _normed_and_rotated(self.q_b_norm, self.q_b_proj(q_residual).unflatten(2, (-1, self.head_dim)), cos, sin)
        kv = _rotated(self.kv_norm(self.kv_proj(hidden_states))[:, :, None], cos, sin).transpose(1, 2)
        if cache is not None:
            kv = cache.update(kv, kv, self.layer_idx, kwargs=kwargs)[0]
        if SHARD in kwargs:
            kv = kwargs[SHARD].with_halo(kv[:, 0], self.config.sliding_window - 1)[:, None]

        queries, selected = {"q": q, "indices": attention_mask["window"]}, None
        if self.compressor is not None:
            rate, first = self.compressor.compress_rate, kv.shape[2]
            mask = attention_mask["groups"][rate] if "groups" in attention_mask else attention_mask["compression"]
            compressed, selected = self.compressor(
                hidden_states, q_residual, position_ids, mask, cache, **kwargs, **{AS_INDICES: True}
            )
            kv = torch.cat([kv, compressed], 2)
            if selected is None and isinstance(mask, Groups):
                queries |= {"starts": first + mask.starts, "ends": first + mask.ends}
            elif selected is None:
                ends = first + query_counts(mask, q.shape[1])[1] // rate
                queries |= {"starts": torch.full_like(ends, first), "ends": ends}
            elif isinstance(selected, Scored) and is_dense(kwargs):
                queries |= {"starts": first + selected.scoring.starts, "ends": first + selected.scoring.ends}
                selected = selected._replace(first=first)
            else:
                topk_indices = _after(first, indices_of(selected))
                queries["indices"] = torch.cat([queries["indices"], topk_indices], 2)
                selected = (
                    selected._replace(members=topk_indices[..., None]) if isinstance(selected, Scored) else selected
                )

        out = reported(self, attend(self, queries, {"kv": kv.squeeze(1).to(q.dtype)}, selected), selected, kwargs)
        out = _rotated(out, cos, sin, inverse=True)  # the values are the keys, and so were rotated too
        return self.o_b_proj(self.o_a_proj(out.reshape(*q.shape[:2], self.config.o_groups, -1)).flatten(2)), None


def _after(first: int, topk_indices: Tensor) -> Tensor:
    if topk_indices.dtype == torch.bool:
        raise RuntimeError("gattn's DeepseekV4Attention needs gattn's compressor, but this layer's has another forward")
    return topk_indices.where(topk_indices < 0, topk_indices + first)
