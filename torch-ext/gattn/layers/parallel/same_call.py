"""The check that all ranks were called alike. Ranks that were not would hang in a later collective, or mix batches."""

from typing import Any

import torch
from torch import Tensor

from ...ops.cp.gather import gather
from ..calls import Inputs
from ..dsa.losses import KEYWORD, is_dense
from ..packing.offsets import given_offsets
from .batch import checksum


def check_ranks_agree(tokens: Tensor, inputs: Inputs, context: Any, group: Any) -> None:
    """One small all-gather, and a sync. Every rank raises the same error."""
    whole, offsets = getattr(context, "_whole", None), None
    if whole is None:
        offsets = given_offsets(inputs, tokens.device)
    numbers = {
        "the number of rows": tokens.shape[0],
        "the length of their shards": tokens.shape[1],
        "the length of the whole batch": whole.partition.row_length if whole else 0,
        **{f"the size of {name}": _size(inputs.get(name)) for name in ("attention_mask", "position_ids")},
        "whether gradients are enabled": torch.is_grad_enabled(),
        "whether they are inside gattn.indexer_losses": (KEYWORD in inputs) + is_dense(inputs),
    }
    checksums = {
        "the layout": whole and whole.partition.layout,
        "the documents' lengths": whole.bounds if whole else None if offsets is None else offsets.tolist(),
        "the batch's length or tokens": whole and whole.checksum,
    }
    own = torch.tensor([*numbers.values(), *map(checksum, checksums.values())], device=tokens.device)
    for what, values in zip([*numbers, *checksums], gather(own, group.group_name).T.tolist(), strict=True):
        if len(set(values)) > 1:
            raise ValueError(
                f"the ranks disagree on {what}{f', with {values}' if what in numbers else ''}: each must get its shard "
                "of the same batch. Under accelerate, pad that to a multiple of 2 · cp_size"
            )


def _size(x: Any) -> int:
    return x.numel() if isinstance(x, Tensor) else 0
