"""The host's processes, each looked after by a thread. `posix.py` and `windows.py` make the system calls."""

from __future__ import annotations

import asyncio
import atexit
import contextlib
import os
import subprocess
import sys
import threading
import uuid
from collections.abc import Collection, Sequence
from concurrent.futures import Future

import anyio
import psutil

from langcode._support.loops import core, wait
from langcode.errors import KernelError
from langcode.jupyter._backends.local.process import Ending, make_private_folder
from langcode.jupyter._backends.portable import watchdog as _watchdog

if sys.platform == "win32":
    from langcode.jupyter._backends.portable.windows import ProcessTree
else:
    from langcode.jupyter._backends.portable.posix import ProcessTree

MAX_WINDOWS_PROCESSES = 100
"""Python on Windows can wait for 512 sockets at once, and each kernel has four."""

_MEMORY_SECONDS = 0.1
_END_SECONDS = 10
_LOG_BYTES = 4000


class PortableProcess:
    """A `Process` whose thread starts it, watches its memory, and kills what is left of it in the end."""

    def __init__(self, owner: PortableProcesses) -> None:
        self.ended: asyncio.Future[Ending] = core.loop.create_future()
        self._owner = owner
        self._tree: ProcessTree | None = None
        self._is_spawned = self._must_end = False
        self._memory_bytes: int | None = None
        self._changed = threading.Event()
        self._log = b""
        self._log_is_whole: Future[None] = Future()

    async def spawn(self, argv: Sequence[str], env: dict[str, str], cwd: str) -> None:
        started: Future[None] = Future()
        threading.Thread(
            target=self._run, args=[argv, env, cwd, started], name="langcode-process", daemon=True
        ).start()
        self._is_spawned = True
        try:
            await wait(started)
        except (OSError, ValueError, psutil.Error) as error:
            raise KernelError(f"{argv[0]} could not be started: {error}") from error

    def limit_memory(self, memory_bytes: int) -> None:
        self._memory_bytes = memory_bytes
        self._changed.set()

    async def interrupt(self) -> None:
        if self._tree is not None and not self.ended.done():
            self._tree.interrupt()

    async def end(self) -> None:
        self._must_end = True
        self._changed.set()
        if not self._is_spawned:
            self._on_end(Ending(None))
        with anyio.move_on_after(_END_SECONDS, shield=True):
            await asyncio.shield(self.ended)

    async def explain_failure(self) -> str:
        with anyio.move_on_after(1):
            await asyncio.shield(self.ended)
            await wait(self._log_is_whole)
        ending = self.ended.result() if self.ended.done() else "stopped answering"
        said = self._log.decode(errors="replace").strip()
        return f"{ending} before it was ready" + (f". It said:\n{said}" if said else ".")

    def _on_end(self, ending: Ending) -> None:
        if not self.ended.done():
            self.ended.set_result(ending)
            if self._tree is not None:
                self._tree.close()

    # In its threads

    def _run(self, argv: Sequence[str], env: dict[str, str], cwd: str, started: Future[None]) -> None:
        try:
            tree = self._tree = self._owner.start_tree(argv, env, cwd)
        except Exception as error:
            core.call_soon(self._on_end, Ending(None))
            started.set_exception(error)
            return
        started.set_result(None)
        over_limit = False
        try:
            for work in (self._read_log, self._await_exit):
                threading.Thread(
                    target=work, args=[tree.leader], name="langcode-process", daemon=True
                ).start()
            while not self._must_end and not over_limit:
                self._changed.wait(_MEMORY_SECONDS if self._memory_bytes else None)
                self._changed.clear()
                over_limit = self._memory_bytes is not None and _exceeds(tree.pids(), self._memory_bytes)
        finally:
            self._owner.end_tree(tree)
            core.call_soon(self._on_end, Ending(tree.leader.wait(), over_limit))

    def _await_exit(self, leader: subprocess.Popen[bytes]) -> None:
        leader.wait()
        self._must_end = True
        self._changed.set()

    def _read_log(self, leader: subprocess.Popen[bytes]) -> None:
        assert leader.stdout is not None
        with leader.stdout as pipe:
            while data := os.read(pipe.fileno(), 1 << 16):
                self._log = (self._log + data)[-_LOG_BYTES:]
        self._log_is_whole.set_result(None)


