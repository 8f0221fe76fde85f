"""Every kernel compiles for each supported card and fits its shared memory, with no GPU needed.

With `--triton RELEASE`, pip installs that release into a temporary folder, and it compiles them too.
"""

import collections
import json
import os
import re
import subprocess
import sys
import tempfile

import pytest

from helpers.isolated import run
from helpers.support import CARDS, ROOT

pytestmark = pytest.mark.early

# sm_86 and sm_120 have sm_89's shared memory, the smallest.
ARCHITECTURES = [80, 89, 90, 100]
FUSED = {f"fused_{name}_kernel" for name in ("scan", "summary", "recompute", "reverse", "gradients")}
NEAR_SPILLING = FUSED | {"backward_sm90_kernel", "dense_key_gradient_sm90_kernel"}
# Triton kernels that only the Gluon ones need.
BESIDE_GLUON = {
    ("ops.dsa.attention.hopper", "topk_length_kernel"),
    ("ops.dsa.attention.hopper_backward", "sort_indices_kernel"),
    ("ops.dsa.attention.hopper_backward", "round_sums_kernel"),
    ("ops.fused.backward.gates", "recompute_gates_kernel"),
}


def pytest_generate_tests(metafunc):
    if "release" in metafunc.fixturenames:
        metafunc.parametrize("release", metafunc.config.option.triton)


def compile_offline(arch, *workloads, until="shared memory"):
    command = [sys.executable, "-m", "helpers.offline_compile", str(arch), *workloads, "--until", until]
    return json.loads(subprocess.run(command, cwd=ROOT / "tests", stdout=subprocess.PIPE, check=True, text=True).stdout)


def kernels_in_the_source():
    """Each with its module, since two may have one name."""
    package = ROOT / "torch-ext" / "gattn"
    return {
        (".".join(path.relative_to(package).with_suffix("").parts), name)
        for path in package.rglob("*.py")
        for name in re.findall(r"@\w+\.jit.*\ndef (\w+_kernel)\(", path.read_text())
        if name != "square_kernel"  # it only probes the interpreter
    }


def is_gluon(name):
    return "_sm90_" in name or name in FUSED


def assert_all_fit(launches, arch):
    assert launches
    assert [launch for launch in launches if launch["shared"] > CARDS[arch].shared_memory * 1024] == []
    # A wgmma that runs on into a loop's next step can race with that step's loads: see `opaque`.
    assert [launch for launch in launches if launch["overlaps_steps"]] == []
    assert [launch for launch in launches if launch["unsound_wgmmas"]] == []
    assert [launch for launch in launches if launch["abandoned_mbarriers"]] == []
    assert [launch for launch in launches if launch["name"] in NEAR_SPILLING and launch["serialized_wgmmas"]] == []
    assert [launch for launch in launches if not launch["names_fp_fusion"]] == []
    for launch in launches:
        assert len(launch["buffers_in_branches"]) >= launch["hinted_tiles"], launch
        assert 1 not in launch["buffers_in_branches"], launch


def compiled_in_turn(launches):
    assert launches
    return {launch["name"] for launch in launches if launch["compiled_in_turn"]}


def check_every_kernel(arch):
    """Returns the release that compiled them. Machine code takes three times as long, so only Hopper gets it."""
    report = compile_offline(arch, "every kernel", until="cubin" if arch == 90 else "shared memory")
    launches, release = report["every kernel"], report["Triton"]
    assert_all_fit(launches, arch)
    has_gluon = arch == 90
    expected = {(module, name) for module, name in kernels_in_the_source() if has_gluon or not is_gluon(name)}
    writing_fp8 = {("ops.dsa.indexer.quantize", "quantize_kernel"), ("ops.dsa.fp8_writer", "write_fp8_kernel")}
    needing_fp8 = writing_fp8 if arch < 89 else set()
    needing_gluon = set() if has_gluon else BESIDE_GLUON
    assert {(launch["module"], launch["name"]) for launch in launches} == expected - needing_fp8 - needing_gluon
    return release


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_every_kernel_compiles_and_fits(arch):
    check_every_kernel(arch)


def test_every_kernel_compiles_under_another_release(release, monkeypatch):
    with tempfile.TemporaryDirectory() as folder:  # not pytest's, which would keep its gigabyte
        install = ["install", "--no-deps", "--no-compile", "--target", folder, f"triton=={release}"]
        run(sys.executable, "-m", "pip", *install, cwd=folder)
        monkeypatch.setenv("PYTHONPATH", folder, prepend=os.pathsep)
        assert check_every_kernel(90) == release


@pytest.mark.parametrize("arch", [89, *(pytest.param(arch, marks=pytest.mark.thorough) for arch in (80, 90, 100))])
def test_the_largest_heads_fit(arch):
    launches = compile_offline(arch, "largest heads")["largest heads"]
    assert_all_fit(launches, arch)
    assert compiled_in_turn(launches) == set()  # all were precompiled


