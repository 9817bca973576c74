"""The supervisor that all of this process's local kernels share. It is started when it is first needed."""

from __future__ import annotations

import asyncio
import atexit
import contextlib
import os
import shutil
import subprocess
import sys

from langcode.errors import KernelError
from langcode.jupyter._backends.forked.link import HostLink
from langcode.jupyter._backends.forked.supervisor import LAUNCHER, SupervisorClient
from langcode.jupyter._backends.forked.templates import Templates
from langcode.jupyter._backends.local.process import make_private_folder


class _Host:
    def __init__(self) -> None:
        self._templates: Templates | None = None
        self._folder: str | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._inherited: list[object] = []

    async def templates(self) -> Templates:
        """Return the host's templates, whose `supervisor` is running."""
        if self._templates is None or not self._templates.supervisor.is_alive:
            self._templates = Templates(self._launch())
        templates = self._templates
        if await asyncio.shield(templates.supervisor.link.first) is None:
            raise KernelError(f"The supervisor of local kernels could not run on {sys.executable}.")
        return templates

    def _launch(self) -> SupervisorClient:
        if self._process is not None:
            self._process.kill()
            self._process.wait()
        if self._folder is None or not os.path.isdir(self._folder):
            self._folder = make_private_folder()
        link = HostLink()
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-S", LAUNCHER, "process.supervisor", self._folder],
                stdin=link.far_end,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env={name: value for name, value in os.environ.items() if name.endswith("LIBRARY_PATH")},
                cwd="/",
                start_new_session=True,  # Ctrl-C is for the host alone.
            )
        finally:
            link.close_far_end()
        return SupervisorClient(self._folder, link)

    def at_exit(self) -> None:
        if self._templates is not None and self._process is not None:
            self._templates.supervisor.link.hang_up()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(3)
        if self._folder is not None:
            shutil.rmtree(self._folder, ignore_errors=True)

    def after_fork(self) -> None:
        """The parent's kernels are not this process's to keep alive, or to clean up."""
        if self._templates is not None and self._process is not None:
            self._templates.supervisor.link.close_in_fork()
            self._process.returncode = 0
            self._inherited.append(self._templates)
        self._templates = self._folder = self._process = None


_host = _Host()
host_templates = _host.templates
atexit.register(_host.at_exit)
os.register_at_fork(after_in_child=_host.after_fork)
