"""Models behind OpenAI's API, on its own endpoint or on any compatible server."""

from __future__ import annotations

import functools
import json
import math
import os
import re
import ssl
from collections import deque
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, Literal
from urllib.parse import urlsplit

import anyio
import anyio.to_thread

from langcode._concurrency import Job, callers, waker
from langcode._durations import to_seconds
from langcode.errors import ModelError, UsageError, UsageTypeError
from langcode.models._protocol import Message, ModelReply, ModelRequest, OnText, ToolRefusedError
from langcode.models._wire import ChatExchange, Json, ResponsesExchange

if TYPE_CHECKING:
    import openai

DEFAULT_MODEL = "gpt-6.2-sol"

_OPENAI_URL = "https://api.openai.com/v1"
_IMAGE_PLACEHOLDER = "[An image was left out, since this model takes none.]"
_TOO_LONG = re.compile(r"context[ _](length|window|size)|too many tokens|(prompt|input) is too long", re.I)

# What langcode adds to a request of its own accord and can do without, by how a server's error names it.
_EXTRAS = {
    "stream_options": re.compile(r"stream_options|include_usage", re.I),
    "images": re.compile(r"image|vision|multi-?modal", re.I),
    "tools": re.compile(r"tool|function", re.I),
    "stream": re.compile(r"\bstream", re.I),
}


