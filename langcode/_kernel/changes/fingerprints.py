"""Computes a short checksum of a value's content, to tell later whether the value has changed.

The value is fed through a pickler, but the output only updates the checksum and never has to be loaded. So,
unlike `copying/pickling.py`, this can cover values that cannot be pickled, avoid every method that a cell
defined, and read only a sample of a large value. A fingerprint always says what it has not covered.

`Fingerprint` handles tables, arrays, functions and classes. `StateReader` gets the state out of any other object.
"""

from __future__ import annotations

import contextlib
import copyreg
import functools
import gc
import io
import itertools
import mmap
import pickle
import re
import sys
import threading
import types
import weakref
import zlib
from collections.abc import Callable, Iterable
from typing import Any

from .. import tables
from ..databases import alchemy, duckdb, sqlite
from ..introspection import (
    CACHED_FUNCTION,
    HEAP_TYPE,
    INFRASTRUCTURE_PACKAGES,
    is_a,
    is_importable,
    library_class,
    package_of,
)
from ..reachability import names_in
from ..time_limits import Overdue

_QUICK_BYTES = 1 << 18
"""A fingerprint that is not exact stops after this many bytes of pickle. Each non-plain object counts 100 more."""
QUICK_VALUES = 200_000
"""A table or an array with more values than this is sampled, unless the fingerprint is exact."""
_BLOCK_VALUES = 1 << 20
_CLASS_CACHES = {
    "__dict__",
    "__weakref__",
    "__slotnames__",
    "_abc_impl",
    "__annotations__",
    "__annotations_cache__",
    "__annotate_func__",
    "_value2member_map_",
}
"""Attributes of a class that Python may fill in by itself, and that would look like changes."""
_VIEWS: tuple[type, ...] = (
    types.CellType,
    types.MappingProxyType,
    type({}.keys()),
    type({}.values()),
    type({}.items()),
)
_LOCKS = (type(threading.Lock()), type(threading.RLock()))

Place = tuple[Any, ...]
"""Where an array is in a value. Equal values have their arrays at equal places.

In a table, a place starts with "columns" or "aspects" and then a name. Elsewhere, it starts with a number.
"""
LeaveOut = Callable[[Place, Any], bool]


class _SampleComplete(BaseException):
    """Stops the pickler when a fingerprint that is not exact has read `_QUICK_BYTES`."""


