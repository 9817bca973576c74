"""Idle workers of Python's own libraries, which a fork would lose. Each is ended before it, or replaced after."""

from __future__ import annotations

import os
import queue
import sys
import threading
from typing import Any

_TRACKERS = ("multiprocessing.resource_tracker", "joblib.externals.loky.backend.resource_tracker")


class Pools:
    """Thread pools and resource trackers. `descriptors` and `processes` are the trackers', and are no hazard."""

    def __init__(self) -> None:
        self._executors: list[Any] = []
        trackers = [getattr(sys.modules.get(name), "_resource_tracker", None) for name in _TRACKERS]
        self._trackers: list[Any] = [
            tracker for tracker in trackers if getattr(tracker, "_fd", None) is not None
        ]
        self.descriptors = {tracker._fd for tracker in self._trackers}
        self.processes = {tracker._pid for tracker in self._trackers}

    def note_idle_executors(self) -> set[int]:
        """Find the `ThreadPoolExecutor` workers that are waiting for a job, and return their native ids."""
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
        """In a checkpoint. multiprocessing starts a new tracker when it next needs one."""
        for tracker in self._trackers:
            os.close(tracker._fd)
            tracker._fd = tracker._pid = None

    def revive(self) -> None:
        """In a new kernel: make each idle executor start a worker for its next job."""
        for executor in self._executors:
            executor._threads.clear()
            executor._work_queue = queue.SimpleQueue()
            executor._idle_semaphore = threading.Semaphore(0)


def stop_helpers(shell: Any) -> None:
    """End the threads and workers that their libraries start again on demand."""
    monitor = getattr(sys.modules.get("tqdm._monitor"), "TMonitor", ())
    for thread in threading.enumerate():
        if isinstance(thread, monitor):
            thread.exit()

    loky = getattr(sys.modules.get("joblib.externals.loky.reusable_executor"), "_executor", None)
    if loky is not None and not loky._pending_work_items:
        loky.shutdown(wait=True)

    scripts = shell.magics_manager.registry.get("ScriptMagics")
    loop = getattr(scripts, "event_loop", None)
    if loop is not None and all(process.returncode is not None for process in scripts.bg_processes):
        runners = [t for t in threading.enumerate() if getattr(t, "_target", None) == loop.run_forever]
        loop.call_soon_threadsafe(loop.stop)
        for thread in runners:
            thread.join()
        loop.close()
        scripts.event_loop = None
