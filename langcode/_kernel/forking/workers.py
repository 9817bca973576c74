"""Deals with the idle workers of well-known libraries, so that they do not prevent a fork.

A fork loses every worker thread, and the library's next job there would wait for ever. So each kind of worker
is either ended before the fork or replaced after it. A worker that cannot be is reported by `threads.py`.
"""

from __future__ import annotations

import contextlib
import ctypes
import gc
import os
import queue
import signal
import struct
import sys
import threading
import weakref
from typing import Any

from . import threads
from .hazards import FoundHazard
from .memory import MemoryMap

_TRACKERS = ("multiprocessing.resource_tracker", "joblib.externals.loky.backend.resource_tracker")

_OMP_PAUSE_HARD = 2
_RTLD_DI_TLS_MODID = 9
_PT_TLS = 7

_DUCKDB_NO_WORKERS = {"threads": 1, "async_threads": 0}
"""DuckDB's settings for the sizes of its thread pools, each with the value at which the pool has no workers."""

_duckdb_settings: list[str] = []
"""Which of those settings the loaded version of DuckDB has."""
_duckdb_connections: weakref.WeakSet[Any] = weakref.WeakSet()
"""The connections that earlier searches found."""
_duckdb_threads_left: set[int] = set()
"""The ids of DuckDB's threads that were still there after a search of all objects for connections."""


class PythonWorkers:
    """Idle `ThreadPoolExecutor` threads, and the resource tracker processes of multiprocessing and joblib.

    `descriptors` and `processes` are the trackers' pipes and process ids, which are not hazards.
    """

    def __init__(self) -> None:
        self._executors: list[Any] = []
        trackers = [getattr(sys.modules.get(name), "_resource_tracker", None) for name in _TRACKERS]
        self._trackers: list[Any] = [
            tracker for tracker in trackers if getattr(tracker, "_fd", None) is not None
        ]
        self.descriptors = {tracker._fd for tracker in self._trackers}
        self.processes = {tracker._pid for tracker in self._trackers}

    def note_idle_executors(self) -> set[int]:
        """Remember the executors whose workers are waiting for a job, and return those workers' thread ids."""
        module: Any = sys.modules.get("concurrent.futures.thread")
        idle = {}
        for ident, frame in sys._current_frames().items() if module else ():
            if frame.f_code is module._worker.__code__ and "work_item" not in frame.f_locals:
                executor = frame.f_locals["executor_reference"]()
                if executor is not None and executor._work_queue.empty():
                    idle[ident] = executor
        self._executors = list(idle.values())
        return {thread.native_id or 0 for thread in threading.enumerate() if thread.ident in idle}

    def leave_trackers(self) -> None:
        """In a checkpoint, disconnect from the original's trackers. A new one is started when it is next needed."""
        for tracker in self._trackers:
            if tracker._fd is not None:  # Newer versions of Python close it themselves at a fork.
                os.close(tracker._fd)
            tracker._fd = tracker._pid = None

    def reset_in_fork(self) -> None:
        """Make each idle executor forget its lost workers, so that it starts a new one for its next job."""
        for executor in self._executors:
            executor._threads.clear()
            executor._work_queue = queue.SimpleQueue()
            executor._idle_semaphore = threading.Semaphore(0)


def stop_idle_helpers(shell: Any) -> None:
    """End tqdm's monitor, joblib's idle workers, an idle fork server and the thread behind `%%bash`.

    Each restarts when needed.
    """
    monitor = getattr(sys.modules.get("tqdm._monitor"), "TMonitor", ())
    for thread in threading.enumerate():
        if isinstance(thread, monitor):
            thread.exit()

    loky = getattr(sys.modules.get("joblib.externals.loky.reusable_executor"), "_executor", None)
    if loky is not None and not loky._pending_work_items:
        loky.shutdown(wait=True)

    server: Any = getattr(sys.modules.get("multiprocessing.forkserver"), "_forkserver", None)
    if getattr(server, "_forkserver_pid", None) and not sys.modules["multiprocessing"].active_children():
        # By itself, `_stop` would wait for every process that has inherited the server's pipe.
        os.kill(server._forkserver_pid, signal.SIGKILL)
        server._stop()

    scripts = shell.magics_manager.registry.get("ScriptMagics")
    loop = getattr(scripts, "event_loop", None)
    if loop is not None and all(process.returncode is not None for process in scripts.bg_processes):
        runners = [t for t in threading.enumerate() if getattr(t, "_target", None) == loop.run_forever]
        loop.call_soon_threadsafe(loop.stop)
        for thread in runners:
            thread.join()
        loop.close()
        scripts.event_loop = None


