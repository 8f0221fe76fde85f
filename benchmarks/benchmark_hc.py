"""Workloads for `kernels benchmark`, which loads this file alone. compare.py has the full benchmark."""

import torch
from kernels.benchmark import Benchmark
from torch import Tensor


class HyperConnections(Benchmark):
    """Four bf16 streams of 4,096. The fused op is verified against the package's two separate ones."""

    seed = 0

    def make_inputs(self, tokens: int) -> None:
        with torch.device(self.device):
            y, x = (torch.randn(tokens, *shape, dtype=torch.bfloat16) for shape in ((4096,), (4, 4096)))
            self.mix = [y, x, torch.rand(tokens, 4), torch.randn(tokens, 4, 4).softmax(-1)]
            self.weights = [0.02 * torch.randn(24, 4 * 4096), torch.ones(3), torch.randn(24)]

    def setup_fused(self) -> None:
        self.make_inputs(8192)

    def benchmark_fused(self) -> None:
        self.out = self.kernel.hc_post_pre(*self.mix, *self.weights)[2]

    def verify_fused(self) -> Tensor:
        return self.kernel.hc_pre(self.kernel.hc_post(*self.mix), *self.weights)[1]

    def setup_training(self) -> None:
        self.make_inputs(8192)
        self.leaves = [x.requires_grad_() for x in (*self.mix, *self.weights)]

    def benchmark_training(self) -> None:
        results = self.kernel.hc_post_pre(*self.leaves)
        torch.autograd.grad(results, self.leaves, results)
