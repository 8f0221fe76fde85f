"""Compile the kernels for a GPU that need not be there, and print each workload's launches as JSON.

    cd tests && python -m helpers.offline_compile ARCH WORKLOAD...

The ops run on CPU tensors. Each launch is specialised and compiled as it would be on the card, but not run.
"""

import argparse
import functools
import json
import os
from types import SimpleNamespace

os.environ |= {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""}
os.environ["TRITON_DISABLE_LINE_INFO"] = "1"  # nothing here reads line tables

import torch
import triton
from triton._C.libtriton import nvidia
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDABackend, get_ptxas
from triton.runtime.jit import JITFunction

from helpers import sass, ttgir
from helpers.compile_workloads import WORKLOADS
from helpers.support import CARDS, gattn


class OfflineDriver:
    def __init__(self, arch):
        self.arch, card = arch, CARDS[arch]
        properties = {"max_shared_mem": card.shared_memory * 1024, "multiprocessor_count": card.multiprocessors}
        self.utils = SimpleNamespace(get_device_properties=lambda device: properties)

    def get_current_target(self):
        return GPUTarget("cuda", self.arch, 32)

    def get_current_device(self):
        return -1  # that of the CPU tensors, which torch's guards pass over

    def get_current_stream(self, device=None):
        return 0

    def launcher_cls(self, source, metadata):
        return None


def skip_code_generation(source, **options):
    """In place of `triton.compile`. Whether a launch needs a new variant is decided before this is called."""
    return SimpleNamespace(src=source, metadata=SimpleNamespace(shared=None), asm={"ttgir": "", "cubin": b""})


def stop_once_shared_memory_is_allocated():
    """Two thirds of a compile come after that: LLVM, PTX and ptxas."""
    make_llir, backend_hash = CUDABackend.make_llir, CUDABackend.hash

    class Lowering(Exception):
        """Carries the passes that Triton has queued before it lowers to LLVM."""

    def interrupt(passes, *_):
        raise Lowering(passes)

    def allocate(backend, module, metadata, *options):
        try:
            make_llir(backend, module, metadata, *options)
        except Lowering as interruption:
            interruption.args[0].run(module, "allocate")
        metadata |= {"shared": module.get_int_attr("ttg.shared"), "name": ""}
        return ""

    nvidia.passes.ttgpuir.add_to_llvmir = interrupt
    CUDABackend.make_llir, CUDABackend.make_ptx, CUDABackend.make_cubin = allocate, lambda *_: "", lambda *_: b""
    CUDABackend.hash = lambda backend: backend_hash(backend) + "-no-code"  # apart from real kernels in the cache


@functools.cache
def inspect_code(ir, cubin, pipelined):
    """`unsound_wgmmas` is None where there are wgmmas but no machine code. Gluon's loops are not `pipelined`."""
    unsound = []
    if "warp_group_dot" in ir and get_ptxas(90).version.startswith("12."):  # the fault was seen in 12.8
        unsound = sass.unsound_wgmmas(sass.disassemble(cubin)) if cubin else None
    return {
        "loads_ahead": "async_copy_global_to_local" in ir,
        "overlaps_steps": pipelined and ttgir.overlaps_steps(ir),
        "buffers_in_branches": ttgir.buffers_read_in_branches(ir) if pipelined else [],
        "abandoned_mbarriers": 0 if pipelined else ttgir.count_abandoned_mbarriers(ir),
        "unsound_wgmmas": unsound,
        "serialized_wgmmas": bool(cubin) and not pipelined and sass.has_serialized_wgmmas(sass.disassemble(cubin)),
    }


def count_hinted_tiles(arguments, options):
    """How many column blocks of keys a step loads, in a kernel with pipelining hints. Each needs two buffers."""
    if not options.get("PIPELINE_HINTS"):
        return 0
    (keys,) = (x for x in arguments if isinstance(x, gattn.ops.dsa.common.keys.Keys))
    return triton.cdiv(keys.main.WIDTH.value, keys.COLUMN_BLOCK.value) + (keys.REST.value > 0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("arch", type=int, choices=CARDS, help="a compute capability, such as 90")
    parser.add_argument("workloads", nargs="+", choices=WORKLOADS)
    parser.add_argument(
        "--until",
        choices=["variants", "shared memory", "cubin"],
        default="cubin",
        help="stop once it is known which launches compile, or how much shared memory each takes",
    )
    request = parser.parse_args()
    triton.runtime.driver.set_active(OfflineDriver(request.arch))
    if request.until == "variants":
        triton.compiler.compile = skip_code_generation
    elif request.until == "shared memory":
        stop_once_shared_memory_is_allocated()
    launches, run = [], JITFunction.run

    def compile_only(function, *arguments, grid, warmup, **options):
        known = len(function.device_caches[-1][0])
        kernel = run(function, *arguments, grid=grid, warmup=True, **options)
        if not warmup:  # a precompiled launch comes again
            new = len(function.device_caches[-1][0]) > known
            facts = {"name": function.__name__, "shared": kernel.metadata.shared, "compiled_in_turn": new}
            facts["variant"] = id(kernel)
            facts["module"] = function.__module__.removeprefix(f"{gattn.__name__}.")
            facts["hinted_tiles"] = count_hinted_tiles(arguments, options)
            facts["names_fp_fusion"] = "enable_fp_fusion" in options
            launches.append(facts | inspect_code(kernel.asm["ttgir"], kernel.asm["cubin"], not function.is_gluon()))

    JITFunction.run = compile_only
    gattn.ops.utils.replay.INTERPRETED = True  # a replay would launch its kernels
    torch.Tensor.is_cuda = True  # sends CPU tensors down the kernels' path
    torch.cuda.device_of = lambda tensor: torch.cuda.device(-1)
    report = {"Triton": triton.__version__}
    for name in request.workloads:
        WORKLOADS[name]()
        report[name] = launches.copy()
        launches.clear()
    print(json.dumps(report))


if __name__ == "__main__":
    main()
