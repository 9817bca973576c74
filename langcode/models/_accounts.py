"""Where a pydantic-ai model sends its requests, and with which key.

A pydantic-ai model holds a pool of connections, which belongs to one event loop and cannot be pickled. So langcode
keeps a copy of the model that holds an `Account` instead, and uses a pool of its own, on the library's loop.
"""

from __future__ import annotations

import copy
import dataclasses
import functools
import os
from collections.abc import Callable, Iterator
from importlib import import_module
from typing import Any

from langcode.errors import ModelError
from langcode.models._refusals import secrets_in


@dataclasses.dataclass(frozen=True)
class ProviderFacts:
    """What langcode knows of a provider.

    Attributes:
        title: How pydantic-ai's classes for it start, as in `AnthropicProvider` and `AnthropicModel`.
        sdk: The module of its SDK.
        key_variables: The environment variables that may hold its key. The first that is set is used.
        url_variable: The one that may hold another URL than `url`.
        url: Its own endpoint.
        example: A model's name, for messages. It is empty if "PREFIX:NAME" is not for this provider.
    """

    title: str
    sdk: str
    key_variables: tuple[str, ...]
    url_variable: str
    url: str
    example: str = ""

    def variable_set(self) -> str | None:
        """The name of the variable that holds the key, if one does."""
        return next((name for name in self.key_variables if os.environ.get(name, "").strip()), None)

    def key_in_environment(self) -> str:
        return os.environ.get(self.variable_set() or "", "").strip()


PROVIDERS = {
    "anthropic": ProviderFacts(
        "Anthropic",
        "anthropic",
        ("ANTHROPIC_API_KEY",),
        "ANTHROPIC_BASE_URL",
        "https://api.anthropic.com",
        "claude-sonnet-5-6",
    ),
    "google": ProviderFacts(
        "Google",
        "google.genai",
        ("GOOGLE_API_KEY", "GEMINI_API_KEY"),
        "GOOGLE_GEMINI_BASE_URL",
        "https://generativelanguage.googleapis.com",
        "gemini-3.8-flash",
    ),
    "openai": ProviderFacts(
        "OpenAI", "openai", ("OPENAI_API_KEY",), "OPENAI_BASE_URL", "https://api.openai.com/v1"
    ),
}


def check_characters(key: str) -> None:
    """Refuse a key that cannot go into a header. The HTTP library's own error would quote it."""
    if not (key.isascii() and key.isprintable()):
        raise ModelError("The API key holds a character that no key has. Copy it again.")


@dataclasses.dataclass(frozen=True)
class Account:
    """What is needed to make a pydantic-ai provider.

    Attributes:
        prefix: A key of `PROVIDERS`.
        base_url: Where the API is.
        api_key: None for the key in the environment.
    """

    prefix: str
    base_url: str = dataclasses.field(repr=False)
    api_key: str | None = dataclasses.field(repr=False)

    def __reduce__(self) -> tuple[Any, ...]:
        """A key from the environment stays out of the pickle."""
        key = None if self.key == PROVIDERS[self.prefix].key_in_environment() else self.api_key
        return Account, (self.prefix, self.base_url, key)

    @property
    def key(self) -> str:
        return (self.api_key or "").strip() or PROVIDERS[self.prefix].key_in_environment()

    def check_key(self) -> None:
        """Raise `ModelError` if the key is malformed, or missing on the provider's own endpoint."""
        facts = PROVIDERS[self.prefix]
        if not self.key and self.base_url.rstrip("/") == facts.url:
            raise ModelError(
                f"{facts.title}'s API needs a key. Set {facts.key_variables[-1]}, or pass api_key. "
                f"For another server with the same API, set {facts.url_variable}."
            )
        check_characters(self.key)

    def connect(self) -> Any:
        """The account's provider. Enter it as an async context manager: the last to leave closes its connections."""
        return _provider(self.prefix, self.base_url, self.key or "none", os.getpid())


@functools.lru_cache(maxsize=16)
def _provider(prefix: str, base_url: str, api_key: str, process: int) -> Any:
    """Cached, since Google's SDK reads all the certificates for each client. A forked `process` gets its own."""
    kind = getattr(import_module(f"pydantic_ai.providers.{prefix}"), f"{PROVIDERS[prefix].title}Provider")
    return kind(api_key=api_key, base_url=base_url)


def as_account(provider: Any) -> Any:
    """An `Account` for a provider that was made from a key and a URL. Any other, such as one that was given its
    client, is returned as it is.
    """
    prefix = type(provider).__module__.removeprefix("pydantic_ai.providers.")
    is_known = prefix in PROVIDERS and type(provider).__name__ == f"{PROVIDERS[prefix].title}Provider"
    if not (is_known and vars(provider).get("_own_http_client") and (key := _key_of(provider))):
        return provider
    if prefix == "google" and provider.client._api_client._http_options.retry_options:
        return provider
    return Account(prefix, provider.base_url, key)


def _key_of(provider: Any) -> str:
    client = getattr(provider.client, "_api_client", provider.client)  # Google's SDK keeps it one level down.
    return str(getattr(client, "api_key", None) or "")


def secrets_of(provider: Any) -> list[str]:
    """What no error's message may show of an `Account` or of a pydantic-ai provider."""
    if isinstance(provider, Account):
        return [provider.key, *secrets_in({}, provider.base_url)]
    headers = getattr(provider.client, "default_headers", {})
    variables = [os.environ.get(name, "") for name in provider.credential_env_vars]
    return [_key_of(provider), *variables, *secrets_in(headers, provider.base_url)]


def with_providers(model: Any, change: Callable[[Any], Any]) -> Any:
    """The model with `change` applied to its provider, or to those of the models inside it. It is copied to do so."""
    fields = vars(model)
    if "wrapped" in fields:
        changed = {"wrapped": with_providers(model.wrapped, change)}
    elif "models" in fields:
        changed = {"models": [with_providers(each, change) for each in model.models]}
    elif (old := fields.get("_provider")) is not None and (new := change(old)) is not old:
        changed = {"_provider": new}
    else:
        return model
    vars(model := copy.copy(model)).update(changed)
    return model


def inner_models(model: Any) -> Iterator[Any]:
    """The models that a `WrapperModel` or a `FallbackModel` passes its requests to, or else the model itself."""
    inside = [model.wrapped] if "wrapped" in vars(model) else vars(model).get("models")
    if inside is None:
        yield model
    for each in inside or ():
        yield from inner_models(each)
