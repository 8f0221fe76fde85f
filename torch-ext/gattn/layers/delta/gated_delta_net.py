"""Layers for the whole Gated DeltaNet of a model. They read its submodules by their names in transformers."""

from typing import Any

from torch import Tensor, nn

from ...ops import gated_delta_rule as ops
from ...ops.common.layer_step import ONE_FIELD_EACH, LayerSpec
from .attention import Parts, attend


class Qwen3_5GatedDeltaNet(nn.Module):
    """Also that of Qwen3.5's MoE, the Qwen4 models and Lara Mini."""

    has_backward = True
    can_torch_compile = True

    def forward(
        self: Any, hidden_states: Tensor, cache: Any = None, attention_mask: Any = None, **kwargs: Any
    ) -> Tensor:
        spec = _spec(self, (("q", "k", "v"), ("gate",), ("beta",), ("forget",)))
        projections = (self.in_proj_qkv, self.in_proj_z, self.in_proj_b, self.in_proj_a)
        parts = _parts(spec, projections, self.norm, self.out_proj)
        return attend(self, parts, hidden_states, cache, attention_mask, kwargs)


class Qwen3NextGatedDeltaNet(nn.Module):
    has_backward = True
    can_torch_compile = True

    def forward(
        self: Any, hidden_states: Tensor, cache: Any = None, attention_mask: Any = None, **kwargs: Any
    ) -> Tensor:
        spec = _spec(self, (("q", "k", "v", "gate"), ("beta", "forget")), interleaved=True)
        parts = _parts(spec, (self.in_proj_qkvz, self.in_proj_ba), self.norm, self.out_proj)
        return attend(self, parts, hidden_states, cache, attention_mask, kwargs)


class OlmoHybridGatedDeltaNet(nn.Module):
    has_backward = True
    can_torch_compile = True

    def forward(
        self: Any, hidden_states: Tensor, cache: Any = None, attention_mask: Any = None, **kwargs: Any
    ) -> Tensor:
        spec = _spec(self, ONE_FIELD_EACH, allow_neg_eigval=self.allow_neg_eigval)
        projections = (self.q_proj, self.k_proj, self.v_proj, self.a_proj, self.g_proj, self.b_proj)
        parts = _parts(spec, projections, self.o_norm, self.o_proj)
        return attend(self, parts, hidden_states, cache, attention_mask, kwargs)


def _spec(
    module: Any, fields: tuple[tuple[str, ...], ...], interleaved: bool = False, allow_neg_eigval: bool = False
) -> LayerSpec:
    sizes = (module.num_k_heads, module.num_v_heads, module.head_k_dim, module.head_v_dim)
    return LayerSpec(fields, interleaved, *sizes, gate_per_channel=False, allow_neg_eigval=allow_neg_eigval)


def _parts(spec: LayerSpec, projections: tuple[Any, ...], norm: Any, output: Any) -> Parts:
    chunk_op, recurrent_op = ops.chunk_gated_delta_rule, ops.fused_recurrent_gated_delta_rule
    return Parts(chunk_op, recurrent_op, spec, projections, norm, output, norm_takes_rows=True)
