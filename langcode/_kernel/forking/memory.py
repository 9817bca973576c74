"""This process's mappings: the libraries that it has loaded, and the memory that it shares with others."""

from __future__ import annotations

import bisect
import ctypes
import functools
import mmap
import os
from typing import NamedTuple

_MAP_FIXED = 0x10
_STACK_BYTES = 1 << 16

# A semaphore that an earlier fork made private no longer has its name.
_renewed_semaphores: set[int] = set()


class Mapping(NamedTuple):
    """One line of /proc/self/maps."""

    start: int
    end: int
    path: str

    @property
    def is_semaphore(self) -> bool:
        return self.path.startswith("/dev/shm/sem.") or self.start in _renewed_semaphores


class Memory:
    """The mappings at one moment. `shared` are those that a fork would share, and could write."""

    def __init__(self) -> None:
        with open("/proc/self/maps", "rb", buffering=0) as file:
            self._text = os.fsdecode(file.readall())
        self.shared = self._select(" rw-s ") + self._select(" rwxs ")
        self._semaphores = [
            (mapping.start, ctypes.string_at(mapping.start, mapping.end - mapping.start))
            for mapping in self.shared
            if mapping.is_semaphore
        ]

    def _select(self, part: str) -> list[Mapping]:
        lines = self._text.split("\n") if part in self._text else []
        return [_parse(line) for line in lines if part in line]

    @functools.cached_property
    def code(self) -> list[Mapping]:
        return self._select(" r-xp ")

    @functools.cached_property
    def _writable(self) -> list[Mapping]:
        return self._select(" rw-p ") + self._select(" rwxp ")

    def libraries_named(self, part: str) -> set[str]:
        """Return the paths of the loaded libraries that have `part` in their file's name."""
        return {found.path for found in self._select(part) if part in os.path.basename(found.path)}

    def libraries_under(self, thread: int) -> set[str] | None:
        """Return the libraries with code on a thread's stack, which is all that tells unnamed threads apart.

        The stack of a thread that is running, or is newer than these mappings, cannot be found, and gives None.
        """
        try:
            with open(f"/proc/self/task/{thread}/syscall") as registers, open("/proc/self/mem", "rb") as mem:
                pointer = int(registers.read().split()[-2], 16) & ~7
                # What lies past the stack's end is any library's data, with pointers to that library's code.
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
        """In a fork: stop sharing semaphores, such as tqdm's. The original could be killed while it holds one."""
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


def _parse(line: str) -> Mapping:
    span, _, _, _, _, *path = line.rstrip("\n").split(maxsplit=5)
    start, end = span.split("-")
    return Mapping(int(start, 16), int(end, 16), "".join(path))
