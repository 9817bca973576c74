"""Rewriting an `assert` to keep its values, so that a failure can show them without computing them again.

`assert f(2) == 4` runs as if it were `assert (actual := f(2)) == (expected := 4)`. The real variable names
contain a space, so that they cannot clash with the program's. They are deleted once the assert has passed.
"""

from __future__ import annotations

import ast
from collections.abc import Mapping
from typing import Any

_PREFIX = "_assert "
ACTUAL, EXPECTED = "(actual)", "(expected)"

_left_in_globals: dict[str, Any] = {}


def keeping_values(node: ast.Assert) -> list[ast.stmt]:
    """Return the statements to run in place of an assert."""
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
        # In `4 == f(2)` and in `wanted == f(2)`, the expected value is on the left.
        only_right_calls = _has_call(test.comparators[0]) and not _has_call(test.left)
        is_reversed = isinstance(test.left, ast.Constant) or only_right_calls
        left, right = (EXPECTED, ACTUAL) if is_reversed else (ACTUAL, EXPECTED)
        test.left, test.comparators = keep(test.left, left), [keep(test.comparators[0], right)]
    else:
        node.test = keep_parts(test)
    if not names:
        return [node]
    names = list(dict.fromkeys(names))
    # `and` and `or` may have left some of the names unbound, and `del` would fail on those. So bind them all first.
    bind = ast.Assign([ast.Name(name, ast.Store()) for name in names], ast.Constant(None))
    delete = ast.Delete([ast.Name(name, ast.Del()) for name in names])
    return [node, ast.copy_location(bind, node), ast.copy_location(delete, node)]


def _has_call(node: ast.AST) -> bool:
    return any(isinstance(each, ast.Call) for each in ast.walk(node))


def tidy(namespace: dict[str, Any]) -> None:
    """Move the values that a failed top-level assert kept out of the user's variables. `kept_values` still has them."""
    _left_in_globals.clear()
    for name in [name for name in namespace if isinstance(name, str) and name.startswith(_PREFIX)]:
        _left_in_globals[name] = namespace.pop(name)


def kept_values(variables: Mapping[str, Any], *, are_global: bool) -> dict[str, Any]:
    """Return the values of a failed assert, each under its source text, or under `ACTUAL` and `EXPECTED`.

    Args:
        variables: The local variables of the frame in which the assert failed.
        are_global: Whether that frame is a cell's top level, from which `tidy` has already moved the values.
    """
    found = _left_in_globals if are_global else variables
    return {name[len(_PREFIX) :]: value for name, value in found.items() if name.startswith(_PREFIX)}
