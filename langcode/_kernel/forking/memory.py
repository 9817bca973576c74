"""Reads this process's memory map, to find its loaded libraries and the memory that it shares with others."""

from __future__ import annotations

import bisect
import ctypes
import errno
import fcntl
import functools
import mmap
import os
import struct
from typing import NamedTuple

_MAP_FIXED = 0x10
_STACK_BYTES = 1 << 16

_PROCMAP_QUERY = 0xC0686611
_WRITABLE, _SHARED, _AT_OR_AFTER_ADDRESS = 0x02, 0x08, 0x10
_FIRST_WRITABLE_AND_SHARED = struct.pack("QQ88x", 104, _WRITABLE | _SHARED | _AT_OR_AFTER_ADDRESS)
"""A `struct procmap_query`: its size, its flags, and zeros for the address to search from and for the answer."""

_renewed_semaphores: set[int] = set()
"""The addresses of the semaphores that `renew_semaphores` replaced. They no longer have a path to know them by."""


class MemoryRegion(NamedTuple):
    """One line of /proc/self/maps."""

    start: int
    end: int
    path: str

    @property
    def is_semaphore(self) -> bool:
        return self.path.startswith("/dev/shm/sem.") or self.start in _renewed_semaphores


class MemoryMap:
    """The memory map before one fork. `shared` lists the writable regions that a fork would share, and not copy.

    Linux takes about as long to print the map as to fork, so it is read only if it is needed.
    """

    def __init__(self) -> None:
        self.shared: list[MemoryRegion] = []
        if may_share_memory("self"):
            self.shared = self._mappings_with(" rw-s ") + self._mappings_with(" rwxs ")
        self._semaphores = [
            (mapping.start, ctypes.string_at(mapping.start, mapping.end - mapping.start))
            for mapping in self.shared
            if mapping.is_semaphore
        ]

    @functools.cached_property
    def _text(self) -> str:
        with open("/proc/self/maps", "rb", buffering=0) as file:
            return os.fsdecode(file.readall())

    def _mappings_with(self, part: str) -> list[MemoryRegion]:
        """Return the regions whose line in the map contains `part`, such as the permissions " r-xp "."""
        lines = self._text.split("\n") if part in self._text else []
        return [_parse(line) for line in lines if part in line]

    @functools.cached_property
    def code(self) -> list[MemoryRegion]:
        return self._mappings_with(" r-xp ")

    @functools.cached_property
    def _writable(self) -> list[MemoryRegion]:
        return self._mappings_with(" rw-p ") + self._mappings_with(" rwxp ")

    def libraries_named(self, part: str) -> set[str]:
        """Return the paths of the loaded libraries that have `part` in their file's name."""
        return {found.path for found in self._mappings_with(part) if part in os.path.basename(found.path)}

    def libraries_on_stack(self, thread: int) -> set[str] | None:
        """Return the names of the libraries that a thread's stack points into.

        Most native threads have no useful name, so this is the only way to tell which library started one.
        Returns None if the stack cannot be found, because the thread is running or is newer than this map.
        """
        try:
            with open(f"/proc/self/task/{thread}/syscall") as registers, open("/proc/self/mem", "rb") as mem:
                pointer = int(registers.read().split()[-2], 16) & ~7
                # Stop at the stack's end. Past it lies the data of some library, which would be counted too.
                (end,) = (each.end for each in self._writable if each.start <= pointer < each.end)
                stack = os.pread(mem.fileno(), min(_STACK_BYTES, end - pointer), pointer)
        except (OSError, IndexError, ValueError):
            return None
        starts = [mapping.start for mapping in self.code]
        found = set()
        for word in set(memoryview(stack[: len(stack) & ~7]).cast("Q")):
            mapping = self.code[bisect.bisect(starts, word) - 1]
            if mapping.start <= word < mapping.end:
                found.add(os.path.basename(mapping.path))
        return found

    def renew_semaphores(self) -> None:
        """In a fork, replace each shared semaphore, such as tqdm's lock, with a private copy.

        Otherwise the original could be killed while it holds the semaphore, and the fork would wait for ever.
        """
        if not self._semaphores:
            return
        map_memory = ctypes.CDLL(None).mmap
        map_memory.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
        for start, content in self._semaphores:
            flags = mmap.MAP_SHARED | mmap.MAP_ANONYMOUS | _MAP_FIXED
            map_memory(start, len(content), mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, 0)
            ctypes.memmove(start, content, len(content))
        _renewed_semaphores.clear()
        _renewed_semaphores.update(start for start, _ in self._semaphores)


def may_share_memory(process: int | str) -> bool:
    """Return False if Linux says that a process has no writable, shared region. It can be asked since version 6.11."""
    descriptor = os.open(f"/proc/{process}/maps", os.O_RDONLY)
    try:
        fcntl.ioctl(descriptor, _PROCMAP_QUERY, _FIRST_WRITABLE_AND_SHARED)
    except OSError as error:
        return error.errno != errno.ENOENT
    finally:
        os.close(descriptor)
    return True


def _parse(line: str) -> MemoryRegion:
    span, _, _, _, _, *path = line.rstrip("\n").split(maxsplit=5)
    start, end = span.split("-")
    return MemoryRegion(int(start, 16), int(end, 16), "".join(path))
