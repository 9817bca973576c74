"""Works out which variables and objects some code could use, without running the code.

There are two answers to "which variables?", because a mistake costs different things:

- `names_in` gives every word that might name a variable, including attributes and words in strings. Checkpoints
  use it, since missing a variable would lose data, while an extra one only costs time.
- `search_reachable` follows only the variables that code really reads. Previews use it, since an extra variable
  would refuse a harmless cell, or put a needless doubt in a list of changes.
"""

from __future__ import annotations

import ast
import contextlib
import dis
import re
import sys
import types
import unicodedata
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import CodeType
from typing import Any, TypeVar

from .introspection import (
    INFRASTRUCTURE_PACKAGES,
    Treatment,
    get_shell,
    is_a,
    library_class,
    package_of,
    walk_values,
)

EVERYTHING = "globals"
"""A name to add to a set of mentioned names when any variable may have been used. It is in `REFLECTIVE`."""
REFLECTIVE = frozenset({
    EVERYTHING, "locals", "vars", "eval", "exec", "get_ipython", "user_ns", "__main__", "modules", "__globals__",
    "f_globals", "f_locals", "getargvalues", "get_objects", "get_referrers", "__subclasses__", "ctypes",
    "last_value", "last_exc", "last_traceback",
})  # fmt: skip
"""Names through which code can get at variables without naming them."""

_WORD = re.compile(r"[^\W\d]\w*")

_NOT_ENTERED = (
    *(type(None), int, float, complex, str, bytes, bytearray, range),
    *(types.FrameType, types.TracebackType, CodeType),
)
_ONLY_DATA = ("numpy", "pandas", "polars", "pyarrow")
"""Packages whose objects `ValueSearch` does not enter. They can be huge, and do not normally hold connections."""
_READ_EVERYTHING = {"globals", "locals", "eval", "exec", "__main__"}
_RUN_STRINGS = {"get_ipython", "vars"}
"""Code that reads one of these may name variables in strings. A magic is a call of `get_ipython()` with a string."""

_Function = TypeVar("_Function", bound=Callable[..., Any])

_with_inert_arguments: set[object] = set()


def nested_code(code: CodeType) -> list[CodeType]:
    """Return the code of the functions, classes and comprehensions that are written directly in this code."""
    return [constant for constant in code.co_consts if type(constant) is CodeType]


def all_code(code: CodeType) -> Iterator[CodeType]:
    """Yield this code, and all the code that is nested in it at any depth."""
    yield code
    for inner in nested_code(code):
        yield from all_code(inner)


def names_in(code: CodeType) -> set[str]:
    """Return every word in the code that might name a variable.

    Words in strings count, since libraries look variables up by them, as in `df.query("a > @limit")`.
    """
    words = set(words_in(code.co_consts))
    if "__name__" in code.co_names:
        words.discard("__main__")
    return words.union(code.co_names, *map(names_in, nested_code(code)))


