"""What would make a copy of this process hang, or damage something that it shares with the original."""

from __future__ import annotations

import contextlib
import os
import re
import select
import stat
import threading
import time

from ..process import brands
from . import descriptors
from .descriptors import OpenFile
from .memory import Memory
from .pools import ParkedPools

_SAFE_LIBRARIES = re.compile(r"openblas|libarrow|libmkl|libiomp|libomp|libgomp|duckdb")
"""Each restarts its threads after a fork, or works without them."""
_SYSTEM_LIBRARIES = re.compile(
    r"(libc|libm|libgcc_s|libstdc\+\+|libpthread|ld|libpython|python)([-.\d]|$)|\["
)
_SETTLE_SECONDS = 0.1

_safe_threads: set[int] = set()


def find(pools: ParkedPools, files: list[OpenFile]) -> list[str]:
    """Each hazard as a phrase that names it."""
    return [
        *_files(files),
        *(
            f"{mapping.path or 'shared memory'} is mapped for writing"
            for mapping in pools.memory.shared
            if not mapping.is_semaphore
        ),
        *pools.openmp.hazards,
        *_threads(pools),
        *_processes(pools.processes),
    ]


def _files(files: list[OpenFile]) -> list[str]:
    pipes = descriptors.inner_pipes(files)
    found = []
    for file in files:
        if file.is_on_disk:
            if file.is_writable and not file.flags & os.O_APPEND:
                found.append(f"the file {file.target} is open for writing")
            elif file.locked:
                found.append(f"the file {file.target} is locked")
        elif stat.S_ISSOCK(file.mode):
            found.append(f"{_describe_socket(file.descriptor)} is open")
        elif not any(file in pipe for pipe in pipes):
            found.append(f"{file.target} is open" + (" (CUDA)" if "nvidia" in file.target else ""))
        elif not file.is_writable:
            poller = select.poll()
            poller.register(file.descriptor, select.POLLIN)
            if poller.poll(0):
                found.append(f"{file.target} holds unread data")
    return found


def _describe_socket(descriptor: int) -> str:
    with contextlib.suppress(OSError), descriptors.as_socket(descriptor) as view:
        with contextlib.suppress(OSError):
            return f"a connection to {view.getpeername() or 'another local socket'}"
        return f"a socket on {view.getsockname()}"
    return "a socket"


def _threads(pools: ParkedPools) -> list[str]:
    """Threads that have just been told to end, or are between two jobs, get a moment to settle."""
    deadline = time.monotonic() + _SETTLE_SECONDS
    while (found := _unsafe_threads(pools)) and time.monotonic() < deadline:
        time.sleep(0.005)
    return found


def _unsafe_threads(pools: ParkedPools) -> list[str]:
    revivable = pools.note_idle_executors()
    python = [thread for thread in threading.enumerate() if not isinstance(thread, threading._DummyThread)]
    found = [
        f"the thread {thread.name!r} is running"
        for thread in python
        if thread is not threading.current_thread() and thread.ident not in revivable
    ]
    native = set(map(int, os.listdir("/proc/self/task"))) - {os.getpid()} - {t.native_id for t in python}
    _safe_threads.intersection_update(native)
    for thread_id in native - _safe_threads:
        with contextlib.suppress(OSError), open(f"/proc/self/task/{thread_id}/comm") as file:
            name = file.read().strip()
            if hazard := _judge_native(thread_id, name, pools.memory):
                found.append(hazard)
    return sorted(found)


def _judge_native(thread_id: int, name: str, memory: Memory) -> str | None:
    if name.startswith("ZMQbg/"):  # The kernel's own. A cell's sockets are found among the open files.
        return None
    libraries = memory.libraries_under(thread_id)
    if libraries is None:  # BLAS and OpenMP workers spin for a while after each job.
        if any(_SAFE_LIBRARIES.search(os.path.basename(mapping.path)) for mapping in memory.code):
            return None
    elif any(map(_SAFE_LIBRARIES.search, libraries)):
        _safe_threads.add(thread_id)
        return None
    owners = ", ".join(sorted(library for library in libraries or () if not _SYSTEM_LIBRARIES.match(library)))
    return f"the native thread {name!r}{owners and f' of {owners}'} is running"


def _processes(harmless: set[int]) -> list[str]:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return []
    me, found = str(os.getpid()).encode(), []
    for pid in set(brands.all_pids()) - harmless:
        state, parent = brands.status_of(pid)[:2]
        if parent == me and state != b"Z":
            with contextlib.suppress(OSError), open(f"/proc/{pid}/comm") as file:
                found.append(f"the child process {file.read().strip()!r} (pid {pid}) is running")
    return found
