"""Models behind OpenAI's API, on its own endpoint or on any compatible server."""

from __future__ import annotations

import functools
import json
import math
import os
import re
import ssl
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal
from urllib.parse import parse_qsl, urlsplit

import anyio
import anyio.to_thread

from langcode._support.arguments import to_seconds
from langcode._support.telemetry import log
from langcode.errors import ModelError, UsageError, UsageTypeError
from langcode.models._accounts import PROVIDERS, check_characters
from langcode.models._calls import call_model, locate, wait_to_retry
from langcode.models._protocol import ModelReply, ModelRequest, OnText, ToolRefusedError, varied
from langcode.models._refusals import (
    ImageSearch,
    ServerRefusal,
    quote_safely,
    secrets_in,
)
from langcode.models._thinking import ThinkingFilter
from langcode.models._wire import ChatExchange, ErrorInAnswer, Json, ResponsesExchange

if TYPE_CHECKING:
    import openai

DEFAULT_MODEL = "gpt-6.2-sol"

_OPENAI_URL = "https://api.openai.com/v1"


class OpenAIModel:
    """A model on OpenAI's endpoint, or on any server that has the same API.

    Args:
        name: The model's name on the server. The default is `LANGCODE_MODEL`, or else OpenAI's.
        base_url: Where the API is. The default is `OPENAI_BASE_URL`, or else OpenAI's.
        api_key: The default is `OPENAI_API_KEY`. Only OpenAI's endpoint must have one.
        api: "auto" is Responses on OpenAI's endpoint, and chat completions elsewhere.
        thinks_first: Whether replies begin with thinking that has a closing tag but no opening one. The first
            such reply shows this too, but by then its thinking has been streamed.
        **settings: Fields of each request's body, such as `max_tokens`. Four are for the connection instead:
            `timeout`, `max_retries`, `extra_headers` and `extra_query`.

    Raises:
        UsageError: If the URL, the API or a setting is invalid.
    """

    def __init__(
        self,
        name: str | None = None,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        api: Literal["auto", "responses", "chat"] = "auto",
        thinks_first: bool = False,
        **settings: Any,
    ) -> None:
        if not isinstance(name, str | None):
            raise UsageTypeError(f"A model's name is a string, not {name!r}.")
        if api not in ("auto", "responses", "chat"):
            raise UsageError(f"api must be 'auto', 'responses' or 'chat', not {api!r}.")
        self.name = name or os.environ.get("LANGCODE_MODEL") or DEFAULT_MODEL
        self.base_url = str(base_url or os.environ.get("OPENAI_BASE_URL") or _OPENAI_URL).strip()
        self._host, self._address = locate(self.base_url)
        self._on_openai = f".{self._host}".endswith(".api.openai.com")
        self.api = api if api != "auto" else "responses" if self._on_openai else "chat"
        self._api_key = api_key
        self._thinking = ThinkingFilter(thinks_first)
        self._refused_images: set[str] = set()
        # The features to leave out of requests, because the server has refused them.
        # OpenAI's newer models all refuse max_tokens.
        self._refused = {"max_tokens"} if self._on_openai else set()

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
        # The SDK appends its paths to the base URL, so a query there would end up in front of them.
        if query := dict(parse_qsl(urlsplit(self.base_url).query, keep_blank_values=True)):
            self._connection["default_query"] = query | dict(self._connection.get("default_query", {}))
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

    @property
    def _marks_breakpoints(self) -> bool:
        """Whether requests say where to cache. OpenAI's API takes that from gpt-5.6 on."""
        version = re.match(r"gpt-(\d)(?:\.(\d+))?\b", self.name)
        is_recent = version is not None and (int(version[1]), int(version[2] or 0)) >= (5, 6)
        return self.api == "responses" and is_recent and "prompt_cache_options" not in self.settings

    def check_key(self) -> None:
        """Check the API key without making a request.

        Raises:
            ModelError: If a key is needed and missing, or has characters that no key has.
        """
        key = self._key()
        if not key and self._on_openai:
            raise ModelError(_how_to_configure(self.name))
        check_characters(key)

    def _key(self) -> str:
        return (self._api_key or os.environ.get("OPENAI_API_KEY") or "").strip()

    async def generate(self, request: ModelRequest, on_text: OnText | None = None) -> ModelReply:
        """Ask the server for one reply.

        Args:
            request: The conversation, and the tool to call if there is one.
            on_text: If given, the reply is streamed, and this is awaited with each piece of its text.

        Returns:
            The reply, with its thinking apart. A `RuntimeWarning` says if the server cut the request short.

        Raises:
            ToolRefusedError: The server might take the request without its tool.
            ModelError: There is no reply, even after the retries. `status` has the server's HTTP status.
        """
        return await call_model(
            self._generate,
            request,
            on_text,
            name=self.name,
            provider="openai",
            address=self._address,
            settings=self.settings,
        )

    async def _generate(self, request: ModelRequest, on_text: OnText | None) -> ModelReply:
        self.check_key()
        tls = await anyio.to_thread.run_sync(_load_sdk, abandon_on_cancel=True)
        import openai

        # A client for each request leaves nothing to close, and a model that pickles and survives a fork.
        client = openai.AsyncOpenAI(
            api_key=self._key() or "none",
            base_url=self.base_url.partition("?")[0],
            http_client=openai.DefaultAsyncHttpxClient(verify=tls),
            on_retry=lambda event: self._log_retry(event.status_code),
            **self._connection,
        )
        try:
            return await self._negotiate(client, request, on_text)
        except openai.APITimeoutError:
            failure = f"The server at {self._address} did not answer in time. "
            failure += "OpenAIModel(timeout=...) sets how long to wait."
        except openai.OpenAIError as error:
            failure = f"The connection to the model server at {self._address} failed: "
            failure += f"{error.__cause__ or error}. Check that it is running, and that the URL is right."
        finally:
            with anyio.CancelScope(shield=True):
                await client.close()
        # Raised outside the `except`, since the SDK's error may quote the key.
        raise ModelError(self._redact(failure))

    def _log_retry(self, status: int | None) -> None:
        log.info("Asking the model %r again, after %s.", self.name, status or "a failed connection")

    async def _negotiate(
        self, client: openai.AsyncOpenAI, request: ModelRequest, on_text: OnText | None
    ) -> ModelReply:
        """Send the request. If the server refuses an optional part of it, such as an image, send it again without."""
        import openai

        refused = set(self._refused)
        guessed: set[str] = set()
        images = ImageSearch(request, self._refused_images)
        feature: str | None = None
        while True:
            without = refused | guessed
            try:
                reply = await self._send_with_retries(client, images.request, on_text, without)
            except openai.APIStatusError as error:
                refusal = ServerRefusal.read(error.body or error.message, error.status_code)
            else:
                # Earlier guesses did not help, so remember only the last change and what the server named.
                self._refused |= refused
                if feature == "images":
                    images.succeeded()
                elif feature is not None:
                    self._refused.add(feature)
                return reply
            used = {
                "stream": on_text is not None,
                "stream_options": on_text is not None and self.api == "chat",
                "max_tokens": "max_tokens" in self.settings and self.api == "chat",
                "images": images.can_drop,
                "tools": request.tool is not None,
                "phase": self.api == "responses" and any(m["role"] == "assistant" for m in request.messages),
                "breakpoints": self._marks_breakpoints,
            }
            feature = refusal.suspect({name for name in used if used[name]} - without, self.settings)
            if feature is None or feature == "tools":
                raise self._explain(refusal, ToolRefusedError if feature else ModelError)
            log.info("Asking the model %r again, since its server refused: %s.", self.name, feature)
            if feature == "images":
                images.drop()
            else:
                (refused if refusal.names_feature(feature) else guessed).add(feature)

    async def _send_with_retries(
        self, client: openai.AsyncOpenAI, request: ModelRequest, on_text: OnText | None, without: set[str]
    ) -> ModelReply:
        """Retry a temporary error that comes inside a response with status 200. The SDK retries only on other
        statuses.
        """
        import openai

        send = functools.partial(self._send, client, request, without)
        delivered = False
        retries = 0

        async def deliver(text: str) -> None:
            nonlocal delivered
            delivered = True
            if on_text is not None:
                await on_text(text)

        while True:
            try:
                return await self._thinking.apply(send, None if on_text is None else deliver)
            except (openai.APIStatusError, openai.APIConnectionError):
                raise
            except (openai.APIError, ErrorInAnswer) as error:
                refusal = ServerRefusal.read(error.body or error)
            if delivered or not refusal.is_temporary or retries >= client.max_retries:
                raise self._explain(refusal)
            self._log_retry(refusal.status)
            await wait_to_retry(retries)
            retries += 1

    async def _send(
        self, client: openai.AsyncOpenAI, request: ModelRequest, without: set[str], on_text: OnText | None
    ) -> ModelReply:
        import openai

        exchange: ChatExchange | ResponsesExchange = ChatExchange()
        if self.api == "responses":
            exchange = ResponsesExchange(
                phase="phase" not in without,
                breakpoints=self._marks_breakpoints and "breakpoints" not in without,
            )
        body = {"model": self.name, **exchange.body(request, varied(self.settings, request))}
        if "max_tokens" in without and "max_tokens" in body:
            body.setdefault("max_completion_tokens", body.pop("max_tokens"))

        async def take(fold: Callable[[Any], str], answer: object) -> None:
            try:
                text = fold(answer)
            except (LookupError, TypeError, AttributeError):
                raise self._not_a_reply(answer) from None
            if text and on_text is not None:
                await on_text(text)

        try:
            # Stream only if someone is listening, since some servers report no usage in a stream.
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
            raise self._not_a_reply(error.doc) from None
        if (reply := exchange.reply()) is None:
            raise ModelError(f"The server at {self._address} ended its stream before the reply was whole.")
        return reply

    def _explain(self, refusal: ServerRefusal, kind: type[ModelError] = ModelError) -> ModelError:
        cause = refusal.cause(f"The server at {self._address}", self.name, self.settings, "OPENAI_API_KEY")
        if refusal.status == 404:
            cause += ", which usually ends in /v1"
        return kind(f"{cause}: {self._redact(refusal.message)}", status=refusal.status)

    def _not_a_reply(self, answer: object) -> ModelError:
        return ModelError(f"The server at {self._address} sent no model's reply, but: {self._redact(answer)}")

    def _redact(self, said: object) -> str:
        """Return what the server said as one short line, with the key and the connection's other secrets hidden."""
        extras = {**self._connection.get("default_headers", {}), **self._connection.get("default_query", {})}
        return quote_safely(said, [self._key(), *secrets_in(extras, self.base_url)])


def _how_to_configure(name: str) -> str:
    """Say what to set when OpenAI's key is missing. If another provider's key is set, give the line that uses it."""
    lines = [
        f"{variable} is set. To use it, run: export LANGCODE_MODEL={prefix}:"
        + (name if name.startswith(provider.example.partition("-")[0]) else provider.example)
        for prefix, provider in PROVIDERS.items()
        if provider.example and (variable := provider.variable_set())
    ]
    return "No model is configured. " + "\n".join(
        [
            *lines,
            "For OpenAI, set OPENAI_API_KEY (and LANGCODE_MODEL to choose one).",
            "For a local server, set OPENAI_BASE_URL (say http://localhost:11434/v1) and LANGCODE_MODEL.",
            "For Anthropic or Google, set LANGCODE_MODEL to anthropic:NAME or google:NAME, and ANTHROPIC_API_KEY "
            "or GEMINI_API_KEY.",
        ]
    )


@functools.cache
def _load_sdk() -> ssl.SSLContext:
    """Import the SDK and read the certificates. That takes a second, which no event loop should wait for."""
    import httpx2
    import openai  # noqa: F401

    return httpx2.create_ssl_context()
