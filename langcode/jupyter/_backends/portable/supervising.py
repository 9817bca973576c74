"""Starts, limits and ends the host's child processes from threads of the host, on systems other than Linux.

On Linux a separate process does this job (`_kernel/process/supervisor.py`). That one cannot be used here: it is
built on subreapers, `prlimit`, /proc and passing descriptors over sockets. Nor is a separate process needed here,
since no kernel is a fork, and so every kernel is the host's own child. The one thing that threads cannot do is to
clean up after the host has been killed, and `watchdog.py` does only that.
"""

from __future__ import annotations

import asyncio
import atexit
import contextlib
import os
import subprocess
import sys
import threading
import uuid
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future

import anyio
import psutil

from langcode._support.launching import make_private_folder
from langcode._support.loops import core, wait
from langcode.errors import KernelError
from langcode.jupyter._backends.local.process import (
    OUTPUT_TAIL_BYTES,
    Ending,
    describe_failed_start,
    ensure_folder,
    host_exit,
)
from langcode.jupyter._backends.portable import watchdog

if sys.platform == "win32":
    from langcode.jupyter._backends.portable.windows import WindowsProcessTree as ProcessTree
else:
    from langcode.jupyter._backends.portable.posix import PosixProcessTree as ProcessTree

MAX_WINDOWS_PROCESSES = 100
"""Python on Windows can wait for 512 sockets at once, and each kernel has four."""

_KILL_SIGNALS = (9, 15)  # By number, since Windows has no `signal.SIGKILL`.
_MEMORY_CHECK_SECONDS = 0.1
_END_SECONDS = 10
"""How long `end` waits for killed processes to go."""


def _start_thread(work: Callable[..., None], *args: object) -> None:
    threading.Thread(target=work, args=args, name="langcode-process", daemon=True).start()


class PortableProcess:
    """A `Process` with three threads: one starts, limits and kills it, one reads its output, and one waits for it."""

    def __init__(self, owner: PortableProcesses) -> None:
        self.ended: asyncio.Future[Ending] = core.loop.create_future()
        self._owner = owner
        self._tree: ProcessTree | None = None
        self._is_spawned = self._must_end = False
        self._memory_bytes: int | None = None
        self._wake_up = threading.Event()
        """Set after a change to `_must_end` or `_memory_bytes`, so that `_supervise` sees it."""
        self._output_tail = b""
        self._output_ended: Future[None] = Future()

    async def spawn(self, argv: Sequence[str], env: dict[str, str], cwd: str) -> None:
        started: Future[None] = Future()
        _start_thread(self._supervise, argv, env, cwd, started)
        self._is_spawned = True
        try:
            await wait(started)
        except (OSError, ValueError, psutil.Error) as error:
            raise KernelError(f"{argv[0]} could not be started: {error}") from error

    def limit_memory(self, memory_bytes: int) -> None:
        self._memory_bytes = memory_bytes
        self._wake_up.set()

    async def interrupt(self) -> None:
        if self._tree is not None and not self.ended.done():
            self._tree.interrupt()

    async def end(self) -> None:
        self._must_end = True
        self._wake_up.set()
        if not self._is_spawned:
            self._on_end(Ending(None))
        with anyio.move_on_after(_END_SECONDS, shield=True):
            await asyncio.shield(self.ended)

    async def explain_failure(self) -> str:
        with anyio.move_on_after(1):
            await asyncio.shield(self.ended)
            await wait(self._output_ended)
        return describe_failed_start(self.ended, self._output_tail.decode(errors="replace").strip())

    def _on_end(self, ending: Ending) -> None:
        if not self.ended.done():
            self.ended.set_result(ending)
            if self._tree is not None:
                self._tree.close()

    # The methods below each run in a thread of their own.

    def _supervise(self, argv: Sequence[str], env: dict[str, str], cwd: str, started: Future[None]) -> None:
        """Start the program. Once it exits, exceeds its memory limit or must end, kill it and its descendants."""
        try:
            tree = self._tree = self._owner.start_tree(argv, env, cwd)
        except Exception as error:
            core.call_soon(self._on_end, Ending(None))
            started.set_exception(error)
            return
        started.set_result(None)
        over_limit = False
        try:
            _start_thread(self._read_output, tree.leader)
            _start_thread(self._wait_for_exit, tree.leader)
            while not self._must_end and not over_limit:
                self._wake_up.wait(_MEMORY_CHECK_SECONDS if self._memory_bytes else None)
                self._wake_up.clear()
                over_limit = self._memory_bytes is not None and _exceeds(tree.pids(), self._memory_bytes)
        finally:
            self._owner.end_tree(tree)
            core.call_soon(self._on_end, Ending(tree.leader.wait(), over_limit))

    def _wait_for_exit(self, leader: subprocess.Popen[bytes]) -> None:
        leader.wait()
        self._must_end = True
        self._wake_up.set()

    def _read_output(self, leader: subprocess.Popen[bytes]) -> None:
        assert leader.stdout is not None
        with leader.stdout as pipe:
            while data := os.read(pipe.fileno(), 1 << 16):
                self._output_tail = (self._output_tail + data)[-OUTPUT_TAIL_BYTES:]
        self._output_ended.set_result(None)


