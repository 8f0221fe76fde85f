"""What `kernelize` notes of the head on a text model: an LM head can take a shard, and no other can."""

from collections.abc import Callable
from typing import Any

from torch import nn

from ..swaps import SetAttribute
from .accelerate import SERVES_SHARDS, extend_supports_context_parallel
from .refusals import HEAD_REFUSAL


def prepare_language_models(model: Any, text_models: list[nn.Module]) -> list[Callable[[], None]]:
    """The changes for the modules that put a head on one of the text models."""
    from transformers import PreTrainedModel

    changes: list[Callable[[], None]] = []
    for module in model.modules():
        if not isinstance(module, PreTrainedModel) or (text_model := module.get_decoder()) not in text_models:
            continue
        if hasattr(module, "lm_head"):
            changes += [extend_supports_context_parallel, SetAttribute(SERVES_SHARDS, True).prepare(module)]
        if refusal := _refusal(module):
            changes.append(SetAttribute(HEAD_REFUSAL, refusal).prepare(text_model))
    return changes


def _refusal(head: Any) -> str | None:
    from transformers import PreTrainedModel

    name = type(head).__name__
    if not hasattr(head, "lm_head"):
        is_bare = head.base_model is head
        return None if is_bare else f"serves an LM head or none: {name} would pool or average on each rank"
    if type(head).loss_function is not PreTrainedModel.loss_function:
        return f"can't reach the loss_function that the class {name} defines: assign it to the model instead"
    return None
