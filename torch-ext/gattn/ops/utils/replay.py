"""Replaying an op's launches, for a small call whose Python takes longer than its kernels.

An op that only allocates tensors and launches kernels does the same for all calls with one `call_key`, but for the
addresses. So its second such call is recorded, and later ones only allocate and launch. Unlike a CUDA graph, a replay
takes any addresses and holds no memory.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .card import INTERPRETED
from .launch import LAUNCH_OBSERVER, PATHS_TAKEN
from .plans import PLANS, call_key, remember
from .precompile import run_precompiled

Body = Callable[..., list[Tensor]]

# A replay allocates all its tensors at once. A call with more keeps the GPU busy for longer than its Python takes.
MOST_BYTES = 256 * 2**20
ALLOCATIONS = {
    Tensor.new_empty: Tensor.new_empty,
    torch.empty_like: Tensor.new_empty,
    Tensor.new_zeros: Tensor.new_zeros,
}
# These may return a view of their first argument.
VIEWS = ("__get__", "__getitem__", "contiguous", "expand", "reshape", "unsqueeze")
GROWING_FIELDS = ("length", "page")
SEEN_ONCE, NOT_REPLAYABLE = "seen once", "not replayable"


class Growing(NamedTuple):
    """What lets the calls on a cache that grows share one replay."""

    caches: list[Tensor]  # contiguous, [..., N, D]. Their N is no part of the call's key
    size: int  # N as the kernels get it, in their records' fields that are named in GROWING_FIELDS
    choices: Hashable  # whatever else in the launches depends on N


class Template(NamedTuple):
    """A kernel's arguments, or a record among them, with no tensors."""

    constants: list[Any]
    pointers: list[tuple[int, int, int]]  # the position, the number of a tensor of the call, and an offset in bytes
    # Among the tensors' addresses, the last number stands for `Growing.size`.
    records: list[tuple[int, "Template"]]

    def fill(self, addresses: list[int]) -> tuple[Any, ...]:
        arguments = self.constants.copy()
        for position, number, offset in self.pointers:
            arguments[position] = addresses[number] + offset
        for position, record in self.records:
            arguments[position] = record.fill(addresses)
        return tuple(arguments)


class Replay(NamedTuple):
    allocations: list[tuple[Callable[..., Tensor], torch.Size, torch.dtype]]
    launches: list[tuple[Callable[..., None], Template]]
    results: list[int]  # among the allocations

    def run(self, first_input: Tensor, input_addresses: list[int], size: int) -> list[Tensor]:
        made = [allocate(first_input, shape, dtype=dtype) for allocate, shape, dtype in self.allocations]
        addresses = input_addresses + [x.data_ptr() for x in made] + [size]
        for start, template in self.launches:
            start(*template.fill(addresses))
        return [made[number] for number in self.results]


def storage_of(x: Tensor) -> int:
    return x.untyped_storage().data_ptr()


