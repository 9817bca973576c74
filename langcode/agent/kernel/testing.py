"""Run one test against what the kernel holds, and say which values made it fail."""

from __future__ import annotations

import ast
import inspect
import itertools
import linecache
import sys
import traceback
from typing import Any

_SCOPE = "_langcode_test_scope"
_VALUE_CHARS = 300


class Scope(dict):  # type: ignore[type-arg]  # Older kernels cannot subscript dict.
    """The tests' globals. They see the kernel's names as these change, and leave none of their own."""

    def __init__(self, user_ns: dict[str, Any], candidate: str | None) -> None:
        super().__init__(__name__="__tests__", __candidate__=self._candidate, __seen__=self._see)
        self._user_ns = user_ns
        self._candidate_name = candidate
        self.assertion = ""
        self.seen: dict[str, Any] = {}
        self.count = 0

    def __missing__(self, name: str) -> Any:
        return self._user_ns[name]

    def _candidate(self) -> Any:
        if self._candidate_name not in self._user_ns:
            raise NameError("the solution defines no function for check(candidate) to test")
        return self._user_ns[self._candidate_name or ""]

    def _see(self, label: str, value: Any) -> Any:
        if label == "assert":
            self.assertion, self.seen = value, {}
        else:
            self.seen[label] = value
        return value


class Watcher(ast.NodeTransformer):
    """Makes each assert note the values in it as they are computed, so that nothing is computed twice."""

    def visit_Assert(self, node: ast.Assert) -> ast.AST:
        source, test = ast.unparse(node.test), node.test
        if isinstance(test, ast.Compare) and len(test.ops) == 1 and isinstance(test.ops[0], (ast.Eq, ast.Is)):
            labels = ["@actual", "@expected"]
            if _has_call(test.comparators[0]) > _has_call(test.left) or isinstance(test.left, ast.Constant):
                labels.reverse()
            test.left = _seen(labels[0], _watch_inside(test.left))
            test.comparators = [_seen(labels[1], _watch_inside(test.comparators[0]))]
        else:
            test = _watch(test)
        node.test = ast.BoolOp(ast.And(), [_seen("assert", ast.Constant(source)), test])
        return node


def _has_call(node: ast.AST) -> bool:
    return any(isinstance(each, ast.Call) for each in ast.walk(node))


def _seen(label: str, node: ast.expr) -> ast.expr:
    return ast.Call(ast.Name("__seen__", ast.Load()), [ast.Constant(label), node], [])


def _watch(node: ast.expr) -> ast.expr:
    if isinstance(node, (ast.Name, ast.Call, ast.Subscript, ast.Attribute)):
        return _seen(ast.unparse(node), _watch_inside(node))
    return _watch_inside(node)


def _watch_inside(node: ast.expr) -> ast.expr:
    if isinstance(node, ast.Call):
        node.args = [_watch(argument) for argument in node.args]
        if isinstance(node.func, ast.Attribute):
            _watch_inside(node.func.value)
    elif isinstance(node, ast.Compare):
        node.left, node.comparators = _watch(node.left), [_watch(each) for each in node.comparators]
    elif isinstance(node, ast.BinOp):
        node.left, node.right = _watch(node.left), _watch(node.right)
    elif isinstance(node, ast.BoolOp):
        node.values = [_watch(each) for each in node.values]
    elif isinstance(node, ast.UnaryOp):
        node.operand = _watch(node.operand)
    return node


def main(
    user_ns: dict[str, Any], source: str, target: str | None, candidate: str | None, first: bool
) -> dict[str, Any]:
    if first:
        setattr(sys, _SCOPE, Scope(user_ns, candidate))
    scope: Scope | None = getattr(sys, _SCOPE, None)
    if scope is None:
        return {"status": "skipped", "message": "An earlier test ended the kernel."}
    scope.count += 1
    filename = f"<test {scope.count}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    try:
        tree = ast.fix_missing_locations(Watcher().visit(ast.parse(source)))
        flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        _finish(eval(compile(tree, filename, "exec", flags, dont_inherit=True, optimize=0), scope))
        if target is not None:
            _run_target(scope, target)
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # Such as SystemExit, which must not pass for success.
        sys.last_value = error
        return _report(error, scope, user_ns)
    return {"status": "passed"}


