"""A family's chunked (WY) form as an op with autograd."""

from collections.abc import Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..common.inputs import DeltaInputs
from ..cp.context import Shard
from ..cp.exchange import ALONE, Link
from ..fused.forward import FusedForward, has_fused_shape, made_fusable, unmet_fused_need
from ..utils.autograd import by_name, new_gradients, save, saved
from ..utils.launch import PRECOMPILING, runs_kernels
from ..utils.op import BackwardOp, Gradients, Op, is_traced, needs_gradients
from ..utils.private import is_exporting
from ..utils.replay import replayed
from . import reference
from .arguments import check_initial_state
from .family import Family
from .forwards import start_forward
from .joining import join_documents, joined_shapes
from .kept import NOTHING, flatten, new_kept, plan_keeping, replaces_g, unflatten
from .segmented import leading_segments, segments_for
from .stages import run_backward, run_forward


def define_chunk_op(family: Family) -> Op:
    """Its results are o, the final states and, in training, what the backward needs."""
    op = Op(
        f"chunk_{family.name}",
        kernels=replayed(partial(run_kernels, family), forward_variant),
        reference=partial(run_reference, family),
        fake=partial(new_results, family),
        eager=True,
    )
    backward_op = BackwardOp(
        f"chunk_{family.name}_backward",
        kernels=replayed(partial(run_backward_kernels, family), backward_variant),
        reference=partial(run_backward_reference, family),
        fake=lambda do, d_final_state, kept, inputs, initial_state, *_: new_gradients(inputs.leaves(initial_state)),
        eager=True,
    )
    op.define_backward(prepare_backward, partial(backward, backward_op))
    return op


def call_chunk_op(
    op: Op, inputs: DeltaInputs, initial_state: Any, output_final_state: bool, cp_context: Any, setting: Any = None
) -> tuple[Any, ...]:
    """o, the final states or None, and any other results. `setting` stands in for the op's argument `training`."""
    shard = None if cp_context is None else Shard(cp_context, "q", inputs.q, inputs.cu_seqlens)
    check_initial_state(inputs, initial_state, inputs.sequences.total if shard is None else shard.documents)
    if shard is not None:
        inputs = inputs._replace(cu_seqlens=shard.cu_seqlens)
        initial_state = None if initial_state is None else shard.local_initial(initial_state)
    if setting is None:
        setting = needs_gradients(*inputs.leaves(initial_state).values()) and may_keep(inputs, shard)
    link = ALONE if shard is None else shard.link
    o, final_state, *others = op(inputs, initial_state, link, bool(output_final_state), setting)
    if not output_final_state:
        return o, None, *others
    return o, final_state if shard is None else shard.global_final(final_state), *others


def may_keep(inputs: DeltaInputs, shard: Shard | None) -> bool:
    """Whether to keep anything for the backward (see `kept.py`), which otherwise makes it again."""
    if is_exporting():  # it has sizes that an export would have to guard
        return False
    # To keep the fused kernels' terms, misaligned inputs are copied. Where the choice is free, they are not.
    return is_traced() or shard is not None or not has_fused_shape(inputs) or unmet_fused_need(inputs) is None


def is_stateless(initial_state: Tensor | None, link: Link, output_final_state: bool) -> bool:
    return initial_state is None and link.group is None and not output_final_state


def run_kernels(
    family: Family,
    inputs: DeltaInputs,
    initial_state: Tensor | None,
    link: Link,
    output_final_state: bool,
    training: bool,
) -> list[Tensor]:
    given, resets = inputs, None
    if is_stateless(initial_state, link, output_final_state):
        inputs, resets = join_documents(inputs)
    keeping = plan_keeping(family, inputs, link) if training else NOTHING
    forward = start_forward(family, made_fusable(inputs) if keeping.needs_fused_kernels else inputs, resets)
    o, final_state, merged = run_forward(family, forward, initial_state, output_final_state, link)
    terms = forward.terms if isinstance(forward, FusedForward) else None
    kept = flatten(keeping, initial_state, merged, terms) if training else []
    # Both directions then compile at once. With a final state, the backward's kernels depend on its having a gradient.
    if PRECOMPILING.get() and training and not output_final_state:
        run_backward_kernels(family, o, None, kept, given, initial_state, link, output_final_state)
    return [o, final_state, *kept]


def run_reference(
    family: Family,
    inputs: DeltaInputs,
    initial_state: Tensor | None,
    link: Link,
    output_final_state: bool,
    training: bool,
) -> list[Tensor]:
    kept: tuple[Tensor, ...] = ()
    if link.group is not None:
        initial_state, _ = kept = reference.receive_state(family.step, inputs, initial_state, link)
    o, final_state, _ = inputs.reference(family.step, initial_state, output_final_state)
    o = o if inputs.sequences.is_in_order() else o * torch.nan
    return [o, final_state, *(kept if training else ())]


