"""Lets any worker answer any request, by passing it on to the worker that runs its session.

A worker that runs a session holds the lock of the session's folder, and writes its own private address there. A route
on another worker fails to take that lock, before it has done anything. Its request then goes to that address
(`_relay.py`), along with who sent it.

The address is a Unix socket in STATE_DIR/workers/, which also works between containers that share the folder. It is a
TCP port if the operator names a host, or if there can be no such socket. A connection must begin with the worker's
secret, which is stored with the address. So only a process that can read the state folder can speak for a user.

A request is sent only once the other worker has accepted the secret. Until then it is safe to try the lock again, as
is needed when that worker has just died. After that, the request is never repeated.
"""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import json
import math
import secrets
import socket
import sys
import time
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp

from langcode._support.files import replacing
from langcode.errors import UsageError
from langcode.frontends.web._relay import WorkerConnection, answer_passed_on, pass_on
from langcode.frontends.web._session_folder import HeldElsewhere, SessionFolder
from langcode.frontends.web._settings import WebLimits
from langcode.frontends.web._slots import take_slot

_REACH_SECONDS = 10
"""How long a request waits for a locked session whose worker cannot be reached."""
_RETRY_SECONDS = 0.02
_LAST_EVENTS_SECONDS = 2
"""At shutdown, streams get at least this long to carry their last events to other workers."""
_BACKLOG = 2048