class OpenAIModel:
    """A model on OpenAI's endpoint or a compatible server. `settings` go into each request's body.

    Four settings are for the connection instead: `timeout`, `max_retries`, `extra_headers` and `extra_query`.
    """

    def __init__(
        self,
        name: str | None = None,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        api: Literal["auto", "responses", "chat"] = "auto",
        **settings: Any,
    ) -> None:
        if not isinstance(name, str | None):
            raise UsageTypeError(f"A model's name is a string, not {name!r}.")
        if api not in ("auto", "responses", "chat"):
            raise UsageError(f"api must be 'auto', 'responses' or 'chat', not {api!r}.")
        self.name = name or os.environ.get("LANGCODE_MODEL") or DEFAULT_MODEL
        self.base_url = str(base_url or os.environ.get("OPENAI_BASE_URL") or _OPENAI_URL).strip()
        self._host, self._address = _locate(self.base_url)
        self._on_openai = f".{self._host}".endswith(".api.openai.com")
        self.api = api if api != "auto" else "responses" if self._on_openai else "chat"
        self._api_key = api_key
        self._refused: set[str] = set()

        settings = {key: value for key, value in settings.items() if value is not None}
        self._connection: Json = {
            theirs: settings.pop(ours)
            for ours, theirs in [
                ("max_retries", "max_retries"),
                ("extra_headers", "default_headers"),
                ("extra_query", "default_query"),
            ]
            if ours in settings
        }
        if seconds := to_seconds(settings.pop("timeout", None)):
            self._connection["timeout"] = None if math.isinf(seconds) else seconds
        self.settings: Json = settings.pop("extra_body", {}) | settings
        for key, value in self.settings.items():
            if key in ("model", "messages", "input", "stream", "tools", "tool_choice"):
                raise UsageError(f"{key!r} cannot be a setting, since OpenAIModel fills it in.")
            try:
                json.dumps(value)
            except TypeError as error:
                raise UsageTypeError(f"The setting {key!r} cannot be sent as JSON: {error}.") from None

    def __repr__(self) -> str:
        return f"OpenAIModel({self.name!r}, base_url={self._address!r}, api={self.api!r})"

    @property
    def prefers_tool(self) -> bool:
        """Whether `reply_format="auto"` asks this model for a tool call."""
        return self._on_openai

    async def generate(self, request: ModelRequest, on_text: OnText | None = None) -> ModelReply:
        # The SDK's transport leaves async generators open, which trio objects to, so it runs on our loop.
        if on_text is None:
            return await callers.arun(self._generate, request, None)
        return await _relay(functools.partial(self._generate, request), on_text)

    async def _generate(self, request: ModelRequest, on_text: OnText | None) -> ModelReply:
        key = self._key()
        tls = await anyio.to_thread.run_sync(_load_sdk, abandon_on_cancel=True)
        import openai

        # A client for each request leaves nothing to close, and a model that pickles and survives a fork.
        client = openai.AsyncOpenAI(
            api_key=key,
            base_url=self.base_url,
            http_client=openai.DefaultAsyncHttpxClient(verify=tls),
            **self._connection,
        )
        without = set(self._refused)
        try:
            while True:
                try:
                    reply = await self._exchange(client, request, on_text, without)
                except openai.APIStatusError as error:
                    extra = self._suspect(error, _extras_of(request, on_text, self.api) - without)
                    if extra is None or extra == "tools":
                        kind = ToolRefusedError if extra else ModelError
                        raise kind(self._explain(error)) from None
                    without.add(extra)
                except openai.OpenAIError as error:
                    # Never chained: the SDK's error may quote the key.
                    raise ModelError(self._explain(error)) from None
                else:
                    self._refused |= without
                    return reply
        finally:
            with anyio.CancelScope(shield=True):
                await client.close()

    def _key(self) -> str:
        key = (self._api_key or os.environ.get("OPENAI_API_KEY") or "").strip()
        if not key and self._on_openai:
            raise ModelError(
                "No model is configured. For OpenAI, set OPENAI_API_KEY (and LANGCODE_MODEL to choose one).\n"
                "For a local server, set OPENAI_BASE_URL (say http://localhost:11434/v1) and LANGCODE_MODEL."
            )
        if not (key.isascii() and key.isprintable()):
            raise ModelError("The API key holds a character that no key has. Copy it again.")
        return key or "none"

    async def _exchange(
        self, client: openai.AsyncOpenAI, request: ModelRequest, on_text: OnText | None, without: set[str]
    ) -> ModelReply:
        import openai

        exchange = ResponsesExchange() if self.api == "responses" else ChatExchange()
        if "images" in without:
            request = ModelRequest([_without_images(message) for message in request.messages], request.tool)
        body = {"model": self.name, **exchange.body(request, self.settings)}

        async def take(fold: Callable[[Any], str], answer: object) -> None:
            try:
                text = fold(answer)
            except ModelError as error:
                raise ModelError(self._redact(f"The server at {self._address} failed: {error}")) from None
            except (LookupError, TypeError, AttributeError):
                raise self._nonsense(answer) from None
            if text and on_text is not None:
                await on_text(text)

        try:
            # Some servers report usage only for a whole answer, so a stream needs a listener.
            if on_text is None or "stream" in without:
                await take(exchange.take_whole, await client.post(exchange.path, body=body, cast_to=object))
            else:
                body["stream"] = True
                if self.api == "chat" and "stream_options" not in without:
                    body.setdefault("stream_options", {"include_usage": True})
                stream = await client.post(
                    exchange.path,
                    body=body,
                    cast_to=object,
                    stream=True,
                    stream_cls=openai.AsyncStream[object],
                )
                async with stream:
                    if "json" in stream.response.headers.get("content-type", ""):
                        await take(exchange.take_whole, json.loads(await stream.response.aread()))
                    else:
                        while (event := await anext(stream, None)) is not None:
                            await take(exchange.take_event, event)
        except json.JSONDecodeError as error:
            raise self._nonsense(error.doc) from None
        if (reply := exchange.reply()) is None:
            raise ModelError(f"The server at {self._address} ended its stream before the reply was whole.")
        return reply

    def _suspect(self, error: openai.APIStatusError, in_use: set[str]) -> str | None:
        """The extra that the request might succeed without."""
        detail = _detail(error)
        if error.status_code in (401, 429) or _TOO_LONG.search(detail):
            return None
        suspects = [extra for extra in _EXTRAS if extra in in_use]
        for extra in suspects:
            if _EXTRAS[extra].search(f"{error.param} {detail}"):
                return extra
        if error.status_code in (400, 422) and not self._settings_named(error):
            return next((extra for extra in suspects if extra != "stream"), None)
        return None

    def _settings_named(self, error: openai.APIStatusError) -> list[str]:
        said = f"{error.param} {_detail(error)}".replace("max_output_tokens", "max_tokens")
        return [name for name in self.settings if re.search(rf"\b{re.escape(name)}\b", said)]

    def _explain(self, error: openai.OpenAIError) -> str:
        import openai

        server, detail = f"The server at {self._address}", _detail(error)
        if isinstance(error, openai.APITimeoutError):
            text = f"{server} did not answer in time. OpenAIModel(timeout=...) sets how long to wait."
        elif isinstance(error, openai.APIConnectionError):
            text = (
                f"The connection to the model server at {self._address} failed: "
                f"{error.__cause__ or error}. Check that it is running, and that the URL is right."
            )
        elif _TOO_LONG.search(detail):
            text = f"The request is too long for the context of the model {self.name!r}: {detail}"
        elif not isinstance(error, openai.APIStatusError):
            text = f"{server} failed: {detail}"
        elif error.status_code == 401:
            # The server's own words are left out, since they tend to quote part of the key.
            text = f"{server} refused the API key (401). Set OPENAI_API_KEY, or pass api_key."
        elif error.status_code in (400, 422) and (names := self._settings_named(error)):
            text = f"{server} refused the setting {', '.join(names)}. Change it or leave it out: {detail}"
        elif error.status_code == 404:
            text = (
                f"{server} gave 404 for the model {self.name!r}. Check the name, and the URL, "
                f"which usually ends in /v1: {detail}"
            )
        else:
            text = f"{server} gave {error.status_code} for the model {self.name!r}: {detail}"
        return self._redact(text)

    def _nonsense(self, answer: object) -> ModelError:
        return ModelError(self._redact(f"The server at {self._address} sent no model's reply, but: {answer}"))

    def _redact(self, text: str) -> str:
        """One short line without the key. A placeholder such as "none" is no secret, and is a common word."""
        if len(key := self._key()) >= 8:
            text = text.replace(key, "[key]")
        return " ".join(text.split())[:600]


