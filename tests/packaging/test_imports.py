"""Imports inside the package run one way, as docs/architecture.md draws them."""

import ast
import graphlib
import re
from importlib.util import resolve_name
from typing import NamedTuple

import pytest

from helpers.sources import VARIANT, run_at_import
from helpers.support import ROOT

# A part may import itself and those of later levels. So the families, which share a level, can't import each other.
LEVELS = [
    ["gattn", "gattn.__main__"],
    ["gattn.diagnostics", "gattn.layers", "gattn.nn"],
    ["gattn.ops"],
    ["gattn.ops.comba", "gattn.ops.dsa", "gattn.ops.gated_delta_rule", "gattn.ops.hc", "gattn.ops.kda"],
    ["gattn.ops.conv", "gattn.ops.delta", "gattn.ops.experts", "gattn.ops.norm"],
    ["gattn.ops.cp", "gattn.ops.fused"],
    ["gattn.ops.common"],
    ["gattn.ops.utils"],
    ["gattn._ops"],
]
LEVEL_OF = {part: level for level, parts in enumerate(LEVELS) for part in parts}
SOURCES = {path.relative_to(VARIANT).as_posix(): path.read_text() for path in VARIANT.rglob("*.py")}


class Import(NamedTuple):
    importer: str
    imported: str
    at_import_time: bool


def module_name(path):
    return f"gattn/{path}".removesuffix(".py").removesuffix("/__init__").replace("/", ".")


def imports_in(sources):
    """Those in functions too. `from a import b` imports a.b, unless a is the package's and b is no module."""
    modules = set(map(module_name, SOURCES))
    for path, source in sources.items():
        tree, package = ast.parse(source), f"gattn/{path}".rpartition("/")[0].replace("/", ".")
        at_import_time = set(run_at_import(tree))
        for node in ast.walk(tree):
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import | ast.ImportFrom) else []
            if isinstance(node, ast.ImportFrom):
                origin = resolve_name("." * node.level + (node.module or ""), package)
                names = [f"{origin}.{name}" for name in names]
                names = [name if name in modules or not node.level else origin for name in names]
            yield from (Import(module_name(path), name, node in at_import_time) for name in names)


IMPORTS = set(imports_in(SOURCES))


def within(module, *packages):
    return any(f"{module}.".startswith(f"{package}.") for package in packages)


def part_of(module):
    return ".".join(module.split(".")[: 3 if within(module, "gattn.ops") else 2])


def goes_up_or_sideways(each):
    source, target = part_of(each.importer), part_of(each.imported)
    return within(target, "gattn") and source != target and LEVEL_OF[target] <= LEVEL_OF[source]


def loads_gluon_unasked(each):
    """Its interface changes between releases, so it may load only once a call has been found to suit it."""
    is_gluon = each.imported.endswith("_sm90") or within(each.imported, "triton.experimental.gluon")
    return is_gluon and each.at_import_time and not each.importer.endswith("_sm90")


def ties_an_op_to_models(each):
    return within(each.importer, "gattn.ops") and within(each.imported, "transformers", "kernels")


def communicates_outside_cp(each):
    is_other_op = within(each.importer, "gattn.ops") and not within(each.importer, "gattn.ops.cp")
    return is_other_op and within(each.imported, "torch.distributed")


def ties_a_reference_to_kernels(each):
    is_kernel_code = within(each.imported, "gattn", "triton") and not each.imported.endswith(".naive")
    return each.importer.endswith(".naive") and is_kernel_code


@pytest.mark.parametrize(
    ("rule", "path", "breach"),
    [
        (goes_up_or_sideways, "ops/utils/tiles.py", "from ..common import scan"),
        (goes_up_or_sideways, "ops/comba/chunk.py", "from ..kda.levels import decayed"),
        (goes_up_or_sideways, "ops/conv/__init__.py", "def f():\n    from ... import layers"),
        (goes_up_or_sideways, "layers/delta/kda.py", "from ... import chunk_kda"),
        (loads_gluon_unasked, "ops/common/scan.py", "from . import solve_sm90"),
        (loads_gluon_unasked, "ops/common/scan.py", "from triton.experimental import gluon"),
        (ties_an_op_to_models, "ops/hc/pre.py", "def f():\n    import transformers"),
        (communicates_outside_cp, "ops/delta/chunk.py", "from torch import distributed"),
        (ties_a_reference_to_kernels, "ops/hc/naive.py", "from .sinkhorn import sinkhorn"),
    ],
)
def test_the_package_keeps_the_rule(rule, path, breach):
    assert [rule(each) for each in imports_in({path: breach})] == [True]
    assert sorted(filter(rule, IMPORTS)) == []


def test_every_part_has_a_level():
    assert {part_of(module_name(path)) for path in SOURCES} == LEVEL_OF.keys()


def test_no_modules_import_each_other():
    """Not even inside a function."""
    graph = graphlib.TopologicalSorter()
    for each in IMPORTS:
        graph.add(each.importer, each.imported)
    order = list(graph.static_order())  # it raises an error that names a cycle
    assert order.index("gattn.ops.utils.tiles") < order.index("gattn.layers") < order.index("gattn")


def test_no_test_imports_another():
    paths = list((ROOT / "tests").rglob("*.py"))
    assert len(paths) > 50
    assert [path.name for path in paths if re.search(r"^ *(from|import) [\w.]*\btest_", path.read_text(), re.M)] == []
