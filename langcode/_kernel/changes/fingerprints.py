"""A short checksum of a value's content, to tell later whether it has changed.

Unlike a copy, it need not be reversible. So it covers values that cannot be pickled, runs no method that a cell
defined, and can make do with a sample. It always says what it has not covered.
"""

from __future__ import annotations

import pickle
import sys
import types
import zlib
from typing import Any

from ..copying.mentions import names_in
from ..copying.variables import is_a, is_importable, library_class
from ..copying.watchdog import Overdue
from . import tables
from .states import Opaque, States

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
        aspects: For a table, a checksum of each other part, such as its "index".
        mentions: The names that the value's functions mention.
        is_sample: Whether only a part of a large value was read.
        gap: Why an equal checksum would not prove that the value is the same, apart from sampling. Or "".
    """

    def __init__(self, value: Any, *, exact: bool) -> None:
        """Unless `exact`, it takes a few milliseconds at most, and covers only a part of a large value."""
        self._exact, self._states = exact, States(exact)
        self.mentions: set[str] = set()
        self.columns: dict[str, int] = {}
        self.aspects: dict[str, int] = {}
        self.is_sample, self.gap = False, ""
        for remembers in (False, True):
            self.checksum = self._spent = 0
            self._classes: set[int] = set()
            self._instantiated: set[int] = set()
            pickler = _ChecksumPickler(self, protocol=5)
            pickler.reduce = self._reduce
            # Without a memo, it does not matter which equal strings are one object. Only a cycle needs one.
            pickler.fast = not remembers
            try:
                pickler.dump(self._whole_table(value) if tables.is_table(value) else value)
                return
            except _Enough:
                self.is_sample = True
                return
            except (KeyboardInterrupt, Overdue):
                raise
            except BaseException as error:  # A cycle, a very long chain, or a library's panic.
                is_deep = isinstance(error, RecursionError)
        self.checksum, self.gap = 0, "it is nested too deeply" if is_deep else "reading it failed"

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
        try:
            content = self._content(value)
        except Opaque as opaque:
            self.gap, content = self.gap or str(opaque), None
        return list, (), None, iter([type(value).__name__, content])

    def _content(self, value: Any) -> Any:
        kind = type(value)
        if id(kind) in self._instantiated:
            return self._states.of_instance(value)
        if tables.is_table(value):
            return self._table(value)
        if is_a(value, library_class("numpy", "ndarray")):
            return self._array(value)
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

    def _of(self, part: Any) -> int:
        """The checksum of a part that is read whole."""
        inner = Fingerprint(part, exact=True)
        self.gap = self.gap or inner.gap
        self.mentions |= inner.mentions
        return inner.checksum

    def _array(self, array: Any) -> Any:
        numpy = sys.modules["numpy"]
        extras = dict(getattr(array, "__dict__", {}))
        if is_a(
            array, library_class("numpy.ma", "MaskedArray")
        ):  # It fills in the rest when it is first used.
            extras = {"mask": array.mask, "fill": array.fill_value, "hard": array.hardmask}
        extras.pop("_mmap", None)
        layout, flat = (array.shape, str(array.dtype), array.flags.writeable, extras), numpy.asarray(array)
        if array.size > _QUICK_VALUES and (not self._exact or is_a(array, numpy.memmap)):
            flat, self.is_sample = flat.flat[:: array.size // tables.SAMPLE_ROWS | 1], True
        if flat.dtype.hasobject:
            return layout, flat.tolist()
        checksum, blocks = 0, ["external_loop", "buffered", "zerosize_ok"]
        for block in numpy.nditer(flat, blocks, order="C", buffersize=min(flat.size, _BLOCK_VALUES) or 1):
            checksum = zlib.crc32(numpy.ascontiguousarray(block).view("u1"), checksum)
        return layout, checksum

    def _whole_table(self, table: Any) -> Any:
        shape, self.columns, self.aspects = self._table(table)
        return shape, self.columns, self.aspects

    def _table(self, table: Any) -> tuple[Any, dict[str, int], dict[str, int]]:
        """The shape, and the checksums of the columns and of the other aspects."""
        shape, aspects = table.shape, {}
        width = shape[1] if len(shape) > 1 else 1
        for name, part in tables.metadata(table).items():
            inner = Fingerprint(part, exact=self._exact)
            aspects[name], self.gap = inner.checksum, self.gap or inner.gap
            self.is_sample |= inner.is_sample
        if not self._exact and len(table) > tables.SAMPLE_ROWS and shape[0] * width > _QUICK_VALUES:
            table, self.is_sample = tables.sample(table), True
        columns = {name: self._column(column) for name, column in tables.columns_of(table).items()}
        if width > tables.MAX_COLUMNS and self._exact:
            every = table.get_columns() if tables.is_polars(table) else [each for _, each in table.items()]
            aspects["values"] = self._of([self._column(each) for each in every[tables.MAX_COLUMNS :]])
        elif width > tables.MAX_COLUMNS:
            self.is_sample = True
        if not tables.is_polars(table):
            aspects["index"] = self._index(table.index)
            if len(shape) > 1:
                aspects["column labels"] = self._index(
                    table.columns[: None if self._exact else tables.MAX_COLUMNS]
                )
        return shape, columns, aspects

    def _index(self, index: Any) -> int:
        labels: Any
        if type(index).__name__ == "RangeIndex":
            labels = index.start, index.step
        else:
            labels = [self._column(index.get_level_values(level)) for level in range(index.nlevels)]
        return self._of([labels, list(index.names), repr(getattr(index, "freq", None))])

    def _column(self, column: Any) -> int:
        return zlib.crc32(str(column.dtype).encode(errors="replace"), self._values(column))

    def _values(self, column: Any) -> int:
        if tables.is_polars(column):
            if str(column.dtype) == "Object":
                return self._of(column.to_list())
            return int(column.to_frame("values").with_row_index().hash_rows().sum()) & 0xFFFFFFFF
        values = column.array
        content: Any = None
        if str(column.dtype) == "category":
            content = values.codes, self._column(values.categories), values.ordered
        elif hasattr(values, "asi8"):
            content = values.asi8
        elif hasattr(values, "_mask"):  # As floats, which `to_numpy` gives, large integers would be rounded.
            content = values.isna(), values.to_numpy(column.dtype.numpy_dtype, na_value=0)
        elif getattr(column.dtype, "storage", "").startswith("pyarrow"):
            content = self._arrow(values)
        if content is None:
            content = column.to_numpy()
            if not content.dtype.hasobject:
                return zlib.crc32(sys.modules["numpy"].ascontiguousarray(content).view("u1"))
            content = content.tolist()
        return self._of(content)

    @staticmethod
    def _arrow(values: Any) -> Any:
        chunked = values.__arrow_array__()
        if len(values) <= tables.SAMPLE_ROWS or "dictionary" in str(chunked.type):
            # NumPy is quicker, but would round integers that have gaps.
            return None if "string" in str(chunked.type) else chunked.to_pylist()
        joined = sys.modules["pyarrow"].concat_arrays(chunked.chunks)
        return [zlib.crc32(part) for part in joined.buffers()[1:] if part is not None], values.isna()


class _ChecksumPickler(pickle.Pickler):
    reduce: Any

    def reducer_override(self, value: Any) -> Any:
        return self.reduce(value)
