"""Starts, interrupts and kills a tree of processes on macOS and other POSIX systems. See also `windows.py`."""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Collection, Sequence

from langcode.jupyter._backends.portable import watchdog

assert sys.platform != "win32"


class PosixProcessTree:
    """A program, which is started in a new POSIX session, together with its descendants.

    A daemon leaves its session and its parent. To find those too, the program gets an environment variable with
    the value `mark`, which its descendants inherit.

    Attributes:
        leader: The program's own process. Its `stdout` has both its standard output and its standard error.
    """

    def __init__(self, argv: Sequence[str], env: dict[str, str], cwd: str, mark: str) -> None:
        self._mark = mark
        self.leader = subprocess.Popen(
            argv,
            env=env | {watchdog.MARK_VARIABLE: mark},
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )

    def pids(self) -> Collection[int]:
        """Return the ids of the leader and its descendants that are still alive."""
        return watchdog.find_descendants([self.leader.pid])

    def interrupt(self) -> None:
        """Send SIGINT to the leader's process group."""
        with contextlib.suppress(OSError):
            os.killpg(self.leader.pid, signal.SIGINT)

    def kill(self) -> None:
        """Kill the leader and its descendants, and block until they have gone."""
        watchdog.kill_descendants([self.leader.pid], self._mark)

    def close(self) -> None:
        """Do nothing. Only the Windows class has handles to close."""
