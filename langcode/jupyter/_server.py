"""A Jupyter Server of one's own, on loopback."""

from __future__ import annotations

import asyncio
import contextlib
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
from langcode._support.extras import needs_extra
from langcode._support.loops import core
from langcode.errors import RemoteError, UsageError
from langcode.jupyter._backends.local.environment import kernel_environment
from langcode.jupyter._backends.local.process import Ending, Process

_POLL_SECONDS = 0.02
_EXIT_SECONDS = 6
_MESSAGE_BYTES = 256 << 20
_LONGEST_IPC_FOLDER = 50
"""A socket's whole path must fit in about 100 bytes, and the server's name for one takes half."""


class JupyterServer:
    """A running server, which `launch` starts. It is a context manager.

    The server and its kernels end with `close()`, or with this process, however that ends.

    Attributes:
        url: The server's address, for `Jupyter.remote`.
        token: Whoever has this can run code as you.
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
            port: Default: a free one.
            environ: Variables for the kernels, which otherwise get only an allowlist of the host's.
            startup_timeout: How long the start may take.

        Returns:
            The server, once it answers.

        Raises:
            RemoteError: If the server fails to start, as when the port is taken.
            MissingExtraError: If the `server` extra is not installed.
            UsageError: If an argument cannot be right.
        """
        with needs_extra("server", "Launching a Jupyter server"):
            import_module("jupyter_server")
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
                    # -P, or the user's files could hide the server's modules.
                    [sys.executable, "-P", "-m", "jupyter_server", f"--config={config}"],
                    environment | {"JUPYTER_RUNTIME_DIR": str(folder)},
                    root,
                )
                while (found := await _port_once_answering(folder)) is None:
                    await asyncio.wait([process.ended], timeout=_POLL_SECONDS)
                    if process.ended.done():
                        failure = (await process.explain_failure()).replace(self.token, "...")
                        raise RemoteError(f"The Jupyter server {failure}")
                for file in folder.iterdir():  # They hold the token, and the server has read them.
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
                    login = f"Authorization: token {self.token}"
                    await _is_answered(
                        self._port,
                        f"POST /api/shutdown HTTP/1.0\r\nHost: 127.0.0.1\r\n{login}\r\nContent-Length: 0",
                    )
                    await self._wait()
            await self._process.end()
        if self._folder is not None:
            shutil.rmtree(self._folder, ignore_errors=True)


def _config(root: str, port: int, token: str, folder: Path) -> dict[str, Any]:
    """The server's settings. They go in a file, where neither `ps` nor a kernel's environment shows the token."""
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
        # Any user of the machine can read a kernel's output from a TCP port, and ports race when many start.
        "KernelManager": {"transport": "ipc"} if fits_ipc else {"transport_encryption": "auto"},
        "KernelRestarter": {"time_to_dead": 0.25},
    }


async def _port_once_answering(folder: Path) -> int | None:
    """The server writes down its port some time before it answers."""
    try:
        port: int = json.loads(next(folder.glob("jpserver-*.json")).read_bytes())["port"]
    except (OSError, ValueError, StopIteration):
        return None
    return port if await _is_answered(port, "GET /api HTTP/1.0") else None


async def _is_answered(port: int, request: str) -> bool:
    with contextlib.suppress(OSError, anyio.EndOfStream, anyio.BrokenResourceError):
        async with await anyio.connect_tcp("127.0.0.1", port) as stream:
            await stream.send(f"{request}\r\n\r\n".encode())
            return bool(await stream.receive())
    return False
