"""Finds the threads, asyncio tasks and processes that cells have left running.

A restore kills the processes that are newer than the checkpoint. It cannot stop threads and tasks, so it reports
them.
"""

from __future__ import annotations

import asyncio
import contextlib
import gc
import os
import re
import sys
import threading
import time
import traceback
import weakref
from importlib import import_module
from typing import Any

from ..introspection import find_inside, get_shell, is_a, library_class

_SETTLE_SECONDS = 0.1
"""How long to wait for new threads to end before they are reported as still running."""
_DYING_SECONDS = 2
"""How long to keep killing new processes, which may start others in the meantime."""
_HOUSEKEEPING_MODULES = re.compile(
    r"(tqdm|joblib|IPython|ipykernel|zmq|debugpy|_?pydevd\w*|_langcode\w*|concurrent\.futures\.process"
    r"|multiprocessing\.queues)(\..*)?"
)
"""Modules whose threads do not run the user's work, such as tqdm with its monitor."""
_RESOURCE_TRACKERS = ("multiprocessing.resource_tracker", "joblib.externals.loky.backend.resource_tracker")


class BackgroundWork:
    """The threads, tasks and processes that existed at a checkpoint. "New" ones are those started after it."""

    def __init__(self) -> None:
        self._threads = weakref.WeakSet(threading.enumerate())
        self._tasks = weakref.WeakSet(_tasks())
        self.pids = set(_psutil().pids())

    def end_new_processes(self, older: list[Any]) -> dict[int, str]:
        """Kill the new processes that cells have started, and return their names by process id.

        `older` has values from before the checkpoint. A process pool among them may have started workers since.
        Those workers are spared, because the pool outlives the restore and needs them.
        """
        if not self._new_processes():
            return {}
        psutil, pool = _psutil(), library_class("multiprocessing.pool", "Pool")
        for each in find_inside(
            older, (pool, library_class("concurrent.futures.process", "ProcessPoolExecutor"))
        ):
            self.pids.update(
                (worker.pid for worker in each._pool) if is_a(each, pool) else each._processes or ()
            )
        ended = {}
        for process in self._new_processes():
            with contextlib.suppress(psutil.Error):
                ended[process.pid] = process.name()
        if (
            pool
        ):  # A new `multiprocessing.Pool` is stopped first, or it would replace each worker that is killed.
            for each in gc.get_referrers(pool):
                if type(each) is pool and each._worker_handler not in self._threads:
                    each.terminate()
        deadline = time.monotonic() + _DYING_SECONDS
        while (processes := self._new_processes()) and time.monotonic() < deadline:
            for process in processes:
                with contextlib.suppress(psutil.Error):
                    process.kill()
            time.sleep(0.002)
        return ended

    def still_running(self) -> list[str]:
        """Describe each new thread, task and process that has not ended, such as "the thread 'poller'"."""
        deadline = time.monotonic() + _SETTLE_SECONDS
        while (threads := self._new_threads()) and time.monotonic() < deadline:
            time.sleep(0.005)
        described = _describe(threads, [task for task in _tasks() if task not in self._tasks])
        return described + [f"the process {process.pid}" for process in self._new_processes()]

    def _new_threads(self) -> list[threading.Thread]:
        return [
            each for each in threading.enumerate() if each not in self._threads and not _is_housekeeping(each)
        ]

    def _new_processes(self) -> list[Any]:
        psutil, spared, found = _psutil(), _library_helpers(), []
        for pid in set(psutil.pids()) - self.pids - spared:
            with contextlib.suppress(psutil.Error, OSError):
                process = psutil.Process(pid)
                if process.status() != psutil.STATUS_ZOMBIE and self._was_started_by_cell(process):
                    found.append(process)
        return found

    def _was_started_by_cell(self, process: Any) -> bool:
        """Whether a new process comes from a cell, and not from an older process such as an earlier cell's server."""
        # An exact checkpoint is a fork of the kernel, but has a tag of its own.
        if _has_our_tag(process.pid) is False:
            return False
        older = next((each.pid for each in process.parents() if each.pid in self.pids), None)
        if older == os.getpid():
            return True
        if older is not None and (_has_our_tag(older) or _is_in_our_session(older)):
            return False
        return bool(_has_our_tag(process.pid)) or _is_in_our_session(process.pid)


