"""The layer of Gated Delta Networks (Yang, Kautz and Hatamizadeh, 2024, arXiv:2412.06464)."""

from typing import Any

import torch
from torch import Tensor, nn

from ..ops.gated_delta_rule import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule
from ..ops.norm.api import ACTIVATIONS
from .base import DeltaRuleLayer, Gates


class GatedDeltaNet(DeltaRuleLayer):
    """A delta rule with one forget gate a head. The arguments are `KimiDeltaAttention`'s, and:

    Args:
        use_gate: whether the normalised output is gated.
        output_gate_activation: "sigmoid", or "swish" ("silu" is the same).
    """

    def __init__(
        self,
        hidden_size: int = 2048,
        expand_v: float = 2,
        head_dim: int = 256,
        num_heads: int = 6,
        num_v_heads: int | None = None,
        mode: str = "chunk",
        use_gate: bool = True,
        use_short_conv: bool = True,
        allow_neg_eigval: bool = False,
        conv_size: int = 4,
        conv_bias: bool = False,
        layer_idx: int | None = None,
        norm_eps: float = 1e-5,
        output_gate_activation: str = "swish",
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        if output_gate_activation not in ACTIVATIONS:
            raise ValueError(
                f"output_gate_activation must be 'swish', 'silu' or 'sigmoid', got {output_gate_activation!r}"
            )
        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        super().__init__(
            hidden_size=hidden_size,
            expand_v=expand_v,
            head_dim=head_dim,
            num_heads=num_heads,
            num_v_heads=num_v_heads,
            mode=mode,
            use_short_conv=use_short_conv,
            conv_size=conv_size,
            conv_bias=conv_bias,
            layer_idx=layer_idx,
            norm_eps=norm_eps,
            gate_per_channel=False,
            output_gate_activation=output_gate_activation,
            **factory,
        )
        self.allow_neg_eigval = allow_neg_eigval
        self.a_proj = nn.Linear(hidden_size, self.num_v_heads, bias=False, **factory)
        self.g_proj = nn.Linear(hidden_size, self.value_dim, bias=False, **factory) if use_gate else None
        self._reset_own_parameters()

    def _forget_gate(self, x: Tensor) -> Tensor:
        return self.a_proj(x)

    def _delta_rule(
        self, q: Tensor, k: Tensor, v: Tensor, gates: Gates, decoding: bool, **options: Any
    ) -> tuple[Any, ...]:
        return (fused_recurrent_gated_delta_rule if decoding else chunk_gated_delta_rule)(
            q,
            k,
            v,
            gates.g,
            beta=gates.beta,
            A_log=gates.A_log,
            dt_bias=gates.dt_bias,
            use_gate_in_kernel=True,
            use_beta_sigmoid_in_kernel=True,
            allow_neg_eigval=self.allow_neg_eigval,
            **options,
        )
