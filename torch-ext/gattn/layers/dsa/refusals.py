"""The calls that gattn's attention can't serve."""

from functools import wraps
from typing import Any

from ..calls import Forward, accepts_past_key_values, warn
from .losses import KEYWORD, check_request

# `kernelize` sets this on an attention that it swapped unasked, beside another family's layers.
OPTIONAL = "_gattn_optional"


class Unservable(ValueError):
    """Raised before the cache is touched."""


def stock_forward(self: Any, *args: Any, **kwargs: Any) -> Any:
    return type(self).forward(self, *args, **kwargs)


def attention_forward(forward: Forward, stock: Forward = stock_forward) -> Forward:
    """Refuse what can't be served. An optional layer warns instead, and leaves that call to the stock code."""

    @accepts_past_key_values
    @wraps(forward)
    def wrapped(self: Any, *args: Any, **kwargs: Any) -> Any:
        check_request(self, kwargs)
        try:
            if kwargs.get("output_attentions", self.config.output_attentions):
                raise Unservable("gattn's sparse attention has no attention weights to give for output_attentions")
            if self.training and self.attention_dropout:
                raise Unservable(f"gattn's sparse attention has no attention_dropout, got {self.attention_dropout}")
            return forward(self, *args, **kwargs)
        except Unservable as refusal:
            if not getattr(self, OPTIONAL, False) or KEYWORD in kwargs:
                raise
            warn(f"{refusal.args[0]}. The stock attention runs instead, in memory that grows as queries × keys")
        return stock(self, *args, **kwargs)

    vars(wrapped)["gives_indexer_losses"] = True
    return wrapped
