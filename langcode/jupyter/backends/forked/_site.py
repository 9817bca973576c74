"""A place where local kernels run: a supervisor, a private folder, and the templates that kernels fork from.

The host has one site for all its plain kernels, and each sandbox is another.
"""

from __future__ import annotations

import asyncio
import atexit
import contextlib
import os
import shutil
import subprocess
import sys
import tempfile

from langcode.errors import KernelError
from langcode.jupyter.backends.forked._supervisor import LAUNCHER, Supervisor
from langcode.jupyter.backends.forked._templates import Templates

_LONGEST_TEMP_PATH = 50
"""A socket's whole path must fit in about 100 bytes."""


class Site:
    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.supervisor = Supervisor()
        self.templates = Templates(self.supervisor, folder)

    @property
    def is_alive(self) -> bool:
        return self.supervisor.line.is_open


class _Host:
    def __init__(self) -> None:
        self._site: Site | None = None
        self._folder: str | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._inherited: list[object] = []

    async def site(self) -> Site:
        if self._site is None or not self._site.is_alive:
            self._site = self._launch()
        site = self._site
        if await asyncio.shield(site.supervisor.line.first) is None:
            raise KernelError(f"The supervisor of local kernels could not run on {sys.executable}.")
        return site

    def _launch(self) -> Site:
        if self._process is not None:
            self._process.kill()
            self._process.wait()
        if self._folder is None or not os.path.isdir(self._folder):
            short = len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_TEMP_PATH
            self._folder = os.path.realpath(
                tempfile.mkdtemp(prefix="langcode-", dir=None if short else "/tmp")
            )
        site = Site(self._folder)
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-S", LAUNCHER, "process.supervisor", site.folder],
                stdin=site.supervisor.line.far_end,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env={name: value for name, value in os.environ.items() if name.endswith("LIBRARY_PATH")},
                cwd="/",
                start_new_session=True,  # Ctrl-C is for the host alone.
            )
        finally:
            site.supervisor.line.hand_over()
        return site

    def at_exit(self) -> None:
        if self._site is not None and self._process is not None:
            self._site.supervisor.line.hang_up()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(3)
            shutil.rmtree(self._site.folder, ignore_errors=True)

    def after_fork(self) -> None:
        """The parent's kernels are not this process's to keep alive, or to clean up."""
        if self._site is not None and self._process is not None:
            self._site.supervisor.line.drop()
            self._process.returncode = 0
            self._inherited.append(self._site)
        self._site = self._folder = self._process = None


_host = _Host()
host_site = _host.site
atexit.register(_host.at_exit)
os.register_at_fork(after_in_child=_host.after_fork)
