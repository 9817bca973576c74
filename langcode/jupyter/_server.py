"""Launches a private Jupyter Server on 127.0.0.1."""

from __future__ import annotations

import asyncio
import json
import os
import secrets
import shutil
import sys
import tempfile
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any, Self

import anyio

from langcode._support.arguments import Duration, check_count, describe, to_seconds
from langcode._support.clear_errors import needs_extra
from langcode._support.kernel_environment import kernel_environment
from langcode._support.loops import core
from langcode.errors import RemoteError, UsageError
from langcode.jupyter._backends.local.process import Ending, Process

_POLL_SECONDS = 0.02
_EXIT_SECONDS = 6
_MESSAGE_BYTES = 256 << 20
_LONGEST_IPC_FOLDER = 50
"""A Unix socket's path must fit in about 100 bytes, and the file name that the server picks takes half of that."""


class JupyterServer:
    """A running Jupyter Server. Start one with `JupyterServer.launch`, and use it as a context manager.

    The server and its kernels end when you call `close()`, or when your process ends, even by a crash.

    Attributes:
        url: The server's address, for `Jupyter.remote`.
        token: The server's secret. Anyone who has it can run code as you.
    """

    url: str
    token: str

    def __init__(self) -> None:
        self.token = secrets.token_hex(24)
        self._pid = os.getpid()
        self._process: Process | None = None
        self._port: int | None = None
        self._is_closed = False
        self._folder: Path | None = None

    @classmethod
    def launch(
        cls,
        *,
        cwd: str | os.PathLike[str] | None = None,
        port: int | None = None,
        environ: Mapping[str, str] | None = None,
        startup_timeout: Duration = 60_000,
    ) -> Self:
        """Start a Jupyter Server on 127.0.0.1, with a random token and without output limits.

        Args:
            cwd: The kernels' working folder. Default: the host's.
            port: The port to listen on. Default: a free one.
            environ: Environment variables for the kernels. Of the host's own variables, they get only a few
                harmless ones, such as `PATH`.
            startup_timeout: How long the server may take to start, in milliseconds or as a `timedelta`.

        Returns:
            The server, once it answers.

        Raises:
            RemoteError: If the server fails to start, as when the port is taken.
            MissingExtraError: If the `server` extra is not installed.
            UsageError: If an argument is invalid, or `cwd` is not a folder.
        """
        with needs_extra("server", "Launching a Jupyter server"):
            import_module("jupyter_server")
        import_module("httpx2")  # On the event loop's thread, this slow import would hold up other sessions.
        if port is not None:
            check_count("port", port, 0, 65535)
        root = os.path.abspath(os.path.expanduser(cwd or "."))
        if not os.path.isdir(root):
            raise UsageError(f"The working folder {root} does not exist, or is not a folder.")
        environment = kernel_environment(sys.executable, environ or {}, inherit=False)
        if "JUPYTER_PATH" in os.environ:  # Where the user's kernelspecs are.
            environment.setdefault("JUPYTER_PATH", os.environ["JUPYTER_PATH"])
        server = cls()
        core.run(server._start, root, port or 0, environment, to_seconds(startup_timeout, "startup_timeout"))
        return server

    def wait(self) -> None:
        """Block until another thread calls `close`.

        Raises:
            RemoteError: If the server ends by itself first.
        """
        ending = core.run(self._wait)
        if not self._is_closed:
            raise RemoteError(f"The Jupyter server {ending}.")

    def close(self) -> None:
        """Shut down the server's kernels, so that they save their open files, and then the server."""
        self._is_closed = True
        if os.getpid() == self._pid:
            core.run(self._close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<JupyterServer at {self.url}>"

    async def _start(self, root: str, port: int, environment: dict[str, str], seconds: float | None) -> None:
        from langcode.jupyter._backends.local.systems import host_processes

        try:
            with anyio.move_on_after(seconds):
                processes = await host_processes()
                folder = self._folder = Path(tempfile.mkdtemp(prefix="", dir=processes.folder))
                config = folder / "config.json"
                config.write_text(json.dumps(_config(root, port, self.token, folder)))
                process = self._process = processes.new_process()
                await process.spawn(
                    # -P keeps the working folder off `sys.path`, where its files could hide the server's modules.
                    [sys.executable, "-P", "-m", "jupyter_server", f"--config={config}"],
                    environment | {"JUPYTER_RUNTIME_DIR": str(folder)},
                    root,
                )
                while (found := await _port_once_answering(folder)) is None:
                    await asyncio.wait([process.ended], timeout=_POLL_SECONDS)
                    if process.ended.done():
                        failure = (await process.explain_failure()).replace(self.token, "...")
                        raise RemoteError(f"The Jupyter server {failure}")
                for file in folder.iterdir():  # These files hold the token, and are no longer needed.
                    file.unlink()
                self.url, self._port = f"http://127.0.0.1:{found}", found
                return
            raise RemoteError(
                f"The Jupyter server took longer than startup_timeout ({describe(seconds or 0)})."
            )
        except BaseException:
            await self._close()
            raise

    async def _wait(self) -> Ending:
        assert self._process is not None
        return await asyncio.shield(self._process.ended)

    async def _close(self) -> None:
        if self._process is not None:
            with anyio.move_on_after(_EXIT_SECONDS, shield=True):
                if self._port is not None and not self._process.ended.done():
                    await _is_answered(
                        "POST", self._port, "shutdown", {"authorization": f"token {self.token}"}
                    )
                    await self._wait()
            await self._process.end()
        if self._folder is not None:
            shutil.rmtree(self._folder, ignore_errors=True)


def _config(root: str, port: int, token: str, folder: Path) -> dict[str, Any]:
    """Return the server's settings. They are passed in a file, so that `ps` and kernels do not see the token."""
    from langcode.jupyter._backends.local.channels import has_ipc

    fits_ipc = has_ipc() and len(os.fsencode(folder)) <= _LONGEST_IPC_FOLDER
    return {
        "IdentityProvider": {"token": token},
        "ServerApp": {
            "ip": "127.0.0.1",
            "port": port,
            "port_retries": 0,
            "base_url": "/",
            "root_dir": root,
            "allow_root": True,
            "open_browser": False,
            "log_level": "WARN",
            "tornado_settings": {"websocket_max_message_size": _MESSAGE_BYTES},
        },
        "ZMQChannelsWebsocketConnection": {"limit_rate": False},
        # Unix sockets are preferred. Any user of the machine can read a kernel's output from an unencrypted TCP
        # port, and kernels that start at the same time can pick the same port.
        "KernelManager": {"transport": "ipc"} if fits_ipc else {"transport_encryption": "auto"},
        "KernelRestarter": {"time_to_dead": 0.25},
    }


async def _port_once_answering(folder: Path) -> int | None:
    """Return the server's port if it answers there, or None. It writes the port to a file before it listens."""
    try:
        port: int = json.loads(next(folder.glob("jpserver-*.json")).read_bytes())["port"]
    except (OSError, ValueError, StopIteration):
        return None
    return port if await _is_answered("GET", port, "") else None


async def _is_answered(method: str, port: int, path: str, headers: dict[str, str] | None = None) -> bool:
    """Send a request to the server's API, and return whether any response came. The caller limits the time."""
    import httpx2

    # There is no TLS here, and `verify=False` saves loading the system's certificates for each request.
    async with httpx2.AsyncClient(trust_env=False, verify=False, timeout=None) as client:
        try:
            await client.request(method, f"http://127.0.0.1:{port}/api/{path}", headers=headers)
        except httpx2.TransportError:
            return False
    return True
