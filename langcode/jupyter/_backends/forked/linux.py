"""The backend for local kernels on Linux. It forks a template where it can, and otherwise starts a stock kernel."""

from __future__ import annotations

from typing import TYPE_CHECKING

import anyio

from langcode.errors import UsageError
from langcode.jupyter._backends.forked.forks import ForkedKernel, ForkFailedError, Placement
from langcode.jupyter._backends.forked.templates import (
    Templates,
    TemplateSpec,
    UntestedVersionError,
    host_templates,
)
from langcode.jupyter._backends.forked.watched_writes import SupervisorWatching
from langcode.jupyter._backends.interface import FileView, Kernel
from langcode.jupyter._backends.local.options import LocalOptions
from langcode.jupyter._backends.local.process_kernels import LocalBackend
from langcode.jupyter._limits import SANDBOX_LIMITS

if TYPE_CHECKING:
    from langcode.jupyter._backends.sandbox.session_sandbox import SessionSandbox


class LinuxBackend(LocalBackend):
    """Starts kernels under the host's supervisor, or in the session's sandbox if it has one.

    Attributes:
        confinement: The sandbox that the session and its forks share, or None.
    """

    def __init__(self, options: LocalOptions) -> None:
        super().__init__(options)
        self.watching = self._watching = SupervisorWatching()
        self.confinement = None
        self._sandbox_view: FileView | None = None
        if options.sandbox is not None:
            from langcode.jupyter._backends.sandbox import session_sandbox  # It is slow to import.

            self.confinement = session_sandbox.SessionSandbox(options.sandbox, options)
        for name in SANDBOX_LIMITS:
            if options.sandbox is None and getattr(options.limits, name) is not None:
                raise UsageError(f"Limits.{name} can be enforced only in a sandbox. Add sandbox=Sandbox().")

    def file_view(self) -> FileView:
        return self._sandbox_view or super().file_view()

    async def _start(self) -> Kernel:
        if self.confinement is not None:
            return await self._start_in_sandbox(self.confinement)
        templates = await host_templates()
        options = self.options = await self.options.activated(templates.supervisor)
        cwd = self.working_folder(templates.supervisor.folder)
        placement = Placement(self, templates.supervisor, cwd, options.limits, options.environment)
        spec = TemplateSpec(options.python, options.preload, cwd if options.preloaded_from(cwd) else "")
        return await self._fork_or_start_stock(placement, templates, spec)

    async def _start_in_sandbox(self, sandbox: SessionSandbox) -> Kernel:
        options, running = self.options, await sandbox.running()
        self._sandbox_view = running.file_view
        placement = Placement(
            self, running.supervisor, running.cwd, options.limits, running.environment, running.description
        )
        if running.own_template is not None:
            try:
                return await ForkedKernel.fork_of(running.own_template, placement)
            except (
                ForkFailedError
            ):  # Usually a package has been installed since the template did its imports.
                running.own_template = None
        module_folder = running.cwd if sandbox.preloads_from(running.cwd) else ""
        spec = TemplateSpec(running.installation.executable, options.preload, module_folder)
        return await self._fork_or_start_stock(placement, running.templates, spec)

    async def _fork_or_start_stock(
        self, placement: Placement, templates: Templates, spec: TemplateSpec
    ) -> Kernel:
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
