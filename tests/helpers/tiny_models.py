"""Tiny random-weight transformers models, and what the tests of them share."""

import contextlib
import copy
import importlib.util
import os
import sys
from collections import Counter
from itertools import accumulate
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from helpers.support import DEVICE, gattn

# The gated delta rule's. Those with a multimodal wrapper also have a causal LM of their text model.
GDN_MULTIMODAL = ["qwen3_5", "qwen3_5_moe", "qwen4", "qwen4_moe", "qwen4_exp"]
GDN_MODELS = [*GDN_MULTIMODAL, "qwen3_next", "lara_mini", "olmo_hybrid"]
GDN_DESIGNS = ["qwen3_5", "qwen4_moe", "qwen3_next", "lara_mini", "olmo_hybrid"]  # the others repeat parts of these

# Where these packages are installed, transformers binds them in place of its own code, which is the tests' stock.
with pytest.MonkeyPatch.context() as hiding:
    for package in ("fla", "causal_conv1d"):
        hiding.setitem(sys.modules, package, None)
    from transformers.models.glm5_next import modeling_glm5_next as modeling_glm5_next
    from transformers.models.kimi_linear import modeling_kimi_linear as modeling_kimi_linear

    for model_type in ("bailing_hybrid", *GDN_MODELS):
        if importlib.util.find_spec(f"transformers.models.{model_type}"):  # an older release may lack it
            importlib.import_module(f"transformers.models.{model_type}.modeling_{model_type}")

# What the ops promise for fp32 inputs. Gradients pass through the kernels' rounding twice.
TOLERANCE = 2e-3
GRADIENT_TOLERANCE = 2 * TOLERANCE

HEADS = 2
HEAD_SIZE = 16
VOCABULARY = 128

# Dense MLPs, and an indexer that keeps every key: a top-k choice could flip on a rounding error.
# The weights are large enough for KDA's output to outweigh its norm's epsilon and the residual.
COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 64,
    "initializer_range": 0.1,
    "num_hidden_layers": 2,
    "mlp_layer_types": ["dense", "dense"],
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_heads": HEADS,
    "linear_head_dim": HEAD_SIZE,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "kv_lora_rank": 32,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 16,
    "v_head_dim": 16,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
INDEXER = {"q_lora_rank": 32, "index_topk": 128, "index_head_dim": 32, "index_n_heads": 4}
INDEXED = COMMON | INDEXER | {"layer_types": ["indexed_attention"] * 2}
SHARED_INDICES = {"indexer_types": ["full", "shared"]}
GDN = {
    **{name: COMMON[name] for name in ("vocab_size", "hidden_size", "initializer_range", "num_hidden_layers")},
    **{name: COMMON[name] for name in ("layer_types", "pad_token_id", "bos_token_id", "eos_token_id")},
    "linear_num_key_heads": HEADS,
    "linear_num_value_heads": 2 * HEADS,
    "linear_key_head_dim": HEAD_SIZE,
    "linear_value_head_dim": HEAD_SIZE,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "rms_norm_eps": 1e-4,
}
QWEN = GDN | {"head_dim": 16}
THREE_AXES = {
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 100.0,
        "partial_rotary_factor": 0.75,
        "mrope_section": [2, 2, 2],
    }
}
DENSE_MLP = {"intermediate_size": 64}
# Each token goes to both experts. Of their implementations, this one compiles anywhere.
TWO_EXPERTS = {
    "num_experts": 2,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
    "experts_implementation": "batched_mm",
}
QWEN4 = (
    QWEN
    | THREE_AXES
    | {
        "layer_types": ["linear_attention", "indexed_attention"],
        "hc_count": 2,
        "hc_lowrank": 8,
        "indexer_n_heads": 16,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": 128,
        "indexer_compress_ratio": 2,
    }
)
# Per-layer embeddings of n-grams, which need an end token.
PLE = {
    "ple_layer_ids": [1],
    "ple_embed_dim": 16,
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 50,
    "split_ngram_parts": 1,
    "eos_token_id": 1,
}
CONFIGS = {
    "kimi_linear": COMMON,
    "bailing_hybrid": COMMON | {"head_dim": 16, "num_nextn_predict_layers": 0},
    "glm5_next": COMMON
    | INDEXER
    | {
        "layer_types": ["linear_attention", "indexed_attention"],
        "indexer_types": ["full", "full"],
        "qk_rope_head_dim": 0,
        "index_kpool": 4,
    },
    "deepseek_v32": INDEXED,
    "axk2": INDEXED,
    "glm_moe_dsa": INDEXED | SHARED_INDICES,
    "hy_v4": INDEXED | SHARED_INDICES,
    "hy_v4_vl": INDEXED
    | SHARED_INDICES
    | {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]}},
    "mistral_large4": INDEXED | SHARED_INDICES,
    "dots3_note": INDEXED | {"head_dim": 32, "kv_lora_rank": 48},  # so that its two latents have different scales
    # It has no dense MLP, so each token goes to both experts. Of their implementations, this one compiles anywhere.
    "deepseek_v4": COMMON
    | INDEXER
    | {
        "layer_types": ["sliding_attention", "compressed_sparse_attention"],
        "mlp_layer_types": ["hash_moe", "moe"],
        "n_routed_experts": 2,
        "num_experts_per_tok": 2,
        "experts_implementation": "batched_mm",
        "num_key_value_heads": 1,
        "head_dim": 32,
        "o_groups": 2,
        "o_lora_rank": 16,
        "sliding_window": 4,
    },
    "qwen3_5": QWEN | THREE_AXES | DENSE_MLP,
    "qwen3_5_moe": QWEN | THREE_AXES | TWO_EXPERTS,
    "qwen4": QWEN4 | DENSE_MLP | {"output_gate_type": "sigmoid"},
    "qwen4_moe": QWEN4 | TWO_EXPERTS | PLE,
    "qwen4_exp": QWEN4 | TWO_EXPERTS | PLE | {"output_gate_type": "sigmoid"},
    "qwen3_next": QWEN | DENSE_MLP | TWO_EXPERTS | {"mlp_only_layers": [0]},
    "lara_mini": QWEN
    | TWO_EXPERTS
    | {
        "num_hidden_layers": 3,
        "layer_types": ["linear_attention", "sliding_attention", "full_attention"],
        "sliding_window": 4,
        "tie_word_embeddings": False,
    },
    "olmo_hybrid": GDN | DENSE_MLP | {"linear_value_head_dim": 2 * HEAD_SIZE},
}
TOWER = {"hidden_size": 32, "intermediate_size": 32}
VISION = {
    "glm5_next": TOWER
    | {"depth": 1, "num_heads": 2, "out_hidden_size": COMMON["hidden_size"], "projection_intermediate_size": 32},
    "mistral_large4": TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 28, "patch_size": 14},
    "hy_v4_vl": TOWER
    | {
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "out_hidden_size": COMMON["hidden_size"],
        "patch_size": 2,
        "max_image_size": 8,
    },
}
QWEN_VISION = TOWER | {
    "depth": 1,
    "num_heads": 2,
    "out_hidden_size": COMMON["hidden_size"],
    "patch_size": 2,
    "temporal_patch_size": 1,
    "num_position_embeddings": 16,
}
IMAGE_TOKEN = VOCABULARY - 1
KDA_MODELS = ["kimi_linear", "bailing_hybrid", "glm5_next"]
KDA_PASS = {"causal_conv1d": 3, "chunk_kda": 1, "rms_norm_gated": 1}  # the ops of one layer
HC_MODELS = ["deepseek_v4", "glm5_next", "hy_v4", "hy_v4_vl"]


