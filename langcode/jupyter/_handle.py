"""What `Jupyter` and `AsyncJupyter` share: how a session is opened, and the calls that never wait."""

from __future__ import annotations

import math
import os
import weakref
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, Self, TypeVar

from langcode._durations import Duration, to_seconds
from langcode._loop import core
from langcode.errors import KernelError, UsageError, UsageTypeError
from langcode.jupyter._cell import Cell
from langcode.jupyter._cell_stream import EventHandler
from langcode.jupyter._limits import Limits
from langcode.jupyter._queue import Queue
from langcode.jupyter._sandbox import Sandbox
from langcode.jupyter._session import Session, Settings
from langcode.jupyter.backends._interface import Backend

T = TypeVar("T")

_DEFAULT_LIMITS = Limits()


class Owner:
    """Every handle on a session, and every stream, refers to this. When none is left, the session closes."""

    def __init__(self, session: Session) -> None:
        weakref.finalize(self, _close_soon, session).atexit = False


def _close_soon(session: Session) -> None:
    if not session.is_inherited:
        core.call_soon(lambda: core.spawn(session.close()))


class Handle:
    event_handler: EventHandler | None
    _queue: Queue
    _session: Session
    _owner: Owner

    def __init__(self, *args: object, **kwargs: object) -> None:
        name = type(self).__name__
        raise UsageTypeError(f"Open a session with {name}.local() or {name}.remote(url), not {name}().")

    @classmethod
    def _on(cls, queue: Queue, event_handler: EventHandler | None, owner: Owner | None = None) -> Self:
        handle = cls.__new__(cls)
        handle._queue, handle._session = queue, queue.session
        handle._owner = owner or Owner(queue.session)
        handle.event_handler = event_handler
        return handle

    @classmethod
    def local(
        cls,
        env: str | os.PathLike[str] | None = None,
        timeout: Duration | None = None,
        event_handler: EventHandler | None = None,
        *,
        cwd: str | os.PathLike[str] | None = None,
        environ: Mapping[str, str] | None = None,
        inherit_environ: bool = False,
        kernel_name: str | None = None,
        startup_timeout: Duration = 60_000,
        preload: Sequence[str] = (),
        recover: bool = False,
        limits: Limits = _DEFAULT_LIMITS,
        sandbox: Sandbox | None = None,
    ) -> Self:
        """Start a kernel on this machine.

        Args:
            env: A Python executable or a virtual environment's folder. Default: this interpreter.
            timeout: The default for every cell, in milliseconds or as a timedelta.
            event_handler: Called with each event, in the thread or task that consumes it.
            cwd: The working folder. Default: the host's, or a private temporary one in a sandbox.
            environ: Variables for the kernel, which otherwise gets only an allowlist of the host's.
            inherit_environ: Pass on the host's whole environment, secrets included.
            kernel_name: An installed kernelspec, such as "bash".
            startup_timeout: How long a start, a checkpoint or a restore may take.
            preload: Modules to import once, for this kernel and for later ones like it.
            recover: After a crash or a kill, go back to the state from just before that cell.
            limits: Bounds on output, code and memory.
            sandbox: Confine the kernel.
        """
        settings = _settings(timeout, startup_timeout, limits, recover)
        if os.name != "posix":
            raise KernelError("Local kernels need Linux or macOS. On Windows, use WSL or Jupyter.remote().")
        from langcode.jupyter.backends._local import LocalBackend

        backend = LocalBackend(
            env=env,
            cwd=cwd,
            private_cwd=cls._private_cwd,
            environ=environ,
            inherit_environ=inherit_environ,
            kernel_name=kernel_name,
            preload=preload,
            limits=limits,
            sandbox=sandbox,
        )
        return cls._open(backend, settings, event_handler)

    @classmethod
    def remote(
        cls,
        url: str,
        token: str | None = None,
        *,
        kernel_id: str | None = None,
        kernel_name: str | None = None,
        headers: Mapping[str, str] | None = None,
        timeout: Duration | None = None,
        event_handler: EventHandler | None = None,
        startup_timeout: Duration = 60_000,
        limits: Limits = _DEFAULT_LIMITS,
    ) -> Self:
        """Start a kernel on a Jupyter server, or attach to the running one that `kernel_id` names."""
        settings = _settings(timeout, startup_timeout, limits, recover=False)
        if limits.memory_bytes is not None:
            raise UsageError("Limits.memory_bytes is for local kernels. Set a limit on the server instead.")
        from langcode.jupyter.backends.remote import RemoteBackend

        backend = RemoteBackend(
            url,
            token,
            kernel_id=kernel_id,
            kernel_name=kernel_name,
            headers=headers,
            limits=limits,
            private_cwd=cls._private_cwd,
        )
        return cls._open(backend, settings, event_handler)

    _private_cwd = False

    @classmethod
    def _open(cls, backend: Backend, settings: Settings, event_handler: EventHandler | None) -> Self:
        if event_handler is not None and not callable(event_handler):
            raise UsageError(f"event_handler must be a function of one event, not {event_handler!r}.")
        return cls._on(Queue(Session(backend, settings)), event_handler)

    @classmethod
    def _sharing(cls, other: Handle) -> Self:
        """Another handle on the same session, with the same place in its queue."""
        return cls._on(other._queue, other.event_handler, other._owner)

    def stop_execution(self) -> None:
        """Interrupt the running cell, if there is one. This never blocks, and is safe from any thread."""
        if not self._session.is_inherited:
            core.call_soon(self._queue.stop_current)

    def _cell(self, code: str, timeout: Duration | None, stdin: str | None, *, streamed: bool) -> Cell:
        self._queue.check_usable()
        settings = self._session.settings
        seconds = to_seconds(timeout) or settings.timeout
        seconds = None if seconds == math.inf else seconds
        return Cell(code, settings.limits, timeout=seconds, stdin=stdin, streamed=streamed)

    def _run(self, work: Callable[[Session], Awaitable[T]]) -> T:
        """Block until `work` has had its turn on the core loop."""
        self._queue.check_usable()
        outcome: T = core.run(self._queue.in_turn, work)
        return outcome

    async def _arun(self, work: Callable[[Session], Awaitable[T]]) -> T:
        self._queue.check_usable()
        outcome: T = await core.arun(self._queue.in_turn, work)
        return outcome

    async def _start(self) -> None:
        """On the core loop. A session whose first kernel fails leaves nothing behind."""
        try:
            await self._queue.in_turn(Session.ready)
        except BaseException:
            await self._session.close()
            raise

    async def _branch(self, session: Session, force: bool) -> Self:
        return self._on(Queue(await session.fork(force=force)), self.event_handler)

    def __reduce__(self) -> Any:
        raise TypeError("A session cannot be pickled or copied. Open one in each process, or use fork().")


def _settings(timeout: Duration | None, startup_timeout: Duration, limits: Limits, recover: bool) -> Settings:
    if not isinstance(limits, Limits):
        raise UsageError(f"limits takes a Limits(...), not {limits!r}.")
    return Settings(
        to_seconds(timeout), to_seconds(startup_timeout, "startup_timeout") or math.inf, limits, recover
    )
