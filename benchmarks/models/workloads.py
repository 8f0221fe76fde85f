"""The fixed cases and their models. Add cases, but never drop, shrink or reshape one."""

from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

Step = Literal["prefill", "training", "decode", "static decode", "graph decode"]


class Case(NamedTuple):
    model: str
    timed: Step
    tokens: int

    @property
    def name(self) -> str:
        return f"{self.model}, {self.timed}, {self.tokens:,}"


DENSE = {"mlp_layer_types": ["dense"]}
INDEXED = DENSE | {"layer_types": ["indexed_attention"], "indexer_types": ["full"]}
SETTINGS: dict[str, dict[str, Any]] = {
    "deepseek_v32": DENSE,
    "glm_moe_dsa": INDEXED,
    "hy_v4": INDEXED,
    "glm5_next": INDEXED,
    # It has no dense MLP.
    "deepseek_v4": {"layer_types": ["compressed_sparse_attention"], "mlp_layer_types": ["moe"], "n_routed_experts": 8},
}
CURVE = tuple(Case("deepseek_v32", "prefill", 2**power) for power in range(11, 18))
DECODING: tuple[Step, ...] = ("decode", "static decode", "graph decode")
DECODE = tuple(Case("deepseek_v32", step, tokens) for tokens in (2048, 32768) for step in DECODING)
LONG = (
    *CURVE,
    *(Case("deepseek_v32", "training", tokens) for tokens in (4096, 32768)),
    *(Case(model, "prefill", 8192) for model in SETTINGS if model != "deepseek_v32"),
)
CONTENDERS = ("gattn", "stock")


def stock_model(name: str) -> Any:
    """Default widths, one layer, random bf16 weights and no LM head."""
    from transformers import AutoConfig, AutoModel

    settings = SETTINGS[name] | {"vocab_size": 1024, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = AutoConfig.for_model("glm5_next_text" if name == "glm5_next" else name, num_hidden_layers=1, **settings)
    torch.manual_seed(0)
    with torch.device("cuda"):
        return AutoModel.from_config(config, dtype=torch.bfloat16).eval()


def tokens(length: int) -> Tensor:
    return torch.randint(3, 1024, (1, length), generator=torch.Generator().manual_seed(length)).cuda()