def tiny_model(name="kimi_linear", dtype=torch.float32, device=DEVICE, multimodal=False, **overrides):
    """`multimodal` puts one of `GDN_MULTIMODAL` in its wrapper."""
    torch.manual_seed(0)
    settings = copy.deepcopy(CONFIGS[name] | overrides)
    if name in VISION:  # They have only a multimodal head.
        config = AutoConfig.for_model(name, text_config=settings, vision_config=dict(VISION[name]))
        model = AutoModelForImageTextToText.from_config(config, dtype=dtype)
    elif multimodal:
        parts = {"text_config": settings, "vision_config": dict(QWEN_VISION), "image_token_id": IMAGE_TOKEN}
        experts = {"experts_implementation": settings.get("experts_implementation")}
        model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(name, **parts, **experts), dtype=dtype)
    else:
        config = AutoConfig.for_model(f"{name}_text" if name in ("dots3_note", *GDN_MULTIMODAL) else name, **settings)
        model = AutoModelForCausalLM.from_config(config, dtype=dtype)
    for key, buffer in model.named_buffers():
        if key.endswith("tid2eid"):  # A checkpoint brings this table of each token's experts.
            buffer[:] = torch.arange(buffer.shape[1])
    if name in GDN_MODELS and device != "meta":
        draw_gdn_weights(model)
    return model.to(device).eval()


@torch.no_grad()
def draw_gdn_weights(model):
    """The state lasts for many tokens, where by default it is gone after one. What starts constant no longer is.

    A first token's q · k may nearly cancel, and the gated norm would magnify its tf32 rounding. So the norm's inputs
    are kept near the root of its epsilon, which OLMo's config can't set.
    """
    for key, x in model.named_parameters():
        if key.endswith("A_log"):
            x.uniform_(-3, 0)
        elif key.endswith("linear_attn.v_proj.weight"):
            x.mul_(0.15)
        elif key.endswith(("linear_attn.norm.weight", "o_norm.weight")):
            x.uniform_(0.5, 1.5)
        elif key.endswith(("dt_bias", "ple.conv1d.weight")):
            x.add_(0.3 * torch.randn_like(x))


def stock_and_kernelized(name="kimi_linear", **options):
    """A model twice, the second with its delta rule's layers."""
    stock, model = tiny_model(name, **options), tiny_model(name, **options)
    gattn.kernelize(model, families=["gdn" if name in GDN_MODELS else "kda"])
    return stock, model


