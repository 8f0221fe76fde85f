"""Workloads for `kernels benchmark`, which loads this file alone. compare.py has the full benchmark."""

import torch
from kernels.benchmark import Benchmark
from torch import Tensor


class Kda(Benchmark):
    """32 heads of 128 in bf16. Results are verified against the package's other form, or its PyTorch reference."""

    seed = 0

    def make_inputs(self, batch: int, length: int) -> None:
        shape = (batch, length, 32, 128)
        q, k, v, raw = (torch.randn(shape, device=self.device) for _ in range(4))
        g = -torch.logspace(-4, 0, 128, device=self.device) * raw.sigmoid()
        beta = torch.rand(shape[:3], device=self.device)
        self.inputs = [q.bfloat16(), k.bfloat16(), v.bfloat16(), g, beta.bfloat16()]
        self.state = torch.randn(batch, 32, 128, 128, device=self.device)

    def run(self, op: str, device: str) -> Tensor:
        *inputs, state = (x.to(device) for x in (*self.inputs, self.state))
        options = {"initial_state": state, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
        return getattr(self.kernel, op)(*inputs, **options)[0].to(self.device)

    def setup_forward(self) -> None:
        self.make_inputs(1, 8192)

    def benchmark_forward(self) -> None:
        self.out = self.run("chunk_kda", self.device)

    def verify_forward(self) -> Tensor:
        return self.run("fused_recurrent_kda", self.device)

    def setup_training(self) -> None:
        self.make_inputs(1, 8192)
        self.inputs = [x.requires_grad_() for x in self.inputs]

    def benchmark_training(self) -> None:
        o = self.run("chunk_kda", self.device)
        torch.autograd.grad(o, self.inputs, o)

    def setup_decode(self) -> None:
        self.make_inputs(16, 1)

    def benchmark_decode(self) -> None:
        self.out = self.run("fused_recurrent_kda", self.device)

    def verify_decode(self) -> Tensor:
        return self.run("fused_recurrent_kda", "cpu")
