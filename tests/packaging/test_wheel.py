"""`pip install` gives the same package as the Hub. Nothing here needs a package index."""

import shutil
import sys
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import pytest
from packaging.version import Version

from helpers.isolated import copy_project, run, run_as_user
from helpers.support import REPO_ID, VERSION, gattn

# Read from the metadata: importing pip or setuptools changes what `distutils` is for the whole process.
try:
    version("pip")
    CAN_INSTALL = Version(version("setuptools")).major >= 77
except PackageNotFoundError:
    CAN_INSTALL = False
pytestmark = pytest.mark.skipif(not CAN_INSTALL, reason="needs pip and setuptools 77 or newer")

VARIANT = Path(gattn.__file__).parent


def build_distribution(kind, project):
    script = f"from setuptools import build_meta; build_meta.build_{kind}('dist')"
    run(sys.executable, "-c", script, cwd=project)
    [distribution] = (project / "dist").iterdir()
    return distribution


def git_url(project):
    if not shutil.which("git"):
        pytest.skip("needs git")
    run("git", "init", cwd=project)
    run("git", "add", ".", cwd=project)
    settings = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    run("git", *settings, "commit", "--message", "Copy", cwd=project)
    return f"git+{project.as_uri()}"


def install(route, folder):
    """Install from a copy of the project into `folder/packages`, delete the copy and return that path."""
    project = copy_project(folder / "project")
    source = git_url(project) if route == "git" else build_distribution(route, project)
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir"]
    run(sys.executable, "-m", "pip", "install", *offline, "--target", "packages", source, cwd=folder)
    shutil.rmtree(project)
    return folder / "packages"


def modules(package):
    return {str(path.relative_to(package)): path.read_bytes() for path in package.rglob("*.py")}


@pytest.mark.parametrize("route", ["wheel", "sdist", "git"])
def test_install_differs_from_the_hub_build_only_in_its_op_namespace(route, tmp_path):
    packages = install(route, tmp_path)
    expected = modules(VARIANT)
    expected["_ops.py"] = expected["_ops.py"].replace(b"_gattn_cuda_", b"_gattn_wheel_")
    assert modules(packages / "gattn") == expected
    assert [path.name for path in packages.iterdir() if path.suffix != ".dist-info"] == ["gattn"]


def test_wheel_kernelizes_alone_and_beside_a_hub_copy(tmp_path):
    script = f"""
        import os, sys
        import gattn, kernels, torch
        from transformers import AutoConfig, AutoModelForCausalLM

        def check_kernelize(package):
            config = AutoConfig.for_model(
                "kimi_linear", vocab_size=32, hidden_size=64, intermediate_size=64, num_hidden_layers=1,
                layer_types=["linear_attention"], mlp_layer_types=["dense"], linear_head_dim=16, linear_num_heads=2,
                pad_token_id=0, bos_token_id=1, eos_token_id=None,
            )
            torch.manual_seed(0)
            model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).to(DEVICE).eval()
            tokens = torch.arange(2, 22, device=DEVICE)[None]
            stock = model(tokens, use_cache=False).logits
            assert package.kernelize(model)
            files_run = set()
            sys.setprofile(lambda frame, *_: files_run.add(frame.f_code.co_filename))
            logits = model(tokens, use_cache=False).logits
            sys.setprofile(None)
            assert (logits - stock).norm() <= 2e-3 * stock.norm()
            copies_run = {{name.split("/ops/kda/")[0] for name in files_run if "/ops/kda/" in name}}
            assert copies_run == {{os.path.dirname(package.__file__)}}, copies_run

        assert gattn.__file__.startswith({str(tmp_path)!r})
        check_chunk_kda(gattn, DEVICE)
        check_kernelize(gattn)

        os.environ["LOCAL_KERNELS"] = {f"{REPO_ID}={VARIANT}"!r}
        hub_copy = kernels.get_kernel({REPO_ID!r}, version={VERSION}, trust_remote_code=True)
        assert hub_copy.__all__ == gattn.__all__
        assert hub_copy._ops.ops.name != gattn._ops.ops.name
        for package in (hub_copy, gattn):
            check_chunk_kda(package, DEVICE)
            check_kernelize(package)
    """
    run_as_user(script, cwd=tmp_path, packages=install("wheel", tmp_path), HF_HUB_OFFLINE="1")
