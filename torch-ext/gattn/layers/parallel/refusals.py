"""The calls and the models that context parallelism can't serve. Ranks that agree on a call all raise alike."""

from typing import Any

from torch.nn.functional import pad

from ..calls import Inputs, is_2d, is_causal
from ..packing.documents import Documents
from ..packing.refusals import adds_neftune_noise, has_activated_lora

IGNORED = -100  # the label of a token that is not predicted
# These kinds of RoPE choose their frequencies by the largest position, which differs between ranks.
DYNAMIC_ROPES = ("dynamic", "longrope")
HEAD_REFUSAL = "_gattn_head_refusal"  # on a text model: why the head that is put on it can't take a shard


def check_shardable(inputs: Inputs) -> None:
    if inputs.get("cache") is not None or inputs.get("past_key_values") is not None:
        raise ValueError("context parallelism takes no cache: it is for training and scoring, not for generation")
    if inputs.get("attention_mask") is not None and not is_2d(inputs["attention_mask"]):
        raise ValueError(
            "context parallelism takes an attention_mask [B, T] or None: "
            "mark packed documents with cu_seq_lens_q, or with position_ids that restart"
        )
    if not isinstance(kept := inputs.get("logits_to_keep", 0), int) or kept:
        raise ValueError("context parallelism takes no logits_to_keep, which each rank would apply to its own tokens")
    if inputs.get("ignore_index", IGNORED) != IGNORED:
        raise ValueError(f"context parallelism takes no ignore_index but {IGNORED}, got {inputs['ignore_index']}")


def check_no_holes(documents: Documents) -> None:
    if (documents.real & ~documents.first & ~pad(documents.real, (1, -1))).any():
        raise ValueError("context parallelism takes padding only before and after a document, got some inside one")


def check_settings(model: Any, inputs: Inputs) -> None:
    config = model.config
    if refusal := getattr(model, HEAD_REFUSAL, None):
        raise ValueError(f"context parallelism {refusal}")
    if not is_causal(config, inputs):
        raise ValueError("context parallelism needs a causal model, got is_causal=False")
    has_router_loss = hasattr(config, "router_aux_loss_coef")
    if has_router_loss and inputs.get("output_router_logits", getattr(config, "output_router_logits", False)):
        raise ValueError(
            "context parallelism takes no output_router_logits: the routers' loss would balance each rank's tokens "
            "apart. Turn it off, in TRL with router_aux_loss_coef=0"
        )
    for module in model.modules():
        if any(kind in str(vars(module).get("rope_type")) for kind in DYNAMIC_ROPES):
            raise ValueError(
                f"context parallelism takes no RoPE of type {module.rope_type}, which depends on the length"
            )
    if adds_neftune_noise(model):
        raise ValueError("context parallelism takes no neftune_noise_alpha: the noise would scale with the shard")
    if has_activated_lora(model):
        raise ValueError("context parallelism takes no activated LoRA: each rank would search its own tokens")
