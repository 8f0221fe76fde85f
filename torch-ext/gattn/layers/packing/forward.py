"""What `kernelize` runs around a text model's forward, so that each packed document gives what it gives alone.

The stock models pass `position_ids` to few of their layers, and make masks that ignore most signs of packing. So the
documents are found here, once, and every layer is handed them in the form that it reads.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...ops.utils.private import assert_on_device
from ..calls import cached_length, refuse_op_keywords, warn
from ..delta.conv import causal_conv1d_fn
from ..delta.gated_delta_rule import chunk_gated_delta_rule
from ..delta.kda import chunk_kimi_delta_attention
from ..dsa.compressed import DeepseekV4Indexer
from ..dsa.losses import KEYWORD, indexer_of, runs_our_attention
from ..dsa.window import DeepseekV4Model
from ..hooks import bound_forward
from .cache import LAST_DOCUMENT, check_cache, continue_last_document, default_cache, last_document
from .documents import Documents, Layout, at_previous_real, find_layout, is_numbered, with_open_end
from .masks import DENSE, flash_keywords, has_indexer, layer_masks, takes_offsets
from .offsets import OFFSET_KEYWORDS

# The parameters of every text model's forward.
PARAMETERS = ("input_ids", "attention_mask", "position_ids", "cache", "inputs_embeds", "use_cache")
PACKING_KEYWORDS = (*OFFSET_KEYWORDS, "seq_idx", "cu_seq_lens_k", "max_length_q", "max_length_k")
HOOKS = {
    "chunk_kda": chunk_kimi_delta_attention,
    "chunk_gated_delta_rule": chunk_gated_delta_rule,
    "causal_conv1d_fn": causal_conv1d_fn,
}
Inputs = dict[str, Any]


def keep_documents_apart(
    model: Any, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: Inputs, may_join_rows: bool = True
) -> Any:
    refuse_op_keywords(kwargs)
    inputs = _named_inputs(args, kwargs)
    tokens, config, cache = _tokens_of(inputs), model.config, inputs.get("cache")
    if tokens is None or tokens.numel() == 0:
        return forward(**inputs)
    if "past_key_values" in inputs:
        warn("`past_key_values` is deprecated in transformers: pass `cache`", FutureWarning)
        given = inputs.pop("past_key_values")
        cache = inputs["cache"] = given if cache is None else cache
    inputs |= continue_last_document(config, cache, tokens, inputs)

    mask = inputs.get("attention_mask")
    if cache is None and isinstance(mask, Tensor) and mask.ndim == 2:
        mask = inputs["attention_mask"] = mask[:, : tokens.shape[1]]
    # A row of one token has no boundary, and `generate` repeats the prompt's offsets on every step.
    layout = find_layout(tokens, inputs, cache) if tokens.shape[1] > 1 else None
    inputs = {name: x for name, x in inputs.items() if name not in PACKING_KEYWORDS}
    if layout is None:
        return forward(**inputs)
    if layout.documents is not None and is_numbered(mask):
        _check_numbered_mask(config, mask, inputs)
    if isinstance(mask, Tensor) and mask.ndim == 2:
        mask = inputs["attention_mask"] = mask.to(tokens.device, torch.bool)
    if cache is None:
        cache = inputs["cache"] = default_cache(model, inputs.get("use_cache"), tokens.device)
    documents = layout.documents
    is_causal = inputs.get("is_causal", getattr(config, "is_causal", None)) in (None, True)
    # With one document a row, the offsets say only where padding begins. Calls that have no use for that ignore them.
    if documents is not None and documents.is_one_a_row:
        has_past = cache is not None and (cache.is_compileable or cached_length(cache) > 0)
        if has_past or not is_causal or stock_part(model):
            documents, layout = None, layout._replace(documents=None)
    if documents is not None:
        if not is_causal:
            raise ValueError("a packed batch needs a causal model, got is_causal=False: pad the batch instead")
        if _joins_rows(config, documents) and not may_join_rows:
            raise ValueError("several packed rows need gattn.kernelize(model) again, since a pickle drops its layers")
        return _packed_forward(model, forward, inputs, cache, layout, documents)
    # The stock masks would take more syncs, to learn what is known by now.
    is_plain = is_causal and (mask is None or (isinstance(mask, Tensor) and mask.ndim == 2))
    if is_plain and (config.model_type != "deepseek_v4" or bound_forward(model) is DeepseekV4Model.forward):
        inputs["attention_mask"] = layer_masks(config, _like_embeds(model, tokens), mask, cache, layout)
    return forward(**inputs)


def _named_inputs(args: tuple[Any, ...], kwargs: Inputs) -> Inputs:
    return dict(**dict(zip(PARAMETERS[: len(args)], args, strict=True)), **kwargs)


def _tokens_of(inputs: Inputs) -> Tensor | None:
    """[B, T, ...]: the ids or their embeddings."""
    return inputs.get("inputs_embeds") if inputs.get("input_ids") is None else inputs["input_ids"]


def _packed_forward(
    model: Any, forward: Callable[..., Any], inputs: Inputs, cache: Any, layout: Layout, documents: Documents
) -> Any:
    config, mask, shape = model.config, inputs.get("attention_mask"), documents.real.shape
    _check_call(model, inputs, layout, documents)
    check_cache(config, cache, documents)
    # With no cache, `generate` repeats the prompt's offsets for ever longer inputs. If the tokens past them are padding
    # instead, only a cache or an indexer's loss could tell.
    if cache is None and KEYWORD not in inputs:
        documents = with_open_end(documents, mask)
    past = cached_length(cache)
    # Without an indexer, positions enter only RoPE, and the caller's next ones will count on from those given.
    if has_indexer(config) or inputs.get("position_ids") is None:
        inputs["position_ids"] = _positions(documents, inputs.get("position_ids"), past)
    noted = None
    if cache is not None and not documents.is_one_a_row:
        noted = last_document(documents, mask, inputs["position_ids"], past)

    if joins_rows := _joins_rows(config, documents):
        documents = documents.in_one_row()
        inputs["position_ids"] = inputs["position_ids"].flatten(-2).unsqueeze(-2)
        for name in ("input_ids", "inputs_embeds", "ple_input_ids"):
            if inputs.get(name) is not None:
                inputs[name] = inputs[name].flatten(0, 1)[None]
    if has_indexer(config):
        mask = documents.real
    tokens = _tokens_of(inputs)
    assert tokens is not None
    layout = layout._replace(documents=documents)
    inputs["attention_mask"] = layer_masks(config, _like_embeds(model, tokens), mask, cache, layout)
    if takes_offsets(config):
        inputs |= flash_keywords(documents) | {"cu_seqlens": documents.offsets}  # the KDA layers prefer the latter
    elif "linear_attention" in config.layer_types:
        inputs["cu_seq_lens_q"] = documents.offsets
    if getattr(config, "ple_layer_ids", None):
        inputs["seq_idx"] = documents.numbers()

    output = forward(**inputs)
    if noted is not None:
        setattr(cache, LAST_DOCUMENT, noted)
    return _in_rows(output, shape) if joins_rows else output


def _joins_rows(config: Any, documents: Documents) -> bool:
    """Whether the batch runs as one row, since an indexer's mask can describe the documents of only one."""
    return has_indexer(config) and documents.real.shape[0] > 1 and not documents.is_one_a_row