def new_results(
    family: Family,
    inputs: DeltaInputs,
    initial_state: Tensor | None,
    link: Link,
    output_final_state: bool,
    training: bool,
) -> list[Tensor]:
    kept = []
    if is_stateless(initial_state, link, output_final_state):
        inputs = joined_shapes(inputs)
    if training and runs_kernels(inputs.q):
        has_card = torch.cuda.is_available()  # fake CUDA tensors need none
        with torch.cuda.device(inputs.q.get_device() if has_card else -1):
            kept = new_kept(plan_keeping(family, inputs, link, has_card), inputs, initial_state, link)
    elif training and link.group is not None:
        kept = [inputs.new_final_state(True), inputs.new_transitions(link.ranks_crossed)]
    return [inputs.v.new_empty(inputs.v.shape), inputs.new_final_state(output_final_state), *kept]


def run_backward_kernels(
    family: Family,
    do: Tensor,
    d_final_state: Tensor | None,
    kept: list[Tensor],
    inputs: DeltaInputs,
    initial_state: Tensor | None,
    link: Link,
    output_final_state: bool,
) -> list[Tensor]:
    resets = None
    if is_stateless(initial_state, link, output_final_state):
        inputs, resets = join_documents(inputs)
    keeping = plan_keeping(family, inputs, link) if kept else NOTHING
    if kept and initial_state is not None:
        initial_state, *kept = kept
    inputs = made_fusable(inputs) if keeping.needs_fused_kernels else inputs
    return run_backward(family, inputs, resets, unflatten(keeping, kept), initial_state, do, d_final_state, link)


def run_backward_reference(
    family: Family,
    do: Tensor,
    d_final_state: Tensor | None,
    kept: list[Tensor],
    inputs: DeltaInputs,
    initial_state: Tensor | None,
    link: Link,
    output_final_state: bool,
) -> list[Tensor]:
    if link.group is None:
        return reference.gradients(family.step, inputs, initial_state, do, d_final_state)
    states, crossed = kept or reference.receive_state(family.step, inputs, initial_state, link)
    d_states, *others = reference.linked_gradients(family.step, inputs, states, crossed, do, d_final_state, link)
    return others if initial_state is None else [d_states.to(initial_state.dtype), *others]


def forward_variant(
    inputs: DeltaInputs, initial_state: Tensor | None, link: Link, output_final_state: bool, training: bool
) -> Hashable:
    types = [getattr(x, "dtype", None) for x in (*inputs, initial_state)]
    options = (inputs.lower_bound is None, inputs.beta_sigmoid_scale, inputs.normalize, inputs.values_first)
    is_whole = (segments_for(inputs, link) is None, leading_segments(inputs) is None)
    return inputs.q.shape[2:], inputs.v.shape[2:], *types, *options, *is_whole, output_final_state, training


def backward_variant(
    do: Tensor,
    d_final_state: Tensor | None,
    kept: list[Tensor],
    inputs: DeltaInputs,
    initial_state: Tensor | None,
    link: Link,
    output_final_state: bool,
) -> Hashable:
    return forward_variant(inputs, initial_state, link, d_final_state is not None, True)


def shape_only(x: Tensor) -> Tensor:
    return x.new_empty(()).expand(x.shape)


def prepare_backward(
    ctx: Any,
    results: list[Tensor],
    inputs: DeltaInputs,
    initial_state: Tensor | None,
    link: Link,
    output_final_state: bool,
    training: bool,
) -> None:
    _, _, *kept = results
    if replaces_g(kept):
        inputs = inputs._replace(g=shape_only(inputs.g))
    if initial_state is not None and runs_kernels(inputs.q):  # see `kept.py`
        initial_state = shape_only(initial_state) if training else initial_state.clone()
    save(ctx, kept, inputs, initial_state, link, output_final_state)
    ctx.mark_non_differentiable(*kept)
    ctx.set_materialize_grads(False)


def backward(backward_op: Op, ctx: Any, d_results: list[Tensor | None]) -> Gradients:
    (kept, inputs, initial_state, link, output_final_state), (do, d_final_state, *_) = saved(ctx), d_results
    do = torch.zeros_like(inputs.v) if do is None else do
    d_final_state = d_final_state if output_final_state else None
    found = backward_op(do, d_final_state, kept, inputs, initial_state, link, output_final_state)
    return by_name(inputs.leaves(initial_state), found)
