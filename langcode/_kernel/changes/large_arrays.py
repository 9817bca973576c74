"""Compares large arrays and columns by reading only the parts that a cell may have written.

An "array" here is a NumPy array, a PyArrow `ChunkedArray`, or a pandas column's nullable or Arrow-backed values.

1. A survey that has an exact checkpoint leaves large arrays out of its fingerprints. An `ArrayWatch` notes where they
   are in memory, and watches those pages (`forking/written_pages.py`).
2. Afterwards, `read_again` takes checksums of the pieces that may have been written. That is every piece if another
   array has taken the first one's place, or if the system cannot tell. It is none if the cell only read the array.
3. If there are any, `differs` reads the same pieces in a fork of the checkpoint, which still has the old values.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import sys
import zlib
from collections.abc import Iterator
from typing import Any, TypedDict

from ..introspection import get_shell, is_a, library_class, package_of
from .fingerprints import Fingerprint, Place

_SMALL_BYTES = 64 << 10
"""A smaller array is quicker to read than to watch."""
_READ_AT_ONCE_BYTES = 4 << 20
"""A survey reads this much of its arrays anyway, since that is quicker than asking the checkpoint later."""
_OBJECT_BYTES = 256
"""Reading one Python object takes about as long as reading this many bytes."""
_JOINED_BYTES = 256 << 10
"""Written pages that are this close are read as one run, so that scattered writes do not make countless pieces."""
_PIECE_VALUES = 1 << 20

Span = tuple[int, int]
"""The address of a stretch of memory, and the address just after it."""

_watches: dict[str, ArrayWatch] = {}
"""The watch of the latest survey, by its `name`, until that survey is compared."""


class Pieces(TypedDict):
    """What an array holds now, in the parts that may have been written.

    Attributes:
        place: Where the array is in its variable.
        by_memory: Whether rows are counted in the order of the array's memory, rather than along its first axis.
        rows: For each piece, its first row, the row after its last, and its checksum.
    """

    place: list[Any]
    by_memory: bool
    rows: list[tuple[int, int, int]]


class ArrayWatch:
    """The large arrays that one survey has left unread."""

    def __init__(self) -> None:
        self.name = os.urandom(8).hex()
        self._allowance = _READ_AT_ONCE_BYTES
        self._pages: Any = None
        self._is_possible = True
        self._kept_alive: list[Any] = []

    def leave_out(self, place: Place, array: Any) -> bool:
        """Start to watch an array, and return True. Return False if the survey has to read it."""
        has_objects = _is_numpy(array) and array.dtype.hasobject
        cost = array.size * _OBJECT_BYTES if has_objects else array.nbytes
        if cost < _SMALL_BYTES or not self._is_possible:
            return False
        if cost <= self._allowance:
            self._allowance -= cost
            return False
        try:
            self._pages = self._pages or self._start()
            spans = _spans(array)
            is_watched = bool(spans) and all(self._pages.add(*span) for span in spans)
        except OSError:
            self._is_possible = False
            return False
        if not is_watched or (has_objects and not _holds_only_constants(array)):
            return False
        if has_objects:
            # The two ends of a span are compared by their bytes, which here are the addresses of objects. If one of
            # those objects were freed, a different one could get its address.
            rows, count = _in_memory_order(array), mmap.PAGESIZE // array.itemsize
            self._kept_alive += rows[:count].tolist(), rows[-count:].tolist()
        return True

    def _start(self) -> Any:
        if sys.platform != "linux":
            raise OSError("Pages cannot be watched here.")
        from ..forking.written_pages import PageWatch

        pages = PageWatch()
        _watches.clear()
        _watches[self.name], get_shell().around_checkpoint = self, pages.around_fork
        return pages

    @staticmethod
    def end(name: str | None) -> ArrayWatch | None:
        """Stop a watch, and return it for `read_again`. None if another survey or kernel has come in between."""
        if (watch := _watches.pop(name or "", None)) is not None:
            get_shell().around_checkpoint = contextlib.nullcontext
            watch._pages.look()
        return watch

    def written(self, array: Any) -> list[list[Span]] | None:
        """Return the written parts of each of an array's spans, or None if they are not known."""
        found = [self._pages.written(*span) for span in _spans(array)]
        return None if any(each is None for each in found) else found


def layout_of(array: Any) -> int:
    """Return a checksum of where an array's values are in memory. It is equal for two views of the same values."""
    layout: list[Any] = [_spans(array)]
    if (chunked := _arrow_values(array)) is not None:
        layout += [(chunk.offset, len(chunk)) for chunk in chunked.chunks]
    for part in _numpy_parts(array):
        # The owner matters, as `realloc` can move another array's shared pages to the address of one that was freed.
        layout += part.shape, part.strides, id(_owner_of(part))
    return zlib.crc32(repr(layout).encode())


def read_again(place: Place, array: Any, layout: int, watch: ArrayWatch | None) -> Pieces:
    """Read what may have been written of the array that is now at a place. `layout` is that of the one before."""
    written = watch.written(array) if watch is not None and layout == layout_of(array) else None
    rows: list[tuple[int, int]] | None = None
    if written is not None and not any(written):
        rows = []
    elif written is not None and (parts := _numpy_parts(array)):
        rows = _rows_at([_in_memory_order(part) for part in parts], written)
    by_memory = rows is not None
    if rows is None:
        rows = list(_split(array, 0, len(array)))
    elif rows:
        array = _in_memory_order(array)
        rows = [piece for run in rows for piece in _split(array, *run)]
    checksums = [(start, stop, _checksum(array[start:stop])) for start, stop in rows]
    return {"place": list(place), "by_memory": by_memory, "rows": checksums}


