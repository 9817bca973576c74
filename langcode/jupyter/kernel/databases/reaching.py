"""Walking through values, and through the variables that their functions use, to the connections in them."""

from __future__ import annotations

import ast
import asyncio
import dis
import gc
import sys
import types
import weakref
from collections.abc import Callable
from itertools import compress
from typing import Any

from ..copying.mentions import all_code, words_in
from ..copying.variables import MACHINERY, get_shell, is_a, library_class, package_of

_NOT_ENTERED = (
    *(type(None), int, float, complex, str, bytes, bytearray, range),
    *(types.FrameType, types.TracebackType, types.CodeType, asyncio.AbstractEventLoop),
)
_ONLY_DATA = ("numpy", "pandas", "polars", "pyarrow")
_SEE_EVERYTHING = {"globals", "locals", "eval", "exec", "__main__"}
_RUN_STRINGS = {"get_ipython", "vars"}
"""Magics are calls of `get_ipython()`, with their code in a string."""


class Walk:
    """Searches values for objects of some classes. It runs none of the values' code.

    It takes a whole level of objects at a time, so that millions of them go at the speed of built-in functions.

    Attributes:
        found: The objects that were wanted. They are not entered.
        code: That of the functions from cells that were met.
        modules: The modules that were met. They are not entered.
        packages: The top packages of those modules, and of the libraries' functions that were met.
    """

    def __init__(self, value: Any, is_wanted: Callable[[type], bool]) -> None:
        self.found: list[Any] = []
        self.code: list[types.CodeType] = []
        self.modules: list[Any] = []
        self.packages: set[str] = set()
        self._is_wanted = is_wanted
        self._treatments: dict[int, str] = {}
        shell = get_shell()
        seen = {id(sys.modules), id(getattr(shell, "user_ns", None))}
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
        if issubclass(kind, _NOT_ENTERED) and package != "__main__":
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
            self.packages.add(
                str(object.__getattribute__(value, "__dict__").get("__name__")).partition(".")[0]
            )
            return []
        if is_a(value, type):
            return [*vars(value).values(), *value.__bases__] if package_of(value) == "__main__" else []
        if type(value) is not types.FunctionType:
            self.packages.add(str(getattr(value, "__module__", "")).partition(".")[0])
            return [getattr(value, "__self__", None)]
        home = str(value.__globals__.get("__name__", "__main__"))
        if home.startswith("_langcode"):  # An exposed function, whose channel is the kernel's own.
            return []
        if home == "__main__":
            self.code.append(value.__code__)
        self.packages.add(home.partition(".")[0])
        return [value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value)]

    @property
    def meets_duckdb(self) -> bool:
        """Whether the value leads to DuckDB's module or its functions, and so to its default connection."""
        return not self.packages.isdisjoint({"duckdb", "_duckdb"})


def _cursor_class() -> Any:
    return library_class("sqlite3", "Cursor")


def _distinct_types(values: list[Any]) -> Any:
    try:
        return set(map(type, values))
    except TypeError:  # A metaclass has taken its classes' hash away.
        return map(type, values)


def compiled(source: str) -> types.CodeType | None:
    """A cell's code, with its magics as calls. None if it is not valid, in which case none of it will run."""
    shell = get_shell()
    try:
        source = shell.transform_cell(source) if shell is not None else source
        code: types.CodeType = compile(source, "<cell>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, True)
    except (SyntaxError, ValueError):
        return None
    return code


def variables_read(code: types.CodeType, namespace: dict[str, Any]) -> set[str]:
    """The names in the namespace that code could read. Its attributes, comments and plain strings do not count."""
    instructions = [each for inner in all_code(code) for each in dis.get_instructions(inner)]
    reads = ("LOAD_NAME", "LOAD_GLOBAL", "LOAD_FROM_DICT_OR_GLOBALS", "IMPORT_NAME")
    names = {each.argval for each in instructions if each.opname in reads}
    if names & _SEE_EVERYTHING:
        return {name for name in namespace if type(name) is str}
    if names & _RUN_STRINGS:
        names.update(*(words_in(inner.co_consts) for inner in all_code(code)))
    return names & namespace.keys()
