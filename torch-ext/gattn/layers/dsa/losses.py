"""`indexer_losses`, and how a request for the losses reaches the layers.

It travels in the model's keywords. Gradient checkpointing keeps those, so a layer's second run does what its first did
even once the block has ended.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..swaps import AddPreHook, check_model, forward_slot

KEYWORD = "gattn_indexer_losses"
ATTRIBUTE = "_gattn_indexer_losses"


class Block:
    """One `with` block. It lets go of its list at the end, or a checkpointed loss would keep its own graph alive."""

    def __init__(self) -> None:
        self.losses: list[Tensor] | None = []


class Request:
    """One forward pass's."""

    def __init__(self, block: Block) -> None:
        self.block, self.wants_gradients = block, torch.is_grad_enabled()
        self.answered: list[int] = []

    def answer(self, layer_idx: int, loss: Tensor) -> None:
        if self.block.losses is not None and layer_idx not in self.answered:
            self.answered.append(layer_idx)
            self.block.losses.append(loss)


@contextmanager
def indexer_losses(model: nn.Module) -> Iterator[list[Tensor]]:
    """Collect the KL losses that train the indexers of a kernelized model.

        with gattn.indexer_losses(model) as losses:
            loss = model(**batch).loss
        (loss + sum(losses)).backward()

    Yields:
        A list. In each forward pass, each layer that has an indexer adds an fp32 scalar to it: the mean over the tokens
        that are not padding. Its gradient reaches that indexer's parameters alone.
    """
    from transformers import PreTrainedModel

    check_model(model)
    attentions = {path: module for path, module in model.named_modules() if _gives_losses(module)}
    if not attentions:
        raise ValueError(f"{type(model).__name__} has no gattn attention with an indexer: call gattn.kernelize first")
    # A model may be called through any of its wrappers, but its innermost part always is.
    parts: dict[str, nn.Module] = {"": model}
    parts |= {f"{path}.": part for path, part in model.named_modules() if isinstance(part, PreTrainedModel)}
    callers = {parts[max(filter(path.startswith, parts), key=len)] for path in attentions}
    for caller in callers:
        AddPreHook(add_request).prepare(caller)()  # it stays, since each new hook would have to be compiled

    block, states = Block(), [vars(module) for module in {*callers, *attentions.values()}]
    outer = [state.get(ATTRIBUTE) for state in states]
    for state in states:
        state[ATTRIBUTE] = block
    try:
        assert block.losses is not None
        yield block.losses
    finally:
        block.losses = None
        for state, outer_block in zip(states, outer, strict=True):
            state[ATTRIBUTE] = outer_block
            if outer_block is None:
                del state[ATTRIBUTE]


def _gives_losses(module: nn.Module) -> bool:
    owner = getattr(module, "compressor", module)
    forward = getattr(module, forward_slot(module))
    return getattr(forward, "gives_indexer_losses", False) and getattr(owner, "indexer", None) is not None


def add_request(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    block = getattr(module, ATTRIBUTE, None)
    return args, kwargs if block is None else kwargs | {KEYWORD: Request(block)}


def check_request(attention: nn.Module, kwargs: dict[str, Any]) -> None:
    """Reading the attribute also makes a model that was compiled outside the block compile anew."""
    request, in_block = kwargs.get(KEYWORD), getattr(attention, ATTRIBUTE, None) is not None
    if request is None and in_block and (torch.compiler.is_compiling() or torch._C._current_graph_task_id() < 0):
        raise RuntimeError("inside gattn.indexer_losses, call the model: not its `forward`, nor one of its layers")
    if request is not None and request.wants_gradients and not torch.is_grad_enabled():
        raise RuntimeError(
            "gattn.indexer_losses can't give gradients from a layer that runs without them: "
            "checkpoint with use_reentrant=False"
        )