def _run_target(scope: Scope, target: str) -> None:
    owner, _, name = target.rpartition(".")
    if not owner:
        _call(scope[name])
    elif hasattr(cls := scope[owner], "setUpClass"):
        cls.setUpClass()
        try:
            cls(name).debug()
        finally:
            cls.tearDownClass()
    else:
        instance = cls()
        if setup := getattr(instance, "setup_method", None):
            setup(*[getattr(instance, name)][: len(inspect.signature(setup).parameters)])
        _call(getattr(instance, name))


def _call(function: Any) -> None:
    """Call a test once for each combination that `pytest.mark.parametrize` gives it."""
    choices = []
    for mark in getattr(function, "pytestmark", ()):
        if mark.name in ("skip", "xfail") or (mark.name == "skipif" and any(mark.args)):
            return
        if mark.name == "parametrize":
            names, rows = mark.args
            names = names.replace(",", " ").split() if isinstance(names, str) else names
            rows = [row.values if hasattr(row, "marks") else row if names[1:] else [row] for row in rows]
            choices.append([{name: row[at] for at, name in enumerate(names)} for row in rows])
    for combination in itertools.product(*choices):
        _finish(function(**{name: value for choice in combination for name, value in choice.items()}))


def _finish(value: object) -> None:
    if inspect.isgenerator(value) or inspect.isasyncgen(value):
        raise TypeError("a test that yields is never run")
    if inspect.iscoroutine(value):
        import asyncio
        from concurrent.futures import ThreadPoolExecutor

        try:
            asyncio.get_running_loop()
        except RuntimeError:
            pass
        else:  # The kernel's own loop is waiting for this very call.
            with ThreadPoolExecutor(1) as thread:
                thread.submit(asyncio.run, value).result()
            return
        asyncio.run(value)


def _report(error: BaseException, scope: Scope, user_ns: dict[str, Any]) -> dict[str, Any]:
    said = "".join(traceback.format_exception_only(type(error), error)).strip()
    steps = list(traceback.walk_tb(error.__traceback__))
    in_solution = [(frame, line) for frame, line in steps if frame.f_globals is user_ns]
    if type(error).__name__ in ("SkipTest", "Skipped") and not in_solution:
        return {"status": "passed", "message": said}
    if in_solution or not isinstance(error, AssertionError):
        places = [
            f"In {frame.f_code.co_name}: {linecache.getline(frame.f_code.co_filename, line).strip()}"
            for frame, line in in_solution[-3:]
        ]
        return {"status": "error", "message": "\n".join([*dict.fromkeys(places), said])}
    if steps[-1][0].f_globals is not scope:  # An assert function of unittest or NumPy, which explains itself.
        return {"status": "failed", "message": said}
    values = {label: _show(value) for label, value in scope.seen.items() if not callable(value)}
    actual, expected = values.pop("@actual", None), values.pop("@expected", None)
    lines = [f"assert {scope.assertion}"] if scope.assertion else []
    lines += [f"got {actual}, expected {expected}"] if actual and expected else []
    lines += [f"{label} is {shown}" for label, shown in values.items() if label != shown]
    lines += [str(error)] if error.args else []
    return {"status": "failed", "message": "\n".join(lines), "actual": actual, "expected": expected}


def _show(value: object) -> str:
    try:
        text = repr(value)
    except Exception:
        text = object.__repr__(value)
    half = _VALUE_CHARS // 2
    return text if len(text) <= _VALUE_CHARS else f"{text[:half]} ... {text[-half:]}"