async def _relay(generate: Callable[[OnText], Awaitable[ModelReply]], on_text: OnText) -> ModelReply:
    """Generate on the library's loop, and call `on_text` in this task."""
    texts: deque[str] = deque()
    wake = waker(anyio.Event())

    async def hear(text: str) -> None:
        texts.append(text)
        wake()

    job = Job(callers, functools.partial(generate, hear))
    job.future.add_done_callback(lambda _: wake())
    try:
        while True:
            news = anyio.Event()
            wake = waker(news)
            done = job.future.done()
            while texts:
                await on_text(texts.popleft())
            if done:
                return job.future.result()
            await news.wait()
    finally:
        job.cancel()


@functools.cache
def _load_sdk() -> ssl.SSLContext:
    """Import the SDK and read the certificates. That takes a second, which no event loop should wait for."""
    import httpx2
    import openai  # noqa: F401

    return httpx2.create_ssl_context()


def _locate(url: str) -> tuple[str, str]:
    """A URL's host, and the URL as messages show it: without a password or a query."""
    try:
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return parts.hostname, f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
    except ValueError:
        pass
    shown = url.rpartition("@")[2]
    raise UsageError(f"The model's base URL must look like http://localhost:8000/v1, not {shown!r}.")


def _detail(error: Exception) -> str:
    body = getattr(error, "body", None)
    return str((isinstance(body, dict) and body.get("message")) or body or error)


def _extras_of(request: ModelRequest, on_text: OnText | None, api: str) -> set[str]:
    used = {
        "stream": on_text is not None,
        "stream_options": on_text is not None and api == "chat",
        "images": any(message.get("images") for message in request.messages),
        "tools": request.tool is not None,
    }
    return {extra for extra, is_used in used.items() if is_used}


def _without_images(message: Message) -> Message:
    notes = [_IMAGE_PLACEHOLDER for _ in message.get("images", ())]
    return {"role": message["role"], "content": "\n".join([message["content"], *notes])}
