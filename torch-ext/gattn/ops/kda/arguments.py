"""The arguments that KDA's two forms share: their checks, and the one record in which the ops take them."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..utils.checks import check_number, check_packing, check_range, check_rank, check_shape, check_tensor
from ..utils.sequences import Sequences
from ..utils.tiles import dense
from . import naive

# KdaInputs, as part of an op's schema.
SCHEMA = (
    "Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta, Tensor? A_log, Tensor? dt_bias, Tensor? cu_seqlens, "
    "float scale, float? lower_bound, float? beta_sigmoid_scale, bool normalize, bool values_first"
)


class KdaInputs(NamedTuple):
    q: Tensor  # [B, T, H, K]
    k: Tensor  # [B, T, H, K]
    v: Tensor  # [B, T, HV, V]
    g: Tensor  # [B, T, HV, K]: the log gate itself, unless A_log or lower_bound is given
    beta: Tensor  # [B, T, HV]
    A_log: Tensor | None  # [HV]
    dt_bias: Tensor | None  # [HV · K]
    cu_seqlens: Tensor | None  # [N + 1]
    scale: float
    lower_bound: float | None
    beta_sigmoid_scale: float | None  # beta stands for this times sigmoid(beta)
    normalize: bool  # whether q and k are scaled to unit length
    values_first: bool  # whether states are [N, HV, V, K]

    @property
    def sequences(self) -> Sequences:
        return Sequences.of(self.q, self.cu_seqlens)

    @property
    def fuses_gate(self) -> bool:
        return self.A_log is not None or self.lower_bound is not None

    @property
    def gate_arguments(self) -> tuple[Tensor | None, Tensor | None, float | None]:
        """What kernels take as `A_log, dt_bias, lower_bound`."""
        return dense(self.A_log), dense(self.dt_bias), self.lower_bound

    def state_shape(self, count: int) -> tuple[int, int, int, int]:
        key_size, (heads, value_size) = self.q.shape[3], self.v.shape[2:]
        return (count, heads, value_size, key_size) if self.values_first else (count, heads, key_size, value_size)

    def new_final_state(self, wanted: bool) -> Tensor:
        """An op's results can't be None, so an unwanted state has no rows."""
        return self.q.new_empty(self.state_shape(self.sequences.total if wanted else 0), dtype=torch.float32)

    def keys_first(self, state: Tensor) -> Tensor:
        """A view of states in the reference's layout, or back."""
        return state.mT if self.values_first else state

    def finished(self) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        """q, k, v, g and beta as the reference's recurrence takes them."""
        return naive.finish_inputs(
            *self[:7], self.scale, self.lower_bound, self.beta_sigmoid_scale, normalize=self.normalize
        )

    def reference(
        self, initial_state: Tensor | None, output_final_state: bool, keep_every: int | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """`naive.kda`, with its results in the ops' types and layouts."""
        state = None if initial_state is None else self.keys_first(initial_state)
        o, final_state, kept = naive.kda(self.finished(), self.sequences.ranges(), state, keep_every)
        final_state = self.keys_first(final_state if output_final_state else final_state[:0])
        return o.view(self.v.shape).to(self.v.dtype), final_state.contiguous(), self.keys_first(kept)


def checked_inputs(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    A_log: Tensor | None,
    dt_bias: Tensor | None,
    cu_seqlens: Tensor | None,
    scale: float | None,
    lower_bound: float | None,
    use_qk_l2norm_in_kernel: bool,
    use_gate_in_kernel: bool,
    use_beta_sigmoid_in_kernel: bool,
    allow_neg_eigval: bool,
    state_v_first: bool,
    transpose_state_layout: bool | None,
    chunk_size: int,
) -> KdaInputs:
    check_tensor("q", q, None)
    device = q.device
    for name, x in (("k", k), ("v", v), ("g", g), ("beta", beta)):
        check_tensor(name, x, device)
    if not q.dtype == k.dtype == v.dtype:
        # Autocast leaves some results, such as a normalisation's, in fp32.
        if not torch.is_autocast_enabled(device.type):
            raise TypeError(f"q, k and v must have one dtype, got {q.dtype}, {k.dtype} and {v.dtype}")
        narrow = {x.dtype for x in (q, k, v)} - {torch.float32}
        dtype = narrow.pop() if len(narrow) == 1 else torch.get_autocast_dtype(device.type)
        q, k, v = (x.to(dtype) for x in (q, k, v))

    check_rank("q", q, "[B, T, H, K]", 4)
    check_rank("v", v, "[B, T, HV, V]", 4)
    (batch, length, heads, key_size), (_, _, value_heads, value_size) = q.shape, v.shape
    check_shape("k", k, "[B, T, H, K]", q.shape)
    check_shape("v", v, "[B, T, HV, V]", (batch, length, value_heads, value_size))
    if heads == 0 or value_heads == 0 or value_heads % heads:
        raise ValueError(f"v's heads must be a positive multiple of q's {heads}, got {value_heads}")
    check_shape("g", g, "[B, T, HV, K]", (batch, length, value_heads, key_size))
    check_shape("beta", beta, "[B, T, HV]", (batch, length, value_heads))
    check_range("q's head size K", key_size, 16, 256)
    check_range("v's head size V", value_size, 16, 256)
    check_packing(cu_seqlens, "q", q)

    if use_gate_in_kernel:
        if A_log is None and lower_bound is None:
            raise ValueError("use_gate_in_kernel=True needs A_log or lower_bound, got neither")
        A_log = flat_parameter("A_log", A_log, "HV", value_heads, device)
        dt_bias = flat_parameter("dt_bias", dt_bias, "HV · K", value_heads * key_size, device)
        if lower_bound is not None:
            lower_bound = check_number("lower_bound", lower_bound)
            if not -math.inf < lower_bound <= 0:
                raise ValueError(f"lower_bound must be finite and at most 0, got {lower_bound}")
    else:
        A_log = dt_bias = lower_bound = None
    if allow_neg_eigval and not use_beta_sigmoid_in_kernel:
        raise ValueError("allow_neg_eigval=True needs use_beta_sigmoid_in_kernel=True, got False")
    if state_v_first and transpose_state_layout is not None:
        raise ValueError("pass state_v_first or its old name transpose_state_layout, got both")
    if chunk_size not in (32, 64):
        raise ValueError(f"chunk_size must be 32 or 64, got {chunk_size}")

    return KdaInputs(
        q,
        k,
        v,
        g,
        beta,
        A_log,
        dt_bias,
        cu_seqlens,
        scale=key_size**-0.5 if scale is None else check_number("scale", scale),
        lower_bound=lower_bound,
        beta_sigmoid_scale=(2.0 if allow_neg_eigval else 1.0) if use_beta_sigmoid_in_kernel else None,
        normalize=bool(use_qk_l2norm_in_kernel),
        values_first=bool(state_v_first or transpose_state_layout),
    )


def flat_parameter(name: str, x: Any, symbol: str, size: int, device: torch.device) -> Tensor | None:
    if x is None:
        return None
    check_tensor(name, x, device)
    if x.numel() != size:
        raise ValueError(f"{name} must have {symbol} = {size} elements, got shape {list(x.shape)}")
    return x if x.ndim == 1 else x.reshape(size)


def check_initial_state(inputs: KdaInputs, state: Any, pooled: bool = False) -> None:
    """A pool has any number of states; otherwise there is one for each sequence."""
    if state is not None:
        layout = "[N, HV, V, K]" if inputs.values_first else "[N, HV, K, V]"
        check_tensor("initial_state", state, inputs.q.device)
        check_rank("initial_state", state, layout, 4)
        count = state.shape[0] if pooled else inputs.sequences.total
        check_shape("initial_state", state, layout, inputs.state_shape(count))
