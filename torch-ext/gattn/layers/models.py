"""Which class of which transformers model takes which layers."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from torch import nn

from .delta.conv import causal_conv1d_fn, causal_conv1d_forward, causal_conv1d_update
from .delta.kda import chunk_kimi_delta_attention, recurrent_kimi_delta_attention
from .delta.kda_attention import BailingHybridDeltaAttention, Glm5NextTextLinearAttention, KimiLinearDeltaAttention
from .dsa import compressed, indexers, latent, window
from .hc.connections import HyperHead, IndependentHyperConnection, ManifoldHyperConnection, has_supported_streams
from .hc.decoders import DeepseekV4DecoderLayer, Glm5NextTextDecoderLayer, HYV4DecoderLayer
from .packing import add_document_offsets
from .packing.forward import keep_documents_apart
from .swaps import AddPreHook, ReplaceForward, ReplaceHooks, SetAttribute, Swap, WrapForward


class Rule(NamedTuple):
    family: str
    model_type: str
    class_name: str
    swap: Swap
    only_if: Callable[[Any], bool] = lambda module: True  # for a class that also makes layers of other kinds

    @property
    def source(self) -> str:
        return f"transformers.models.{self.model_type}.modeling_{self.model_type}"

    def names(self, module: nn.Module) -> bool:
        """Whether the rule is for this module's class.

        Subclasses count, as FSDP2 makes one. A class of the same name from a checkpoint's own code does not.
        """
        classes = type(module).__mro__
        is_named = any(cls.__name__ == self.class_name and cls.__module__ == self.source for cls in classes)
        return is_named and self.only_if(module)

    @property
    def is_sparse_attention(self) -> bool:
        return self.family == "dsa" and self.class_name.endswith("Attention")


KDA = ReplaceHooks(
    {
        "chunk_kda": chunk_kimi_delta_attention,
        "fused_recurrent_kda": recurrent_kimi_delta_attention,
        "causal_conv1d_forward": causal_conv1d_forward,
        "causal_conv1d_fn": causal_conv1d_fn,
        "causal_conv1d_update": causal_conv1d_update,
    }
)
PACKING_IN_PICKLES = AddPreHook(add_document_offsets)
hc = partial(ReplaceForward, supports=has_supported_streams)
indexer = partial(ReplaceForward, supports=indexers.has_supported_heads)
mla = partial(ReplaceForward, supports=latent.can_absorb)

# The DeepSeek V4 layers pass each other data in gattn's own formats, so some are swapped only if their callees are.
V4_COMPRESSOR = ReplaceForward(compressed.DeepseekV4Compressor)


def supports_v4_attention(attention: Any) -> bool:
    compressor = attention.compressor
    return compressed.has_supported_keys(attention) and (compressor is None or V4_COMPRESSOR.fits(compressor))


def supports_v4_generation(causal_lm: Any) -> bool:
    return V4_MODEL.fits(causal_lm.model)


def has_indexer(attention: Any) -> bool:
    return getattr(attention, "indexer", None) is not None


V4_ATTENTION = ReplaceForward(compressed.DeepseekV4Attention, supports_v4_attention)
V4_MODEL = ReplaceForward(window.DeepseekV4Model)
V4_GENERATE = SetAttribute("create_masks_for_generate", window.MasksForGenerate(), supports_v4_generation)

LAYER_RULES = (
    Rule("kda", "kimi_linear", "KimiLinearDeltaAttention", KDA),
    Rule("kda", "kimi_linear", "KimiLinearDeltaAttention", ReplaceForward(KimiLinearDeltaAttention)),
    Rule("kda", "kimi_linear", "KimiLinearModel", PACKING_IN_PICKLES),
    Rule("kda", "bailing_hybrid", "BailingHybridDeltaAttention", KDA),
    Rule("kda", "bailing_hybrid", "BailingHybridDeltaAttention", ReplaceForward(BailingHybridDeltaAttention)),
    Rule("kda", "bailing_hybrid", "BailingHybridModel", PACKING_IN_PICKLES),
    Rule("kda", "glm5_next", "Glm5NextTextLinearAttention", KDA),
    Rule("kda", "glm5_next", "Glm5NextTextLinearAttention", ReplaceForward(Glm5NextTextLinearAttention)),
    Rule("kda", "glm5_next", "Glm5NextTextModel", PACKING_IN_PICKLES),
    Rule("hc", "deepseek_v4", "DeepseekV4DecoderLayer", hc(DeepseekV4DecoderLayer)),
    Rule("hc", "deepseek_v4", "DeepseekV4HyperConnection", hc(ManifoldHyperConnection)),
    Rule("hc", "deepseek_v4", "DeepseekV4HyperHead", hc(HyperHead)),
    Rule("hc", "glm5_next", "Glm5NextTextDecoderLayer", hc(Glm5NextTextDecoderLayer)),
    Rule("hc", "glm5_next", "Glm5NextTextHyperConnection", hc(ManifoldHyperConnection)),
    Rule("hc", "hy_v4", "HYV4DecoderLayer", hc(HYV4DecoderLayer)),
    Rule("hc", "hy_v4", "HYV4HyperConnection", hc(IndependentHyperConnection)),
    Rule("hc", "hy_v4", "HYV4HyperHead", hc(HyperHead)),
    Rule("hc", "hy_v4_vl", "HYV4VLDecoderLayer", hc(HYV4DecoderLayer)),
    Rule("hc", "hy_v4_vl", "HYV4VLHyperConnection", hc(IndependentHyperConnection)),
    Rule("hc", "hy_v4_vl", "HYV4VLHyperHead", hc(HyperHead)),
    Rule("dsa", "deepseek_v32", "DeepseekV32Attention", mla(latent.DeepseekV32Attention)),
    Rule("dsa", "deepseek_v32", "DeepseekV32Indexer", indexer(indexers.DeepseekV32Indexer)),
    Rule("dsa", "glm_moe_dsa", "GlmMoeDsaAttention", mla(latent.GlmMoeDsaAttention)),
    Rule("dsa", "glm_moe_dsa", "GlmMoeDsaIndexer", indexer(indexers.GlmMoeDsaIndexer)),
    Rule("dsa", "hy_v4", "HYV4Attention", mla(latent.HYV4Attention)),
    Rule("dsa", "hy_v4", "HYV4Indexer", indexer(indexers.HYV4Indexer)),
    Rule("dsa", "hy_v4_vl", "HYV4VLAttention", mla(latent.HYV4Attention)),
    Rule("dsa", "hy_v4_vl", "HYV4VLIndexer", indexer(indexers.HYV4Indexer)),
    Rule("dsa", "dots3_note", "Dots3NoteTextAttention", mla(latent.Dots3NoteTextAttention), only_if=has_indexer),
    Rule("dsa", "dots3_note", "Dots3NoteTextIndexer", indexer(indexers.GlmMoeDsaIndexer)),
    Rule("dsa", "glm5_next", "Glm5NextTextAttention", mla(latent.Glm5NextTextAttention)),
    Rule("dsa", "glm5_next", "Glm5NextTextIndexer", indexer(indexers.Glm5NextTextIndexer)),
    Rule("dsa", "axk2", "AXK2Attention", mla(latent.AXK2Attention)),
    Rule("dsa", "axk2", "AXK2Indexer", indexer(indexers.DeepseekV32Indexer)),
    Rule("dsa", "mistral_large4", "MistralLarge4TextAttention", mla(latent.MistralLarge4TextAttention)),
    Rule("dsa", "mistral_large4", "MistralLarge4TextIndexer", indexer(indexers.MistralLarge4TextIndexer)),
    Rule("dsa", "deepseek_v4", "DeepseekV4ForCausalLM", V4_GENERATE),
    Rule("dsa", "deepseek_v4", "DeepseekV4Model", V4_MODEL),
    Rule("dsa", "deepseek_v4", "DeepseekV4Attention", V4_ATTENTION),
    Rule("dsa", "deepseek_v4", "DeepseekV4Compressor", V4_COMPRESSOR),
    Rule("dsa", "deepseek_v4", "DeepseekV4Indexer", indexer(compressed.DeepseekV4Indexer)),
)
TEXT_MODELS = {
    "kimi_linear": "KimiLinearModel",
    "bailing_hybrid": "BailingHybridModel",
    "glm5_next": "Glm5NextTextModel",
    "deepseek_v4": "DeepseekV4Model",
    "deepseek_v32": "DeepseekV32Model",
    "glm_moe_dsa": "GlmMoeDsaModel",
    "hy_v4": "HYV4Model",
    "hy_v4_vl": "HYV4VLTextModel",
    "dots3_note": "Dots3NoteTextModel",
    "axk2": "AXK2Model",
    "mistral_large4": "MistralLarge4TextModel",
}
# Whichever of its families is swapped in, a model keeps packed documents apart or refuses them.
RULES = LAYER_RULES + tuple(
    Rule(family, model_type, TEXT_MODELS[model_type], WrapForward(keep_documents_apart))
    for family, model_type in dict.fromkeys((rule.family, rule.model_type) for rule in LAYER_RULES)
)
