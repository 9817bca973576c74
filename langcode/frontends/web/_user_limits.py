"""Keeps one user from starving the others.

- A user has only so many sessions with a kernel, on all workers together.
- Each of those sandboxes has limits on memory, cores, processes and output (`with_fair_limits`). So a user's share
  is at most that many times as much, whether or not a cell is running.
- A worker handles only so many of a user's requests at once, since they take its threads and its memory.
- `_quota.py` counts a user's running cells and disk space. Here, a session that writes past the limit is stopped.
"""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import os
import tempfile
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from pathlib import Path
from typing import Any

import psutil
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException

from langcode._support.records import now
from langcode._support.telemetry import log
from langcode.errors import LangcodeError, SandboxError
from langcode.frontends.web._forwarding import Forwarder
from langcode.frontends.web._quota import Quota
from langcode.frontends.web._served_session import ServedSession
from langcode.frontends.web._session_folder import SessionFolder, folders_in, user_folder
from langcode.frontends.web._settings import ServedSettings, WebLimits
from langcode.frontends.web._slots import take_slot
from langcode.jupyter import ExecutionEvent, KernelPool, Limits

_LEAST_MEMORY_BYTES = 1 << 30
_PROCESSES = 256
_REQUESTS_AT_ONCE = 16
_OUTPUT_SHARE = 0.02
_STOPPING_SECONDS = 3
_PARKING_TRIES = 5
"""Parking ends a sandbox and keeps its variables. If it fails this often, the kernel is restarted instead."""