def _exceeds(pids: Collection[int], limit: int) -> bool:
    """Whether the resident memory of these processes adds up to more than `limit` bytes."""
    sizes: dict[psutil.Process, int] = {}
    for pid in pids:
        with contextlib.suppress(psutil.Error, OSError):
            process = psutil.Process(pid)
            sizes[process] = process.memory_info().rss
    if sum(sizes.values()) <= limit:
        return False
    # Forked workers share pages with their parent, so that sum counts some pages many times. Count only the private
    # pages of all but the largest process. This is left until now because it is slow, and some systems refuse it.
    for process in sorted(sizes, key=sizes.__getitem__)[:-1]:
        with contextlib.suppress(psutil.Error, OSError):
            sizes[process] = process.memory_full_info().uss
    return sum(sizes.values()) > limit


class PortableProcesses:
    """The `Processes` of this host. It keeps a watchdog running, and tells the watchdog of each process."""

    def __init__(self) -> None:
        self.folder = make_private_folder()
        self._trees: set[ProcessTree] = set()
        self._lock = threading.Lock()
        """Guards `_trees` and `_watchdog`."""
        self._start_watchdog()

    def new_process(self) -> PortableProcess:
        host_exit.check()
        if sys.platform == "win32" and len(self._trees) >= MAX_WINDOWS_PROCESSES:
            raise KernelError(
                f"On Windows, a program can have at most {MAX_WINDOWS_PROCESSES} kernels at a time. "
                "Close some sessions first."
            )
        ensure_folder(self.folder, 0o700)
        return PortableProcess(self)

    def start_tree(self, argv: Sequence[str], env: dict[str, str], cwd: str) -> ProcessTree:
        """Start a program, and tell the watchdog of it. This blocks."""
        with self._lock:
            host_exit.check()
            if self._watchdog.poll() is not None:
                self._replace_watchdog()
            tree = ProcessTree(argv, env, cwd, f"{os.path.basename(self.folder)}/{uuid.uuid4().hex}")
            self._trees.add(tree)
            self._tell_watchdog(f"+{tree.leader.pid}")
        return tree

    def end_tree(self, tree: ProcessTree) -> None:
        """Kill a program and its descendants, and tell the watchdog. This blocks."""
        tree.kill()
        with self._lock:
            self._trees.discard(tree)
            self._tell_watchdog(f"-{tree.leader.pid}")

    def _start_watchdog(self) -> None:
        # If the host itself runs in a kernel, that kernel's mark would get the watchdog killed along with the host.
        environment = {name: value for name, value in os.environ.items() if name != watchdog.MARK_VARIABLE}
        self._watchdog = subprocess.Popen(
            [sys.executable, "-P", watchdog.__file__, self.folder],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env=environment | {"PYTHONPATH": os.path.dirname(psutil.__path__[0])},
            cwd=os.path.dirname(self.folder),
            start_new_session=True,  # Ctrl-C in the terminal must reach only the host.
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
        )
        if sys.platform != "win32":  # On Windows, kernels end with the host even without a watchdog.
            _start_thread(self._replace_if_killed, self._watchdog)

    def _replace_if_killed(self, process: subprocess.Popen[bytes]) -> None:
        """Wait for a watchdog to end, and replace it at once if it was killed by SIGKILL or SIGTERM.

        A watchdog that crashed would probably crash again, so it is replaced only when the next kernel starts.
        """
        if -process.wait() in _KILL_SIGNALS:
            with self._lock, contextlib.suppress(KernelError, OSError, RuntimeError):
                host_exit.check()
                if self._watchdog is process:
                    self._replace_watchdog()

    def _replace_watchdog(self) -> None:
        self._close_watchdog_input()
        self._start_watchdog()
        self._tell_watchdog(*(f"+{tree.leader.pid}" for tree in self._trees))

    def _tell_watchdog(self, *lines: str) -> None:
        assert self._watchdog.stdin is not None
        # This fails if the watchdog has died, and its replacement is told everything. It also fails after `close`.
        with contextlib.suppress(OSError, ValueError):
            self._watchdog.stdin.write("".join(f"{line}\n" for line in lines).encode())

    def _close_watchdog_input(self) -> None:
        """Close this process's end of the pipe. The watchdog cleans up once no process holds that end."""
        assert self._watchdog.stdin is not None
        self._watchdog.stdin.close()

    def close(self) -> None:
        """Kill every process as the host exits, and wait briefly for the watchdog to remove the folder."""
        with self._lock:
            trees = self._trees.copy()
        for tree in trees:
            tree.kill()
        self._close_watchdog_input()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._watchdog.wait(3)

    def disown(self) -> None:
        """In a fork of the host, let go of the parent's watchdog, so that it still notices when the parent ends."""
        self._close_watchdog_input()
        self._watchdog.returncode = 0  # Otherwise `Popen` would warn that its child is still running.


_by_host_pid: dict[int, PortableProcesses] = {}


def portable_processes() -> PortableProcesses:
    """Return this host's `PortableProcesses`. A fork of the host gets a new one."""
    if os.getpid() not in _by_host_pid:
        with host_exit.postponed():
            processes = _by_host_pid[os.getpid()] = PortableProcesses()
        if sys.platform != "win32":
            os.register_at_fork(after_in_child=processes.disown)
    return _by_host_pid[os.getpid()]


@atexit.register
def _close_at_exit() -> None:
    host_exit.begin()
    if processes := _by_host_pid.get(os.getpid()):
        processes.close()
