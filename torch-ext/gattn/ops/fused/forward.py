"""Which calls the fused kernels take, and the forward's launches."""

from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from ..common.inputs import DeltaInputs, Gating
from ..common.segments import Segments, count_segments
from ..common.states import ScanStates
from ..common.summary import new_offsets
from ..common.workspace import CHUNK, CompactTerms, padded_keys, padded_values
from ..utils.launch import launch
from ..utils.releases import FEWER_SPILLS
from ..utils.tiles import is_aligned, strided, with_constant_stride
from .arguments import TokenInputs, Variant

LONGEST_TOKEN_STRIDE = 2**31 // (2 * CHUNK)  # offsets within a chunk are 32-bit


def has_fused_shape(inputs: DeltaInputs) -> bool:
    key_size, value_size = inputs.q.shape[3], inputs.v.shape[3]
    return inputs.q.dtype == torch.bfloat16 and 64 <= key_size <= 128 and key_size % 16 == 0 and value_size % 16 == 0


def unmet_fused_need(inputs: DeltaInputs) -> str | None:
    if not has_fused_shape(inputs):
        return "bf16 inputs, K from 64 to 128, and K and V multiples of 16"
    copied = [x for x in (inputs.q, inputs.k, inputs.v, inputs.p) if x is not None]
    if not all(map(is_aligned, copied)):
        return "inputs aligned to 16 bytes, with strides that are multiples of 16"
    if any(x.stride(1) > LONGEST_TOKEN_STRIDE for x in (*copied, inputs.g, inputs.beta)):
        return f"at most {LONGEST_TOKEN_STRIDE} elements from one token to the next"
    return None


def readable(x: Tensor) -> Tensor:
    """x [B, T, H, D] itself if the fused kernels can copy it in, or else a dense copy."""
    is_readable = is_aligned(x) and x.stride(1) <= LONGEST_TOKEN_STRIDE
    return x if is_readable else x.clone(memory_format=torch.contiguous_format)


def made_fusable(inputs: DeltaInputs) -> DeltaInputs:
    """Inputs of a fused shape, with copies of those whose layout `unmet_fused_need` refuses."""
    if unmet_fused_need(inputs) is None:
        return inputs
    copies: dict[str, Any] = {name: readable(x) for name in "qkvp" if (x := getattr(inputs, name)) is not None}
    for name in ("g", "beta"):
        if (x := getattr(inputs, name)).stride(1) > LONGEST_TOKEN_STRIDE:
            copies[name] = x.clone(memory_format=torch.contiguous_format)
    return inputs._replace(**copies)


def fused_programs(inputs: DeltaInputs) -> int:
    """For one sequence or segment."""
    return inputs.v.shape[2] * -(-inputs.v.shape[3] // padded_keys(inputs.q.shape[3]))


class FusedForward:
    """One call's launches."""

    def __init__(
        self,
        gating: Gating,
        inputs: DeltaInputs,
        terms: CompactTerms | None,
        resets: Tensor | None,
        chunk: int = CHUNK,
        chunk_states: Tensor | None = None,
    ) -> None:
        self.inputs, self.terms, self.chunk_states = inputs, terms, chunk_states
        q, k, v = map(with_constant_stride, (inputs.q, inputs.k, inputs.v))
        p = None if inputs.p is None else with_constant_stride(inputs.p)
        g, beta = (None, None) if gating.per_channel else (strided(inputs.g), strided(inputs.beta))
        (key_heads, K), (heads, V) = inputs.q.shape[2:], inputs.v.shape[2:]
        KP, group = padded_keys(K), tl.constexpr(heads // key_heads)
        self.tokens = TokenInputs(q, k, p, v, g, beta, *inputs.gate_arguments, inputs.scale, resets, group)
        options = (*gating, inputs.normalize, inputs.beta_sigmoid_scale)
        self.variant = Variant(chunk, heads, K, V, KP, padded_values(V), *options)
        self.registers = 128 if KP == 128 else 168

    def summarise(self, segments: Segments) -> tuple[Tensor, Tensor]:
        """The transitions and offsets, by row."""
        transitions = self.inputs.new_transitions(segments.rows(self.inputs.sequences))
        offsets = new_offsets(self.inputs, len(transitions))
        self.launch(None, None, segments, (transitions, offsets))
        return transitions, offsets

    def lead(self, o: Tensor, states: ScanStates, segments: Segments, transitions: Tensor, offsets: Tensor) -> None:
        """Scan the leading segments, and summarise those after them."""
        self.launch(o, states, segments, (transitions, offsets))

    def scan(self, o: Tensor, states: ScanStates, segments: Segments | None) -> None:
        self.launch(o, states, segments, ())

    def launch(
        self, o: Tensor | None, states: ScanStates | None, segments: Segments | None, summaries: tuple[Tensor, ...]
    ) -> None:
        from .kernel_sm90 import fused_scan_kernel, fused_summary_kernel

        sequences = self.inputs.sequences
        kernel = fused_summary_kernel if summaries else fused_scan_kernel
        launch(kernel, count_segments(sequences, segments) * fused_programs(self.inputs))(
            *((self.tokens, self.tokens._replace(q=None)) if summaries else (self.tokens,)),
            self.terms,
            *((None, None, None) if o is None else (with_constant_stride(o), states, self.chunk_states)),
            *summaries,
            segments,
            *sequences.kernel_arguments,
            VARIANT=self.variant,
            maxnreg=self.registers,
            **FEWER_SPILLS if self.variant.K < self.variant.KP else {},  # the loader also keeps the columns' masks
        )
