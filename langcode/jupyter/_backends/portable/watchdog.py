"""The watchdog: a small program that cleans up after the host, however the host ends.

On POSIX systems it kills the processes that the host started. (Windows does that itself: see `windows.py`.) Then
it removes the host's private folder.

The host writes the line "+PID" to the watchdog's standard input for each process that it starts, and "-PID" once
that process has gone. This file is run as a script, so it imports nothing from langcode.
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

MARK_VARIABLE = "LANGCODE_PROCESS"
"""The environment variable that marks a process's descendants. Its value is "NAME_OF_HOST_FOLDER/PROCESS_UUID"."""

_HOST_CHECK_SECONDS = 0.5
_KILL_SECONDS = 2
_REMOVE_SECONDS = 10

if sys.platform != "win32":

    def find_descendants(leaders: Collection[int], mark: str | None = None) -> set[int]:
        """Return the ids of the `leaders` and their descendants that are still alive.

        A process counts if it is in a leader's POSIX session, if its mark starts with `mark`, or if its parent
        counts. Reading every process's environment is slow, so pass `mark` only when about to kill them.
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
                if os.getsid(pid) in leaders or (
                    mark and process.environ().get(MARK_VARIABLE, "").startswith(mark)
                ):
                    found.append(pid)
        for pid in found:
            found += children.pop(pid, ())
        return set(found)

    def kill_descendants(leaders: Collection[int], mark: str) -> None:
        """Kill the `leaders` and their descendants. The search is repeated, since a process may fork meanwhile."""
        deadline = time.monotonic() + _KILL_SECONDS
        while (pids := find_descendants(leaders, mark)) and time.monotonic() < deadline:
            for pid in pids:
                with contextlib.suppress(OSError):
                    os.kill(pid, signal.SIGKILL)
            time.sleep(0.005)


def _read_leaders(leaders: set[int]) -> None:
    """Keep the set up to date with the host's lines, until the host closes the pipe."""
    with open(0, "rb", buffering=0) as lines:
        for line in lines:
            if line.startswith(b"+"):
                leaders.add(int(line[1:]))
            else:
                leaders.discard(int(line[1:]))


def _main(folder: str) -> None:
    leaders: set[int] = set()
    reader = threading.Thread(target=_read_leaders, args=[leaders], daemon=True)
    reader.start()
    host = os.getppid()
    # The parent is checked too, since a fork of the host could keep the pipe open after the host has ended.
    while reader.is_alive() and os.getppid() == host:
        reader.join(_HOST_CHECK_SECONDS)
    if sys.platform != "win32":
        kill_descendants(leaders, os.path.basename(folder))
    deadline = time.monotonic() + _REMOVE_SECONDS
    while os.path.exists(folder) and time.monotonic() < deadline:
        shutil.rmtree(folder, ignore_errors=True)  # On Windows this fails while a dying process uses a file.
        time.sleep(0.02)


if __name__ == "__main__":
    _main(sys.argv[1])
