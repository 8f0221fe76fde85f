"""What `kernelize` runs around a text model's forward, so that each packed document gives what it gives alone.

The stock models pass `position_ids` to few of their layers, and make masks that ignore most signs of packing. So the
documents are found here, once, and every layer is handed them in the form that it reads.
"""

from typing import Any

import torch
from torch import Tensor

from ..calls import (
    Forward,
    Inputs,
    cached_length,
    has_past,
    has_plain_mask,
    is_2d,
    is_causal,
    refuse_op_keywords,
    rename_past_key_values,
)
from ..dsa.losses import KEYWORD
from ..dsa.window import DeepseekV4Model
from ..hooks import bound_forward
from .cache import LAST_DOCUMENT, check_cache, continue_last_document, default_cache, last_document, note_padded_end
from .documents import Documents, Layout, find_layout, is_numbered, real_tokens_of, with_open_end
from .masks import flash_keywords, is_dsa_like, joins_rows, layer_masks, takes_offsets
from .offsets import DOCUMENT_OFFSETS, OFFSET_KEYWORDS, ROW_LENGTH, join_rows
from .refusals import check_ignored_offsets, check_numbered_mask, check_packed_call, check_prompt_tuning, stock_part

# The parameters of every text model's forward. Only Qwen4's have the last.
PARAMETERS = ("input_ids", "attention_mask", "position_ids", "cache", "inputs_embeds", "use_cache", "ple_input_ids")
PACKING_KEYWORDS = (*OFFSET_KEYWORDS, "seq_idx", "cu_seq_lens_k", "max_length_q", "max_length_k")
# A multimodal model always hands its text model embeddings, so it says what `has_only_embeds` was of its own inputs.
ONLY_EMBEDS = "gattn_only_embeds"
# It also says when it has images and positions [B, T]. Only the text model learns whether the batch is packed.
IMAGES_LACK_AXES = "gattn_images_lack_axes"


def keep_documents_apart(
    model: Any, forward: Forward, args: tuple[Any, ...], kwargs: Inputs, may_join_rows: bool = True
) -> Any:
    refuse_op_keywords(kwargs)
    inputs = inputs_by_name(args, kwargs)
    only_embeds = inputs.pop(ONLY_EMBEDS, has_only_embeds(inputs))
    images_lack_axes = inputs.pop(IMAGES_LACK_AXES, False)
    tokens = tokens_of(inputs)
    if tokens is None or tokens.numel() == 0:
        return forward(**inputs)
    if (layout := _take_layout(model, tokens, inputs)) is None:
        return forward(**inputs)
    if inputs.get("cache") is None:
        inputs["cache"] = default_cache(model, inputs.get("use_cache"), tokens.device)
    documents = layout.documents
    if documents is None:
        return _unpacked_forward(model, forward, tokens, inputs, layout)

    if images_lack_axes and not documents.is_one_a_row:  # alone, each document's images would get three axes
        raise ValueError(
            "packed documents with images need positions in three axes, got position_ids [B, T]: "
            "pass [3, B, T] or [4, B, T], or pass none and mark the documents with cu_seq_lens_q"
        )
    cache = inputs["cache"]
    if _ignores_offsets(model, inputs, documents):
        check_ignored_offsets(model.config, inputs, documents)
        output = _unpacked_forward(model, forward, tokens, inputs, layout._replace(documents=None))
    else:
        check_packed_call(model, inputs, layout, documents, may_join_rows)
        if only_embeds:
            check_prompt_tuning(documents)
        check_cache(model.config, cache, documents)
        output = _packed_forward(model, forward, inputs, layout, documents)
    note_padded_end(cache, documents)
    return output


def inputs_by_name(args: tuple[Any, ...], kwargs: Inputs) -> Inputs:
    return dict(**dict(zip(PARAMETERS[: len(args)], args, strict=True)), **kwargs)


def tokens_of(inputs: Inputs) -> Tensor | None:
    """[B, T, ...]: the ids or their embeddings."""
    return inputs.get("inputs_embeds") if inputs.get("input_ids") is None else inputs["input_ids"]


def has_only_embeds(inputs: Inputs) -> bool:
    """As prompt tuning calls a model."""
    return inputs.get("input_ids") is None and inputs.get("position_ids") is None


def _take_layout(model: Any, tokens: Tensor, inputs: Inputs) -> Layout | None:
    """`find_layout`'s result. It takes the signs of packing out of `inputs`, but for the positions and a dense mask."""
    rename_past_key_values(inputs)
    cache = inputs.get("cache")
    inputs |= continue_last_document(model.config, cache, tokens, inputs)
    mask = inputs.get("attention_mask")
    if cache is None and is_2d(mask):
        mask = inputs["attention_mask"] = mask[:, : tokens.shape[1]]
    # A row of one token has no boundary, and `generate` repeats the prompt's offsets on every step.
    layout = find_layout(tokens, inputs, cache) if tokens.shape[1] > 1 else None
    for name in PACKING_KEYWORDS:
        inputs.pop(name, None)
    if layout is not None and is_2d(mask):
        if layout.documents is not None and is_numbered(mask):
            check_numbered_mask(model.config, mask, inputs)
        inputs["attention_mask"] = mask.to(tokens.device, torch.bool)
    return layout


