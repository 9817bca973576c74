"""The HTTP server of `langcode serve`."""

import asyncio
import signal
import socket
from types import FrameType

import uvicorn
from fastapi import FastAPI

from langcode.frontends.web._app import drain


class DrainingServer(uvicorn.Server):
    """Goes on listening until the app has drained, so that clients hear how their work and their sessions end.

    SIGTERM gives running work its grace period. Ctrl-C, or a second signal, stops it at once.
    """

    def __init__(self, app: FastAPI) -> None:
        super().__init__(uvicorn.Config(app, log_level="warning", ws="none", timeout_graceful_shutdown=5))
        self._app = app
        self._drains: list[object] = []

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        self._loop = asyncio.get_running_loop()
        await super().serve(sockets)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        wait = sig == signal.SIGTERM and not self._drains
        self._drains.append(asyncio.run_coroutine_threadsafe(self._exit(sig, wait=wait), self._loop))

    async def _exit(self, sig: int, *, wait: bool) -> None:
        try:
            await drain(self._app, wait=wait)
        finally:
            super().handle_exit(sig, None)
