"""Finds the threads that make a fork unsafe.

A fork has only the thread that called `os.fork`. Code that waits for any other thread would hang there. So
every other thread is a hazard, unless it belongs to a library that is known to manage without it. A *native*
thread is one that Python did not start.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
import threading
import time
from collections.abc import Callable

from .hazards import FoundHazard
from .memory import MemoryMap

_SAFE_LIBRARIES = re.compile(r"openblas|libarrow|libmkl|libiomp|libomp|libgomp")
"""Libraries that start their threads again after a fork, or work without them."""
_UNSAFE_LIBRARIES = re.compile("duckdb|polars")
"""Libraries whose threads are unsafe even if a safe library is on the stack too, because they called it."""
_SYSTEM_LIBRARIES = re.compile(
    r"(libc|libm|libgcc_s|libstdc\+\+|libpthread|ld|libpython|python)([-.\d]|$)|\["
)
"""Libraries that are on every thread's stack, and so say nothing about who started the thread."""
_SETTLE_SECONDS = 0.1
"""How long to wait for threads that have just been told to end, or are finishing a job."""
_SPIN_SECONDS = 0.3
"""How long to wait for busy native threads, whose stacks cannot be read. Intel's OpenMP spins 0.2 s after a job."""

_libraries: dict[int, set[str]] = {}
"""The libraries on each native thread's stack, by thread id. This is a cache, as reading a stack is slow."""
_last_unsafe: set[int] = set()
"""The ids of the threads that the last call of `find_hazards` reported."""


def still_unsafe() -> set[int]:
    """Return the ids of the threads that were hazards last time, and still exist. This reads no stacks."""
    return _last_unsafe & _all_ids() if _last_unsafe else set()


def of_library(name: str, memory: MemoryMap) -> set[int]:
    """Return the ids of the idle native threads that have the named library on their stack."""
    return {
        thread
        for thread in _native_ids()
        if any(name in each for each in _libraries_of(thread, memory) or ())
    }


def may_include(name: str) -> bool:
    """Whether some native thread has the named library on its stack, or has a stack that is not known yet."""
    return any(
        thread not in _libraries or any(name in each for each in _libraries[thread])
        for thread in _native_ids()
    )


def find_hazards(memory: MemoryMap, replaceable: Callable[[], set[int]], *, wait: bool) -> list[FoundHazard]:
    """Return a hazard for each thread that a fork cannot do without.

    Args:
        memory: The process's memory map.
        replaceable: Returns the ids of threads to ignore, because a fork can replace them.
        wait: Give the threads a moment to end or to become idle, unless one of them was a hazard last time too.
    """
    start = time.monotonic()
    while True:
        found, unknown = _unsafe_threads(memory, replaceable())
        longest_wait = _SPIN_SECONDS if unknown == found.keys() else _SETTLE_SECONDS
        if not (found and wait) or _last_unsafe & found.keys() or time.monotonic() - start > longest_wait:
            break
        if unknown == found.keys():
            _stop_openblas(memory)
        time.sleep(0.002)
    _last_unsafe.clear()
    _last_unsafe.update(found)
    return sorted(FoundHazard("thread", description) for description in found.values())


def _unsafe_threads(memory: MemoryMap, replaceable: set[int]) -> tuple[dict[int, str], set[int]]:
    """Return the unsafe threads' descriptions by id, and the ids of those whose stacks could not be read."""
    found, unknown = {}, set()
    for thread in _python_threads():
        if thread is not threading.current_thread() and thread.native_id not in replaceable:
            found[thread.native_id or 0] = f"the thread {thread.name!r} is running"
    for number in _native_ids() - replaceable:
        libraries = _libraries_of(number, memory)
        names = " ".join(libraries or ())
        if _SAFE_LIBRARIES.search(names) and not _UNSAFE_LIBRARIES.search(names):
            continue
        if (name := _name_of(number)) is not None:
            owners = ", ".join(sorted(each for each in libraries or () if not _SYSTEM_LIBRARIES.match(each)))
            found[number] = f"the native thread {name!r}{owners and f' of {owners}'} is running"
            if libraries is None:
                unknown.add(number)
    return found, unknown


def _stop_openblas(memory: MemoryMap) -> None:
    """End OpenBLAS's workers, which spin after each job. OpenBLAS calls the same function before every fork."""
    for path in memory.libraries_named("openblas"):
        with contextlib.suppress(OSError, AttributeError):
            ctypes.CDLL(path).blas_thread_shutdown_()


def _all_ids() -> set[int]:
    return set(map(int, os.listdir("/proc/self/task")))


def _python_threads() -> list[threading.Thread]:
    return [thread for thread in threading.enumerate() if not isinstance(thread, threading._DummyThread)]


def _native_ids() -> set[int]:
    """Return the ids of the native threads, except ZeroMQ's.

    The kernel itself uses ZeroMQ. If a cell does too, its sockets are reported as open files.
    """
    ids = _all_ids() - {os.getpid()} - {thread.native_id for thread in _python_threads()}
    for gone in _libraries.keys() - ids:
        del _libraries[gone]
    for number in ids - _libraries.keys():
        if (_name_of(number) or "").startswith("ZMQbg/"):
            _libraries[number] = {"ZMQbg"}
    return {number for number in ids if _libraries.get(number) != {"ZMQbg"}}


def _libraries_of(thread: int, memory: MemoryMap) -> set[str] | None:
    if thread not in _libraries:
        libraries = memory.libraries_on_stack(thread)
        # A thread that has only just started has not reached its own library yet, so that answer is not kept.
        if libraries is None or all(map(_SYSTEM_LIBRARIES.match, libraries)):
            return libraries
        _libraries[thread] = libraries
    return _libraries[thread]


def _name_of(thread: int) -> str | None:
    try:
        with open(f"/proc/self/task/{thread}/comm", errors="replace") as file:
            return file.read().strip()
    except (FileNotFoundError, ProcessLookupError):
        return None
