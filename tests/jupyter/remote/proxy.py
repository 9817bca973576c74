"""A TCP proxy on loopback that a test can cut, silence and look into."""

import asyncio
import contextlib

from anyio.from_thread import start_blocking_portal


class Proxy:
    def __init__(self, port, tls=None):
        self.heard = bytearray()
        """All that clients have sent."""
        self.swallowed = bytearray()
        self.swallows = set()
        """Directions, "up" and "down", in which WebSocket traffic vanishes until the next cut."""
        self.is_down = False
        self._target, self._tls = port, tls
        self._links = {}

    def __enter__(self):
        self._stack = contextlib.ExitStack()
        self._portal = self._stack.enter_context(start_blocking_portal())
        self._server = self._portal.call(
            lambda: asyncio.start_server(self._serve, "127.0.0.1", ssl=self._tls)
        )
        self.url = (
            f"{'https' if self._tls else 'http'}://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        )
        return self

    def __exit__(self, *_):
        self._portal.call(self._server.close)
        self.cut()
        self._stack.close()

    def cut(self, stay_down=False):
        self._portal.call(self._cut, stay_down)

    async def _cut(self, stay_down):
        self.is_down, self.swallows = stay_down, set()
        for writers in self._links.values():
            for writer in writers:
                writer.transport.abort()
        await asyncio.gather(*self._links)

    async def _serve(self, client_reader, client_writer):
        writers = self._links[asyncio.current_task()] = [client_writer]
        is_websocket = False

        async def copy(direction, reader, writer):
            nonlocal is_websocket
            with contextlib.suppress(OSError):
                while data := await reader.read(1 << 16):
                    if direction == "up":
                        self.heard += data[:4096]
                        is_websocket |= b"/channels?" in data
                    if is_websocket and direction in self.swallows:
                        self.swallowed += data
                    else:
                        writer.write(data)
                        await writer.drain()
            writer.transport.abort()

        with contextlib.suppress(OSError):
            if not self.is_down:
                server_reader, server_writer = await asyncio.open_connection("127.0.0.1", self._target)
                writers.append(server_writer)
                await asyncio.gather(
                    copy("up", client_reader, server_writer), copy("down", server_reader, client_writer)
                )
        client_writer.transport.abort()
        del self._links[asyncio.current_task()]