class Forwarder:
    """This worker's dealings with the others that share its state folder.

    It starts to listen when it first runs a session. So it works in a mounted app, and in one that is forked.

    Args:
        state_dir: The state folder. Without one there are no other workers.
        host: The address of this machine at which other machines can reach it, if there are any.
        limits: The server's limits.
        park_if_idle: Parks one of this worker's sessions, by id, and returns whether it did.

    Attributes:
        app: What answers the requests that other workers pass on.
    """

    app: ASGIApp

    def __init__(
        self,
        state_dir: Path | None,
        host: str | None,
        limits: WebLimits,
        park_if_idle: Callable[[str], Awaitable[bool]],
    ) -> None:
        self._state_dir, self._host, self._limits, self._park_if_idle = state_dir, host, limits, park_if_idle
        self._address: dict[str, Any] = {}
        """What this worker writes in the folders of its sessions. It is empty while the worker is not listening."""
        self._listening = contextlib.ExitStack()
        self._in_flight: set[asyncio.Future[Any]] = set()
        """The requests from and to other workers that a shutdown waits for."""
        if host is not None:
            _check_host(host, state_dir)

    # Asking another worker

    async def answer(
        self, request: Request, handle: Callable[[Request], Awaitable[Response]], more_scope: dict[str, Any]
    ) -> Response:
        """Answer a request with `handle`, or pass it on with `more_scope` if another worker runs its session."""
        deadline = time.monotonic() + _REACH_SECONDS
        while True:
            try:
                return await handle(request)
            except HeldElsewhere as held:
                if connection := await self._connect(held.folder):
                    break
                if time.monotonic() > deadline:
                    raise
            await asyncio.sleep(_RETRY_SECONDS)
        try:
            response = await pass_on(request, more_scope, connection, self._limits)
        except BaseException:
            connection.close()
            raise
        if not response.is_endless:
            self._track(response.ended)
        return response

    async def park_if_idle(self, folder: SessionFolder) -> bool:
        """Have whichever worker runs a session park it, unless it is in use. Return whether it was parked."""
        if await self._park_if_idle(folder.id):
            return True
        if (connection := await self._connect(folder)) is None:
            return False
        with contextlib.closing(connection):
            await connection.send({"park": folder.id})
            answer = await connection.receive()
        return answer is not None and bool(answer["parked"])

    async def _connect(self, folder: SessionFolder) -> WorkerConnection | None:
        """Return a connection that the session's worker has accepted, or None if no other worker does so."""
        assert self._state_dir is not None
        # This suppresses TimeoutError too, which is an OSError.
        with contextlib.suppress(OSError), contextlib.ExitStack() as on_failure:
            address = json.loads(folder.worker.read_bytes())
            if address == self._address:
                return None
            async with asyncio.timeout(_REACH_SECONDS):
                if sys.platform != "win32" and "socket" in address:
                    streams = await asyncio.open_unix_connection(str(self._state_dir / address["socket"]))
                else:
                    streams = await asyncio.open_connection(address["host"], address["port"])
                connection = on_failure.enter_context(contextlib.closing(WorkerConnection(*streams)))
                connection.writer.write(address["secret"].encode())
                # The port of a worker that has died may now be another program's, which would not know the reply.
                reply = address["reply"].encode()
                with contextlib.suppress(EOFError):
                    if await connection.reader.readexactly(len(reply)) == reply:
                        on_failure.pop_all()
                        return connection
        return None

    # Being asked

    @contextlib.contextmanager
    def answering_for(self, folder: SessionFolder) -> Iterator[None]:
        """During the block, other workers pass this session's requests on to this one. It must hold the lock."""
        if self._state_dir is not None:
            self._address = self._address or self._listen(self._state_dir)
            with replacing(folder.worker) as file:
                file.write(json.dumps(self._address).encode())
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                folder.worker.unlink()

    def _listen(self, state_dir: Path) -> dict[str, Any]:
        """Start to accept connections from other workers, and return the address for them to use."""
        address: dict[str, Any] = {"secret": secrets.token_hex(), "reply": secrets.token_hex()}
        listener = None
        if self._host is None and sys.platform != "win32":
            # The sockets are numbered, so that a new worker takes over the file that a killed one has left.
            slot = take_slot(state_dir / "workers", "worker", sys.maxsize)
            assert slot is not None
            self._listening.callback(slot.release)
            path = Path(slot.lock_file).with_suffix(".sock")
            path.unlink(missing_ok=True)
            # A socket's path can be only about 100 bytes long, and some file systems have no sockets.
            with contextlib.suppress(OSError):
                listener = socket.create_server(str(path), family=socket.AF_UNIX, backlog=_BACKLOG)
                self._listening.callback(path.unlink, missing_ok=True)
                address["socket"] = str(path.relative_to(state_dir))
        if listener is None:
            listener = _listen_on(self._host or "127.0.0.1")
            address["host"], address["port"] = listener.getsockname()[:2]
        # The context is new, since otherwise all these requests would see the context variables of the present one.
        accepting = asyncio.create_task(self._accept(listener, address), context=contextvars.Context())
        self._listening.callback(accepting.cancel)
        return address

    async def _accept(self, listener: socket.socket, address: dict[str, Any]) -> None:
        def on_connection(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            self._track(asyncio.create_task(self._serve(WorkerConnection(reader, writer), address)))

        server = await asyncio.start_server(on_connection, sock=listener, backlog=_BACKLOG)
        with contextlib.closing(server):
            await asyncio.Future()

    async def _serve(self, connection: WorkerConnection, address: dict[str, Any]) -> None:
        secret = address["secret"].encode()
        with contextlib.suppress(OSError, EOFError), contextlib.closing(connection):
            async with asyncio.timeout(_REACH_SECONDS):
                if not secrets.compare_digest(await connection.reader.readexactly(len(secret)), secret):
                    return
            connection.writer.write(address["reply"].encode())
            first = await connection.receive() or {}
            if "scope" in first:
                await answer_passed_on(self.app, first, connection)
            elif "park" in first:
                await connection.send({"parked": await self._park_if_idle(first["park"])})
                await connection.receive()  # The other worker closes once it has read that.

    def _track(self, request: asyncio.Future[Any]) -> None:
        self._in_flight.add(request)
        request.add_done_callback(self._in_flight.discard)

    async def close(self, seconds: float) -> None:
        """Stop listening, and give the requests that are under way this long to end."""
        self._address = {}
        self._listening.close()
        if self._in_flight:
            await asyncio.wait(
                self._in_flight, timeout=None if math.isinf(seconds) else max(seconds, _LAST_EVENTS_SECONDS)
            )


def _listen_on(host: str) -> socket.socket:
    family, kind, protocol, _, address = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0]
    bound = socket.create_server(address, family=family, backlog=_BACKLOG)
    # asyncio turns off Nagle's algorithm, which delays events by 40 ms, only if the socket's protocol is set.
    return socket.socket(family, kind, protocol, bound.detach())


def _check_host(host: str, state_dir: Path | None) -> None:
    if state_dir is None:
        raise UsageError("worker_host needs a state_dir, which the workers share.")
    try:
        with _listen_on(host) as listener:
            is_every_address = listener.getsockname()[0] in ("0.0.0.0", "::")
    except (OSError, TypeError, ValueError) as error:
        raise UsageError(
            f"worker_host must be an address of this machine, and {host!r} is not: {error}."
        ) from error
    if is_every_address:
        raise UsageError(
            f"worker_host cannot be {host!r}. Give the address by which other machines reach this one."
        )
