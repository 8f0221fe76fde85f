"""Which class of which transformers model takes which layers."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from torch import nn

from .delta.conv import causal_conv1d_fn, causal_conv1d_forward, causal_conv1d_update, has_supported_span
from .delta.gated_delta_net import OlmoHybridGatedDeltaNet, Qwen3_5GatedDeltaNet, Qwen3NextGatedDeltaNet
from .delta.gated_delta_rule import chunk_gated_delta_rule, recurrent_gated_delta_rule
from .delta.kda import chunk_kimi_delta_attention, recurrent_kimi_delta_attention
from .delta.kda_attention import BailingHybridDeltaAttention, Glm5NextTextLinearAttention, KimiLinearDeltaAttention
from .dsa import compressed, hybrid, indexers, latent, window
from .experts import KimiLinearMoE, has_supported_experts
from .hc.connections import HyperHead, IndependentHyperConnection, ManifoldHyperConnection, has_supported_streams
from .hc.decoders import DeepseekV4DecoderLayer, Glm5NextTextDecoderLayer, HYV4DecoderLayer
from .norm import RMSNorm, RMSNormPromoting, RMSNormZeroCentered, has_supported_size
from .packing import add_document_offsets
from .packing.multimodal import pass_documents_to_text_model
from .parallel.forward import run_text_model
from .swaps import AddPreHook, Layer, ReplaceForward, ReplaceHooks, SetAttribute, Swap, WrapForward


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
    def is_extra(self) -> bool:
        """Whether its layer only saves time beside the family's own. If its class changes, it stays stock."""
        return isinstance(self.swap, ReplaceForward) and self.swap.yields

    @property
    def is_essential(self) -> bool:
        """Whether its family counts as fitting a model if it does."""
        return bool(self.swap.layers) and not self.is_extra

    @property
    def wraps_text_model(self) -> bool:
        return isinstance(self.swap, WrapForward) and self.swap.wrapper is run_text_model

    @property
    def is_sparse_attention(self) -> bool:
        return self.family == "dsa" and self.class_name.endswith("Attention")


CONVOLUTION = {layer.__name__: layer for layer in (causal_conv1d_forward, causal_conv1d_fn, causal_conv1d_update)}
KDA = ReplaceHooks(
    {"chunk_kda": chunk_kimi_delta_attention, "fused_recurrent_kda": recurrent_kimi_delta_attention, **CONVOLUTION}
)
GDN = ReplaceHooks(
    {
        "chunk_gated_delta_rule": chunk_gated_delta_rule,
        "fused_recurrent_gated_delta_rule": recurrent_gated_delta_rule,
        **CONVOLUTION,
    }
)
# Qwen4's per-layer embeddings (PLE) have a convolution of their own, which must not cross documents either.
PLE = ReplaceHooks({"causal_conv1d_fn": causal_conv1d_fn})
PACKING_IN_PICKLES = AddPreHook(add_document_offsets)
hc = partial(ReplaceForward, supports=has_supported_streams)
norm = partial(ReplaceForward, supports=has_supported_size)
EXTRA_NORM = ReplaceForward(RMSNormPromoting, has_supported_size, yields=True)
indexer = partial(ReplaceForward, supports=indexers.has_supported_heads)
mla = partial(ReplaceForward, supports=latent.can_absorb)

# The DeepSeek V4 layers pass each other data in gattn's own formats, so some are swapped only if their callees are.
V4_COMPRESSOR = ReplaceForward(compressed.DeepseekV4Compressor)


def supports_v4_attention(attention: Any) -> bool:
    compressor = attention.compressor
    return compressed.has_supported_keys(attention) and (compressor is None or V4_COMPRESSOR.fits(compressor))


def supports_v4_generation(causal_lm: Any) -> bool:
    return V4_MODEL.fits(causal_lm.model)


def supports_ple(ple: Any) -> bool:
    """Before transformers 5.26 it has no kernel hook."""
    return hasattr(ple, "_kernel_funcs") and has_supported_span(ple.conv1d)


def has_indexer(attention: Any) -> bool:
    return getattr(attention, "indexer", None) is not None


V4_ATTENTION = ReplaceForward(compressed.DeepseekV4Attention, supports_v4_attention)
V4_MODEL = ReplaceForward(window.DeepseekV4Model)
V4_GENERATE = SetAttribute("create_masks_for_generate", window.MasksForGenerate(), supports_v4_generation)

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
    "qwen3_next": "Qwen3NextModel",
    "qwen3_5": "Qwen3_5TextModel",
    "qwen3_5_moe": "Qwen3_5MoeTextModel",
    "qwen4": "Qwen4TextModel",
    "qwen4_moe": "Qwen4MoeTextModel",
    "qwen4_exp": "Qwen4ExpTextModel",
    "lara_mini": "LaraMiniModel",
    "olmo_hybrid": "OlmoHybridModel",
}
MULTIMODAL_MODELS = {
    "glm5_next": "Glm5NextModel",
    "hy_v4_vl": "HYV4VLModel",
    "dots3_note": "Dots3NoteModel",
    "mistral_large4": "MistralLarge4Model",
    "qwen3_5": "Qwen3_5Model",
    "qwen3_5_moe": "Qwen3_5MoeModel",
    "qwen4": "Qwen4Model",
    "qwen4_moe": "Qwen4MoeModel",
    "qwen4_exp": "Qwen4ExpModel",
}


