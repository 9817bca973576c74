"""Tells which memory a kernel may have written since its checkpoint, without reading that memory.

A kernel shares its pages with its checkpoint, and gets a copy of its own when it first writes to one, even through a
system call. /proc/self/pagemap says whether a page is shared, but not with whom. So a shared page counts as unwritten
only once the other ways of sharing are ruled out:

- Pages of files and of shared mappings can be changed from outside. Only private, anonymous memory is watched.
- Memory that was given back to the system reads as the one page of zeros that all processes share. Linux names such
  pages from version 6.7 on, which is therefore needed.
- Linux can merge equal pages (KSM). Nothing is known while it has merged any of this process's.
- A later fork shares the written pages again. Nothing is known after one, unless it was made inside `around_fork`.
"""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import mmap
import os
import re
import resource
import struct
import sys
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

_PAGE = mmap.PAGESIZE
_BLOCK_PAGES = 8192
"""Pages are looked up in blocks of this many, which the arrays that lie in a block share."""
_ALARM_PAGES = 32

_NOT_PRIVATE, _UNSHARED, _SHARED, _ZEROS = range(4)
"""The states of a page. A page is unwritten if it was `_SHARED` or `_ZEROS`, and still is the same."""
_PRESENT, _SWAPPED, _FILE, _EXCLUSIVE = 0x80, 0x40, 0x20, 0x01
"""Flags in the highest byte of a page's entry in /proc/self/pagemap."""
_STATE_OF_FLAGS = bytes(
    _UNSHARED if flags & (_SWAPPED | _FILE | _EXCLUSIVE) else _SHARED if flags & _PRESENT else _ZEROS
    for flags in range(256)
)
_PAGEMAP_SCAN, _PAGE_IS_PFNZERO = 0xC0606610, 1 << 5
_PRIVATE_MEMORY = re.compile(rb"\n(\w+)-(\w+) rw.p \w+ 00:00 0 ")


