"""Every kernel compiles for each supported card and fits its shared memory, with no GPU needed."""

import json
import re
import subprocess
import sys

import pytest

from support import ROOT

# KiB that one block may have. sm_86, sm_89 and sm_120 all have the smallest.
SHARED_MEMORY = {80: 163, 89: 99, 90: 227, 100: 227}


def compile_offline(arch, workload):
    command = [sys.executable, ROOT / "tests" / "offline_compile.py", str(arch), workload]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True, text=True).stdout)


def kernels_in_the_source():
    sources = (path.read_text() for path in (ROOT / "torch-ext").rglob("*.py"))
    names = {name for source in sources for name in re.findall(r"@triton\.jit.*\ndef (\w+_kernel)\(", source)}
    return names - {"square_kernel"}  # it only probes the interpreter


@pytest.mark.parametrize("workload", ["every kernel", "largest heads"])
@pytest.mark.parametrize("arch", SHARED_MEMORY)
def test_kernels_compile_and_fit(arch, workload):
    launches = compile_offline(arch, workload)
    assert launches
    assert [launch for launch in launches if launch["shared"] > SHARED_MEMORY[arch] * 1024] == []
    if workload == "largest heads":  # the backward's were rehearsed
        assert {launch["name"] for launch in launches if launch["compiled_in_turn"]} == {
            "prepare_kernel",
            "scan_kernel",
        }
    else:
        assert {launch["name"] for launch in launches} == kernels_in_the_source()


def test_changing_packed_lengths_compile_nothing_after_the_first_steps():
    launches = compile_offline(90, "changing lengths")
    assert launches
    assert [launch["name"] for launch in launches if launch["compiled_in_turn"]] == []
