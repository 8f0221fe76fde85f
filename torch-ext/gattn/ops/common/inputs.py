"""The one record in which the delta rules' ops take their checked arguments."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..utils.autograd import Leaves, given
from ..utils.sequences import Sequences
from ..utils.tiles import StridedState, dense, strided_state
from . import naive


class Gating(NamedTuple):
    """How a delta rule's state decays."""

    per_channel: bool  # whether g is [B, T, HV, K], rather than [B, T, HV]
    reads_before_decay: bool  # whether a token predicts its value from the state before its own gate acts


class DeltaInputs(NamedTuple):
    q: Tensor  # [B, T, H, K]
    k: Tensor  # [B, T, H, K]
    v: Tensor  # [B, T, HV, V]
    g: Tensor  # [B, T, HV, K] or [B, T, HV]: the log gate itself, unless A_log or lower_bound is given
    beta: Tensor  # [B, T, HV]
    p: Tensor | None  # [B, T, H, K]: the keys that read the state, if they are not k
    A_log: Tensor | None  # [HV]
    dt_bias: Tensor | None  # [HV · K] or [HV], as g has
    cu_seqlens: Tensor | None  # [N + 1]
    scale: float
    lower_bound: float | None
    beta_sigmoid_scale: float | None  # if given, beta is a logit, and its value is this times sigmoid(beta)
    normalize: bool  # whether q, k and p are scaled to unit length
    values_first: bool  # whether states are [N, HV, V, K]
    invariant: bool  # `is_batch_invariant()` at the call, which its backward and a compiled graph must agree with

    def leaves(self, initial_state: Tensor | None) -> Leaves:
        tokens = given(initial_state=initial_state, q=self.q, k=self.k, v=self.v, g=self.g, beta=self.beta, p=self.p)
        return tokens | given(A_log=self.A_log, dt_bias=self.dt_bias)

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

    def new_transitions(self, count: int) -> Tensor:
        return self.q.new_empty(count, self.v.shape[2], self.q.shape[3], self.q.shape[3], dtype=torch.float32)

    def keys_first(self, state: Tensor) -> Tensor:
        """A view of states as [..., K, V], or back."""
        return state.mT if self.values_first else state

    def strided_state(self, state: Tensor | None) -> StridedState | None:
        return None if state is None else strided_state(self.keys_first(state))

    def finished(self) -> naive.Tokens:
        fields = self._asdict()
        del fields["cu_seqlens"], fields["values_first"], fields["invariant"]
        if self.cu_seqlens is not None:  # a NaN in a token outside the sequences must not reach any gradient
            tokens = torch.arange(self.q.shape[1], device=self.q.device)
            outside = (tokens < self.cu_seqlens.min()) | (tokens >= self.cu_seqlens.max())
            for name in ("q", "k", "v", "g", "beta", "p"):
                if (x := fields[name]) is not None:
                    fields[name] = x.masked_fill(outside.view(-1, *[1] * (x.ndim - 2)), 0)
        return naive.finish_inputs(**fields)

    def token_ranges(self) -> list[range]:
        """The sequences as the reference takes them. With packed input it syncs."""
        return [range(self.q.shape[1])] if self.cu_seqlens is None else self.sequences.ranges()

    def reference(
        self, step: naive.Step, initial_state: Tensor | None, output_final_state: bool, keep_every: int | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """`naive.recurrence`, with its results in the ops' types and layouts."""
        state = None if initial_state is None else self.keys_first(initial_state)
        o, final_state, kept = naive.recurrence(step, self.finished(), self.token_ranges(), state, keep_every)
        final_state = self.keys_first(final_state if output_final_state else final_state[:0])
        return o.to(self.v.dtype).contiguous(), final_state.contiguous(), self.keys_first(kept)
