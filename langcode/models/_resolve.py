"""The models that wrap a script or a user's own code, and `as_model`, which picks the right one."""

import dataclasses
import functools
import os
from collections import deque
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, overload

from langcode._support.loops import call_user
from langcode.errors import ModelError, UsageTypeError
from langcode.models._calls import with_fitted_images
from langcode.models._openai import OpenAIModel
from langcode.models._protocol import Model, ModelReply, ModelRequest, OnText
from langcode.models._provider import ProviderModel, PydanticAIModel, is_for_provider
from langcode.models._thinking import ThinkingFilter

ModelFunction = Callable[[list[Any]], str | Awaitable[str]]
ModelLike = Model | PydanticAIModel | ModelFunction | str


class ScriptedModel:
    """A model that gives fixed answers, for tests.

    Args:
        answers: What to give, in order. An exception is raised.

    Attributes:
        requests: What the model has been asked so far.
    """

    def __init__(self, answers: Iterable[str | ModelReply | Exception]) -> None:
        self._answers = deque([answers] if isinstance(answers, str) else answers)
        self.requests: list[ModelRequest] = []

    async def generate(self, request: ModelRequest, on_text: OnText | None = None) -> ModelReply:
        """Return the next answer, streamed line by line. Raises `ModelError` when none is left."""
        self.requests.append(
            dataclasses.replace(request, messages=[each.copy() for each in request.messages])
        )
        if not self._answers:
            raise ModelError(f"The ScriptedModel has no answer left for request {len(self.requests)}.")
        answer = self._answers.popleft()
        if isinstance(answer, Exception):
            raise answer
        reply = ThinkingFilter().clean(ModelReply(answer) if isinstance(answer, str) else answer)
        if on_text is not None:
            for line in reply.text.splitlines(keepends=True):
                await on_text(line)
        return reply


class _FunctionModel:
    def __init__(self, function: ModelFunction) -> None:
        self._function = function

    async def generate(self, request: ModelRequest, on_text: OnText | None = None) -> ModelReply:
        messages = [{"role": message["role"], "content": message["content"]} for message in request.messages]
        text: object = await call_user(self._function, messages)
        if not isinstance(text, str | None):
            raise ModelError(f"A model function must return a string, not {type(text).__name__}.")
        reply = ThinkingFilter().clean(ModelReply(text or "", finish_is_known=False))
        if reply.text and on_text is not None:
            await on_text(reply.text)
        return reply


class _FilteredModel:
    """Wraps a user's own `Model`, to take the thinking out of its replies. Its other attributes are passed through."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._thinking = ThinkingFilter(bool(getattr(model, "thinks_first", False)))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # Unpickling looks for special methods before `_model` is set.
            raise AttributeError(name)
        return getattr(self._model, name)

    async def generate(self, request: ModelRequest, on_text: OnText | None = None) -> ModelReply:
        return await self._thinking.apply(functools.partial(self._generate, request), on_text)

    async def _generate(self, request: ModelRequest, on_text: OnText | None) -> ModelReply:
        reply: object = await self._model.generate(await with_fitted_images(request), on_text)
        if not isinstance(reply, ModelReply):
            raise ModelError(f"A model's generate must return a ModelReply, not {type(reply).__name__}.")
        return reply if reply.text else dataclasses.replace(reply, text="")


_FILTERING = [
    kind.generate for kind in (OpenAIModel, ProviderModel, ScriptedModel, _FunctionModel, _FilteredModel)
]


@overload
def as_model(model: str | PydanticAIModel | None, **settings: Any) -> OpenAIModel | ProviderModel: ...
@overload
def as_model(model: ModelLike | None) -> Model: ...
def as_model(model: ModelLike | None, **settings: Any) -> Model:
    """Turn anything that langcode takes as a model into a `Model` whose text holds no thinking.

    Args:
        model: A `Model`, a pydantic-ai model, a function from messages to text, a name, or None for the name in
            `LANGCODE_MODEL`. "anthropic:NAME" and "google:NAME" are a `ProviderModel`, and any other name is an
            `OpenAIModel`.
        **settings: For a name or a pydantic-ai model, that class's other arguments, such as `temperature`.

    Returns:
        One of langcode's own models as it is, and anything else wrapped.

    Raises:
        UsageTypeError: `model` is none of those, or cannot take settings.
    """
    if model is None or isinstance(model, str):
        model = model or os.environ.get("LANGCODE_MODEL", "")
    if is_for_provider(model):
        return ProviderModel(model, **settings)
    if isinstance(model, str):
        return OpenAIModel(model, **settings)
    if settings:
        raise UsageTypeError(
            f"Only a name or a pydantic-ai model takes settings such as {next(iter(settings))}."
        )
    if isinstance(model, Model):
        return model if getattr(model.generate, "__func__", None) in _FILTERING else _FilteredModel(model)
    if callable(model):
        return _FunctionModel(model)
    raise UsageTypeError(
        f"A model is a name, a Model, a pydantic-ai model or a function of the messages, not {model!r}."
    )
