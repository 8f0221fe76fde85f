"""What `kernelize` notes of the head on a text model: an LM head can take a shard, and no other can."""

from collections.abc import Callable
from typing import Any

from torch import nn

from ..swaps import SetAttribute
from .accelerate import SERVES_SHARDS, extend_supports_context_parallel
from .refusals import OTHER_HEAD


def prepare_language_models(model: Any, text_models: list[nn.Module]) -> list[Callable[[], None]]:
    """The changes for the modules that put a head on one of the text models."""
    changes: list[Callable[[], None]] = []
    for module in model.modules():
        if not hasattr(type(module), "loss_function") or (text_model := module.get_decoder()) not in text_models:
            continue
        if hasattr(module, "lm_head"):
            changes += [extend_supports_context_parallel, SetAttribute(SERVES_SHARDS, True).prepare(module)]
        elif module.base_model is not module:
            changes.append(SetAttribute(OTHER_HEAD, type(module).__name__).prepare(text_model))
    return changes
