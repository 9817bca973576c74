"""Which threads a fork can do without. It keeps only the thread that called it."""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
import threading
import time
from collections.abc import Callable

from .hazards import FoundHazard
from .memory import Memory

_SAFE_LIBRARIES = re.compile(r"openblas|libarrow|libmkl|libiomp|libomp|libgomp")
"""Each restarts its threads after a fork, or works without them."""
_UNSAFE_LIBRARIES = re.compile("duckdb|polars")
"""Their threads may have called one of those."""
_SYSTEM_LIBRARIES = re.compile(
    r"(libc|libm|libgcc_s|libstdc\+\+|libpthread|ld|libpython|python)([-.\d]|$)|\["
)
_SETTLE_SECONDS = 0.1
"""For threads that have just been told to end, or are between two jobs."""
_SPIN_SECONDS = 0.3
"""Intel's OpenMP workers spin for 0.2 s after each job, and until then cannot be told from any other thread."""

_libraries: dict[int, set[str]] = {}
"""What each native thread was found to run, by its id. Reading a stack is slow."""
_refused: set[int] = set()
"""The threads that stood in the way of the last fork."""


def still_refused() -> set[int]:
    """Return the threads that stood in the way of the last fork, and are still there. This is quick."""
    return _refused & _all_ids() if _refused else set()


def of_library(name: str, memory: Memory) -> set[int]:
    """Return the ids of the native threads that sleep in a library."""
    return {
        thread
        for thread in _native_ids()
        if any(name in each for each in _libraries_of(thread, memory) or ())
    }


def find_hazards(memory: Memory, revivable: Callable[[], set[int]], *, wait: bool) -> list[FoundHazard]:
    """Return a hazard for each thread that a fork would miss.

    `revivable` gives the ids of threads that are known to be replaceable. With `wait`, threads get a moment to
    end or to fall asleep, unless they have had one before.
    """
    start = time.monotonic()
    while True:
        found, unknown = _judge(memory, revivable())
        patience = _SPIN_SECONDS if unknown == found.keys() else _SETTLE_SECONDS
        if not (found and wait) or _refused & found.keys() or time.monotonic() - start > patience:
            break
        if unknown == found.keys():
            _stop_openblas(memory)
        time.sleep(0.002)
    _refused.clear()
    _refused.update(found)
    return sorted(FoundHazard("thread", description) for description in found.values())


def _judge(memory: Memory, revivable: set[int]) -> tuple[dict[int, str], set[int]]:
    """Return a description of each unsafe thread, and the ids of those that are unsafe only for being unknown."""
    found, unknown = {}, set()
    for thread in _python_threads():
        if thread is not threading.current_thread() and thread.native_id not in revivable:
            found[thread.native_id or 0] = f"the thread {thread.name!r} is running"
    for number in _native_ids() - revivable:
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


def _stop_openblas(memory: Memory) -> None:
    """Its workers spin after each job. This is the function that it calls itself at every fork."""
    for path in memory.libraries_named("openblas"):
        with contextlib.suppress(OSError, AttributeError):
            ctypes.CDLL(path).blas_thread_shutdown_()


def _all_ids() -> set[int]:
    return set(map(int, os.listdir("/proc/self/task")))


def _python_threads() -> list[threading.Thread]:
    return [thread for thread in threading.enumerate() if not isinstance(thread, threading._DummyThread)]


def _native_ids() -> set[int]:
    """The threads that Python did not start, apart from ZeroMQ's. A cell's sockets are found among its files."""
    ids = _all_ids() - {os.getpid()} - {thread.native_id for thread in _python_threads()}
    for gone in _libraries.keys() - ids:
        del _libraries[gone]
    for number in ids - _libraries.keys():
        if (_name_of(number) or "").startswith("ZMQbg/"):
            _libraries[number] = {"ZMQbg"}
    return {number for number in ids if _libraries.get(number) != {"ZMQbg"}}


def _libraries_of(thread: int, memory: Memory) -> set[str] | None:
    if thread not in _libraries:
        libraries = memory.libraries_under(thread)
        if libraries is None or all(
            map(_SYSTEM_LIBRARIES.match, libraries)
        ):  # It may have only just started.
            return libraries
        _libraries[thread] = libraries
    return _libraries[thread]


def _name_of(thread: int) -> str | None:
    try:
        with open(f"/proc/self/task/{thread}/comm", errors="replace") as file:
            return file.read().strip()
    except (FileNotFoundError, ProcessLookupError):
        return None
