"""The layer of Comba: Improving Bilinear RNNs with Closed-loop Control (Hu and others, 2025, arXiv:2506.02475)."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..ops.comba import chunk_comba, fused_recurrent_comba
from ..ops.utils.checks import check_finite
from .base import DeltaRuleLayer, Gates, exempt_from_weight_decay


class Comba(DeltaRuleLayer):
    """A delta rule that reads its state through p before it decays. The arguments are `KimiDeltaAttention`'s, and:

    Args:
        use_output_gate: whether the normalised output is gated, by a sigmoid.
        use_inner_decay: p = sigmoid(decay) k, with a learned `decay` for each head. Otherwise p = k. As in fla, the op
            then scales p to unit length, so `decay` acts through the output correction.
        use_output_correction: q − D p takes q's place, with a learned D for each head.
        correction_factor: D's first value.
    """

    def __init__(
        self,
        hidden_size: int = 2048,
        expand_v: float = 2,
        head_dim: int = 256,
        num_heads: int = 6,
        num_v_heads: int | None = None,
        mode: str = "chunk",
        use_short_conv: bool = True,
        use_output_gate: bool = True,
        use_output_correction: bool = True,
        use_inner_decay: bool = True,
        correction_factor: float = 1.0,
        conv_size: int = 4,
        conv_bias: bool = False,
        layer_idx: int | None = None,
        norm_eps: float = 1e-5,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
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
            output_gate_activation="sigmoid",
            **factory,
        )
        self.correction_factor = check_finite("correction_factor", correction_factor, signed=True)
        self.a_proj = nn.Linear(hidden_size, self.num_v_heads, bias=False, **factory)
        self.g_proj = nn.Linear(hidden_size, self.value_dim, bias=False, **factory) if use_output_gate else None
        self.decay = nn.Parameter(torch.empty(self.num_heads, **factory)) if use_inner_decay else None
        self.D = nn.Parameter(torch.empty(self.num_heads, **factory)) if use_output_correction else None
        self._reset_own_parameters()

    def _reset_own_parameters(self) -> None:
        super()._reset_own_parameters()
        if self.decay is not None:
            nn.init.ones_(self.decay)
        if self.D is not None:
            nn.init.constant_(self.D, self.correction_factor)
            exempt_from_weight_decay(self.D)

    def _forget_gate(self, x: Tensor) -> Tensor:
        return self.a_proj(x)

    def _delta_rule(
        self, q: Tensor, k: Tensor, v: Tensor, gates: Gates, decoding: bool, **options: Any
    ) -> tuple[Any, ...]:
        p = k if self.decay is None else (k * self.decay.float().sigmoid()[:, None]).to(k.dtype)
        if self.D is not None:
            q = torch.addcmul(q, self.D[:, None], p, value=-1).to(q.dtype)
        g = -gates.A_log.float().exp() * F.softplus(gates.g.float() + gates.dt_bias)
        op = fused_recurrent_comba if decoding else chunk_comba
        return op(q=q, k=k, v=v, p=p, g=g, beta=gates.beta.float().sigmoid(), **options)
