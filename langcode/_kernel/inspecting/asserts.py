"""Making a solution's `assert` keep the values in it, so that they can be shown without being computed again.

Each value goes to a variable whose name no program can write, and which is deleted once the assert has passed.
"""

from __future__ import annotations

import ast
from collections.abc import Mapping
from typing import Any

_PREFIX = "_assert "
ACTUAL, EXPECTED = "(actual)", "(expected)"

_left_in_globals: dict[str, Any] = {}


def keeping_values(node: ast.Assert) -> list[ast.stmt]:
    """The statements to run in place of an assert."""
    names: list[str] = []

    def keep(part: ast.expr, label: str) -> ast.expr:
        names.append(_PREFIX + label)
        return ast.copy_location(ast.NamedExpr(ast.Name(names[-1], ast.Store()), part), part)

    def keep_parts(part: ast.expr) -> ast.expr:
        label = ast.unparse(part)
        if isinstance(part, ast.Compare):
            part.left, *part.comparators = map(keep_parts, [part.left, *part.comparators])
        elif isinstance(part, ast.BoolOp):
            part.values = list(map(keep_parts, part.values))
        elif isinstance(part, ast.UnaryOp):
            part.operand = keep_parts(part.operand)
        elif isinstance(part, ast.BinOp):
            part.left, part.right = keep_parts(part.left), keep_parts(part.right)
        elif isinstance(part, ast.Call):
            part.args = list(map(keep_parts, part.args))
        return keep(part, label) if isinstance(part, (ast.Call, ast.Attribute, ast.Subscript)) else part

    test = node.test
    if isinstance(test, ast.Compare) and len(test.ops) == 1 and isinstance(test.ops[0], (ast.Eq, ast.Is)):
        is_reversed = isinstance(test.left, ast.Constant) or _has_call(test.comparators[0]) > _has_call(
            test.left
        )
        left, right = (EXPECTED, ACTUAL) if is_reversed else (ACTUAL, EXPECTED)
        test.left, test.comparators = keep(test.left, left), [keep(test.comparators[0], right)]
    else:
        node.test = keep_parts(test)
    if not names:
        return [node]
    names = list(dict.fromkeys(names))
    # Bound first, since `and` and `or` may have skipped some.
    bind = ast.Assign([ast.Name(name, ast.Store()) for name in names], ast.Constant(None))
    delete = ast.Delete([ast.Name(name, ast.Del()) for name in names])
    return [node, ast.copy_location(bind, node), ast.copy_location(delete, node)]


def _has_call(node: ast.AST) -> bool:
    return any(isinstance(each, ast.Call) for each in ast.walk(node))


def tidy(namespace: dict[str, Any]) -> None:
    """Take what a failed assert left out of the user's variables."""
    _left_in_globals.clear()
    for name in [name for name in namespace if isinstance(name, str) and name.startswith(_PREFIX)]:
        _left_in_globals[name] = namespace.pop(name)


def kept_values(variables: Mapping[str, Any], *, are_global: bool) -> dict[str, Any]:
    """The values of the assert that failed in the frame with these variables, each under its source."""
    found = _left_in_globals if are_global else variables
    return {name[len(_PREFIX) :]: value for name, value in found.items() if name.startswith(_PREFIX)}
