"""What `kernelize` runs around a multimodal model's forward, which reads a batch before its text model does."""

import inspect
from typing import Any

from ..calls import Forward, Inputs, rename_past_key_values
from ..parallel.sharding import drop_guard, is_sharded
from .cache import continue_last_document
from .forward import IMAGES_LACK_AXES, ONLY_EMBEDS, has_only_embeds, tokens_of
from .offsets import given_offsets

IMAGE_INPUTS = ("pixel_values", "pixel_values_videos", "image_grid_thw", "video_grid_thw")
# The positions that a multimodal model makes up for a shard would start anew on each rank.
LACKS_POSITIONS = "gattn_lacks_positions"


def pass_documents_to_text_model(model: Any, forward: Forward, args: tuple[Any, ...], kwargs: Inputs) -> Any:
    names = list(inspect.signature(type(model).forward).parameters)[1 : 1 + len(args)] if args else []
    inputs = dict(**dict(zip(names, args, strict=True)), **kwargs)
    tokens = tokens_of(inputs)
    if tokens is None or tokens.numel() == 0:
        return forward(**inputs)
    rename_past_key_values(inputs)
    if is_sharded(inputs):
        refuse_images(inputs)
        drop_guard(inputs)
        given = {LACKS_POSITIONS: inputs.get("position_ids") is None, ONLY_EMBEDS: has_only_embeds(inputs)}
        return forward(**inputs, **given)
    if (offsets := given_offsets(inputs, tokens.device)) is not None:
        inputs.pop("cu_seqlens", None)  # the vision tower would take them for its images' offsets
        inputs |= {"cu_seq_lens_q": offsets, ONLY_EMBEDS: has_only_embeds(inputs)}
    if hasattr(model, "compute_3d_position_ids"):
        if inputs.get("position_ids") is None:
            # After a packed call, the model would count on from the cache's length, not from the last document's.
            continued = continue_last_document(model.config.get_text_config(), inputs.get("cache"), tokens, inputs)
            inputs["position_ids"] = continued.get("position_ids")
        elif inputs["position_ids"].ndim < 3 and _has_images(inputs):
            inputs[IMAGES_LACK_AXES] = True
    return forward(**inputs)


def refuse_images(inputs: Inputs) -> None:
    if _has_images(inputs):
        raise ValueError(
            "context parallelism takes no images or videos, whose tokens may lie on several ranks: "
            "pass the whole batch's inputs_embeds and position_ids"
        )


def _has_images(inputs: Inputs) -> bool:
    return bool(inputs.get("mm_encoder_outputs")) or any(inputs.get(name) is not None for name in IMAGE_INPUTS)
