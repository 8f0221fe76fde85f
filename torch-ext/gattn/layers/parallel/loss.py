"""The language-model loss of a shard. transformers' own would shift and average each rank's labels apart.

A text model can't reach the head that is put on it, and that head's `loss_function` may be set at any time. So the
first sharded call wraps the property on `PreTrainedModel`. It changes its answer only just after a model took a shard.
"""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..calls import Inputs
from ..packing.offsets import given_offsets
from ..swaps import SetAttribute, is_wrapped
from .batch import check_labels_inside_offsets, shift_labels
from .refusals import IGNORED, check_shardable
from .sharding import Sharding, is_sharded, partition_of

LAST_CALL = "_gattn_last_call"  # on a text model, from its first shard on: {"was_shard": bool}


def note_shard(text_model: nn.Module) -> None:
    _extend_loss_function()
    SetAttribute(LAST_CALL, {"was_shard": True}).prepare(text_model)()


def note_whole_batch(text_model: nn.Module) -> None:
    if _took_shard(text_model):
        getattr(text_model, LAST_CALL)["was_shard"] = False


def _took_shard(text_model: nn.Module) -> bool:
    """A pickle keeps the note, but not the wrapper that would renew it."""
    return hasattr(text_model, LAST_CALL) and getattr(text_model, LAST_CALL)["was_shard"] and is_wrapped(text_model)


def _extend_loss_function() -> None:
    from transformers import PreTrainedModel

    stock: Any = vars(PreTrainedModel)["loss_function"]

    def loss_function_for_shards(model: Any) -> Callable[..., Tensor]:
        own = stock.fget(model)
        own = own.args[0] if getattr(own, "func", None) is _loss else own  # an earlier answer may have been set again
        return partial(_loss, own) if _took_shard(model.get_decoder()) else own

    if stock.fget.__name__ != loss_function_for_shards.__name__:  # by name, since gattn may be loaded twice
        PreTrainedModel.loss_function = stock.getter(loss_function_for_shards)


def _loss(own: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
    return own(*args, **kwargs | torch.compiler.disable(_whole_batch_labels)(own, args, kwargs))


def _whole_batch_labels(own: Callable[..., Tensor], args: tuple[Any, ...], kwargs: Inputs) -> Inputs:
    """This rank's part of the whole batch's shifted labels, and their number, unless the caller has given both."""
    _check_loss_function(own)
    shifted, count, context = kwargs.get("shift_labels"), kwargs.get("num_items_in_batch"), kwargs.get("cp_context")
    if shifted is not None and count is not None and given_offsets(kwargs, shifted.device) is None:
        return {}
    if not is_sharded(kwargs):
        raise ValueError(
            "the model took a shard, but its loss_function got no cp_context: pass it the model's keywords"
        )
    given = shifted if shifted is not None else args[1] if args[1:] else kwargs["labels"]
    sharding = Sharding(*partition_of(context, given.shape), given.device)
    whole = sharding.gather_in_rows(given)
    whole = shift_labels(whole) if shifted is None else whole
    check_labels_inside_offsets(whole, kwargs)
    if count is None:  # under torch's convention the ranks' losses are averaged
        count = (whole != IGNORED).sum() / (sharding.partition.ranks if context is None else 1)
    return {"shift_labels": sharding.own_in_rows(whole), "num_items_in_batch": count}


def _check_loss_function(own: Callable[..., Tensor]) -> None:
    parameters = inspect.signature(own).parameters
    if not {"shift_labels", "num_items_in_batch"} <= parameters.keys():
        raise ValueError(
            "context parallelism needs a loss_function with the parameters shift_labels and num_items_in_batch, "
            f"got {getattr(own, '__name__', own)}: a shard's own labels give a wrong loss"
        )
    if "ignore_index" in parameters:
        check_shardable({"ignore_index": parameters["ignore_index"].default})
