"""`shard_batch`: from a whole batch to one rank's keyword arguments."""

import zlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...ops.cp.context import WholeBatch, context_of
from ...ops.cp.partition import Partition, checked_group, count_runs
from ..calls import Inputs
from ..packing.documents import FOREIGN_KEYWORDS, Documents, find_layout, padding_mask, real_tokens_of
from ..packing.forward import PACKING_KEYWORDS, tokens_of
from ..packing.multimodal import refuse_images
from ..packing.offsets import given_offsets
from .refusals import IGNORED, check_no_holes, check_shardable
from .sharding import Sharding, StockModelGuard

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


def shard_batch(batch: Mapping[str, Any], group: "ProcessGroup | None", *, layout: str = "contiguous") -> Inputs:
    """This rank's keyword arguments for a kernelized model, from the whole batch. It runs no collective, but syncs.

        loss = model(**gattn.shard_batch(batch, group, layout="zigzag")).loss

    Summed over the ranks, the loss and the gradients are those of the whole batch in one process.

    Args:
        batch: the model's keyword arguments, the same on every rank. It may be padded or packed, and is not changed.
        group: the P ranks that share the batch, or None for all.
        layout: as for `build_cp_context`. Each row is sharded in that way, once padded to a multiple of P or 2 P.

    Returns:
        The shard [B, T / P, ...] of each tensor that has a value for each token, and a `cp_context`. With labels, also
        `shift_labels`, and the whole batch's `num_items_in_batch` unless it had one. Its `cache` makes a model that is
        not kernelized raise.
    """
    if not isinstance(batch, Mapping):
        raise TypeError(f"batch must be a mapping of the model's keyword arguments, got {type(batch).__name__}")
    group = checked_group(group)
    runs, inputs = count_runs(group.size(), layout), {name: x for name, x in batch.items() if x is not None}
    tokens = _checked_tokens(inputs)
    documents, (rows, length) = documents_of(tokens, inputs), tokens.shape[:2]
    counts_labels = "num_items_in_batch" not in inputs
    inputs |= _shifted_labels(inputs)
    inputs = {name: x for name, x in inputs.items() if name not in (*PACKING_KEYWORDS, *FOREIGN_KEYWORDS)}

    partition = Partition(group.rank(), group.size(), layout, rows, row_length=length + -length % runs)
    sharding, added = Sharding(partition, group, tokens.device), partition.row_length - length

    def shard_of(x: Tensor, padding: int = 0) -> Tensor:
        x = F.pad(x.to(tokens.device), (0, 0) * (x.ndim - 2) + (0, added), value=padding)
        return sharding.own_in_rows(x)

    inputs.pop("attention_mask", None)
    if added or not documents.real.all():
        inputs["attention_mask"] = documents.real
    for name, x in inputs.items():
        if name == "position_ids":  # any axes come first
            inputs[name] = sharding.own_positions(F.pad(x.to(tokens.device), (0, added)))
        elif isinstance(x, Tensor) and x.shape[:2] == (rows, length):
            inputs[name] = shard_of(x, IGNORED if name.endswith("labels") else 0)

    bounds = tuple(bound + bound // length * added for bound in bounds_of(documents))
    identity = tokens.shape if tokens.is_floating_point() else tokens.tolist()
    whole = WholeBatch(partition, bounds, checksum(identity), counts_labels)
    context = context_of(whole, group, torch.tensor(bounds, device=tokens.device))
    return inputs | {"cp_context": context, "cache": StockModelGuard()}


def _checked_tokens(inputs: Inputs) -> Tensor:
    tokens = tokens_of(inputs)
    if not isinstance(tokens, Tensor):
        raise TypeError(f"batch must have input_ids or inputs_embeds as a tensor, got {type(tokens).__name__}")
    if tokens.ndim != (2 if "input_ids" in inputs else 3) or tokens.numel() == 0:
        raise ValueError(f"batch must have input_ids [B, T] or inputs_embeds [B, T, D], got {list(tokens.shape)}")
    if "cp_context" in inputs:
        raise ValueError("batch has a cp_context, so it is a shard already")
    check_shardable(inputs)
    refuse_images(inputs)
    for name in ("labels", "shift_labels", "attention_mask"):
        if name in inputs and (shape := getattr(inputs[name], "shape", ())) != tokens.shape[:2]:
            raise ValueError(f"{name} must be a tensor of shape [B, T] = {list(tokens.shape[:2])}, got {list(shape)}")
    if "position_ids" in inputs and inputs["position_ids"].shape[-1] != tokens.shape[1]:
        raise ValueError(f"position_ids must have {tokens.shape[1]} in a row, got {list(inputs['position_ids'].shape)}")
    return tokens


def _shifted_labels(inputs: Inputs) -> Inputs:
    """A run's last token predicts one that another rank holds, so the labels are shifted before they are sharded."""
    if "labels" not in inputs and "shift_labels" not in inputs:
        return {}
    shifted = inputs["shift_labels"] if "shift_labels" in inputs else shift_labels(inputs["labels"])
    check_labels_inside_offsets(shifted, inputs)
    count = inputs.get("num_items_in_batch", (shifted != IGNORED).sum())
    return {"shift_labels": shifted, "num_items_in_batch": count}


def shift_labels(labels: Tensor) -> Tensor:
    return F.pad(labels[:, 1:], (0, 1), value=IGNORED)


def check_labels_inside_offsets(shifted: Tensor, inputs: Inputs) -> None:
    """The tokens outside are padding, whose logits differ between a shard and one process."""
    if (offsets := given_offsets(inputs, shifted.device)) is None:
        return
    start, end, flat = int(offsets[0]), int(offsets[-1]), shifted.flatten()
    if (torch.cat([flat[:start], flat[end:]]) != IGNORED).any():
        raise ValueError(
            f"tokens outside the packed offsets, which run from {start} to {end} of {len(flat)}, are padding but "
            f"predict labels: cover them with the offsets, or set those labels to {IGNORED}"
        )


def documents_of(tokens: Tensor, inputs: Inputs) -> Documents:
    """Of a whole batch, packed or not."""
    layout, (rows, length) = find_layout(tokens, inputs, None), tokens.shape[:2]
    if layout is not None and layout.documents is not None:
        documents = layout.documents
    else:
        offsets = torch.arange(rows + 1, device=tokens.device) * length
        mask = padding_mask(inputs.get("attention_mask"), tokens)
        real = tokens.new_ones(rows, length, dtype=torch.bool) if mask is None else mask
        documents = Documents(offsets, real, real_tokens_of(real).first_after(torch.zeros_like(real)))
    check_no_holes(documents)
    return documents


def bounds_of(documents: Documents) -> list[int]:
    """With no empty document. Any tokens outside the offsets make up documents of padding."""
    rows, length = documents.real.shape
    return sorted({*documents.offsets.clamp(0, rows * length).tolist(), *range(0, rows * length + 1, length)})


def checksum(numbers: Any) -> int:
    return zlib.crc32(repr(numbers).encode())
