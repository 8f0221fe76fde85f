"""What packing costs a training step: DeepSeek V4 against one long document, and offsets that are padded."""

import itertools
import random
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gdn.model_rows import hidden_states, seeded, stock_block
from gdn.workloads import BLOCK
from kda import workloads as kda
from models.workloads import tokens
from package import load_gattn
from report import figure, run_command, table
from timing import peak_memory, replay_time, wall_time

LENGTH = 8192
EVEN_BATCHES = {"8 × 1,024": (8, 0), "8 × 1,024 and 1,000 empty": (8, 1000), "1,024 × 8": (1024, 0)}
V4_LAYERS = ["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"]


def offsets(documents: int, empty: int = 0, even: bool = False) -> Tensor:
    cuts = (
        range(0, LENGTH, LENGTH // documents)[1:] if even else random.Random(0).sample(range(1, LENGTH), documents - 1)
    )
    return torch.tensor([0, *sorted(cuts), *[LENGTH] * (1 + empty)], dtype=torch.int32, device="cuda")


def deepseek_v4() -> Any:
    """Default widths, four layers with eight experts, random bf16 weights and no LM head."""
    from transformers import AutoConfig, AutoModel

    layers = {"layer_types": [*V4_LAYERS, V4_LAYERS[1]], "mlp_layer_types": ["moe"] * 4, "n_routed_experts": 8}
    config = AutoConfig.for_model("deepseek_v4", num_hidden_layers=4, vocab_size=1024, **layers)
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = AutoModel.from_config(config, dtype=torch.bfloat16).train()
    load_gattn().kernelize(model)
    return model


def model_table() -> str:
    model, ids = deepseek_v4(), tokens(LENGTH)

    def step(**packing: Tensor) -> None:
        model.zero_grad()
        model(ids, use_cache=False, **packing).last_hidden_state.float().square().mean().backward()

    positions = torch.cat([torch.arange(length) for length in offsets(8).diff().tolist()])[None].cuda()
    batches = {
        "One document": {},
        **{f"{count} documents, by offsets": {"cu_seq_lens_q": offsets(count)} for count in (2, 8, 200)},
        "8 documents and 1,000 empty ones": {"cu_seq_lens_q": offsets(8, 1000)},
        "8 documents, by positions": {"position_ids": positions},
    }
    calls = {name: partial(step, **packing) for name, packing in batches.items()}
    costs = {name: (wall_time(call, 1, rounds=5), peak_memory(call)[0] / 1024) for name, call in calls.items()}
    one = costs["One document"][0]
    rows = [[name, figure(ms), f"{ms / one:.2f}", figure(gib)] for name, (ms, gib) in costs.items()]
    return table(["`deepseek_v4`, 8,192 tokens", "ms", "Over one document", "GiB"], rows)


def block_table() -> str:
    """The convolution has no bound on its number of documents, so this shows what it adds."""
    block, x = seeded(stock_block).train(), hidden_states(LENGTH).requires_grad_()
    load_gattn().kernelize(block)

    def step(cu_seqlens: Tensor) -> None:
        torch.autograd.grad(block(x, cu_seq_lens_q=cu_seqlens), [x, *block.parameters()], x.detach())

    calls = {name: partial(step, offsets(*counts, even=True)) for name, counts in EVEN_BATCHES.items()}
    rows = [[name, figure(wall_time(call, 10)), figure(peak_memory(call)[1])] for name, call in calls.items()]
    return table([BLOCK, "ms", "Extra MiB"], rows)


def op_table() -> str:
    def costs(case: kda.Case, cu_seqlens: Tensor) -> tuple[float, float, float]:
        inputs = {name: x.requires_grad_() for name, x in kda.delta_inputs(case).items() if torch.is_tensor(x)}
        op, do = getattr(load_gattn(), f"chunk_{case.family}"), torch.randn_like(inputs["v"])

        def step() -> None:
            o, _ = op(**inputs, cu_seqlens=cu_seqlens, use_qk_l2norm_in_kernel=True)
            torch.autograd.grad(o, list(inputs.values()), do)

        return wall_time(step, 20), replay_time(step, 2), peak_memory(step)[1]

    rows = [
        [f"`chunk_{case.family}`, {name}", *map(figure, costs(case, offsets(*counts, even=True)))]
        for case, (name, counts) in itertools.product((kda.CHUNK_CASES[0], kda.COMBA_CASES[0]), EVEN_BATCHES.items())
    ]
    return table(["32 heads, no states", "Eager, ms", "In a CUDA graph, ms", "Extra MiB"], rows)


def tables() -> list[str]:
    return [op_table(), block_table(), model_table()]


if __name__ == "__main__":
    run_command(__doc__, "packing", tables)