def words_in(value: Any) -> Iterator[str]:
    """Yield the words that could be names, from a string or from nested lists, tuples and dicts of strings."""
    if isinstance(value, str):
        yield from _WORD.findall(unicodedata.normalize("NFKC", value))
    elif isinstance(value, (tuple, list, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from words_in(item)


def inert_arguments(function: _Function) -> _Function:
    """Mark a function that the host calls as one whose arguments do not count as mentions of variables.

    Normally a variable that is named in a call's arguments is assumed to have changed, and the next checkpoint
    pickles it again. Use this for a function that only reads the variables, or that records its changes itself.
    """
    _with_inert_arguments.add(function)
    return function


def has_inert_arguments(function: object) -> bool:
    """Whether a function is marked with `inert_arguments`."""
    return function in _with_inert_arguments


class ValueSearch:
    """Searches a value for objects of some classes, such as connections. It runs none of the value's code.

    Attributes:
        found: The objects whose class `is_wanted` accepted. They are not entered.
        seen: The ids of the objects that were found or entered.
        code: The code of the cells' functions that the value holds.
        modules: The modules that the value holds. They are not entered.
        may_use_duckdb_default: Whether the value holds a function of DuckDB, or a module or a function that has
            imported one. Calling it may use DuckDB's default connection.
    """

    def __init__(self, value: Any, is_wanted: Callable[[type], bool]) -> None:
        self.found: list[Any] = []
        self.code: list[CodeType] = []
        self.modules: list[Any] = []
        self.may_use_duckdb_default = False
        self._is_wanted = is_wanted
        self._wanted_classes: set[int] = set()
        self.seen = {id(sys.modules), id(getattr(get_shell(), "user_ns", None))}
        walk_values([value], self.seen, self._treatment_of, self._children)

    def _treatment_of(self, kind: type) -> Treatment:
        package = package_of(kind)
        if self._is_wanted(kind):
            self._wanted_classes.add(id(kind))
            return "special"
        if package in INFRASTRUCTURE_PACKAGES or package in _ONLY_DATA or package.startswith("_langcode"):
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
        if id(type(value)) in self._wanted_classes:
            self.found.append(value)
            return []
        # Before Python 3.10, the garbage collector does not see a cursor's connection.
        if is_a(value, _cursor_class()):
            return [_cursor_class().connection.__get__(value)]
        if is_a(value, weakref.ref):
            return [weakref.ref.__call__(value)]
        if is_a(value, types.ModuleType):
            self.modules.append(value)
            self._look_for_duckdb(object.__getattribute__(value, "__dict__").values())
            return []
        if is_a(value, type):
            return [*vars(value).values(), *value.__bases__] if package_of(value) == "__main__" else []
        if type(value) is not types.FunctionType:
            self.may_use_duckdb_default |= "duckdb" in str(getattr(value, "__module__", ""))
            return [getattr(value, "__self__", None)]
        home = str(value.__globals__.get("__name__", "__main__"))
        # An exposed function. It calls the host over the kernel's own sockets, which do not count.
        if home.startswith("_langcode"):
            return []
        if home == "__main__":
            self.code.append(value.__code__)
        else:
            self._look_for_duckdb(value.__globals__.values())
        return [value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value)]

    def _look_for_duckdb(self, members: Iterable[Any]) -> None:
        """Set `may_use_duckdb_default` if DuckDB or one of its query functions is among a module's members."""
        if duckdb := sys.modules.get("duckdb"):
            entry_points = [duckdb, *(getattr(duckdb, name, duckdb) for name in ("sql", "execute", "query"))]
            self.may_use_duckdb_default |= not set(map(id, entry_points)).isdisjoint(map(id, members))


def _cursor_class() -> Any:
    return library_class("sqlite3", "Cursor")


def search_reachable(
    namespace: dict[str, Any], source: str, is_wanted: Callable[[type], bool]
) -> tuple[dict[str, ValueSearch], set[str]]:
    """Search each variable that a cell reads, directly or through the functions and classes of earlier cells.

    Returns:
        The search of each such variable, by name. And the `names_in` the cell and in those functions.
    """
    pending = statements_of(source)
    searches: dict[str, ValueSearch] = {}
    words: set[str] = set()
    while pending:
        code = pending.pop()
        words |= names_in(code)
        for name in _variables_read(code, namespace) - searches.keys():
            searches[name] = ValueSearch(namespace[name], is_wanted)
            pending += searches[name].code
    return searches, words


def statements_of(source: str) -> list[CodeType]:
    """Compile each statement of a cell, with its magics turned into calls.

    The statements before one that does not compile are still returned, because IPython would run them.
    """
    shell, compiled = get_shell(), []
    with contextlib.suppress(SyntaxError, ValueError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for statement in ast.parse(shell.transform_cell(source) if shell else source).body:
            module = ast.Module([statement], [])
            compiled.append(
                compile(module, "<cell>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
            )
    return compiled


def _variables_read(code: CodeType, namespace: dict[str, Any]) -> set[str]:
    """Return the variables that code could read. Names of attributes and words in ordinary strings do not count."""
    instructions = [each for inner in all_code(code) for each in dis.get_instructions(inner)]
    reads = ("LOAD_NAME", "LOAD_GLOBAL", "LOAD_FROM_DICT_OR_GLOBALS", "IMPORT_NAME")
    names = {each.argval for each in instructions if each.opname in reads}
    if names & _READ_EVERYTHING:
        return {name for name in namespace if type(name) is str}
    if names & _RUN_STRINGS:
        names.update(*(words_in(inner.co_consts) for inner in all_code(code)))
    return names & namespace.keys()
