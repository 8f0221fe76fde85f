"""Layers for the indexers that select tokens. They return top-k indices, int32 [B, S, topk]: cache positions, or −1.

They select the same keys as the stock indexers, but in ascending order, and with ties going to the earlier token.
In a dense warm-up they select nothing, and [B, S, 2] takes the indices' place: the start and end of a range of ranks.
"""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

from ...ops.dsa.common.arguments import MAX_INDEXER_WIDTH
from ..calls import Forward, accepts_past_key_values
from ..hooks import hooks_of
from ..parallel.sharding import SHARD, BatchShard
from .losses import KEYWORD, is_dense
from .rope import Rope, partly_rotated, rope_of, rotated_key
from .selection import Scoring, all_visible, select_keys, token_positions, tokens_of_pools


class Scored(NamedTuple):
    """What an indexer returns inside `indexer_losses`."""

    indices: Tensor
    scoring: Scoring
    members: Tensor | None  # [B, S, topk, group]: the attention's keys that each selected key stands for
    # In a dense warm-up there are no members. Key j stands for `group` of the attention's, from first + j · group on.
    first: int = 0
    group: int = 1


IndexerOutput: TypeAlias = Tensor | Scored


def has_supported_heads(indexer: Any) -> bool:
    return indexer.head_dim <= MAX_INDEXER_WIDTH


def indexer_forward(forward: Forward) -> Forward:
    """An indexer has gradients only for its loss, and they stop at its inputs, as in DeepSeek V3.2's training."""

    @accepts_past_key_values
    @wraps(forward)
    def wrapped(self: Any, *args: Any, **kwargs: Any) -> IndexerOutput:
        if KEYWORD in kwargs:
            return forward(self, *map(_detached, args), **{name: _detached(x) for name, x in kwargs.items()})
        with torch.no_grad():
            selected = forward(self, *args, **kwargs)
        return selected.indices if isinstance(selected, Scored) else selected

    return wrapped


def topk_of(indexer: Any, kwargs: dict[str, Any], group: int = 1) -> int | None:
    return None if is_dense(kwargs) else indexer.index_topk // group


def selects_all(indexer: Any, k: Tensor, kwargs: dict[str, Any], *projections: nn.Module) -> bool:
    """Whether there are too few keys to choose among, and nobody would miss the scores or the calls that make them."""
    if torch.compiler.is_compiling() or KEYWORD in kwargs or SHARD in kwargs or k.shape[1] > indexer.index_topk:
        return False
    return not any(hooks_of(module) for projection in projections for module in projection.modules())


def whole_ranges(scoring: Scoring) -> Scored:
    return Scored(torch.stack([scoring.starts, scoring.ends], 2), scoring, None)


def _detached(x: Any) -> Any:
    return x.detach() if isinstance(x, Tensor) else tuple(map(_detached, x)) if type(x) is tuple else x


def _head_weights(indexer: Any, hidden_states: Tensor) -> Tensor:
    weights = indexer.weights_proj(hidden_states.to(indexer.weights_proj.weight.dtype))
    return weights.float() * (indexer.n_heads**-0.5 * indexer.softmax_scale)


def _select_tokens(
    indexer: Any,
    hidden_states: Tensor,
    make_q: Callable[[], Tensor],
    k: Tensor,
    rope: Rope | None,
    mask: Tensor,
    cache: Any,
    kwargs: dict[str, Any],
    rope_last: bool = False,
) -> IndexerOutput:
    """q [B, S, H · D] and k [B, S, D] are given before RoPE."""
    from transformers.models.deepseek_v32.modeling_deepseek_v32 import prepare_indexer_keys

    length, shard = k.shape[1], kwargs.get(SHARD)
    if rope is not None:
        k = rotated_key(k[:, :, None], rope, rope_last).squeeze(2)
    if shard is not None:
        k = shard.gather(k)
    if length > 1 or mask.ndim == 1:  # a row's one key is in place. If it is padding, the next real one replaces it
        k = prepare_indexer_keys(k, mask)
    if cache is not None:
        k = cache.update_compressed_states(k, indexer.layer_idx, mask, length)
    if selects_all(indexer, k, kwargs, indexer.wq_b, indexer.weights_proj):
        return token_positions(all_visible(mask, length, indexer.index_topk), mask)
    q = make_q().unflatten(2, (-1, indexer.head_dim))
    q = q if rope is None else partly_rotated(q, rope, rope_last)
    scoring = select_keys(q, k, _head_weights(indexer, hidden_states), mask, topk_of(indexer, kwargs), shard=shard)
    if scoring.topk_indices is None:
        return whole_ranges(scoring)
    indices = token_positions(scoring.topk_indices, mask)
    return Scored(indices, scoring, indices[..., None])


