"""The program that runs a stock ipykernel on standby, before any session has asked for it.

Systems that cannot fork a kernel use this. `jupyter/_backends/portable/standby.py` is the host's side.
"""

from __future__ import annotations

import contextlib
import json
import os
import site
import sys
from importlib import import_module
from typing import Any


def main(connection_file: str, report_file: str, *preload: str) -> None:
    """Import the `preload` modules, and run the kernel.

    The paths of those modules and of the site-packages folders are written to `report_file`, as JSON. If any of them
    changes before a session takes this kernel, the host starts a new one instead. If ipykernel cannot be imported,
    the file names the missing module.
    """
    try:
        from ipykernel.kernelapp import IPKernelApp
    except ModuleNotFoundError as error:
        with open(report_file, "w", encoding="utf-8") as file:
            json.dump({"missing": error.name}, file)
        return
    app: Any = IPKernelApp.instance()
    _encrypt(app, connection_file)
    if sys.platform == "win32":
        from .windows import use_own_console

        use_own_console()
    # Use an empty IPython profile. The user's own could run any code, whose output would end up in the first cell.
    profile = os.path.join(os.path.dirname(connection_file), "ipython")
    os.makedirs(os.path.join(profile, "profile_default"), exist_ok=True)
    app.initialize(["-f", connection_file, f"--ipython-dir={profile}", "--HistoryManager.enabled=False"])
    # Keep ipykernel from killing its children at shutdown, which the host does anyway. On Windows its console is one
    # of them, and killing that would end the kernel before it had saved its open files.
    app.kernel._process_children = list

    sources = [*site.getsitepackages(), site.getusersitepackages()]
    for name in preload:
        # The session imports each module again, and reports any error then.
        with contextlib.suppress(Exception, SystemExit):
            sources.append(import_module(name).__file__ or "")
    with open(report_file, "w", encoding="utf-8") as file:
        json.dump([path for path in sources if os.path.exists(path)], file)
    app.start()


def _encrypt(app: Any, connection_file: str) -> None:
    """Encrypt the sockets if the connection file has CurveZMQ keys. Older ipykernels, such as 6.29, ignore them."""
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
