"""Layers for the whole KDA attention of a model. They read its submodules by their names in transformers."""

from typing import Any

from torch import Tensor, nn

from ...ops.common.layer_step import ONE_FIELD_EACH, LayerSpec
from . import kda
from .attention import Parts, attend


class KimiLinearDeltaAttention(nn.Module):
    has_backward = True
    can_torch_compile = True

    def forward(
        self: Any, hidden_states: Tensor, cache: Any = None, attention_mask: Any = None, **kwargs: Any
    ) -> Tensor:
        parts = _parts(self, lower_bound=None, low_rank=True)
        return attend(self, parts, hidden_states, cache, attention_mask, kwargs)


class Glm5NextTextLinearAttention(nn.Module):
    has_backward = True
    can_torch_compile = True

    def forward(
        self: Any, hidden_states: Tensor, cache: Any = None, attention_mask: Any = None, **kwargs: Any
    ) -> Tensor:
        parts = _parts(self, self.forget_gate.safe_gate_lower_bound, low_rank=True)
        return attend(self, parts, hidden_states, cache, attention_mask, kwargs)


class BailingHybridDeltaAttention(nn.Module):
    has_backward = True
    can_torch_compile = True

    def forward(
        self: Any, hidden_states: Tensor, cache: Any = None, attention_mask: Any = None, **kwargs: Any
    ) -> Tensor:
        parts = _parts(self, self.forget_gate.lower_bound if self.forget_gate.safe_gate else None, low_rank=False)
        return attend(self, parts, hidden_states, cache, attention_mask, kwargs)


def _parts(module: Any, lower_bound: float | None, low_rank: bool) -> Parts:
    heads, size, forget_gate = module.num_heads, module.head_dim, module.forget_gate
    forget, forget_up = (forget_gate.f_a_proj, forget_gate.f_b_proj) if low_rank else (forget_gate.f_proj, None)
    gate, gate_up = (module.g_a_proj, module.g_b_proj) if low_rank else (module.g_proj, None)
    return Parts(
        kda.chunk_kda,
        kda.fused_recurrent_kda,
        LayerSpec(ONE_FIELD_EACH, False, heads, heads, size, size, gate_per_channel=True, lower_bound=lower_bound),
        projections=(module.q_proj, module.k_proj, module.v_proj, forget, gate, module.b_proj),
        norm=module.o_norm,
        output=module.o_proj,
        forget_gate=forget_gate,
        forget_up=forget_up,
        gate_up=gate_up,
    )
