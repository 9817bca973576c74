"""A name, a `Model` or a plain function, as a `Model`."""

from collections.abc import Awaitable, Callable
from typing import Any

from langcode._concurrency import call_user
from langcode.errors import ModelError, UsageTypeError
from langcode.models._openai import OpenAIModel
from langcode.models._protocol import Model, ModelReply, ModelRequest, OnText

ModelFunction = Callable[[list[Any]], str | Awaitable[str]]
ModelLike = Model | ModelFunction | str


class _FunctionModel:
    def __init__(self, function: ModelFunction) -> None:
        self._function = function

    async def generate(self, request: ModelRequest, on_text: OnText | None = None) -> ModelReply:
        messages = [{"role": message["role"], "content": message["content"]} for message in request.messages]
        text: object = await call_user(self._function, messages)
        if not isinstance(text, str | None):
            raise ModelError(f"A model function must return a string, not {type(text).__name__}.")
        if text and on_text is not None:
            await on_text(text)
        return ModelReply(text or "", finish_is_known=False)


def as_model(model: ModelLike | None) -> Model:
    """`None` is the default OpenAI model."""
    if model is None or isinstance(model, str):
        return OpenAIModel(model)
    if isinstance(model, Model):
        return model
    if callable(model):
        return _FunctionModel(model)
    raise UsageTypeError(f"A model is a name, a Model or a function of the messages, not {model!r}.")
