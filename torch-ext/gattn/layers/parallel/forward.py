"""What `kernelize` runs around a text model's forward, when the ranks of a group share its batch.

A call is a shard if it has a `cp_context`, or if it runs inside torch's `context_parallel`, as under accelerate. Either
way the ranks first gather the mask and the positions, so that each knows all of the batch's documents.
"""

from typing import Any

import torch
from torch import Tensor

from ...ops.cp.context import WholeBatch, context_of
from ...ops.cp.shard import check_is_context, check_same_boundaries
from ...ops.utils.private import context_parallel_sharding
from ..calls import Forward, Inputs, refuse_op_keywords
from ..dsa.groups import sharded_groups
from ..dsa.window import sharded_window
from ..packing.documents import Documents
from ..packing.forward import (
    ONLY_EMBEDS,
    PACKING_KEYWORDS,
    document_positions,
    has_only_embeds,
    inputs_by_name,
    inputs_in_one_row,
    keep_documents_apart,
    output_in_rows,
    tokens_of,
)
from ..packing.masks import compression_rates, is_dsa_like, packed_counts
from ..packing.multimodal import LACKS_POSITIONS
from ..packing.offsets import given_offsets
from .accelerate import guard_trainer, has_mask_hooks, remove_mask_hooks
from .batch import bounds_of, documents_of
from .loss import note_shard, note_whole_batch
from .refusals import check_settings, check_shardable
from .same_call import check_ranks_agree
from .sharding import SHARD, BatchShard, Sharding, drop_guard, is_sharded, partition_of
from .stock_layers import prepare_layers


def run_text_model(model: Any, forward: Forward, args: tuple[Any, ...], kwargs: Inputs) -> Any:
    if not is_sharded(kwargs):
        if has_mask_hooks(model):
            remove_mask_hooks(model)
        note_whole_batch(model)
        return keep_documents_apart(model, forward, args, kwargs)
    inputs, shape = torch.compiler.disable(_sharded_inputs)(model, inputs_by_name(args, kwargs))
    return output_in_rows(forward(**inputs), shape)


def _sharded_inputs(model: Any, inputs: Inputs) -> tuple[Inputs, torch.Size]:
    """The stock forward's arguments, with the shard as one row, and the shard's shape."""
    if (context := inputs.pop("cp_context", None)) is not None:
        check_is_context(context)
    if inputs.pop(LACKS_POSITIONS, False):
        inputs["position_ids"] = None
    only_embeds = inputs.pop(ONLY_EMBEDS, has_only_embeds(inputs))
    drop_guard(inputs)
    if (tokens := tokens_of(inputs)) is None:
        raise ValueError("a shard needs input_ids or inputs_embeds, got neither")
    check_ranks_agree(tokens, inputs, context, context_parallel_sharding()[0] if context is None else context.group)
    refuse_op_keywords(inputs)
    check_shardable(inputs)
    check_settings(model, inputs)
    if tokens.numel() == 0:
        raise ValueError(f"a shard needs tokens, got {list(tokens.shape)}")
    if only_embeds and context is None:
        raise ValueError(
            "inside context_parallel, inputs_embeds need position_ids. "
            "Prompt tuning passes none, and would put its tokens before each rank's"
        )
    partition, group = partition_of(context, tokens.shape[:2])
    prepare_layers(model, inputs)
    note_shard(model)
    guard_trainer()
    remove_mask_hooks(model)

    sharding = Sharding(partition, group, tokens.device)
    whole = _whole_batch(sharding, inputs, context)
    documents = documents_of(tokens.new_empty(partition.rows, partition.row_length, 0), whole)
    positions = _positions(model.config, documents, whole.get("position_ids"))
    bounds = tuple(bounds_of(documents))
    offsets = torch.tensor(bounds, device=tokens.device)
    layer_context = context_of(WholeBatch(partition, bounds), group, offsets)
    shard = BatchShard(layer_context, partition, documents._replace(offsets=offsets).in_one_row(), context is None)

    inputs = {name: x for name, x in inputs.items() if name not in PACKING_KEYWORDS}
    inputs["position_ids"] = sharding.own_positions(positions)
    inputs |= inputs_in_one_row(inputs) | {"attention_mask": _layer_masks(model.config, shard)}
    return inputs | {"use_cache": False, SHARD: shard}, tokens.shape[:2]


def _whole_batch(sharding: Sharding, inputs: Inputs, context: Any) -> Inputs:
    """The inputs that say where the documents and the padding are. torch shards only those that it is told to."""
    whole, (rows, length), device = dict(inputs), sharding.partition.shard_shape, sharding.tokens.device
    for name in ("attention_mask", "position_ids", "seq_idx"):
        if (x := inputs.get(name)) is None or x.shape[-1] == sharding.partition.row_length:
            continue
        if x.shape[-1] != length:
            raise ValueError(f"{name} must have the shard's {length} tokens in a row, got {list(x.shape)}")
        by_token = x.to(device, torch.int64).expand(*x.shape[:-2], rows, length).movedim((-2, -1), (0, 1))
        whole[name] = sharding.gather_in_rows(by_token).movedim((0, 1), (-2, -1))
    if context is not None:
        if (offsets := given_offsets(inputs, device)) is not None:
            check_same_boundaries(offsets, context)
        whole["cu_seqlens"] = torch.tensor(context._whole.bounds, device=device)
    return whole


def _positions(config: Any, documents: Documents, given: Tensor | None) -> Tensor:
    """The whole batch's, as one process would have them."""
    if given is None and documents.is_one_a_row:
        if config.model_type == "deepseek_v4":
            return (documents.real.cumsum(1) - 1).clamp_min(0)
        return torch.arange(documents.real.shape[1], device=documents.real.device)
    return document_positions(documents, given, past=0) if given is None or is_dsa_like(config) else given


def _layer_masks(config: Any, shard: BatchShard) -> dict[str, Any]:
    """Dense attention needs none, since it reads the shard."""
    if config.model_type == "deepseek_v4":
        groups = {rate: sharded_groups(shard, rate) for rate in compression_rates(config)}
        return {"window": sharded_window(shard, config.sliding_window), "groups": groups}
    masks: dict[str, Any] = dict.fromkeys(["indexed_attention", *config.layer_types])
    if not shard.documents.real.all():
        masks["linear_attention"] = shard.own(shard.documents.real)
    if "indexed_attention" in config.layer_types:
        masks["indexed_attention"] = packed_counts(shard.documents, config.index_group_size)
    return masks
