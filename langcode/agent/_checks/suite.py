"""Splitting the source of `tests=` into single tests. This parses it on the host, and never runs it."""

from __future__ import annotations

import ast
import textwrap
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from langcode.agent._source import parse_python
from langcode.errors import UsageError, UsageTypeError

MAX_TESTS = 10_000

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_DEFINITIONS = (*_FUNCTIONS, ast.ClassDef)


@dataclass(frozen=True)
class StatementTest:
    """A top-level statement that asserts something, and so counts as a test.

    Attributes:
        name: The statement's first line, or the name of the test function that it calls.
        setup: The statements between the previous test and this one.
        source: The statement itself.
    """

    name: str
    setup: str
    source: str


@dataclass(frozen=True)
class Suite:
    """A file of tests. Its top-level statements run in order, and then its test functions and classes are collected.

    Attributes:
        statements: The top-level statements that are tests.
        last_setup: The top-level statements after the last of those.
        declared: The test functions and methods that the source defines. Collection may find more, such as
            inherited ones.
        used: The names beginning with "test" that the tests' own code reads. Such a function may be only a
            helper.
        already_run: The test functions that a top-level statement calls. They are not collected, or they would
            run twice.
        mentions_pytest: Whether the word "pytest" is in the source, so that it is worth importing pytest in
            advance.
        requires_pytest: Whether the test functions would mean something else without pytest, so that they must
            not run without it.
    """

    statements: tuple[StatementTest, ...]
    last_setup: str
    declared: tuple[str, ...]
    used: tuple[str, ...]
    already_run: tuple[str, ...]
    mentions_pytest: bool
    requires_pytest: bool


def parse_tests(source: str) -> Suite:
    """Read tests: bare asserts, HumanEval's `check(candidate)`, or a file for pytest or unittest.

    Raises:
        UsageTypeError: If `source` is not a string.
        UsageError: If it is not Python, or holds no tests, or more than `MAX_TESTS`.
    """
    if not isinstance(source, str):
        raise UsageTypeError(f"tests must be Python source in a string, not {type(source).__name__}.")
    try:
        tree = parse_python(textwrap.dedent(source.lstrip("\ufeff")))
    except SyntaxError as error:
        raise UsageError(f"The tests are not valid Python: {error.msg} (line {error.lineno}).") from None
    module = ast.Module(list(_inline_check(list(_without_runner(tree.body)))), [])
    names = [node for node in ast.walk(module) if isinstance(node, ast.Name)]
    used = {node.id for node in names if isinstance(node.ctx, ast.Load) and node.id.startswith("test")}
    deleted = {node.id for node in names if isinstance(node.ctx, ast.Del)}
    body = list(_keep_redefined(module.body, used))
    functions = {each.name: each for each in body if isinstance(each, _FUNCTIONS)}
    asserting = _asserting_functions(functions)
    statements, already_run, setup = [], set(), list[str]()
    for statement in body:
        text = ast.unparse(statement)
        if isinstance(statement, _DEFINITIONS) or not _asserts(statement, asserting):
            setup.append(text)
            continue
        name = text.partition("\n")[0][:200]
        called = _called(statement.value) if isinstance(statement, ast.Expr) else ""
        if called in functions and _is_test(functions[called]) and not functions[called].decorator_list:
            name = called if name == f"{called}()" else name
            already_run.add(called)
        statements.append(StatementTest(name, "\n".join(setup), text))
        setup = []
    left_out = already_run | deleted
    declared = [name for name in dict.fromkeys(_declared(body)) if name.partition(".")[0] not in left_out]
    if not (statements or any(map(_may_give_tests, ast.walk(module)))):
        raise UsageError("The tests hold no assert, no test_ function and no check(candidate).")
    if (count := len(statements) + len(declared)) > MAX_TESTS:
        raise UsageError(f"There are {count:,} tests, and the limit is {MAX_TESTS:,}.")
    return Suite(
        statements=tuple(statements),
        last_setup="\n".join(setup),
        declared=tuple(declared),
        used=tuple(used),
        already_run=tuple(already_run),
        mentions_pytest="pytest" in source,
        requires_pytest=any(map(_requires_pytest, body)),
    )


def _requires_pytest(statement: ast.stmt) -> bool:
    """Whether a top-level statement imports pytest or names plug-ins. An import inside `try` is optional."""
    match statement:
        case ast.Import(aliases):
            return any(alias.name == "pytest" for alias in aliases)
        case ast.ImportFrom("pytest"):
            return True
        case ast.Assign([ast.Name("pytest_plugins")]) | ast.AnnAssign(ast.Name("pytest_plugins")):
            return True
    return False


