"""The proxy through which a sandbox reaches the hosts in `Sandbox(network=[...])`, and nothing else.

Such a sandbox has a network of its own, with nothing but loopback. Its first process opens listening sockets there
and hands them to the host, which accepts their connections and passes them on. There are two kinds of socket:

- One is an HTTP proxy, which web clients find through `http_proxy` and `https_proxy`.
- Each of the others is forwarded to one listed host and port, for clients that use no proxy. For "db.example:5432",
  the sandbox's /etc/hosts gives db.example a loopback address, and a socket listens there on port 5432.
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

from langcode._support.loops import core
from langcode._support.telemetry import log
from langcode.jupyter._backends.sandbox.hosts import AllowedHosts, canonical_name, parse_address

MAX_CONNECTIONS = 128
"""How many connections a sandbox can have at a time. Each costs the host two descriptors. Further ones wait."""
MAX_FORWARDED = 64
"""How many listed ports get a socket of their own. Further ones can be reached only through the HTTP proxy."""
_FIRST_PROXY_PORT = 3128
_FIRST_ALIAS = IPv4Address("127.0.2.1")
"""Each listed name with a forwarded port gets its own loopback address, counting from here."""
_FIRST_UNPRIVILEGED_PORT = 1024
_HEAD_SECONDS = 30
"""How long a client has to send its request line and headers."""
_CONNECT_SECONDS = 10
_CHUNK_BYTES = 1 << 16
_REFUSALS_LOGGED = 100
_HEADERS_REPLACED = (b"host", b"connection", b"proxy-connection", b"proxy-authorization", b"keep-alive")

Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]


class _ProxyError(Exception):
    """A connection that was refused or failed. `response` is the HTTP response that tells the client why.

    The reason goes in the status line too, since that is the part which clients show in their errors.
    """

    def __init__(self, status: int, reason: str) -> None:
        self.response = (
            f"HTTP/1.1 {status} {reason}\r\nContent-Type: text/plain\r\nContent-Length: {len(reason)}\r\n"
            f"Connection: close\r\n\r\n{reason}"
        ).encode("ascii", "replace")


async def resolve(name: str, port: int) -> list[str]:
    """Look a name up in DNS, and return its addresses."""
    return [str(entry[4][0]) for entry in await core.loop.getaddrinfo(name, port, type=socket.SOCK_STREAM)]


class Proxy:
    """The proxy of one sandbox.

    Attributes:
        listeners: Maps each address and port at which the sandbox must listen to the host that it is forwarded to.
            The HTTP proxy's address maps to None.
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
        # Each listener holds a slot while it waits for a connection, so there are extra slots for those.
        self._slots = asyncio.Semaphore(MAX_CONNECTIONS + len(self.listeners) - 1)
        self._logged_refusals: set[str] = set()

    def hosts_file(self) -> str:
        """Return the text of the sandbox's /etc/hosts."""
        return "".join(f"{address} {name}\n" for name, address in self._aliases.items())

    def environment(self, environment: dict[str, str]) -> dict[str, str]:
        """Return a kernel's environment variables, with this proxy replacing any proxy that they name."""
        url = f"http://127.0.0.1:{self._port}"
        # "localhost" means a server that a cell has started, unless the user has listed the host's own.
        direct = "" if self.allowed.lists_loopback else "localhost,127.0.0.1,::1"
        ours = {"http_proxy": url, "https_proxy": url, "no_proxy": direct}
        kept = {name: value for name, value in environment.items() if not name.lower().endswith("_proxy")}
        return kept | ours | {name.upper(): value for name, value in ours.items()}

    def serve(self, sockets: Sequence[socket.socket]) -> None:
        """Start accepting connections on the sandbox's sockets, which must be in the order of `listeners`."""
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
            await self._slots.acquire()
            try:
                client, _ = await core.loop.sock_accept(listener)
            except OSError:  # The host is out of descriptors.
                self._slots.release()
                await asyncio.sleep(0.1)
            else:
                self._start(self._handle(client, host, port)).add_done_callback(
                    lambda _: self._slots.release()
                )

    async def _handle(self, connection: socket.socket, host: str | None, port: int) -> None:
        """Serve one connection. `host` is where its listener forwards to, or None for the HTTP proxy."""
        ended = (OSError, EOFError, asyncio.LimitOverrunError, ExceptionGroup)
        with contextlib.suppress(*ended), contextlib.ExitStack() as stack:
            client = _closing(await asyncio.open_connection(sock=connection), stack)
            try:
                if host is None:
                    await self._handle_http(client, stack)
                else:
                    await _relay(client, await self._connect(host, port, stack))
            except _ProxyError as failure:
                if host is None:
                    client[1].write(failure.response)
                    client[1].write_eof()
                    # Closing with the request's body unread would reset the connection, and lose the response.
                    async with asyncio.timeout(_CONNECT_SECONDS):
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
        """Connect to a host if it is allowed, or raise `_ProxyError`. The stack closes the connection.

        The name is looked up only once. A second look-up could return an address that has not been checked.
        """
        literal, name = parse_address(host), ""
        shown = f"[{host[:255]}]:{port}" if ":" in host else f"{host[:255]}:{port}"
        if literal is not None and self.allowed.allows(literal, port):
            addresses = [literal]
        elif literal is None and self.allowed.allows_name(name := canonical_name(host), port):
            try:
                found = [address for text in await resolve(name, port) if (address := parse_address(text))]
            except OSError:
                raise _ProxyError(502, f"{shown} is allowed, but its name could not be resolved") from None
            addresses = [address for address in found if self.allowed.allows(address, port, name)]
            if not addresses:
                raise self._refusal(f"{shown} has a private address that Sandbox(network=...) does not list")
        else:
            raise self._refusal(f"{shown} is not allowed by Sandbox(network=...)")
        for address in addresses:
            with contextlib.suppress(OSError):
                async with asyncio.timeout(_CONNECT_SECONDS):
                    return _closing(await asyncio.open_connection(str(address), port), stack)
        raise _ProxyError(502, f"{shown} is allowed, but accepted no connection")

    def _refusal(self, reason: str) -> _ProxyError:
        """Log a refusal, unless it has been logged before, and return the error for it."""
        if reason not in self._logged_refusals and len(self._logged_refusals) < _REFUSALS_LOGGED:
            self._logged_refusals.add(reason)
            log.warning("A sandbox was refused a connection: %s.", reason)
        return _ProxyError(403, reason)


