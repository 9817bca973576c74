"""GNU OpenMP, whose next parallel loop in a fork would wait for workers that are gone."""

from __future__ import annotations

import ctypes
import struct

from .hazards import FoundHazard
from .memory import Memory

_OMP_PAUSE_HARD = 2
_RTLD_DI_TLS_MODID = 9
_PT_TLS = 7


class OpenMP:
    """Creating this ends the workers of each loaded libgomp that can be paused.

    Many wheels bundle a libgomp too old for that. It finds its pool through the calling thread's own storage,
    which starts as zeros. A copy zeroes that again, and so looks like a thread that has never run a loop.
    """

    def __init__(self, memory: Memory) -> None:
        self._old: list[tuple[ctypes.CDLL, int, int]] = []
        self.hazards: list[FoundHazard] = []
        for path in memory.libraries_named("libgomp"):
            try:
                library = ctypes.CDLL(path)
                if hasattr(library, "omp_pause_resource_all"):
                    library.omp_pause_resource_all(_OMP_PAUSE_HARD)
                else:
                    self._old.append((library, _thread_storage(library), _thread_storage_size(path)))
            except (OSError, AttributeError, ValueError):
                self.hazards.append(FoundHazard("thread", f"the OpenMP threads of {path} cannot be paused"))

    def revive(self) -> None:
        """In a fork: make each old libgomp start new workers."""
        for library, address, size in self._old:
            threads = library.omp_get_max_threads()
            ctypes.memset(address, 0, size)
            library.omp_set_num_threads(threads)


def _thread_storage(library: ctypes.CDLL) -> int:
    libc, index = ctypes.CDLL(None), (ctypes.c_size_t * 2)()
    if libc.dlinfo(ctypes.c_void_p(library._handle), _RTLD_DI_TLS_MODID, index) or not index[0]:
        raise ValueError("it has no thread storage")
    locate = libc["__tls_get_addr"]
    locate.restype = ctypes.c_void_p
    return int(locate(index))


def _thread_storage_size(path: str) -> int:
    """From the program headers of a 64-bit, little-endian ELF file."""
    with open(path, "rb") as file:
        magic, table, entry_size, entries = struct.unpack("<6s26xQ14xHH", file.read(58))
        for number in range(entries if magic == b"\x7fELF\x02\x01" else 0):
            file.seek(table + number * entry_size)
            kind, initialised, size = struct.unpack("<I28xQQ", file.read(48))
            if kind == _PT_TLS and not initialised:
                return int(size)
    raise ValueError("its thread storage does not start as zeros")
