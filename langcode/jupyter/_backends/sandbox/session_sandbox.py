"""The sandbox of one session. The session's forks share it, since a forked process keeps its parent's namespaces."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import os
import tempfile
import weakref
from collections.abc import Callable, Sequence

from langcode.errors import SandboxError
from langcode.jupyter._backends.forked.templates import Templates, host_templates
from langcode.jupyter._backends.local.options import LocalOptions
from langcode.jupyter._backends.local.process import ensure_folder, remove_folder
from langcode.jupyter._backends.local.spares import Spares
from langcode.jupyter._backends.sandbox import activation, installer
from langcode.jupyter._backends.sandbox.bubblewrap import find_installation, is_within_any
from langcode.jupyter._backends.sandbox.running import SIZE_LIMITED_CWD, RunningSandbox, check_paths
from langcode.jupyter._sandbox import Sandbox

_SPARE_COUNT = 2
"""A sandbox takes longer to start than a short session lasts, so a burst of sessions would wait for a single spare."""
_SPARE_DELAY_SECONDS = 0.01
"""Work for the next session waits this long, so that it does not slow the present session's first cell."""

_spares: weakref.WeakKeyDictionary[Templates, Spares[RunningSandbox]] = weakref.WeakKeyDictionary()
"""Sandboxes that were started ahead, under each of the host's supervisors. A sandbox starts slower than a kernel."""


async def _close_spare(spare: RunningSandbox) -> None:
    await spare.close()
    if spare.cwd in spare.writable:
        await remove_folder(spare.cwd)


class SessionSandbox:
    """Starts a sandbox for the session's first kernel, and a new one with the same working folder if that dies."""

    def __init__(self, sandbox: Sandbox, options: LocalOptions) -> None:
        if options.limits.disk_bytes and (writable := options.cwd or next(iter(sandbox.write), None)):
            raise SandboxError(
                f"Limits.disk_bytes cannot be enforced on {writable}, which is a folder of the host's. Leave out cwd "
                "and Sandbox.write: show inputs with Sandbox.read, and fetch outputs with files.read."
            )
        if options.spec is not None:
            sandbox = dataclasses.replace(sandbox, read=[*sandbox.read, options.spec.resource_dir])
        self._sandbox, self._options, self._cwd = sandbox, options, options.cwd
        self._running: RunningSandbox | None = None
        self._installers: set[RunningSandbox] = set()
        self._starting = asyncio.Lock()

    def preloads_from(self, cwd: str) -> bool:
        """Whether a preloaded module is in the working folder.

        A cell may have written such a module, so it must not be imported by a template that other sandboxes share.
        """
        return not self._options.limits.disk_bytes and bool(self._options.preloaded_from(cwd))

    async def running(self) -> RunningSandbox:
        """Return the sandbox, after starting it if it is not running."""
        async with self._starting:
            if self._running is not None and self._running.supervisor.is_alive:
                self._ensure_cwd(self._running.cwd)
                return self._running
            await self._close_sandboxes()
            host = await host_templates()
            self._options, conda = await activation.activate_apart(self._options, host)
            running = await self._take_spare_or_start(host)
            self._running, self._cwd = running, running.cwd
            if conda is not None:
                try:
                    await activation.activate_inside(conda, running)
                except BaseException:
                    await self._close_sandboxes()
                    raise
            return running

    def _ensure_cwd(self, cwd: str) -> None:
        if not self._options.limits.disk_bytes:  # With that limit, the folder exists only inside the sandbox.
            ensure_folder(cwd)

    async def _take_spare_or_start(self, host: Templates) -> RunningSandbox:
        """Return a sandbox that shows the session's paths, and prepare spares if sessions like this can use them."""
        options, sandbox = self._options, self._sandbox
        check_paths(sandbox)
        cwd = None if options.limits.disk_bytes else self._cwd
        paths = [str(path) for path in (*sandbox.read, *sandbox.write, cwd) if path]
        if cwd:
            ensure_folder(cwd)
        # The host's template does not see the user's folders, so it could not import from them.
        import_path = options.environment.get("PYTHONPATH", "").split(os.pathsep)
        imports_user_files = any(is_within_any(entry, paths) for entry in import_path)
        if options.spec or imports_user_files or (cwd and self.preloads_from(cwd)):
            return await self._start(host, sandbox, cwd, None)

        def is_usable(spare: RunningSandbox) -> bool:
            return spare.change_environment(options.environment) and spare.can_add(paths)

        spares = _spares.setdefault(host, Spares(_close_spare, after_first_use=False, count=_SPARE_COUNT))
        bare = dataclasses.replace(sandbox, read=(), write=())
        key = bare, options.limits, options.python, options.preload, cwd is None
        spare = await self._add_paths(await spares.take(key, is_usable), cwd)
        running = spare or await self._start(host, sandbox, cwd, options.preload)
        if spare or (running.own_template is not None and running.can_add(paths)):
            spares.prepare(key, lambda: self._start_spare(host, bare, None if cwd is None else ""))
        return running

    async def _add_paths(self, spare: RunningSandbox | None, cwd: str | None) -> RunningSandbox | None:
        """Show the session's paths in a spare, and return it. If that fails, close it and return None."""
        async with contextlib.AsyncExitStack() as on_failure:
            if spare is not None:
                on_failure.push_async_callback(_close_spare, spare)
                if await spare.add_paths(self._sandbox, cwd):
                    on_failure.pop_all()
                    return spare
        return None

    async def _start_spare(self, host: Templates, sandbox: Sandbox, cwd: str | None) -> RunningSandbox:
        await asyncio.sleep(_SPARE_DELAY_SECONDS)
        running = await self._start(host, sandbox, cwd, self._options.preload)
        if running.own_template is not None:
            running.own_template.prepare_spare(running.supervisor)
        return running

    async def _start(
        self, host: Templates, sandbox: Sandbox, given_cwd: str | None, preload: tuple[str, ...] | None
    ) -> RunningSandbox:
        """Start a sandbox. If `given_cwd` is None, it gets a temporary working folder, which the caller must remove.

        The other arguments are those of `RunningSandbox` and its `start`.
        """
        options, installation = self._options, await find_installation(self._options.python)
        async with contextlib.AsyncExitStack() as on_failure:
            cwd = SIZE_LIMITED_CWD if options.limits.disk_bytes else given_cwd
            if cwd is None:
                cwd = tempfile.mkdtemp(prefix="work-", dir=host.supervisor.folder)
                on_failure.push_async_callback(remove_folder, cwd)
            running = RunningSandbox(host, sandbox, options.limits, installation, cwd, options.environment)
            on_failure.push_async_callback(running.close)
            await running.start(preload)
            on_failure.pop_all()
        return running

    async def fetch(
        self, names: Sequence[str], paths: Sequence[str], on_output: Callable[[str], None]
    ) -> installer.Fetched:
        """Download or build wheels for this sandbox to install. `installer.fetch` describes the arguments."""
        return await installer.fetch(
            await self.running(), self._options, names, paths, on_output, self._installers
        )

    async def _close_sandboxes(self) -> None:
        running, self._running = self._running, None
        for installer_sandbox in list(self._installers):
            await installer_sandbox.close()
        if running is not None:
            await running.close()

    async def close(self) -> None:
        """End the sandbox, and remove its working folder if that was a temporary one."""
        await self._close_sandboxes()
        if self._cwd and not self._options.cwd and not self._options.limits.disk_bytes:
            await remove_folder(self._cwd)