class Fingerprint:
    """The checksum of one value.

    Attributes:
        checksum: It is equal for equal content.
        columns: For a table, a checksum of each column.
        aspects: For a table, a checksum of each part that is not a column, such as its "index".
        mentions: The names that the functions in the value mention.
        left_out: The arrays whose values are not in the checksums, by their places. See `large_arrays.py`.
        is_sample: Whether only part of a large value was read.
        why_unsure: Why the value might have changed although its checksum is equal, apart from sampling. Or "".
    """

    def __init__(
        self, value: Any, *, exact: bool, leave_out: LeaveOut | None = None, place: Place = ()
    ) -> None:
        """Read a value. Unless `exact` is set, this takes a few milliseconds at most, and samples a large value.

        `leave_out` is asked of each array and its place. `place` is this value's own, if it is part of another.
        """
        self._exact, self._states = exact, StateReader(exact)
        self._leave_out, self._place = leave_out, place
        self.mentions: set[str] = set()
        self.columns: dict[str, int] = {}
        self.aspects: dict[str, int] = {}
        self.is_sample, self.why_unsure = False, ""
        for uses_memo in (False, True):
            self.checksum = self._spent = self._places_used = 0
            self.left_out: dict[Place, Any] = {}
            self._classes: set[int] = set()
            self._instantiated: set[int] = set()
            pickler = _ChecksumPickler(self, protocol=5)
            pickler.reduce = self._reduce
            # Try first without the pickler's memo, so that the checksum does not depend on whether equal strings
            # are one object. Only a value with a cycle needs the memo.
            pickler.fast = not uses_memo
            try:
                pickler.dump(self._whole_table(value) if tables.is_table(value) else value)
                return
            except _SampleComplete:
                self.is_sample = True
                return
            except (KeyboardInterrupt, Overdue):
                raise
            except BaseException as error:  # A cycle, very deep nesting, or a panic in a Rust library.
                is_deep = isinstance(error, RecursionError)
        self.left_out = {}
        self.checksum, self.why_unsure = 0, "it is nested too deeply" if is_deep else "reading it failed"

    def write(self, data: Any) -> None:
        """Add the pickler's output to the checksum."""
        view = pickle.PickleBuffer(data).raw()
        self.checksum = zlib.crc32(view if self._exact else view[:_QUICK_BYTES], self.checksum)
        self._spend(len(view))

    def _spend(self, amount: int) -> None:
        self._spent += amount
        if self._spent > _QUICK_BYTES and not self._exact:
            raise _SampleComplete

    def _reduce(self, value: Any) -> Any:
        """Have the pickler write an object's class name and content as a list, in the place of the object."""
        if value is list:
            return NotImplemented
        self._spend(100)
        try:
            content = self._content(value)
        except HiddenState as hidden:
            self.why_unsure, content = self.why_unsure or str(hidden), None
        return list, (), None, iter([type(value).__name__, content])

    def _content(self, value: Any) -> Any:
        kind = type(value)
        if id(kind) in self._instantiated:
            return self._states.of_instance(value)
        if tables.is_table(value):
            return self._table(value, self._next_place())
        if is_a(value, library_class("numpy", "ndarray")):
            return self._array(value)
        if kind is library_class("pyarrow", "ChunkedArray") and self._leaves_out(value, self._next_place()):
            return value.type, len(value)
        if kind is types.CodeType:
            self.mentions |= names_in(value)
            return value.co_code, value.co_consts, value.co_names, value.co_varnames
        if is_a(value, (type, types.FunctionType)):
            return self._definition(value)
        if kind.__module__ == "__main__":
            self._instantiated.add(id(kind))
            return kind, self._states.of_instance(value)
        return self._states.of_library_object(value)

    def _definition(self, value: Any) -> Any:
        if value.__module__ != "__main__" and (is_a(value, type) or is_importable(value)):
            return value.__module__, value.__qualname__
        if not is_a(value, type):
            return value.__code__, value.__defaults__, value.__kwdefaults__, value.__closure__, vars(value)
        if id(value) in self._classes:
            return value.__qualname__
        self._classes.add(id(value))
        return value.__bases__, {
            name: each for name, each in vars(value).items() if name not in _CLASS_CACHES
        }

    def _next_place(self) -> Place:
        self._places_used += 1
        return (*self._place, self._places_used)

    def _leaves_out(self, array: Any, place: Place) -> bool:
        if self._leave_out is None or not self._leave_out(place, array):
            return False
        self.left_out[place] = array
        return True

    def _read_part(self, part: Any, place: Place, *, exact: bool = True) -> Fingerprint:
        inner = Fingerprint(part, exact=exact, leave_out=self._leave_out, place=place)
        self.why_unsure = self.why_unsure or inner.why_unsure
        self.left_out.update(inner.left_out)
        return inner

    def _checksum_of(self, part: Any, place: Place) -> int:
        """Return the exact checksum of one part of the value."""
        inner = self._read_part(part, place)
        self.mentions |= inner.mentions
        return inner.checksum

    def _array(self, array: Any) -> Any:
        numpy = sys.modules["numpy"]
        extras = dict(getattr(array, "__dict__", {}))
        # A masked array sets its other attributes on first use, which would look like a change.
        if is_a(array, library_class("numpy.ma", "MaskedArray")):
            extras = {"mask": array.mask, "fill": array.fill_value, "hard": array.hardmask}
        extras.pop("_mmap", None)
        layout, flat = (array.shape, str(array.dtype), array.flags.writeable, extras), numpy.asarray(array)
        if array.size > QUICK_VALUES and (not self._exact or is_a(array, numpy.memmap)):
            flat, self.is_sample = flat.flat[:: array.size // tables.SAMPLE_ROWS | 1], True
        elif flat.ndim and self._leaves_out(flat, self._next_place()):
            return layout
        if flat.dtype.hasobject:
            return layout, flat.tolist()
        checksum, blocks = 0, ["external_loop", "buffered", "zerosize_ok"]
        for block in numpy.nditer(flat, blocks, order="C", buffersize=min(flat.size, _BLOCK_VALUES) or 1):
            checksum = zlib.crc32(numpy.ascontiguousarray(block).view("u1"), checksum)
        return layout, checksum

    def _whole_table(self, table: Any) -> Any:
        shape, self.columns, self.aspects = self._table(table, self._place)
        return shape, self.columns, self.aspects

    def _table(self, table: Any, place: Place) -> tuple[Any, dict[str, int], dict[str, int]]:
        """Return a table's shape, the checksums of its columns, and the checksums of its other aspects."""
        shape, aspects = table.shape, {}
        width = shape[1] if len(shape) > 1 else 1
        for name, part in tables.metadata(table).items():
            inner = self._read_part(part, (*place, "aspects", name), exact=self._exact)
            aspects[name] = inner.checksum
            self.is_sample |= inner.is_sample
        is_sampled = not self._exact and len(table) > tables.SAMPLE_ROWS and shape[0] * width > QUICK_VALUES
        self.is_sample |= is_sampled
        columns = {
            name: self._column(column, (*place, "columns", name))
            for name, column in (tables.sample_columns if is_sampled else tables.columns_of)(table).items()
        }
        if width > tables.MAX_COLUMNS and self._exact:
            every = table.get_columns() if tables.is_polars(table) else [each for _, each in table.items()]
            aspects["values"] = self._columns(every[tables.MAX_COLUMNS :], (*place, "aspects", "values"))
        elif width > tables.MAX_COLUMNS:
            self.is_sample = True
        if not tables.is_polars(table):
            index = table.index[:: tables.sample_step(table)] if is_sampled else table.index
            aspects["index"] = self._index(index, (*place, "aspects", "index"))
            if len(shape) > 1:
                labels = table.columns[: None if self._exact else tables.MAX_COLUMNS]
                aspects["column labels"] = self._index(labels, (*place, "aspects", "column labels"))
        return shape, columns, aspects

    def _index(self, index: Any, place: Place) -> int:
        labels: Any
        if type(index).__name__ == "RangeIndex":
            labels = index.start, index.step
        else:
            labels = self._columns(map(index.get_level_values, range(index.nlevels)), (*place, "levels"))
        return self._checksum_of([labels, list(index.names), repr(getattr(index, "freq", None))], place)

    def _columns(self, columns: Iterable[Any], place: Place) -> int:
        checksums = [self._column(column, (*place, number)) for number, column in enumerate(columns)]
        return zlib.crc32(repr(checksums).encode())

    def _column(self, column: Any, place: Place) -> int:
        return zlib.crc32(
            f"{len(column)} {column.dtype}".encode(errors="replace"), self._values(column, place)
        )

    def _values(self, column: Any, place: Place) -> int:
        if tables.is_polars(column):
            if str(column.dtype) == "Object":
                return self._checksum_of(column.to_list(), place)
            return int(column.to_frame("values").with_row_index().hash_rows().sum()) & 0xFFFFFFFF
        values = column.array
        content: Any = None
        if str(column.dtype) == "category":
            content = values.codes, self._column(values.categories, (*place, "categories")), values.ordered
        elif hasattr(values, "asi8"):
            content = values.asi8
        elif package_of(type(values)) == "pandas" and self._leaves_out(
            getattr(values, "_ndarray", values), place
        ):
            return 0
        elif hasattr(values, "_mask"):
            # A nullable column. Plain `to_numpy` would give floats, which round large integers.
            content = values.isna(), values.to_numpy(column.dtype.numpy_dtype, na_value=0)
        elif tables.is_in_arrow(column.dtype):
            content = self._arrow(values)
        if content is None:
            content = column.to_numpy()
            if not content.dtype.hasobject:
                return zlib.crc32(sys.modules["numpy"].ascontiguousarray(content).view("u1"))
            content = content.tolist()
        return self._checksum_of(content, place)

    @staticmethod
    def _arrow(values: Any) -> Any:
        chunked = values.__arrow_array__()
        if len(values) <= tables.SAMPLE_ROWS or "dictionary" in str(chunked.type):
            # None makes the caller use NumPy. That is faster, but would round integers in a column with nulls.
            return None if "string" in str(chunked.type) else chunked.to_pylist()
        joined = sys.modules["pyarrow"].concat_arrays(chunked.chunks)
        return [zlib.crc32(part) for part in joined.buffers()[1:] if part is not None], values.isna()


class _ChecksumPickler(pickle.Pickler):
    reduce: Any

    def reducer_override(self, value: Any) -> Any:
        return self.reduce(value)


class HiddenState(Exception):
    """An object's state cannot be read. The message is the reason to report for the variable that holds the object."""

    def __init__(self, what: str) -> None:
        super().__init__(f"it holds {what}")


def _hidden_state(value: Any) -> HiddenState:
    return HiddenState(f"an object of the class `{type(value).__name__}`, which does not show its state")


class StateReader:
    """Reads the changeable state of objects, without running any method that a cell defined.

    Files and DuckDB connections are asked for their position or their pending result only if `exact` is set.
    """

    def __init__(self, exact: bool) -> None:
        self._exact = exact
        self._readers: dict[int, list[Callable[[Any], Any]]] = {}

    def of_instance(self, value: Any) -> list[Any]:
        """Return the state of an instance of a class that a cell defined. May raise `HiddenState`."""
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
        """Return functions that read an instance's `__dict__`, its slots, and the state of its compiled base class."""
        readers = [
            member.__get__
            for parent in kind.__mro__
            for name, member in vars(parent).items()
            if (name == "__dict__" and parent.__flags__ & HEAP_TYPE)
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
        """Return the state of any other object, by a rule for its class or else by its `__reduce_ex__`.

        Raises `HiddenState` if neither works.
        """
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
        if kind is CACHED_FUNCTION:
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
        if kind is library_class("matplotlib.cbook", "CallbackRegistry"):
            return None  # Pickling it advances a counter, which would look like a change.
        if package in ("typing", "annotationlib") or kind is itertools.count:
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
        if package in (*INFRASTRUCTURE_PACKAGES, "asyncio", "_asyncio") and not is_a(value, _display_class()):
            raise _hidden_state(value)
        try:
            registered = copyreg.dispatch_table.get(kind)
            return _parts(registered(value) if registered else value.__reduce_ex__(4))
        except Exception:
            raise _hidden_state(value) from None

    def _of_handle(self, value: Any) -> list[Any]:
        """Return the state of a database connection, a cursor or the like, or an empty list for any other object.

        The content of the database is left to `database_contents.py`.
        """
        if is_a(value, library_class("sqlite3", "Connection")):
            if not sqlite.SQLite.is_usable(value):
                return ["closed"]
            return [value.row_factory, value.text_factory, value.isolation_level, value.in_transaction]
        if is_a(value, library_class("sqlite3", "Cursor")):
            if sqlite.is_half_read(value):
                raise HiddenState("a half-read cursor, which does not show how far it has got")
            return [value.connection]
        if is_a(value, library_class("sqlite3", "Row")):
            return [value.keys(), tuple(value)]
        if is_a(value, library_class("duckdb", "DuckDBPyConnection")):
            is_open = duckdb.DuckDB.is_usable(value)
            if is_open and self._exact and duckdb.is_busy(value):
                raise HiddenState("a half-read result, which hides its connection's temporary tables")
            return [is_open]
        if is_a(value, library_class("duckdb", "DuckDBPyRelation")):
            return [id(value)]  # A relation is immutable and cannot be copied, so its id identifies it.
        if not alchemy.is_alchemy(type(value)):
            return []
        engines = alchemy.engines_of(value)
        if None in map(alchemy.kind_of, engines):
            raise HiddenState("a connection to a server")
        state = [repr(engine.url) for engine in engines]
        if is_a(value, alchemy.session_class()):
            return [state, len(value.new), len(value.dirty), len(value.deleted)]
        return [state, getattr(value, "closed", False)]


def _display_class() -> Any:
    return library_class("IPython.core.display", "DisplayObject")


def _is_compiled(kind: type) -> bool:
    """Whether a class is implemented in compiled code, and so may keep state that no attribute shows."""
    return not kind.__flags__ & HEAP_TYPE or type(vars(kind).get("__new__")) is types.BuiltinFunctionType


def _inherited_state(library: Any, value: Any) -> Any:
    """Return the state in an object's compiled base class, by pickling it as its nearest `library` class would."""
    with contextlib.suppress(Exception):
        if library.__reduce__ is not object.__reduce__:
            return _parts(library.__reduce__(value))
        if library.__reduce_ex__ is not object.__reduce_ex__:
            return _parts(library.__reduce_ex__(value, 4))
    raise _hidden_state(value)


def _parts(reduced: Any) -> Any:
    """Return the parts of a `__reduce__` result that hold state: the arguments, the state and the items."""
    if isinstance(reduced, str):  # The object is pickled by name, as a member of its module.
        return reduced
    return [*reduced[1:3], *(list(items or ()) for items in reduced[3:5])]


def _suspended(value: Any) -> Any:
    """Return a generator's or coroutine's position, its local variables, and the iterators of its loops."""
    frame = value.gi_frame if type(value) is types.GeneratorType else value.cr_frame
    if frame is None:
        return None
    held = gc.get_referents(frame if sys.version_info < (3, 11) else value)
    scopes = {id(frame), id(frame.f_globals), id(frame.f_builtins)}
    return frame.f_lasti, [each for each in held if id(each) not in scopes]


def _of_buffer_or_file(value: Any) -> Any:
    """Return a memoryview's bytes, or a file object's name and position. Changes to files are listed separately."""
    with contextlib.suppress(Exception):
        if type(value) is memoryview:
            return value.shape, value.tobytes()
        if value.closed:
            return "closed"
        if type(value) is not mmap.mmap:
            return str(getattr(value, "name", "")), value.tell()
    raise _hidden_state(value)
