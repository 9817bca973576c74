"""The watchdog: a small program that cleans up after the host, however the host ends.

It removes the host's private folder. On POSIX systems it first kills the host's processes, which on Windows go
with their job objects. The host writes "+PID" to its standard input for each process that it starts, and "-PID"
once that has gone. This file is run as a script, so it imports nothing of langcode's.
"""

import contextlib
import os
import shutil
import signal
import sys
import threading
import time
from collections.abc import Collection

import psutil

MARK = "LANGCODE_PROCESS"
"""An environment variable. Its value is the name of the host's folder, a slash, and one process's number."""

_HOST_SECONDS = 0.5
_KILL_SECONDS = 2
_REMOVE_SECONDS = 10

if sys.platform != "win32":

    def find_descendants(leaders: Collection[int], mark: str | None = None) -> set[int]:
        """Return the live processes in the leaders' sessions, or whose mark starts with `mark`, and their children.

        Reading every environment is slow, so `mark` is for the final search alone.
        """
        found: list[int] = []
        children: dict[int, list[int]] = {}
        for pid in psutil.pids():
            with contextlib.suppress(psutil.Error, OSError):
                process = psutil.Process(pid)
                with process.oneshot():
                    if process.status() == psutil.STATUS_ZOMBIE:
                        continue
                    children.setdefault(process.ppid(), []).append(pid)
                if os.getsid(pid) in leaders or (mark and process.environ().get(MARK, "").startswith(mark)):
                    found.append(pid)
        for pid in found:
            found += children.pop(pid, ())
        return set(found)

    def kill_descendants(leaders: Collection[int], mark: str) -> None:
        """Kill what `find_descendants` finds until it finds nothing, since one may fork as it is killed."""
        deadline = time.monotonic() + _KILL_SECONDS
        while (pids := find_descendants(leaders, mark)) and time.monotonic() < deadline:
            for pid in pids:
                with contextlib.suppress(OSError):
                    os.kill(pid, signal.SIGKILL)
            time.sleep(0.005)


def _follow(leaders: set[int]) -> None:
    with open(0, "rb", buffering=0) as lines:
        for line in lines:
            (leaders.add if line.startswith(b"+") else leaders.discard)(int(line[1:]))


def _main(folder: str) -> None:
    leaders: set[int] = set()
    following = threading.Thread(target=_follow, args=[leaders], daemon=True)
    following.start()
    host = os.getppid()
    while following.is_alive() and os.getppid() == host:  # A fork of the host could hold the pipe open.
        following.join(_HOST_SECONDS)
    if sys.platform != "win32":
        kill_descendants(leaders, os.path.basename(folder))
    deadline = time.monotonic() + _REMOVE_SECONDS
    while os.path.exists(folder) and time.monotonic() < deadline:
        shutil.rmtree(folder, ignore_errors=True)  # Windows refuses while a dying process still uses it.
        time.sleep(0.02)


if __name__ == "__main__":
    _main(sys.argv[1])
