"""The language-model loss of a shard. transformers' own would shift and average each rank's labels apart.

A text model can't reach the head that is put on it, and that head's `loss_function` may be set at any time. So the
first sharded call wraps the property on `PreTrainedModel`. It changes its answer only for models that took a shard.
"""

import inspect
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from ...ops.utils.private import is_in_context_parallel
from ..calls import Inputs
from ..packing.offsets import given_offsets
from ..swaps import SetAttribute
from .batch import check_labels_inside_offsets, shift_labels
from .refusals import IGNORED
from .sharding import Sharding, is_sharded, partition_of

TOOK_SHARD = "_gattn_took_shard"  # on a text model


def prepare_loss(text_model: nn.Module) -> None:
    _extend_loss_function()
    _guard_label_smoothing()
    SetAttribute(TOOK_SHARD, True).prepare(text_model)()


def _extend_loss_function() -> None:
    from transformers import PreTrainedModel

    stock: Any = vars(PreTrainedModel)["loss_function"]

    def loss_function_for_shards(model: Any) -> Callable[..., Tensor]:
        own, text_model = stock.fget(model), getattr(model.base_model, "language_model", model.base_model)
        return partial(_loss, own) if hasattr(text_model, TOOK_SHARD) else own

    if stock.fget.__name__ != loss_function_for_shards.__name__:  # by name, since gattn may be loaded twice
        PreTrainedModel.loss_function = stock.getter(loss_function_for_shards)


@cache
def _guard_label_smoothing() -> None:
    """`Trainer` then keeps the labels from the model, and computes the loss itself."""
    from transformers.trainer_pt_utils import LabelSmoother

    stock = LabelSmoother.__call__

    def smooth_whole_rows(*args: Any, **kwargs: Any) -> Tensor:
        if is_in_context_parallel():
            raise ValueError(
                "context parallelism takes no label_smoothing_factor, since Trainer would shift each rank's labels "
                "apart: smooth them in the model's loss_function"
            )
        return stock(*args, **kwargs)

    LabelSmoother.__call__ = smooth_whole_rows


def _loss(own: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
    if is_sharded(kwargs) and getattr(own, "func", None) is not _loss:  # the property's answer may have been set again
        kwargs |= torch.compiler.disable(_whole_batch_labels)(own, args[1] if args[1:] else kwargs["labels"], kwargs)
    return own(*args, **kwargs)


def _whole_batch_labels(own: Callable[..., Tensor], labels: Tensor, kwargs: Inputs) -> Inputs:
    """This rank's part of the whole batch's shifted labels, and their number, unless the caller has given both."""
    if not {"shift_labels", "num_items_in_batch"} <= inspect.signature(own).parameters.keys():
        raise ValueError(
            "context parallelism needs a loss_function with the parameters shift_labels and num_items_in_batch: "
            f"{getattr(own, '__name__', own)} would see only this rank's labels"
        )
    shifted, count, context = kwargs.get("shift_labels"), kwargs.get("num_items_in_batch"), kwargs.get("cp_context")
    if shifted is not None and count is not None and given_offsets(kwargs, shifted.device) is None:
        return {}
    given = labels if shifted is None else shifted
    sharding = Sharding(*partition_of(context, given.shape), given.device)
    whole = sharding.gather_in_rows(given)
    whole = shift_labels(whole) if shifted is None else whole
    check_labels_inside_offsets(whole, kwargs)
    if count is None:  # under torch's convention the ranks' losses are averaged
        count = (whole != IGNORED).sum() / (sharding.partition.ranks if context is None else 1)
    return {"shift_labels": sharding.own_in_rows(whole), "num_items_in_batch": count}
