"""Shard one packed batch across GPUs for a training step of a KDA layer, and compare it with the step on one of them.

    pip install . && torchrun --standalone --nproc-per-node 8 examples/context_parallel.py

It uses NCCL, or gloo where there is no GPU. It has never run on several GPUs.
"""

import argparse
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

import gattn


class KdaLayer(nn.Module):
    def __init__(self, heads: int, head_size: int) -> None:
        super().__init__()
        width, self.heads = heads * head_size, heads
        self.to_qkv, self.to_gate, self.to_beta = (nn.Linear(width, size) for size in (3 * width, width, heads))
        self.taps = nn.Parameter(torch.randn(3 * width, 4) / 2)

    def forward(self, x: Tensor, **packing: object) -> Tensor:
        """`packing` is `cu_seqlens` for a whole batch, or `cp_context` for a rank's shard. Nothing else differs."""
        qkv, _ = gattn.causal_conv1d(self.to_qkv(x), self.taps, activation="silu", **packing)
        q, k, v = qkv.unflatten(2, (3, self.heads, -1)).unbind(2)
        g = -F.softplus(self.to_gate(x).float() - 6).view_as(k)
        return gattn.chunk_kda(q, k, v, g, self.to_beta(x).sigmoid(), use_qk_l2norm_in_kernel=True, **packing)[0]


def training_step(layer: KdaLayer, x: Tensor, **packing: object) -> tuple[Tensor, Tensor]:
    """The output, and all the parameters' gradients in one vector. The loss is a sum, so they add across ranks."""
    with torch.autocast("cuda", torch.bfloat16, enabled=x.is_cuda):
        o = layer(x, **packing).float()
    gradients = torch.autograd.grad(o.square().sum(), list(layer.parameters()))
    return o.detach(), torch.cat([gradient.flatten() for gradient in gradients])


def main() -> None:
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, default=4096 if on_gpu else 32, help="a rank; default: %(default)s")
    length = parser.parse_args().tokens
    if "LOCAL_RANK" not in os.environ:
        parser.error(f"start it with torchrun: torchrun --standalone --nproc-per-node 2 {__file__}")
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpu else torch.device("cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpu else "gloo")
    total = dist.get_world_size() * length

    torch.manual_seed(0)  # every rank makes the same layer and batch
    heads, head_size = (8, 128) if on_gpu else (2, 16)
    layer, x = KdaLayer(heads, head_size).to(device), torch.randn(1, total, heads * head_size).to(device)
    cu_seqlens = torch.tensor([0, total // 10, total - total // 5, total], device=device)

    context = gattn.build_cp_context(cu_seqlens, dist.group.WORLD)
    own = slice(dist.get_rank() * length, (dist.get_rank() + 1) * length)
    o, gradients = training_step(layer, x[:, own], cp_context=context)
    dist.all_reduce(gradients)

    whole_o, whole_gradients = training_step(layer, x, cu_seqlens=cu_seqlens)
    pairs = ((o, whole_o[:, own]), (gradients, whole_gradients))
    errors = torch.stack([(found - expected).norm() / expected.norm() for found, expected in pairs])
    dist.all_reduce(errors, dist.ReduceOp.MAX)
    if dist.get_rank() == 0:
        print(f"{total} tokens on {dist.get_world_size()} ranks, against one process")
        print(f"relative error of the output: {errors[0]:.1e}, of the gradients: {errors[1]:.1e}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