class OpenMPWorkers:
    """The threads of GNU OpenMP (libgomp), which scikit-learn and others use. Creating this object ends them.

    Many wheels bundle a libgomp that is too old to have a function for that. Such a library finds its workers
    through thread-local storage, which starts as zeros. So `reset_in_fork` zeroes that storage again, and the
    library starts new workers, as it does for a thread that has never run a parallel loop.
    """

    def __init__(self, memory: MemoryMap) -> None:
        self._unpausable: list[tuple[ctypes.CDLL, int, int]] = []
        self.hazards: list[FoundHazard] = []
        for path in memory.libraries_named("libgomp"):
            try:
                library = ctypes.CDLL(path)
                if hasattr(library, "omp_pause_resource_all"):
                    library.omp_pause_resource_all(_OMP_PAUSE_HARD)
                else:
                    self._unpausable.append(
                        (library, _thread_storage_address(library), _thread_storage_size(path))
                    )
            except (OSError, AttributeError, ValueError):
                self.hazards.append(FoundHazard("thread", f"the OpenMP threads of {path} cannot be paused"))

    def reset_in_fork(self) -> None:
        """Make each libgomp that could not be paused forget its lost workers."""
        for library, address, size in self._unpausable:
            threads = library.omp_get_max_threads()
            ctypes.memset(address, 0, size)
            library.omp_set_num_threads(threads)


def _thread_storage_address(library: ctypes.CDLL) -> int:
    """Return the address of a library's thread-local storage for this thread."""
    libc, index = ctypes.CDLL(None), (ctypes.c_size_t * 2)()
    if libc.dlinfo(ctypes.c_void_p(library._handle), _RTLD_DI_TLS_MODID, index) or not index[0]:
        raise ValueError("the library has no thread-local storage")
    locate = libc["__tls_get_addr"]
    locate.restype = ctypes.c_void_p
    return int(locate(index))


def _thread_storage_size(path: str) -> int:
    """Read the size of a library's thread-local storage from its ELF file, which must be 64-bit little-endian."""
    with open(path, "rb") as file:
        magic, table, entry_size, entries = struct.unpack("<6s26xQ14xHH", file.read(58))
        for number in range(entries if magic == b"\x7fELF\x02\x01" else 0):
            file.seek(table + number * entry_size)
            kind, initialised, size = struct.unpack("<I28xQQ", file.read(48))
            if kind == _PT_TLS and not initialised:
                return int(size)
    raise ValueError("the library's thread-local storage does not start as zeros")


class DuckDBWorkers:
    """DuckDB's worker threads. A fork that had lost them would hang when it closed a database.

    Call `pause` before a fork. Call `resume` afterwards in the original, and in each new kernel.
    """

    def __init__(self) -> None:
        self._paused: list[tuple[Any, str]] = []

    def pause(self, namespace: dict[str, Any], memory: MemoryMap) -> None:
        """End the workers of every open database, by changing its settings.

        Connections are sought among the variables first. The slow search of all objects is made only if some
        workers are then left.
        """
        duckdb = sys.modules.get("duckdb")
        if duckdb is None:
            return
        self._pause_among([*_duckdb_connections, *namespace.values()], duckdb)
        if not threads.of_library("duckdb", memory) - _duckdb_threads_left:
            return
        default = duckdb.default_connection  # A function, or in older versions the connection itself.
        self._pause_among([default() if callable(default) else default], duckdb)
        if threads.of_library("duckdb", memory) - _duckdb_threads_left:
            self._pause_among(_all_referenced_objects(), duckdb)
            _duckdb_threads_left.clear()
            _duckdb_threads_left.update(threads.of_library("duckdb", memory))

    def _pause_among(self, candidates: list[Any], duckdb: Any) -> None:
        cursors = {id(cursor) for cursor, _ in self._paused}
        connections = {id(each): each for each in candidates if type(each) is duckdb.DuckDBPyConnection}
        for key in connections.keys() - cursors:
            _duckdb_connections.add(connections[key])
            with contextlib.suppress(duckdb.Error):  # The connection is closed, or its settings are locked.
                cursor = connections[key].cursor()  # A query on the connection would drop its unread result.
                for setting, size in _duckdb_pool_sizes(cursor).items():
                    if size > _DUCKDB_NO_WORKERS[setting]:
                        cursor.execute(f"SET {setting} = {_DUCKDB_NO_WORKERS[setting]}")
                        self._paused.append((cursor, f"SET {setting} = {size}"))

    def resume(self) -> None:
        paused, self._paused = self._paused, []
        for cursor, statement in paused:
            cursor.execute(statement)


def _duckdb_pool_sizes(cursor: Any) -> dict[str, int]:
    if not _duckdb_settings:
        names = {name for (name,) in cursor.execute("SELECT name FROM duckdb_settings()").fetchall()}
        _duckdb_settings.extend(names & _DUCKDB_NO_WORKERS.keys())
    query = ", ".join(f"current_setting('{name}')" for name in _duckdb_settings)
    return dict(zip(_duckdb_settings, cursor.execute(f"SELECT {query}").fetchone()))


def _all_referenced_objects() -> list[Any]:
    """Return what other objects refer to. In some DuckDB versions, `gc.get_objects` leaves out connections."""
    held = gc.get_referents(*gc.get_objects())
    return held + gc.get_referents(
        *[item for item in held if type(item) in (dict, tuple) and not gc.is_tracked(item)]
    )
