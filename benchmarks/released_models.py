"""Released models at their real widths, with few layers and experts, random bf16 weights and a small vocabulary."""

import copy
from typing import Any

import torch

YARN = {"type": "yarn", "beta_fast": 32, "beta_slow": 1}
# Where the public configs differ from transformers' defaults. V3.2 has dense MLPs only.
SETTINGS: dict[str, dict[str, Any]] = {
    "qwen3_5_text": {},
    "kimi_linear": {
        "linear_attn_config": {
            "kda_layers": [1, 2, 3, 5, 6, 7],
            "full_attn_layers": [4, 8],
            "num_heads": 32,
            "head_dim": 128,
            "short_conv_kernel_size": 4,
        },
        "num_experts": 32,
    },
    "deepseek_v32": {
        "first_k_dense_replace": 61,
        "rope_scaling": YARN
        | {"factor": 40, "original_max_position_embeddings": 4096, "mscale": 1.0, "mscale_all_dim": 1.0},
    },
    "deepseek_v4": {
        "compress_ratios": [0, 4, 128, 4, 128],
        "num_hash_layers": 1,
        "n_routed_experts": 8,
        "rope_scaling": YARN | {"factor": 16, "original_max_position_embeddings": 65536},
    },
}


def released_model(name: str, layers: int, device: str = "cuda") -> Any:
    """The vocabulary is small so that the LM head hides nothing."""
    from transformers import AutoConfig, AutoModelForCausalLM

    vocabulary = {"vocab_size": 1024, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = AutoConfig.for_model(name, num_hidden_layers=layers, **copy.deepcopy(SETTINGS[name]), **vocabulary)
    torch.manual_seed(0)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        for key, experts in model.named_buffers():
            if key.endswith("tid2eid"):  # V4's hash routing starts as zeros, which send every token to one expert
                experts[:] = (torch.arange(len(experts))[:, None] + torch.arange(experts.shape[1])) % 8
    return model.eval()
