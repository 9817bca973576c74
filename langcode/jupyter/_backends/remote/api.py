"""Calls a Jupyter server's REST API for kernels. Every failure becomes a `RemoteError` that names its cause."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import ssl
from typing import Any
from urllib.parse import quote

import httpx2
from websockets import InvalidStatus, Subprotocol, WebSocketException
from websockets.asyncio.client import ClientConnection, connect

from langcode.errors import RemoteError
from langcode.jupyter._backends.remote.address import Address
from langcode.jupyter._backends.remote.websocket import BINARY_PROTOCOL

_CONNECT_SECONDS = 10
_PING_SECONDS = 10
_PONG_SECONDS = 20
_CLOSE_SECONDS = 0.25
_DELETE_PAUSES = (0, 0.1, 0.5, 2)
_DETAIL_CHARS = 300
_HUB_HEADER = "x-jupyterhub-version"
_HUB_STOPPED = (424, 503)  # A hub can be configured to give either.

# At debug level, websockets logs the handshake's headers, which contain the token. This logger drops them.
_QUIET = logging.Logger("langcode.remote", logging.CRITICAL)


class NotFoundError(RemoteError):
    """The server answered 404: there is no such kernel, or no Jupyter API at that path."""


class HubServerStoppedError(NotFoundError):
    """JupyterHub says that the user's server is not running, so its kernels are gone too."""


class UnreachableError(RemoteError):
    """A request got no answer at all."""


class _ConnectWithoutRedirects(connect):
    def process_redirect(self, exc: Exception) -> Exception:
        """Refuse every redirect, because following one would send the user's token to another address."""
        return exc


