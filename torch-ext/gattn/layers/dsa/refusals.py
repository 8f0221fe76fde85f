"""The calls that gattn's attention does not support."""

from functools import wraps
from typing import Any

from ..calls import Forward, accepts_past_key_values, refuse_op_keywords, warn
from ..parallel.sharding import SHARD
from .losses import KEYWORD, check_request

# `kernelize` sets this on an attention that it swapped without being asked for DSA, in a model with another family.
OPTIONAL = "_gattn_optional"


class UnsupportedCall(ValueError):
    """Raised before the cache is touched."""


def unsupported_reason(attention: Any, kwargs: dict[str, Any]) -> str | None:
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    if kwargs.get("output_attentions", attention.config.output_attentions):
        return "gattn's sparse attention has no attention weights to give for output_attentions"
    if attention.training and attention.attention_dropout:
        return f"gattn's sparse attention has no attention_dropout, got {attention.attention_dropout}"
    name = attention.config._attn_implementation
    function = ALL_ATTENTION_FUNCTIONS.get(name)
    if function is not None and not getattr(function, "func", function).__module__.startswith("transformers."):
        return f"gattn's sparse attention would pass over the function registered as attention {name!r}"
    return None


def refuse_unread_packing(kwargs: dict[str, Any], name: str) -> None:
    """An attention reads its documents from its mask. A kernelized text model makes that, and keeps these keywords."""
    if kwargs.get(name) is not None:
        raise ValueError(f"got {name}, which an attention layer can't read: call gattn.kernelize on the whole model")


def stock_forward(self: Any, *args: Any, **kwargs: Any) -> Any:
    return type(self).forward(self, *args, **kwargs)


def attention_forward(forward: Forward, stock: Forward = stock_forward) -> Forward:
    """Refuse an unsupported call. An optional layer warns instead, and leaves that call to the stock code."""

    @accepts_past_key_values
    @wraps(forward)
    def wrapped(self: Any, *args: Any, **kwargs: Any) -> Any:
        refuse_op_keywords(kwargs)
        if kwargs.get("cu_seq_lens_q") is None:  # from that, the stock model makes a packed mask too
            refuse_unread_packing(kwargs, "cu_seqlens")
            refuse_unread_packing(kwargs, "seq_idx")
        check_request(self, kwargs)
        try:
            if reason := unsupported_reason(self, kwargs):
                raise UnsupportedCall(reason)
            return forward(self, *args, **kwargs)
        except UnsupportedCall as refusal:
            if not getattr(self, OPTIONAL, False) or KEYWORD in kwargs or SHARD in kwargs:
                raise
            warn(f"{refusal.args[0]}. The stock attention runs instead, in memory that grows as queries × keys")
        return stock(self, *args, **kwargs)

    vars(wrapped)["is_gattn_attention"] = True
    return wrapped