class PageWatch:
    """Watches spans of memory. Make one while the kernel's memory is still that of its checkpoint.

    NumPy must have been imported. Making one raises `OSError` if the system cannot tell which pages are written.
    """

    def __init__(self) -> None:
        self._alarm = _ForkAlarm()
        self._private = _private_memory()
        self._first_states: dict[int, Any] = {}
        """For each block that holds watched memory, the state of each of its pages when the watch began."""
        self._written: dict[int, Any] = {}
        """For each of those blocks, whether each page has been seen in another state."""
        self._edges: dict[tuple[int, int], list[int]] = {}
        self._is_blind = False
        if (self._states_at_first(self._alarm.pages) != _UNSHARED).any():
            raise OSError("A page that has just been written does not show as written.")

    def _states_at_first(self, pages: range) -> Any:
        if unread := [block for block in _blocks_of(pages) if block not in self._first_states]:
            self._first_states.update(_read_states(unread, self._private))
        return _states_of(self._first_states, pages)

    def add(self, start: int, end: int) -> bool:
        """Watch the memory between two addresses. Returns False if the checkpoint may not have the same bytes."""
        pages, whole = range(start // _PAGE, -(-end // _PAGE)), _whole_pages(start, end)
        states = self._states_at_first(pages)
        inner = states[whole.start - pages.start :][: len(whole)]
        if states.min() == _NOT_PRIVATE or inner.min(initial=_SHARED) < _SHARED:
            return False
        self._edges[start, end] = [_checksum(*edge) for edge in _edges_of(start, end)]
        return True

    def look(self) -> None:
        """Note which pages have been written by now. This never raises."""
        if self._is_blind:
            return
        try:
            for block, states in _read_states(self._first_states, _private_memory()).items():
                self._written[block] = self._written.get(block, False) | (states != self._first_states[block])
            # These come last, so that they also cover a fork or a merge during the reading.
            self._is_blind = _has_merged_pages() or self._alarm.has_gone_off()
        except BaseException:  # Such as a lack of descriptors, or whatever a cell's signal handler raises.
            self._is_blind = True

    @contextlib.contextmanager
    def around_fork(self) -> Iterator[None]:
        """Keep watching through one fork. Nothing may write to the watched memory during the block."""
        self.look()
        yield
        self._alarm.has_gone_off()

    def written(self, start: int, end: int) -> Any:
        """Return an array with the address of each page of a span that may have been written by the last `look`.

        The span must be readable. Returns None if it was not added, or if nothing is known.
        """
        if self._is_blind or (start, end) not in self._edges:
            return None
        numpy, pages = sys.modules["numpy"], _whole_pages(start, end)
        edges = [
            address
            for edge, checksum in zip(_edges_of(start, end), self._edges[start, end])
            if _checksum(*edge) != checksum
            for address in range(edge[0] - edge[0] % _PAGE, edge[1], _PAGE)
        ]
        inner = numpy.flatnonzero(_states_of(self._written, pages)) if pages else numpy.empty(0, "int64")
        return numpy.concatenate([numpy.array(edges, "int64"), (inner + pages.start) * _PAGE])


class _ForkAlarm:
    """Notices any fork of this process, even by compiled code, and even if the child has ended.

    A fork write-protects every page, so the next write to each one is a page fault, and Linux counts those. The
    alarm writes to many pages, to tell their faults from the few that Python itself may cause meanwhile.
    """

    def __init__(self) -> None:
        self._memory = mmap.mmap(-1, _ALARM_PAGES * _PAGE, flags=mmap.MAP_PRIVATE)
        with contextlib.suppress(OSError):  # In a huge page, one fault would do for all. Linux may have none.
            self._memory.madvise(mmap.MADV_NOHUGEPAGE)
        address = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
        self.pages = _whole_pages(address, address + len(self._memory))
        if not self.has_gone_off():  # The first write to a new page is a fault too.
            raise OSError("Page faults are not counted.")

    def has_gone_off(self) -> bool:
        """Whether there has been a fork since the last call."""
        faults = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        self._memory[::_PAGE] = b"\1" * _ALARM_PAGES
        return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - faults >= _ALARM_PAGES // 2


def _whole_pages(start: int, end: int) -> range:
    """The numbers of the pages that lie wholly in a span."""
    return range(-(-start // _PAGE), end // _PAGE)


def _edges_of(start: int, end: int) -> list[tuple[int, int]]:
    """The parts of a span outside its whole pages. Other objects write to those pages, so their bytes are compared."""
    pages = _whole_pages(start, end)
    return [(start, pages.start * _PAGE), (pages.stop * _PAGE, end)] if pages else [(start, end)]


def _checksum(start: int, end: int) -> int:
    return zlib.crc32(ctypes.string_at(start, end - start))


def _blocks_of(pages: range) -> range:
    return range(pages.start // _BLOCK_PAGES, pages[-1] // _BLOCK_PAGES + 1)


def _states_of(by_block: dict[int, Any], pages: range) -> Any:
    """Cut the part for some pages out of arrays that each have one value for each page of a block."""
    joined = sys.modules["numpy"].concatenate([by_block[block] for block in _blocks_of(pages)])
    return joined[pages.start % _BLOCK_PAGES :][: len(pages)]


def _private_memory() -> list[range]:
    """The numbers of the pages in each private, anonymous mapping."""
    with open("/proc/self/maps", "rb", buffering=0) as file:
        found = _PRIVATE_MEMORY.findall(b"\n" + file.readall())
    return [_whole_pages(int(start, 16), int(end, 16)) for start, end in found]


def _has_merged_pages() -> bool:
    try:
        with open("/proc/self/ksm_merging_pages", "rb", buffering=0) as file:
            return int(file.read()) != 0
    except FileNotFoundError:  # This Linux was built without KSM.
        return False


def _read_states(blocks: Iterable[int], private: list[range]) -> dict[int, Any]:
    """Return, for each block, an array with the state of each of its pages."""
    numpy, by_block = sys.modules["numpy"], {}
    with open("/proc/self/pagemap", "rb", buffering=0) as file:
        for block in blocks:
            first, last = block * _BLOCK_PAGES, (block + 1) * _BLOCK_PAGES
            states = by_block[block] = numpy.full(_BLOCK_PAGES, _NOT_PRIVATE, "uint8")
            for mapping in [each for each in private if each.start < last and each.stop > first]:
                start, stop = max(mapping.start, first), min(mapping.stop, last)
                entries = os.pread(file.fileno(), (stop - start) * 8, start * 8)
                flags = entries[7 if sys.byteorder == "little" else 0 :: 8]
                if len(flags) != stop - start:
                    raise OSError("/proc/self/pagemap is cut short.")
                states[start - first : stop - first] = numpy.frombuffer(
                    flags.translate(_STATE_OF_FLAGS), "uint8"
                )
                # This comes second. A page that turns into zeros between the two steps is then not missed.
                for zeros in _zero_pages(file.fileno(), start, stop):
                    states[zeros.start - first : zeros.stop - first] = _ZEROS
    return by_block


def _zero_pages(pagemap: int, start: int, stop: int) -> Iterator[range]:
    """Yield each run of pages, between two page numbers, that are mapped to the page of zeros."""
    found = sys.modules["numpy"].empty((stop - start, 3), "uint64")
    # This is `struct pm_scan_arg`. Each row of `found` gets a run's start, its end, and its flags.
    span, output = (start * _PAGE, stop * _PAGE), (found.ctypes.data, len(found))
    request = struct.pack("12Q", 96, 0, *span, 0, *output, 0, 0, _PAGE_IS_PFNZERO, 0, _PAGE_IS_PFNZERO)
    for begin, end, _ in found[: fcntl.ioctl(pagemap, _PAGEMAP_SCAN, bytearray(request))].tolist():
        yield _whole_pages(begin, end)
