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

_PAGE = mmap.PAGESIZE
_BLOCK_PAGES = 8192
"""Pages are looked up in blocks of this many, which the arrays that lie in a block share."""
_ALARM_PAGES = 32

_MAYBE_WRITTEN, _SHARED, _ZEROS, _NOT_PRIVATE = 0, 1, 2, 4
"""The states of a page. The bitwise "and" of two different ones is `_MAYBE_WRITTEN`."""
_PRESENT, _SWAPPED, _FILE, _EXCLUSIVE = 0x80, 0x40, 0x20, 0x01
"""Flags in the highest byte of a page's entry in /proc/self/pagemap."""
_STATE_OF_FLAGS = bytes(
    _MAYBE_WRITTEN if flags & (_SWAPPED | _FILE | _EXCLUSIVE) else _SHARED if flags & _PRESENT else _ZEROS
    for flags in range(256)
)
_PAGEMAP_SCAN, _PAGE_IS_PFNZERO = 0xC0606610, 1 << 5
_WRITTEN_RUN = re.compile(b"\0\0*")  # This is searched for much faster than \0+.
_PRIVATE_MEMORY = re.compile(rb"\n(\w+)-(\w+) rw.p \w+ 00:00 0 ")

_found_runs = (ctypes.c_uint64 * (3 * _BLOCK_PAGES))()
"""Where `_PAGEMAP_SCAN` puts the start, the end and the flags of each run of pages that it finds."""


class PageWatch:
    """Watches spans of memory. Make one while the kernel's memory is still that of its checkpoint.

    Making one raises `OSError` if the system cannot tell which pages are written.
    """

    def __init__(self) -> None:
        self._alarm = _ForkAlarm()
        self._private = _private_memory()
        self._states: dict[int, bytes] = {}
        """For each block that holds watched memory, the state that each of its pages has had all the time."""
        self._edges: dict[tuple[int, int], list[int]] = {}
        self._is_blind = False
        if any(self._states_of(self._alarm.pages)):
            raise OSError("A page that has just been written does not show as written.")

    def add(self, start: int, end: int) -> bool:
        """Watch the memory between two addresses. Returns False if the checkpoint may not have the same bytes."""
        touched = range(start // _PAGE, (end - 1) // _PAGE + 1)
        if _NOT_PRIVATE in self._states_of(touched) or _MAYBE_WRITTEN in self._states_of(
            _whole_pages(start, end)
        ):
            return False
        self._edges[start, end] = [_checksum(*edge) for edge in _edges_of(start, end)]
        return True

    def look(self) -> None:
        """Note which pages have been written by now. This never raises."""
        if self._is_blind:
            return
        try:
            for block, states in _read_states(self._states, _private_memory()).items():
                if states != self._states[block]:
                    both = int.from_bytes(states, "big") & int.from_bytes(self._states[block], "big")
                    self._states[block] = both.to_bytes(_BLOCK_PAGES, "big")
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

    def written(self, start: int, end: int) -> list[tuple[int, int]] | None:
        """Return the parts of a span that may have been written by the last `look`, or None if that is not known.

        The span must still be readable.
        """
        if self._is_blind or (start, end) not in self._edges:
            return None
        edges = zip(_edges_of(start, end), self._edges[start, end])
        found = [edge for edge, checksum in edges if _checksum(*edge) != checksum]
        pages = _whole_pages(start, end)
        if _MAYBE_WRITTEN in (states := self._states_of(pages)):
            runs = (run.span() for run in _WRITTEN_RUN.finditer(states))
            found += [((pages.start + first) * _PAGE, (pages.start + stop) * _PAGE) for first, stop in runs]
        return found

    def _states_of(self, pages: range) -> bytes:
        blocks = range(pages.start // _BLOCK_PAGES, (pages.stop - 1) // _BLOCK_PAGES + 1)
        if unread := [block for block in blocks if block not in self._states]:
            self._states.update(_read_states(unread, self._private))
        first = pages.start % _BLOCK_PAGES
        return b"".join(map(self._states.__getitem__, blocks))[first : first + len(pages)]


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


def _read_states(blocks: Iterable[int], private: list[range]) -> dict[int, bytes]:
    """Return, for each block, the state of each of its pages."""
    by_block = {}
    with open("/proc/self/pagemap", "rb", buffering=0) as file:
        for block in blocks:
            first, last = block * _BLOCK_PAGES, (block + 1) * _BLOCK_PAGES
            states = bytearray([_NOT_PRIVATE]) * _BLOCK_PAGES
            for mapping in [each for each in private if each.start < last and each.stop > first]:
                start, stop = max(mapping.start, first), min(mapping.stop, last)
                entries = os.pread(file.fileno(), (stop - start) * 8, start * 8)
                if len(entries) != (stop - start) * 8:
                    raise OSError("/proc/self/pagemap is cut short.")
                flags = entries[7 if sys.byteorder == "little" else 0 :: 8]
                states[start - first : stop - first] = flags.translate(_STATE_OF_FLAGS)
                for zeros in _zero_pages(file.fileno(), start, stop):
                    states[zeros.start - first : zeros.stop - first] = bytes([_ZEROS]) * len(zeros)
            by_block[block] = bytes(states)
    return by_block


def _zero_pages(pagemap: int, start: int, stop: int) -> list[range]:
    """Return the runs of pages, between two page numbers in one block, that are mapped to the page of zeros."""
    span, output = (start * _PAGE, stop * _PAGE), (ctypes.addressof(_found_runs), _BLOCK_PAGES)
    # The size and the fields of `struct pm_scan_arg`.
    request = struct.pack("12Q", 96, 0, *span, 0, *output, 0, 0, _PAGE_IS_PFNZERO, 0, _PAGE_IS_PFNZERO)
    count = fcntl.ioctl(pagemap, _PAGEMAP_SCAN, bytearray(request))
    return [_whole_pages(*_found_runs[3 * number : 3 * number + 2]) for number in range(count)]
