"""A family's chunked (WY) form as an op with autograd."""

from collections.abc import Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..common.inputs import DeltaInputs
from ..cp.context import Run
from ..cp.exchange import ALONE, Link
from ..cp.shard import Shard
from ..fused.forward import FusedForward, made_fusable
from ..utils.autograd import by_name, new_gradients, save, saved
from ..utils.launch import PRECOMPILING, runs_kernels
from ..utils.op import BackwardOp, Gradients, Op, needs_gradients
from ..utils.replay import replayed
from . import reference
from .arguments import check_initial_state
from .family import Family
from .forwards import start_forward
from .joining import join_documents, joined_shapes
from .kept import NOT_TRAINING, Training, describe_training, flatten, new_kept, plan_keeping, replaces_g, unflatten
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
    """o, and the final states or None. An op with a `setting` in place of `training` gives its other results too."""
    if inputs.invariant and cp_context is not None:
        raise ValueError("cp_context can't be batch-invariant: its bits depend on where the ranks' shards end")
    shard = None if cp_context is None else Shard(cp_context, "q", inputs.q, inputs.cu_seqlens)
    check_initial_state(inputs, initial_state, inputs.sequences.total if shard is None else shard.documents)

    def call(inputs: DeltaInputs, initial: Tensor | None, link: Link, wants_final: bool) -> tuple[Any, ...]:
        trains = setting is None and needs_gradients(*inputs.leaves(initial).values())
        training = describe_training(inputs) if trains else NOT_TRAINING
        o, final_state, *others = op(inputs, initial, link, wants_final, training if setting is None else setting)
        return o, final_state if wants_final else None, *(() if setting is None else others)

    if shard is None:
        return call(inputs, initial_state, ALONE, bool(output_final_state))

    def on_run(run: Run, tokens: dict[str, Any], initial: Tensor | None, wants_final: bool) -> tuple[Any, ...]:
        return call(inputs._replace(**tokens, cu_seqlens=run.cu_seqlens), initial, run.link, wants_final)

    tokens = {name: getattr(inputs, name) for name in ("q", "k", "v", "g", "beta", "p")}
    return shard.scan(on_run, tokens, initial_state, bool(output_final_state))


def is_stateless(initial_state: Tensor | None, link: Link, output_final_state: bool) -> bool:
    return initial_state is None and link.group is None and not output_final_state


def run_kernels(
    family: Family,
    inputs: DeltaInputs,
    initial_state: Tensor | None,
    link: Link,
    output_final_state: bool,
    training: Training,
) -> list[Tensor]:
    given, resets = inputs, None
    if is_stateless(initial_state, link, output_final_state):
        inputs, resets = join_documents(inputs)
    keeping = plan_keeping(family, inputs, link, training)
    forward = start_forward(family, made_fusable(inputs) if keeping.needs_fused_kernels else inputs, resets)
    o, final_state, merged = run_forward(family, forward, initial_state, output_final_state, link)
    terms = forward.terms if isinstance(forward, FusedForward) else None
    kept = flatten(keeping, initial_state, merged, terms) if training.keeps else []
    # Both directions then compile at once. With a final state, the backward's kernels depend on its having a gradient.
    if PRECOMPILING.get() and training.keeps and not output_final_state:
        run_backward_kernels(family, o, None, kept, given, initial_state, link, output_final_state, training)
    return [o, final_state, *kept]


def run_reference(
    family: Family,
    inputs: DeltaInputs,
    initial_state: Tensor | None,
    link: Link,
    output_final_state: bool,
    training: Training,
) -> list[Tensor]:
    kept: tuple[Tensor, ...] = ()
    if link.group is not None:
        initial_state, _ = kept = reference.receive_state(family.step, inputs, initial_state, link)
    o, final_state, _ = inputs.reference(family.step, initial_state, output_final_state)
    o = o if inputs.sequences.is_in_order() else o * torch.nan
    return [o, final_state, *(kept if training.keeps else ())]


def new_results(
    family: Family,
    inputs: DeltaInputs,
    initial_state: Tensor | None,
    link: Link,
    output_final_state: bool,
    training: Training,
) -> list[Tensor]:
    kept = []
    if is_stateless(initial_state, link, output_final_state):
        inputs = joined_shapes(inputs)
    if training.keeps and runs_kernels(inputs.q):
        has_card = inputs.q.get_device() < torch.cuda.device_count()  # fake CUDA tensors need none
        training = training._replace(looks_aligned=training.looks_aligned and has_card)
        with torch.cuda.device(inputs.q.get_device() if has_card else -1):
            kept = new_kept(plan_keeping(family, inputs, link, training), inputs, initial_state, link)
    elif training.keeps and link.group is not None:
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
    training: Training,
) -> list[Tensor]:
    resets = None
    if is_stateless(initial_state, link, output_final_state):
        inputs, resets = join_documents(inputs)
    keeping = plan_keeping(family, inputs, link, training)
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
    training: Training,
) -> list[Tensor]:
    if link.group is None:
        return reference.gradients(family.step, inputs, initial_state, do, d_final_state)
    states, crossed = kept or reference.receive_state(family.step, inputs, initial_state, link)
    d_states, *others = reference.linked_gradients(family.step, inputs, states, crossed, do, d_final_state, link)
    return others if initial_state is None else [d_states.to(initial_state.dtype), *others]


def forward_variant(
    inputs: DeltaInputs, initial_state: Tensor | None, link: Link, output_final_state: bool, training: Training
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
    training: Training,
) -> Hashable:
    return forward_variant(inputs, initial_state, link, d_final_state is not None, training)


def shape_only(x: Tensor) -> Tensor:
    return x.new_empty(()).expand(x.shape)


def prepare_backward(
    ctx: Any,
    results: list[Tensor],
    inputs: DeltaInputs,
    initial_state: Tensor | None,
    link: Link,
    output_final_state: bool,
    training: Training,
) -> None:
    _, _, *kept = results
    if replaces_g(kept):
        inputs = inputs._replace(g=shape_only(inputs.g))
    if initial_state is not None and runs_kernels(inputs.q):  # see `kept.py`
        initial_state = shape_only(initial_state) if training.keeps else initial_state.clone()
    save(ctx, kept, inputs, initial_state, link, output_final_state, training)
    ctx.mark_non_differentiable(*kept)
    ctx.set_materialize_grads(False)


def backward(backward_op: Op, ctx: Any, d_results: list[Tensor | None]) -> Gradients:
    (kept, inputs, initial_state, link, output_final_state, training), (do, d_final_state, *_) = saved(ctx), d_results
    do = torch.zeros_like(inputs.v) if do is None else do
    d_final_state = d_final_state if output_final_state else None
    found = backward_op(do, d_final_state, kept, inputs, initial_state, link, output_final_state, training)
    return by_name(inputs.leaves(initial_state), found)
