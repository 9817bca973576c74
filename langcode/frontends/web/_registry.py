"""The life of the web app's sessions: how they are created, parked on disk, resumed and closed."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import math
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from pathlib import Path
from typing import Any, Literal, TypeVar

from starlette.exceptions import HTTPException

from langcode._support.arguments import to_seconds
from langcode._support.telemetry import log
from langcode.errors import UsageError
from langcode.frontends.web._events import Parked, SessionClosed
from langcode.frontends.web._forwarding import Forwarder
from langcode.frontends.web._parking import load_session, save_session, send_files
from langcode.frontends.web._served_session import ServedSession
from langcode.frontends.web._session_folder import (
    SessionFolder,
    SessionManifest,
    belongs_to,
    new_session_id,
    no_such_session,
    read_sessions,
    remove_unused,
)
from langcode.frontends.web._session_setup import SessionSetup
from langcode.frontends.web._settings import ServedSettings, SessionOptions, WebLimits
from langcode.frontends.web._user_limits import UserLimits, watching_disk
from langcode.jupyter import KernelPool

T = TypeVar("T")
Reason = Literal["requested", "idle", "shutdown"]

_NAME_CHARACTERS = 1000
_EXPIRY_SECONDS = 3600
"""How often to look for sessions that are past the retention time."""


class Registry:
    """The sessions that this worker is running. A parked session is only on disk, and costs no memory.

    The registry needs no start-up, so it also works in a mounted app, whose ASGI lifespan may never run.

    Attributes:
        is_draining: Whether the server is shutting down, and so refuses new sessions and new work.
    """

    def __init__(
        self,
        settings: ServedSettings,
        limits: WebLimits,
        state_dir: Path | None,
        setup_for: Callable[[str | None], Awaitable[SessionSetup]],
        worker_host: str | None,
    ) -> None:
        self._setup_for = setup_for
        self.settings, self.limits, self.state_dir = settings, limits, state_dir
        self.is_draining = False
        self.workers = Forwarder(state_dir, worker_host, limits, self._park_if_idle)
        self.user_limits = UserLimits(state_dir, limits, self.workers)
        self._running: dict[str, tuple[ServedSession, contextlib.AsyncExitStack]] = {}
        """Each running session by its id, with the stack that ends its kernel."""
        self._kernels = 0
        """How many kernels there are, including those that are still starting or closing."""
        self._transitions: dict[str, asyncio.Task[Any]] = {}
        """For each session that is starting or ending, the task that does it."""
        self._idle_timers: set[asyncio.Task[None]] = set()
        self._expiring: asyncio.Task[None] | None = None

    async def create(self, manifest: SessionManifest) -> ServedSession:
        if refusals := self.settings.refusals(SessionOptions(**manifest.options)):
            raise HTTPException(403, " ".join(refusals.values()))
        session_id = new_session_id(manifest.user)
        return await self._transition(session_id, self._start(session_id, manifest))

    async def get(self, session_id: str) -> ServedSession:
        """Return the session with this id, after resuming it if it is parked."""
        return await self._get(session_id, None)

    async def named(self, user: str | None, name: str) -> ServedSession:
        """Return the user's session that has this name, such as a chat's id. If there is none, create it."""
        new = SessionManifest({}, user, name.encode(errors="replace").decode())
        return await self._get(self.id_for(user, name), new)

    def id_for(self, user: str | None, name: str) -> str:
        """Return the id that `named` uses. The id of one of the user's sessions is a name of that session too."""
        if belongs_to(name, user) and (name in self._running or SessionFolder.find(self.state_dir, name)):
            return name
        if not 0 < len(name) <= _NAME_CHARACTERS:
            raise UsageError(f"A chat's id must be 1 to {_NAME_CHARACTERS} characters long.")
        return new_session_id(user, name)

    async def _get(self, session_id: str, new: SessionManifest | None) -> ServedSession:
        if session_id in self._running and (quota := self._running[session_id][0].quota):
            await quota.refresh()
        while (session := await self._settled(session_id)) is None:
            await self._transition(session_id, self._start(session_id, new))
        session.last_used = time.monotonic()
        return session

    def running(self) -> list[ServedSession]:
        """Return the sessions that have a kernel on this worker."""
        return [session for session, _ in self._running.values()]

    async def sessions_of(self, user: str | None) -> dict[str, tuple[SessionManifest, bool]]:
        """Return, by id, the manifest of each of a user's sessions and whether it is running. This resumes none."""
        stored = {}
        if self.state_dir is not None:
            stored = await asyncio.to_thread(read_sessions, self.state_dir, user)
        here = (each for each in self.running() if each.manifest.user == user)
        return stored | {each.id: (each.manifest, True) for each in here}

    async def relabel(
        self, session_id: str, title: str | None, metadata: dict[str, Any] | None
    ) -> tuple[SessionManifest, bool]:
        """Change a session's title and metadata without resuming it. None leaves one as it is.

        Returns the manifest, and whether the session is running.
        """
        with contextlib.ExitStack() as stack:
            if session := await self._settled(session_id):
                folder, manifest = session.folder, session.manifest
            else:
                folder = self._lock_folder(session_id)
                stack.callback(folder.unlock)
                manifest = folder.read_manifest()
            manifest.title = title or manifest.title
            manifest.metadata = manifest.metadata if metadata is None else metadata
            folder.write_manifest(manifest)
        return manifest, session is not None

    def manifest(self, session_id: str) -> SessionManifest | None:
        """Return a session's manifest without resuming the session, or None if there is no such session."""
        if session_id in self._running:
            return self._running[session_id][0].manifest
        folder = SessionFolder.find(self.state_dir, session_id)
        return None if folder is None else folder.read_manifest()

    async def park(self, session_id: str) -> None:
        if self.state_dir is None:
            raise HTTPException(
                409, "This server cannot park sessions, as it has no state folder. Start it with --state-dir."
            )
        if session := await self._settled(session_id):
            session.refuse_busy()
            await self._transition(session_id, self._park(session, "requested"))
        else:
            # It is parked already, unless this finds that it does not exist or that another worker has it.
            self._lock_folder(session_id).unlock()

    async def delete(self, session_id: str) -> None:
        if session := await self._settled(session_id):
            await self._transition(session_id, self._close(session, "requested"))
        else:
            await self._transition(session_id, asyncio.to_thread(self._lock_folder(session_id).remove))

    async def drain(self, seconds: float) -> None:
        """Refuse new work, give running work `seconds` to finish, and then park or close every session."""
        self.is_draining = True
        deadline = time.monotonic() + seconds
        if self._expiring is not None:
            self._expiring.cancel()

        async def shut_down(session_id: str) -> None:
            if session_id in self._running:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(None if math.isinf(seconds) else seconds):
                        await self._running[session_id][0].wait_until_unused()
            await self._end(session_id, "shutdown")

        while self._running or self._transitions:
            await asyncio.gather(*map(shut_down, {*self._running, *self._transitions}))
        await self.workers.close(deadline - time.monotonic())

    def refuse_draining(self) -> None:
        if self.is_draining:
            raise HTTPException(503, "The server is shutting down. Try again shortly.", {"Retry-After": "1"})

    async def _settled(self, session_id: str) -> ServedSession | None:
        """Wait while the session is starting or ending. Then return it if it is running, and otherwise None."""
        while transition := self._transitions.get(session_id):
            await asyncio.wait([transition])
        return self._running[session_id][0] if session_id in self._running else None

    async def _transition(self, key: str, work: Coroutine[Any, Any, T]) -> T:
        """Start or end a session in a task of its own, so that a cancelled request cannot leave it half done."""
        task = asyncio.create_task(work)
        self._transitions[key] = task
        task.add_done_callback(lambda _: self._transitions.pop(key))
        return await asyncio.shield(task)

    def _lock_folder(self, session_id: str) -> SessionFolder:
        if (folder := SessionFolder.find(self.state_dir, session_id)) is None:
            raise no_such_session()
        folder.lock()
        return folder

    # Starting

    async def _start(self, session_id: str, new: SessionManifest | None) -> ServedSession:
        """Resume a session. If it does not exist and there is a `new` manifest, create it with that."""
        folder = SessionFolder.create(self.state_dir, session_id) if new else self._lock_folder(session_id)
        if folder.has_session:
            new = None
        try:
            return await self._start_kernel(folder, new or folder.read_manifest(), resume=new is None)
        except BaseException:
            if new:
                folder.remove()
            folder.unlock()
            raise

    async def _start_kernel(
        self, folder: SessionFolder, manifest: SessionManifest, *, resume: bool
    ) -> ServedSession:
        self.refuse_draining()
        self.start_expiring()
        setup = await self._setup_for(manifest.user)
        if manifest.user is not None:
            self.settings = await self.user_limits.with_process_limit(self.settings)
        options = SessionOptions(**manifest.options)
        settings = self.settings.for_session(options)
        kernel_options = dict(settings.kernel_options)
        if setup.environ:
            kernel_options["environ"] = {**(kernel_options.get("environ") or {}), **setup.environ}
        if kernel_options.get("sandbox"):
            # Resuming runs the pickles that its cells made, so it must stay confined on any later server.
            manifest.options["sandbox"] = True
        has_own_folder = settings.has_folder_on_host and kernel_options.get("cwd") is None
        if has_own_folder and (self.state_dir or manifest.user):
            folder.files.mkdir(exist_ok=True)
            kernel_options["cwd"] = folder.files
        async with contextlib.AsyncExitStack() as resources:
            resources.enter_context(self.workers.answering_for(folder))
            quota = None
            if manifest.user is not None:
                admission = self.user_limits.admit(manifest.user, folder, is_new=not resume)
                quota = await resources.enter_async_context(admission)
            await self._make_room()
            self._kernels += 1
            resources.callback(self._forget_kernel)
            jupyter = await resources.enter_async_context(KernelPool(size=0, **kernel_options).acquire())
            session = ServedSession(jupyter, folder, manifest, settings, self.limits)
            if resume:
                await send_files(session)
            await session.setup.start(setup)
            if resume:
                await load_session(session, list(self.settings.refusals(options).values()))
            if self.state_dir:
                folder.write_manifest(manifest)
            if quota is not None:
                session.quota, park = quota, functools.partial(self._park_if_idle, session.id)
                await resources.enter_async_context(watching_disk(session, quota, park))
            timer = asyncio.create_task(self._end_when_idle(session))
            self._idle_timers.add(timer)
            timer.add_done_callback(self._idle_timers.discard)
            resources.callback(timer.cancel)
            self._running[session.id] = session, resources.pop_all()
        return session

    async def _make_room(self) -> None:
        while self._kernels >= self.limits.sessions:
            if not await self.park_one_of(self.running()):
                raise HTTPException(
                    429,
                    f"The server has its limit of {self.limits.sessions} sessions. Close one, or try again later.",
                )

    def _forget_kernel(self) -> None:
        self._kernels -= 1

    # Ending

    async def park_one_of(self, sessions: Iterable[ServedSession]) -> bool:
        """Make room by parking the session that has been idle for longest. Return False if none can be parked."""
        for session in sorted(sessions, key=lambda each: each.last_used) if self.state_dir else ():
            if session.idle_seconds and session.id in self._running and session.id not in self._transitions:
                with contextlib.suppress(HTTPException):  # It could not be saved, and keeps running.
                    await self._transition(session.id, self._park(session, "idle"))
                    return True
        return False

    async def _park_if_idle(self, session_id: str) -> bool:
        return await self.park_one_of(each for each in self.running() if each.id == session_id)

    def start_expiring(self) -> None:
        """If the operator has set a retention time, keep deleting the sessions that are past it."""

        async def expire(state_dir: Path, seconds: float) -> None:
            while True:
                await asyncio.to_thread(remove_unused, state_dir, seconds)
                await asyncio.sleep(min(seconds, _EXPIRY_SECONDS))

        seconds = to_seconds(self.limits.retention)
        if self.state_dir and seconds and (self._expiring is None or self._expiring.done()):
            self._expiring = asyncio.create_task(expire(self.state_dir, seconds))

    async def _end_when_idle(self, session: ServedSession) -> None:
        limit = to_seconds(self.limits.idle) or math.inf
        while True:  # This task is cancelled when the session ends.
            await asyncio.sleep(limit - session.idle_seconds)
            if session.idle_seconds >= limit:
                # If the session cannot be saved, it keeps running.
                with contextlib.suppress(HTTPException):
                    await self._end(session.id, "idle")

    async def _end(self, session_id: str, reason: Reason) -> None:
        if session := await self._settled(session_id):
            end = self._park if self.state_dir else self._close
            await self._transition(session_id, end(session, reason))

    async def _park(self, session: ServedSession, reason: Reason) -> None:
        """Save a session and end its kernel. If it cannot be saved, it keeps running, except at shutdown."""
        await session.halt()
        if reason != "shutdown":
            await session.wait_until_unused()  # An upload or a download may be in progress.
        with session.in_use():
            session.manifest.problems = await save_session(session)
        if session.manifest.problems and reason != "shutdown":
            raise HTTPException(
                503,
                " ".join(["The session was not parked, and is still running.", *session.manifest.problems]),
            )
        await self._running.pop(session.id)[1].aclose()
        session.log.close(Parked(reason=reason))
        session.manifest.parked_at = session.log.last_id
        try:
            session.folder.write_manifest(session.manifest)
        except OSError as error:
            log.warning(
                "The manifest of web session %s could not be written: %s.", session.id, error.strerror
            )
        session.folder.unlock()
        log.info("Web session %s was parked.", session.id)

    async def _close(self, session: ServedSession, reason: Reason) -> None:
        session.agent.stop()
        await self._running.pop(session.id)[1].aclose()
        await session.halt()
        session.log.close(SessionClosed(reason=reason))
        await asyncio.to_thread(session.folder.remove)
