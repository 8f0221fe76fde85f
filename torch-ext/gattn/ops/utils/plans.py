"""A short path for decode steps, whose kernels take a few microseconds and whose Python takes many times that.

Checks, dispatch and Triton's choice of a variant depend only on a call's options and on the shapes, strides, types,
devices and alignments of its tensors. So the first eager call with given ones takes the whole way and leaves a `Plan`,
and later calls only allocate and launch.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .eager import PLAIN_TENSORS, is_traced
from .launch import FORCES_REFERENCE, launch

Tensors = Sequence[Tensor | None]


@dataclass
class Plan:
    """One launch of `kernel(*inputs, *outputs, *constants)`, apart from the addresses."""

    kernel: Any
    programs: int
    num_warps: int
    outputs: Sequence[tuple[Sequence[int], torch.dtype] | None]  # shape and type, or None for one that is not wanted
    constants: tuple[Any, ...]
    zero_first_output: bool = False
    compiled: Any = None

    def run(self, inputs: Tensors) -> list[Any]:
        first = inputs[0]
        assert first is not None
        outputs: list[Any] = [spec and first.new_empty(spec[0], dtype=spec[1]) for spec in self.outputs]
        if self.zero_first_output:
            outputs[0].zero_()
        with torch.cuda.device_of(first):
            if self.compiled is not None:
                self.compiled(*inputs, *outputs, *self.constants)
            else:
                start = launch(self.kernel, self.programs)
                kernel = start(*inputs, *outputs, *self.constants, num_warps=self.num_warps)
                self.compiled = kernel and kernel[(self.programs, 1, 1)]  # the interpreter returns None
        return outputs


def call_key(tensors: Tensors, options: tuple[Hashable, ...]) -> tuple[Hashable, ...] | None:
    """All that a call's plan depends on, or None if a compiler, a mode, a subclass or autograd must see the op."""
    if is_traced() or FORCES_REFERENCE.get():
        return None
    tracks_gradients, key = torch.is_grad_enabled(), [*options]
    for x in tensors:
        if x is None:
            key.append(None)
        elif type(x) not in PLAIN_TENSORS or (tracks_gradients and x.requires_grad):
            return None
        else:
            key.append((x.shape, x.stride(), x.dtype, x.device, x.data_ptr() % 16))
    return tuple(key)


class Plans(dict[Hashable, Any]):
    """None stands for a call that needs one of its tensors copied, converted or left out: it takes the whole way."""

    LIMIT = 1024

    def remember(self, key: Hashable, given: Tensors, plan: Plan, launched: Tensors) -> None:
        pairs = zip(given, launched, strict=True)
        as_given = all(x is y or (x is not None and y is not None and x.data_ptr() == y.data_ptr()) for x, y in pairs)
        self.keep(key, plan if as_given else None)

    def keep(self, key: Hashable, plans: Plan | tuple[Plan, ...] | None) -> None:
        if len(self) >= self.LIMIT:
            self.clear()
        self[key] = plans
