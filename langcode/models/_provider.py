"""Models of Anthropic, Google and every other provider that pydantic-ai has a model for."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from importlib import import_module
from typing import Any, Protocol, TypeGuard

import anyio
import anyio.to_thread
import cloudpickle

from langcode._support.arguments import to_seconds
from langcode._support.clear_errors import needs_extra
from langcode._support.telemetry import log
from langcode.errors import ModelError, UsageError, UsageTypeError
from langcode.models._accounts import PROVIDERS, Account, as_account, inner_models, secrets_of, with_providers
from langcode.models._calls import call_model, locate, wait_to_retry
from langcode.models._protocol import ModelReply, ModelRequest, OnText, ToolRefusedError, varied
from langcode.models._refusals import (
    ImageSearch,
    ServerRefusal,
    quote_safely,
    secrets_in,
)
from langcode.models._thinking import ThinkingFilter

_PREFIXES = tuple(f"{prefix}:" for prefix, facts in PROVIDERS.items() if facts.example)
_CONNECTION_SETTINGS = ("timeout", "request_timeout", "first_event_timeout", "max_retries", "extra_headers")
_SAMPLING_SETTINGS = {"temperature", "top_p", "top_k"}
_VERSION_WITH_SAMPLING = {"anthropic-version": "2023-06-01"}
"""The later version of Anthropic's API, which its SDK asks for, takes none of those settings."""
_RETRIES = 2
_LONGEST_TIMEOUT_SECONDS = 7 * 24 * 3600  # Google's SDK cannot be told to wait for ever.


class PydanticAIModel(Protocol):
    """An instance of `pydantic_ai.models.Model`. This names that type without importing pydantic-ai."""

    @property
    def model_name(self) -> str:
        """The model's name on its server."""

    @property
    def system(self) -> str:
        """The provider's name."""


def is_for_provider(model: object) -> TypeGuard[str | PydanticAIModel]:
    """Whether this is a name or an object that `ProviderModel` takes."""
    if isinstance(model, str):
        return model.startswith(_PREFIXES)
    return isinstance(model, getattr(sys.modules.get("pydantic_ai.models"), "Model", ()))


