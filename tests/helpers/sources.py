"""The built package's source, as syntax trees."""

import ast
from pathlib import Path

from helpers.support import gattn

VARIANT = Path(gattn.__file__).parent


def run_at_import(node):
    """The nodes under `node` that are not in a function or under `if TYPE_CHECKING`."""
    only_for_types = isinstance(node, ast.If) and ast.unparse(node.test).split(".")[-1] == "TYPE_CHECKING"
    for child in node.orelse if only_for_types else ast.iter_child_nodes(node):
        if not isinstance(child, ast.FunctionDef):
            yield child
            yield from run_at_import(child)