def _closing(streams: Streams, stack: contextlib.ExitStack) -> Streams:
    """Have the stack abort the connection when it exits. A plain close would wait for a peer that may never read."""
    streams[1].transport.set_write_buffer_limits(
        0
    )  # `drain` then empties the buffer, so an abort loses nothing.
    stack.callback(lambda: streams[1].transport.abort())
    return streams


def _parse_request(head: bytes) -> tuple[str, int, bytes | None]:
    """Parse a request to the proxy. Return the host, the port, and the request to send there, or None for CONNECT."""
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
        raise _ProxyError(400, "The sandbox's proxy takes CONNECT, or a request for an http:// URL") from None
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
    """Copy data in both directions, until both sides have finished sending.

    With `is_one_request`, stop when the server has finished, and tell the client not to reuse the connection.
    """
    async with asyncio.TaskGroup() as group:
        upload = group.create_task(_upload(client[0], server[1]))
        while is_one_request:
            status, *headers = (await server[0].readuntil(b"\r\n\r\n")).split(b"\r\n")
            headers = [
                line for line in headers if not line.lower().startswith((b"connection:", b"keep-alive:"))
            ]
            # Responses such as "100 Continue" come before the final one.
            is_final = status.partition(b" ")[2][:1] != b"1"
            if is_final:
                headers.insert(0, b"Connection: close")
            client[1].write(b"\r\n".join([status, *headers]))
            if is_final:
                break
        await _copy(server[0], client[1])
        if is_one_request:
            upload.cancel()


async def _upload(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    try:
        await _copy(reader, writer)
    except OSError:
        # If it was the server that closed, it may have answered first, and that answer must still be relayed.
        if reader.exception():
            raise


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    await writer.drain()
    while data := await reader.read(_CHUNK_BYTES):
        writer.write(data)
        await writer.drain()
    writer.write_eof()