@pytest.mark.parametrize("arch", [89, *(pytest.param(arch, marks=pytest.mark.thorough) for arch in (80, 90, 100))])
def test_the_largest_gdn_heads_fit(arch):
    report = compile_offline(arch, "largest GDN heads", until="cubin" if arch == 90 else "shared memory")
    assert_all_fit(report["largest GDN heads"], arch)
    assert compiled_in_turn(report["largest GDN heads"]) == set()


@pytest.mark.thorough
@pytest.mark.parametrize("arch", [89, 90])
def test_the_layers_of_every_gdn_model_fit(arch):
    report = compile_offline(arch, "GDN's models", until="cubin" if arch == 90 else "shared memory")
    assert_all_fit(report["GDN's models"], arch)


@pytest.mark.thorough
@pytest.mark.parametrize("workload", ["largest Comba heads", "most streams", "widest DSA"])
def test_the_widest_cases_fit_the_smallest_shared_memory(workload):
    assert_all_fit(compile_offline(89, workload)[workload], 89)


@pytest.mark.thorough
@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_the_attention_of_every_model_fits(arch):
    launches = compile_offline(arch, "DSA's models")["DSA's models"]
    assert_all_fit(launches, arch)
    assert any(launch["hinted_tiles"] for launch in launches) == (arch == 90)


@pytest.mark.thorough
@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_the_scan_that_saves_states_fits(arch):
    report = compile_offline(arch, "served prefills", until="cubin" if arch == 90 else "shared memory")
    assert_all_fit(report["served prefills"], arch)


@pytest.mark.thorough
@pytest.mark.parametrize("workload", ["fused kda", "fused comba", "fused gdn"])
def test_every_path_of_the_fused_kernels_fits(workload):
    launches = compile_offline(90, workload, until="cubin")[workload]
    assert_all_fit(launches, 90)
    assert [launch["name"] for launch in launches].count("fused_summary_kernel") >= 8


def test_the_self_check_launches_every_kernel():
    launches = compile_offline(90, "self-check", until="variants")["self-check"]
    assert {(launch["module"], launch["name"]) for launch in launches} == kernels_in_the_source()


def test_an_untested_release_gets_no_kernel_that_relies_on_the_compiler(capfd):
    report = compile_offline(90, "untested release", "untested release, allowed")
    assert capfd.readouterr().err.count("GATTN_UNTESTED_TRITON=1") == 1
    with_opaque = {"far_backward_kernel", "project_kernel", "project_backward_kernel", "mix_project_kernel"}

    def reliant(launches):
        assert_all_fit(launches, 90)
        pipelined = {each["name"] for each in launches if each["loads_ahead"]} & with_opaque
        return pipelined | {each["name"] for each in launches if is_gluon(each["name"]) or each["hinted_tiles"]}

    assert reliant(report["untested release"]) == set()
    gluon = FUSED - {"fused_summary_kernel"} | {
        "prepare_sm90_kernel",
        "attend_wide_sm90_kernel",
        "attend_narrow_sm90_kernel",
        "backward_sm90_kernel",
    }
    hinted = {"query_gradient_kernel", "target_kernel"}
    assert reliant(report["untested release, allowed"]) == gluon | hinted | with_opaque - {"far_backward_kernel"}


def test_rare_calls_compile():
    assert_all_fit(compile_offline(90, "rare calls", until="cubin")["rare calls"], 90)


def test_a_growing_cache_compiles_nothing_after_the_first_step():
    report = compile_offline(90, "first decode step", "later decode steps", until="variants")
    assert "attend_wide_sm90_kernel" in compiled_in_turn(report["first decode step"])
    assert compiled_in_turn(report["later decode steps"]) == set()


def test_generation_compiles_nothing_after_the_first_tokens():
    report = compile_offline(90, "first tokens", "later tokens", until="variants")
    assert "score_kernel" in compiled_in_turn(report["first tokens"])
    assert compiled_in_turn(report["later tokens"]) == set()


def test_changing_lengths_compile_nothing_after_the_first_steps():
    report = compile_offline(90, "first steps", "later steps", until="variants")
    variants = collections.Counter(
        name for name, _ in {(each["name"], each["variant"]) for each in report["first steps"]}
    )
    # Each of the four fused calls has a scan for whole sequences, and two kernels for each kind of segment.
    # Where the backward runs the leading segments again, it wants no final state: that is a third summary.
    assert 0 < variants["fused_scan_kernel"] <= 4 * 3 and 0 < variants["fused_summary_kernel"] <= 4 * 3
    assert 0 < variants["fused_reverse_kernel"] <= 4 * 3 and 0 < variants["fused_gradients_kernel"] <= 4
    first, later = ({each["variant"] for each in report[steps]} for steps in ("first steps", "later steps"))
    assert later and later <= first
