"""The sandbox that a session and its forks share, since a fork keeps its parent's namespaces."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import os
import tempfile
from collections.abc import Callable, Sequence

from langcode.errors import SandboxError
from langcode.jupyter._backends.forked.host import host_templates
from langcode.jupyter._backends.forked.templates import Templates
from langcode.jupyter._backends.local.options import LocalOptions
from langcode.jupyter._backends.local.process import remove_folder
from langcode.jupyter._backends.sandbox import installer as _installer
from langcode.jupyter._backends.sandbox.interpreter import find_interpreter
from langcode.jupyter._backends.sandbox.running import CAPPED_CWD, RunningSandbox
from langcode.jupyter._backends.sandbox.spares import spares_of
from langcode.jupyter._sandbox import Sandbox


class SessionSandbox:
    """It is started with the first kernel, and again, around the same working folder, if it has been killed."""

    def __init__(self, sandbox: Sandbox, options: LocalOptions) -> None:
        if options.limits.disk_bytes and (given := options.cwd or next(iter(sandbox.write), None)):
            raise SandboxError(
                f"Limits.disk_bytes cannot be enforced on {given}, which is a folder of the host's. Leave out cwd "
                "and Sandbox.write: show inputs with Sandbox.read, and fetch outputs with files.read."
            )
        if options.spec is not None:
            sandbox = dataclasses.replace(sandbox, read=[*sandbox.read, options.spec.resource_dir])
        self._sandbox, self._options, self._cwd = sandbox, options, options.cwd
        self._running: RunningSandbox | None = None
        self._installers: set[RunningSandbox] = set()
        self._starting = asyncio.Lock()

    def preloads_from(self, cwd: str) -> bool:
        """Whether a preloaded module is in the working folder, which no shared template may import from."""
        return not self._options.limits.disk_bytes and bool(self._options.preloaded_from(cwd))

    async def running(self) -> RunningSandbox:
        """Return the sandbox, which has then started."""
        async with self._starting:
            if self._running is not None and self._running.supervisor.is_alive:
                self._make_cwd(self._running.cwd)
                return self._running
            await self._end()
            options, sandbox, host = self._options, self._sandbox, await host_templates()
            key = sandbox, options.limits, options.python, options.preload
            is_common = not (self._cwd or sandbox.read or sandbox.write)
            running = await spares_of(host).take(key, options.environment) if is_common else None
            self._running = running = running or await self._start(host, self._cwd)
            self._cwd = running.cwd
            if is_common and running.warm is not None:
                spares_of(host).prepare(key, lambda: self._start(host, None))
            return running

    def _make_cwd(self, cwd: str) -> None:
        if not self._options.limits.disk_bytes:
            os.makedirs(cwd, exist_ok=True)  # It may have been removed.

    async def _start(self, host: Templates, given_cwd: str | None) -> RunningSandbox:
        options, interpreter = self._options, await find_interpreter(self._options.python)
        async with contextlib.AsyncExitStack() as on_failure:
            cwd = CAPPED_CWD if options.limits.disk_bytes else given_cwd
            if cwd is None:
                cwd = tempfile.mkdtemp(prefix="work-", dir=host.supervisor.folder)
                on_failure.push_async_callback(remove_folder, cwd)
            self._make_cwd(cwd)
            running = RunningSandbox(
                host, self._sandbox, options.limits, interpreter, cwd, options.environment
            )
            on_failure.push_async_callback(running.close)
            await running.start(None if options.spec or self.preloads_from(cwd) else options.preload)
            on_failure.pop_all()
        return running

    async def fetch(
        self, names: Sequence[str], paths: Sequence[str], on_output: Callable[[str], None]
    ) -> _installer.Fetched:
        """Get wheels for an installation in this sandbox. See `installer.py`."""
        return await _installer.fetch(
            await self.running(), self._options, names, paths, on_output, self._installers
        )

    async def _end(self) -> None:
        running, self._running = self._running, None
        for each in [*self._installers, *filter(None, [running])]:
            await each.close()

    async def close(self) -> None:
        await self._end()
        if self._cwd and not self._options.cwd and not self._options.limits.disk_bytes:
            await remove_folder(self._cwd)
