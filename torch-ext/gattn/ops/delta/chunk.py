"""A family's chunked form as a `torch.library` op with autograd.

The ops take a few arguments of their own, then the fields of a `Link` and of `DeltaInputs`.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from ..._ops import add_op_namespace_prefix
from ..common.inputs import SCHEMA, DeltaInputs
from ..common.workspace import ChunkRecord, ChunkTerms, Workspace
from ..cp.context import Slice
from ..cp.exchange import ALONE, LINK_SCHEMA, Link
from ..utils.eager import eager_backward, needs_gradients, with_autograd
from ..utils.launch import choose_kernels, runs_kernels
from ..utils.reference import in_input_order
from ..utils.rehearsal import run_rehearsed
from . import reference
from .arguments import check_initial_state
from .cut import Transitions, new_transitions
from .stages import Family, run_backward, run_forward

FIELDS = f"{LINK_SCHEMA}, {SCHEMA}"


def define_chunk_op(family: Family) -> Any:
    backward_body = functools.partial(gradients, family)
    backward_op = torch.library.custom_op(
        add_op_namespace_prefix(f"chunk_{family.name}_backward"),
        backward_body,
        mutates_args=(),
        schema=f"(Tensor do, Tensor? d_final_state, Tensor[] kept, Tensor? initial_state, {FIELDS}) -> Tensor[]",
    )
    backward_op.register_fake(fake_gradients)
    body = functools.partial(forward, family)
    op = torch.library.custom_op(
        add_op_namespace_prefix(f"chunk_{family.name}"),
        body,
        mutates_args=(),
        schema=f"(Tensor? initial_state, bool output_final_state, bool training, {FIELDS}) -> Tensor[]",
    )
    op.register_fake(functools.partial(fake_forward, family))
    formula = functools.partial(backward, eager_backward(backward_op, backward_body))
    return with_autograd(op, body, setup_context, formula)


def call_chunk_op(
    op: Any, inputs: DeltaInputs, initial_state: Any, output_final_state: bool, cp_context: Any, setting: Any = None
) -> tuple[Any, ...]:
    """o, the final states or None, and any other results. `setting` stands in for the op's argument `training`."""
    part = None if cp_context is None else Slice(cp_context, "q", inputs.q)
    check_initial_state(inputs, initial_state, inputs.sequences.total if part is None else part.documents)
    if part is not None:
        inputs = inputs._replace(cu_seqlens=part.cu_seqlens)
        initial_state = None if initial_state is None else part.local_initial(initial_state)
    if setting is None:
        setting = needs_gradients(initial_state, *inputs.floats)
    link = ALONE if part is None else part.link
    o, final_state, *others = op(initial_state, bool(output_final_state), setting, *link, *inputs)
    if not output_final_state:
        return o, None, *others
    return o, final_state if part is None else part.global_final(final_state), *others


def parse(fields: Any) -> tuple[Link, DeltaInputs]:
    return Link(*fields[: len(ALONE)]), DeltaInputs(*fields[len(ALONE) :])


def flatten(workspace: Workspace, transitions: Transitions) -> list[Tensor]:
    """What training keeps for the backward kernels."""
    terms, gates, record = workspace
    return [] if record is None else [*terms, gates, *record, *transitions]


def unflatten(kept: list[Tensor]) -> tuple[Workspace, Transitions]:
    count = len(ChunkTerms._fields)
    gates, *record, segments, ranks = kept[count:]
    return Workspace(ChunkTerms(*kept[:count]), gates, ChunkRecord(*record)), Transitions(segments, ranks)


def forward(
    family: Family, initial_state: Tensor | None, output_final_state: bool, training: bool, *fields: Any
) -> list[Tensor]:
    """o, the final states and, in training, what the backward needs."""
    link, inputs = parse(fields)
    if choose_kernels(f"chunk_{family.name}", *inputs.floats, initial_state):
        workspace = family.new_workspace(inputs, recorded=training)
        o, final_state, transitions = run_forward(family, inputs, workspace, initial_state, output_final_state, link)
        return [o, final_state, *flatten(workspace, transitions)]
    kept: tuple[Tensor, ...] = ()
    if link.group is not None:
        initial_state, _ = kept = reference.receive_state(family.step, inputs, initial_state, link)
    return [*inputs.reference(family.step, initial_state, output_final_state)[:2], *(kept if training else ())]


