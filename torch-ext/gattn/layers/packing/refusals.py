"""The packed calls whose documents can't be kept apart. A check of values is an assertion, which needs no host sync."""

from typing import Any

from torch import Tensor

from ...ops.utils.private import assert_on_device
from ..calls import Inputs, has_past, is_causal
from ..delta.conv import causal_conv1d_fn
from ..delta.gated_delta_rule import chunk_gated_delta_rule
from ..delta.kda import chunk_kimi_delta_attention
from ..dsa.compressed import DeepseekV4Indexer
from ..dsa.losses import indexer_of, runs_our_attention
from ..dsa.window import DeepseekV4Model
from ..hooks import bound_forward
from .documents import Documents, Layout, padding_mask, with_open_end
from .masks import DENSE, is_dsa_like, joins_rows, takes_offsets

# The kernel hooks whose stock functions know no boundaries.
PACKING_HOOKS = {
    "chunk_kda": chunk_kimi_delta_attention,
    "chunk_gated_delta_rule": chunk_gated_delta_rule,
    "causal_conv1d_fn": causal_conv1d_fn,
}


def check_packed_call(model: Any, inputs: Inputs, layout: Layout, documents: Documents, may_join_rows: bool) -> None:
    config, mask = model.config, inputs.get("attention_mask")
    if not is_causal(config, inputs):
        raise ValueError("a packed batch needs a causal model, got is_causal=False: pad the batch instead")
    if joins_rows(config, documents) and not may_join_rows:
        raise ValueError("several packed rows need gattn.kernelize(model) again, since a pickle drops its layers")
    if part := stock_part(model):
        raise ValueError(
            f"a packed batch would mix its documents in the stock {part}: "
            "call gattn.kernelize on the whole model, with that family or with no `families`, or pad the batch"
        )
    if is_dsa_like(config) and isinstance(mask, Tensor) and mask.ndim > 2:
        raise ValueError(
            f"a model with an indexer takes no {mask.ndim}-D attention_mask: "
            "mark the packed documents with cu_seq_lens_q, or with position_ids that restart"
        )
    if documents.is_one_a_row:
        return
    if layout.has_holes and takes_offsets(config) and any(kind in DENSE for kind in config.layer_types):
        raise ValueError("FlashAttention can skip padding only after a packed document: pass no mask, or use sdpa")
    if inputs.get("output_attentions", config.output_attentions) and joins_rows(config, documents):
        raise ValueError("output_attentions can't be given for several packed rows: pack the batch into one row")
    if adds_neftune_noise(model) and joins_rows(config, documents):
        raise ValueError("neftune_noise_alpha would scale with several packed rows: pack the batch into one row")
    if has_activated_lora(model):
        raise ValueError("activated LoRA would adapt only a packed row's last invocation: pad the batch instead")


def adds_neftune_noise(model: Any) -> bool:
    """Its size depends on the length of the rows that the embedding sees."""
    return model.training and hasattr(model.embed_tokens, "neftune_noise_alpha")


def has_activated_lora(model: Any) -> bool:
    """PEFT turns such an adapter on where it finds the invocation tokens, once in each row that it is given."""
    variants = (x for module in model.modules() for x in getattr(module, "lora_variant", {}).values())
    return any(type(x).__name__.startswith("ALora") for x in variants)


def check_prompt_tuning(documents: Documents) -> None:
    """Its tokens stand before each row, so offsets that were made without them fall short."""
    if not documents.is_one_a_row:
        message = "gattn: the packed offsets must cover inputs_embeds, and prompt tuning needs a padded batch"
        assert_on_device(documents.offsets[-1] == documents.real.numel(), message)


def check_ignored_offsets(config: Any, inputs: Inputs, documents: Documents) -> None:
    """The call takes the tokens outside its offsets for real ones, so no result may depend on those."""
    mask = inputs.get("attention_mask")
    # In a causal model only a later call could see the tail, and `note_padded_end` guards a new dynamic cache.
    if is_causal(config, inputs) and not has_past(inputs["cache"]):
        documents = with_open_end(documents, mask)
    outside = ~documents.real
    if (padding := padding_mask(mask, outside)) is not None:
        outside = outside & padding[:, -outside.shape[1] :]
    assert_on_device(
        ~outside.any(),
        "gattn: with a filled or static cache, is_causal=False or stock layers, the offsets must cover every token: "
        "mark padding with an attention_mask",
    )


def check_numbered_mask(config: Any, mask: Tensor, inputs: Inputs) -> None:
    """Code outside the text model takes a mask for zeros and ones."""
    remedy = "mark the packed documents with position_ids instead"
    if inputs.get("output_router_logits", getattr(config, "output_router_logits", False)):
        message = f"gattn: the routers' loss would weigh tokens by the attention_mask: {remedy}"
        assert_on_device(mask.max() <= 1, message)
    if (positions := inputs.get("position_ids")) is not None:
        # Positions that are the mask's running sum step by the document's number.
        mask = mask[:, -positions.shape[-1] :]
        in_later_document = (mask[:, 1:] > 1) & (mask[:, :-1] > 0)
        is_summed = ((positions.to(mask.device).diff() == mask[:, 1:]) | ~in_later_document).flatten(-2).all(-1).any()
        message = f"gattn: `generate` sums the attention_mask for positions, and so may a multimodal model: {remedy}"
        assert_on_device(~(is_summed & in_later_document.any()), message)


def stock_part(model: Any) -> str | None:
    """The first part of the model that can't keep documents apart, with the family that would replace it."""
    for kind, layer in zip(model.config.layer_types, model.layers, strict=False):
        if kind == "linear_attention":
            is_gdn = hasattr(layer, "linear_attn")
            for module in (layer.linear_attn, getattr(layer, "ple", None)) if is_gdn else (layer.self_attn,):
                if module is not None and not _runs_our_hooks(module):
                    return f"{type(module).__name__} (family '{'gdn' if is_gdn else 'kda'}')"
        elif model.config.model_type == "deepseek_v4" and not _runs_our_v4_attention(model, layer.self_attn):
            return "attention of DeepSeek V4 (family 'dsa')"
    return None


def _runs_our_hooks(module: Any) -> bool:
    hooks = getattr(module, "_kernel_funcs", {})
    ours = [hooks[name].forward.__func__ is layer.forward for name, layer in PACKING_HOOKS.items() if name in hooks]
    return len(ours) > 0 and all(ours)


def _runs_our_v4_attention(model: Any, attention: Any) -> bool:
    indexer = indexer_of(attention)
    has_our_indexer = indexer is None or bound_forward(indexer) is DeepseekV4Indexer.forward
    return has_our_indexer and runs_our_attention(attention) and bound_forward(model) is DeepseekV4Model.forward
