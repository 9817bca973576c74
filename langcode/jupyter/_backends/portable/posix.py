"""A process and its descendants on macOS and other POSIX systems. `windows.py` has the same class."""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Collection, Sequence

from langcode.jupyter._backends.portable import watchdog as _watchdog

assert sys.platform != "win32"


class ProcessTree:
    """Starts a program in a session of its own, with its output in `leader.stdout`.

    A descendant is known by its session, its parent or an inherited environment variable, whose value is `mark`.
    """

    def __init__(self, argv: Sequence[str], env: dict[str, str], cwd: str, mark: str) -> None:
        self._mark = mark
        self.leader = subprocess.Popen(
            argv,
            env=env | {_watchdog.MARK: mark},
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )

    def pids(self) -> Collection[int]:
        """Return the ids of the processes that are alive."""
        return _watchdog.find_descendants([self.leader.pid])

    def interrupt(self) -> None:
        """Send SIGINT to the leader's process group."""
        with contextlib.suppress(OSError):
            os.killpg(self.leader.pid, signal.SIGINT)

    def kill(self) -> None:
        """Kill them all, and block until they have gone."""
        _watchdog.kill_descendants([self.leader.pid], self._mark)

    def close(self) -> None:
        """There is nothing to release."""
