"""What accelerate and `Trainer` need, to take a kernelized model under `ParallelismConfig(cp_size=P)`.

- accelerate asks the model's `supports_context_parallel`.
- `Trainer` demands SDPA, which the models with sinks lack. So once asked, such a model gets a copy of its config that
  names SDPA. Its layers keep the original.
- accelerate hooks each attention to drop its mask. gattn's layers need their masks, and so would the stock ones in a
  later call that is not sharded. So the next forward removes those hooks.
"""

import copy
from typing import Any

import torch
import torch.distributed as dist

from ...ops.utils.private import remove_forward_pre_hooks, torch_hooks
from ..swaps import is_wrapped

SERVES_SHARDS, OWN_CONFIG = "_gattn_serves_shards", "_gattn_own_config"  # on a language model


def extend_supports_context_parallel() -> None:
    """The property has no setter, and reads nothing that one model could override. Other models keep their answers."""
    from transformers import PreTrainedModel

    stock: Any = vars(PreTrainedModel).get("supports_context_parallel")
    if stock is None or stock.fget.__module__ == __name__:
        return

    def supports_context_parallel(model: Any) -> bool:
        if SERVES_SHARDS not in vars(model) or not is_wrapped(model.get_decoder()):
            return stock.fget(model)
        if dist.is_initialized() and not model._supports_sdpa and OWN_CONFIG not in vars(model):
            vars(model).update({OWN_CONFIG: model.config, "config": copy.copy(model.config)})
            model.config._attn_implementation_internal = "sdpa"  # the setter would reach the shared sub-configs
        return True

    PreTrainedModel.supports_context_parallel = property(supports_context_parallel, doc=stock.__doc__)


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
