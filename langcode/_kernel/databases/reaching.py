"""Walking through values, and through the variables that their functions use, to the connections in them."""

from __future__ import annotations

import ast
import contextlib
import dis
import gc
import sys
import types
import warnings
import weakref
from collections.abc import Callable, Iterable
from itertools import compress
from typing import Any

from ..copying.mentions import all_code, names_in, words_in
from ..copying.variables import MACHINERY, get_shell, is_a, library_class, package_of

_NOT_ENTERED = (
    *(type(None), int, float, complex, str, bytes, bytearray, range),
    *(types.FrameType, types.TracebackType, types.CodeType),
)
_ONLY_DATA = ("numpy", "pandas", "polars", "pyarrow")
_SEE_EVERYTHING = {"globals", "locals", "eval", "exec", "__main__"}
_RUN_STRINGS = {"get_ipython", "vars"}
"""Magics are calls of `get_ipython()`, with their code in a string."""


class ConnectionSearch:
    """Searches values for objects of some classes. It runs none of the values' code.

    It takes a whole level of objects at a time, so that millions of them go at the speed of built-in functions.

    Attributes:
        found: The objects that were wanted. They are not entered.
        seen: The ids of the objects that were found or entered.
        code: That of the functions from cells that were met.
        modules: The modules that were met. They are not entered.
        meets_duckdb: Whether it leads to DuckDB's functions, or to a module that has imported them, and so to the
            default connection.
    """

    def __init__(self, value: Any, is_wanted: Callable[[type], bool]) -> None:
        self.found: list[Any] = []
        self.code: list[types.CodeType] = []
        self.modules: list[Any] = []
        self.meets_duckdb = False
        self._is_wanted = is_wanted
        self._treatments: dict[int, str] = {}
        shell = get_shell()
        self.seen = seen = {id(sys.modules), id(getattr(shell, "user_ns", None))}
        level = [value]
        while level:
            kinds = {id(kind): kind for kind in _distinct_types(level)}
            entered = {key for key, kind in kinds.items() if self._treatment(kind) != "skip"}
            if not entered:
                break
            if len(entered) < len(kinds):
                level = list(compress(level, map(entered.__contains__, map(id, map(type, level)))))
            unseen = dict(zip(map(id, level), level))
            for key in seen.intersection(unseen):
                del unseen[key]
            seen.update(unseen)
            if all(self._treatments[key] == "plain" for key in entered):
                level = gc.get_referents(*unseen.values())
            else:
                level = [child for each in unseen.values() for child in self._children(each)]

    def _treatment(self, kind: type) -> str:
        if id(kind) not in self._treatments:
            self._treatments[id(kind)] = self._choose_treatment(kind)
        return self._treatments[id(kind)]

    def _choose_treatment(self, kind: type) -> str:
        package = package_of(kind)
        if self._is_wanted(kind):
            return "wanted"
        if package in MACHINERY or package in _ONLY_DATA or package.startswith("_langcode"):
            return "skip"
        if (
            issubclass(kind, (*_NOT_ENTERED, library_class("asyncio", "AbstractEventLoop")))
            and package != "__main__"
        ):
            return "skip"
        if issubclass(kind, (type, types.FunctionType, types.ModuleType, weakref.ref, _cursor_class())):
            return "special"
        return "special" if kind.__name__ in ("builtin_function_or_method", "nb_func") else "plain"

    def _children(self, value: Any) -> list[Any]:
        treatment = self._treatments[id(type(value))]
        if treatment == "plain":
            return gc.get_referents(value)
        if treatment == "wanted":
            self.found.append(value)
            return []
        if is_a(value, _cursor_class()):  # Before Python 3.10 it tells the garbage collector nothing.
            return [_cursor_class().connection.__get__(value)]
        if is_a(value, weakref.ref):
            return [weakref.ref.__call__(value)]
        if is_a(value, types.ModuleType):
            self.modules.append(value)
            self._meet(object.__getattribute__(value, "__dict__").values())
            return []
        if is_a(value, type):
            return [*vars(value).values(), *value.__bases__] if package_of(value) == "__main__" else []
        if type(value) is not types.FunctionType:
            self.meets_duckdb |= "duckdb" in str(getattr(value, "__module__", ""))
            return [getattr(value, "__self__", None)]
        home = str(value.__globals__.get("__name__", "__main__"))
        if home.startswith("_langcode"):  # An exposed function, whose channel is the kernel's own.
            return []
        if home == "__main__":
            self.code.append(value.__code__)
        else:
            self._meet(value.__globals__.values())
        return [value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value)]

    def _meet(self, members: Iterable[Any]) -> None:
        """Look for DuckDB among a module's members."""
        if duckdb := sys.modules.get("duckdb"):
            ways_in = [duckdb, *(getattr(duckdb, name, duckdb) for name in ("sql", "execute", "query"))]
            self.meets_duckdb |= not set(map(id, ways_in)).isdisjoint(map(id, members))


def _cursor_class() -> Any:
    return library_class("sqlite3", "Cursor")


def _distinct_types(values: list[Any]) -> Any:
    try:
        return set(map(type, values))
    except TypeError:  # A metaclass has taken its classes' hash away.
        return map(type, values)


def reach(
    namespace: dict[str, Any], source: str, is_wanted: Callable[[type], bool]
) -> tuple[dict[str, ConnectionSearch], set[str]]:
    """A walk of each variable that a cell reads, or that is read by a cell's function or class that it reaches.

    The words in all that code come with them, its attributes and strings included.
    """
    pending = _statements(source)
    walks: dict[str, ConnectionSearch] = {}
    words: set[str] = set()
    while pending:
        code = pending.pop()
        words |= names_in(code)
        for name in _variables_read(code, namespace) - walks.keys():
            walks[name] = ConnectionSearch(namespace[name], is_wanted)
            pending += walks[name].code
    return walks, words


def _statements(source: str) -> list[types.CodeType]:
    """A cell's code, with its magics as calls. IPython compiles a statement only when those before it have run."""
    shell, compiled = get_shell(), []
    with contextlib.suppress(SyntaxError, ValueError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for statement in ast.parse(shell.transform_cell(source) if shell else source).body:
            module = ast.Module([statement], [])
            compiled.append(
                compile(module, "<cell>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
            )
    return compiled


def _variables_read(code: types.CodeType, namespace: dict[str, Any]) -> set[str]:
    """The names in the namespace that code could read. Its attributes, comments and plain strings do not count."""
    instructions = [each for inner in all_code(code) for each in dis.get_instructions(inner)]
    reads = ("LOAD_NAME", "LOAD_GLOBAL", "LOAD_FROM_DICT_OR_GLOBALS", "IMPORT_NAME")
    names = {each.argval for each in instructions if each.opname in reads}
    if names & _SEE_EVERYTHING:
        return {name for name in namespace if type(name) is str}
    if names & _RUN_STRINGS:
        names.update(*(words_in(inner.co_consts) for inner in all_code(code)))
    return names & namespace.keys()
