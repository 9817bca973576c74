"""The threads, tasks and processes that cells leave running."""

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

from .variables import find_inside, get_shell, is_a, library_class

_SETTLE_SECONDS = 0.1
"""For a thread that is about to end."""
_DYING_SECONDS = 2
_HELPERS = re.compile(
    r"(tqdm|joblib|IPython|ipykernel|zmq|debugpy|_?pydevd\w*|_langcode\w*|concurrent\.futures\.process"
    r"|multiprocessing\.queues)(\..*)?"
)
"""Modules whose threads do no work of their own."""
_TRACKERS = ("multiprocessing.resource_tracker", "joblib.externals.loky.backend.resource_tracker")


class BackgroundWork:
    """What is running when this is made."""

    def __init__(self) -> None:
        self._threads = weakref.WeakSet(threading.enumerate())
        self._tasks = weakref.WeakSet(_tasks())
        self.pids = set(_psutil().pids())

    def end_new_processes(self, older: list[Any]) -> dict[int, str]:
        """Kill the processes that the kernel has started since. Returns the name of each, by its id.

        `older` has values from before. A pool among them may have started workers since, and needs them.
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
        for each in gc.get_referrers(pool) if pool else ():  # It would replace each worker that is killed.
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
        """The threads, tasks and processes that have been started since, and have not ended."""
        deadline = time.monotonic() + _SETTLE_SECONDS
        while (threads := self._new_threads()) and time.monotonic() < deadline:
            time.sleep(0.005)
        described = _describe(threads, [task for task in _tasks() if task not in self._tasks])
        return described + [f"the process {process.pid}" for process in self._new_processes()]

    def _new_threads(self) -> list[threading.Thread]:
        return [each for each in threading.enumerate() if each not in self._threads and not _is_helper(each)]

    def _new_processes(self) -> list[Any]:
        psutil, spared, found = _psutil(), _pool_workers(), []
        for pid in set(psutil.pids()) - self.pids - spared:
            with contextlib.suppress(psutil.Error, OSError):
                process = psutil.Process(pid)
                if process.status() != psutil.STATUS_ZOMBIE and self._was_started_by_cell(process):
                    found.append(process)
        return found

    def _was_started_by_cell(self, process: Any) -> bool:
        """Not if it is a worker of a server that an earlier cell started."""
        if _has_our_mark(process.pid) is False:  # A checkpoint is a fork of the kernel, with its own tag.
            return False
        older = next((each.pid for each in process.parents() if each.pid in self.pids), None)
        if older == os.getpid():
            return True
        if older is not None and (_has_our_mark(older) or _is_in_our_session(older)):
            return False
        return bool(_has_our_mark(process.pid)) or _is_in_our_session(process.pid)


def running_cell_code() -> list[str]:
    """The threads and tasks that are running a function from a cell."""
    namespace, stacks = get_shell().user_ns, sys._current_frames()
    del stacks[threading.get_ident()]  # This frame would refer to itself, and keep its callers' values alive.
    threads = [
        thread
        for thread in threading.enumerate()
        if thread.ident in stacks
        and any(frame.f_globals is namespace for frame, _ in traceback.walk_stack(stacks[thread.ident]))
    ]
    return _describe(threads, _tasks())


def _describe(threads: list[threading.Thread], tasks: list[Any]) -> list[str]:
    names = (f"the thread {thread.name!r}" for thread in threads)
    return [*names, *(f"the task {task.get_coro().__name__!r}" for task in tasks)]


def _psutil() -> Any:
    """ipykernel depends on it."""
    return import_module("psutil")


def _has_our_mark(pid: int) -> bool | None:
    """None unless this kernel has a tag to itself. Those of one Jupyter server all have the server's."""
    if sys.platform == "linux":
        from ..process import tags

        if (ours := tags.of(os.getpid())) not in (None, -1, tags.of(os.getppid())):
            return tags.of(pid) == ours
    return None


def _is_in_our_session(pid: int) -> bool:
    """A process whose parent has ended, as after `!server &`, is still in the session that the kernel leads."""
    return sys.platform != "win32" and os.getsid(pid) == os.getpid()


def _pool_workers() -> set[int]:
    """The ids of the processes that libraries start on demand and then keep for later."""
    trackers = [getattr(sys.modules.get(name), "_resource_tracker", None) for name in _TRACKERS]
    server = getattr(sys.modules.get("multiprocessing.forkserver"), "_forkserver", None)
    pids = {getattr(server, "_forkserver_pid", 0), *(getattr(each, "_pid", 0) for each in trackers)}
    loky = getattr(sys.modules.get("joblib.externals.loky.reusable_executor"), "_executor", None)
    return pids.union(getattr(loky, "_processes", None) or ())


def _is_helper(thread: threading.Thread) -> bool:
    """Whether it is a library's, or waits in a pool for work. Native threads, such as Polars', are not listed."""
    target = getattr(thread, "_target", None)
    modules = type(thread).__module__, str(getattr(target, "__module__", ""))
    if isinstance(thread, threading._DummyThread) or any(map(_HELPERS.fullmatch, modules)):
        return True
    scripts = get_shell().magics_manager.registry.get("ScriptMagics")
    if getattr(target, "__self__", thread) is getattr(scripts, "event_loop", None):  # That of `%%bash`.
        return True
    frame = sys._current_frames().get(thread.ident or 0)
    pool = getattr(sys.modules.get("concurrent.futures.thread"), "_worker", None)
    return frame is None or frame.f_code is getattr(pool, "__code__", None)


def _tasks() -> list[Any]:
    """The pending asyncio tasks whose coroutines are from cells."""
    shell = get_shell()
    try:
        loop = shell.event_loop.loop if hasattr(shell, "event_loop") else asyncio.get_running_loop()
    except RuntimeError:
        return []
    frames = {task: getattr(task.get_coro(), "cr_frame", None) for task in asyncio.all_tasks(loop)}
    return [task for task, frame in frames.items() if frame is not None and frame.f_globals is shell.user_ns]
