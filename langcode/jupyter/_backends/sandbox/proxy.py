"""A sandbox's only way out, when it has a list of hosts.

The sandbox has a network of its own, with nothing but loopback. Its supervisor opens listening sockets there and
hands them to the host, which accepts their connections. One is an HTTP proxy, which web clients find through
the usual variables. Each of the others stands for one listed host and port, for clients such as a database's.
"""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import socket
from collections.abc import Awaitable, Sequence
from ipaddress import IPv4Address
from urllib.parse import urlsplit

import h11

from langcode._support.log import log
from langcode._support.loops import core
from langcode.jupyter._backends.sandbox.hosts import AllowedHosts, canonical_name, parse_address

MAX_CONNECTIONS = 128
"""For each sandbox, since every connection costs the host two descriptors. More wait for their turn."""
MAX_FORWARDED = 64
_FIRST_PROXY_PORT = 3128
_FIRST_ALIAS = IPv4Address("127.0.2.1")
_FIRST_UNPRIVILEGED_PORT = 1024
_HEAD_SECONDS = 30
_CONNECT_SECONDS = 10
_CHUNK_BYTES = 1 << 16
_REFUSALS_LOGGED = 100
_HEADERS_REPLACED = (b"host", b"connection", b"proxy-connection", b"proxy-authorization", b"keep-alive")

Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]


class _FailureError(Exception):
    """The reason is sent as an HTTP status line, since that is the part which clients put in their errors."""

    def __init__(self, status: int, reason: str) -> None:
        self.response = (
            f"HTTP/1.1 {status} {reason}\r\nContent-Type: text/plain\r\nContent-Length: {len(reason)}\r\n"
            f"Connection: close\r\n\r\n{reason}"
        ).encode("ascii", "replace")


async def resolve(name: str, port: int) -> list[str]:
    """Return a name's addresses."""
    return [str(entry[4][0]) for entry in await core.loop.getaddrinfo(name, port, type=socket.SOCK_STREAM)]


