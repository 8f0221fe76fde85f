"""Take a small DeepSeek V3.2 from dense attention to DSA, in the two stages of its report.

    pip install ".[transformers]" && python examples/dsa_stages.py

Each sequence is some random tokens, and then the same again: predicting the second half takes attention to one far key.
The model first learns that with dense attention, which stands in for a pretrained checkpoint. Then:

1. The dense warm-up trains the indexers alone, to imitate the frozen model's attention over every key.
2. The sparse stage selects the top-k keys, and trains the model and its indexers together.
"""

import argparse
from typing import Any

import torch
from torch import Tensor
from transformers import DeepseekV32Config, DeepseekV32ForCausalLM

import gattn

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
VOCABULARY, HALF, TOPK = 32, 8, 2


def new_model() -> Any:
    config = DeepseekV32Config(
        vocab_size=VOCABULARY,
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=1,
        mlp_layer_types=["dense"],
        num_attention_heads=2,
        num_key_value_heads=2,
        q_lora_rank=32,
        kv_lora_rank=32,
        qk_nope_head_dim=16,
        qk_rope_head_dim=16,
        v_head_dim=16,
        index_n_heads=4,
        index_head_dim=32,
        index_topk=TOPK,
        initializer_range=0.1,
        use_cache=False,
    )
    return DeepseekV32ForCausalLM(config).to(DEVICE)


def draw(batch: int) -> dict[str, Tensor]:
    ids = torch.randint(VOCABULARY, (batch, HALF), device=DEVICE).repeat(1, 2)
    return {"input_ids": ids, "labels": ids.masked_fill(torch.arange(2 * HALF, device=DEVICE) < HALF, -100)}


def train(model: Any, steps: int, *, dense: bool, trains_model: bool, trains_indexers: bool) -> None:
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(".indexer." in name or trains_model)
    optimizer = torch.optim.Adam([x for x in model.parameters() if x.requires_grad], lr=3e-3)
    for _ in range(steps):
        with gattn.indexer_losses(model, dense=dense) as losses:
            loss = model(**draw(32)).loss
        optimizer.zero_grad()
        (loss + sum(losses) if trains_indexers else loss).backward()
        optimizer.step()


@torch.no_grad()
def report(model: Any, stage: str, held_out: dict[str, Tensor]) -> None:
    with gattn.indexer_losses(model, dense=True) as losses:
        dense = model(**held_out).loss
    sparse = model(**held_out).loss
    print(f"{stage}: dense loss {dense:.3f}, top-{TOPK} loss {sparse:.3f}, indexer's KL {sum(losses):.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=200, help="of each stage; default: %(default)s")
    steps = parser.parse_args().steps
    torch.manual_seed(0)
    model, held_out = new_model().train(), draw(128)
    gattn.kernelize(model)

    train(model, steps, dense=True, trains_model=True, trains_indexers=False)
    report(model, "Pretrained", held_out)
    train(model, steps, dense=True, trains_model=False, trains_indexers=True)
    report(model, "After the dense warm-up", held_out)
    train(model, steps, dense=False, trains_model=True, trains_indexers=True)
    report(model, "After the sparse stage", held_out)


if __name__ == "__main__":
    main()
