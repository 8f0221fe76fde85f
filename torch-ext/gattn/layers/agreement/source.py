"""Fingerprints of Python source, which comments, docstrings, annotations, layout and Python's version don't change."""

import ast
import functools
import hashlib
import linecache
from collections.abc import Collection
from types import CodeType
from typing import Any

IGNORED_FIELDS = {"annotation", "returns", "type_comment", "ctx"}


def fingerprint(*parts: Any, local_names: Collection[str] = ()) -> str:
    """Of syntax trees, strings and lists of them. Local variables count by their order of appearance."""
    numbers: dict[str, int] = {}

    def text(node: Any) -> str:
        match node:
            case list() | tuple():
                return f"[{','.join(filter(None, map(text, node)))}]"
            # A docstring, or the empty part that some Pythons leave in an f-string.
            case ast.Expr(value=ast.Constant()) | ast.Constant(value=""):
                return ""
            case ast.Constant(value=value):
                return ascii(value)
            case ast.Name(id=name):
                return f"${numbers.setdefault(name, len(numbers))}" if name in local_names else name
            case ast.AnnAssign(target=target, value=ast.expr() as value):
                return text(ast.Assign([target], value))
            case ast.AST():
                fields = [(name, x) for name, x in ast.iter_fields(node) if name not in IGNORED_FIELDS]
                # Newer Pythons add fields, which are empty where the code does not use them.
                return type(node).__name__ + text([f"{name}={text(x)}" for name, x in fields if x not in (None, [])])
        return str(node)

    return hashlib.sha256(text(parts).encode()).hexdigest()[:8]


@functools.cache
def file_fingerprint(path: str) -> str:
    return fingerprint(_parsed(path))


@functools.cache
def _parsed(path: str) -> ast.Module:
    """Empty if the file can't be read."""
    return ast.parse("".join(linecache.getlines(path)))


def definition_of(code: CodeType) -> ast.FunctionDef | None:
    """None for a lambda, a nested function, or code with no source."""
    for statement in _parsed(code.co_filename).body:
        for node in statement.body if isinstance(statement, ast.ClassDef) else [statement]:
            if not isinstance(node, ast.FunctionDef):
                continue
            first_line = node.decorator_list[0].lineno if node.decorator_list else node.lineno
            if (node.name, first_line) == (code.co_name, code.co_firstlineno):
                return node
    return None


def local_names_of(function: ast.FunctionDef) -> set[str]:
    """Without its parameters, whose names its callers use."""
    nodes = list(ast.walk(function))
    assigned = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    return assigned - {node.arg for node in nodes if isinstance(node, ast.arg)}


def function_fingerprint(code: CodeType) -> str | None:
    if (function := definition_of(code)) is None:
        return None
    return fingerprint(code.co_qualname, function, local_names=local_names_of(function))


def with_nested(code: CodeType) -> list[CodeType]:
    """A function's code, and that of its lambdas, comprehensions and inner functions."""
    return [code, *(inner for x in code.co_consts if isinstance(x, CodeType) for inner in with_nested(x))]
