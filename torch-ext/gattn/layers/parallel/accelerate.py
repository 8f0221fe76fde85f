"""What accelerate needs, to take a kernelized model under `ParallelismConfig(cp_size=P)`.

It asks the model's `supports_context_parallel`, and that is the one sign of what follows:

- It hooks each attention to drop its mask. gattn's layers need their masks, and so would the stock ones in a later call
  that is not sharded. So the next forward removes those hooks.
- `Trainer` demands SDPA, which the models with sinks lack. If they run no stock attention, their config then names it.
"""

from typing import Any

import torch.distributed as dist

from ...ops.utils.private import remove_forward_pre_hooks
from ..dsa.losses import runs_our_attention
from ..swaps import is_wrapped

SERVES_SHARDS = "_gattn_serves_shards"  # on a language model
MAY_HAVE_MASK_HOOKS = "_gattn_may_have_mask_hooks"  # on its text model
OWN_IMPLEMENTATION = "_gattn_own_attn_implementation"  # on a language model whose config claims SDPA


def extend_supports_context_parallel() -> None:
    """The property has no setter, and reads nothing that one model could override. Other models keep their answers."""
    from transformers import PreTrainedModel

    stock: Any = vars(PreTrainedModel).get("supports_context_parallel")
    if stock is None or stock.fget.__module__ == __name__:
        return

    def supports_context_parallel(model: Any) -> bool:
        if SERVES_SHARDS not in vars(model) or not is_wrapped(text_model := model.get_decoder()):
            return stock.fget(model)
        vars(text_model)[MAY_HAVE_MASK_HOOKS] = True
        if dist.is_initialized() and not model._supports_sdpa:
            _claim_sdpa(model, text_model)
        return True

    PreTrainedModel.supports_context_parallel = property(supports_context_parallel, doc=stock.__doc__)


def _claim_sdpa(model: Any, text_model: Any) -> None:
    """The config's own setter would pass the name on to a vision tower."""
    if all(runs_our_attention(getattr(layer, "self_attn", layer)) for layer in text_model.layers):
        vars(model).setdefault(OWN_IMPLEMENTATION, model.config._attn_implementation)
        model.config._attn_implementation_internal = "sdpa"


def stop_claiming_sdpa(module: Any) -> None:
    if OWN_IMPLEMENTATION in vars(module):
        module.config._attn_implementation_internal = vars(module).pop(OWN_IMPLEMENTATION)


def remove_mask_hooks(text_model: Any) -> None:
    for module in text_model.modules():
        remove_forward_pre_hooks(module, _is_mask_hook)
    del vars(text_model)[MAY_HAVE_MASK_HOOKS]


def _is_mask_hook(hook: Any) -> bool:
    return getattr(hook, "__qualname__", "").startswith("_attach_context_parallel_hooks.")
