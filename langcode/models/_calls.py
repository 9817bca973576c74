"""What happens around every request to a model's server, whichever API it has."""

from __future__ import annotations

import dataclasses
import functools
import re
import warnings
from collections import deque
from collections.abc import Awaitable, Callable, Mapping
from typing import Any
from urllib.parse import urlsplit

import anyio
import anyio.to_thread

from langcode._support.images import fit_images
from langcode._support.loops import Job, callers, waker
from langcode._support.telemetry import log, trace_model_call
from langcode._support.text import paragraphs
from langcode.errors import UsageError
from langcode.models._protocol import Message, ModelReply, ModelRequest, OnText, Usage, varied

_IMAGE_BYTES = 4_500_000
"""For one message's images. Anthropic takes 5 MB an image, Gemini takes 20 MB a request, and agents send four images.

The limit is not for the whole request, since a later image would then change an earlier message, which is cached.
"""
_WORD = re.compile(r"[^\W_]{1,12}")
_FIRST_RETRY_SECONDS = 0.5
_SMALLEST_CONTEXT = 500


async def call_model(
    generate: Callable[[ModelRequest, OnText | None], Awaitable[ModelReply]],
    request: ModelRequest,
    on_text: OnText | None,
    *,
    name: str,
    provider: str,
    address: str | None,
    settings: Mapping[str, Any],
) -> ModelReply:
    """Fit the request's images, run `generate` in a span, and warn if the server at `address` cut the request.

    `generate` runs on the library's loop, since the SDKs leave async generators open, which trio objects to.
    """
    request = await with_fitted_images(request)
    with trace_model_call(name, provider) as span:
        sent = varied(settings, request)
        span.set({f"gen_ai.request.{key}": sent.get(key) for key in ("max_tokens", "temperature", "seed")})
        if span.wants_content:
            span.content(
                "gen_ai.input.messages", [_traced(m["role"], m["content"]) for m in request.messages]
            )
        if on_text is None:
            reply = await callers.arun(generate, request, None)
        else:
            reply = await _relay(functools.partial(generate, request), on_text)
        span.usage(reply.usage.input_tokens, reply.usage.output_tokens)
        span.set(
            {
                "gen_ai.usage.cache_read.input_tokens": reply.usage.cached_tokens,
                "gen_ai.usage.reasoning.output_tokens": reply.usage.reasoning_tokens,
                "gen_ai.response.model": reply.model,
                "gen_ai.response.finish_reasons": [reply.finish],
            }
        )
        answer = _traced("assistant", reply.tool_arguments or reply.text)
        span.content("gen_ai.output.messages", [answer | {"finish_reason": reply.finish}])
    if address is None or not _was_cut(request, reply.usage):
        return reply
    message = (
        f"The server at {address} read only {reply.usage.input_tokens:,} tokens of a longer request, "
        "so the model did not see all of it. Raise the server's context size (for Ollama, "
        "OLLAMA_CONTEXT_LENGTH), or send less."
    )
    log.warning(message)
    warnings.warn(message, RuntimeWarning, stacklevel=1)
    return dataclasses.replace(reply, prompt_was_cut=True)


def _traced(role: str, text: str) -> dict[str, Any]:
    return {"role": role, "parts": [{"type": "text", "content": text}]}


async def with_fitted_images(request: ModelRequest) -> ModelRequest:
    """The request with images that every provider accepts. A message says which of its images were scaled."""

    def fitted(message: Message) -> Message:
        images, changes = fit_images(message.get("images", []), total_bytes=_IMAGE_BYTES)
        if not changes:
            return message
        return {**message, "content": paragraphs(message["content"], changes), "images": images}

    if not any(message.get("images") for message in request.messages):
        return request
    messages = await anyio.to_thread.run_sync(list, map(fitted, request.messages), abandon_on_cancel=True)
    return dataclasses.replace(request, messages=messages)


def _was_cut(request: ModelRequest, usage: Usage) -> bool:
    """Whether the server seems to have dropped part of the request, because it counted far fewer tokens than words.

    A count under 500 is ignored: no model's context is so small, and some servers send a placeholder.
    """
    if not isinstance(usage.input_tokens, int) or usage.input_tokens < _SMALLEST_CONTEXT:
        return False
    words = sum(len(_WORD.findall(message["content"])) for message in request.messages)
    # Some gateways leave cached tokens out of the input's count.
    cached = usage.cached_tokens or 0
    return usage.input_tokens + (cached if cached > usage.input_tokens else 0) < 0.8 * words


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


async def wait_to_retry(retries: int) -> None:
    """Wait before asking again after a temporary error, twice as long for each of the first few earlier retries."""
    await anyio.sleep(_FIRST_RETRY_SECONDS * 2 ** min(retries, 4))


def locate(url: str) -> tuple[str, str]:
    """A URL's host, and the URL as messages show it: without a password or a query."""
    try:
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return parts.hostname, f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
    except ValueError:
        pass
    shown = url.rpartition("@")[2]
    raise UsageError(f"The model's base URL must look like http://localhost:8000/v1, not {shown!r}.")
