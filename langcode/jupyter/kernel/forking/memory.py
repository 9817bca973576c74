"""This process's mappings: the libraries that it has loaded, and the memory that it shares with others."""

from __future__ import annotations

import bisect
import ctypes
import mmap
import os
from typing import NamedTuple

_MAP_FIXED = 0x10
_STACK_BYTES = 1 << 16

# A semaphore that an earlier fork made private no longer has its name.
_renewed_semaphores: set[int] = set()


class Mapping(NamedTuple):
    start: int
    end: int
    path: str

    @property
    def is_semaphore(self) -> bool:
        return self.path.startswith("/dev/shm/sem.") or self.start in _renewed_semaphores


class Memory:
    def __init__(self) -> None:
        with open("/proc/self/maps", errors="replace") as file:
            lines = file.readlines()
        self.code = [_parse(line) for line in lines if " r-xp " in line]
        self.shared = [_parse(line) for line in lines if " rw-s " in line or " rwxs " in line]
        self._semaphores = [
            (mapping.start, ctypes.string_at(mapping.start, mapping.end - mapping.start))
            for mapping in self.shared
            if mapping.is_semaphore
        ]

    def libraries_under(self, thread: int) -> set[str] | None:
        """The libraries with code on a sleeping thread's stack, which is all that tells unnamed threads apart."""
        try:
            with open(f"/proc/self/task/{thread}/syscall") as registers, open("/proc/self/mem", "rb") as mem:
                stack = os.pread(mem.fileno(), _STACK_BYTES, int(registers.read().split()[-2], 16) & ~7)
        except (OSError, IndexError, ValueError):  # It is running, or has ended.
            return None
        starts = [mapping.start for mapping in self.code]
        found = set()
        for word in set(memoryview(stack[: len(stack) & ~7]).cast("Q")):
            mapping = self.code[bisect.bisect(starts, word) - 1]
            if mapping.start <= word < mapping.end:
                found.add(os.path.basename(mapping.path))
        return found

    def renew_semaphores(self) -> None:
        """In a fork. If the original were killed while it held one, such as tqdm's, the copy would wait for ever."""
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
