"""What `kernelize` changes in a model with an LM head, so that its loss is right for a shard."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..swaps import SetAttribute
from .accelerate import SERVES_SHARDS, extend_supports_context_parallel
from .batch import IGNORED, shift_labels
from .forward import partition_of
from .shard import Sharding, is_sharded


def prepare_language_models(model: Any, text_models: list[nn.Module]) -> list[Callable[[], None]]:
    """The changes to the modules that put an LM head on one of the text models."""
    changes = []
    for module in model.modules():
        if (
            hasattr(module, "lm_head")
            and hasattr(type(module), "loss_function")
            and module.get_decoder() in text_models
        ):
            swaps = SetAttribute(SERVES_SHARDS, True), SetAttribute("_loss_function", LossFunction(module.loss_type))
            changes += [
                extend_supports_context_parallel,
                *(swap.prepare(module) for swap in swaps if swap.fits(module)),
            ]
    return changes


class LossFunction:
    """The model's own. For a shard, it first shifts and counts the labels of all ranks, unless that is done."""

    def __init__(self, loss_type: str | None) -> None:
        self.loss_type = loss_type or "ForCausalLM"

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        from transformers.loss.loss_utils import LOSS_MAPPING

        if is_sharded(kwargs):
            kwargs |= torch.compiler.disable(_whole_batch_labels)(args[1] if args[1:] else kwargs["labels"], kwargs)
        return LOSS_MAPPING[self.loss_type](*args, **kwargs)

    def __deepcopy__(self, memo: Any) -> "LossFunction":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickled model comes back with its stock forwards, which serve no shard."""
        from transformers.loss.loss_utils import LOSS_MAPPING

        return partial, (LOSS_MAPPING[self.loss_type],)


def _whole_batch_labels(labels: Tensor, kwargs: dict[str, Any]) -> dict[str, Any]:
    shifted, context = kwargs.get("shift_labels"), kwargs.get("cp_context")
    if shifted is not None and kwargs.get("num_items_in_batch") is not None:
        return {}
    given = labels if shifted is None else shifted
    sharding = Sharding(*partition_of(context, given.shape), given.device)
    whole = sharding.gather_in_rows(given)
    whole = shift_labels(whole) if shifted is None else whole
    if (count := kwargs.get("num_items_in_batch")) is None:  # under torch's convention the ranks' losses are averaged
        count = (whole != IGNORED).sum() / (sharding.partition.ranks if context is None else 1)
    return {"shift_labels": sharding.own_in_rows(whole), "num_items_in_batch": count}
