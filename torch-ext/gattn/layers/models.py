"""Which class of which transformers model takes which layers."""

from functools import partial
from typing import NamedTuple

from torch import nn

from .conv import causal_conv1d_fn, causal_conv1d_forward, causal_conv1d_update
from .decoders import DeepseekV4DecoderLayer, Glm5NextTextDecoderLayer, HYV4DecoderLayer
from .hc import HyperHead, IndependentHyperConnection, ManifoldHyperConnection, has_servable_streams
from .kda import chunk_kimi_delta_attention, recurrent_kimi_delta_attention
from .packing import add_document_offsets
from .swaps import AddPreHook, ReplaceForward, ReplaceHooks, Swap

# The layers rely on how these releases call them and keep their caches.
TRANSFORMERS_RELEASES = ("5.27",)


class Rule(NamedTuple):
    family: str
    model_type: str
    class_name: str
    swap: Swap

    def matches(self, module: nn.Module) -> bool:
        """Subclasses count, as FSDP2 makes one. A class of the same name from a checkpoint's own code does not."""
        source = f"transformers.models.{self.model_type}.modeling_{self.model_type}"
        is_one = any(cls.__name__ == self.class_name and cls.__module__ == source for cls in type(module).__mro__)
        return is_one and (not isinstance(self.swap, ReplaceForward) or self.swap.fits(module))


KDA = ReplaceHooks(
    {
        "chunk_kda": chunk_kimi_delta_attention,
        "fused_recurrent_kda": recurrent_kimi_delta_attention,
        "causal_conv1d_forward": causal_conv1d_forward,
        "causal_conv1d_fn": causal_conv1d_fn,
        "causal_conv1d_update": causal_conv1d_update,
    }
)
PACKING = AddPreHook(add_document_offsets)
hc = partial(ReplaceForward, serves=has_servable_streams)

RULES = (
    Rule("kda", "kimi_linear", "KimiLinearDeltaAttention", KDA),
    Rule("kda", "kimi_linear", "KimiLinearModel", PACKING),
    Rule("kda", "bailing_hybrid", "BailingHybridDeltaAttention", KDA),
    Rule("kda", "bailing_hybrid", "BailingHybridModel", PACKING),
    Rule("kda", "glm5_next", "Glm5NextTextLinearAttention", KDA),
    Rule("kda", "glm5_next", "Glm5NextTextModel", PACKING),
    Rule("hc", "deepseek_v4", "DeepseekV4DecoderLayer", hc(DeepseekV4DecoderLayer)),
    Rule("hc", "deepseek_v4", "DeepseekV4HyperConnection", hc(ManifoldHyperConnection)),
    Rule("hc", "deepseek_v4", "DeepseekV4HyperHead", hc(HyperHead)),
    Rule("hc", "glm5_next", "Glm5NextTextDecoderLayer", hc(Glm5NextTextDecoderLayer)),
    Rule("hc", "glm5_next", "Glm5NextTextHyperConnection", hc(ManifoldHyperConnection)),
    Rule("hc", "hy_v4", "HYV4DecoderLayer", hc(HYV4DecoderLayer)),
    Rule("hc", "hy_v4", "HYV4HyperConnection", hc(IndependentHyperConnection)),
    Rule("hc", "hy_v4", "HYV4HyperHead", hc(HyperHead)),
)