def running_cell_code() -> list[str]:
    """Describe each thread and task that is running a function that a cell defined."""
    namespace, stacks = get_shell().user_ns, sys._current_frames()
    # Otherwise this frame would refer to itself, and keep its callers' values alive.
    del stacks[threading.get_ident()]
    threads = [
        thread
        for thread in threading.enumerate()
        if thread.ident in stacks
        and any(frame.f_globals is namespace for frame, _ in traceback.walk_stack(stacks[thread.ident]))
    ]
    return _describe(threads, _tasks())


def running() -> list[str]:
    """Describe each thread and task that could change the variables between cells."""
    threads = set(threading.enumerate()) - {threading.main_thread(), threading.current_thread()}
    return _describe([thread for thread in threads if not _is_housekeeping(thread)], _tasks())


def _describe(threads: list[threading.Thread], tasks: list[Any]) -> list[str]:
    names = (f"the thread {thread.name!r}" for thread in threads)
    return [*names, *(f"the task {task.get_coro().__name__!r}" for task in tasks)]


def _psutil() -> Any:
    """Import psutil, which every kernel has because ipykernel depends on it."""
    return import_module("psutil")


def _has_our_tag(pid: int) -> bool | None:
    """Whether a process has inherited this kernel's tag (see `process/tags.py`).

    Returns None if the kernel has no tag of its own. All the kernels of a Jupyter server share the server's tag.
    """
    if sys.platform == "linux":
        from ..process import tags

        if (ours := tags.of(os.getpid())) not in (None, -1, tags.of(os.getppid())):
            return tags.of(pid) == ours
    return None


def _is_in_our_session(pid: int) -> bool:
    """Whether a process is in the POSIX session that the kernel leads. An orphan, as from `!server &`, still is."""
    return sys.platform != "win32" and os.getsid(pid) == os.getpid()


def _library_helpers() -> set[int]:
    """Return the ids of the processes that multiprocessing and joblib start on demand and keep for reuse."""
    trackers = [getattr(sys.modules.get(name), "_resource_tracker", None) for name in _RESOURCE_TRACKERS]
    server = getattr(sys.modules.get("multiprocessing.forkserver"), "_forkserver", None)
    pids = {getattr(server, "_forkserver_pid", 0), *(getattr(each, "_pid", 0) for each in trackers)}
    loky = getattr(sys.modules.get("joblib.externals.loky.reusable_executor"), "_executor", None)
    return pids.union(getattr(loky, "_processes", None) or ())


def _is_housekeeping(thread: threading.Thread) -> bool:
    """Whether a thread belongs to a library's housekeeping, or is an idle worker of a thread pool.

    Native threads, such as those of Polars, never get here: `threading` does not list them.
    """
    target = getattr(thread, "_target", None)
    modules = type(thread).__module__, str(getattr(target, "__module__", ""))
    if isinstance(thread, threading._DummyThread) or any(map(_HOUSEKEEPING_MODULES.fullmatch, modules)):
        return True
    scripts = get_shell().magics_manager.registry.get("ScriptMagics")
    # IPython runs the event loop for `%%bash` in a thread.
    if getattr(target, "__self__", thread) is getattr(scripts, "event_loop", None):
        return True
    frame = sys._current_frames().get(thread.ident or 0)
    pool = getattr(sys.modules.get("concurrent.futures.thread"), "_worker", None)
    return frame is None or frame.f_code is getattr(pool, "__code__", None)


def _tasks() -> list[Any]:
    """Return the pending asyncio tasks whose coroutines were defined by cells."""
    shell = get_shell()
    try:
        loop = shell.event_loop.loop if hasattr(shell, "event_loop") else asyncio.get_running_loop()
    except RuntimeError:
        return []
    frames = {task: getattr(task.get_coro(), "cr_frame", None) for task in asyncio.all_tasks(loop)}
    return [task for task, frame in frames.items() if frame is not None and frame.f_globals is shell.user_ns]