def _check_numbered_mask(config: Any, mask: Tensor, inputs: Inputs) -> None:
    """Code outside the text model takes a mask for zeros and ones."""
    is_binary, remedy = mask.max() <= 1, "mark the packed documents with position_ids instead"
    if inputs.get("output_router_logits", getattr(config, "output_router_logits", False)):
        assert_on_device(is_binary, f"gattn: the routers' loss would weigh tokens by the attention_mask: {remedy}")
    if (positions := inputs.get("position_ids")) is not None:
        is_summed = (positions.to(mask.device)[..., -1] == mask.sum(1) - 1).all()
        assert_on_device(is_binary | ~is_summed, f"gattn: `generate` sums the attention_mask for positions: {remedy}")


def _check_call(model: Any, inputs: Inputs, layout: Layout, documents: Documents) -> None:
    config, mask = model.config, inputs.get("attention_mask")
    if part := stock_part(model):
        raise ValueError(
            f"a packed batch would mix its documents in the stock {part}: "
            "call gattn.kernelize on the whole model, with that family or with no `families`, or pad the batch"
        )
    if has_indexer(config) and isinstance(mask, Tensor) and mask.ndim > 2:
        raise ValueError(
            f"a model with an indexer takes no {mask.ndim}-D attention_mask: "
            "mark the packed documents with cu_seq_lens_q, or with position_ids that restart"
        )
    if documents.is_one_a_row:
        return
    # A multimodal model's text model always gets embeddings. Another gets them, and no positions, from prompt tuning.
    if (
        inputs.get("input_ids") is None
        and inputs.get("position_ids") is None
        and not config.model_type.endswith("_text")
    ):
        message = "gattn: the packed offsets must cover inputs_embeds, and prompt tuning needs a padded batch"
        assert_on_device(documents.offsets[-1] == documents.real.numel(), message)
    if layout.has_holes and takes_offsets(config) and any(kind in DENSE for kind in config.layer_types):
        raise ValueError("FlashAttention can skip padding only after a packed document: pass no mask, or use sdpa")
    wants_weights = inputs.get("output_attentions", config.output_attentions)
    if wants_weights and _joins_rows(config, documents):
        raise ValueError("output_attentions can't be given for several packed rows: pack the batch into one row")


