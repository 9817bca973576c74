"""What an object holds that could change, read without running any method that a cell defined."""

from __future__ import annotations

import contextlib
import copyreg
import functools
import gc
import io
import mmap
import re
import sys
import threading
import types
import weakref
from collections.abc import Callable
from typing import Any

from ..copying.variables import MACHINERY, is_a, library_class, package_of
from ..databases import alchemy, duckdb, sqlite

_HEAP_TYPE = 1 << 9
_VIEWS: tuple[type, ...] = (
    types.CellType,
    types.MappingProxyType,
    type({}.keys()),
    type({}.values()),
    type({}.items()),
)
_LOCKS = (type(threading.Lock()), type(threading.RLock()))
_CACHED_FUNCTION = type(functools.lru_cache(len))


class Opaque(Exception):
    """An object does not show its state. The message says so, of the variable that holds it."""

    def __init__(self, what: str) -> None:
        super().__init__(f"it holds {what}")


def _opaque(value: Any) -> Opaque:
    return Opaque(f"an object of the class `{type(value).__name__}`, which does not show its state")


class States:
    """Reads objects for one fingerprint. Files and connections are asked for their state only if it is `exact`."""

    def __init__(self, exact: bool) -> None:
        self._exact = exact
        self._readers: dict[int, list[Callable[[Any], Any]]] = {}

    def of_instance(self, value: Any) -> list[Any]:
        """What an instance of a cell's class holds. Raises `Opaque`."""
        kind = type(value)
        if id(kind) not in self._readers:
            self._readers[id(kind)] = self._choose_readers(kind)
        members = []
        for read in self._readers[id(kind)]:
            try:
                members.append(read(value))
            except AttributeError:  # An empty slot.
                members.append(())
        return members

    def _choose_readers(self, kind: type) -> list[Callable[[Any], Any]]:
        readers = [
            member.__get__
            for parent in kind.__mro__
            for name, member in vars(parent).items()
            if (name == "__dict__" and parent.__flags__ & _HEAP_TYPE)
            or type(member) is types.MemberDescriptorType
        ]
        compiled = next(parent for parent in kind.__mro__ if _is_compiled(parent))
        if compiled in (dict, list, tuple, set, frozenset):
            items = vars(compiled)["items" if compiled is dict else "__iter__"]
            readers.append(lambda value: list(items(value)))
        elif compiled in (str, bytes, int, float, complex):
            readers.append(vars(compiled)["__repr__"])
        elif compiled is not object and package_of(compiled) != "typing":
            library = next(parent for parent in kind.__mro__ if package_of(parent) != "__main__")
            readers.append(functools.partial(_inherited_state, library))
        return readers

    def of_library_object(self, value: Any) -> Any:
        """What any other object holds, by what we know of its class or else by its pickling. Raises `Opaque`."""
        kind, package = type(value), package_of(type(value))
        if kind in _VIEWS:
            return gc.get_referents(value)
        if kind is types.MethodType:
            return value.__func__, value.__self__
        if kind is types.BuiltinFunctionType:
            return value.__name__, value.__self__
        if kind is property:
            return value.fget, value.fset, value.fdel
        if kind in (classmethod, staticmethod):
            return value.__func__
        if kind is _CACHED_FUNCTION:
            return value.__wrapped__
        if kind in (types.GeneratorType, types.CoroutineType):
            return _suspended(value)
        if is_a(value, types.ModuleType):
            return object.__getattribute__(value, "__dict__").get("__name__")
        if is_a(value, weakref.ref):
            return type(weakref.ref.__call__(value)).__name__
        if kind in _LOCKS:
            return repr(value).startswith("<locked")
        if kind is re.Match:
            return value.re, value.regs, value.groups()
        if kind is library_class("matplotlib.cbook", "CallbackRegistry"):  # Pickling it advances a counter.
            return None
        if package == "typing":
            return repr(value)
        if is_a(value, threading.Thread):
            return value.name, value.ident, value.is_alive()
        if is_a(value, library_class("logging", "Logger")):
            return value.name, value.level, value.disabled, value.propagate, len(value.handlers)
        if any(value is stream for stream in (sys.stdin, sys.stdout, sys.stderr)):
            return None
        if package in ("sqlite3", "sqlalchemy", "duckdb", "_duckdb") and (state := self._of_handle(value)):
            return state
        if kind in (memoryview, mmap.mmap) or (
            is_a(value, io.IOBase) and kind not in (io.BytesIO, io.StringIO)
        ):
            return _of_buffer_or_file(value) if self._exact else None
        if package in (*MACHINERY, "asyncio", "_asyncio") and not is_a(value, _display_class()):
            raise _opaque(value)
        try:
            registered = copyreg.dispatch_table.get(kind)
            return _parts(registered(value) if registered else value.__reduce_ex__(4))
        except Exception:
            raise _opaque(value) from None

    def _of_handle(self, value: Any) -> list[Any]:
        """Of a database's connection or the like, or else nothing. `databases.py` compares what it leads to."""
        if is_a(value, library_class("sqlite3", "Connection")):
            if not sqlite.SQLite.is_usable(value):
                return ["closed"]
            return [value.row_factory, value.text_factory, value.isolation_level, value.in_transaction]
        if is_a(value, library_class("sqlite3", "Cursor")):
            if sqlite.is_half_read(value):
                raise Opaque("a half-read cursor, which does not show how far it has got")
            return [value.connection]
        if is_a(value, library_class("sqlite3", "Row")):
            return [value.keys(), tuple(value)]
        if is_a(value, library_class("duckdb", "DuckDBPyConnection")):
            is_open = duckdb.DuckDB.is_usable(value)
            if is_open and self._exact and duckdb.is_busy(value):
                raise Opaque("a half-read result, which hides its connection's temporary tables")
            return [is_open]
        if is_a(value, library_class("duckdb", "DuckDBPyRelation")):
            return [id(value)]  # It cannot change, and cannot be copied.
        if not alchemy.is_alchemy(type(value)):
            return []
        engines = alchemy.engines_of(value)
        if None in map(alchemy.kind_of, engines):
            raise Opaque("a connection to a server")
        state = [repr(engine.url) for engine in engines]
        if is_a(value, alchemy.session_class()):
            return [state, len(value.new), len(value.dirty), len(value.deleted)]
        return [state, getattr(value, "closed", False)]


