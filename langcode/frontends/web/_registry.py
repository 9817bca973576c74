"""The life of the web app's sessions: how they are created, parked on disk, resumed and closed."""

from __future__ import annotations

import asyncio
import contextlib
import math
import os
import secrets
import shutil
import time
from collections.abc import Coroutine
from pathlib import Path
from typing import Any, Literal, TypeVar

from starlette.exceptions import HTTPException

from langcode._support.arguments import to_seconds
from langcode._support.files import replacing
from langcode._support.telemetry import log
from langcode.agent import History
from langcode.errors import DataError, LangcodeError, ResourceError
from langcode.frontends._saved_state import failed_to_load, keep_copy
from langcode.frontends.web._events import Failed, Parked, Resumed, SessionClosed
from langcode.frontends.web._served_session import ServedSession
from langcode.frontends.web._session_folder import SessionFolder, SessionManifest
from langcode.frontends.web._settings import ServedSettings, SessionOptions, WebLimits
from langcode.jupyter import KernelPool

T = TypeVar("T")
Reason = Literal["requested", "idle", "shutdown"]

_UNKNOWN = "There is no such session. It may have been closed for being idle."
_KILLED = (
    "The server ended without saving this session. Its variables and its conversation are as they were "
    "when it was last parked, if it ever was."
)


