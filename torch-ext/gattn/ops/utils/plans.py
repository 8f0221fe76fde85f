"""Cached launches for decode steps, whose kernels take a few microseconds and whose Python takes many times that.

Checks, dispatch and Triton's choice of a specialization depend only on a call's options and on the shapes, strides,
types, devices and alignments of its tensors. So the first eager call with given ones makes a `Plan`, and later calls
only allocate and launch.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from .launch import FORCES_REFERENCE, LAUNCH_OBSERVER, PRECOMPILING, choose_kernels, launch, runs_kernels
from .op import PLAIN_TENSORS, is_traced

Tensors = Sequence[Tensor | None]
Planned = TypeVar("Planned")

PLANS: dict[Hashable, Any] = {}  # `replay.py` keeps its records here too
MOST_PLANS = 4096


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
    device: int | None = None  # the GPU that `compiled` is for

    def run(self, inputs: Tensors) -> list[Any]:
        """Launch from outside an op. Setting the device costs more than asking whether it is set."""
        if self.device is not None and self.device == torch.cuda.current_device():
            return self.launch(inputs)
        with torch.cuda.device_of(inputs[0]):
            return self.launch(inputs)

    def run_in_op(self, inputs: Tensors) -> list[Any]:
        """An op makes a new plan for each call. An equal one that ran before spares it Triton's launcher."""
        pointers = [None if x is None else (x.dtype, x.get_device(), x.data_ptr() % 16) for x in inputs]
        settings = (self.programs, self.num_warps, self.constants, self.zero_first_output)
        key = (id(self.kernel), *settings, *self.outputs, *pointers)
        return (PLANS.get(key) or remember(key, self)).launch(inputs)

    def launch(self, inputs: Tensors) -> list[Any]:
        first = inputs[0]
        assert first is not None
        outputs: list[Any] = [spec and first.new_empty(spec[0], dtype=spec[1]) for spec in self.outputs]
        if self.zero_first_output:
            outputs[0].zero_()
        precompiling = PRECOMPILING.get()
        if self.compiled is not None and not precompiling and LAUNCH_OBSERVER.get() is None:
            self.compiled(*inputs, *outputs, *self.constants)
        else:
            start = launch(self.kernel, self.programs)
            kernel = start(*inputs, *outputs, *self.constants, num_warps=self.num_warps)
            if kernel is not None and not precompiling:  # the interpreter returns None
                self.compiled, self.device = kernel[(self.programs, 1, 1)], first.get_device()
        return outputs


def remember(key: Hashable, plan: Planned) -> Planned:
    if len(PLANS) >= MOST_PLANS:
        PLANS.clear()
    PLANS[key] = plan
    return plan


def planned(name: str) -> Callable[[Callable[..., Planned | None]], Callable[..., Planned | None]]:
    """Cache a function `(tensors, *options)` that checks a call, and returns its plan or None. `name` is for the log.

    The result is also None for a call that must go through the op: see `call_key`.
    """

    def decorate(make_plan: Callable[..., Planned | None]) -> Callable[..., Planned | None]:
        @functools.wraps(make_plan)
        def find_plan(tensors: Tensors, *options: Hashable) -> Planned | None:
            if (key := call_key(tensors, (find_plan, *options))) is None:
                return None
            try:
                return PLANS[key]
            except KeyError:
                pass
            if tensors[0] is None or not runs_kernels(tensors[0]):
                return None
            with torch.cuda.device_of(tensors[0]):
                plan = make_plan(tensors, *options)
            if plan is not None:
                choose_kernels(name, *tensors)
            return remember(key, plan)

        return find_plan

    return decorate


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
            key.append((x.shape, x.stride(), x.dtype, x.get_device() if x.is_cuda else x.device, x.data_ptr() % 16))
    return tuple(key)


def if_as_given(given: Tensors, plan: Plan, launched: Tensors) -> Plan | None:
    """`plan`, or None if the launch needs one of the caller's tensors copied, converted or left out."""
    pairs = zip(given, launched, strict=True)
    as_given = all(x is y or (x is not None and y is not None and x.data_ptr() == y.data_ptr()) for x, y in pairs)
    return plan if as_given else None
