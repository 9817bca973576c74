"""Starts a stock ipykernel that is kept ready for a session. `jupyter/_backends/portable/standby.py` starts it."""

from __future__ import annotations

import contextlib
import json
import os
import site
import sys
from importlib import import_module
from typing import Any


def main(connection_file: str, report_file: str, *preload: str) -> None:
    """Run the kernel. First write to `report_file` the paths whose change would make this process outdated."""
    try:
        from ipykernel.kernelapp import IPKernelApp
    except ModuleNotFoundError as error:
        sys.exit(
            f'It cannot import {error.name}. To run kernels there, run: "{sys.executable}" -m pip install ipykernel'
        )
    app: Any = IPKernelApp.instance()
    _encrypt(app, connection_file)
    if sys.platform == "win32":
        from .windows import use_own_console

        use_own_console()
    # The user's own IPython profile could run anything, and print it into the first cell.
    profile = os.path.join(os.path.dirname(connection_file), "ipython")
    os.makedirs(os.path.join(profile, "profile_default"), exist_ok=True)
    app.initialize(["-f", connection_file, f"--ipython-dir={profile}", "--HistoryManager.enabled=False"])
    # The host ends the children. On Windows, ipykernel would kill its console too, and die with files unsaved.
    app.kernel._process_children = list

    sources = [*site.getsitepackages(), site.getusersitepackages()]
    for name in preload:
        with contextlib.suppress(
            Exception, SystemExit
        ):  # The session imports it again, and reports the error.
            sources.append(import_module(name).__file__ or "")
    with open(report_file, "w", encoding="utf-8") as file:
        json.dump([path for path in sources if os.path.exists(path)], file)
    app.start()


def _encrypt(app: Any, connection_file: str) -> None:
    """Older versions of ipykernel pass over the CurveZMQ keys in their connection file."""
    with open(connection_file, encoding="utf-8") as file:
        info = json.load(file)
    bind = app._bind_socket

    def bind_encrypted(socket: Any, port: int) -> Any:
        socket.curve_secretkey = info["curve_secretkey"].encode()
        socket.curve_publickey = info["curve_publickey"].encode()
        socket.curve_server = True
        return bind(socket, port)

    if "curve_secretkey" in info:
        app._bind_socket = bind_encrypted
