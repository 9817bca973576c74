"""What differs between systems: how a process is started, interrupted, limited and ended with its descendants."""

from __future__ import annotations

import asyncio
import contextlib
import os
import shutil
import signal
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import anyio

_LONGEST_TEMP_PATH = 50
"""A Unix socket's whole path must fit in about 100 bytes."""

_WINDOWS_CRASHES = {
    0xC0000005: "an access violation",
    0xC000001D: "an illegal instruction",
    0xC0000094: "a division by zero",
    0xC00000FD: "a stack overflow",
    0xC0000135: "a missing DLL",
    0xC000013A: "Ctrl-C",
    0xC0000374: "a corrupt heap",
    0xC0000409: "an abort",
}


@dataclass(frozen=True)
class Ending:
    """How a process ended. Its text completes a sentence such as "The kernel ...".

    Attributes:
        code: The exit code. It is negative for a signal, and None if nobody saw it.
        over_limit: Whether the process was killed for its use of memory.
        cause: Why else it was killed, as a sentence without its full stop.
    """

    code: int | None
    over_limit: bool = False
    cause: str | None = None

    def __str__(self) -> str:
        if self.code is None:
            return "was lost"
        if self.code in _WINDOWS_CRASHES:
            return f"was ended by {_WINDOWS_CRASHES[self.code]} (0x{self.code:X})"
        if self.code >= 0:
            return f"exited with code {self.code}"
        with contextlib.suppress(ValueError):
            return f"was killed by {signal.Signals(-self.code).name} ({signal.strsignal(-self.code)})"
        return f"was killed by signal {-self.code}"


class Process(Protocol):
    """A process with all its descendants. None of them outlives it, or the host."""

    ended: asyncio.Future[Ending]
    """Done once the process and its descendants have all gone."""

    async def spawn(self, argv: Sequence[str], env: dict[str, str], cwd: str) -> None:
        """Start the program. Raises `KernelError` if it cannot be run."""

    def limit_memory(self, memory_bytes: int) -> None:
        """Kill them all once their resident memory adds up to more than this."""

    async def interrupt(self) -> None:
        """Do what Ctrl-C does in a terminal."""

    async def end(self) -> None:
        """Kill them all, and wait until they have gone. This may be called at any time, and cannot be cancelled."""

    async def explain_failure(self) -> str:
        """Say how a process ended before it was ready, and what it last printed."""


class Processes(Protocol):
    """The source of the host's processes."""

    folder: str
    """For sockets and scratch files. Only this user can open it, and it is removed when the host ends."""

    def new_process(self) -> Process:
        """Return a process that is yet to be spawned."""


def make_private_folder() -> str:
    """Make a temporary folder whose path is short enough to hold sockets."""
    is_short = os.name == "nt" or len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_TEMP_PATH
    return os.path.realpath(tempfile.mkdtemp(prefix="langcode-", dir=None if is_short else "/tmp"))


async def remove_folder(folder: str) -> None:
    """Remove a folder with all that is in it. This takes a thread, since a cell may have left a million files."""
    with anyio.CancelScope(shield=True):
        try:
            os.rmdir(folder)
        except OSError:
            await anyio.to_thread.run_sync(shutil.rmtree, folder, True)