def differs(array: Any, pieces: Pieces) -> bool:
    """In a fork of the checkpoint: whether the old array holds anything else than what `read_again` found."""
    if pieces["by_memory"]:
        array = _in_memory_order(array)
    return any(_checksum(array[start:stop]) != checksum for start, stop, checksum in pieces["rows"])


def _checksum(piece: Any) -> int:
    if _is_numpy(piece):
        piece.flags.writeable = False  # The flag is part of a fingerprint, but is no part of the values.
    elif package_of(type(piece)) == "pandas":
        piece = sys.modules["pandas"].Series(piece, copy=False)
    else:
        return Fingerprint(piece.combine_chunks(), exact=True).checksum
    return Fingerprint(piece, exact=True).checksum


def _split(array: Any, start: int, stop: int) -> Iterator[tuple[int, int]]:
    """Cut some rows into pieces, so that `differs` can stop at the first piece that differs."""
    step = max(1, _PIECE_VALUES * len(array) // (array.size or 1)) if _is_numpy(array) else _PIECE_VALUES
    return ((row, min(row + step, stop)) for row in range(start, stop, step))


def _in_memory_order(array: Any) -> Any:
    """Return a view whose first axis takes the longest steps through memory."""
    if not _is_numpy(array):
        return array
    if array.flags.forc:
        return array.ravel("K")
    steps = [abs(stride) * (size > 1) for size, stride in zip(array.shape, array.strides)]
    return array.swapaxes(0, steps.index(max(steps)))


def _rows_at(parts: list[Any], written: list[list[Span]]) -> list[tuple[int, int]] | None:
    """Return the runs of rows that may have values in the written pages, or None if the rows do not go forwards."""
    runs = []
    for part, spans in zip(parts, written):
        if (stride := part.strides[0]) <= 0:
            return None
        start, end = _span_of(part[:1])
        runs += [
            (max((low - end) // stride + 1, 0), min((high - 1 - start) // stride + 1, len(part)))
            for low, high in spans
        ]
    gap = _JOINED_BYTES // parts[0].strides[0]
    joined: list[tuple[int, int]] = []
    for first, stop in sorted(runs):
        if joined and first <= joined[-1][1] + gap:
            joined[-1] = joined[-1][0], max(stop, joined[-1][1])
        else:
            joined.append((first, stop))
    return joined


def _spans(array: Any) -> list[Span]:
    """Return the memory that holds an array's values, or an empty list if that is not known."""
    if (chunked := _arrow_values(array)) is None:
        return [_span_of(part) for part in _numpy_parts(array)]
    kind = chunked.type
    # Of a nested type or a dictionary, `buffers` does not tell everything.
    if kind.num_fields or is_a(kind, _arrow_classes("DictionaryType", "BaseExtensionType")):
        return []
    buffers = [buffer for chunk in chunked.chunks for buffer in chunk.buffers() if buffer is not None]
    is_in_memory = all(each.is_cpu for each in buffers)
    return [(each.address, each.address + each.size) for each in buffers if each.size and is_in_memory]


def _span_of(array: Any) -> Span:
    start = array.ctypes.data
    if array.flags.forc:
        return start, start + array.nbytes
    reaches = [(size - 1) * stride for size, stride in zip(array.shape, array.strides)]
    return (
        start + sum(each for each in reaches if each < 0),
        start + sum(each for each in reaches if each > 0) + array.itemsize,
    )


def _numpy_parts(array: Any) -> list[Any]:
    """Return the NumPy arrays that hold all of an array's values, row for row."""
    if _is_numpy(array):
        # NumPy's own strings, and objects in records, are stored elsewhere.
        return [array] if array.dtype.kind == "O" or not array.dtype.hasobject else []
    return [array._data, array._mask] if hasattr(array, "_mask") else []


def _arrow_values(array: Any) -> Any:
    return array if is_a(array, _arrow_classes("ChunkedArray")) else getattr(array, "_pa_array", None)


def _arrow_classes(*names: str) -> tuple[Any, ...]:
    return tuple(library_class("pyarrow", name) for name in names)


def _is_numpy(array: Any) -> bool:
    return is_a(array, library_class("numpy", "ndarray"))


def _owner_of(array: Any) -> Any:
    while True:
        base = array.base if _is_numpy(array) else array.obj if type(array) is memoryview else None
        if base is None:
            return array
        array = base


def _holds_only_constants(array: Any) -> bool:
    """Whether an array of objects can change only by being written to, since none of its objects can change."""
    pandas = sys.modules.get("pandas")
    constants = {str, bytes, int, float, complex, bool, type(None)}
    constants |= {library_class("decimal", "Decimal"), library_class("datetime", "date")}
    constants |= {type(getattr(pandas, name, None)) for name in ("NA", "NaT")}
    try:
        return constants.issuperset(map(type, array.flat))
    except TypeError:  # A metaclass has made its classes unhashable.
        return False
