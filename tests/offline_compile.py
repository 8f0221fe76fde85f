"""Compile the kernels for a GPU that need not be there, and print what each takes as JSON.

    python tests/offline_compile.py ARCH WORKLOAD

The ops run on CPU tensors. Each launch is specialised and compiled as it would be on the card, but not run.
"""

import json
import os
import sys

os.environ |= {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""}

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from cases import conv_case, kda_case, results
from support import gattn


class OfflineDriver:
    def __init__(self, arch):
        self.arch = arch

    def get_current_target(self):
        return GPUTarget("cuda", self.arch, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device=None):
        return 0


def every_kernel():
    """The models' sizes, packed, with every fused option."""
    fused = {"use_gate_in_kernel": True, "use_beta_sigmoid_in_kernel": True}
    case = kda_case(lengths=[3, 5], K=128, V=128, **fused)
    results(gattn.chunk_kda, case)
    slots = torch.zeros(2, 5, dtype=torch.int32)
    gattn.fused_recurrent_kda(**case, ssm_state_indices=slots, num_accepted_tokens=slots[:, 0])
    case = conv_case(lengths=[1, 1], D=1024)
    results(gattn.causal_conv1d, case)
    gattn.causal_conv1d_update(case["x"], case["initial_state"], case["residual"], case["weight"], case["bias"], "silu")


def largest_heads():
    for dtype in (torch.bfloat16, torch.float32):
        results(gattn.chunk_kda, kda_case(length=3, K=256, V=256, dtype=dtype, use_qk_l2norm_in_kernel=False))


def changing_lengths(launches):
    """Packed training steps, each with another length and number of documents. Keeps the launches after the third."""
    for step, lengths in enumerate([[3, 4], [16, 16], [1], [64] * 16, [129, 0, 7], [1, 1, 1], [500], [17] * 15]):
        if step == 3:
            launches.clear()
        results(gattn.chunk_kda, kda_case(lengths=lengths))
        gattn.fused_recurrent_kda(**kda_case(lengths=lengths))
        results(gattn.causal_conv1d, conv_case(lengths=lengths, D=50))


def main(arch, workload):
    triton.runtime.driver.set_active(OfflineDriver(int(arch)))
    launches, run = [], JITFunction.run

    def compile_only(function, *arguments, grid, warmup, **options):
        known = len(function.device_caches[0][0])
        kernel = run(function, *arguments, grid=grid, warmup=True, **options)
        if not warmup:  # a rehearsal's launches come again
            new = len(function.device_caches[0][0]) > known
            launches.append({"name": kernel.name, "shared": kernel.metadata.shared, "compiled_in_turn": new})

    JITFunction.run = compile_only
    torch.Tensor.is_cuda = True  # sends CPU tensors down the kernels' path
    torch.cuda.device_of = lambda tensor: torch.cuda.device(-1)
    {
        "every kernel": every_kernel,
        "largest heads": largest_heads,
        "changing lengths": lambda: changing_lengths(launches),
    }[workload]()
    print(json.dumps(launches))


if __name__ == "__main__":
    main(*sys.argv[1:])