class Registry:
    """The sessions that this worker is running. A parked session is only on disk, and costs no memory.

    The registry needs no start-up, so it also works in a mounted app, whose ASGI lifespan may never run.

    Attributes:
        is_draining: Whether the server is shutting down, and so refuses new sessions and new work.
    """

    def __init__(self, settings: ServedSettings, limits: WebLimits, state_dir: Path | None) -> None:
        self.settings, self.limits, self.state_dir = settings, limits, state_dir
        self.is_draining = False
        self._running: dict[str, tuple[ServedSession, contextlib.AsyncExitStack]] = {}
        """Each running session by its id, with the stack that ends its kernel."""
        self._kernels = 0
        """How many kernels there are, including those that are still starting or closing."""
        self._transitions: dict[str, asyncio.Task[Any]] = {}
        """For each session that is starting or ending, the task that does it."""
        self._idle_timers: set[asyncio.Task[None]] = set()

    async def create(self, options: SessionOptions) -> ServedSession:
        if refusals := self.settings.refusals(options):
            raise HTTPException(403, " ".join(refusals.values()))
        return await self._transition(secrets.token_hex(), self._create(options))

    async def get(self, session_id: str) -> ServedSession:
        """Return the session with this id, after resuming it if it is parked."""
        return await self._settled(session_id) or await self._transition(session_id, self._resume(session_id))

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
            await asyncio.to_thread(self._lock_folder(session_id).remove)

    async def drain(self, seconds: float) -> None:
        """Refuse new work, give running work `seconds` to finish, and then park or close every session."""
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
            raise HTTPException(404, _UNKNOWN)
        folder.lock()
        return folder

    # Starting

    async def _create(self, options: SessionOptions) -> ServedSession:
        folder = SessionFolder.create(self.state_dir)
        try:
            return await self._start(
                folder, SessionManifest(options.model_dump(exclude_none=True)), resume=False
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

    async def _start(
        self, folder: SessionFolder, manifest: SessionManifest, *, resume: bool
    ) -> ServedSession:
        self.refuse_draining()
        if self._kernels >= self.limits.sessions:
            raise HTTPException(
                429,
                f"The server has its limit of {self.limits.sessions} sessions. Close one, or try again later.",
            )
        options = SessionOptions(**manifest.options)
        settings = self.settings.for_session(options)
        kernel_options = dict(settings.kernel_options)
        if self.state_dir and settings.has_folder_on_host and kernel_options.get("cwd") is None:
            folder.files.mkdir(exist_ok=True)
            kernel_options["cwd"] = folder.files
        async with contextlib.AsyncExitStack() as resources:
            self._kernels += 1
            resources.callback(self._forget_kernel)
            jupyter = await resources.enter_async_context(KernelPool(size=0, **kernel_options).acquire())
            session = ServedSession(jupyter, folder, manifest, settings, self.limits)
            if resume:
                await _load_session(session, list(self.settings.refusals(options).values()))
            if self.state_dir:
                folder.write_manifest(manifest)
            timer = asyncio.create_task(self._end_when_idle(session))
            self._idle_timers.add(timer)
            timer.add_done_callback(self._idle_timers.discard)
            resources.callback(timer.cancel)
            self._running[session.id] = session, resources.pop_all()
        return session

    def _forget_kernel(self) -> None:
        self._kernels -= 1

    # Ending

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
            session.manifest.problems = await _save_session(session)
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


# Saving and loading


async def _save_session(session: ServedSession) -> list[str]:
    """Save the files, the variables and the conversation. Return a sentence for each that could not be saved."""

    async def conversation() -> None:
        with replacing(session.folder.conversation) as file:
            file.write(session.agent.history.to_json().encode())

    async def variables() -> None:
        session.manifest.left_out = dict(await session.jupyter.save(session.folder.variables))

    async def files() -> None:
        if not session.settings.has_folder_on_host:
            await _fetch_files(session)

    problems = []
    for save in (files, variables, conversation):
        try:
            await save()
        except (LangcodeError, OSError) as error:
            log.warning("The %s of web session %s could not be saved.", save.__name__, session.id)
            problems.append(f"The latest {save.__name__} could not be saved: {error}")
    return problems


async def _load_session(session: ServedSession, refusals: list[str]) -> None:
    """Load a parked session into its new kernel, and log a `resumed` event that names whatever did not come back.

    `refusals` has a sentence for each of the session's options that the server no longer allows.
    """
    folder, manifest = session.folder, session.manifest
    await asyncio.to_thread(session.log.load)
    problems = [*refusals, *([_KILLED] if manifest.parked_at is None else manifest.problems)]
    missing = dict(manifest.left_out)
    if not session.settings.has_folder_on_host:
        for path in await asyncio.to_thread(_ordinary_files, folder.files):
            await session.jupyter.files.write(path.relative_to(folder.files), path)
    if folder.conversation.exists():
        try:
            session.agent.history[:] = History.from_json(folder.conversation.read_bytes())
        except DataError as error:
            problems.append(f"The conversation could not be loaded: {error}")
    if folder.variables.exists():
        try:
            not_loaded = await session.jupyter.load(folder.variables)
        except ResourceError:
            raise  # The shortage, as of memory, may pass. So the session stays parked, and can be tried again.
        except LangcodeError as error:
            # Another version of Python may be able to read the file, so the next save must not replace it.
            kept = folder.variables.rename(folder.path / f"variables-{time.time_ns()}.state")
            problems.append(f"The variables could not be loaded, and are kept as {kept.name}: {error}")
        else:
            missing |= not_loaded
            if names := failed_to_load(folder.variables, not_loaded):
                kept = await asyncio.to_thread(keep_copy, folder.variables)
                problems.append(
                    f"The earlier saved state, which still has {', '.join(names)}, is kept as {kept.name}."
                )
    if session.log.has_unfinished_work:
        session.log.append(
            Failed(
                error="ServerKilled", message="The server stopped while this cell or question was running."
            )
        )
    session.log.append(Resumed(missing=missing, problems=problems))
    manifest.parked_at, manifest.problems = None, []


def _ordinary_files(folder: Path) -> list[Path]:
    """List the files under a folder, without symbolic links.

    A kernel may have worked in the folder, and a link that it left there could point to any file on this machine.
    """
    paths = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
    return [path for path in paths if path.is_file() and not path.is_symlink()]


async def _fetch_files(session: ServedSession) -> None:
    """Copy the kernel's working folder into the session's folder. The earlier copy stays until the new one is whole."""
    files, draft = session.jupyter.files, session.folder.path / "files.part"
    await asyncio.to_thread(shutil.rmtree, draft, ignore_errors=True)
    draft.mkdir()
    for file in await files.list(hidden=True):
        await files.download(file.path, draft / file.path)
    await asyncio.to_thread(shutil.rmtree, session.folder.files, ignore_errors=True)
    draft.rename(session.folder.files)
