"""A short checksum of a value's content, to tell later whether it has changed.

Unlike a copy, it need not be reversible. So it covers values that cannot be pickled, runs no method that a cell
defined, and can make do with a sample.
"""

from __future__ import annotations

import contextlib
import gc
import io
import pickle
import sys
import types
import zlib
from typing import Any

from ..copying.mentions import names_in
from ..copying.variables import MACHINERY, is_a, is_importable, library_class, package_of
from ..copying.watchdog import Overdue
from . import tables

_QUICK_BYTES = 1 << 18
"""Of pickled objects. A sample of a table or an array counts as such, and each call from the pickler as 100."""
_QUICK_VALUES = 200_000
_BLOCK_VALUES = 1 << 20
_CLASS_CACHES = {
    "__dict__",
    "__weakref__",
    "__slotnames__",
    "_abc_impl",
    "__annotations__",
    "_value2member_map_",
}


class _Enough(BaseException):
    """A quick fingerprint has seen as much as it may."""


class Fingerprint:
    """The checksum of one value.

    Attributes:
        checksum: Equal for equal content.
        columns: For a table, a checksum of each column.
        mentions: The names that the value's functions mention.
    """

    def __init__(self, value: Any, *, exact: bool) -> None:
        """Unless `exact`, it takes a few milliseconds at most, and covers only a part of a large value."""
        self._exact = exact
        self.mentions: set[str] = set()
        self.columns: dict[str, int] = {}
        for remembers in (False, True):
            self.checksum = self._spent = 0
            pickler = _Pickler(self, protocol=5)
            pickler.reduce = self._reduce
            # Without a memo, it does not matter which equal strings are one object. Only a cycle needs one.
            pickler.fast = not remembers
            try:
                pickler.dump(self._table(value, self.columns) if tables.is_table(value) else value)
                return
            except _Enough:
                return
            except (KeyboardInterrupt, Overdue):
                raise
            except BaseException:  # A cycle, a very long chain, or a library's panic.
                continue
        self.checksum = 0

    def write(self, data: Any) -> None:
        """Take the pickler's output."""
        view = pickle.PickleBuffer(data).raw()
        self.checksum = zlib.crc32(view if self._exact else view[:_QUICK_BYTES], self.checksum)
        self._spend(len(view))

    def _spend(self, amount: int) -> None:
        self._spent += amount
        if self._spent > _QUICK_BYTES and not self._exact:
            raise _Enough

    def _reduce(self, value: Any) -> Any:
        """What to pickle in the place of anything but a plain value."""
        if value is list:
            return NotImplemented
        self._spend(100)
        return list, (), None, iter([type(value).__name__, self._content(value)])

    def _content(self, value: Any) -> Any:
        kind = type(value)
        if tables.is_table(value):
            return self._table(value, {})
        if is_a(value, library_class("numpy", "ndarray")):
            return self._array(value)
        if kind is types.CodeType:
            self.mentions |= names_in(value)
            return value.co_code, value.co_consts, value.co_names
        if is_a(value, (type, types.FunctionType)):
            return self._definition(value)
        if kind is types.CellType:
            return gc.get_referents(value)
        if kind in (types.MethodType, types.BuiltinFunctionType):
            return value.__name__, value.__self__
        if kind in (classmethod, staticmethod, property):
            return value.fget if kind is property else value.__func__
        if kind.__module__ == "__main__":
            return kind, *_members(value)
        is_stream = is_a(value, io.IOBase) and kind not in (io.BytesIO, io.StringIO)
        if is_stream or package_of(kind) in (*MACHINERY, "threading", "asyncio") or kind is types.ModuleType:
            return None
        if kind is library_class("matplotlib.cbook", "CallbackRegistry"):  # Pickling it advances a counter.
            return None
        with contextlib.suppress(Exception):
            reduced = value.__reduce_ex__(4)
            return [*reduced[1:3], *(list(items or ()) for items in reduced[3:5])]
        return None

    def _definition(self, value: Any) -> Any:
        if value.__module__ != "__main__" and (is_a(value, type) or is_importable(value)):
            return value.__qualname__
        if is_a(value, type):
            members = {name: each for name, each in vars(value).items() if name not in _CLASS_CACHES}
            return value.__bases__, members
        return value.__code__, value.__defaults__, value.__kwdefaults__, value.__closure__, vars(value)

    def _array(self, array: Any) -> Any:
        numpy = sys.modules["numpy"]
        mask = array.mask if is_a(array, library_class("numpy.ma", "MaskedArray")) else None
        layout, flat = (array.shape, str(array.dtype), mask), numpy.asarray(array)
        if array.size > _QUICK_VALUES and (not self._exact or is_a(array, numpy.memmap)):
            flat = flat.flat[:: array.size // tables.SAMPLE_ROWS | 1]
        if flat.dtype.hasobject:
            return layout, flat.tolist()
        checksum, blocks = 0, ["external_loop", "buffered", "zerosize_ok"]
        for block in numpy.nditer(flat, blocks, order="C", buffersize=min(flat.size, _BLOCK_VALUES) or 1):
            checksum = zlib.crc32(numpy.ascontiguousarray(block).view("u1"), checksum)
        return layout, checksum

    def _table(self, table: Any, checksums: dict[str, int]) -> Any:
        shape = table.shape
        if not self._exact and len(table) > tables.SAMPLE_ROWS and shape[0] * (*shape, 1)[1] > _QUICK_VALUES:
            table = tables.sample(table)
        for name, column in tables.columns_of(table).items():
            checksums[name] = self._column(column)
        rest = None
        if self._exact and (*shape, 1)[1] > tables.MAX_COLUMNS:
            columns = (
                table.get_columns() if tables.is_polars(table) else [column for _, column in table.items()]
            )
            rest = [(str(column.name), self._column(column)) for column in columns[tables.MAX_COLUMNS :]]
        if tables.is_polars(table):
            return shape, checksums, rest
        index = table.index
        is_range = type(index).__name__ == "RangeIndex"
        labels = (index.start, index.step) if is_range else self._column(index.to_flat_index())
        return shape, checksums, list(index.names), labels, rest

    def _column(self, column: Any) -> int:
        if tables.is_polars(column):
            if str(column.dtype) == "Object":
                return Fingerprint(column.to_list(), exact=True).checksum
            return int(column.to_frame("values").with_row_index().hash_rows().sum()) & 0xFFFFFFFF
        values, content = column.array, None
        if str(column.dtype) == "category":
            content = values.codes, values.categories.to_numpy()
        elif hasattr(values, "asi8"):
            content = values.asi8
        elif getattr(column.dtype, "storage", "").startswith("pyarrow") and len(values) > tables.SAMPLE_ROWS:
            joined = sys.modules["pyarrow"].concat_arrays(values.__arrow_array__().chunks)
            content = [zlib.crc32(part) for part in joined.buffers()[1:] if part is not None], values.isna()
        if content is None:
            content = column.to_numpy()
            if not content.dtype.hasobject:
                return zlib.crc32(sys.modules["numpy"].ascontiguousarray(content).view("u1"))
        return Fingerprint(content, exact=True).checksum


def _members(value: Any) -> list[Any]:
    """What an instance of a cell's class holds, read without any of that class's methods."""
    members: list[Any] = []
    for kind in type(value).__mro__:
        for name, member in vars(kind).items():
            if name == "__dict__" or type(member) is types.MemberDescriptorType:
                with contextlib.suppress(Exception):
                    members.append(member.__get__(value))
        if kind in (list, tuple, set, frozenset):
            members.append(list(kind.__iter__(value)))
        elif kind is dict:
            members.append(list(dict.items(value)))
        elif kind in (str, bytes, int, float):
            members.append(kind.__repr__(value))
    return members


class _Pickler(pickle.Pickler):
    reduce: Any

    def reducer_override(self, value: Any) -> Any:
        return self.reduce(value)
