"""Shuts the web app down, so that running work can finish and every session is saved."""

import asyncio
import contextlib
import math
import signal
import socket
import sys
from collections.abc import Iterator
from types import FrameType

import uvicorn
from fastapi import FastAPI

from langcode._support.arguments import to_seconds
from langcode.frontends.web._registry import Registry


async def drain(app: FastAPI, *, wait: bool = True) -> None:
    """Shut the sessions down: refuse new work, let running work finish, and then park every session.

    Without a `state_dir`, the sessions are closed instead. Call this before your server stops listening, so that
    `/ready` answers 503 and open streams get their last events.

    Args:
        app: What `create_app` returned.
        wait: Give running cells and questions `WebLimits.grace` to finish. Otherwise they are stopped at once.
    """
    registry: Registry = app.state.sessions
    grace_seconds = to_seconds(registry.limits.grace) or math.inf
    await registry.drain(grace_seconds if wait else 0)


class DrainingServer(uvicorn.Server):
    """The server of `langcode serve`. On a signal it calls `drain`, and only then stops listening.

    That way, clients still get the last events of their work and their sessions. SIGTERM and SIGHUP give running
    work its grace period. Ctrl-C, or a second signal, stops the work at once.
    """

    def __init__(self, app: FastAPI) -> None:
        super().__init__(uvicorn.Config(app, log_level="warning", ws="none", timeout_graceful_shutdown=5))
        self._app = app
        self._drains: list[object] = []

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        self._loop = asyncio.get_running_loop()
        await super().serve(sockets)

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Also catch the SIGHUP that a closing terminal sends, unless `nohup` has turned it off."""
        with super().capture_signals(), contextlib.ExitStack() as stack:
            if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:
                signal.signal(signal.SIGHUP, self.handle_exit)
                stack.callback(signal.signal, signal.SIGHUP, signal.SIG_DFL)
            yield

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        wait = sig != signal.SIGINT and not self._drains
        self._drains.append(asyncio.run_coroutine_threadsafe(self._exit(sig, wait=wait), self._loop))

    async def _exit(self, sig: int, *, wait: bool) -> None:
        try:
            await drain(self._app, wait=wait)
        finally:
            super().handle_exit(sig, None)