def fake_forward(
    family: Family, initial_state: Tensor | None, output_final_state: bool, training: bool, *fields: Any
) -> list[Tensor]:
    link, inputs = parse(fields)
    kept = []
    if training and runs_kernels(inputs.q):
        kept = flatten(family.new_workspace(inputs, recorded=True), new_transitions(inputs, link))
    elif training and link.group is not None:
        kept = [inputs.new_final_state(True), inputs.new_transitions(link.ranks_crossed)]
    return [inputs.v.new_empty(inputs.v.shape), inputs.new_final_state(output_final_state), *kept]


def gradients(
    family: Family,
    do: Tensor,
    d_final_state: Tensor | None,
    kept: list[Tensor],
    initial_state: Tensor | None,
    *fields: Any,
) -> list[Tensor]:
    """Of the initial state and of the `floats`, where they are not None."""
    link, inputs = parse(fields)
    if not runs_kernels(do) and link.group is None:
        return reference.gradients(family.step, inputs, initial_state, do, d_final_state)
    kept = kept or forward(family, initial_state, False, True, *fields)[2:]  # if the forward was traced for inference
    if not runs_kernels(do):
        d_states, *others = reference.linked_gradients(family.step, inputs, kept[0], kept[1], do, d_final_state, link)
        return others if initial_state is None else [d_states.to(initial_state.dtype), *others]

    workspace, transitions = unflatten(kept)
    types = [None if x is None else x.dtype for x in (initial_state, *inputs.floats, inputs.cu_seqlens, d_final_state)]
    options = (inputs.lower_bound is None, inputs.beta_sigmoid_scale, inputs.normalize, inputs.values_first)
    variant = (do.device, inputs.q.shape[2:], do.shape[2:], *types, *options, len(transitions.segments) == 0)
    arguments = (family, inputs, workspace, transitions, initial_state, do, d_final_state, link)
    with torch.cuda.device_of(do):
        return run_rehearsed(variant, lambda: run_backward(*arguments))


def fake_gradients(
    do: Tensor, d_final_state: Tensor | None, kept: list[Tensor], initial_state: Tensor | None, *fields: Any
) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in (initial_state, *parse(fields)[1].floats) if x is not None]


def shape_only(x: Tensor) -> Tensor:
    return x.new_empty(()).expand(x.shape)


def setup_context(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    initial_state, ctx.output_final_state, _, *fields = inputs
    ctx.link, saved = parse(fields)
    tensor_count = DeltaInputs._fields.index("scale")
    ctx.options, ctx.kept_count = saved[tensor_count:], len(output) - 2
    if ctx.kept_count and runs_kernels(saved.q):  # then the backward reads only the shapes and types of these
        saved = saved._replace(v=shape_only(saved.v), g=saved.g if saved.fuses_gate else shape_only(saved.g))
        initial_state = None if initial_state is None else shape_only(initial_state)
    ctx.save_for_backward(*output[2:], initial_state, *saved[:tensor_count])
    ctx.mark_non_differentiable(*output[2:])
    ctx.set_materialize_grads(False)


def backward(backward_op: Any, ctx: Any, d_outputs: list[Tensor | None]) -> tuple[Tensor | None, ...]:
    saved = ctx.saved_tensors
    kept, (initial_state, *tensors) = list(saved[: ctx.kept_count]), saved[ctx.kept_count :]
    inputs = DeltaInputs(*tensors, *ctx.options)
    do = torch.zeros_like(inputs.v) if d_outputs[0] is None else d_outputs[0]
    d_final_state = d_outputs[1] if ctx.output_final_state else None
    found = backward_op(do, d_final_state, kept, initial_state, *ctx.link, *inputs)
    d_initial_state, *d_floats = in_input_order(found, (initial_state, *inputs.floats))
    return d_initial_state, *[None] * (2 + len(ctx.link)), *d_floats, *[None] * (len(inputs) - len(d_floats))