class Proxy:
    """Serves one sandbox.

    Attributes:
        listeners: For each address and port that the sandbox is to listen on, the host that it stands for.
            The HTTP proxy's is None.
    """

    def __init__(self, allowed: AllowedHosts) -> None:
        self.allowed = allowed
        self.listeners: dict[tuple[str, int], str | None] = {}
        self._aliases = {"localhost": "127.0.0.1"}
        for rule in allowed.rules:
            if rule.port and rule.port >= _FIRST_UNPRIVILEGED_PORT and len(self.listeners) < MAX_FORWARDED:
                if not isinstance(rule.host, str):
                    if rule.host.version == 4 and rule.host.is_loopback and rule.host.num_addresses == 1:
                        self.listeners[str(rule.host[0]), rule.port] = str(rule.host[0])
                elif not rule.host.startswith("*"):
                    alias = self._aliases.setdefault(rule.host, str(_FIRST_ALIAS + len(self._aliases)))
                    self.listeners[alias, rule.port] = rule.host
        self._port = next(
            n for n in itertools.count(_FIRST_PROXY_PORT) if ("127.0.0.1", n) not in self.listeners
        )
        self.listeners["127.0.0.1", self._port] = None
        self._tasks: set[asyncio.Future[None]] = set()
        self._turns = asyncio.Semaphore(MAX_CONNECTIONS + len(self.listeners) - 1)  # Each waits with one.
        self._logged: set[str] = set()

    def hosts_file(self) -> str:
        """Return the sandbox's /etc/hosts."""
        return "".join(f"{address} {name}\n" for name, address in self._aliases.items())

    def environment(self, environment: dict[str, str]) -> dict[str, str]:
        """Return a kernel's environment with this proxy in the place of any other."""
        url = f"http://127.0.0.1:{self._port}"
        direct = "" if self.allowed.lists_loopback else "localhost,127.0.0.1,::1"  # A cell's own servers.
        ours = {"http_proxy": url, "https_proxy": url, "no_proxy": direct}
        kept = {name: value for name, value in environment.items() if not name.lower().endswith("_proxy")}
        return kept | ours | {name.upper(): value for name, value in ours.items()}

    def serve(self, sockets: Sequence[socket.socket]) -> None:
        """Accept connections on the sandbox's sockets, which are in the order of `listeners`."""
        for listener, ((_, port), host) in zip(sockets, self.listeners.items(), strict=True):
            listener.setblocking(False)
            task = self._start(self._accept(listener, host, port))
            task.add_done_callback(lambda _, listener=listener: listener.close())  # type: ignore[misc]

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()

    def _start(self, work: Awaitable[None]) -> asyncio.Future[None]:
        task = core.spawn(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _accept(self, listener: socket.socket, host: str | None, port: int) -> None:
        while True:
            await self._turns.acquire()
            try:
                client, _ = await core.loop.sock_accept(listener)
            except OSError:  # The host is out of descriptors.
                self._turns.release()
                await asyncio.sleep(0.1)
            else:
                self._start(self._handle(client, host, port)).add_done_callback(
                    lambda _: self._turns.release()
                )

    async def _handle(self, connection: socket.socket, host: str | None, port: int) -> None:
        ended = (OSError, EOFError, asyncio.LimitOverrunError, ExceptionGroup)
        with contextlib.suppress(*ended), contextlib.ExitStack() as stack:
            client = _closing(await asyncio.open_connection(sock=connection), stack)
            try:
                if host is None:
                    await self._handle_http(client, stack)
                else:
                    await _relay(client, await self._connect(host, port, stack))
            except _FailureError as failure:
                if host is None:
                    client[1].write(failure.response)
                    client[1].write_eof()
                    async with asyncio.timeout(_CONNECT_SECONDS):  # Closing on an unread body would lose it.
                        while await client[0].read(_CHUNK_BYTES):
                            pass

    async def _handle_http(self, client: Streams, stack: contextlib.ExitStack) -> None:
        async with asyncio.timeout(_HEAD_SECONDS):
            head = await client[0].readuntil(b"\r\n\r\n")
        host, port, forwarded = _parse_request(head)
        server = await self._connect(host, port, stack)
        if forwarded is None:
            client[1].write(b"HTTP/1.1 200 Connected\r\n\r\n")
        else:
            server[1].write(forwarded)
        await _relay(client, server, is_one_request=forwarded is not None)

    async def _connect(self, host: str, port: int, stack: contextlib.ExitStack) -> Streams:
        """Connect to the very address that was checked, so that a second look-up cannot give another."""
        literal, name = parse_address(host), ""
        shown = f"[{host[:255]}]:{port}" if ":" in host else f"{host[:255]}:{port}"
        if literal is not None and self.allowed.allows(literal, port):
            addresses = [literal]
        elif literal is None and self.allowed.allows_name(name := canonical_name(host), port):
            try:
                found = [address for text in await resolve(name, port) if (address := parse_address(text))]
            except OSError:
                raise _FailureError(502, f"{shown} is allowed, but its name could not be resolved") from None
            addresses = [address for address in found if self.allowed.allows(address, port, name)]
            if not addresses:
                raise self._refusal(f"{shown} has a private address that Sandbox(network=...) does not list")
        else:
            raise self._refusal(f"{shown} is not allowed by Sandbox(network=...)")
        for address in addresses:
            with contextlib.suppress(OSError):
                async with asyncio.timeout(_CONNECT_SECONDS):
                    return _closing(await asyncio.open_connection(str(address), port), stack)
        raise _FailureError(502, f"{shown} is allowed, but accepted no connection")

    def _refusal(self, reason: str) -> _FailureError:
        if reason not in self._logged and len(self._logged) < _REFUSALS_LOGGED:
            self._logged.add(reason)
            log.warning("A sandbox was refused a connection: %s.", reason)
        return _FailureError(403, reason)


def _closing(streams: Streams, stack: contextlib.ExitStack) -> Streams:
    """Have the stack abort a connection. A plain close would wait for a peer that may never read."""
    streams[1].transport.set_write_buffer_limits(0)  # So that `drain` leaves nothing to be lost.
    stack.callback(lambda: streams[1].transport.abort())
    return streams


def _parse_request(head: bytes) -> tuple[str, int, bytes | None]:
    """Return the host, the port, and the request to send there. A tunnel has no request."""
    parser = h11.Connection(h11.SERVER)
    parser.receive_data(head)
    try:
        request = parser.next_event()
        if not isinstance(request, h11.Request):
            raise ValueError
        is_tunnel = request.method == b"CONNECT"
        url = urlsplit(("//" if is_tunnel else "") + request.target.decode("ascii"))
        if not url.hostname or url.scheme != ("" if is_tunnel else "http"):
            raise ValueError
        host, port = url.hostname, url.port or (443 if is_tunnel else 80)
    except (h11.ProtocolError, ValueError):
        raise _FailureError(
            400, "The sandbox's proxy takes CONNECT, or a request for an http:// URL"
        ) from None
    if is_tunnel:
        return host, port, None
    path = (url.path or "/") + (url.query and f"?{url.query}")
    lines = [
        b"%b %b HTTP/%b" % (request.method, path.encode(), request.http_version),
        b"Host: " + url.netloc.rpartition("@")[2].encode(),
        b"Connection: close",  # The client's next request may be for another host.
        *(
            b"%b: %b" % pair
            for pair in request.headers.raw_items()
            if pair[0].lower() not in _HEADERS_REPLACED
        ),
    ]
    return host, port, b"\r\n".join(lines) + b"\r\n\r\n"


async def _relay(client: Streams, server: Streams, *, is_one_request: bool = False) -> None:
    """Copy both ways until both sides have finished, or until the answer to one request has."""
    async with asyncio.TaskGroup() as group:
        upload = group.create_task(_upload(client[0], server[1]))
        while is_one_request:
            status, *headers = (await server[0].readuntil(b"\r\n\r\n")).split(b"\r\n")
            headers = [
                line for line in headers if not line.lower().startswith((b"connection:", b"keep-alive:"))
            ]
            is_final = status.partition(b" ")[2][:1] != b"1"
            client[1].write(b"\r\n".join([status, *[b"Connection: close"] * is_final, *headers]))
            if is_final:
                break
        await _copy(server[0], client[1])
        if is_one_request:
            upload.cancel()


async def _upload(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    try:
        await _copy(reader, writer)
    except OSError:
        if reader.exception():  # Otherwise it is the server that has closed, and it may have answered first.
            raise


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    await writer.drain()
    while data := await reader.read(_CHUNK_BYTES):
        writer.write(data)
        await writer.drain()
    writer.write_eof()
