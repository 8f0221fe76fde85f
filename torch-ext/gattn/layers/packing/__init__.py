"""Packed batches: several documents in a row, each of which must give what it gives alone."""

from typing import Any

from torch import nn

from ..swaps import is_wrapped


def add_document_offsets(
    module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The pre-hook of a text model with a delta rule. A pickle keeps it and those layers' hooks, but not `forward.py`.

    So in a model that came from one, this prepares the inputs in that wrapper's place.
    """
    if is_wrapped(module):
        return args, kwargs
    from .forward import keep_documents_apart

    prepared: dict[str, Any] = {}
    keep_documents_apart(module, prepared.update, args, kwargs, may_join_rows=False)
    return (), prepared
