"""The sessions that this worker runs: how they begin, are parked, resume and end."""

from __future__ import annotations

import asyncio
import contextlib
import math
import secrets
from collections.abc import Coroutine
from pathlib import Path
from typing import Any, Literal, TypeVar

from starlette.exceptions import HTTPException

from langcode._support.arguments import to_seconds
from langcode._support.log import log
from langcode.frontends.web._events import Parked, SessionClosed
from langcode.frontends.web._limits import WebLimits
from langcode.frontends.web._options import ServedSettings, SessionOptions
from langcode.frontends.web._sessions.folder import SessionFolder, SessionRecord
from langcode.frontends.web._sessions.saving import load_session, save_session
from langcode.frontends.web._sessions.session import ServedSession
from langcode.jupyter import KernelPool

T = TypeVar("T")
Reason = Literal["requested", "idle", "shutdown"]

_UNKNOWN = "There is no such session. It may have been closed for being idle."


class Registry:
    """Holds the running sessions, and nothing of a parked one. It works without an ASGI lifespan."""

    def __init__(self, settings: ServedSettings, limits: WebLimits, state_dir: Path | None) -> None:
        self.settings, self.limits, self.state_dir = settings, limits, state_dir
        self.is_draining = False
        self._running: dict[str, tuple[ServedSession, contextlib.AsyncExitStack]] = {}
        self._kernels = 0
        """With those that are still starting or closing."""
        self._transitions: dict[str, asyncio.Task[Any]] = {}
        """For each session that is starting or ending, the task that does it."""
        self._watchers: set[asyncio.Task[None]] = set()

    async def create(self, options: SessionOptions) -> ServedSession:
        if refusals := self.settings.refusals(options):
            raise HTTPException(403, " ".join(refusals.values()))
        return await self._transition(secrets.token_hex(), self._create(options))

    async def get(self, session_id: str) -> ServedSession:
        """The session with this id, which is resumed if it is parked."""
        return await self._settled(session_id) or await self._transition(session_id, self._resume(session_id))

    def manifest(self, session_id: str) -> SessionRecord | None:
        """A session's manifest. This resumes nothing."""
        if session_id in self._running:
            return self._running[session_id][0].manifest
        folder = SessionFolder.find(self.state_dir, session_id)
        return None if folder is None else folder.read_manifest()

    async def park(self, session_id: str) -> None:
        if self.state_dir is None:
            raise HTTPException(409, "This server has no state folder. Start it with --state-dir.")
        if session := await self._settled(session_id):
            session.refuse_busy()
            await self._transition(session_id, self._park(session, "requested"))
        else:
            self._lock_folder(session_id).unlock()

    async def delete(self, session_id: str) -> None:
        if session := await self._settled(session_id):
            await self._transition(session_id, self._close(session, "requested"))
        else:
            await asyncio.to_thread(self._lock_folder(session_id).remove)

    async def drain(self, seconds: float) -> None:
        """Refuse new work, give what runs so long to finish, then park or close every session."""
        self.is_draining = True

        async def shut_down(session_id: str) -> None:
            if session_id in self._running:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(None if math.isinf(seconds) else seconds):
                        await self._running[session_id][0].wait_until_unused()
            await self._end(session_id, "shutdown")

        while self._running or self._transitions:
            await asyncio.gather(*map(shut_down, {*self._running, *self._transitions}))

    def refuse_draining(self) -> None:
        if self.is_draining:
            raise HTTPException(503, "The server is shutting down. Try again shortly.", {"Retry-After": "1"})

    async def _settled(self, session_id: str) -> ServedSession | None:
        """The running session, if there is one once it has finished starting or ending."""
        while transition := self._transitions.get(session_id):
            await asyncio.wait([transition])
        return self._running[session_id][0] if session_id in self._running else None

    async def _transition(self, key: str, work: Coroutine[Any, Any, T]) -> T:
        """Do work that a cancelled caller must not leave half done."""
        task = asyncio.create_task(work)
        self._transitions[key] = task
        task.add_done_callback(lambda _: self._transitions.pop(key))
        return await asyncio.shield(task)

    def _lock_folder(self, session_id: str) -> SessionFolder:
        if (folder := SessionFolder.find(self.state_dir, session_id)) is None:
            raise HTTPException(404, _UNKNOWN)
        folder.lock()
        return folder

    # Starting

    async def _create(self, options: SessionOptions) -> ServedSession:
        folder = SessionFolder.create(self.state_dir)
        try:
            return await self._start(
                folder, SessionRecord(options.model_dump(exclude_none=True)), resume=False
            )
        except BaseException:
            folder.remove()
            raise

    async def _resume(self, session_id: str) -> ServedSession:
        folder = self._lock_folder(session_id)
        try:
            return await self._start(folder, folder.read_manifest(), resume=True)
        except BaseException:
            folder.unlock()
            raise

    async def _start(self, folder: SessionFolder, manifest: SessionRecord, *, resume: bool) -> ServedSession:
        self.refuse_draining()
        if self._kernels >= self.limits.sessions:
            raise HTTPException(
                429, f"The server has its limit of {self.limits.sessions} sessions. Close one."
            )
        options = SessionOptions(**manifest.options)
        settings = self.settings.for_session(options)
        kernel_options = dict(settings.kernel_options)
        if self.state_dir and settings.has_folder_on_host and kernel_options.get("cwd") is None:
            folder.files.mkdir(exist_ok=True)
            kernel_options["cwd"] = folder.files
        async with contextlib.AsyncExitStack() as resources:
            self._kernels += 1
            resources.callback(self._count_out)
            jupyter = await resources.enter_async_context(KernelPool(size=0, **kernel_options).acquire())
            session = ServedSession(jupyter, folder, manifest, settings, self.limits)
            if resume:
                await load_session(session, list(self.settings.refusals(options).values()))
            if self.state_dir:
                folder.write_manifest(manifest)
            watcher = asyncio.create_task(self._end_when_idle(session))
            self._watchers.add(watcher)
            watcher.add_done_callback(self._watchers.discard)
            resources.callback(watcher.cancel)
            self._running[session.id] = session, resources.pop_all()
        return session

    def _count_out(self) -> None:
        self._kernels -= 1

    # Ending

    async def _end_when_idle(self, session: ServedSession) -> None:
        limit = to_seconds(self.limits.idle) or math.inf
        while True:  # The session's end cancels this task.
            await asyncio.sleep(limit - session.idle_seconds)
            if session.idle_seconds >= limit:
                with contextlib.suppress(HTTPException):  # It could not be saved, so it runs on.
                    await self._end(session.id, "idle")

    async def _end(self, session_id: str, reason: Reason) -> None:
        if session := await self._settled(session_id):
            await self._transition(
                session_id, (self._park if self.state_dir else self._close)(session, reason)
            )

    async def _park(self, session: ServedSession, reason: Reason) -> None:
        await session.halt()
        if reason != "shutdown":
            await session.wait_until_unused()  # A file may be on its way.
        with session.in_use():
            session.manifest.problems = await save_session(session)
        if session.manifest.problems and reason != "shutdown":
            raise HTTPException(503, " ".join(["The session runs on.", *session.manifest.problems]))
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
