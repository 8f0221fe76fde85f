"""Workloads for `kernels benchmark`, which loads this file alone. compare.py has the full benchmark."""

import torch
from kernels.benchmark import Benchmark
from torch import Tensor

TOPK = 2048


class Dsa(Benchmark):
    """V3.2's widths in bf16. Results are verified against the package's two steps, or its PyTorch reference."""

    seed = 0

    def make_indexer_inputs(self, queries: int, keys: int) -> None:
        with torch.device(self.device):
            q, k = (torch.randn(*rows, 128, dtype=torch.bfloat16) for rows in ((queries, 64), (keys,)))
            ends = torch.arange(keys - queries, keys) + 1
            self.inputs = [q, k, torch.randn(queries, 64), torch.zeros_like(ends), ends]

    def make_attention_inputs(self, queries: int, keys: int) -> None:
        with torch.device(self.device):
            q, kv = (torch.randn(*rows, 576, dtype=torch.bfloat16) for rows in ((queries, 128), (keys,)))
            self.inputs = [q, kv, torch.rand(queries, keys).topk(TOPK).indices.int()]

    def attend(self, device: str) -> Tensor:
        return self.kernel.sparse_attention(*(x.to(device) for x in self.inputs), value_dim=512).to(self.device)

    def setup_indexer(self) -> None:
        self.make_indexer_inputs(4096, 32768)

    def benchmark_indexer(self) -> None:
        self.out = self.kernel.indexer_topk(*self.inputs, TOPK)

    def verify_indexer(self) -> Tensor:
        return self.kernel.topk_indices(self.kernel.indexer_logits(*self.inputs), TOPK)

    def setup_training(self) -> None:
        self.make_attention_inputs(4096, 32768)
        self.leaves = [x.requires_grad_() for x in self.inputs[:2]]

    def benchmark_training(self) -> None:
        o = self.attend(self.device)
        torch.autograd.grad(o, self.leaves, o)

    def setup_decode(self) -> None:
        self.make_attention_inputs(16, 131072)

    def benchmark_decode(self) -> None:
        self.out = self.attend(self.device)

    def verify_decode(self) -> Tensor:
        return self.attend("cpu")
