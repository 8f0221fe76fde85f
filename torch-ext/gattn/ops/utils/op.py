"""The one way to define an op. docs/architecture.md has an example, under "Adding an op".

An `Op` is three functions with the same parameters: one launches the kernels, one runs the PyTorch reference, and one
is the fake (meta) implementation, for the compiler. A parameter may be a record (a NamedTuple). `torch.library` sees
its fields as separate arguments, so all names must differ.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._ops import add_op_namespace_prefix
from .launch import choose_kernels, runs_kernels
from .private import introduce_to_inductor, is_in_mode_or_transform, may_have_tangents

PLAIN_TENSORS = frozenset({Tensor, torch.nn.Parameter})
Gradients = Mapping[str, Tensor | None]  # by the name of the parameter or field


def is_traced() -> bool:
    """Whether a compiler, a tracer, a mode or a transform must see each op."""
    return torch.compiler.is_compiling() or is_in_mode_or_transform()


def needs_gradients(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


class Op:
    """A `torch.library` op. Call it with its functions' arguments, in order.

    Args:
        kernels: runs with its tensors' GPU as the current device. Its annotations give the schema.
        reference: runs in its place for CPU tensors, with autocast off. None if `kernels` is for every device.
        fake: returns empty results of the right shapes and types.
        mutates: the names of the tensors that it writes to.
        eager: whether eager calls bypass the dispatcher. Dispatch and autograd for a `torch.library` op cost the
            host more than a launch does, so with several such ops in a layer the GPU would wait for the host.
        logged_as: the public function's name, where it is not the op's.
    """

    def __init__(
        self,
        name: str,
        *,
        kernels: Callable[..., Any],
        reference: Callable[..., Any] | None,
        fake: Callable[..., Any],
        mutates: Sequence[str] = (),
        eager: bool = False,
        logged_as: str | None = None,
    ) -> None:
        self.name, self.kernels, self.reference = logged_as or name, kernels, reference
        self.eager = eager
        self.autograd: Any = None  # the `autograd.Function` of eager calls
        signature = inspect.signature(kernels)
        fields: list[inspect.Parameter] = []
        self.layout: list[tuple[Any, Any]] = []  # for each parameter: its record's type or None, and its flat position
        for parameter in signature.parameters.values():
            start, record = len(fields), parameter.annotation
            if hasattr(record, "_fields"):
                fields += [
                    parameter.replace(name=name, annotation=kind) for name, kind in record.__annotations__.items()
                ]
                self.layout.append((record, slice(start, len(fields))))
            else:
                fields.append(parameter)
                self.layout.append((None, start))
        self.tensor_positions = [i for i, field in enumerate(fields) if field.annotation in (Tensor, Tensor | None)]
        self.field_names = [field.name for field in fields]
        self.mutated = [self.field_names.index(field) for field in mutates]

        def run_flat(*flat: Any) -> Any:
            return self.run(self.unflatten(flat), self.tensors(flat))

        def run_fake(*flat: Any) -> Any:
            introduce_to_inductor(add_op_namespace_prefix(name))
            return fake(*self.unflatten(flat))

        vars(run_flat)["__signature__"] = signature.replace(parameters=fields)
        self.registered = torch.library.custom_op(add_op_namespace_prefix(name), run_flat, mutates_args=mutates)
        self.registered.register_fake(run_fake)

    def define_backward(self, prepare: Callable[..., None], backward: Callable[..., Gradients]) -> None:
        """`prepare(ctx, results, *arguments)` calls `save`. `backward(ctx, *d_results)` returns gradients by name."""

        def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
            prepare(ctx, output, *self.unflatten(inputs))

        def formula(ctx: Any, *d_results: Any) -> tuple[Tensor | None, ...]:
            gradients = backward(ctx, *d_results)
            assert gradients.keys() <= known, f"{self.name} has no input named {gradients.keys() - known}"
            return tuple(map(gradients.get, self.field_names))

        op, known = self, set(self.field_names)

        class EagerOp(torch.autograd.Function):
            @staticmethod
            def forward(ctx: Any, *flat: Any) -> Any:
                arguments, tensors = flat[-1]  # autograd needs the fields, and the op has a use for their records
                prepare(ctx, results := op.run(arguments, tensors), *arguments)
                ctx.returns_list = isinstance(results, list)
                return tuple(results) if ctx.returns_list else results

            @staticmethod
            def backward(ctx: Any, *d_results: Any) -> Any:
                return *(formula(ctx, list(d_results)) if ctx.returns_list else formula(ctx, *d_results)), None

        self.registered.register_autograd(formula, setup_context=setup_context)
        self.autograd = EagerOp

    def needs_gradient(self, ctx: Any, name: str) -> bool:
        return ctx.needs_input_grad[self.field_names.index(name)]

    def __call__(self, *arguments: Any) -> Any:
        flat: list[Any] = []
        for argument, (record, _) in zip(arguments, self.layout, strict=True):
            if record is None:
                flat.append(argument)
            else:
                flat.extend(argument)
        tensors = self.tensors(flat)
        if not self.eager or is_traced():
            if may_have_tangents(tensors):  # `torch.library` would give tangents of zero
                raise NotImplementedError(f"{self.name} has no forward-mode derivative (jvp): use a backward pass")
            return self.registered(*flat)
        if not runs_kernels(tensors[0]) or not PLAIN_TENSORS.issuperset(map(type, tensors)):
            return self.registered(*flat)
        if self.needs_graph(tensors):  # with no backward, the registered op leaves a node that raises
            return self.registered(*flat) if self.autograd is None else self.autograd.apply(*flat, (arguments, tensors))
        for index in self.mutated:
            torch.autograd.graph.increment_version(flat[index])
        return self.run(arguments, tensors)

    def run(self, arguments: Sequence[Any], tensors: list[Tensor]) -> Any:
        """The op's body, below the dispatcher and autograd."""
        if self.reference is not None and not self.takes_kernels(tensors):
            with torch.autocast("cpu", enabled=False):
                return self.reference(*arguments)
        with torch.cuda.device_of(tensors[0]):
            return self.kernels(*arguments)

    def unflatten(self, flat: Sequence[Any]) -> list[Any]:
        return [flat[place] if record is None else record._make(flat[place]) for record, place in self.layout]

    def tensors(self, flat: Sequence[Any]) -> list[Tensor]:
        return [flat[i] for i in self.tensor_positions if flat[i] is not None]

    def takes_kernels(self, tensors: list[Tensor]) -> bool:
        return choose_kernels(self.name, *tensors)

    def needs_graph(self, tensors: list[Tensor]) -> bool:
        return needs_gradients(*tensors)


class BackwardOp(Op):
    """An op that returns a list of gradients. It takes the path that its forward has checked and logged."""

    def takes_kernels(self, tensors: list[Tensor]) -> bool:
        return runs_kernels(tensors[0])

    def needs_graph(self, tensors: list[Tensor]) -> bool:
        """Under `create_graph` it stays in the graph, where it refuses a second derivative."""
        return torch.is_grad_enabled()
