"""Reading a model server's errors, to find which part of a request it refused."""

from __future__ import annotations

import re
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from urllib.parse import urlsplit

from langcode._support.text import clip
from langcode.models._protocol import Message, ModelRequest

# An error inside a stream has no HTTP status of its own, but its code or its type stands for one.
_STATUSES = {
    "rate_limit_exceeded": 429,
    "rate_limit_error": 429,
    "too_many_requests": 429,
    "server_error": 500,
    "server_is_overloaded": 503,
    "overloaded_error": 503,
}
_TOO_LONG = re.compile(r"context[ _](length|window|size)|too many tokens|(prompt|input) is too long", re.I)

# The optional features of a request, each with the words by which a server's error would name it.
_FEATURES = {
    "stream_options": re.compile(r"stream_options|include_usage", re.I),
    "breakpoints": re.compile(r"prompt_cache_breakpoint", re.I),
    "phase": re.compile(r"\bphase\b", re.I),
    "images": re.compile(r"image|vision|multi-?modal", re.I),
    "tools": re.compile(r"tool|function", re.I),
    "stream": re.compile(r"\bstream", re.I),
}
_IMAGE_PLACEHOLDER = "[An image was left out, since the model's server refused it.]"
_MOST_IMAGES_TRIED = 4
_SECRET_NAME = re.compile(r"key|token|auth|secret|sig", re.I)


@dataclass(frozen=True)
class ServerRefusal:
    """An error as a server sent it."""

    status: int | None
    code: str
    param: str
    message: str

    @staticmethod
    def read(body: object, status: int | None = None) -> ServerRefusal:
        """Read the `error` object of a response, or whatever the server sent instead."""
        fields = body if isinstance(body, dict) else {}
        codes = [str(fields[name]) for name in ("code", "type") if fields.get(name)]
        for code in codes:
            status = status or (int(code) if re.fullmatch(r"[45]\d\d", code) else _STATUSES.get(code))
        return ServerRefusal(
            status, " ".join(codes), str(fields.get("param") or ""), str(fields.get("message") or body)
        )

    @property
    def is_temporary(self) -> bool:
        return self.status is not None and (self.status == 429 or self.status >= 500)

    @property
    def is_too_long(self) -> bool:
        return self.status != 429 and self._names(_TOO_LONG)

    def _names(self, pattern: re.Pattern[str]) -> bool:
        """Whether the error matches the pattern. The message is searched too, since many servers send no code."""
        return pattern.search(f"{self.code} {self.param} {self.message}") is not None

    def settings_named(self, settings: Iterable[str]) -> list[str]:
        """Return the names of the user's settings that the error mentions."""
        if self.status not in (400, 422):
            return []
        said = re.sub("max_(output|completion)_tokens", r"\g<0> max_tokens", self.param or self.message)
        return [name for name in settings if re.search(rf"\b{re.escape(name)}\b", said)]

    def cause(self, server: str, model: str, settings: Iterable[str], key_variable: str | None) -> str:
        """The start of an error's message, which the server's own words follow."""
        if self.status == 401:
            cure = f". Set {key_variable}, or pass api_key" if key_variable else ""
            return f"{server} refused the API key (401){cure}"
        if self.is_too_long:
            return f"The request is too long for the context of the model {model!r}"
        if names := self.settings_named(settings):
            return f"{server} refused the setting {', '.join(names)}. Change it or leave it out"
        if self.status == 404:
            return f"{server} gave 404 for the model {model!r}. Check the name, and the URL"
        return (
            f"{server} failed"
            if self.status is None
            else f"{server} gave {self.status} for the model {model!r}"
        )

    def suspect(self, features: set[str], settings: Iterable[str]) -> str | None:
        """Return the one of the request's `features` that most likely caused this error, or None if none did."""
        if self.status in (401, 429) or self.is_too_long:
            return None
        if "max_tokens" in features and (
            (self.param == "max_tokens" and "unsupported_parameter" in self.code)
            or (self.param != "max_completion_tokens" and "max_completion_tokens" in self.message)
        ):
            return "max_tokens"
        if self.status == 413:
            return "images" if "images" in features else None
        suspects = [feature for feature in _FEATURES if feature in features]
        if named := [feature for feature in suspects if self.names_feature(feature)]:
            return named[0]
        if self.status in (400, 422) and not self.settings_named(settings):
            return next((feature for feature in suspects if feature != "stream"), None)
        return None

    def names_feature(self, feature: str) -> bool:
        return feature not in _FEATURES or self._names(_FEATURES[feature])


