"""The host's child processes: the interface that each system implements, and what those implementations share.

Linux implements `Process` in `forked/supervisor.py`, and the other systems in `portable/supervising.py`.
"""

from __future__ import annotations

import asyncio
import contextlib
import errno
import os
import shutil
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import ParamSpec, Protocol

import anyio

from langcode._support.launching import LAUNCHER
from langcode._support.loops import core
from langcode.errors import KernelError

P = ParamSpec("P")

OUTPUT_TAIL_BYTES = 4000
"""How much of the end of a process's output is kept, to explain a start that failed."""

_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)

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
    """How a process ended. `str(ending)` completes a sentence, as in "The kernel exited with code 3".

    Attributes:
        code: The exit code. It is negative for a signal, and None if it is not known.
        over_limit: Whether the process was killed for exceeding `Limits.memory_bytes`.
        cause: Any other reason for which langcode killed the process, as a sentence without its full stop.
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
    """A process together with its descendants. No descendant outlives the process, and none outlives the host."""

    ended: asyncio.Future[Ending]
    """Done once the process and all its descendants have ended."""

    async def spawn(self, argv: Sequence[str], env: dict[str, str], cwd: str) -> None:
        """Start the program. Raises `KernelError` if it cannot be run."""

    def limit_memory(self, memory_bytes: int) -> None:
        """Kill the process and its descendants if their resident memory ever adds up to more than this."""

    async def interrupt(self) -> None:
        """Do what Ctrl-C does in a terminal."""

    async def end(self) -> None:
        """Kill the process and its descendants, and wait for them. This is always safe, and cannot be cancelled."""

    async def explain_failure(self) -> str:
        """Say how the process ended before it was ready, and what it printed last. See `describe_failed_start`."""


class Processes(Protocol):
    """Makes the host's child processes."""

    folder: str
    """The host's private folder, for sockets and scratch files. It is removed when the host ends."""

    def new_process(self) -> Process:
        """Return a process that has not been spawned yet."""


def launch_arguments(main: Callable[P, object], /, *args: P.args, **kwargs: P.kwargs) -> list[str]:
    """Return the arguments that make a Python interpreter run a kernel-side function as its program.

        argv = [python, *launch_arguments(kernel_side.forking.boot.main, profile, folder)]

    `main` comes from `kernel_side`, so that mypy checks its name and arguments without the host importing it.
    The arguments must be strings, and be passed by position.
    """
    assert not kwargs
    return [LAUNCHER, str(main), *map(str, args)]


def describe_failed_start(ended: asyncio.Future[Ending], output: str) -> str:
    """Return the rest of a sentence about a process, such as "exited with code 1 before it was ready."."""
    ending = ended.result() if ended.done() else "stopped answering"
    if output:
        return f"{ending} before it was ready. It said:\n{output}"
    return f"{ending} before it was ready."


class _HostExit:
    """Stops other threads from making folders and processes once the host's exit handler has begun to clean up.

    The core loop keeps running while Python exits. When the exit handler kills a kernel, the kernel's session
    tries to replace it, and would make the private folder again after it had been removed.
    """

    def __init__(self) -> None:
        self._reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._lock = threading.RLock()
        self._has_begun = False

    def begin(self) -> None:
        """Wait for any `postponed` block to finish, and make all later ones raise."""
        with self._lock:
            self._has_begun = True

    def check(self) -> None:
        """Raise `KernelError` if the clean-up has begun."""
        if self._has_begun:
            raise KernelError("No kernel can be started, since this program is exiting.")

    @contextlib.contextmanager
    def postponed(self) -> Iterator[None]:
        """Keep the clean-up from beginning during the block. Raises `KernelError` if it has begun already."""
        with self._lock:
            self.check()
            yield


host_exit = _HostExit()


def ensure_folder(folder: str, mode: int = 0o777) -> None:
    """Make a folder again if a cell, or the system's cleaner of temporary files, has removed it.

    Raises:
        KernelError: If the folder is missing and the host is exiting.
    """
    if not os.path.isdir(folder):
        with host_exit.postponed():
            os.makedirs(folder, mode, exist_ok=True)


async def remove_folder(folder: str, retry_seconds: float = 0.1) -> None:
    """Remove a folder and its contents. This uses a thread, since a cell may have left a million files.

    If the host is out of descriptors, memory or threads, it tries again in the background, after ever longer pauses.
    """
    with anyio.CancelScope(shield=True):
        try:
            os.rmdir(folder)
            return
        except OSError:
            with contextlib.suppress(RuntimeError):  # No thread can be started.
                if await anyio.to_thread.run_sync(_remove_tree, folder):
                    return
    core.loop.call_later(retry_seconds, lambda: core.spawn(remove_folder(folder, 2 * retry_seconds)))


def _remove_tree(folder: str) -> bool:
    """Remove as much as possible. Return False if something was left for lack of descriptors or memory."""
    codes: list[int | None] = []
    shutil.rmtree(folder, onerror=lambda _, __, raised: codes.append(getattr(raised[1], "errno", None)))
    return not any(code in _SHORTAGES for code in codes)
