"""`indexer_losses`, and how a request for the losses reaches the layers.

The request travels in the model's keyword arguments. Gradient checkpointing saves those, so a layer's recomputation
does what its first run did, even after the `with` block has ended.
"""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...ops.utils.checks import check_finite
from ...ops.utils.private import active_ddp_module, is_in_backward, unshard_before_backward_of
from ..calls import warn
from ..swaps import AddPreHook, check_model, forward_attribute

KEYWORD = "gattn_indexer_losses"
ATTRIBUTE = "_gattn_indexer_losses"
UNCOUNTED = (
    "the model got num_items_in_batch and gattn.indexer_losses did not, so the indexers' losses grow with the number "
    "of accumulated batches: pass num_items_in_batch to gattn.indexer_losses too"
)


class Block(NamedTuple):
    """One `with` block."""

    losses: list[Tensor]
    dense: bool
    items: Tensor | None  # `num_items_in_batch`
    late_warnings: list[str]  # from compiled code, which can't warn
    sharded_units: dict[int, Any]  # by layer: the FSDP2 module that holds the indexer's weights among others


class Request:
    """One forward pass's request, and the layers' answers.

    It drops the losses when the pass ends. Otherwise a checkpointed loss would keep its own graph alive.
    """

    def __init__(self, dense: bool) -> None:
        self.dense, self.wants_gradients = dense, torch.is_grad_enabled()
        self.losses: dict[int, tuple[Tensor, Tensor]] | None = {}

    def answer(self, layer_idx: int, total: Tensor, tokens: Tensor) -> None:
        """The sum of a layer's losses, and the number of tokens that are not padding."""
        if self.losses is not None:
            self.losses[layer_idx] = total, tokens


def is_dense(kwargs: dict[str, Any]) -> bool:
    """Whether a layer's call is part of a dense warm-up."""
    return KEYWORD in kwargs and kwargs[KEYWORD].dense


@contextmanager
def indexer_losses(
    model: nn.Module, *, dense: bool = False, num_items_in_batch: Tensor | int | None = None
) -> Iterator[list[Tensor]]:
    """Collect the KL losses that train the indexers of a kernelized model.

        with gattn.indexer_losses(model) as losses:
            loss = model(**batch).loss
        (loss + sum(losses)).backward()

    Args:
        dense: DSA's warm-up. No keys are selected: the attention and the losses cover all that an indexer could choose.
        num_items_in_batch: the count that `Trainer` hands to `compute_loss`, of the labels in all of a step's batches.

    Yields:
        A list. In each forward pass, each layer that has an indexer adds an fp32 scalar to it: the sum over the tokens
        that are not padding, divided by `num_items_in_batch` or else by their number. Its gradient reaches that
        indexer's parameters alone.
    """
    from torch.distributed.fsdp import FSDPModule
    from transformers import PreTrainedModel

    check_model(model)
    attentions: dict[str, Any] = {path: module for path, module in model.named_modules() if _gives_losses(module)}
    if not attentions:
        raise ValueError(f"{type(model).__name__} has no gattn attention with an indexer: call gattn.kernelize first")
    if dense:
        _check_no_stock_layer_selects(model, {type(attention) for attention in attentions.values()})
    callers, block = set(), Block([], bool(dense), _checked_items(num_items_in_batch), [], {})
    _warn_of_untrainable_weights(attentions)
    for path, attention in attentions.items():
        # A model may be called through any of its wrappers, but the innermost model always runs.
        callers.add(_innermost(PreTrainedModel, model, path, model))
        unit = _innermost(FSDPModule, model, path, None)
        if unit is not None and not isinstance(indexer_of(attention), FSDPModule):
            block.sharded_units[attention.layer_idx] = unit
    for caller in callers:
        AddPreHook(add_request, hand_over).prepare(caller)()  # they stay, since each new hook would have to be compiled

    states = [vars(module) for module in {*callers, *attentions.values()}]
    outer = [state.get(ATTRIBUTE) for state in states]
    for state in states:
        state[ATTRIBUTE] = block
    try:
        yield block.losses
        for message in set(block.late_warnings):
            warn(message)
    finally:
        for state, outer_block in zip(states, outer, strict=True):
            state[ATTRIBUTE] = outer_block
            if outer_block is None:
                del state[ATTRIBUTE]


def _check_no_stock_layer_selects(model: nn.Module, attention_types: set[type]) -> None:
    """A stock layer would stay sparse, or read as indices the ranges that an earlier layer hands on."""
    for path, module in model.named_modules():
        if type(module) in attention_types and not runs_our_attention(module):
            shares_indices = "prev_topk_indices" in inspect.signature(type(module).forward).parameters
            if shares_indices or indexer_of(module) is not None:
                raise ValueError(f"{path} is not kernelized, and dense=True needs every layer that selects keys to be")


