"""Rules for the package's source. Most are kernel-builder's, checked without Nix."""

import ast
import sys

import pytest

from helpers.isolated import run, run_as_user
from helpers.sources import VARIANT, run_at_import
from helpers.support import ROOT, gattn

IMPORT_TIME_PACKAGES = sys.stdlib_module_names | {"torch", "triton"}
# The `torch.library` decorators whose first argument kernel-builder inspects.
OP_DECORATORS = {
    "custom_op",
    "triton_op",
    "register_fake",
    "register_kernel",
    "register_torch_dispatch",
    "register_vmap",
}


def absolute_imports(nodes):
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from ((node.lineno, alias.name.partition(".")[0]) for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level == 0:
            yield node.lineno, node.module.partition(".")[0]


def called_name(node):
    return ast.unparse(node.func).split(".")[-1] if isinstance(node, ast.Call) else None


def imports_of_itself_by_name(tree):
    return [line for line, package in absolute_imports(ast.walk(tree)) if package == "gattn"]


def other_packages_at_import_time(tree):
    return [line for line, package in absolute_imports(run_at_import(tree)) if package not in IMPORT_TIME_PACKAGES]


def ops_without_a_literal_prefix(tree):
    return [
        decorator.lineno
        for node in ast.walk(tree)
        for decorator in getattr(node, "decorator_list", [])
        if called_name(decorator) in OP_DECORATORS
        and decorator.args
        and called_name(decorator.args[0]) != "add_op_namespace_prefix"
    ]


def launches_that_skip_the_launcher(tree):
    """gattn's own rule. Such a launch would lack the compiler's options, and would really run while precompiling."""
    return [
        node.lineno
        for node in ast.walk(tree)
        if isinstance(node, ast.Call)
        and isinstance(node.func, ast.Subscript)
        and ast.unparse(node.func.value).endswith("kernel")
    ]


@pytest.mark.parametrize(
    ("rule", "breach"),
    [
        (imports_of_itself_by_name, "def f():\n    from gattn.ops import kda"),
        (other_packages_at_import_time, "class Layer:\n    import numpy"),
        (ops_without_a_literal_prefix, "\n@torch.library.custom_op(NAME, mutates_args=())\ndef f(): ..."),
        (launches_that_skip_the_launcher, "\nscan_kernel[(1,)](x)"),
    ],
    ids=["relative-imports", "import-time-packages", "op-prefix", "launches"],
)
def test_source_keeps_the_rule(rule, breach):
    assert rule(ast.parse(breach)) == [2]
    breaches = [
        f"{path.relative_to(VARIANT)}:{line}"
        for path in VARIANT.rglob("*.py")
        for line in rule(ast.parse(path.read_bytes()))
    ]
    assert breaches == []


def test_imports_with_no_gpu_and_no_transformers(tmp_path):
    script = f"""
        import kernels, pathlib, sys

        sys.modules["transformers"] = None
        print(kernels.get_local_kernel(pathlib.Path({str(VARIANT)!r})).__all__)
    """
    exported = run_as_user(script, cwd=tmp_path, CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET="0")
    assert exported.strip() == str(gattn.__all__)


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")
def test_ops_module_is_not_committed():
    assert run("git", "ls-files", "torch-ext/gattn/_ops.py", cwd=ROOT) == ""
