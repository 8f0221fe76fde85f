"""Blind spots: the code in a function whose effect a run on a small model may not show."""

import ast
import re
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

from .coverage import Coverage
from .source import definition_of, fingerprint, local_names_of

# Functions with a step or a kink, which random weights or a short input may never reach.
PIECEWISE = re.compile(
    r"(clamp.*|clip|f?min|f?max|minimum|maximum|hardtanh|threshold|relu6?|nan_to_num|isnan|isinf|isfinite|where"
    r"|masked_fill|floor|floor_divide|ceil|round|trunc|int|long|fmod|remainder|divmod|bucketize|searchsorted|heaviside"
    r"|tril|triu|topk|narrow|lt|le|gt|ge|eq|ne)_?"
)
# A smaller constant may vanish in the probe's tolerance, and a larger one may be a limit that it never reaches.
SMALLEST_VISIBLE, LARGEST_VISIBLE = 1e-3, 4


class BlindSpot(NamedTuple):
    line: int
    what: str
    fingerprint: str


def blind_spots(code: CodeType, coverage: Coverage) -> list[BlindSpot]:
    """Given a coverage in which nothing ran, it returns every blind spot that the function could have."""
    function = definition_of(code)
    if function is None:
        return [BlindSpot(code.co_firstlineno, "no source to read", "")]
    local_names, lines_run = local_names_of(function), coverage.lines_run(code)
    one_way_lines = coverage.one_way_lines(code)
    spots: list[tuple[Any, str, list[Any]]] = []  # where it is, what it is, and what its fingerprint covers
    if not lines_run:
        spots.append((function, "code that the probe never calls", [code.co_qualname, function]))

    followed: set[ast.AST] = set()  # the comparisons that Python jumps on, and so the coverage shows
    for node in _nodes(function):
        for condition in _conditions(node):
            followed.update(_jumped_on(condition))
            if one_way_lines.intersection(range(node.lineno, condition.end_lineno + 1)):
                spots.append((node, "a condition that the probe sees go only one way", [condition]))
        for field in ("body", "orelse") if isinstance(node, ast.stmt | ast.ExceptHandler | ast.match_case) else ():
            block = getattr(node, field, [])
            if _can_change_results(block) and lines_run.isdisjoint(range(block[0].lineno, block[-1].end_lineno + 1)):
                spots.append((block[0], "a branch that the probe never takes", [getattr(node, "test", ""), block]))
        match node:
            case ast.Constant(value=int() | float() as x) if x and not SMALLEST_VISIBLE <= x <= LARGEST_VISIBLE:
                spots.append((node, f"a constant, {x}, whose effect the probe may not see", [node]))
            case ast.Call(func=ast.Attribute(attr=name) | ast.Name(id=name)) if PIECEWISE.fullmatch(name):
                spots.append((node, f"a {name} whose other side the probe may not reach", [node]))
            case ast.BinOp(op=ast.FloorDiv() | ast.Mod()) | ast.Call(keywords=[*_, ast.keyword(arg="rounding_mode")]):
                spots.append((node, "a rounded division whose next step the probe may not reach", [node]))
            case ast.Compare() if node not in followed:
                spots.append((node, "a comparison that the probe may see go only one way", [node]))
            case ast.Slice() if any(isinstance(part, ast.Attribute) for part in ast.walk(node)):
                spots.append((node, "a slice whose bound the probe may not reach", [node]))
            case ast.Name(id=name) if function.args.kwarg and name == function.args.kwarg.arg:
                spots.append((node, "a use of keywords that the probe does not pass", [code.co_qualname, node]))
    found = [BlindSpot(node.lineno, what, fingerprint(*parts, local_names=local_names)) for node, what, parts in spots]
    return sorted(found)


def _nodes(parent: Any) -> Iterator[Any]:
    """The nodes that can change a result: no guard that only raises or warns, and no name that is only passed on."""
    for node in parent.body if isinstance(parent, ast.FunctionDef) else ast.iter_child_nodes(parent):
        is_passed_on = isinstance(node, ast.keyword) and isinstance(node.value, ast.Name)
        if not is_passed_on and _can_change_results([node]):
            yield node
            yield from _nodes(node)


def _can_change_results(block: list[Any]) -> bool:
    def can(node: ast.AST) -> bool:
        match node:
            case ast.Raise() | ast.Assert() | ast.Pass() | ast.Expr(value=ast.Constant()):
                return False
            case ast.Expr(value=ast.Call(func=ast.Attribute(value=ast.Name(id="logger" | "warnings")))):
                return False
            case ast.If(test=test, body=body, orelse=orelse):
                assigns = any(isinstance(part, ast.NamedExpr) for part in ast.walk(test))
                return assigns or _can_change_results(body + orelse)
        return True

    return any(map(can, block))


def _jumped_on(condition: ast.AST) -> list[ast.AST]:
    match condition:
        case ast.IfExp(test=inner) | ast.UnaryOp(op=ast.Not(), operand=inner):
            return _jumped_on(inner)
        case ast.BoolOp(values=values):
            return [node for value in values for node in _jumped_on(value)]
    return [condition]


def _conditions(statement: Any) -> list[Any]:
    """A statement's own conditions, not those of nested statements. Python may put a jump on any of its lines."""
    if isinstance(statement, ast.If | ast.While):
        return [statement.test]
    if not isinstance(statement, ast.stmt):
        return []
    expressions = (child for child in ast.iter_child_nodes(statement) if isinstance(child, ast.expr))
    return [
        node
        for expression in expressions
        for node in ast.walk(expression)
        if isinstance(node, ast.IfExp | ast.BoolOp) or any(each.ifs for each in getattr(node, "generators", ()))
    ]
