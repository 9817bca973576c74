"""Watching the one cell in which a solution runs, so that its faults do not pass unseen.

While it runs, a failing shell command raises, an import gets a module's present source, wide tables are shown
whole, and calls that lose a table's data are noted. All of this ends with the cell.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import itertools
import linecache
import math
import os
import re
import subprocess
import sys
from collections.abc import Callable
from typing import Any

from . import asserts, imports, losses

_TABLE_COLUMNS = 100
_PANDAS_OPTIONS = {"display.max_columns": _TABLE_COLUMNS, "display.expand_frame_repr": False}
_POLARS_OPTIONS = {"POLARS_FMT_MAX_COLS": str(_TABLE_COLUMNS), "POLARS_TABLE_WIDTH": "2000"}
# A function that the cell defines may be saved, and called in a kernel that has none of this code.
_WATCH = "__import__('sys').__dict__.get('_langcode_watch', lambda function, label: function)"
_COMPILER = re.compile("jit|vectorize|compile")
"""Matches a decorator, such as Numba's, that takes only a part of Python. Its function is left as written."""

_numbers = itertools.count(1)
_losses: list[str] = []


def prepare(namespace: dict[str, Any], source: str, forget: list[str]) -> str:
    """Get ready for the solution, delete the variables in `forget`, and return the code to run as the cell."""
    for name in forget:
        namespace.pop(name, None)
    vars(sys).pop("last_value", None)
    _losses.clear()
    cell = _WatchedCell(namespace)
    shell = namespace["get_ipython"]() if "get_ipython" in namespace else None
    if shell is not None:
        cell.watch_next(shell, source)
        return source
    try:
        compile(source, "<cell>", "exec", dont_inherit=True)
    except (SyntaxError, ValueError):  # The executor reports it, or knows more than Python does.
        return source
    vars(sys)["_langcode_run"] = cell.run
    return f"__import__('sys').__dict__.pop('_langcode_run')({source!r})"


def lost_data() -> list[str]:
    """A sentence for each call in the last solution that lost much of a table."""
    return _losses


def nans(namespace: dict[str, Any], names: list[str]) -> list[str]:
    """Those of these variables that are NaN."""
    floats = [name for name in names if type(namespace.get(name)).__name__ in ("float", "float32", "float64")]
    return [name for name in floats if math.isnan(namespace[name])]


class _WatchedCell(ast.NodeTransformer):
    def __init__(self, namespace: dict[str, Any]) -> None:
        self._user_ns = namespace
        self._undo = contextlib.ExitStack()
        self._depth = 0
        self._has_widened_pandas = False

    def watch_next(self, shell: Any, source: str) -> None:
        """Watch IPython's next cell, unless that is someone else's because the solution never came."""

        def before(info: Any) -> None:
            shell.events.unregister("pre_run_cell", before)
            if source.strip() in info.raw_cell:
                shell.events.register("post_run_cell", after)
                self._undo.callback(shell.events.unregister, "post_run_cell", after)
                shell.ast_transformers.append(self)
                self._undo.callback(
                    lambda: self in shell.ast_transformers and shell.ast_transformers.remove(self)
                )
                self._check_commands(shell)
                self._start()

        def after(result: Any) -> None:
            self._undo.close()

        shell.events.register("pre_run_cell", before)

    def run(self, source: str) -> Any:
        """Run the solution where there is no IPython to keep its lines and its exception for the hints."""
        name = f"<cell {next(_numbers)}>"
        linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
        tree = ast.fix_missing_locations(self.visit(ast.parse(source, name)))
        last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
        with self._undo:
            self._start()
            try:
                exec(compile(tree, name, "exec", dont_inherit=True), self._user_ns)
                return last and eval(compile(ast.Expression(last.value), name, "eval"), self._user_ns)
            except BaseException as error:
                sys.last_value = error
                raise

    def _start(self) -> None:
        self._set(vars(sys), "_langcode_watch", functools.partial(losses.watch, _losses))
        self._set(vars(sys), "_langcode_import", self._around_import)
        self._undo.callback(imports.note_modules)
        self._undo.callback(asserts.tidy, self._user_ns)
        for name, value in _POLARS_OPTIONS.items():
            if name not in os.environ:
                self._set(os.environ, name, value)
        self._around_import()
        imports.print_held_output()

    def _set(self, mapping: Any, key: str, value: Any) -> None:
        mapping[key] = value
        self._undo.callback(lambda: mapping.get(key) == value and mapping.pop(key))

    def _around_import(self, *modules: str) -> None:
        """Called with the modules' names before an import statement, and with none after it."""
        imports.forget_changed(modules)
        pandas = sys.modules.get("pandas")
        if pandas is not None and not self._has_widened_pandas:
            self._has_widened_pandas = True
            with contextlib.suppress(Exception):  # It may be a module of the user's with that name.
                for option, value in _PANDAS_OPTIONS.items():
                    self._undo.callback(_reset_option, pandas, option, value, pandas.get_option(option))
                    pandas.set_option(option, value)

    def _check_commands(self, shell: Any) -> None:
        """`!command` and `%pip` only note their exit code. `system_raise_on_error` is too new to rely on."""
        system: Callable[[str], object] = shell.system

        def checked(command: str) -> None:
            self._user_ns["_exit_code"] = 0
            # IPython looks for the command's variables in its caller's frame, which would be this one.
            command = shell.var_expand(command, depth=1)
            shell.var_expand = lambda text, *_, **__: text
            try:
                system(command)
            finally:
                del shell.var_expand
            if self._user_ns["_exit_code"]:
                raise subprocess.CalledProcessError(self._user_ns["_exit_code"], command)

        self._undo.callback(setattr, shell, "system", system)
        shell.system = checked

    def visit_FunctionDef(self, node: ast.FunctionDef | ast.AsyncFunctionDef) -> ast.AST:
        if any(_COMPILER.search(ast.unparse(each)) for each in node.decorator_list):
            return node
        self._depth += 1
        self.generic_visit(node)
        self._depth -= 1
        return node

    visit_AsyncFunctionDef = visit_FunctionDef

    def visit_Import(self, node: ast.Import | ast.ImportFrom) -> Any:
        modules = [each.name for each in node.names] if isinstance(node, ast.Import) else [node.module]
        if self._depth or modules in (["__future__"], [None]):
            return node
        before, after = (f"__import__('sys')._langcode_import(*{names!r})" for names in (modules, []))
        return [_parsed(before, node), node, _parsed(after, node)]

    visit_ImportFrom = visit_Import

    def visit_Assert(self, node: ast.Assert) -> Any:
        return asserts.keeping_values(node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        label = losses.label(node)
        self.generic_visit(node)
        if label:
            watch = _parsed(_WATCH, node.func).value
            node.func = ast.copy_location(ast.Call(watch, [node.func, ast.Constant(label)], []), node.func)
        return node


def _parsed(statement: str, place: ast.AST) -> Any:
    parsed = ast.parse(statement).body[0]
    for node in ast.walk(parsed):
        ast.copy_location(node, place)
    return parsed


def _reset_option(pandas: Any, option: str, ours: object, earlier: object) -> None:
    if pandas.get_option(option) == ours:
        pandas.set_option(option, earlier)
