"""What `Jupyter` and `AsyncJupyter` share: opening a session, and the members that are neither blocking nor async."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import math
import os
import weakref
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Self, TypeVar

from langcode._support.arguments import Duration, check_count, to_seconds
from langcode._support.kernel_calls import Caller, QuickCalls
from langcode._support.loops import Job, core
from langcode.errors import UsageError, UsageTypeError
from langcode.jupyter._backends.interface import Backend
from langcode.jupyter._checkpoints.journaled import FileTracking
from langcode.jupyter._client.cell_stream import EventHandler
from langcode.jupyter._client.checkpoint import Checkpoint, state_of
from langcode.jupyter._limits import Limits
from langcode.jupyter._report import RestoreReport
from langcode.jupyter._sandbox import Sandbox
from langcode.jupyter._session.cell import Cell
from langcode.jupyter._session.kernels import Kernels, Settings
from langcode.jupyter._session.queue import Queue, lent
from langcode.jupyter._session.session import Session
from langcode.jupyter._snapshot import Snapshot, take_snapshot

if TYPE_CHECKING:
    from langcode.tools import Tool

T = TypeVar("T")

MAX_SEED = 2**32 - 1
_DEFAULT_LIMITS = Limits()


class Owner:
    """Closes a session when it is no longer used. Each handle and each stream holds a reference to the session's
    owner.
    """

    def __init__(self, session: Session) -> None:
        weakref.finalize(self, _close_soon, session).atexit = False


def _close_soon(session: Session) -> None:
    if not session.kernels.is_inherited:
        core.call_soon(lambda: core.spawn(session.close()))


class Handle:
    """The base of `Jupyter` and `AsyncJupyter`. Several handles may share a session: `hold` returns another, for
    example.
    """

    event_handler: EventHandler | None
    """Called with each event of each cell, in the thread or task that runs the cell."""
    _seconds: float | None = None
    """The default timeout of a handle that `hold(timeout)` returned."""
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
        track_files: bool | FileTracking | None = None,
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
            track_files: True makes every checkpoint cover files. By default only previews and an agent's
                attempts do, and False turns it off for attempts.

        Returns:
            The open session. Close it, or use it in a `with` block.

        Raises:
            KernelError: If the kernel cannot be started.
            UsageError: If an argument is invalid.
        """
        settings = _settings(timeout, startup_timeout, limits, recover, track_files)
        from langcode.jupyter._backends.local.systems import local_backend

        backend = local_backend(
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
        notebook: str | os.PathLike[str] | None = None,
        headers: Mapping[str, str] | None = None,
        timeout: Duration | None = None,
        event_handler: EventHandler | None = None,
        startup_timeout: Duration = 60_000,
        limits: Limits = _DEFAULT_LIMITS,
        recover: bool = False,
        track_files: bool | FileTracking | None = None,
    ) -> Self:
        """Start a kernel on a Jupyter server, or attach to the running one that `notebook` or `kernel_id` names.

        Args:
            url: The server's address. It may hold the token, as the link that Jupyter prints does.
            token: The server's token.
            kernel_id: A running kernel to attach to. Closing the session leaves it running.
            kernel_name: One of the server's kernelspecs. With "langcode", checkpoints are exact, as in a local session.
            notebook: The path of an open notebook, from the server's root folder, whose kernel to attach to.
            headers: Further HTTP headers, for a proxy in front of the server.
            timeout: The default for every cell, in milliseconds or as a timedelta.
            event_handler: Called with each event, in the thread or task that consumes it.
            startup_timeout: How long a start, a checkpoint or a restore may take.
            limits: Bounds on output and code.
            recover: After a crash or a kill, go back to the variables from just before that cell.
            track_files: True makes every checkpoint cover files. By default only previews and an agent's
                attempts do, and False turns it off for attempts.

        Returns:
            The open session. Close it, or use it in a `with` block.

        Raises:
            RemoteError: If the server cannot be reached or refuses, or the notebook is not open.
        """
        settings = _settings(timeout, startup_timeout, limits, recover, track_files)
        from langcode.jupyter._backends.remote import RemoteBackend

        backend = RemoteBackend(
            url,
            token,
            kernel_id=kernel_id,
            kernel_name=kernel_name,
            notebook=notebook,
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
        """Return a handle of this class on the same session. If `other` is a hold, the new handle is in that hold
        too.
        """
        handle = cls._on(other._queue, other.event_handler, other._owner)
        handle._seconds = other._seconds
        return handle

    @property
    def id(self) -> str:
        """The session's id, as it appears in the log. A fork has its own."""
        return self._session.kernels.session_id

    @property
    def timeout(self) -> timedelta | None:
        """The default timeout of a cell, or None if there is none."""
        seconds = self._limit(None)
        return None if seconds is None else timedelta(seconds=seconds)

    @property
    def tracks_files(self) -> bool:
        """Whether checkpoints cover files unless told otherwise."""
        return self._session.files.is_tracked

    @property
    def exposed(self) -> dict[str, Tool]:
        """The functions that cells can call, by what a cell writes, such as "price" or "shop.stock"."""
        return self._session.kernels.functions.tools

    @property
    def attempts_cover_files(self) -> bool:
        """Whether undoing an agent's attempt should put files back: true unless `track_files` was False."""
        return self._session.settings.attempts_cover_files

    def check_usable(self) -> None:
        """Check, without waiting, that a call from here could run.

        Raises:
            SessionClosedError: If the session is closed.
            UsageError: If the caller is the session's own event handler or exposed function.
        """
        self._queue.check_usable()

    @contextlib.contextmanager
    def lend(self) -> Iterator[None]:
        """On a held session: within the block, calls through the original object join the hold instead of waiting.

        Use it around a callback that may use the original object. It applies to this thread or task only.
        """
        token = lent.set(self._queue)
        try:
            yield
        finally:
            lent.reset(token)

    def stop_execution(self) -> None:
        """Interrupt the running cell, if there is one. This never blocks, and is safe from any thread."""
        if not self._session.kernels.is_inherited:
            core.call_soon(self._queue.stop_current)

    def _limit(self, timeout: Duration | None) -> float | None:
        seconds = to_seconds(timeout) or self._seconds or self._session.settings.timeout
        return None if seconds == math.inf else seconds

    def _cell(self, code: str, timeout: Duration | None, stdin: str | None, *, streamed: bool) -> Cell:
        self._queue.check_usable()
        return Cell(
            code, self._session.settings.limits, timeout=self._limit(timeout), stdin=stdin, streamed=streamed
        )

    def _restoring(self, point: Checkpoint) -> Callable[[Session], Awaitable[RestoreReport]]:
        async def restore(session: Session) -> RestoreReport:
            state = state_of(point)
            if self._queue.sharing is not None:
                self._queue.sharing.check_restorable(state)
            return await session.restore(state)

        return restore

    def _evaluation(self, expression: str, timeout: Duration | None) -> Callable[[Session], Awaitable[Any]]:
        if not isinstance(expression, str):
            raise UsageTypeError(f"expression must be a string, not {type(expression).__name__}.")
        seconds = self._limit(timeout)
        return lambda session: session.evaluate(expression, seconds)

    @contextlib.contextmanager
    def _requesting_hold(self, timeout: Duration | None) -> Iterator[tuple[Future[Self], Future[None]]]:
        """Ask to hold the session. The hold ends with the block.

        The first future gets the held handle when its turn comes. The caller waits for the second after the block. On a
        notebook's langcode kernel, that ends when the notebook has kept the hold's work, and raises if it has not.
        """
        self._queue.check_usable()
        seconds, granted, kept = to_seconds(timeout) or self._seconds, Future[Any](), Future[None]()
        sharing, block = self._queue.sharing, asyncio.Event()

        async def keep() -> None:
            try:
                async with self._queue.hold() as inner:
                    held = self._on(inner, self.event_handler, self._owner)
                    held._seconds = seconds
                    if sharing is None or sharing.reservation is None:
                        kept.set_result(None)
                    granted.set_result(held)
                    await block.wait()
            except Exception as error:
                (kept if granted.done() else granted).set_exception(error)
            if not kept.done():
                kept.set_result(None)

        job = Job(core, keep)
        try:
            yield granted, kept
        except BaseException:
            job.cancel()
            raise
        core.call_soon(block.set)

    def _run(self, work: Callable[[Session], Awaitable[T]]) -> T:
        """Block until `work` has had its turn on the core loop."""
        self._queue.check_usable()
        outcome: T = core.run(self._queue.in_turn, work)
        return outcome

    async def _arun(self, work: Callable[[Session], Awaitable[T]]) -> T:
        self._queue.check_usable()
        outcome: T = await core.arun(self._queue.in_turn, work)
        return outcome

    async def _checkpoint(
        self, session: Session, exact: bool, force: bool, files: bool | None, provisional: bool
    ) -> Checkpoint:
        state = await session.checkpoints.take(
            session.transcript, exact=exact, force=force, files=files, provisional=provisional
        )
        return Checkpoint(session, state, self._queue if provisional else None)

    async def _begin_trial(self, session: Session, code: str, force: bool) -> Checkpoint:
        return Checkpoint(session, await session.begin_trial(code, files=True, force=force), self._queue)

    async def _take_snapshot(
        self, session: Session, code: str, point: object, along: QuickCalls | None
    ) -> Snapshot:
        state = state_of(point) if isinstance(point, Checkpoint) else None
        return await take_snapshot(caller_of(session, along), code, session, state)

    async def _with_kernels(self, work: Callable[[Kernels], Awaitable[T]]) -> T:
        return await self._arun(lambda session: work(session.kernels))

    async def _start(self) -> None:
        """Start the first kernel, on the core loop. If that fails, close the session."""
        try:
            await self._queue.in_turn(Session.start)
        except BaseException:
            await self._session.close()
            raise

    async def _branch(self, session: Session, *, exact: bool, force: bool, seed: int | None) -> Self:
        if seed is not None:
            check_count("seed", seed, 0, MAX_SEED)
        return self._on(Queue(await session.fork(exact=exact, force=force, seed=seed)), self.event_handler)

    def __reduce__(self) -> Any:
        raise TypeError("A session cannot be pickled or copied. Open one in each process, or use fork().")


def caller_of(session: Session, along: QuickCalls | None) -> Caller:
    """Return the function that calls the session's kernel. The calls in `along` share its next request."""
    return session.kernels.call if along is None else functools.partial(along.call, session.kernels.call)


def _settings(
    timeout: Duration | None,
    startup_timeout: Duration,
    limits: Limits,
    recover: bool,
    track_files: bool | FileTracking | None,
) -> Settings:
    if not isinstance(limits, Limits):
        raise UsageError(f"limits takes a Limits(...), not {limits!r}.")
    if not isinstance(track_files, bool | FileTracking | None):
        raise UsageTypeError(f"track_files takes True, False or a FileTracking(...), not {track_files!r}.")
    tracking = FileTracking() if track_files is True else track_files or None
    startup_seconds = to_seconds(startup_timeout, "startup_timeout") or math.inf
    return Settings(
        to_seconds(timeout),
        startup_seconds,
        limits,
        recover,
        tracking,
        attempts_cover_files=track_files is not False,
    )