class Recorder(TorchFunctionMode):
    """It gives up at any torch call that is neither an allocation nor a view, since a replay would leave that out."""

    def __init__(self, inputs: list[Tensor], size: int) -> None:
        super().__init__()
        self.inputs, self.size, self.is_complete = inputs, size, True
        self.made: list[tuple[Callable[..., Tensor], Tensor]] = []  # held, so that no two get one address
        self.launches: list[tuple[Callable[..., None], Sequence[Any]]] = []

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        result = function(*arguments, **options or {})
        if function in ALLOCATIONS:
            self.made.append((ALLOCATIONS[function], result))
            self.is_complete &= result.is_contiguous() and sum(x.nbytes for _, x in self.made) <= MOST_BYTES
        elif isinstance(result, Tensor):
            self.is_complete &= function.__name__ in VIEWS and storage_of(result) == storage_of(arguments[0])
        elif result is None:  # it was called for its effect
            self.is_complete = False
        if not self.is_complete:
            self.made.clear()
        return result

    def observe(self, start: Callable[..., None], arguments: Sequence[Any]) -> None:
        if self.is_complete:
            self.launches.append((start, arguments))

    def template(self, arguments: Sequence[Any]) -> Template:
        template, names = Template([], [], []), getattr(arguments, "_fields", ())
        for position, x in enumerate(arguments):
            if isinstance(x, tuple):
                template.records.append((position, self.template(x)))
            elif isinstance(x, Tensor) and x.data_ptr():
                template.pointers.append((position, *self.locate(x)))
            elif self.size and names and names[position] in GROWING_FIELDS and type(x) is int and x == self.size:
                template.pointers.append((position, -1, 0))
            template.constants.append(0 if isinstance(x, Tensor | tuple) else x)
        return template

    def locate(self, x: Tensor) -> tuple[int, int]:
        """x's number and offset. Inputs that share an address here also do so in each call with the same key."""
        found = [(number, 0) for number, given in enumerate(self.inputs) if given.data_ptr() == x.data_ptr()]
        for number, (_, made) in enumerate(self.made, len(self.inputs)):
            if storage_of(made) == storage_of(x):
                found.append((number, x.data_ptr() - made.data_ptr()))
        self.is_complete &= bool(found)
        return found[0] if found else (0, 0)

    def finish(self, results: list[Tensor]) -> Replay | None:
        launches = [(start, self.template(arguments)) for start, arguments in self.launches]
        numbers = {id(x): number for number, (_, x) in enumerate(self.made)}
        if not self.is_complete or any(id(x) not in numbers for x in results):
            return None
        allocations = [(allocate, x.shape, x.dtype) for allocate, x in self.made]
        return Replay(allocations, launches, [numbers[id(x)] for x in results])


def record(body: Body, arguments: Sequence[Any], inputs: list[Tensor], size: int) -> tuple[list[Tensor], Replay | None]:
    recorder = Recorder(inputs, size)
    token = LAUNCH_OBSERVER.set(recorder.observe)
    try:
        with recorder:
            results = body(*arguments)
    finally:
        LAUNCH_OBSERVER.reset(token)
    return results, recorder.finish(results)


def key_while_growing(inputs: list[Tensor], options: tuple[Hashable, ...], growing: Growing) -> Any:
    caches = [(x.shape[:-2], x.shape[-1], x.dtype, x.data_ptr() % 16) for x in growing.caches]
    others = [None if any(x is cache for cache in growing.caches) else x for x in inputs]
    return call_key(others, (*options, *caches, growing.choices))


def replayed(
    body: Body,
    variant: Callable[..., Hashable] | None = None,
    find_growing: Callable[..., Growing | None] | None = None,
) -> Body:
    """An op's `kernels`, which must write only to the tensors that it makes, with repeated calls replayed.

    `variant` maps the arguments to whatever selects the kernels' specializations. If it is given, the first call of
    each variant compiles them all in parallel (see `precompile.py`).
    """

    @functools.wraps(body)
    def run(*arguments: Any) -> list[Tensor]:
        flat = [x for argument in arguments for x in (argument if isinstance(argument, list | tuple) else (argument,))]
        inputs = [x for x in flat if isinstance(x, Tensor)]
        options, size = (body, *[Tensor if isinstance(x, Tensor) else x for x in flat]), 0
        if find_growing is None or (growing := find_growing(*arguments)) is None:
            key = call_key(inputs, options)
        else:
            key, size = key_while_growing(inputs, options, growing), growing.size
        known: Any = NOT_REPLAYABLE
        if not INTERPRETED and key is not None and PATHS_TAKEN.get() is None:
            addresses = [x.data_ptr() for x in inputs]
            key += tuple(map(addresses.index, addresses))  # which inputs are one tensor
            if isinstance(known := PLANS.get(key), Replay):
                return known.run(inputs[0], addresses, size)
        if known is SEEN_ONCE:
            results, replay = record(body, arguments, inputs, size)
            remember(key, replay or NOT_REPLAYABLE)
            return results
        if known is None:
            remember(key, SEEN_ONCE)
        if variant is None:
            return body(*arguments)
        return run_precompiled((body, inputs[0].device, variant(*arguments)), lambda: body(*arguments))

    return run


def replayed_tensor(body: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """`replayed` for an op with one result."""
    run = replayed(lambda *arguments: [body(*arguments)])
    return functools.wraps(body)(lambda *arguments: run(*arguments)[0])
