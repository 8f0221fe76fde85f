"""The layer of Kimi Linear (Kimi Team, 2025, arXiv:2510.26692)."""

from typing import Any

import torch
from torch import Tensor, nn

from ..ops.kda import chunk_kda, fused_recurrent_kda
from ..ops.utils.checks import check_finite
from .base import DeltaRuleLayer, Gates


class KimiDeltaAttention(DeltaRuleLayer):
    """A delta rule with a forget gate for each key channel. Both of its gates have low-rank projections.

    Args:
        hidden_size: the width of the input and the output.
        expand_v: a value head has V = head_dim · expand_v channels.
        head_dim: K, from 16 to 256.
        num_heads: H, of the queries and keys.
        num_v_heads: HV, a multiple of H. H by default.
        use_short_conv, conv_size, conv_bias: the convolution of q, k and v, over 1 to 16 tokens.
        allow_neg_eigval: beta goes up to 2.
        lower_bound: the log gate is lower_bound · sigmoid(exp(A_log) (g + dt_bias)), in place of
            −exp(A_log) softplus(g + dt_bias).
        safe_gate: A_log starts at 0. It needs a `lower_bound`.
        norm_eps: of the output's RMS norm.
        mode, layer_idx: fla's, with no effect. Each call chooses its kernels, and the caller keeps the state.
    """

    def __init__(
        self,
        hidden_size: int = 2048,
        expand_v: float = 1,
        head_dim: int = 128,
        num_heads: int = 16,
        num_v_heads: int | None = None,
        mode: str = "chunk",
        use_short_conv: bool = True,
        allow_neg_eigval: bool = False,
        safe_gate: bool = False,
        lower_bound: float | None = None,
        conv_size: int = 4,
        conv_bias: bool = False,
        layer_idx: int | None = None,
        norm_eps: float = 1e-5,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        if lower_bound is not None and check_finite("lower_bound", lower_bound, signed=True) > 0:
            raise ValueError(f"lower_bound must be at most 0, got {lower_bound}")
        if safe_gate and lower_bound is None:
            raise ValueError("safe_gate=True needs a lower_bound, got None")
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
            gate_per_channel=True,
            output_gate_activation="sigmoid",
            **factory,
        )
        self.allow_neg_eigval, self.safe_gate, self.lower_bound = allow_neg_eigval, safe_gate, lower_bound

        def low_rank(width: int, bias: bool) -> nn.Sequential:
            down = nn.Linear(hidden_size, self.head_v_dim, bias=False, **factory)
            return nn.Sequential(down, nn.Linear(self.head_v_dim, width, bias=bias, **factory))

        self.f_proj = low_rank(self.num_v_heads * self.head_k_dim, bias=False)
        self.g_proj = low_rank(self.value_dim, bias=True)
        self._reset_own_parameters()

    def _reset_own_parameters(self) -> None:
        self._reset_forget_gate(rates=(1, 1) if self.safe_gate else (1, 16))

    def _forget_gate(self, x: Tensor) -> Tensor:
        return self.f_proj(x).unflatten(2, (self.num_v_heads, self.head_k_dim))

    def _delta_rule(
        self, q: Tensor, k: Tensor, v: Tensor, gates: Gates, decoding: bool, **options: Any
    ) -> tuple[Any, ...]:
        return (fused_recurrent_kda if decoding else chunk_kda)(
            q,
            k,
            v,
            gates.g,
            gates.beta,
            A_log=gates.A_log,
            dt_bias=gates.dt_bias,
            use_gate_in_kernel=True,
            lower_bound=self.lower_bound,
            use_beta_sigmoid_in_kernel=True,
            allow_neg_eigval=self.allow_neg_eigval,
            **options,
        )