def _checked_items(count: Any) -> Tensor | None:
    """As a tensor, so that another count needs no new compile."""
    if count is None:
        return None
    if not isinstance(count, Tensor):
        return torch.tensor(check_finite("num_items_in_batch", count, signed=False), device="cpu")
    if count.numel() != 1:
        raise ValueError(f"num_items_in_batch must be one number, got shape {list(count.shape)}")
    return count.detach().reshape(())


def _warn_of_untrainable_weights(attentions: dict[str, Any]) -> None:
    if not torch.is_grad_enabled():
        return
    quantized, trains = [], False
    for attention in attentions.values():
        indexer: Any = indexer_of(attention)
        trains |= any(x.requires_grad for x in indexer.parameters())
        for name, module in indexer.named_modules():
            weight = getattr(module, "weight", None)
            # PEFT's wrapper trains an adapter in place of its `base_layer`.
            is_adapted = hasattr(module, "base_layer") or name.endswith("base_layer")
            if isinstance(weight, Tensor) and _is_quantized(weight) and not is_adapted:
                quantized.append(name)
    if quantized:
        warn(
            f"the indexers' {', '.join(dict.fromkeys(quantized))} are quantized, and get no gradient from "
            "gattn.indexer_losses: load them unquantized, or train adapters on them"
        )
    elif not trains:
        warn("the indexers are frozen, and get no gradient from gattn.indexer_losses: call requires_grad_() on them")


def _is_quantized(weight: Tensor) -> bool:
    return weight.element_size() == 1 or not weight.is_floating_point()


def indexer_of(attention: nn.Module) -> nn.Module | None:
    return getattr(getattr(attention, "compressor", attention), "indexer", None)


def _gives_losses(module: nn.Module) -> bool:
    return runs_our_attention(module) and indexer_of(module) is not None


def runs_our_attention(module: nn.Module) -> bool:
    return getattr(getattr(module, forward_attribute(module)), "is_gattn_attention", False)


def _innermost(kind: type, model: nn.Module, path: str, default: Any) -> Any:
    """The innermost module of that kind among `model`, the one at `path` and those between."""
    names = path.split(".")
    modules = (model.get_submodule(".".join(names[:depth])) for depth in range(len(names), -1, -1))
    return next((module for module in modules if isinstance(module, kind)), default)


def add_request(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    if (block := getattr(module, ATTRIBUTE, None)) is None:
        return args, kwargs
    whole = getattr(kwargs.get("cp_context"), "_whole", None)
    if block.items is None and kwargs.get("num_items_in_batch") is not None and not (whole and whole.counts_labels):
        if torch.compiler.is_compiling():
            block.late_warnings.append(UNCOUNTED)
        warn(UNCOUNTED)
    return args, kwargs | {KEYWORD: Request(block.dense)}


def hand_over(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
    """The forward hook that moves a pass's losses to the block's list.

    FSDP2 and DDP learn from a module's outputs what a backward will reach. The losses are not among those outputs, so
    both are told of them here.
    """
    if KEYWORD not in kwargs:
        return output
    block, answers = getattr(module, ATTRIBUTE), kwargs[KEYWORD].losses
    kwargs[KEYWORD].losses = None
    losses = {
        layer_idx: total
        / (tokens if block.items is None else block.items.to(total, non_blocking=total.is_cuda)).clamp_min(1)
        for layer_idx, (total, tokens) in answers.items()
    }
    for layer_idx, unit in block.sharded_units.items():
        if layer_idx in losses:
            unshard_before_backward_of(unit, losses[layer_idx])
    hidden_states = output[0]
    gathered = [loss.to(hidden_states.device) for loss in losses.values()]
    block.losses.extend(gathered)
    if torch.compiler.is_compiling() or not gathered or not _ddp_looks_for_unused_parameters():
        return output
    hidden_states = hidden_states + torch.stack(gathered)[:0].sum()
    if isinstance(output, tuple):
        return hidden_states, *output[1:]
    output["last_hidden_state"] = hidden_states
    return output


def _ddp_looks_for_unused_parameters() -> bool:
    return getattr(active_ddp_module(), "find_unused_parameters", False)


def check_request(attention: nn.Module, kwargs: dict[str, Any]) -> None:
    """Raise if the losses would be lost, or would lack their gradients.

    Reading the attribute also makes a model that was compiled outside the block compile anew.
    """
    request, in_block = kwargs.get(KEYWORD), getattr(attention, ATTRIBUTE, None) is not None
    if request is None and in_block and (torch.compiler.is_compiling() or not is_in_backward()):
        raise RuntimeError("inside gattn.indexer_losses, call the model: not its `forward`, nor one of its layers")
    if request is not None and request.wants_gradients and not torch.is_grad_enabled():
        raise RuntimeError(
            "gattn.indexer_losses can't give gradients from a layer that runs without them: "
            "checkpoint with use_reentrant=False"
        )
