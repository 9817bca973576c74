"""Local kernels on Linux: forks of a template where that is possible, and stock kernels otherwise."""

from __future__ import annotations

import asyncio

import anyio

from langcode.jupyter.backends._interface import Kernel
from langcode.jupyter.backends.forked._host import host_templates
from langcode.jupyter.backends.forked._kernel import ForkedKernel, Placement
from langcode.jupyter.backends.forked._supervisor import Supervisor
from langcode.jupyter.backends.forked._templates import Templates, TemplateSpec, UntestedVersionError
from langcode.jupyter.backends.local._backend import LocalBackend
from langcode.jupyter.backends.local._options import LocalOptions
from langcode.jupyter.backends.sandbox._bubblewrap import RunningSandbox


async def host_processes() -> Supervisor:
    """Return the supervisor of the host's own processes."""
    return (await host_templates()).supervisor


class LinuxBackend(LocalBackend):
    """A session and its forks share one sandbox, since a fork keeps its parent's namespaces."""

    def __init__(self, options: LocalOptions) -> None:
        super().__init__(options)
        self._running: RunningSandbox | None = None
        self._placing = asyncio.Lock()

    async def _start(self) -> Kernel:
        options, description = self.options, ""
        async with self._placing:
            templates, cwd = await self._place()
        supervisor = templates.supervisor
        if options.spec is None:
            placement = Placement(self, supervisor, cwd, options.limits, options.environment)
            spec = TemplateSpec(options.python, options.preload, cwd if options.preloaded_from(cwd) else "")
            try:
                return await ForkedKernel.from_template(placement, templates, spec)
            except UntestedVersionError as versions:
                description = str(versions)
        return await self.start_stock(supervisor.new_process(), supervisor.folder, cwd, description)

    async def _place(self) -> tuple[Templates, str]:
        options, templates = self.options, await host_templates()
        cwd = self.working_folder(templates.supervisor.folder)
        if options.sandbox is None:
            return templates, cwd
        if self._running is None or not self._running.supervisor.is_alive:
            await self._close_sandbox()
            running = RunningSandbox(templates.supervisor)
            try:
                await running.launch(
                    options.sandbox, options.python, cwd, [options.spec.resource_dir] if options.spec else []
                )
            except BaseException:
                await running.close()
                raise
            self._running = running
        return self._running.templates, cwd

    async def _close_sandbox(self) -> None:
        running, self._running = self._running, None
        if running is not None:
            await running.close()

    async def close(self) -> None:
        with anyio.CancelScope(shield=True):
            await self._close_sandbox()
            await super().close()