class ImageSearch:
    """Finds the images that a server refuses, by trying one request without some of them. The server does not say.

    Args:
        request: The whole request.
        refused: The ids of images that this server has refused before. They are left out, and `succeeded` adds to them.
    """

    def __init__(self, request: ModelRequest, refused: set[str]) -> None:
        self._whole, self._refused = request, refused
        urls = {url for message in request.messages for url in message.get("images", ())}
        ids = [_image_id(url) for url in sorted(urls, key=lambda url: (-len(url), url))]
        self._untried = list(_images_to_drop([each for each in ids if each not in refused]))
        self._dropped: set[str] = set()

    @property
    def request(self) -> ModelRequest:
        """The request to send now."""
        without = self._refused | self._dropped
        return replace(
            self._whole, messages=[_without_images(each, without) for each in self._whole.messages]
        )

    @property
    def can_drop(self) -> bool:
        """Whether `drop` has anything left to try."""
        return bool(self._untried)

    def drop(self) -> None:
        """Leave the next set of images out of `request`."""
        self._dropped = self._untried.pop(0)

    def succeeded(self) -> None:
        """Leave the images that are now dropped out of later requests too."""
        self._refused.update(self._dropped)


def _image_id(url: str) -> str:
    return f"{len(url)} {zlib.crc32(url.encode())}"


def _images_to_drop(ids: list[str]) -> Iterator[set[str]]:
    """Given the largest first, yield each of the first few alone, then more and more of them, and at last all."""
    yield from ({each} for each in ids[:_MOST_IMAGES_TRIED])
    for count in range(2, len(ids) + 1):
        if count < _MOST_IMAGES_TRIED or count == len(ids):
            yield set(ids[:count])


def _without_images(message: Message, dropped: set[str]) -> Message:
    """The message with a line of text in the place of each image whose id is in `dropped`."""
    images = message.get("images", [])
    kept = [url for url in images if _image_id(url) not in dropped]
    notes = [_IMAGE_PLACEHOLDER] * (len(images) - len(kept))
    return {"role": message["role"], "content": "\n".join([message["content"], *notes]), "images": kept}


def secrets_in(fields: Mapping[str, object], url: str) -> list[str]:
    """The secrets among a connection's headers or query, and the password in its URL."""
    values = [str(value).rpartition(" ")[2] for name, value in fields.items() if _SECRET_NAME.search(name)]
    return [*values, urlsplit(url).password or ""]


def quote_safely(said: object, secrets: Iterable[str]) -> str:
    """Return what a server said as one short line, with the secrets hidden."""
    return " ".join(clip(redact(str(said)[:5000], secrets), 600).split())


def redact(text: str, secrets: Iterable[str]) -> str:
    """Hide each secret, and each word that shows a part of one, as "sk-ab***yz" does."""
    for secret in filter(None, secrets):
        if len(secret) < 8:  # So short a key may well be a piece of an ordinary word.
            text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "[key]", text)
            continue
        pieces = {secret[start : start + 8] for start in range(len(secret) - 7)}
        for word in set(re.findall(r"[\w*…+/=-]+", text := text.replace(secret, "[key]"))):
            ends = [part for part in re.split("[*…]+", word) if len(part) >= 4]
            if any(secret.startswith(end) or secret.endswith(end) for end in ends) or any(
                piece in word for piece in pieces
            ):
                text = text.replace(word, "[key]")
    return text
