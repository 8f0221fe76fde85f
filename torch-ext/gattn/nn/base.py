"""What the three layers share: all but their gates' projections and their delta rule.

    q, k, v = SiLU(convolution(projection(x)));   o = delta rule(q, k, v, gate, beta);   y = o_proj(norm(o) · gate)

The block and its parameters' names are those of flash-linear-attention (Yang, Zhang and others). The forget gate's
A_log and dt_bias, and how they are drawn, come from Mamba-2 (Dao and Gu, 2024).
"""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..ops.conv.arguments import MAX_WIDTH
from ..ops.cp.context import CPContext
from ..ops.cp.shard import Shard
from ..ops.utils.checks import check_finite, check_packing, check_rank, check_shape, check_tensor, checked_count
from . import sizes
from .conv import ShortConvolution
from .norm import OutputNorm
from .state import DeltaState, check_state

MAX_DECODE_TOKENS = 16  # of a sequence. Longer calls take the chunked kernels


class Gates(NamedTuple):
    """Under the ops' names, before their activations."""

    g: Tensor  # [B, T, HV], or [B, T, HV, K] for a gate on each key channel
    beta: Tensor  # [B, T, HV]
    A_log: Tensor  # [HV]
    dt_bias: Tensor  # [HV], or [HV · K]

    def repeated(self, times: int) -> "Gates":
        """For `times` consecutive heads in the place of each."""
        dt_bias = self.dt_bias.view(self.A_log.shape[0], -1).repeat_interleave(times, 0).flatten()
        g, beta = (x.repeat_interleave(times, 2) for x in (self.g, self.beta))
        return Gates(g, beta, self.A_log.repeat_interleave(times), dt_bias)


