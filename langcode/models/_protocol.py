"""What langcode asks of a language model, and what it gets back."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NotRequired, Protocol, TypedDict, runtime_checkable

from langcode._support.text import clip
from langcode.errors import ModelError

Finish = Literal["stop", "length", "refusal", "error"]

VARIED_TEMPERATURE = 0.8


class Message(TypedDict):
    """One turn of a conversation.

    Attributes:
        role: Who wrote it.
        content: Its text.
        images: Data URLs of the pictures in a user's message.
    """

    role: Literal["system", "user", "assistant"]
    content: str
    images: NotRequired[list[str]]


@dataclass(frozen=True)
class ForcedTool:
    """A function that the model must answer by calling.

    Attributes:
        name: The function's name.
        description: What the model is told about it.
        parameters: The JSON Schema of its arguments.
    """

    name: str
    description: str
    parameters: dict[str, Any]


class ToolRefusedError(ModelError):
    """The server turned down a request that has a tool, and may accept it without."""


@dataclass(frozen=True)
class ModelRequest:
    """What a model is asked.

    Attributes:
        messages: The conversation so far.
        tool: A function that the reply must call, if any.
        variation: Above 0 if the reply should differ from earlier ones, as after a repeated failure. Each such
            request of a question has its own number. A model may ignore it. langcode's models then sample at a
            temperature of at least 0.8, and add the number to their `seed`, if they have these settings.
    """

    messages: Sequence[Message]
    tool: ForcedTool | None = None
    variation: int = 0


def varied(settings: Mapping[str, Any], request: ModelRequest) -> dict[str, Any]:
    """Return a model's settings for this request, changed as its `variation` asks.

    No setting is added. A server's default already samples at random, and some models refuse a temperature.
    """
    changed = dict(settings)
    if request.variation and isinstance(temperature := settings.get("temperature"), int | float):
        changed["temperature"] = max(temperature, VARIED_TEMPERATURE)
    if request.variation and isinstance(seed := settings.get("seed"), int) and seed >= 0:
        changed["seed"] = seed + request.variation
    return changed


@dataclass(frozen=True)
class Usage:
    """Counts of tokens, where `None` means unknown. Two usages can be added with `+`.

    Attributes:
        input_tokens: Tokens in the request. In a sum, it is unknown if either part is.
        output_tokens: Tokens in the reply, thinking included. In a sum, it is unknown if either part is.
        cached_tokens: The input tokens that came from the server's cache. A sum skips an unknown part.
        reasoning_tokens: The output tokens that were spent on thinking. A sum skips an unknown part.
    """

    input_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None
    reasoning_tokens: int | None = None

    @property
    def total_tokens(self) -> int | None:
        """Input and output tokens together."""
        return _add(self.input_tokens, self.output_tokens)

    def __add__(self, other: Usage) -> Usage:
        return Usage(
            _add(self.input_tokens, other.input_tokens),
            _add(self.output_tokens, other.output_tokens),
            _add_reported(self.cached_tokens, other.cached_tokens),
            _add_reported(self.reasoning_tokens, other.reasoning_tokens),
        )


def _add(first: int | None, second: int | None) -> int | None:
    return None if first is None or second is None else first + second


def _add_reported(first: int | None, second: int | None) -> int | None:
    return second if first is None else first + (second or 0)


@dataclass(frozen=True)
class ModelReply:
    """What a model wrote. Act on it only if `is_whole`.

    Attributes:
        text: The answer. From langcode's models and from `as_model`, it holds no thinking.
        tool_arguments: The forced tool's arguments as the model wrote them, if it made the call.
        finish: Why it ended: it was done ("stop"), ran out of tokens ("length"), was refused or filtered
            ("refusal"), or the server gave up ("error").
        usage: The tokens that it took.
        finish_is_known: False where the model cannot say whether it ran out of tokens, as a function cannot.
        thinking: What the model wrote to itself, as far as the server shows it.
        prompt_was_cut: Whether the server counted too few tokens to have read the whole request.
        model: The name that the server gave for the model that answered, which may add a version.
    """

    text: str = ""
    tool_arguments: str | None = None
    finish: Finish = "stop"
    usage: Usage = field(default_factory=Usage)
    finish_is_known: bool = True
    thinking: str = ""
    prompt_was_cut: bool = False
    model: str | None = field(default=None, compare=False)

    @property
    def is_whole(self) -> bool:
        """Whether the model ended the reply itself, and was not cut off, filtered or interrupted."""
        return self.finish == "stop"

    @property
    def ran_out_thinking(self) -> bool:
        """Whether the token limit came before the model began its answer."""
        thought = self.thinking or self.usage.reasoning_tokens
        return self.finish == "length" and bool(thought) and not (self.text.strip() or self.tool_arguments)

    @property
    def problem(self) -> str | None:
        """Why the reply is not whole, as a sentence for a person, or None if it is whole."""
        if self.is_whole:
            return None
        if self.ran_out_thinking:
            return (
                "The model spent its whole token limit thinking, and gave no answer. "
                "Raise max_tokens, or lower reasoning_effort."
            )
        if self.finish == "length":
            return "The model's reply was cut off at its token limit."
        if self.finish == "refusal":
            return f"The model refused, or its reply was filtered. {clip(self.text, 200)}".strip()
        return "The model's server gave up before the reply was whole."


OnText = Callable[[str], Awaitable[None]]


@runtime_checkable
class Model(Protocol):
    """A language model. `generate` may be awaited under asyncio or trio, and from several loops."""

    async def generate(self, request: ModelRequest, on_text: OnText | None = None) -> ModelReply:
        """Write one reply.

        Args:
            request: The conversation, and the tool to call if there is one.
            on_text: If given, await it with each piece of the reply's text as that is written.

        Returns:
            The reply. Set its `finish` if it was cut off or refused.

        Raises:
            ModelError: There is no reply.
        """
        ...