def _ignores_offsets(model: Any, inputs: Inputs, documents: Documents) -> bool:
    """With one document a row, the offsets say only where padding begins. Some calls can't use that."""
    if not documents.is_one_a_row:
        return False
    return has_past(inputs["cache"]) or not is_causal(model.config, inputs) or stock_part(model) is not None


def _unpacked_forward(model: Any, forward: Forward, tokens: Tensor, inputs: Inputs, layout: Layout) -> Any:
    """The stock masks would take more syncs, to learn what is known by now."""
    config, mask = model.config, inputs.get("attention_mask")
    reads_our_masks = config.model_type != "deepseek_v4" or bound_forward(model) is DeepseekV4Model.forward
    if reads_our_masks and has_plain_mask(config, mask, inputs):
        inputs["attention_mask"] = layer_masks(config, _like_embeds(model, tokens), mask, inputs["cache"], layout)
    return forward(**inputs)


def _packed_forward(model: Any, forward: Forward, inputs: Inputs, layout: Layout, documents: Documents) -> Any:
    config, cache, mask, shape = model.config, inputs["cache"], inputs.get("attention_mask"), documents.real.shape
    # With no cache, `generate` repeats the prompt's offsets for ever longer inputs. If the tokens past them are padding
    # instead, only a cache or an indexer's loss could tell.
    if cache is None and KEYWORD not in inputs:
        documents = with_open_end(documents, mask)
    past = cached_length(cache)
    # Without an indexer, positions enter only RoPE, and the caller's next ones will count on from those given.
    if is_dsa_like(config) or inputs.get("position_ids") is None:
        inputs["position_ids"] = document_positions(documents, inputs.get("position_ids"), past)
    noted = None
    if cache is not None and not documents.is_one_a_row:
        noted = last_document(documents, mask, inputs["position_ids"], past)

    if is_joined := joins_rows(config, documents):
        documents = documents.in_one_row()
        inputs |= inputs_in_one_row(inputs)
    if is_dsa_like(config):
        mask = documents.real
    tokens = tokens_of(inputs)
    assert tokens is not None
    layout = layout._replace(documents=documents)
    inputs["attention_mask"] = layer_masks(config, _like_embeds(model, tokens), mask, cache, layout)

    output = forward(**inputs, **_layer_keywords(config, documents))
    if noted is not None:
        setattr(cache, LAST_DOCUMENT, noted)
    return output_in_rows(output, shape) if is_joined else output


def _layer_keywords(config: Any, documents: Documents) -> Inputs:
    """For the layers that read the documents from keywords, rather than from a mask."""
    keywords: Inputs = {}
    if takes_offsets(config):
        keywords = flash_keywords(documents) | {DOCUMENT_OFFSETS: documents.offsets}
    elif "linear_attention" in config.layer_types:
        keywords = {"cu_seq_lens_q": documents.offsets}
    if getattr(config, "ple_layer_ids", None):  # for the n-grams and the convolution of Qwen4's per-layer embeddings
        keywords |= {"seq_idx": documents.numbers(), ROW_LENGTH: documents.real.shape[1]}
    return keywords


def _like_embeds(model: Any, tokens: Tensor) -> Tensor:
    dtype = tokens.dtype if tokens.is_floating_point() else model.embed_tokens.weight.dtype
    return tokens.new_empty(*tokens.shape[:2], 0, dtype=dtype)


def document_positions(documents: Documents, given: Tensor | None, past: int) -> Tensor:
    """Positions that are missing, or that count straight on through a boundary, start anew in each document."""
    if given is None:
        return documents.ranks() + past * (documents.numbers() <= 1)
    given = given.to(documents.real.device).expand(*given.shape[:-2], *documents.real.shape)
    if given.ndim > 2:  # an image's axes enter only RoPE, for which the origin makes no difference
        return given
    numbers = documents.numbers()
    counts_on = documents.first & (numbers > 1) & (given == real_tokens_of(documents.real).at_previous(given) + 1)
    origins = given.new_zeros(len(given), given.shape[1] + 1).scatter_add_(1, numbers, given * counts_on)
    positions = given - origins.gather(1, numbers)
    return positions.where(documents.real, positions.clamp_min(0))  # Mistral takes their logarithm, at padding too


def inputs_in_one_row(inputs: Inputs) -> Inputs:
    """The inputs that have a value for each token, as [1, B · T, ...]."""
    names = [name for name in ("input_ids", "inputs_embeds", "ple_input_ids") if inputs.get(name) is not None]
    positions = inputs["position_ids"].flatten(-2).unsqueeze(-2)
    return {name: join_rows(inputs[name]) for name in names} | {"position_ids": positions}


def output_in_rows(output: Any, shape: torch.Size) -> Any:
    """The hidden states in a model's output, from [1, B · T, ...] to [B, T, ...]."""
    if isinstance(output, dict):
        for name in list(output.keys()):
            output[name] = output_in_rows(output[name], shape)
    elif isinstance(output, tuple):
        return tuple(output_in_rows(x, shape) for x in output)
    elif isinstance(output, Tensor) and output.ndim > 2 and output.shape[:2] == (1, shape[0] * shape[1]):
        return output[0].unflatten(0, shape)
    return output
