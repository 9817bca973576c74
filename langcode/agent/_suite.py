"""Cutting the source of tests into single tests, each of which can be run and judged alone."""

from __future__ import annotations

import ast
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass

from langcode.agent._source import parse_python
from langcode.errors import UsageError, UsageTypeError

MAX_TESTS = 10_000

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


@dataclass(frozen=True)
class Case:
    """`source` is run, and then the function or method named by `target`, if there is one."""

    name: str
    source: str
    target: str | None = None


def split_tests(tests: str) -> list[Case]:
    """Statements that assert nothing are set-up, and run as part of the test that follows them."""
    if not isinstance(tests, str):
        raise UsageTypeError(f"tests must be Python source in a string, not {type(tests).__name__}.")
    try:
        tree = parse_python(textwrap.dedent(tests.lstrip("\ufeff")))
    except SyntaxError as error:
        raise UsageError(f"The tests are not valid Python: {error.msg} (line {error.lineno}).") from None
    statements = list(_inline_check(list(_top_level(tree.body))))
    targets = dict.fromkeys(target for statement in statements for target in _targets(statement))
    helpers = {each.name for each in statements if isinstance(each, _FUNCTIONS) and _asserts(each, set())}
    helpers |= targets.keys()
    cases: list[Case] = []
    pending: list[str] = []
    for statement in statements:
        pending.append(ast.unparse(statement))
        if not isinstance(statement, (*_FUNCTIONS, ast.ClassDef)) and _asserts(statement, helpers):
            called = _called(statement.value) if isinstance(statement, ast.Expr) else ""
            name = called if called in targets else pending[-1].partition("\n")[0][:200]
            targets.pop(called, None)
            cases.append(Case(name, "\n".join(pending)))
            pending = []
    for target in targets:
        cases.append(Case(target, "\n".join(pending), target))
        pending = []
    if not cases:
        raise UsageError("The tests hold no assert, no test_ function and no check(candidate).")
    if pending:
        cases[-1] = Case(cases[-1].name, "\n".join([cases[-1].source, *pending]))
    if len(cases) > MAX_TESTS:
        raise UsageError(f"There are {len(cases):,} tests, and the limit is {MAX_TESTS:,}.")
    return cases


def _top_level(statements: list[ast.stmt]) -> Iterator[ast.stmt]:
    """Without a test file's `__main__` guard and the call of its runner."""
    for statement in statements:
        if isinstance(statement, ast.If) and ast.unparse(statement.test) == "__name__ == '__main__'":
            yield from _top_level(statement.body)
        elif isinstance(statement, (*_FUNCTIONS, ast.ClassDef)) or not any(
            isinstance(node, ast.Call) and ast.unparse(node.func) in ("unittest.main", "pytest.main")
            for node in ast.walk(statement)
        ):
            yield statement


def _inline_check(statements: list[ast.stmt]) -> Iterator[ast.stmt]:
    """Put the body of HumanEval's `check(candidate)` in place of its call, so that each assert is a test."""
    check = next((s for s in statements if isinstance(s, ast.FunctionDef) and s.name == "check"), None)
    if check is None or len(check.args.args) != 1:
        yield from statements
        return
    parameter = check.args.args[0].arg
    uses = (node for each in statements for node in ast.walk(each) if isinstance(node, ast.Name))
    if not any(node.id == "check" for node in uses):
        statements = [*statements, *ast.parse("check(__candidate__())").body]
    for statement in statements:
        match statement:
            case ast.Expr(ast.Call(ast.Name("check"), [argument], [])) if _can_inline(check):
                yield from ast.parse(f"{parameter} = {ast.unparse(argument)}").body
                yield from check.body
            case _:
                yield statement


def _can_inline(function: ast.FunctionDef) -> bool:
    plain = [each for each in function.body if not isinstance(each, (*_FUNCTIONS, ast.ClassDef))]
    returns = any(isinstance(node, ast.Return) for each in plain for node in ast.walk(each))
    return not returns and not any(isinstance(node, ast.Nonlocal) for node in ast.walk(function))


def _targets(statement: ast.stmt) -> list[str]:
    if isinstance(statement, _FUNCTIONS) and statement.name.startswith("test"):
        # A function with arguments that no decorator supplies is a helper, unless it has pytest's name.
        is_test = statement.name.startswith("test_") or not statement.args.args
        return [statement.name] if is_test else []
    if isinstance(statement, ast.ClassDef) and (
        statement.name.startswith("Test") or any("TestCase" in ast.unparse(base) for base in statement.bases)
    ):
        return [f"{statement.name}.{method}" for each in statement.body for method in _targets(each)]
    return []


def _asserts(statement: ast.stmt, helpers: set[str]) -> bool:
    return any(
        isinstance(node, ast.Assert | ast.Raise)
        or (name := _called(node)) in helpers
        or name.startswith("assert")
        or name == "raises"
        for node in ast.walk(statement)
    )


def _called(node: ast.AST) -> str:
    match node:
        case ast.Call(ast.Name(name) | ast.Attribute(attr=name)):
            return name
    return ""
