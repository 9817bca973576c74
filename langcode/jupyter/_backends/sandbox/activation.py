"""Activates the conda environment of a sandboxed session. Its scripts always run in a sandbox.

The variables that they set can make a program load code, and they reach the template that sandboxes share. So the
scripts normally run in a sandbox of their own, which shows only the Python installation and the system's files. That
result is reused for later sessions.

If a cell may have changed the environment, or the scripts seem to need the session's folders or network, they run in
the session's own sandbox instead. Their variables then stay in that sandbox, which has to start its own template.
"""

from __future__ import annotations

import dataclasses
import os
import tempfile

from langcode._kernel.files.tree import is_within
from langcode.jupyter._backends.forked.templates import Templates
from langcode.jupyter._backends.local.conda import Activated, ActivationError, Conda
from langcode.jupyter._backends.local.options import LocalOptions
from langcode.jupyter._backends.local.process import remove_folder
from langcode.jupyter._backends.sandbox.bubblewrap import find_installation
from langcode.jupyter._backends.sandbox.running import RunningSandbox
from langcode.jupyter._limits import Limits
from langcode.jupyter._sandbox import Sandbox


async def activate_apart(options: LocalOptions, host: Templates) -> tuple[LocalOptions, Conda | None]:
    """Return the options to start the session's sandbox with, and the environment to pass to `activate_inside`.

    The latter is None if there is nothing left to activate.
    """
    conda, sandbox = options.conda, options.sandbox
    if conda is None or sandbox is None:
        return options, None
    writable = [str(path) for path in (options.cwd, *sandbox.write) if path]
    if not any(_overlap(conda.prefix, path) for path in writable):
        shows_more = bool(writable or sandbox.read or sandbox.network)
        try:
            activated = await conda.activate_once(
                lambda: _run_apart(conda, host, sandbox.seccomp), confined=True
            )
        except ActivationError:
            if not shows_more:
                raise
        else:
            if not (activated.printed and shows_more):
                return dataclasses.replace(options, environment=conda.variables(activated)), None
    options = dataclasses.replace(options, environment=conda.variables(Activated({})))
    return options, conda if conda.files() else None


async def activate_inside(conda: Conda, running: RunningSandbox) -> None:
    """Activate the environment in a session's new sandbox, for that sandbox's kernels alone."""
    running.change_environment(conda.variables(await conda.activate(running.supervisor)))
    running.own_template = None  # It did its imports without these variables.


async def _run_apart(conda: Conda, host: Templates, seccomp: bool) -> Activated:
    installation = await find_installation(conda.python)
    folder = tempfile.mkdtemp(prefix="work-", dir=host.supervisor.folder)
    running = RunningSandbox(host, Sandbox(seccomp=seccomp), Limits(), installation, folder, conda.before)
    try:
        await running.start(None)
        return await conda.activate(running.supervisor)
    finally:
        await running.close()
        await remove_folder(folder)


def _overlap(first: str, second: str) -> bool:
    """Whether one path is the other or holds it, as they are written or with their links resolved."""
    pairs = [(first, second), (os.path.realpath(first), os.path.realpath(second))]
    return any(is_within(one, other) or is_within(other, one) for one, other in pairs)
