"""Watching the cell in which the model's program runs, so that its faults are noticed.

For that one cell:

- A failing `!command` raises an exception.
- An import gets the current source of a module in the working folder (`imports.py`).
- A failed assert keeps its values (`asserts.py`).
- Wide tables are printed with all their columns.

The host also names its checks, and these four get their `findings` here:

- "lost_data": Calls that can silently lose data, such as `dropna`, are measured (`losses.py`).
- "exit_status": A command's status is read if the program drops it (`commands.py`).
- "unpacking": A named tuple's fields are compared with the names that it is unpacked into (`unpacking.py`).
- "typed_rows": Literal data is compared with the real file or table (`typed_rows.py`).
"""

from __future__ import annotations

import ast
import builtins
import contextlib
import functools
import itertools
import linecache
import math
import os
import re
import subprocess
import sys
from collections.abc import Callable, Sequence
from typing import Any

from . import asserts, commands, imports, losses, typed_rows, unpacking
from .flow import Flow

_TABLE_COLUMNS = 100
_PANDAS_OPTIONS = {"display.max_columns": _TABLE_COLUMNS, "display.expand_frame_repr": False}
_POLARS_OPTIONS = {"POLARS_FMT_MAX_COLS": str(_TABLE_COLUMNS), "POLARS_TABLE_WIDTH": "2000"}
# A function that the cell defines may be called later, or saved and called in a kernel that has none of this code.
# So the rewritten call looks the watcher up each time, and does without it if it is gone.
_WATCH = "__import__('sys').__dict__.get({!r}, lambda value, *_: value)"
_WATCHERS = {
    "_langcode_watch": losses.watch,
    "_langcode_watch_command": commands.watch,
    "_langcode_watch_unpacking": unpacking.watch,
    "_langcode_watch_loop": unpacking.watch_first,
}
_COMPILER = re.compile("jit|vectorize|compile")
"""Matches a decorator, such as Numba's, that compiles a subset of Python. Its function must not be rewritten."""

_cell_numbers = itertools.count(1)
_typed_rows: list[str] = []


def prepare(
    namespace: dict[str, Any],
    source: str,
    stale: list[str],
    *,
    checks: Sequence[str],
    needed: Sequence[str],
    question: str,
    data_files: Sequence[str],
) -> str:
    """Get ready to watch a program, and return the code that the host should run as the cell.

    That is the program itself under IPython. Elsewhere, it is a call that runs the program.

    Args:
        namespace: The cells' variables.
        source: The program.
        stale: Variables to delete first.
        checks: The names of the host's checks.
        needed: The variables that the program reads without setting them first.
        question: What the caller asked.
        data_files: What the model was told about each data file that the question names.
    """
    for name in stale:
        namespace.pop(name, None)
    vars(sys).pop("last_value", None)
    for earlier in (losses.found, unpacking.mistakes, _typed_rows):
        earlier.clear()
    commands.clear()
    find_typed_rows = functools.partial(
        typed_rows.find, namespace=namespace, needed=needed, question=question, files=data_files
    )
    cell = _WatchedCell(namespace, source, checks, find_typed_rows)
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


def findings() -> dict[str, list[str]]:
    """Return the faults that were seen in the last program, as texts for the model, by the name of their check."""
    return {
        "lost_data": losses.found,
        "exit_status": commands.failures(),
        "unpacking": unpacking.mistakes,
        "typed_rows": _typed_rows,
    }


def nan_variables(namespace: dict[str, Any], names: list[str]) -> list[str]:
    """Return those of the named variables whose value is NaN."""
    floats = [name for name in names if type(namespace.get(name)).__name__ in ("float", "float32", "float64")]
    return [name for name in floats if math.isnan(namespace[name])]


