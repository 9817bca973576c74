"""Watching the cell in which the model's program runs, so that its faults are noticed.

For that one cell:

- A failing `!command` raises an exception.
- An import gets the current source of a module in the working folder (`imports.py`).
- A failed assert keeps its values (`asserts.py`).
- Wide tables are printed with all their columns.
- Calls that can silently lose much of a table, such as `dropna`, are measured, if the host asks for that.
  Comparing the variables before and after the cell cannot find such a loss if the same cell loaded the table.
"""

from __future__ import annotations

import ast
import contextlib
import itertools
import linecache
import math
import os
import re
import subprocess
import sys
from collections.abc import Callable
from typing import Any

from ..changes.tables import loss, measure
from . import asserts, imports
from .columns import how_to_convert

_TABLE_COLUMNS = 100
_PANDAS_OPTIONS = {"display.max_columns": _TABLE_COLUMNS, "display.expand_frame_repr": False}
_POLARS_OPTIONS = {"POLARS_FMT_MAX_COLS": str(_TABLE_COLUMNS), "POLARS_TABLE_WIDTH": "2000"}
# A function that the cell defines may be called later, or saved and called in a kernel that has none of this code.
# So the rewritten call looks the watcher up each time, and does without it if it is gone.
_WATCH = "__import__('sys').__dict__.get('_langcode_watch', lambda function, label: function)"
_COMPILER = re.compile("jit|vectorize|compile")
"""Matches a decorator, such as Numba's, that compiles a subset of Python. Its function must not be rewritten."""
_LOSSY_METHODS = ("dropna", "drop_nulls", "drop_nans", "map", "merge", "reindex")
_LOSSY_OPTIONS = (("errors", "coerce"), ("strict", False))
"""Keyword arguments that turn a value which cannot be converted into a gap, rather than an error."""
_LABEL_CHARS = 120
_MAX_LOSSES = 5

_cell_numbers = itertools.count(1)
_losses: list[str] = []


def prepare(namespace: dict[str, Any], source: str, stale: list[str], *, watch_losses: bool) -> str:
    """Get ready to watch a program, and return the code that the host should run as the cell.

    That is the program itself under IPython. Elsewhere, it is a call that runs the program.

    Args:
        namespace: The cells' variables.
        source: The program.
        stale: Variables to delete first.
        watch_losses: Whether to measure the calls that can lose data, for `lost_data`.
    """
    for name in stale:
        namespace.pop(name, None)
    vars(sys).pop("last_value", None)
    _losses.clear()
    cell = _WatchedCell(namespace, watch_losses)
    shell = namespace["get_ipython"]() if "get_ipython" in namespace else None
    if shell is not None:
        cell.watch_next(shell, source)
        return source
    try:
        compile(source, "<cell>", "exec", dont_inherit=True)
    except (SyntaxError, ValueError):  # The executor will report the error, or has a syntax of its own.
        return source
    vars(sys)["_langcode_run"] = cell.run
    return f"__import__('sys').__dict__.pop('_langcode_run')({source!r})"


def lost_data() -> list[str]:
    """Return a sentence for each call in the last program that lost much of a table."""
    return _losses


def nan_variables(namespace: dict[str, Any], names: list[str]) -> list[str]:
    """Return those of the named variables whose value is NaN."""
    floats = [name for name in names if type(namespace.get(name)).__name__ in ("float", "float32", "float64")]
    return [name for name in floats if math.isnan(namespace[name])]


