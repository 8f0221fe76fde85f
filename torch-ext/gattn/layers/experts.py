"""A layer for Kimi Linear's mixture of experts. It takes decode steps, and leaves other calls to the stock code."""

from typing import Any

import torch
from torch import Tensor, nn

from ..ops.experts.step import MOST_EXPERTS, MOST_TOKENS, ExpertsStep, experts_step_op
from ..ops.utils.checks import FLOATS
from ..ops.utils.invariance import is_batch_invariant
from ..ops.utils.op import PLAIN_TENSORS
from ..ops.utils.private import is_exporting
from .calls import is_few
from .hooks import bound_forward, is_watched
from .swaps import has_stock_forward

STOCK_IMPLEMENTATIONS = (None, "auto", "eager", "batched_mm", "grouped_mm")
PLAIN_WEIGHTS = (*PLAIN_TENSORS, nn.Buffer)  # the compiler sees a buffer as the last


def has_supported_experts(moe: Any) -> bool:
    """Its router must be free to choose from all groups of experts."""
    gate, experts = moe.gate, moe.experts
    return (
        _has_stock_classes(moe)
        and all(has_stock_forward(type(module)) for module in (gate, experts))
        and gate.topk_group == gate.num_group
        and gate.num_experts <= MOST_EXPERTS
    )


def _has_stock_classes(moe: Any) -> bool:
    """A quantizer, an adapter or a patch may replace them, before or after `kernelize`."""
    if (type(moe.gate).__name__, type(moe.experts).__name__) != ("KimiLinearTopkRouter", "KimiLinearExperts"):
        return False
    is_patched = any(not type(each).forward.__module__.startswith("transformers.") for each in (moe.gate, moe.experts))
    return not is_patched and type(moe.experts.act_fn).__name__ in ("SiLU", "SiLUActivation")


class KimiLinearMoE(nn.Module):
    has_backward = True
    can_torch_compile = True

    def forward(self: Any, hidden_states: Tensor) -> Tensor:
        if not _is_decode_step(hidden_states) or (weights := _plain_weights(self, hidden_states)) is None:
            return type(self).forward(self, hidden_states)
        gate, x, shared = self.gate, hidden_states.contiguous(), self.shared_experts(hidden_states).contiguous()
        routing = gate.top_k, bool(gate.norm_topk_prob), float(gate.routed_scaling_factor)
        return experts_step_op(ExpertsStep(x, shared, *weights, *routing))[0]


def _is_decode_step(x: Tensor) -> bool:
    if torch.is_grad_enabled() or torch.is_autocast_enabled(x.device.type) or is_batch_invariant() or is_exporting():
        return False
    return x.dtype in FLOATS and is_few(x.numel() // x.shape[-1], MOST_TOKENS) and x.numel() > 0


def _plain_weights(moe: Any, x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor] | None:
    """None if they are quantized, sharded or elsewhere, or if skipping their modules' calls could be noticed."""
    gate, experts = moe.gate, moe.experts
    if any(bound_forward(each) is not type(each).forward or is_watched(each, trusted=()) for each in (gate, experts)):
        return None
    if not _has_stock_classes(moe) or experts._is_expert_parallel:
        return None
    weights = gate.weight, gate.e_score_correction_bias, experts.gate_up_proj, experts.down_proj
    are_plain = all(
        type(each) in PLAIN_WEIGHTS and each.device == x.device and each.is_contiguous() for each in weights
    )
    is_stock = experts.config._experts_implementation in STOCK_IMPLEMENTATIONS
    return weights if are_plain and is_stock and weights[2].dtype == weights[3].dtype == x.dtype else None