class DeepseekV32Indexer(nn.Module):
    has_backward = True
    can_torch_compile = True

    @indexer_forward
    def forward(
        self: Any,
        hidden_states: Tensor,
        q_resid: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        attention_mask: Tensor,
        cache: Any = None,
        **kwargs: Any,
    ) -> IndexerOutput:
        q, k = partial(self.wq_b, q_resid), self.k_norm(self.wk(hidden_states))
        return _select_tokens(
            self, hidden_states, q, k, rope_of(position_embeddings, "halves"), attention_mask, cache, kwargs
        )


class GlmMoeDsaIndexer(nn.Module):
    has_backward = True
    can_torch_compile = True

    @indexer_forward
    def forward(
        self: Any,
        hidden_states: Tensor,
        q_resid: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        attention_mask: Tensor,
        cache: Any = None,
        **kwargs: Any,
    ) -> IndexerOutput:
        q, k = partial(self.wq_b, q_resid), self.k_norm(self.wk(hidden_states))
        rope = rope_of(position_embeddings, "interleaved")
        return _select_tokens(self, hidden_states, q, k, rope, attention_mask, cache, kwargs)


class HYV4Indexer(nn.Module):
    has_backward = True
    can_torch_compile = True

    @indexer_forward
    def forward(
        self: Any,
        hidden_states: Tensor,
        q_resid: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        attention_mask: Tensor,
        cache: Any = None,
        **kwargs: Any,
    ) -> IndexerOutput:
        k = self.k_norm(self.wk(hidden_states).to(self.k_norm.weight.dtype)).to(hidden_states.dtype)
        rope = rope_of(position_embeddings, "interleaved")
        return _select_tokens(
            self, hidden_states, partial(self.wq_b, q_resid), k, rope, attention_mask, cache, kwargs, rope_last=True
        )


def _scaled_queries(indexer: Any, normed: Tensor, position_ids: Tensor) -> Tensor:
    heads = indexer.wq_b(normed).unflatten(2, (-1, indexer.head_dim))
    return indexer.softmax_scaling(heads, position_ids, head_dim_first=False).flatten(2)


class MistralLarge4TextIndexer(nn.Module):
    has_backward = True
    can_torch_compile = True

    @indexer_forward
    def forward(
        self: Any,
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        position_ids: Tensor,
        attention_mask: Tensor,
        cache: Any = None,
        **kwargs: Any,
    ) -> IndexerOutput:
        q = partial(_scaled_queries, self, self.q_input_norm(hidden_states), position_ids)
        rope = rope_of(position_embeddings, "interleaved") if self.use_rope else None
        return _select_tokens(
            self, hidden_states, q, self.k_norm(self.wk(hidden_states)), rope, attention_mask, cache, kwargs
        )


class Glm5NextTextIndexer(nn.Module):
    """It selects pools of tokens. The tokens of an unfinished pool come first, so that all padding ends the list."""

    has_backward = True
    can_torch_compile = True

    @indexer_forward
    def forward(
        self: Any, hidden_states: Tensor, q_resid: Tensor, attention_mask: Tensor, cache: Any = None, **kwargs: Any
    ) -> Scored:
        size, q = self.index_kpool, self.wq_b(q_resid).unflatten(2, (-1, self.head_dim))
        shard, pools = kwargs.get(SHARD), self.index_topk // size
        k, weights = _pooled_keys(self, hidden_states, attention_mask, cache, shard), _head_weights(self, hidden_states)
        scoring = select_keys(q, k, weights, attention_mask, topk_of(self, kwargs, size), size, shard)
        if scoring.topk_indices is None:
            ends = scoring.counts if self.index_kpool_always_select_tail else scoring.ends * size
            return Scored(torch.stack([scoring.starts * size, ends], 2), scoring, None, group=size)

        tail = size - 1 if self.index_kpool_always_select_tail else 0
        indices = tokens_of_pools(scoring, attention_mask, size, tail, self.index_topk % size)
        return Scored(indices, scoring, indices.narrow(2, tail, pools * size).unflatten(2, (pools, size)))


def _pooled_keys(indexer: Any, hidden_states: Tensor, mask: Tensor, cache: Any, shard: BatchShard | None) -> Tensor:
    """A pool's key is its tokens' keys, weighted by a softmax of their gates."""
    from transformers.models.glm5_next.modeling_glm5_next import prepare_compression_groups

    gates = nn.functional.linear(hidden_states, indexer.index_kpool_compress_gate)
    states = torch.cat([indexer.k_norm(indexer.wk(hidden_states)), gates], 2)
    states = states if shard is None else shard.gather(states)
    tail = None if cache is None else cache.get_compression_tail(indexer.layer_idx)
    groups, tail = prepare_compression_groups(states, mask, indexer.index_kpool, tail)
    keys, gates = groups.chunk(2, 3)
    k = ((gates.float() + indexer.index_kpool_compress_ape.float()).softmax(2).to(keys.dtype) * keys).sum(2)
    if cache is None:
        return k
    return cache.update_compressed_states(
        k, indexer.layer_idx, mask, states.shape[1], group_size=indexer.index_kpool, tail=tail, groups=groups
    )