class ProviderModel:
    """A model that is reached through pydantic-ai. A name needs the `providers` extra.

    Args:
        model: "anthropic:NAME", "google:NAME", or any pydantic-ai model object.
        base_url: For a name, where the API is. The default is `ANTHROPIC_BASE_URL` or `GOOGLE_GEMINI_BASE_URL`, or
            else the provider's own.
        api_key: For a name. The default is `ANTHROPIC_API_KEY`, or `GOOGLE_API_KEY` or `GEMINI_API_KEY`. Only the
            provider's own endpoint must have one.
        thinks_first: As for `OpenAIModel`.
        **settings: pydantic-ai's model settings, such as `max_tokens`, `temperature` and `thinking`. They override
            an object's own. Timeouts are milliseconds or a timedelta, and `reasoning_effort` stands for `thinking`.

    Attributes:
        name: The provider and the model, as in "anthropic:NAME".
        settings: What is sent with each request, without the settings of the connection.

    Raises:
        UsageError: If the name, the URL or a setting is invalid.
        MissingExtraError: If pydantic-ai or the provider's SDK is not installed.
    """

    def __init__(
        self,
        model: str | PydanticAIModel,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        thinks_first: bool = False,
        **settings: Any,
    ) -> None:
        if not is_for_provider(model):
            raise UsageTypeError(
                f"ProviderModel takes 'anthropic:NAME', 'google:NAME' or a pydantic-ai model, not {model!r}."
            )
        native: Any = model
        if isinstance(model, str):
            native, provider_settings, account = _named(model, base_url, api_key)
            # Google's SDK does not retry unless it is told to.
            self._given: dict[str, Any] = {"max_retries": _RETRIES} | _checked(settings, provider_settings)
            self._key_variable: str | None = PROVIDERS[account.prefix].key_variables[-1]
            self._native = with_providers(native, lambda _: account)
        elif base_url or api_key:
            raise UsageError(
                "base_url and api_key go with a name. Give a pydantic-ai model's to its provider."
            )
        else:
            self._given = _checked(settings, import_module("pydantic_ai.settings").ModelSettings)
            self._key_variable = None
            self._native = with_providers(native, as_account)
        self._system: str = native.system
        self._model_name: str = native.model_name
        self.name = f"{self._system}:{self._model_name}"
        self._address = locate(native.base_url)[1] if str(native.base_url).startswith("http") else None
        self._server = f"The server at {self._address}" if self._address else f"The model {self.name!r}"
        self._all_settings: dict[str, Any] = {}
        for each in reversed(inner := list(inner_models(native))):
            self._all_settings |= each.settings or {}
        self._all_settings |= self._given
        if [each.system for each in inner] == [
            "anthropic"
        ] and self._all_settings.keys() & _SAMPLING_SETTINGS:
            self._given["extra_headers"] = _VERSION_WITH_SAMPLING | self._all_settings.get(
                "extra_headers", {}
            )
        self.settings = {key: it for key, it in self._all_settings.items() if key not in _CONNECTION_SETTINGS}
        self._thinking = ThinkingFilter(thinks_first)
        self._refused_images: set[str] = set()

    def __repr__(self) -> str:
        return f"ProviderModel({self.name!r}, base_url={self._address!r})"

    def __getstate__(self) -> dict[str, Any]:
        try:
            return vars(self) | {"_native": cloudpickle.dumps(self._native)}  # It may hold closures.
        except Exception as error:
            raise UsageError(
                f"The model {self.name!r} cannot be sent to another process ({error}). Give its provider only a "
                "key and a URL, or use a name such as 'anthropic:NAME'."
            ) from None

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _native=cloudpickle.loads(state["_native"]))

    def _providers(self) -> list[Any]:
        return [each.provider for each in inner_models(self._native) if each.provider is not None]

    def check_key(self) -> None:
        """Check the API key without making a request.

        Raises:
            ModelError: If a key is needed and missing, or has characters that no key has.
        """
        for provider in self._providers():
            if isinstance(provider, Account):
                provider.check_key()

    async def generate(self, request: ModelRequest, on_text: OnText | None = None) -> ModelReply:
        """Ask the provider for one reply.

        Args:
            request: The conversation, and the tool to call if there is one.
            on_text: If given, the reply is streamed, and this is awaited with each piece of its text.

        Returns:
            The reply, with its thinking apart. A `RuntimeWarning` says if the server cut the request short.

        Raises:
            ToolRefusedError: The model might take the request without its tool.
            ModelError: There is no reply, even after the retries. `status` has the server's HTTP status.
        """
        return await call_model(
            self._generate,
            request,
            on_text,
            name=self._model_name,
            provider="gcp.gemini"
            if self._system == "google"
            else self._system,  # OpenTelemetry's name for it.
            address=self._address,
            settings=self.settings,
        )

    async def _generate(self, request: ModelRequest, on_text: OnText | None) -> ModelReply:
        self.check_key()
        opened: list[Any] = []

        def connect(provider: Any) -> Any:
            if not isinstance(provider, Account):
                return provider
            opened.append(provider.connect())
            return opened[-1]

        # Making a client reads the certificates, which no event loop should wait for.
        native = await anyio.to_thread.run_sync(with_providers, self._native, connect, abandon_on_cancel=True)
        async with contextlib.AsyncExitStack() as stack:
            for provider in opened:
                await stack.enter_async_context(provider)
            return await self._negotiate(native, request, on_text)

    async def _negotiate(self, native: Any, request: ModelRequest, on_text: OnText | None) -> ModelReply:
        """Send the request. Send it again without an image that is refused, and after a temporary error inside a
        stream, which the SDKs do not retry.
        """
        images = ImageSearch(request, self._refused_images)
        can_stream, delivered, retries = True, False, 0

        async def deliver(text: str) -> None:
            nonlocal delivered
            delivered = True
            if on_text is not None:
                await on_text(text)

        while True:
            send = functools.partial(self._send, native, images.request)
            try:
                reply = await self._thinking.apply(send, deliver if on_text and can_stream else None)
            except (ModelError, Warning):
                raise
            except Exception as error:
                failure = error  # It may quote the key, so our own error is raised outside this block.
            else:
                images.succeeded()
                if reply.text and not can_stream:
                    await deliver(reply.text)
                return reply
            used = {"images": images.can_drop, "tools": request.tool is not None}
            feature = None if delivered else self._suspect(failure, {name for name in used if used[name]})
            is_temporary = getattr(failure, "in_stream", False) and _refusal(failure).is_temporary
            if isinstance(failure, NotImplementedError) and on_text and can_stream and not delivered:
                can_stream = False
            elif feature == "images":
                log.info("Asking the model %r again, since its server refused: images.", self.name)
                images.drop()
            elif is_temporary and not delivered and retries < self._all_settings.get("max_retries", _RETRIES):
                log.info("Asking the model %r again, after %s.", self.name, _refusal(failure).status)
                await wait_to_retry(retries)
                retries += 1
            else:
                kind = ToolRefusedError if feature == "tools" else ModelError
                raise kind(self._explain(failure), status=_refusal(failure).status)

    async def _send(self, native: Any, request: ModelRequest, on_text: OnText | None) -> ModelReply:
        from langcode.models._pydantic_ai import exchange

        # Each model of a `FallbackModel` keeps its own settings, apart from those that the variation changes.
        changed = {key: it for key, it in varied(self.settings, request).items() if it != self.settings[key]}
        user_chose_caching = any("cache" in key for key in self.settings)
        reply = await exchange(native, request, self._given | changed, not user_chose_caching, on_text)
        if reply is None:
            raise ModelError(f"{self._server} ended its stream before the reply was whole.")
        return reply

    def _suspect(self, error: Exception, features: set[str]) -> str | None:
        """The one of the request's `features` that most likely caused the error, if any did."""
        from pydantic_ai import exceptions

        if isinstance(error, exceptions.ModelFeatureUnsupportedError):
            named = (
                "images" if error.feature == "image_input" else "tools" if "tool" in error.feature else None
            )
            return named if named in features else None
        others = exceptions.ModelAuthenticationError | exceptions.ModelQuotaExceededError
        others |= exceptions.ModelContextWindowExceededError | exceptions.ModelNotFoundError
        if not isinstance(error, exceptions.ModelHTTPError) or isinstance(error, others):
            return None
        return _refusal(error).suspect(features, self.settings)

    def _explain(self, error: BaseException) -> str:
        from pydantic_ai import exceptions

        if isinstance(error, BaseExceptionGroup):  # Each model of a `FallbackModel` failed.
            return "Every model failed. " + " ".join(self._quote(each) for each in error.exceptions)
        if isinstance(error, exceptions.ModelTimeoutError | exceptions.ModelRequestTimeout):
            return f"{self._server} did not answer in time. ProviderModel(timeout=...) sets how long to wait."
        if isinstance(error, exceptions.ModelConnectionError):
            return (
                f"The connection to the model server at {self._address} failed: {self._quote(error).rstrip('.')}. "
                "Check that it is running, and that the URL is right."
            )
        refusal = _refusal(error)
        cause = refusal.cause(self._server, self._model_name, self.settings, self._key_variable)
        return f"{cause}: {self._quote(refusal.message)}"

    def _quote(self, said: object) -> str:
        secrets = [secret for provider in self._providers() for secret in secrets_of(provider)]
        return quote_safely(said, [*secrets, *secrets_in(self._all_settings.get("extra_headers", {}), "")])