def stock_part(model: Any) -> str | None:
    """The first part of the model that can't keep documents apart, with the family that would replace it."""
    for kind, layer in zip(model.config.layer_types, model.layers, strict=False):
        attention = layer.linear_attn if hasattr(layer, "linear_attn") else layer.self_attn
        if kind == "linear_attention":
            family = "gdn" if hasattr(layer, "linear_attn") else "kda"
            for module in filter(None, (attention, getattr(layer, "ple", None))):
                if not _runs_our_hooks(module):
                    return f"{type(module).__name__} (family '{family}')"
        if model.config.model_type == "deepseek_v4":
            indexer = indexer_of(attention)
            has_ours = indexer is None or bound_forward(indexer) is DeepseekV4Indexer.forward
            if not (has_ours and runs_our_attention(attention) and bound_forward(model) is DeepseekV4Model.forward):
                return "attention of DeepSeek V4 (family 'dsa')"
    return None


def _runs_our_hooks(module: Any) -> bool:
    hooks = module._kernel_funcs
    return all(hooks[name].forward.__func__ is layer.forward for name, layer in HOOKS.items() if name in hooks)


def _like_embeds(model: Any, tokens: Tensor) -> Tensor:
    dtype = tokens.dtype if tokens.is_floating_point() else model.embed_tokens.weight.dtype
    return tokens.new_empty(*tokens.shape[:2], 0, dtype=dtype)


def _positions(documents: Documents, given: Tensor | None, past: int) -> Tensor:
    """Positions that are missing, or that count straight on through a boundary, start anew in each document."""
    if given is None:
        return documents.ranks() + past * (documents.numbers() <= 1)
    given = given.to(documents.real.device).expand(*given.shape[:-2], *documents.real.shape)
    if given.ndim > 2:  # an image's axes enter only RoPE, for which the origin makes no difference
        return given
    numbers = documents.numbers()
    counts_on = documents.first & (numbers > 1) & (given == at_previous_real(given, documents.real) + 1)
    origins = given.new_zeros(len(given), given.shape[1] + 1).scatter_add_(1, numbers, given * counts_on)
    return given - origins.gather(1, numbers)


def _in_rows(output: Any, shape: torch.Size) -> Any:
    """The hidden states in a model's output, from [1, B · T, ...] to [B, T, ...]."""
    if isinstance(output, dict):
        for name in list(output.keys()):
            output[name] = _in_rows(output[name], shape)
    elif isinstance(output, tuple):
        return tuple(_in_rows(x, shape) for x in output)
    elif isinstance(output, Tensor) and output.ndim > 2 and output.shape[:2] == (1, shape[0] * shape[1]):
        return output[0].unflatten(0, shape)
    return output