def _without_runner(statements: list[ast.stmt], collected: Collection[str] = ()) -> Iterator[ast.stmt]:
    """Yield the statements without those that would run the tests, since langcode runs each test itself.

    The body of `if __name__ == "__main__":` takes the place of the `if`. Calls of `unittest.main` and
    `pytest.main` are dropped, and so are that body's plain calls of test functions, whose names are in
    `collected`.
    """
    for statement in statements:
        match statement:
            case ast.If(test) if ast.unparse(test) == "__name__ == '__main__'":
                functions = [each for each in statements if isinstance(each, _FUNCTIONS)]
                yield from _without_runner(
                    statement.body, [each.name for each in functions if _is_test(each)]
                )
            case ast.Expr(ast.Call(ast.Name(name), [], [])) if name in collected:
                continue
            case _ if isinstance(statement, _DEFINITIONS) or not any(map(_is_runner, ast.walk(statement))):
                yield statement


def _is_runner(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and ast.unparse(node.func) in ("unittest.main", "pytest.main")


def _inline_check(statements: list[ast.stmt]) -> Iterator[ast.stmt]:
    """Replace the call of HumanEval's `check(candidate)` with the function's body, so that each assert is a test.

    If the source never calls `check`, it is called with the solution's main function.
    """
    check = next((s for s in statements if isinstance(s, ast.FunctionDef) and s.name == "check"), None)
    if check is None or len(check.args.args) != 1 or _is_fixture(check):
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
    plain = [each for each in function.body if not isinstance(each, _DEFINITIONS)]
    returns = any(isinstance(node, ast.Return) for each in plain for node in ast.walk(each))
    return not returns and not any(isinstance(node, ast.Nonlocal) for node in ast.walk(function))


def _keep_redefined(statements: list[ast.stmt], used: set[str]) -> Iterator[ast.stmt]:
    """If two tests have the same name, give the first a second name such as `test_a_on_line_3`, so that both run."""
    last = {each.name: each for each in statements if isinstance(each, _DEFINITIONS)}
    for statement in statements:
        if isinstance(statement, ast.ClassDef):
            statement.body = list(_keep_redefined(statement.body, used))
        yield statement
        is_replaced = isinstance(statement, _DEFINITIONS) and last[statement.name] is not statement
        if is_replaced and _is_test(statement) and (name := statement.name) not in used:  # type: ignore[attr-defined]
            yield ast.parse(f"{name}_on_line_{statement.lineno} = {name}").body[0]


def _is_test(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.ClassDef):
        bases = map(ast.unparse, statement.bases)
        return statement.name.startswith("Test") or any("TestCase" in base for base in bases)
    return (
        isinstance(statement, _FUNCTIONS) and statement.name.startswith("test") and not _is_fixture(statement)
    )


def _is_fixture(function: ast.FunctionDef | ast.AsyncFunctionDef) -> bool:
    names = (ast.unparse(each).partition("(")[0] for each in function.decorator_list)
    return any(name.rpartition(".")[2] == "fixture" for name in names)


def _declared(statements: list[ast.stmt]) -> Iterator[str]:
    for statement in statements:
        if isinstance(statement, ast.ClassDef) and _is_test(statement):
            yield from (f"{statement.name}.{name}" for name in _declared(statement.body))
        elif isinstance(statement, _FUNCTIONS) and _is_test(statement):
            yield statement.name


def _may_give_tests(node: ast.AST) -> bool:
    """Whether collection might find a test here: in a definition of one, in a subclass, or in an import."""
    match node:
        case ast.ClassDef(bases=[_, *_]) | ast.alias("*"):
            return True
        case ast.alias(name, alias):
            return (alias or name).lower().startswith("test")
    return isinstance(node, _DEFINITIONS) and _is_test(node)


def _asserting_functions(functions: dict[str, ast.FunctionDef | ast.AsyncFunctionDef]) -> set[str]:
    """Return the names of the functions that are tests, that assert something, or that call a function which does."""
    found: set[str] = set()
    for name, function in [*functions.items(), *reversed(functions.items())]:
        if _is_test(function) or _asserts(function, found):
            found.add(name)
    return found


def _asserts(statement: ast.stmt, asserting: set[str]) -> bool:
    return any(
        isinstance(node, ast.Assert | ast.Raise)
        or (name := _called(node)) in asserting
        or name.startswith("assert")
        or name == "raises"
        for node in ast.walk(statement)
    )


def _called(node: ast.AST) -> str:
    match node:
        case ast.Call(ast.Name(name) | ast.Attribute(attr=name)):
            return name
    return ""
