"""The fused backward's launches: recompute, then the reverse scan (`scans_sm90.py`), then `gradients_sm90.py`."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from ...common.segments import Segments, count_segments
from ...common.states import ScanStates
from ...common.workspace import CHUNK, new_chunk_states
from ...utils.card import current_card
from ...utils.launch import launch
from ...utils.releases import FEWER_SPILLS, IN_ORDER
from ...utils.sums import add_up
from ...utils.tiles import strided, with_constant_stride
from ..arguments import GATE_VECTORS, MOST_TILES, Results, Scanned, Variant
from ..forward import FusedForward, fused_programs, readable


def gradient_registers(variant: Variant) -> int:
    """The kernel's `maxnreg`. With K and V up to 64, two programs fit an SM if each thread has 128 registers.

    With wider values shared memory fits only one. 144 then lets the consumer have 256, the most that a thread can.
    """
    if variant.KP == 128:
        return 168
    return 128 if variant.V <= 64 else 144


class FusedBackward:
    """One call's launches. They take the forward's inputs and terms."""

    def __init__(self, forward: FusedForward, do: Tensor) -> None:
        self.forward, self.inputs = forward, forward.inputs
        self.tokens = forward.tokens._replace(v=with_constant_stride(readable(do)))
        v, states = self.inputs.v, new_chunk_states(self.inputs)
        vectors = None
        if forward.terms is None:
            vectors = v.new_empty(*states.shape[:2], GATE_VECTORS.value, CHUNK, dtype=torch.float32)
        self.scanned = Scanned(v.new_empty(v.shape), v.new_empty(v.shape), states, torch.empty_like(states), vectors)

    def scan_programs(self, segments: Segments | None) -> int:
        return count_segments(self.inputs.sequences, segments) * fused_programs(self.inputs)

    def scan_options(self, segments: Segments | None) -> dict[str, Any]:
        """A segment's bounds and a head's fused gate leave the loader no register to spare."""
        variant = self.forward.variant
        is_tight = segments is not None and self.inputs.fuses_gate and not variant.PER_CHANNEL and variant.KP == 128
        return {"maxnreg": self.forward.registers, **(IN_ORDER if is_tight else {})}

    def recompute(self, states: ScanStates, segments: Segments | None) -> None:
        from .scans_sm90 import fused_recompute_kernel

        forward = self.forward
        launch(fused_recompute_kernel, self.scan_programs(segments))(
            forward.tokens._replace(q=None),
            forward.terms,
            with_constant_stride(self.scanned.v_new),
            self.scanned.states,
            states,
            segments,
            *self.inputs.sequences.kernel_arguments,
            VARIANT=forward.variant,
            **self.scan_options(segments),
        )

    def reverse_scan(
        self, states: ScanStates, segments: Segments | None, offsets: Tensor | None = None, is_first_pass: bool = False
    ) -> None:
        """With segments, the first pass writes `offsets`, and the second reads `states.merged`."""
        from .scans_sm90 import fused_reverse_kernel

        launch(fused_reverse_kernel, self.scan_programs(segments))(
            self.tokens,
            self.forward.terms,
            with_constant_stride(self.scanned.dv),
            self.scanned.d_states,
            self.scanned.gate_vectors,
            states,
            offsets,
            int(is_first_pass),
            segments,
            *self.inputs.sequences.kernel_arguments,
            VARIANT=dataclasses.replace(self.forward.variant, REVERSE=True),
            **self.scan_options(segments),
        )

    def gradients(self) -> list[Tensor]:
        """Those of the inputs' `leaves`, once both scans have run."""
        from .gradients_sm90 import fused_gradients_kernel

        inputs, variant, chunks = self.inputs, self.forward.variant, len(self.scanned.states)
        q, g, parameters = inputs.q, inputs.g, (inputs.A_log, inputs.dt_bias)
        of_tokens = [None if x is None else x.new_empty(x.shape) for x in (q, inputs.k, inputs.p, g, inputs.beta)]
        sums = [None if x is None else q.new_zeros(chunks, len(x), dtype=torch.float32) for x in parameters]
        tokens = self.tokens._replace(g=None, beta=None, resets=None)
        options = {} if inputs.p is None else FEWER_SPILLS
        if variant.PER_CHANNEL:
            raw_gate = with_constant_stride(g) if inputs.fuses_gate else None
            tokens = tokens._replace(g=raw_gate, beta=None if variant.SIGMOID_SCALE is None else strided(inputs.beta))
            options = {"ptx_options": "-O1"}  # at its default level, ptxas reorders this kernel until it spills
        # Up to K = 64, two programs may share an SM. Their number is whole waves, so that each gets as many tiles.
        tiles, wave = chunks * q.shape[2], current_card().multiprocessors * (128 // variant.KP)
        launch(fused_gradients_kernel, min(tiles, wave * -(-tiles // (wave * MOST_TILES.value))))(
            tokens,
            self.forward.terms,
            self.scanned,
            Results(*of_tokens, *sums),
            chunks,
            *inputs.sequences.kernel_arguments,
            VARIANT=variant,
            num_warps=variant.KP // 16,
            maxnreg=gradient_registers(variant),
            **options,
        )
        dq, dk, dp, dg, d_beta = of_tokens
        found = [x for x in (dq, dk, self.scanned.dv, dg, d_beta, dp) if x is not None]
        inputs.sequences.zero_gaps(*found)
        given = zip(sums, parameters, strict=True)
        return [*found, *(add_up(total, x) for total, x in given if total is not None and x is not None)]
