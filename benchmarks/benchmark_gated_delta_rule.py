"""Workloads for `kernels benchmark`, which loads this file alone. compare.py has the full benchmark."""

import torch
from kernels.benchmark import Benchmark
from torch import Tensor


class GatedDeltaRule(Benchmark):
    """8,192 tokens and 32 heads of 128 in bf16. The result is verified against the package's other form."""

    seed = 0

    def setup(self) -> None:
        self.inputs = {name: torch.randn(1, 8192, 32, 128, device=self.device).bfloat16() for name in "qkv"}
        gate, beta = torch.rand(2, 1, 8192, 32, device=self.device)
        self.inputs |= {"g": -gate / 50, "beta": beta}

    def benchmark_forward(self) -> None:
        self.out = self.kernel.chunk_gated_delta_rule(**self.inputs, use_qk_l2norm_in_kernel=True)[0]

    def verify_forward(self) -> Tensor:
        return self.kernel.fused_recurrent_gated_delta_rule(**self.inputs, use_qk_l2norm_in_kernel=True)[0]

    def benchmark_training(self) -> None:
        leaves = {name: x.detach().requires_grad_() for name, x in self.inputs.items()}
        o = self.kernel.chunk_gated_delta_rule(**leaves, use_qk_l2norm_in_kernel=True)[0]
        torch.autograd.grad(o, list(leaves.values()), o)