def _display_class() -> Any:
    return library_class("IPython.core.display", "DisplayObject")


def _is_compiled(kind: type) -> bool:
    """Whether a class may keep state where no attribute shows it."""
    return not kind.__flags__ & _HEAP_TYPE or type(vars(kind).get("__new__")) is types.BuiltinFunctionType


def _inherited_state(library: Any, value: Any) -> Any:
    """What a compiled base class keeps, by the pickling of the nearest class that is no cell's."""
    with contextlib.suppress(Exception):
        if library.__reduce__ is not object.__reduce__:
            return _parts(library.__reduce__(value))
        if library.__reduce_ex__ is not object.__reduce_ex__:
            return _parts(library.__reduce_ex__(value, 4))
    raise _opaque(value)


def _parts(reduced: Any) -> Any:
    if isinstance(reduced, str):  # The name of a module's member.
        return reduced
    return [*reduced[1:3], *(list(items or ()) for items in reduced[3:5])]


def _suspended(value: Any) -> Any:
    """Where a generator or a coroutine stands, with its variables and the iterators of its loops."""
    frame = value.gi_frame if type(value) is types.GeneratorType else value.cr_frame
    if frame is None:
        return None
    held = gc.get_referents(frame if sys.version_info < (3, 11) else value)
    scopes = {id(frame), id(frame.f_globals), id(frame.f_builtins)}
    return frame.f_lasti, [each for each in held if id(each) not in scopes]


def _of_buffer_or_file(value: Any) -> Any:
    """A file's content is compared as a file, so only the place in it counts here."""
    with contextlib.suppress(Exception):
        if type(value) is memoryview:
            return value.shape, value.tobytes()
        if value.closed:
            return "closed"
        if type(value) is not mmap.mmap:
            return str(getattr(value, "name", "")), value.tell()
    raise _opaque(value)
