"""The sandbox that a session and its forks share, since a fork keeps its parent's namespaces."""

from __future__ import annotations

import asyncio
import dataclasses
from collections.abc import Callable, Sequence

from langcode.errors import SandboxError
from langcode.jupyter._sandbox import Sandbox
from langcode.jupyter.backends.forked._host import host_templates
from langcode.jupyter.backends.local._options import LocalOptions
from langcode.jupyter.backends.sandbox import _installer
from langcode.jupyter.backends.sandbox._interpreter import find_interpreter
from langcode.jupyter.backends.sandbox._running import CAPPED_CWD, RunningSandbox


class SessionSandbox:
    """It is started with the first kernel, and again if it has been killed.

    `working_folder` is `LocalBackend.working_folder`.
    """

    def __init__(self, sandbox: Sandbox, options: LocalOptions, working_folder: Callable[[str], str]) -> None:
        if options.limits.disk_bytes and (given := options.cwd or next(iter(sandbox.write), None)):
            raise SandboxError(
                f"Limits.disk_bytes cannot be enforced on {given}, which is a folder of the host's. Leave out cwd "
                "and Sandbox.write: show inputs with Sandbox.read, and fetch outputs with files.read."
            )
        if options.spec is not None:
            sandbox = dataclasses.replace(sandbox, read=[*sandbox.read, options.spec.resource_dir])
        self._sandbox, self._options, self._working_folder = sandbox, options, working_folder
        self._running: RunningSandbox | None = None
        self._installers: set[RunningSandbox] = set()
        self._starting = asyncio.Lock()

    def preloads_from(self, running: RunningSandbox) -> bool:
        """Whether a preloaded module is in the working folder, which no shared template may import from."""
        return running.cwd in running.writable and bool(self._options.preloaded_from(running.cwd))

    async def running(self) -> RunningSandbox:
        """Return the sandbox, which has then started."""
        async with self._starting:
            options, host = self._options, await host_templates()
            cwd = CAPPED_CWD if options.limits.disk_bytes else self._working_folder(host.supervisor.folder)
            if self._running is not None and self._running.supervisor.is_alive:
                return self._running
            await self.close()
            interpreter = await find_interpreter(options.python)
            running = RunningSandbox(
                host, self._sandbox, options.limits, interpreter, cwd, options.environment
            )
            try:
                can_fork = options.spec is None and not self.preloads_from(running)
                await running.start(options.preload if can_fork else None)
            except BaseException:
                await running.close()
                raise
            self._running = running
            return running

    async def fetch(
        self, names: Sequence[str], paths: Sequence[str], on_output: Callable[[str], None]
    ) -> _installer.Fetched:
        """Get wheels for an installation in this sandbox. See `_installer.py`."""
        return await _installer.fetch(
            await self.running(), self._options, names, paths, on_output, self._installers
        )

    async def close(self) -> None:
        running, self._running = self._running, None
        for each in [*self._installers, *filter(None, [running])]:
            await each.close()
