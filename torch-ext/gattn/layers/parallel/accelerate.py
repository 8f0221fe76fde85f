"""What accelerate and `Trainer` need, to take a kernelized model under `ParallelismConfig(cp_size=P)`.

- accelerate asks the model's `supports_context_parallel`.
- `Trainer` demands SDPA, which the models with sinks lack. So once asked, such a model gets a copy of its config that
  names SDPA. Its layers keep the original.
- accelerate hooks each attention to drop its mask. gattn's layers need their masks, and so would the stock ones in a
  later call that is not sharded. So the next forward removes those hooks.
- With label smoothing or a `compute_loss_func`, `Trainer` keeps the labels from the model and shifts each rank's apart.
  The model can't see that, so `Trainer`'s own steps are made to raise.
"""

import copy
import sys
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
import torch.distributed as dist

from ...ops.utils.private import remove_forward_pre_hooks, torch_hooks
from ..swaps import is_wrapped

SERVES_SHARDS, OWN_CONFIG = "_gattn_serves_shards", "_gattn_own_config"  # on a language model
GUARDED = "_gattn_guarded"  # on `Trainer`


def extend_supports_context_parallel() -> None:
    """The property has no setter, and reads nothing that one model could override. Other models keep their answers."""
    from transformers import PreTrainedModel

    stock: Any = vars(PreTrainedModel).get("supports_context_parallel")
    if stock is None or stock.fget.__module__ == __name__:
        return

    def supports_context_parallel(model: Any) -> bool:
        if SERVES_SHARDS not in vars(model) or not is_wrapped(model.get_decoder()):
            return stock.fget(model)
        if dist.is_initialized():
            guard_trainer()
        if dist.is_initialized() and not model._supports_sdpa and OWN_CONFIG not in vars(model):
            vars(model).update({OWN_CONFIG: model.config, "config": copy.copy(model.config)})
            model.config._attn_implementation_internal = "sdpa"  # the setter would reach the shared sub-configs
        return True

    PreTrainedModel.supports_context_parallel = property(supports_context_parallel, doc=stock.__doc__)


def guard_trainer() -> None:
    """If `Trainer` has been imported, which takes seconds."""
    trainer: Any = getattr(sys.modules.get("transformers.trainer"), "Trainer", None)
    if trainer is not None and not hasattr(trainer, GUARDED):
        setattr(trainer, GUARDED, True)
        trainer.training_step, trainer.prediction_step = map(_guarded, (trainer.training_step, trainer.prediction_step))


def _guarded(step: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(step)
    def guarded_step(trainer: Any, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        has_own_loss = trainer.label_smoother is not None or trainer.compute_loss_func is not None
        if has_own_loss and _shards(trainer, inputs) and any(map(is_wrapped, model.modules())):
            raise ValueError(
                "context parallelism takes no label_smoothing_factor or compute_loss_func, which would get each rank's "
                "unshifted labels: set the model's loss_function instead"
            )
        return step(trainer, model, inputs, *args, **kwargs)

    return guarded_step


def _shards(trainer: Any, inputs: Any) -> bool:
    return getattr(trainer.accelerator.parallelism_config, "cp_enabled", False) or "cp_context" in inputs


def restore_config(module: Any) -> None:
    """With whatever else was changed in the copy."""
    if (own := vars(module).pop(OWN_CONFIG, None)) is not None:
        vars(own).update(vars(module.config), _attn_implementation_internal=own._attn_implementation)
        module.config = own


def has_mask_hooks(text_model: Any) -> bool:
    """A look at its first attention, which is quick enough for every call."""
    if torch.compiler.is_compiling() or not dist.is_initialized():
        return False
    first = next((layer.self_attn for layer in text_model.layers if hasattr(layer, "self_attn")), text_model)
    return any(map(_is_mask_hook, torch_hooks(first)))


def remove_mask_hooks(text_model: Any) -> None:
    for module in text_model.modules():
        remove_forward_pre_hooks(module, _is_mask_hook)


def _is_mask_hook(hook: Any) -> bool:
    return getattr(hook, "__qualname__", "").startswith("_attach_context_parallel_hooks.")
