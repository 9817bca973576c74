"""A Jupyter server's kernel API, with every failure as a `RemoteError` that names its cause."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import ssl
from typing import Any

import httpx2
from websockets import InvalidStatus, Subprotocol, WebSocketException
from websockets.asyncio.client import ClientConnection, connect

from langcode.errors import RemoteError
from langcode.jupyter._backends.remote.address import Address
from langcode.jupyter._backends.remote.frames import BINARY_PROTOCOL

_CONNECT_SECONDS = 10
_PING_SECONDS = 10
_PONG_SECONDS = 20
_CLOSE_SECONDS = 0.25
_DELETE_PAUSES = (0, 0.1, 0.5, 2)
_DETAIL_CHARS = 300
_HUB_HEADER = "x-jupyterhub-version"
_HUB_STOPPED = (424, 503)  # The second is from hubs before version 2.

# At debug level, websockets logs the handshake's headers, and so the token.
_QUIET = logging.Logger("langcode.remote", logging.CRITICAL)


class NotFoundError(RemoteError):
    """Nothing of Jupyter's is at that path."""


class StoppedError(NotFoundError):
    """JupyterHub says that the user's server is not running, so its kernels are gone too."""


class UnreachableError(RemoteError):
    """The request had no answer."""


class _Connect(connect):
    def process_redirect(self, exc: Exception) -> Exception:
        """Refuse every redirect. Following one would hand the user's headers to whoever it names."""
        return exc


class Api:
    """Calls have no time limit of their own, apart from connecting: each caller sets the one that it needs."""

    def __init__(self, address: Address) -> None:
        self.root = address.roots[-1]
        self._address = address
        self._protocols: list[Subprotocol] | None = [Subprotocol(BINARY_PROTOCOL)]
        self._tls = httpx2.create_ssl_context() if self.root.startswith("https:") else None
        self._options: dict[str, Any] = {
            "headers": address.headers,
            "verify": self._tls or ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
            "trust_env": not address.is_loopback,  # A proxy's loopback is not ours.
        }
        self._client = httpx2.AsyncClient(
            **self._options, timeout=httpx2.Timeout(None, connect=_CONNECT_SECONDS)
        )

    async def find_kernelspecs(self) -> dict[str, Any]:
        """List the kernelspecs. This is the first request, so it also finds which of the possible roots is right."""
        refusal = None
        for root in self._address.roots:
            self.root = root
            try:
                answer = await self._call("GET", "kernelspecs")
            except (StoppedError, UnreachableError):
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
            raise RemoteError(f"The server at {self.root} was asked for a kernel, and did not name one.")
        return model

    async def describe(self, kernel_id: str) -> dict[str, Any]:
        return await self._call("GET", f"kernels/{kernel_id}")

    async def interrupt(self, kernel_id: str) -> None:
        await self._call("POST", f"kernels/{kernel_id}/interrupt", {})

    async def restart(self, kernel_id: str) -> None:
        await self._call("POST", f"kernels/{kernel_id}/restart", {})

    async def delete(self, kernel_id: str) -> None:
        """A server answers 500, and keeps the kernel, while it is itself restarting it after a crash."""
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
        """Ask for the deletion without awaiting its end. This blocks: an exiting interpreter has no threads left."""
        timeout = httpx2.Timeout(_CLOSE_SECONDS, connect=1)
        with contextlib.suppress(httpx2.HTTPError), httpx2.Client(**self._options, timeout=timeout) as client:
            client.delete(f"{self.root}/api/kernels/{kernel_id}")

    async def open_socket(self, kernel_id: str, session_id: str, max_bytes: int) -> ClientConnection:
        """Open the kernel's WebSocket, in the binary protocol if the server and its proxies agree to that."""
        offered = self._protocols
        connection = await self._open_socket(kernel_id, session_id, max_bytes)
        if offered and connection.subprotocol is None:
            # Some proxies pass the offer on but not the acceptance, and the two ends then speak differently.
            self._protocols = None
            await connection.close()
            return await self._open_socket(kernel_id, session_id, max_bytes)
        return connection

    async def _open_socket(self, kernel_id: str, session_id: str, max_bytes: int) -> ClientConnection:
        url = f"{self.root}/api/kernels/{kernel_id}/channels?session_id={session_id}"
        headers = dict(self._address.headers)
        if cookie := self._client.build_request("GET", url).headers.get("cookie"):
            headers["cookie"] = cookie  # A load balancer's, which leads to the server that has the kernel.
        try:
            return await _Connect(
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
                "A proxy in front of it must pass WebSockets on."
            ) from None
        except (OSError, EOFError, WebSocketException) as error:
            raise self._unreachable(error) from None

    async def close(self) -> None:
        await self._client.aclose()

    async def _call(self, method: str, path: str, body: dict[str, Any] | None = None) -> dict[str, Any]:
        try:
            response = await self._client.request(method, f"{self.root}/api/{path}", json=body)
            if await self._is_stopped_on_hub(response):
                raise StoppedError(
                    f"The JupyterHub server at {self.root} is stopped. Start it from the hub's home page, "
                    "or with POST /hub/api/users/NAME/server."
                )
        except (httpx2.HTTPError, OSError) as error:
            raise self._unreachable(error) from None
        try:
            answer = response.json()
        except (ValueError, RecursionError):
            answer = None
        answer = answer if isinstance(answer, dict) else {}
        if not response.is_success:
            raise self._refusal(response, f"{method} /api/{path}", answer)
        return answer

    async def _is_stopped_on_hub(self, response: httpx2.Response) -> bool:
        """A hub redirects to itself whatever no running server takes. Only its answer there tells us why."""
        if (
            response.request.method != "GET"
            and response.status_code in (403, 405)
            and _HUB_HEADER in response.headers
        ):
            response = await self._client.get(
                f"{self.root}/api/kernelspecs"
            )  # It redirects nothing but a GET.
        if not (response.is_redirect and _HUB_HEADER in response.headers):
            return False
        asked = response.request.url
        target = asked.join(response.headers.get("location", ""))
        if (target.scheme, target.netloc) != (asked.scheme, asked.netloc) or "/hub/user/" not in target.path:
            return False
        return (await self._client.get(target)).status_code in _HUB_STOPPED

    def _unreachable(self, error: Exception) -> UnreachableError:
        reason = self._address.without_secrets(str(error)).rstrip(".") or type(error).__name__
        cure = "Check that it is running, and the URL's scheme and port."
        if "certificate" in reason.lower():
            cure = "To trust a private certificate authority, set SSL_CERT_FILE to its certificate."
        return UnreachableError(
            f"The server at {self._address.roots[-1]} cannot be reached: {reason}. {cure}"
        )

    def _refusal(self, response: httpx2.Response, request: str, answer: dict[str, Any]) -> RemoteError:
        code = response.status_code
        said = str(answer.get("message") or answer.get("reason") or response.reason_phrase)
        said = self._address.without_secrets(said)[:_DETAIL_CHARS].rstrip(".")
        text = f"The server at {self.root} answered {request} with {code} ({said})."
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
