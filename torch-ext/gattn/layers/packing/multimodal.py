"""What `kernelize` runs around a multimodal model's forward, which reads a batch before its text model does."""

import inspect
from typing import Any

from torch import Tensor

from ..calls import Forward, Inputs, rename_past_key_values
from .cache import continue_last_document
from .documents import find_layout
from .forward import ONLY_EMBEDS, has_only_embeds, tokens_of
from .offsets import given_offsets

IMAGE_INPUTS = ("pixel_values", "pixel_values_videos", "image_grid_thw", "video_grid_thw")


def pass_documents_to_text_model(model: Any, forward: Forward, args: tuple[Any, ...], kwargs: Inputs) -> Any:
    names = list(inspect.signature(type(model).forward).parameters)[1 : 1 + len(args)] if args else []
    inputs = dict(**dict(zip(names, args, strict=True)), **kwargs)
    tokens = tokens_of(inputs)
    if tokens is None or tokens.numel() == 0:
        return forward(**inputs)
    rename_past_key_values(inputs)
    if (offsets := given_offsets(inputs, tokens.device)) is not None:
        inputs.pop("cu_seqlens", None)  # the vision tower would take them for its images' offsets
        inputs |= {"cu_seq_lens_q": offsets, ONLY_EMBEDS: has_only_embeds(inputs)}
    if hasattr(model, "compute_3d_position_ids"):
        if inputs.get("position_ids") is None:
            # After a packed call, the model would count on from the cache's length, not from the last document's.
            continued = continue_last_document(model.config.get_text_config(), inputs.get("cache"), tokens, inputs)
            inputs["position_ids"] = continued.get("position_ids")
        else:
            _check_image_positions(tokens, inputs)
    return forward(**inputs)


def _check_image_positions(tokens: Tensor, inputs: Inputs) -> None:
    """Given any positions, the model makes none in three axes, which each document's images would get alone."""
    has_images = bool(inputs.get("mm_encoder_outputs")) or any(inputs.get(name) is not None for name in IMAGE_INPUTS)
    if has_images and inputs["position_ids"].ndim < 3 and tokens.shape[1] > 1:
        layout = find_layout(tokens, inputs, inputs.get("cache"))
        if layout is not None and layout.documents is not None and not layout.documents.is_one_a_row:
            raise ValueError(
                "packed documents with images need positions in three axes, got position_ids [B, T]: "
                "pass [3, B, T] or [4, B, T], or pass none and mark the documents with cu_seq_lens_q"
            )