class DeltaRuleLayer(nn.Module):
    """A subclass adds its forget gate's projection and any `g_proj`, and then calls `_reset_own_parameters`."""

    g_proj: nn.Module | None  # to the output gate

    def __init__(
        self,
        *,
        hidden_size: int,
        expand_v: float,
        head_dim: int,
        num_heads: int,
        num_v_heads: int | None,
        mode: str,
        use_short_conv: bool,
        conv_size: int,
        conv_bias: bool,
        layer_idx: int | None,
        norm_eps: float,
        gate_per_channel: bool,
        output_gate_activation: str,
        **factory: Any,
    ) -> None:
        super().__init__()
        if mode not in ("chunk", "fused_recurrent"):
            raise ValueError(f"mode must be 'chunk' or 'fused_recurrent', got {mode!r}")
        self.hidden_size = sizes.positive_count("hidden_size", hidden_size)
        self.num_heads = sizes.positive_count("num_heads", num_heads)
        self.num_v_heads = sizes.value_heads(self.num_heads, num_v_heads)
        self.head_k_dim = checked_count("head_dim", head_dim, sizes.MIN_HEAD_DIM, sizes.MAX_HEAD_DIM)
        self.head_v_dim = sizes.value_head_dim(self.head_k_dim, expand_v)
        self.value_splits = sizes.value_splits(self.head_v_dim)
        self.key_dim, self.value_dim = self.num_heads * self.head_k_dim, self.num_v_heads * self.head_v_dim
        self.conv_size = checked_count("conv_size", conv_size, 1, MAX_WIDTH) if use_short_conv else 0
        self.layer_idx = layer_idx
        norm_eps = check_finite("norm_eps", norm_eps, signed=False)

        widths = (self.key_dim, self.key_dim, self.value_dim)
        self.q_proj, self.k_proj, self.v_proj, self.b_proj = (
            nn.Linear(hidden_size, width, bias=False, **factory) for width in (*widths, self.num_v_heads)
        )
        if use_short_conv:
            self.q_conv1d, self.k_conv1d, self.v_conv1d = (
                ShortConvolution(width, self.conv_size, conv_bias, **factory) for width in widths
            )
        gate_dim = self.num_v_heads * (self.head_k_dim if gate_per_channel else 1)
        self.A_log = nn.Parameter(torch.empty(self.num_v_heads, **factory))
        self.dt_bias = nn.Parameter(torch.empty(gate_dim, **factory))
        self.o_norm = OutputNorm(self.head_v_dim, norm_eps, output_gate_activation, **factory)
        self.o_proj = nn.Linear(self.value_dim, hidden_size, bias=False, **factory)

    def reset_parameters(self) -> None:
        """Draw every parameter anew, the submodules' too, as is needed after `to_empty`."""
        for module in self.modules():
            if isinstance(module, nn.Linear | ShortConvolution | OutputNorm):
                module.reset_parameters()
        self._reset_own_parameters()

    def _reset_own_parameters(self) -> None:
        self._reset_forget_gate(rates=(1e-4, 16))

    @torch.no_grad()
    def _reset_forget_gate(self, rates: tuple[float, float]) -> None:
        """exp(A_log) is uniform over `rates`, and softplus(dt_bias) log-uniform from 0.001 to 0.1."""
        self.A_log.copy_(torch.empty_like(self.A_log, dtype=torch.float32).uniform_(*rates).log())
        dt = torch.empty_like(self.dt_bias, dtype=torch.float32).uniform_(math.log(0.001), math.log(0.1)).exp()
        self.dt_bias.copy_(dt.expm1().log())
        exempt_from_weight_decay(self.A_log, self.dt_bias)

    def _forget_gate(self, x: Tensor) -> Tensor:
        """`Gates.g`."""
        raise NotImplementedError

    def _delta_rule(
        self, q: Tensor, k: Tensor, v: Tensor, gates: Gates, decoding: bool, **options: Any
    ) -> tuple[Any, ...]:
        """The recurrent op if `decoding`, and else the chunked one, with `options`."""
        raise NotImplementedError

    def forward(
        self,
        x: Tensor,
        state: DeltaState | None = None,
        *,
        output_state: bool = False,
        cu_seqlens: Tensor | None = None,
        cp_context: CPContext | None = None,
    ) -> tuple[Tensor, DeltaState | None]:
        """Training, prefill or a decode step.

        Args:
            x: [B, T, hidden_size].
            state: where each sequence stands, from an earlier call. It is not changed. By default they begin here.
            output_state: return a state though none is given, as in a prefill.
            cu_seqlens: [N + 1] boundaries of the sequences packed into one row. Tokens outside them give zeros.
            cp_context: from `build_cp_context`. x is then this rank's shard. States have a row for each sequence of
                the whole batch, and only the rank with a sequence's last token returns its row: the others hold zeros.

        Returns:
            y in x's shape, and the state after x. That is None if there is neither a `state` nor `output_state`.
        """
        count = self._check_call(x, state, cu_seqlens, cp_context)
        output_state = output_state or state is not None
        most_tokens = MAX_DECODE_TOKENS if cu_seqlens is None else max(MAX_DECODE_TOKENS, count)
        decoding = not torch.is_grad_enabled() and cp_context is None and x.shape[1] <= most_tokens
        options: dict[str, Any] = {"output_final_state": output_state, "cu_seqlens": cu_seqlens}
        if cp_context is not None:
            options["cp_context"] = cp_context

        qkv = [self.q_proj(x), self.k_proj(x), self.v_proj(x)]
        if self.conv_size:
            in_place = decoding and cu_seqlens is None
            qkv, conv = self._convolve(qkv, None if state is None else state.conv, in_place, options)
        else:
            qkv = [F.silu(each) for each in qkv]
            conv = qkv[0].new_empty(count, 2 * self.key_dim + self.value_dim, 0) if output_state else None
        o, recurrent = self._mix(x, qkv, None if state is None else state.recurrent, decoding, options)
        gate = None if self.g_proj is None else self.g_proj(x).unflatten(2, o.shape[2:])
        y = self.o_proj(self.o_norm(o, gate).flatten(2))
        return y, None if recurrent is None or conv is None else DeltaState(recurrent, conv)

    def _check_call(self, x: Any, state: Any, cu_seqlens: Any, cp_context: Any) -> int:
        """Returns the number of sequences."""
        check_tensor("x", x, None)
        check_rank("x", x, "[B, T, hidden_size]", 3)
        check_shape("x", x, "[B, T, hidden_size]", (*x.shape[:2], self.hidden_size))
        if cp_context is None:
            count = check_packing(cu_seqlens, "x", x)
        else:
            count = Shard(cp_context, "x", x, cu_seqlens).documents
        if state is not None:
            recurrent_shape = (count, self.num_v_heads, self.head_v_dim, self.head_k_dim)
            check_state(state, recurrent_shape, (count, 2 * self.key_dim + self.value_dim, self.conv_size), x.device)
        return count

    def _convolve(
        self, qkv: list[Tensor], before: Tensor | None, in_place: bool, options: dict[str, Any]
    ) -> tuple[list[Tensor], Tensor | None]:
        """q, k and v, and `DeltaState.conv` after them. `in_place` runs the decode kernel, on a copy of `before`."""
        if in_place and before is not None:
            before = before.clone(memory_format=torch.contiguous_format)
        outputs, windows = [], []
        for index, (conv, x) in enumerate(zip((self.q_conv1d, self.k_conv1d, self.v_conv1d), qkv, strict=True)):
            window = None if before is None else before.narrow(1, index * self.key_dim, x.shape[2])
            y, window = conv(x, window, in_place, **options)
            outputs.append(y)
            windows.append(window)
        if in_place and before is not None:
            return outputs, before
        return outputs, torch.cat(windows, 1) if options["output_final_state"] else None

    def _mix(
        self, x: Tensor, qkv: list[Tensor], before: Tensor | None, decoding: bool, options: dict[str, Any]
    ) -> tuple[Tensor, Tensor | None]:
        """o [B, T, HV, V], and `DeltaState.recurrent` after it.

        A delta rule treats each value channel by itself. So a head that is too wide for the ops runs as several, with
        the same keys and gates. With the state's values first, that is only another view of it.
        """
        heads, splits = self.num_v_heads, self.value_splits
        split_heads = (heads * splits, self.head_v_dim // splits)
        q, k = (each.unflatten(2, (self.num_heads, self.head_k_dim)) for each in qkv[:2])
        gates = Gates(self._forget_gate(x), self.b_proj(x), self.A_log, self.dt_bias)
        if splits > 1:
            gates = gates.repeated(splits)
            before = None if before is None else before.flatten(1, 2).unflatten(1, split_heads)
        options = {**options, "initial_state": before, "state_v_first": True, "use_qk_l2norm_in_kernel": True}
        o, after = self._delta_rule(q, k, qkv[2].unflatten(2, split_heads), gates, decoding, **options)
        if splits > 1:
            o = o.flatten(2).unflatten(2, (heads, self.head_v_dim))
            after = None if after is None else after.flatten(1, 2).unflatten(1, (heads, self.head_v_dim))
        return o, after

    def extra_repr(self) -> str:
        names = ("hidden_size", "num_heads", "num_v_heads", "head_k_dim", "head_v_dim")
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)


def exempt_from_weight_decay(*parameters: Any) -> None:
    """The mark that Mamba's and fla's training code looks for."""
    for parameter in parameters:
        parameter._no_weight_decay = True