def _refusal(error: BaseException) -> ServerRefusal:
    body = getattr(error, "body", None)
    if isinstance(body, dict):
        return ServerRefusal.read(body.get("error", body), getattr(error, "status_code", None))
    return ServerRefusal.read(body or f"{type(error).__name__}: {error}", getattr(error, "status_code", None))


def _named(name: str, base_url: str | None, api_key: str | None) -> tuple[Any, type, Account]:
    """The pydantic-ai model for a name, the type of its settings, and the account that its requests use."""
    prefix, _, model_name = name.partition(":")
    facts = PROVIDERS[prefix]
    if not model_name.strip():
        raise UsageError(f"{name!r} needs a model's name after the colon, as in '{prefix}:{facts.example}'.")
    url = str(base_url or os.environ.get(facts.url_variable) or facts.url).strip()
    locate(url)
    with needs_extra("providers", f"The model {name!r}"):
        import_module(facts.sdk)
        module = import_module(f"pydantic_ai.models.{prefix}")
    account = Account(prefix, url, api_key)
    model = getattr(module, f"{facts.title}Model")(model_name, provider=account.connect())
    return model, getattr(module, f"{facts.title}ModelSettings"), account


def _checked(given: dict[str, Any], kind: type) -> dict[str, Any]:
    """Settings in pydantic-ai's names and units. It would ignore one that it does not know."""
    settings = {key: value for key, value in given.items() if value is not None}
    if effort := settings.pop("reasoning_effort", None):
        settings["thinking"] = effort != "none" and effort
    for key, value in settings.items():
        if key not in kind.__annotations__:
            raise UsageError(
                f"{key!r} is not one of pydantic-ai's {kind.__name__}. A field of the server's own goes in "
                "extra_body, and a model object takes its provider's settings itself."
            )
        if key.endswith("timeout") and (seconds := to_seconds(value, key)):
            settings[key] = min(seconds, _LONGEST_TIMEOUT_SECONDS)
    return settings