def with_fair_limits(given: Limits | None, limits: WebLimits) -> Limits:
    """Fill in the limits that the operator has not set, so that one user's sandboxes get about half of the machine."""
    parts = 2 * limits.sessions_per_user
    memory = max(psutil.virtual_memory().total // parts, _LEAST_MEMORY_BYTES)
    given = given or Limits()
    memory = given.total_memory_bytes or max(memory, given.memory_bytes or 0)
    return dataclasses.replace(
        given,
        total_memory_bytes=memory,
        tmp_bytes=given.tmp_bytes or memory // 4,
        cpus=given.cpus or max((os.cpu_count() or 1) // parts, 1),
        output_share=given.output_share or _OUTPUT_SHARE,
    )


class UserLimits:
    """Applies the limits on users to one worker's sessions. The operator's own sessions count for nobody."""

    def __init__(self, state_dir: Path | None, limits: WebLimits, workers: Forwarder) -> None:
        self._state_dir, self._limits, self._workers = state_dir, limits, workers
        self._sessions = 0
        self._temporary: tempfile.TemporaryDirectory[str] | None = None
        """Without a state folder, this stands in for one while any user has a session."""
        self._checked: ServedSettings | None = None
        self._checking = asyncio.Lock()
        self._turns = weakref.WeakValueDictionary[str, asyncio.Semaphore]()

    def turn_of(self, user: str) -> asyncio.Semaphore:
        """Return what a user's request holds while its route runs. It is released before the response is sent."""
        return self._turns.setdefault(user, asyncio.Semaphore(_REQUESTS_AT_ONCE))

    async def with_process_limit(self, settings: ServedSettings) -> ServedSettings:
        """Add a limit on processes to the server's settings, if they have none and this machine can enforce one.

        Only starting a sandbox shows whether it can, so this is not among `with_fair_limits`.
        """
        async with self._checking:
            self._checked = self._checked or await _with_process_limit(settings)
        return self._checked

    @contextlib.asynccontextmanager
    async def admit(self, user: str, folder: SessionFolder, *, is_new: bool) -> AsyncIterator[Quota]:
        """During the block, the session counts among its user's. Answers 429 or 507 if there is no room for it.

        A stored session is admitted even if the disk space is used up, so that its files can be fetched and deleted.
        """
        async with contextlib.AsyncExitStack() as stack:
            home = stack.enter_context(self._home(user, folder))
            quota = Quota(folder, home, self._limits)
            await quota.measure()
            if is_new:
                quota.refuse_full()
            most = self._limits.sessions_per_user
            while (slot := take_slot(home / "slots", "session", most)) is None:
                if not await self._park_one(home):
                    detail = f"You have your limit of {most} sessions in use. Delete one, or try again later."
                    raise HTTPException(429, detail, {"Retry-After": "1"})
            stack.callback(slot.release)
            stack.push_async_callback(quota.measure)  # By then, the variables have been saved.
            yield quota

    @contextlib.contextmanager
    def _home(self, user: str, folder: SessionFolder) -> Iterator[Path]:
        """Yield the folder in which the user's sessions can all be found."""
        if self._state_dir is not None:
            yield user_folder(self._state_dir, user)
            return
        self._temporary = self._temporary or tempfile.TemporaryDirectory(prefix="langcode-users-")
        home = user_folder(Path(self._temporary.name), user)
        home.mkdir(parents=True, exist_ok=True)
        (home / folder.id).symlink_to(folder.path)
        self._sessions += 1
        try:
            yield home
        finally:
            (home / folder.id).unlink(missing_ok=True)
            self._sessions -= 1
            if not self._sessions:
                self._temporary.cleanup()
                self._temporary = None

    async def _park_one(self, home: Path) -> bool:
        """Park the user's idle session whose last event is the oldest, on any worker. Return False if there is none."""
        for folder in await run_in_threadpool(_running_in, home) if self._state_dir else ():
            if await self._workers.park_if_idle(folder):
                return True
        return False


async def _with_process_limit(settings: ServedSettings) -> ServedSettings:
    limits: Limits = settings.kernel_options.get("limits") or Limits()
    if limits.processes:
        return settings
    options: dict[str, Any] = {
        **settings.kernel_options,
        "limits": dataclasses.replace(limits, processes=_PROCESSES),
    }
    try:
        async with KernelPool(size=0, **options).acquire():
            return dataclasses.replace(settings, kernel_options=options)
    except SandboxError as error:
        if "Limits.processes" not in str(error):
            raise
        log.getChild("web").warning("Users can start any number of processes. %s", error)
        return settings


def _running_in(home: Path) -> list[SessionFolder]:
    """Return the folders of a user's sessions that some worker runs, starting with the one used longest ago."""
    times = {}
    for folder in folders_in(home):
        with contextlib.suppress(FileNotFoundError):
            times[folder] = folder.worker.stat().st_mtime_ns
            times[folder] = folder.events.stat().st_mtime_ns  # A new session has no events yet.
    return sorted(times, key=times.__getitem__)


@contextlib.asynccontextmanager
async def watching_disk(
    session: ServedSession, quota: Quota, park: Callable[[], Awaitable[bool]]
) -> AsyncIterator[None]:
    """During the block, stop the session whenever it writes past its user's limit. `park` says whether it parked it."""

    async def watch() -> None:
        unasked_growths = 0
        while True:
            before = quota.written_bytes
            await asyncio.sleep(quota.pause_seconds)
            await quota.measure()
            if not quota.is_full:
                unasked_growths = 0
            elif quota.written_bytes > before and session.is_busy:
                note = f"[Stopping this work. {quota.explanation}]\n"
                session.log.append(
                    ExecutionEvent(
                        "stream", "console", "output", note, "stderr", metadata={"note": True}, time=now()
                    )
                )
                session.stop()
                # A stopped cell has time to end, and an attempt is undone. Neither is a reason to stop it again.
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(session.wait_until_unused(), _STOPPING_SECONDS)
            elif quota.written_bytes > before:
                # The first growth may be from a cell that has just ended. The next is from something left running.
                unasked_growths += 1
                is_parked = unasked_growths > 1 and await park()
                if not is_parked and unasked_growths > _PARKING_TRIES:
                    with contextlib.suppress(HTTPException, LangcodeError):
                        await session.restart()

    watcher = asyncio.create_task(watch())
    try:
        yield
    finally:
        async with quota.measuring:  # A measurement must not outlive the session's folder.
            watcher.cancel()
