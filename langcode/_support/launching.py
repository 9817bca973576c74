"""Starts the first processes of local kernels. This module must stay quick to import.

A program's first kernel takes two long runs of imports: the host's, and then those of the template that kernels are
forked from. A program that knows it will want a plain kernel can call `start_early` first, so that both run at once.
The backend for Linux (`jupyter/_backends/forked/`) then takes over the supervisor and the template.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from typing import NamedTuple

LAUNCHER = os.path.join(os.path.dirname(os.path.dirname(__file__)), "_kernel", "launch.py")
"""The script that runs kernel-side code as a program, in an interpreter that may not have langcode."""

_LONGEST_TEMP_PATH = 50
"""A Unix socket's whole path must fit in about 100 bytes."""


class EarlySupervisor(NamedTuple):
    """A supervisor from `start_early`, with its private folder and the host's end of its link."""

    process: subprocess.Popen[bytes]
    folder: str
    link: socket.socket


class EarlyTemplate(NamedTuple):
    """A template from `start_early`. It runs the host's interpreter, in the folder `profile`, and preloads nothing."""

    tag: int
    environment: dict[str, str]
    profile: str
    link: socket.socket


early_supervisors: list[EarlySupervisor] = []
early_templates: list[EarlyTemplate] = []
"""What `start_early` has started, and the backend has not yet taken."""


def make_private_folder() -> str:
    """Make a temporary folder that only this user can open, with a path short enough for Unix sockets."""
    is_short = os.name == "nt" or len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_TEMP_PATH
    return os.path.realpath(tempfile.mkdtemp(prefix="langcode-", dir=None if is_short else "/tmp"))


def start_supervisor(folder: str, link: int) -> subprocess.Popen[bytes]:
    """Start the host's supervisor on Linux. It removes `folder` when the other end of `link` closes."""
    return subprocess.Popen(
        [sys.executable, "-I", "-S", LAUNCHER, "process.supervisor.main", folder],
        stdin=link,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        env={name: value for name, value in os.environ.items() if name.endswith("LIBRARY_PATH")},
        cwd="/",
        start_new_session=True,  # Ctrl-C in the terminal must reach only the host.
    )


def start_early(environ: Mapping[str, str] | None = None, *, inherit_environ: bool = False) -> None:
    """On Linux, start the supervisor and the template that `Jupyter.local` will need, and do not wait for them.

    The arguments are those of `Jupyter.local`. A session with other options does not use the template. If anything
    fails here, the session makes its own attempt, and raises the error.
    """
    if sys.platform == "linux" and "langcode.jupyter" not in sys.modules:
        with contextlib.suppress(OSError):
            folder = make_private_folder()
            atexit.register(shutil.rmtree, folder, ignore_errors=True)
            near, far = socket.socketpair()
            with far:
                supervisor = EarlySupervisor(start_supervisor(folder, far.fileno()), folder, near)
            early_supervisors.append(supervisor)
            early_templates.append(_order_template(supervisor, environ or {}, inherit_environ))


def _order_template(supervisor: EarlySupervisor, environ: Mapping[str, str], inherit: bool) -> EarlyTemplate:
    """Send the supervisor the request that starts a template. The imports here run while the supervisor starts."""
    if sys.platform != "linux":
        raise OSError("Only Linux has templates.")
    from langcode._kernel.process import tags
    from langcode._kernel.process.link import encode
    from langcode._support.kernel_environment import kernel_environment

    environment = kernel_environment(sys.executable, environ, inherit=inherit)
    tag, profile = tags.new(), tempfile.mkdtemp(prefix="profile-", dir=supervisor.folder)
    near, far = socket.socketpair()
    with far, open(os.devnull, "wb", buffering=0) as nothing:
        argv = [sys.executable, LAUNCHER, "forking.boot.main", profile, ""]
        descriptors = [nothing.fileno(), far.fileno()]
        kwargs = {"argv": argv, "env": environment, "cwd": profile, "descriptors": descriptors}
        request = encode({"id": None, "op": "spawn", "args": [tag], "kwargs": kwargs}, descriptors)
        sent = socket.send_fds(supervisor.link, [request], descriptors)
        supervisor.link.sendall(request[sent:])
    return EarlyTemplate(tag, environment, profile, near)