def delta_attention(model):
    layer = model.get_decoder().layers[0]
    return layer.linear_attn if hasattr(layer, "linear_attn") else layer.self_attn


def ops_of(name, steps=0):
    """The calls of ops in a pass through a tiny model with a delta rule, and then in decode steps, op by op."""
    rule, has_ple = "gated_delta_rule" if name in GDN_MODELS else "kda", "ple_layer_ids" in CONFIGS[name]
    first = {"causal_conv1d": 3 + has_ple, f"chunk_{rule}": 1, "rms_norm_gated": 1}
    step = {"causal_conv1d": has_ple, "causal_conv1d_update": 1, f"fused_recurrent_{rule}": 1, "rms_norm_gated": 1}
    return Counter(first) + Counter({op: steps * count for op, count in step.items()})


def mute_attention(*models):
    """With a cache, stock attention doesn't keep packed documents apart, and a cache needs an attention layer."""
    for model in models:
        torch.nn.init.zeros_(model.model.layers[1].self_attn.o_proj.weight)
    return models


def tokens(rows, length, device=DEVICE):
    return torch.randint(2, VOCABULARY, (rows, length), generator=torch.Generator().manual_seed(1)).to(device)


def offsets_of(lengths):
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=DEVICE)


def positions_of(lengths):
    return torch.cat([torch.arange(length, device=DEVICE) for length in lengths])[None]


def logits_one_by_one(model, ids, lengths):
    """What a packed batch should give: each document run alone."""
    documents = [document for document in ids.flatten().split(lengths) if len(document)]
    logits = torch.cat([model(document[None], use_cache=False).logits[0] for document in documents])
    return logits.unflatten(0, ids.shape)


def error(actual, expected):
    assert actual.shape == expected.shape
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


def gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters() if parameter.grad is not None}


def assert_same_gradients(actual, expected, tolerance=GRADIENT_TOLERANCE):
    """Module by module: A_log's gradient is two sums that mostly cancel, with no useful relative error alone."""
    assert expected and actual.keys() == expected.keys()
    for module in {name.rpartition(".")[0] for name in expected}:
        names = [name for name in expected if name.startswith(f"{module}.")]
        size = error(*(torch.cat([each[name].flatten() for name in names]) for each in (actual, expected)))
        assert size < tolerance, f"the gradients of {module} are off by {size:.1e}"


def snapshot(model):
    """Each module's attributes and its class's, by identity, and the same for what its dictionaries hold."""

    def identities(mapping):
        return {key: identities(value) if isinstance(value, dict) else id(value) for key, value in mapping.items()}

    return [(identities(vars(module)), identities(vars(type(module)))) for module in model.modules()]


def without_norms(swapped):
    """What `kernelize` returned, apart from the text model's norms."""
    return {path: layers for path, layers in swapped.items() if layers not in [("RMSNorm",), ("RMSNormPromoting",)]}


def count_op_calls(monkeypatch):
    """A counter, by name, of the ops that gattn's layers call from now on."""
    calls = Counter()

    def watch(module, name):
        op = getattr(module, name)

        def counted(*args, **kwargs):
            calls[name] += 1
            return op(*args, **kwargs)

        monkeypatch.setattr(module, name, counted)

    watch(gattn.layers.delta.kda, "chunk_kda")
    watch(gattn.layers.delta.kda, "fused_recurrent_kda")
    watch(gattn.ops.gated_delta_rule, "chunk_gated_delta_rule")
    watch(gattn.ops.gated_delta_rule, "fused_recurrent_gated_delta_rule")
    watch(gattn.layers.delta.norm, "rms_norm_gated")
    watch(gattn.ops.conv, "causal_conv1d")
    watch(gattn.ops.conv, "causal_conv1d_update")
    for name in ("hc_pre", "hc_post", "hc_post_pre", "hc_head"):
        watch(gattn.layers.hc.connections, name)
    watch(gattn.layers.dsa.selection, "indexer_topk")
    watch(gattn.layers.dsa.attend, "sparse_attention")
    watch(gattn.layers.dsa.attend, "indexer_kl_loss")
    watch(gattn.layers.dsa.forms, "expanded_op")
    watch(gattn.layers.dsa.forms, "warm_up_op")
    return calls


def compiled(model, inductor=DEVICE == "cuda"):
    """Inductor in torch 2.11 fails on a stock indexer's `searchsorted`, and Qwen4's stays stock."""
    inductor = inductor and not any(type(module).__name__.endswith("QSAIndexer") for module in model.modules())
    torch.compiler.reset()
    return torch.compile(model, fullgraph=True, backend="inductor" if inductor else "aot_eager")


@contextlib.contextmanager
def process_group():
    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo"):
        dist.init_process_group("nccl" if DEVICE == "cuda" else "gloo", store=dist.HashStore(), rank=0, world_size=1)
        try:
            yield
        finally:
            dist.destroy_process_group()