def delta_rules(family: str, model_type: str, class_name: str, layer: Layer) -> tuple[Rule, ...]:
    """The hooks serve the calls that the whole-forward layer leaves to the stock forward."""
    return (
        Rule(family, model_type, class_name, {"kda": KDA, "gdn": GDN}[family]),
        Rule(family, model_type, class_name, ReplaceForward(layer)),
        Rule(family, model_type, TEXT_MODELS[model_type], PACKING_IN_PICKLES),
    )


LAYER_RULES = (
    *delta_rules("kda", "kimi_linear", "KimiLinearDeltaAttention", KimiLinearDeltaAttention),
    *delta_rules("kda", "bailing_hybrid", "BailingHybridDeltaAttention", BailingHybridDeltaAttention),
    *delta_rules("kda", "glm5_next", "Glm5NextTextLinearAttention", Glm5NextTextLinearAttention),
    Rule("kda", "kimi_linear", "KimiLinearAttention", mla(hybrid.KimiLinearAttention, yields=True)),
    Rule("kda", "bailing_hybrid", "BailingHybridAttention", mla(hybrid.BailingHybridAttention, yields=True)),
    Rule("kda", "kimi_linear", "KimiLinearMoE", ReplaceForward(KimiLinearMoE, has_supported_experts, yields=True)),
    Rule("kda", "kimi_linear", "KimiLinearRMSNorm", EXTRA_NORM),
    Rule("kda", "bailing_hybrid", "BailingHybridRMSNorm", EXTRA_NORM),
    *delta_rules("gdn", "qwen3_next", "Qwen3NextGatedDeltaNet", Qwen3NextGatedDeltaNet),
    *delta_rules("gdn", "qwen3_5", "Qwen3_5GatedDeltaNet", Qwen3_5GatedDeltaNet),
    *delta_rules("gdn", "qwen3_5_moe", "Qwen3_5MoeGatedDeltaNet", Qwen3_5GatedDeltaNet),
    *delta_rules("gdn", "qwen4", "Qwen4TextGatedDeltaNet", Qwen3_5GatedDeltaNet),
    *delta_rules("gdn", "qwen4_moe", "Qwen4MoeTextGatedDeltaNet", Qwen3_5GatedDeltaNet),
    *delta_rules("gdn", "qwen4_exp", "Qwen4ExpTextGatedDeltaNet", Qwen3_5GatedDeltaNet),
    *delta_rules("gdn", "lara_mini", "LaraMiniGatedDeltaNet", Qwen3_5GatedDeltaNet),
    *delta_rules("gdn", "olmo_hybrid", "OlmoHybridGatedDeltaNet", OlmoHybridGatedDeltaNet),
    Rule("gdn", "qwen3_next", "Qwen3NextRMSNorm", norm(RMSNormZeroCentered)),
    Rule("gdn", "qwen3_5", "Qwen3_5RMSNorm", norm(RMSNormZeroCentered)),
    Rule("gdn", "qwen3_5_moe", "Qwen3_5MoeRMSNorm", norm(RMSNormZeroCentered)),
    Rule("gdn", "lara_mini", "LaraMiniRMSNorm", norm(RMSNorm)),
    Rule("gdn", "olmo_hybrid", "OlmoHybridRMSNorm", norm(RMSNorm)),
    Rule("gdn", "qwen4_moe", "Qwen4MoeTextPLELayer", PLE, only_if=supports_ple),
    Rule("gdn", "qwen4_exp", "Qwen4ExpTextPLELayer", PLE, only_if=supports_ple),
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
    Rule("dsa", "deepseek_v4", "DeepseekV4RMSNorm", norm(RMSNorm, yields=True)),
    Rule("dsa", "deepseek_v32", "DeepseekV32RMSNorm", EXTRA_NORM),
    Rule("dsa", "glm_moe_dsa", "GlmMoeDsaRMSNorm", EXTRA_NORM),
    Rule("dsa", "hy_v4", "HYV4RMSNorm", EXTRA_NORM),
    Rule("dsa", "hy_v4_vl", "HYV4VLRMSNorm", EXTRA_NORM),
    Rule("dsa", "glm5_next", "Glm5NextTextRMSNorm", EXTRA_NORM),
    Rule("dsa", "axk2", "AXK2RMSNorm", EXTRA_NORM),
    Rule("dsa", "mistral_large4", "MistralLarge4RMSNorm", EXTRA_NORM),
    Rule("dsa", "dots3_note", "Dots3NoteRMSNorm", EXTRA_NORM),
)
# Whichever of its families is swapped in, a model serves packed documents and shards of a batch, or refuses them.
RULES = LAYER_RULES + tuple(
    Rule(family, model_type, classes[model_type], WrapForward(wrapper))
    for family, model_type in dict.fromkeys((rule.family, rule.model_type) for rule in LAYER_RULES)
    for classes, wrapper in ((TEXT_MODELS, run_text_model), (MULTIMODAL_MODELS, pass_documents_to_text_model))
    if model_type in classes
)
