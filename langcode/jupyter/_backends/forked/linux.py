"""Local kernels on Linux: forks of a template where that is possible, and stock kernels otherwise."""

from __future__ import annotations

from typing import TYPE_CHECKING

import anyio

from langcode.errors import UsageError
from langcode.jupyter._backends.forked.forks import ForkedKernel, NoForkError, Placement
from langcode.jupyter._backends.forked.host import host_templates
from langcode.jupyter._backends.forked.supervisor import SupervisorClient
from langcode.jupyter._backends.forked.templates import Templates, TemplateSpec, UntestedVersionError
from langcode.jupyter._backends.forked.watched_writes import SupervisorWatching
from langcode.jupyter._backends.interface import FileView, Kernel
from langcode.jupyter._backends.local.options import LocalOptions
from langcode.jupyter._backends.local.process_kernels import LocalBackend
from langcode.jupyter._limits import SANDBOX_LIMITS

if TYPE_CHECKING:
    from langcode.jupyter._backends.sandbox.session_sandbox import SessionSandbox


async def host_processes() -> SupervisorClient:
    """Return the supervisor of the host's own processes."""
    return (await host_templates()).supervisor


class LinuxBackend(LocalBackend):
    """Starts kernels under the host's supervisor, or in the session's sandbox if it has one."""

    def __init__(self, options: LocalOptions) -> None:
        super().__init__(options)
        self.watching = self._watching = SupervisorWatching()
        self.confinement = None
        self._sandbox_view: FileView | None = None
        if options.sandbox is not None:
            from langcode.jupyter._backends.sandbox import (
                session_sandbox as _session,  # It is slow to import.
            )

            self.confinement = _session.SessionSandbox(options.sandbox, options)
        for name in SANDBOX_LIMITS:
            if options.sandbox is None and getattr(options.limits, name) is not None:
                raise UsageError(f"Limits.{name} can be enforced only in a sandbox. Add sandbox=Sandbox().")

    def file_view(self) -> FileView:
        return self._sandbox_view or super().file_view()

    async def _start(self) -> Kernel:
        if self.confinement is not None:
            return await self._start_in(self.confinement)
        options, templates = self.options, await host_templates()
        cwd = self.working_folder(templates.supervisor.folder)
        placement = Placement(self, templates.supervisor, cwd, options.limits, options.environment)
        spec = TemplateSpec(options.python, options.preload, cwd if options.preloaded_from(cwd) else "")
        return await self._start_under(placement, templates, spec)

    async def _start_in(self, sandbox: SessionSandbox) -> Kernel:
        options, running = self.options, await sandbox.running()
        self._sandbox_view = running.file_view
        placement = Placement(
            self, running.supervisor, running.cwd, options.limits, running.environment, running.description
        )
        if running.warm is not None:
            try:
                return await ForkedKernel.fork_of(running.warm, placement)
            except NoForkError:  # Packages have been installed since its template imported them.
                running.warm = None
        module_folder = running.cwd if sandbox.preloads_from(running.cwd) else ""
        spec = TemplateSpec(running.interpreter.executable, options.preload, module_folder)
        return await self._start_under(placement, running.templates, spec)

    async def _start_under(self, placement: Placement, templates: Templates, spec: TemplateSpec) -> Kernel:
        supervisor, description = placement.supervisor, ""
        if self.options.spec is None:
            try:
                return await ForkedKernel.from_template(placement, templates, spec)
            except UntestedVersionError as versions:
                description = str(versions)
        return await self.start_stock(
            supervisor.new_process(), supervisor.folder, placement.cwd, description, placement.environment
        )

    async def close(self) -> None:
        with anyio.CancelScope(shield=True):
            self._watching.close()
            if self.confinement is not None:
                await self.confinement.close()
            await super().close()
