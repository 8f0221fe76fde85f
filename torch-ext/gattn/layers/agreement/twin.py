"""A model's twin: the same classes and options, with small sizes, few layers and random fp32 weights, on the CPU."""

import copy
import importlib
from typing import Any

import torch
from torch import nn

from ...ops.utils.private import replace_weight

# Sizes differ from each other, so that a confusion of two shows. Attention heads keep their width, as RoPE's options
# depend on it.
SETTINGS = {
    "vocab_size": 160,
    "pad_token_id": None,
    "hidden_size": 40,
    "intermediate_size": 8,
    "moe_intermediate_size": 8,
    "shared_experts_intermediate_size": 8,
    "shared_expert_intermediate_size": 8,
    "num_local_experts": 4,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "num_attention_heads": 4,
    "q_lora_rank": 24,
    "kv_lora_rank": 32,
    "o_groups": 2,
    "o_lora_rank": 12,
    "linear_num_heads": 3,
    "linear_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
    "hc_lowrank": 12,
    "ngram_vocab_size_base": 50,
    # Keys are dropped well within the probe's length. Many heads make zero scores, which would tie, rare.
    "index_topk": 6,
    "index_n_heads": 20,
    "index_kpool": 2,
    "indexer_budget": 6,
    "indexer_n_heads": 20,
    "indexer_compress_ratio": 2,
    "sliding_window": 5,
    # At their real values, a misplaced epsilon or one Sinkhorn iteration more would not show.
    "rms_norm_eps": 0.01,
    "hc_eps": 0.05,
    "hc_sinkhorn_iters": 3,
    # The layers check these on each call.
    "attention_dropout": 0.0,
    "output_attentions": False,
    "return_dict": True,
}
# What a default config lacks to make a model that has every kind of layer.
PLE_LAYER = {"ple_layer_ids": [1], "eos_token_id": 0}
QSA_INDEXER = {
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 256,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
}
COMPLETIONS = {"qwen4_moe": PLE_LAYER, "qwen4_exp": PLE_LAYER | QSA_INDEXER}
# The lists in a config that name some layers, each with the number that it gives the first layer.
LAYER_NUMBERS = {"mlp_only_layers": 0, "ple_layer_ids": 1}


def modeling_module(model_type: str) -> Any:
    return importlib.import_module(f"transformers.models.{model_type}.modeling_{model_type}")


def default_config(model_type: str) -> Any:
    from transformers import AutoConfig

    completion = {"text_config": copy.deepcopy(COMPLETIONS[model_type])} if model_type in COMPLETIONS else {}
    return AutoConfig.for_model(model_type, **completion).get_text_config()


def text_configs(model: nn.Module, model_type: str) -> list[Any]:
    """The text configs of the outermost modules that have one. A submodule may have none."""
    config = vars(model).get("config")
    if type(config).__module__.startswith(f"transformers.models.{model_type}."):
        text_config = config.get_text_config()  # type: ignore[union-attr]
        return [text_config] if hasattr(text_config, "layer_types") else []
    return [config for child in model.children() for config in text_configs(child, model_type)]


def build_twin(model_type: str, config: Any) -> Any:
    """The text model, with no head. It draws from the global generator, as any module's constructor does."""
    text_model = getattr(modeling_module(model_type), type(config).__name__.removesuffix("Config") + "Model")
    twin, generator = text_model(_shrunk(config)), torch.Generator().manual_seed(0)
    for module in twin.modules():
        for name, x in module.state_dict(keep_vars=True).items():
            if "." not in name and x.is_floating_point():
                replace_weight(module, name, _random_like(name, x, generator))
    return twin.float().eval()


def _random_like(name: str, x: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Nothing stays zero or one, which would hide a term. Matrices keep their inputs' variance."""
    normal = torch.randn(x.shape, generator=generator, dtype=torch.float32)
    if x.ndim > 1:
        return normal * x.shape[-1] ** -0.5
    return 1 + 0.3 * normal if name.endswith(("weight", "scale")) else normal


def _shrunk(config: Any) -> Any:
    config = copy.deepcopy(config)
    overrides: list[dict[str, Any]] = [{} for _ in range(config.num_hidden_layers)]
    for layer, values in config.to_dict().get("per_layer_config", {}).items():
        overrides[int(layer)] = {
            name: x for name, x in values.items() if name not in (*SETTINGS, "num_key_value_heads")
        }
    config.per_layer_config = None
    kept = _keep_one_layer_of_each_kind(config, overrides)

    if config.num_key_value_heads > 1:
        config.num_key_value_heads = SETTINGS["num_attention_heads"]
    for name, value in SETTINGS.items():
        if getattr(config, name, None) is not None:
            setattr(config, name, value)
    if getattr(config, "ple_layer_ids", None):
        config.eos_token_id, config.heads_per_ngram = 0, 2
        config.ple_embed_dim = 6 * config.heads_per_ngram * (config.ngram_size - 1)
    if hasattr(config, "compress_rates"):
        config.compress_rates = {kind: 2 + i for i, kind in enumerate(sorted(config.compress_rates))}
    if any(overrides):
        config.per_layer_config = {new: overrides[old] for new, old in enumerate(kept)}
    # If the tail is not always selected, an early query has no key. SDPA then gives zeros, as gattn does, and eager
    # attends to all keys.
    if config._attn_implementation != "sdpa":
        config._attn_implementation = "eager" if getattr(config, "index_kpool_always_select_tail", True) else "sdpa"
    config._experts_implementation = "eager"
    return config


def _keep_one_layer_of_each_kind(config: Any, overrides: list[dict[str, Any]]) -> list[int]:
    """Layers are of a kind if the config's lists say the same of them. Returns the old numbers of those kept."""
    count = config.num_hidden_layers
    lists = {name: x for name, x in vars(config).items() if isinstance(x, list | tuple) and len(x) == count}
    for name in ("architectures", "eos_token_id", "mtp_layer_types", *LAYER_NUMBERS):
        lists.pop(name, None)
    named = {name: getattr(config, name) for name in LAYER_NUMBERS if getattr(config, name, None)}
    sources = lists.pop("kv_source_layers", range(count))  # the layer whose latents each one reads
    first_of_kind: dict[str, int] = {}
    for layer in range(count):
        kind = [overrides[layer], sources[layer] == layer, *(x[layer] for x in lists.values())]
        kind += [layer + LAYER_NUMBERS[name] in numbers for name, numbers in named.items()]
        first_of_kind.setdefault(repr(kind), layer)
    needed = set(first_of_kind.values())
    # A layer that reuses top-k indices needs the last earlier layer that computes them.
    indexer_layers = [layer for layer, kind in enumerate(lists.get("indexer_types", ())) if kind != "shared"]
    needed |= {max((earlier for earlier in indexer_layers if earlier <= layer), default=layer) for layer in needed}
    kept = sorted(needed | {sources[layer] for layer in needed})

    config.num_hidden_layers = len(kept)
    for name, x in lists.items():
        setattr(config, name, [x[layer] for layer in kept])
    for name, numbers in named.items():
        first = LAYER_NUMBERS[name]
        setattr(config, name, [new + first for new, old in enumerate(kept) if old + first in numbers])
    if hasattr(config, "kv_source_layers"):
        config.kv_source_layers = [kept.index(sources[layer]) for layer in kept]
    return kept