class _WatchedCell(ast.NodeTransformer):
    """Rewrites one cell's syntax tree, changes settings while the cell runs, and puts them back afterwards."""

    def __init__(self, namespace: dict[str, Any], watch_losses: bool) -> None:
        self._user_ns = namespace
        self._watches_losses = watch_losses
        self._undo = contextlib.ExitStack()
        self._function_depth = 0
        self._has_widened_pandas = False

    def watch_next(self, shell: Any, source: str) -> None:
        """Watch IPython's next cell if it is this program. After a stop, the next cell may be someone else's."""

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
        """Run the program where there is no IPython. Keep its source lines and its exception, which the hints need."""
        name = f"<cell {next(_cell_numbers)}>"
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
        self._set(vars(sys), "_langcode_watch", _watch_for_loss)
        self._set(vars(sys), "_langcode_import", self._around_import)
        self._undo.callback(imports.note_modules)
        self._undo.callback(asserts.tidy, self._user_ns)
        for name, value in _POLARS_OPTIONS.items():
            if name not in os.environ:
                self._set(os.environ, name, value)
        self._around_import()
        imports.print_held_output()

    def _set(self, mapping: Any, key: str, value: Any) -> None:
        """Set a key until the cell ends. If the cell sets it to something else, that value stays."""
        mapping[key] = value
        self._undo.callback(lambda: mapping.get(key) == value and mapping.pop(key))

    def _around_import(self, *modules: str) -> None:
        """Reload changed modules, and widen pandas' display once pandas is loaded.

        The rewritten cell calls this before each import statement with the modules' names, and after it with
        none.
        """
        imports.forget_changed(modules)
        pandas = sys.modules.get("pandas")
        if pandas is not None and not self._has_widened_pandas:
            self._has_widened_pandas = True
            with contextlib.suppress(Exception):  # The user may have a module of their own called pandas.
                for option, value in _PANDAS_OPTIONS.items():
                    self._undo.callback(_reset_option, pandas, option, value, pandas.get_option(option))
                    pandas.set_option(option, value)

    def _check_commands(self, shell: Any) -> None:
        """Make a failing `!command` or `%pip` raise an exception, where IPython only stores the exit code.

        IPython's option `system_raise_on_error` does this, but older kernels do not have it.
        """
        system: Callable[[str], object] = shell.system

        def checked(command: str) -> None:
            self._user_ns["_exit_code"] = 0
            # IPython looks up a command's `{variables}` in its caller's frame, which would now be this function's.
            # So expand them here, from the cell's frame, and keep IPython from expanding them again.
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
        self._function_depth += 1
        self.generic_visit(node)
        self._function_depth -= 1
        return node

    visit_AsyncFunctionDef = visit_FunctionDef

    def visit_Import(self, node: ast.Import | ast.ImportFrom) -> Any:
        modules = [each.name for each in node.names] if isinstance(node, ast.Import) else [node.module]
        if self._function_depth or modules in (["__future__"], [None]):
            return node
        before, after = (f"__import__('sys')._langcode_import(*{names!r})" for names in (modules, []))
        return [_parsed(before, node), node, _parsed(after, node)]

    visit_ImportFrom = visit_Import

    def visit_Assert(self, node: ast.Assert) -> Any:
        return asserts.keeping_values(node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        label = _lossy_call_label(node) if self._watches_losses else ""
        self.generic_visit(node)
        if label:
            watch = _parsed(_WATCH, node.func).value
            node.func = ast.copy_location(ast.Call(watch, [node.func, ast.Constant(label)], []), node.func)
        return node


def _parsed(statement: str, place: ast.AST) -> Any:
    """Parse a statement, and give it the position of `place`, so that tracebacks point at the program's own line."""
    parsed = ast.parse(statement).body[0]
    for node in ast.walk(parsed):
        ast.copy_location(node, place)
    return parsed


def _reset_option(pandas: Any, option: str, ours: object, earlier: object) -> None:
    if pandas.get_option(option) == ours:  # Otherwise the program has set the option itself.
        pandas.set_option(option, earlier)


def _lossy_call_label(call: ast.Call) -> str:
    """Return the call's source if it is a call that can lose data, or else an empty string."""
    options = [(each.arg, getattr(each.value, "value", None)) for each in call.keywords]
    if getattr(call.func, "attr", "") in _LOSSY_METHODS or any(each in _LOSSY_OPTIONS for each in options):
        return ast.unparse(call)[-_LABEL_CHARS:]
    return ""


def _watch_for_loss(function: Callable[..., Any], label: str) -> Callable[..., Any]:
    """Wrap a function or method, so that it adds to `_losses` if it loses much of the table that it works on."""
    is_drop = str(getattr(function, "__name__", "")).startswith("drop")

    def watched(*args: Any, **kwargs: Any) -> Any:
        table = getattr(function, "__self__", args[0] if args else None)
        before = _try_to_measure(table) if len(_losses) < _MAX_LOSSES else None
        result = function(*args, **kwargs)
        if before is None or (
            is_drop and before["width"] == 1
        ):  # Dropping one column's gaps loses no values.
            return result
        after = _try_to_measure(
            table if result is None else result
        )  # With `inplace=True`, the result is None.
        if after is not None and (lost := loss(before, after)):
            _losses.append(f"{label} lost data: {lost}{_lost_examples(table, result)}.")
        return result

    return watched


def _try_to_measure(value: Any) -> Any:
    with contextlib.suppress(
        Exception
    ):  # A table can hold any object, and watching must never fail the cell.
        return measure(value)
    return None


def _lost_examples(before: Any, after: Any) -> str:
    """Quote some values of a pandas Series that became gaps, with advice on converting them, if that is possible."""
    with contextlib.suppress(Exception):
        if before.ndim == 1 and len(before) == len(after):
            lost = before[before.notna().to_numpy() & after.isna().to_numpy()].head(100).unique().tolist()
            return ", such as " + ", ".join(repr(value)[:40] for value in lost[:3]) + how_to_convert(lost)
    return ""