class _WatchedCell(ast.NodeTransformer):
    """Rewrites one cell's syntax tree, changes settings while the cell runs, and puts them back afterwards."""

    def __init__(
        self,
        namespace: dict[str, Any],
        source: str,
        checks: Sequence[str],
        find_typed_rows: Callable[[ast.AST, Flow], str],
    ) -> None:
        self._user_ns = namespace
        self._checks = checks
        self._find_typed_rows = find_typed_rows
        self._reads_exit_code = "_exit_code" in source
        # `fast = numba.njit(slow)` compiles a function that has no decorator.
        self._may_compile = "numba" in source or "numba" in sys.modules
        self._commands: set[ast.AST] = set()
        self._imported: set[str] = set()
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
        for key, watcher in _WATCHERS.items():
            self._set(vars(sys), key, watcher)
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
        """Make a failing `!command` or `%pip` raise an exception, where IPython only stores `_exit_code`.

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
            if self._user_ns["_exit_code"] and not self._reads_exit_code:
                raise subprocess.CalledProcessError(self._user_ns["_exit_code"], command)

        self._undo.callback(setattr, shell, "system", system)
        shell.system = checked
        if "exit_status" in self._checks:
            # `shell.getoutput` expands the command's variables, and then calls this function of its module.
            module: Any = sys.modules["IPython.core.interactiveshell"]
            self._undo.callback(setattr, module, "getoutput", module.getoutput)
            module.getoutput = functools.partial(
                commands.captured, namespace=self._user_ns, is_status_read=self._reads_exit_code
            )

    def visit_Module(self, node: ast.Module) -> ast.AST:
        flow = Flow(node)
        aliases = [each for each in flow.parents if isinstance(each, ast.alias)]
        self._imported = {each.asname or each.name.partition(".")[0] for each in aliases}
        if "exit_status" in self._checks:
            self._commands = commands.calls_with_unread_status(node, flow)
        if "typed_rows" in self._checks:
            with contextlib.suppress(Exception):  # A table can hold any object.
                if fault := self._find_typed_rows(node, flow):
                    _typed_rows.append(fault)
        return self.generic_visit(node)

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
        label = losses.label(node) if "lost_data" in self._checks else ""
        self.generic_visit(node)
        if label:
            node.func = _through("_langcode_watch", node.func, label)
        elif node in self._commands:
            node.func = _through("_langcode_watch_command", node.func)
        return node

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        names = self._unpacked_names(node.targets[0], node.value)
        self.generic_visit(node)
        if names:
            node.value = _through("_langcode_watch_unpacking", node.value, names)
        return node

    def visit_For(self, node: ast.For) -> ast.AST:
        names = self._unpacked_names(node.target, node.iter)
        self.generic_visit(node)
        if names:
            node.iter = _through("_langcode_watch_loop", node.iter, names)
        return node

    def _unpacked_names(self, target: ast.AST, value: ast.AST) -> tuple[str, ...]:
        """Return the names that a value is unpacked into, if it is worth watching.

        A function may run millions of times. So in one, only what a global function or a library returns is watched.
        """
        if "unpacking" not in self._checks or isinstance(value, (ast.Tuple, ast.List)):
            return ()
        if self._function_depth:
            root = value.func if isinstance(value, ast.Call) else None
            while isinstance(root, ast.Attribute):
                root = root.value
            name = getattr(root, "id", "")
            if (
                self._may_compile
                or hasattr(builtins, name)
                or not (name in self._imported or name in self._user_ns)
            ):
                return ()
        return unpacking.target_names(target)


def _through(watcher: str, value: ast.expr, *arguments: Any) -> ast.expr:
    """Return an expression that passes the value through one of `_WATCHERS`."""
    function = _parsed(_WATCH.format(watcher), value).value
    return ast.copy_location(ast.Call(function, [value, *map(ast.Constant, arguments)], []), value)


def _parsed(statement: str, place: ast.AST) -> Any:
    """Parse a statement, and give it the position of `place`, so that tracebacks point at the program's own line."""
    parsed = ast.parse(statement).body[0]
    for node in ast.walk(parsed):
        ast.copy_location(node, place)
    return parsed


def _reset_option(pandas: Any, option: str, ours: object, earlier: object) -> None:
    if pandas.get_option(option) == ours:  # Otherwise the program has set the option itself.
        pandas.set_option(option, earlier)
