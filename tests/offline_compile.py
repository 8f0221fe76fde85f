"""Compile the kernels for a GPU that need not be there, and print each workload's launches as JSON.

    python tests/offline_compile.py ARCH WORKLOAD...

The ops run on CPU tensors. Each launch is specialised and compiled as it would be on the card, but not run.
"""

import argparse
import json
import os
import re
from types import SimpleNamespace

os.environ |= {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""}
os.environ["TRITON_DISABLE_LINE_INFO"] = "1"  # nothing here reads line tables

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from cases import conv_case, kda_case, results
from hc_cases import MANY, OPS, WITHOUT_COMB, with_tokens
from promises import step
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
    hc_kernels(MANY, D=4096)
    hc_step(OPS["post_pre"], 10, backward=False, D=4096)


def hc_kernels(tokens, **sizes):
    """The fused op's backward is that of the other two."""
    for name in ("pre", "post", "post_pre"):
        hc_step(OPS[name], tokens, backward=name == "post_pre", **sizes)


def hc_step(form, tokens, backward=True, **sizes):
    """Values don't matter here, so none are drawn for the tokens."""
    step(form, with_tokens(form.case(1, **sizes), lambda x: x.new_empty(tokens, *x.shape[1:])), backward)


def largest_heads():
    for dtype in (torch.bfloat16, torch.float32):
        results(gattn.chunk_kda, kda_case(length=3, K=256, V=256, dtype=dtype, use_qk_l2norm_in_kernel=False))


def most_streams():
    for tokens in (10, MANY):
        hc_kernels(tokens, n=8, D=4096, dtype=torch.float32)


def packed_steps(steps):
    for lengths in steps:
        results(gattn.chunk_kda, kda_case(lengths=lengths))
        gattn.fused_recurrent_kda(**kda_case(lengths=lengths))
        results(gattn.causal_conv1d, conv_case(lengths=lengths, D=50))


def hc_steps(token_counts):
    for tokens in token_counts:
        for form in (OPS | WITHOUT_COMB).values():
            hc_step(form, tokens, D=1024)


def first_steps():
    packed_steps([[3, 4], [16, 16], [1]])
    hc_steps([7, 300, MANY, 8192])


def later_steps():
    """Each has another length and number of documents."""
    packed_steps([[64] * 16, [129, 0, 7], [1, 1, 1], [500], [17] * 15])
    hc_steps([1, 16, 33, 64, 65, 128, 1000, 2048, 4097, 16384, 70000])


WORKLOADS = {
    "every kernel": every_kernel,
    "largest heads": largest_heads,
    "most streams": most_streams,
    "first steps": first_steps,
    "later steps": later_steps,
}


def skip_code_generation(source, **options):
    """In place of `triton.compile`. Whether a launch needs a new variant is decided before this is called."""
    return SimpleNamespace(name=source.name, metadata=SimpleNamespace(shared=None), asm={"ttgir": ""})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("arch", type=int, help="a compute capability, such as 90")
    parser.add_argument("workloads", nargs="+", choices=WORKLOADS)
    parser.add_argument("--variants-only", action="store_true", help="find which launches compile, but make no code")
    request = parser.parse_args()
    triton.runtime.driver.set_active(OfflineDriver(request.arch))
    if request.variants_only:
        triton.compiler.compile = skip_code_generation
    launches, run = [], JITFunction.run

    def compile_only(function, *arguments, grid, warmup, **options):
        known = len(function.device_caches[0][0])
        kernel = run(function, *arguments, grid=grid, warmup=True, **options)
        if not warmup:  # a rehearsal's launches come again
            new = len(function.device_caches[0][0]) > known
            overlaps = bool(re.search(r"warp_group_dot_wait .*pendings = [1-9]", kernel.asm["ttgir"]))
            facts = {"shared": kernel.metadata.shared, "compiled_in_turn": new, "overlaps_steps": overlaps}
            launches.append({"name": kernel.name} | facts)

    JITFunction.run = compile_only
    torch.Tensor.is_cuda = True  # sends CPU tensors down the kernels' path
    torch.cuda.device_of = lambda tensor: torch.cuda.device(-1)
    report = {}
    for name in request.workloads:
        WORKLOADS[name]()
        report[name] = launches.copy()
        launches.clear()
    print(json.dumps(report))


if __name__ == "__main__":
    main()