def _exceeds(pids: Collection[int], limit: int) -> bool:
    """Whether the processes' resident memory adds up to more than the limit."""
    sizes: dict[psutil.Process, int] = {}
    for pid in pids:
        with contextlib.suppress(psutil.Error, OSError):
            process = psutil.Process(pid)
            sizes[process] = process.memory_info().rss
    if sum(sizes.values()) <= limit:
        return False
    # Workers share pages with their parent. Telling those apart is slow, and some systems refuse to.
    for process in sorted(sizes, key=sizes.__getitem__)[:-1]:
        with contextlib.suppress(psutil.Error, OSError):
            sizes[process] = process.memory_full_info().uss
    return sum(sizes.values()) > limit


class PortableProcesses:
    """The `Processes` of this host, with the watchdog that cleans up after it."""

    def __init__(self) -> None:
        self.folder = make_private_folder()
        self._trees: set[ProcessTree] = set()
        self._lock = threading.Lock()
        self._is_closed = False
        self._watchdog = self._start_watchdog()

    def new_process(self) -> PortableProcess:
        self._check_open()
        if sys.platform == "win32" and len(self._trees) >= MAX_WINDOWS_PROCESSES:
            raise KernelError(
                f"On Windows, one program can have {MAX_WINDOWS_PROCESSES} kernels. Close some."
            )
        os.makedirs(self.folder, 0o700, exist_ok=True)  # Systems clear out old temporary files.
        return PortableProcess(self)

    def start_tree(self, argv: Sequence[str], env: dict[str, str], cwd: str) -> ProcessTree:
        """Start a program under the watchdog's care. This blocks."""
        with self._lock:
            self._check_open()
            if self._watchdog.poll() is not None:
                self._release_watchdog()
                self._watchdog = self._start_watchdog()
                self._tell(*(f"+{tree.leader.pid}" for tree in self._trees))
            tree = ProcessTree(argv, env, cwd, f"{os.path.basename(self.folder)}/{uuid.uuid4().hex}")
            self._trees.add(tree)
            self._tell(f"+{tree.leader.pid}")
        return tree

    def end_tree(self, tree: ProcessTree) -> None:
        """Kill a program with its descendants. This blocks."""
        tree.kill()
        with self._lock:
            self._trees.discard(tree)
            self._tell(f"-{tree.leader.pid}")

    def _check_open(self) -> None:
        """A session would otherwise replace the kernel that `close` has killed."""
        if self._is_closed:
            raise KernelError("No kernel can be started, since this program is exiting.")

    def _start_watchdog(self) -> subprocess.Popen[bytes]:
        # It must not get the mark of a kernel that the host itself runs in, or it would be killed with the host.
        environment = {name: value for name, value in os.environ.items() if name != _watchdog.MARK}
        return subprocess.Popen(
            [sys.executable, "-P", _watchdog.__file__, self.folder],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env=environment | {"PYTHONPATH": os.path.dirname(psutil.__path__[0])},
            cwd=os.path.dirname(self.folder),
            start_new_session=True,  # Ctrl-C is for the host alone.
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
        )

    def _tell(self, *lines: str) -> None:
        assert self._watchdog.stdin is not None
        with contextlib.suppress(OSError, ValueError):  # It is dead or dismissed. The next start replaces it.
            self._watchdog.stdin.write("".join(f"{line}\n" for line in lines).encode())

    def _release_watchdog(self) -> None:
        assert self._watchdog.stdin is not None
        self._watchdog.stdin.close()

    def close(self) -> None:
        """At the host's exit: end every process, and wait a moment for the folder to be removed."""
        with self._lock:
            self._is_closed, trees = True, self._trees.copy()
        for tree in trees:
            tree.kill()
        self._release_watchdog()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._watchdog.wait(3)

    def disown(self) -> None:
        """In a fork of the host: the parent's processes are not ours to keep alive, or to clean up."""
        self._release_watchdog()
        self._watchdog.returncode = 0


_by_host: dict[int, PortableProcesses] = {}


def host_processes() -> PortableProcesses:
    """Return the source of this host's processes. A fork of the host gets one of its own."""
    if os.getpid() not in _by_host:
        processes = _by_host[os.getpid()] = PortableProcesses()
        if sys.platform != "win32":
            os.register_at_fork(after_in_child=processes.disown)
    return _by_host[os.getpid()]


@atexit.register
def _close() -> None:
    if processes := _by_host.get(os.getpid()):
        processes.close()