class Api:
    """An HTTP client for one server. Only connecting has a time limit, so each caller sets its own for the rest."""

    def __init__(self, address: Address) -> None:
        self.root = address.roots[-1]
        self._address = address
        self._protocols: list[Subprotocol] | None = [Subprotocol(BINARY_PROTOCOL)]
        self._tls = httpx2.create_ssl_context() if self.root.startswith("https:") else None
        self._options: dict[str, Any] = {
            "headers": address.headers,
            "verify": self._tls or ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
            "trust_env": not address.is_loopback,  # A proxy would connect to its own localhost, not to ours.
        }
        self._client = httpx2.AsyncClient(
            **self._options, timeout=httpx2.Timeout(None, connect=_CONNECT_SECONDS)
        )

    async def find_kernelspecs(self) -> dict[str, Any]:
        """List the kernelspecs. Call this first: it also sets `root`, by trying each of the address's roots."""
        refusal = None
        for root in self._address.roots:
            self.root = root
            try:
                answer = await self._call("GET", "kernelspecs")
            except (HubServerStoppedError, UnreachableError):
                raise
            except NotFoundError:
                continue
            except RemoteError as error:
                refusal = error
                continue
            if isinstance(answer.get("kernelspecs"), dict):
                return answer
        raise refusal or RemoteError(
            f"There is no Jupyter server at {self.root}. "
            "The URL must have the server's path prefix, if any, such as /user/NAME on JupyterHub."
        )

    async def start_kernel(self, name: str | None) -> dict[str, Any]:
        """Start a kernel in the server's root folder, and return its description."""
        model = await self._call("POST", "kernels", {"path": ""} | ({"name": name} if name else {}))
        if not isinstance(model.get("id"), str):
            raise RemoteError(f"The server at {self.root} started a kernel, but its answer has no id.")
        return model

    async def describe(self, kernel_id: str) -> dict[str, Any]:
        return await self._call("GET", f"kernels/{kernel_id}")

    async def list_notebooks(self) -> list[tuple[str, str]]:
        """Return the path and the kernel's id of each notebook that has a kernel."""
        try:
            sessions = await self._request("GET", "sessions")
        except (HubServerStoppedError, UnreachableError):
            raise
        except RemoteError as error:
            raise RemoteError(
                f"{error} So its open notebooks are not known. Pass kernel_id instead."
            ) from None
        found = []
        for session in sessions if isinstance(sessions, list) else ():
            match session:
                case {"type": "notebook", "path": str(path), "kernel": {"id": str(kernel_id)}}:
                    found.append((path.lstrip("/"), kernel_id))
        return found

    async def has_file(self, path: str) -> bool:
        if ".." in path.split("/"):
            return False
        try:
            await self._call("GET", f"contents/{quote(path, errors='replace')}?content=0")
        except NotFoundError:
            return False
        return True

    async def interrupt(self, kernel_id: str) -> None:
        await self._call("POST", f"kernels/{kernel_id}/interrupt", {})

    async def restart(self, kernel_id: str) -> None:
        await self._call("POST", f"kernels/{kernel_id}/restart", {})

    async def delete(self, kernel_id: str) -> None:
        """Shut a kernel down. A failure is ignored.

        The request is repeated a few times, because a server that is restarting a crashed kernel answers 500
        and keeps the kernel.
        """
        for pause in _DELETE_PAUSES:
            await asyncio.sleep(pause)
            try:
                await self._call("DELETE", f"kernels/{kernel_id}")
            except (NotFoundError, UnreachableError):
                return
            except RemoteError:
                continue
            return

    def delete_at_exit(self, kernel_id: str) -> None:
        """Ask the server to delete a kernel, and wait only briefly for its answer.

        This is not async, because the event loop's thread may be gone when the interpreter exits.
        """
        timeout = httpx2.Timeout(_CLOSE_SECONDS, connect=1)
        with contextlib.suppress(httpx2.HTTPError), httpx2.Client(**self._options, timeout=timeout) as client:
            client.delete(f"{self.root}/api/kernels/{kernel_id}")

    async def open_socket(self, kernel_id: str, session_id: str, max_bytes: int) -> ClientConnection:
        """Open the kernel's WebSocket, in the binary protocol if the server and its proxies agree to that."""
        offered = self._protocols
        connection = await self._open_socket(kernel_id, session_id, max_bytes)
        if offered and connection.subprotocol is None:
            # Some proxies forward our offer of the binary protocol, but not the server's acceptance. The server
            # would then send binary while we expect JSON, so we connect again without the offer.
            self._protocols = None
            await connection.close()
            return await self._open_socket(kernel_id, session_id, max_bytes)
        return connection

    async def _open_socket(self, kernel_id: str, session_id: str, max_bytes: int) -> ClientConnection:
        url = f"{self.root}/api/kernels/{kernel_id}/channels?session_id={session_id}"
        headers = dict(self._address.headers)
        if cookie := self._client.build_request("GET", url).headers.get("cookie"):
            headers["cookie"] = cookie  # A load balancer uses its cookie to find the server with the kernel.
        try:
            return await _ConnectWithoutRedirects(
                "ws" + url.removeprefix("http"),
                subprotocols=self._protocols,
                additional_headers=headers,
                ssl=self._tls,
                proxy=None if self._address.is_loopback else True,
                compression=None,
                max_size=max_bytes,
                open_timeout=None,
                ping_interval=_PING_SECONDS,
                ping_timeout=_PONG_SECONDS,
                close_timeout=_CLOSE_SECONDS,
                logger=_QUIET,
            )
        except InvalidStatus as error:
            raise RemoteError(
                f"The server at {self.root} answered {error.response.status_code} to the kernel's WebSocket. "
                "If it is behind a proxy, set the proxy to forward WebSockets."
            ) from None
        except (OSError, EOFError, WebSocketException) as error:
            raise self._unreachable(error) from None

    async def close(self) -> None:
        await self._client.aclose()

    async def _call(self, method: str, path: str, body: dict[str, Any] | None = None) -> dict[str, Any]:
        answer = await self._request(method, path, body)
        return answer if isinstance(answer, dict) else {}

    async def _request(self, method: str, path: str, body: dict[str, Any] | None = None) -> object:
        try:
            response = await self._client.request(method, f"{self.root}/api/{path}", json=body)
            if await self._is_stopped_on_hub(response):
                raise HubServerStoppedError(
                    f"The JupyterHub server at {self.root} is stopped. Start it from the hub's home page, "
                    "or with POST /hub/api/users/NAME/server."
                )
        except (httpx2.HTTPError, OSError) as error:
            raise self._unreachable(error) from None
        try:
            answer = response.json()
        except (ValueError, RecursionError):
            answer = None
        if not response.is_success:
            raise self._refusal(response, f"{method} /api/{path}", answer if isinstance(answer, dict) else {})
        return answer

    async def _is_stopped_on_hub(self, response: httpx2.Response) -> bool:
        """Whether this response came from a JupyterHub, because the user's own server is not running.

        The hub redirects such a request to one of its own pages. Only that page's status tells us the reason.
        """
        if (
            response.request.method != "GET"
            and response.status_code in (403, 405)
            and _HUB_HEADER in response.headers
        ):
            # A hub redirects only GET requests.
            response = await self._client.get(f"{self.root}/api/kernelspecs")
        if not (response.is_redirect and _HUB_HEADER in response.headers):
            return False
        asked = response.request.url
        target = asked.join(response.headers.get("location", ""))
        if (target.scheme, target.netloc) != (asked.scheme, asked.netloc) or "/hub/user/" not in target.path:
            return False
        return (await self._client.get(target)).status_code in _HUB_STOPPED

    def _unreachable(self, error: Exception) -> UnreachableError:
        reason = self._address.without_secrets(str(error)).rstrip(".") or type(error).__name__
        advice = "Check that it is running, and the URL's scheme and port."
        if "certificate" in reason.lower():
            advice = "To trust a private certificate authority, set SSL_CERT_FILE to its certificate."
        return UnreachableError(
            f"The server at {self._address.roots[-1]} cannot be reached: {reason}. {advice}"
        )

    def _refusal(self, response: httpx2.Response, request: str, answer: dict[str, Any]) -> RemoteError:
        """Return the error for a response that is not a success, with advice where the cause can be told."""
        code = response.status_code
        detail = str(answer.get("message") or answer.get("reason") or response.reason_phrase)
        detail = self._address.without_secrets(detail)[:_DETAIL_CHARS].rstrip(".")
        text = f"The server at {self.root} answered {request} with {code} ({detail})."
        if response.is_redirect and _HUB_HEADER in response.headers:
            text += (
                " That is a JupyterHub. The URL must end in /user/NAME, that user's server must be running "
                "and not stopped, and the token must give access to it."
            )
        elif response.is_redirect:
            target = self._address.without_secrets(response.headers.get("location", "").partition("?")[0])
            text += f" It points to {target[:_DETAIL_CHARS]}. Use that address, or, if it is a login page, a token."
        elif code in (401, 403) and request.endswith("kernelspecs"):
            text += (
                " It did not accept the token."
                if self._address.has_token
                else " It needs a token: pass token=, or set JUPYTER_TOKEN for the command line."
            )
        return (NotFoundError if code == 404 else RemoteError)(text)
